"""Looks for each piece of a conversation in what the chat template wrote, and yields a warning for what is missing."""

import json
import re
from collections.abc import Iterator
from typing import Any

from common.errors import Refusal
from data.template import CLOSE, Message, Template, inline_reasoning, reasoning_of

_LEFT_OUT = "that the chat template leaves out or rewrites"
_WRAPPED_TWICE = re.compile(r"(<\w+>)\s*\1")


def _find(text: str, written: str, start: int = 0) -> int:
    """Works like str.find, but also finds the text where it is escaped as JSON."""
    if (index := written.find(text.strip(), start)) >= 0:
        return index
    return max(written.find(json.dumps(text.strip(), ensure_ascii=escape)[1:-1], start) for escape in (False, True))


def _texts_in(value: Any, keys_are_names: bool = False) -> Iterator[str]:
    """Yields the user's words in tools or calls: strings and parameter names, but no keywords of JSON Schema."""
    if isinstance(value, dict) and keys_are_names:
        yield from value
        yield from _texts_in(list(value.values()))
    elif isinstance(value, dict):
        for key in value.keys() - {"type"}:
            child = value[key]
            no_schema = key == "parameters" and isinstance(child, dict) and not {"type", "properties"} & child.keys()
            yield from _texts_in(child, key in ("properties", "arguments") or no_schema)
    elif isinstance(value, list):
        yield from (text for child in value for text in _texts_in(child))
    elif isinstance(value, str):
        yield value


def check_reply(template: Template, reply: Message, written: str, trained: bool) -> Iterator[str]:
    calls = [call["function"] for call in reply.get("tool_calls", ())]
    names = [call["name"] for call in calls]
    if trained and any(written.count(name) < names.count(name) for name in names):
        what = "tool calls" if names[0] not in written else "several tool calls in one reply"
        raise Refusal(f"the chat template cannot write {what}; use one that can, such as --chat_template=plain")
    if any(_find(text, written) < 0 for text in _texts_in(calls)):
        yield f"have a tool call with parts {_LEFT_OUT}"
    if any(value is None for call in calls for value in call["arguments"].values()):
        yield "have a tool call with a null argument, which is trained on; if that is padding, --convert can drop it"
    reasoning = reasoning_of(reply)
    inline = inline_reasoning(reply["content"])
    if reasoning not in written:
        yield f"have reasoning {_LEFT_OUT}" + ("" if trained else ", in a reply that is context only")
    elif reasoning and inline and CLOSE not in template.source:
        yield "have reasoning, for which the chat template has no place, so it is written in <think> tags as text"
    if (inline[1] if inline else reply["content"]).strip() not in written:
        yield f"have a reply {_LEFT_OUT}"


def check_context(template: Template, messages: list[Message], tools: list | None, written: str) -> Iterator[str]:
    """Checks everything but the replies. Messages must come in order, though a system message may move."""
    position = 0
    for message in (message for message in messages if message["role"] != "assistant"):
        role, text = message["role"], message["content"]
        found = _find(text, written, 0 if role == "system" else position)
        if found < 0:
            yield f"have a {role} message {_LEFT_OUT}"
        elif role != "system":
            position = found
        if template.writes_twice(role):
            yield f"have a {role} message that the chat template writes twice"
        if role == "tool" and str(message.get("name", "")) not in written:
            yield f"have a tool message's name {_LEFT_OUT}"
        lists_tools = role == "system" and tools and all(f'"{tool["function"]["name"]}"' in text for tool in tools)
        is_wrapped = role == "tool" and found >= 0 and _WRAPPED_TWICE.search(written, max(0, found - 40), found + 40)
        if lists_tools or is_wrapped:
            yield "are already formatted: tools or results stand in their text, and the chat template adds them again"
    if any(_find(text, written) < 0 for text in _texts_in(tools)):
        yield "have tools, whose schemas, or parameters in them, the chat template leaves out"
