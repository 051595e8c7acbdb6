"""Judges the fields of a conversation that nothing has read. A reply may depend on any that is not plainly harmless."""

import re
import shlex
from collections.abc import Iterator
from typing import Any

from common.errors import Refusal
from data.fields import Unused
from data.messages import ROLES, SWITCH

_LABELS = (  # the last word of a key that describes a record, and is no part of it
    "id ids uid uuid idx index hash key source src origin dataset subset split file url license licence version "
    "tag tags category categories topic subject domain type kind lang language difficulty level quality score rating "
    "label model generator author date time timestamp at meta metadata status remark remarks"
)
_OF_MESSAGES = "name signature annotations cache_control encrypted_content finish_reason channel recipient"
_HARMLESS = re.compile(rf"(.*[\W_])?({'|'.join(_LABELS.split())})|a \w+'s ({'|'.join(_OF_MESSAGES.split())})")
_LONGEST_LABEL = 200  # characters; prose that is longer may be a passage, under whatever key


def _texts(value: Any, in_a_list: bool = False) -> Iterator[str]:
    """A number alone is a score or a switch, but those in a list may be choices."""
    if isinstance(value, (dict, list)):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _texts(child, isinstance(value, list))
    elif isinstance(value, str) or (in_a_list and type(value) in (int, float)):
        yield str(value).strip()


def _is_harmless(name: str, value: Any, messages: list[dict]) -> bool:
    texts = [text for text in _texts(value) if text and not SWITCH.fullmatch(text.lower())]
    if not texts or (
        _HARMLESS.fullmatch(name) and all(len(text) <= _LONGEST_LABEL or " " not in text for text in texts)
    ):
        return True
    read = "\n".join(_texts(messages))
    if all(text in read or text in ROLES for text in texts):
        return True
    return name == "text" and all(message["content"].strip() in texts[0] for message in messages)  # it is formatted


def refuse_what_matters(unused: Unused, messages: list[dict]) -> None:
    names = [name for name, values in unused.items() if not all(_is_harmless(name, each, messages) for each in values)]
    if twice := [name for name in names if name.endswith("(a second spelling)")]:
        raise Refusal(f"nothing reads {twice[0]}, which differs from the first")
    if names:
        keys = ",".join(dict.fromkeys(name.rpartition("'s ")[2] for name in names))
        raise Refusal(
            f"nothing reads {' or '.join(names)}, on which a reply may depend. If none does, give "
            f"--ignore={shlex.quote(keys)}; else put it into a message"
        )
