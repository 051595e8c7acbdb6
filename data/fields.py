"""Reads an object's fields in any letter case, and notes the unread ones, so that nothing is dropped in silence."""

import contextlib
import json
import math
import re
from collections.abc import Iterator
from typing import Any

from common.errors import Refusal

MEDIA = ("image", "images", "image_url", "video", "videos", "video_url", "audio", "audios")
_BOOLEANS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_FLAG = re.compile(r"loss|mask|(^|_)(learn|train|trainable|training|weight|ignore|skip)(_|$)")
_RECORD_FLAG = re.compile(r"^(weight|mask|loss_?masks?|train_on\w*|trainable)$")  # stricter, as records have metadata
_INVERTED_FLAG = re.compile("(?<!loss)(?<!loss_)mask|ignore|skip|no_")  # true means "do not train"
_MAX_DEPTH = 64
Unused = dict[str, list]  # the values of each field that has not been read


class Fields:
    """`unused` gains each field that has a value, as `prefix` + name, and loses it when it is taken."""

    def __init__(self, record: dict[str, Any], unused: Unused, prefix: str = "") -> None:
        # pandas writes a missing value as NaN.
        record = {key: None if type(value) is float and math.isnan(value) else value for key, value in record.items()}
        self._values = {key.strip().lower(): value for key, value in record.items()}
        self._values |= {key: value for key, value in record.items() if key in self._values}  # lower case wins
        self._unused = unused
        self._prefix = prefix
        # A field that a record lacks is null in Parquet, and empty in a table.
        unused |= {prefix + key: [value] for key, value in self._values.items() if value not in (None, "", [], {})}
        for key in record if len(self._values) < len(record) else ():  # two keys differ only in their case
            if record[key] is not self._values[key.strip().lower()]:
                unused[f"{prefix}{key} (a second spelling)"] = [record[key]]
        self.names = ", ".join(list(record)[:12]) or "(none)"

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def peek(self, key: str) -> Any:
        return self._values.get(key)

    def take(self, *keys: str) -> Any:
        """Returns the first of these fields that has a value, and marks it as used."""
        for key in keys:
            if self._values.get(key) not in (None, "", []):
                self._unused.pop(self._prefix + key, None)
                return self._values[key]
        return None

    def take_flag(self, key: str, default: bool = True) -> bool:
        value = self.take(key)
        flag = default if value is None else _BOOLEANS.get(str(value).strip().lower())
        if flag is None:
            raise Refusal(f"{key} is {value!r}, but a reply is either trained on or not; or give --ignore={key}")
        return flag

    def refuse_unread(self, calls: bool = True) -> None:
        """Refuses an unread field that looks as if it would change what is trained."""
        for key, value in self._values.items():
            name = self._prefix + key
            if name not in self._unused:
                continue
            advice = f"and is not read; if it is something else, give --ignore={key}"
            if (_FLAG if self._prefix else _RECORD_FLAG).search(key) and _turns_loss_off(key, value):
                if self._prefix in ("", "a message's ") and not (isinstance(value, list) or _INVERTED_FLAG.search(key)):
                    advice += f"; if false means that a reply is not trained on, give --rename={key}:train"
                raise Refusal(f"{name} looks like a loss flag, {advice}")
            if calls and _looks_like_call(key, value):
                raise Refusal(f"{name} looks like a tool call, {advice}")

    def refuse_media(self) -> None:
        """Without its picture, a record would teach the model to make up what it sees."""
        kind = self.peek("type")
        is_media_part = isinstance(kind, str) and kind.removeprefix("input_") in MEDIA and not self.peek("text")
        name = kind if is_media_part else next(filter(self.peek, MEDIA), None)
        if name:
            advice = "" if is_media_part else f", or if the text stands alone, give --ignore={name}"
            raise Refusal(
                f"the record has images or other media ({name}), but content must be text; "
                f"leave such records out{advice}"
            )


def _turns_loss_off(key: str, value: Any) -> bool:
    """True for `loss_mask: [0, 1]` and `ignore: true`. False for `loss_mask: [1, 1]`, and for `loss: 0.4`."""
    flags = {_BOOLEANS.get(str(flag).lower()) for flag in as_list(value)}
    trains_everything = flags == {not _INVERTED_FLAG.search(key)}
    return None not in flags and not trains_everything


def _looks_like_call(key: str, value: Any) -> bool:
    """True for `toolcalls: [{...}]` and `recipient: "functions.tide"`. False for `recipient: "Bo"`."""
    has_name_of_call = re.match(r"(tool|function)_?(call|use)s?$|recipient$", key)
    return bool(has_name_of_call and re.search(r"[{(]|^functions\.", str(value)))


@contextlib.contextmanager
def reading(value: dict[str, Any], unused: Unused, prefix: str) -> Iterator[Fields]:
    """Reads one of many objects with the same prefix, so that taking a field here does not hide another's."""
    unused_here: Unused = {}
    yield Fields(value, unused_here, prefix)
    for name, values in unused_here.items():
        unused.setdefault(name, []).extend(values)


def as_list(value: Any) -> list:
    return value if isinstance(value, list) else [value]


def refuse_deep_nesting(value: Any, depth: int = 0) -> None:
    if depth == _MAX_DEPTH:
        raise Refusal(f"the record is nested more than {_MAX_DEPTH} deep")
    for child in value.values() if isinstance(value, dict) else as_list(value):
        if isinstance(child, (dict, list)):
            refuse_deep_nesting(child, depth + 1)


def parse_json(value: Any, what: str) -> Any:
    """Tables and some data sets hold JSON as text. Any other value is returned as it is."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise Refusal(f"{what} must be JSON ({error}), not {value[:40]!r}") from None
    refuse_deep_nesting(value)
    return value


def refuse_list_of_texts(value: Any, what: str) -> None:
    if isinstance(value, list) and sum(not isinstance(part, dict) for part in value) > 1:
        raise Refusal(f"{what} must be one text, not the list {str(value)[:60]}")


def text_of(value: Any, what: str) -> str:
    """Returns the text of a string, a null or a list of text parts."""
    refuse_list_of_texts(value, what)
    texts = [_text_of_part(part) for part in value] if isinstance(value, list) else ["" if value is None else value]
    if not all(isinstance(text, str) for text in texts):
        raise Refusal(f"{what} must be text, or a list of text parts, not {str(value)[:60]!r}")
    text = "".join(texts)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise Refusal(f"{what} holds half a character, the lone surrogate {text[error.start]!a}") from None
    return text


def _text_of_part(part: Any) -> Any:
    if isinstance(part, dict):
        fields = Fields(part, {})
        fields.refuse_media()
        if str(part.get("type", "text")).endswith("text") and ("text" in fields or "value" in fields):
            return fields.take("text", "value") or ""
    return part
