"""Finds each piece of a conversation again in what the chat template wrote, and says what it does not find."""

import json
import re
from collections.abc import Iterator
from typing import Any

from common.errors import Refusal
from data.template import CLOSE, Messages, Template, inline_reasoning

_LEFT_OUT = "that the chat template leaves out or rewrites"
_WRAPPED_TWICE = re.compile(r"(<\w+>)\s*\1")


def _find(text: str, row: str, start: int = 0) -> int:
    """Where it is, as it was given or as a string in JSON; or -1."""
    if (place := row.find(text.strip(), start)) >= 0:
        return place
    return max(row.find(json.dumps(text.strip(), ensure_ascii=only)[1:-1], start) for only in (False, True))


def _texts_in(value: Any, names: bool = False) -> Iterator[str]:
    """Of a schema or of arguments. The keys count if they are `names`, and not the schema's own words."""
    if isinstance(value, dict):
        for key, part in value.items():
            yield from [key] if names else ()
            if names or key != "type":
                bare = key == "parameters" and isinstance(part, dict) and not {"type", "properties"} & part.keys()
                yield from _texts_in(part, names=not names and (key in ("properties", "arguments") or bare))
    elif isinstance(value, list):
        yield from (text for part in value for text in _texts_in(part))
    elif isinstance(value, str):
        yield value


def of_reply(template: Template, message: dict[str, Any], written: str, trained: bool) -> Iterator[str]:
    calls = [call["function"] for call in message.get("tool_calls", ())]
    names = [call["name"] for call in calls]
    if any(written.count(name) < names.count(name) for name in names):
        what = "tool calls" if names[0] not in written else "several tool calls in one reply"
        if trained:
            raise Refusal(f"the chat template cannot write {what}; use one that can, such as --chat_template=plain")
    if any(_find(text, written) < 0 for text in _texts_in(calls)):
        yield f"have a tool call with parts {_LEFT_OUT}"
    if any(value is None for call in calls for value in call["arguments"].values()):
        yield "have a tool call with a null argument, which is trained on; if that is padding, --convert can drop it"
    reasoning, inline = template.reasoning_of(message), inline_reasoning(message["content"])
    if reasoning not in written:
        yield f"have reasoning {_LEFT_OUT}" + ", in a reply that is context only" * (not trained)
    elif reasoning and inline and CLOSE not in template.source:
        yield "have reasoning, for which the chat template has no place, so it is written in <think> tags as text"
    if (inline[1] if inline else message["content"]).strip() not in written:
        yield f"have a reply {_LEFT_OUT}"


def of_context(template: Template, messages: Messages, tools: list | None, row: str) -> Iterator[str]:
    """All but the replies, which must come in their order."""
    at = 0
    for message in (message for message in messages if message["role"] != "assistant"):
        role, text = message["role"], message["content"]
        found = _find(text, row, 0 if role == "system" else at)
        if found < 0:
            yield f"have a {role} message {_LEFT_OUT}"
        elif role != "system":
            at = found
        if template._repeats(role):
            yield f"have a {role} message that the chat template writes twice"
        if role == "tool" and str(message.get("name", "")) not in row:
            yield f"have a tool message's name {_LEFT_OUT}"
        has_the_tools = role == "system" and tools and all(f'"{tool["function"]["name"]}"' in text for tool in tools)
        if has_the_tools or (
            role == "tool" and found >= 0 and _WRAPPED_TWICE.search(row, max(0, found - 40), found + 40)
        ):
            yield "are already formatted: tools or results stand in their text, and the chat template adds them again"
    if any(_find(text, row) < 0 for text in _texts_in(tools)):
        yield "have tools, whose schemas, or parameters in them, the chat template leaves out"
