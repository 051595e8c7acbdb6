"""Looks for each piece of a conversation in what the chat template wrote.

What a trained reply holds or depends on must be there. The template may rewrite it, as it will at inference.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from common.errors import Refusal
from data.template import CLOSE, Message, Template, inline_reasoning, reasoning_of

_WORD = re.compile(r"(?<![/\w])\w+")  # a template may take out a switch such as /no_think
_WRAPPED_TWICE = re.compile(r"(<\w+>)\s*\1")


def _find(text: str, written: str) -> int:
    """Works like str.find, but also finds the text where it is escaped as JSON."""
    if (index := written.find(text.strip())) >= 0:
        return index
    return max(written.find(json.dumps(text.strip(), ensure_ascii=escape)[1:-1]) for escape in (False, True))


def _has(written: str, text: str) -> bool:
    return _find(text, written) >= 0 or all(_find(word, written) >= 0 for word in set(_WORD.findall(text)))


def _left_out(what: str, way_out: str = "change the record with --convert") -> Refusal:
    return Refusal(f"the chat template leaves out {what}; {way_out}, or give --chat_template=plain")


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
    reasoning = reasoning_of(reply)
    inline = inline_reasoning(reply["content"])
    if not trained:
        if not _has(written, reasoning):
            yield "have reasoning in a reply that is context only, which the chat template leaves out"
        return
    if not all(
        _has(written, text) for text in (*_texts_in(calls), reasoning, inline[1] if inline else reply["content"])
    ):
        raise _left_out("a part of a reply, of its reasoning or of its tool calls")
    if any(value is None for call in calls for value in call["arguments"].values()):
        yield "have a tool call with a null argument, which is trained on; if that is padding, --convert can drop it"
    if reasoning and inline and CLOSE not in template.source:
        yield "have reasoning, for which the chat template has no place, so it is written in <think> tags as text"


def check_context(template: Template, messages: list[Message], tools: list | None, written: str) -> Iterator[str]:
    """Checks the tools, and the messages that the last trained reply follows."""
    for message in messages:
        role, text = message["role"], message["content"]
        if not _has(written, (inline_reasoning(text) or ("", text))[1] if role == "assistant" else text):
            raise _left_out(f"the {role} message {text[:40]!r}")
        if role != "assistant" and template.writes_twice(role):
            yield f"have a {role} message that the chat template writes twice"
        if role == "system" and tools and all(f'"{tool["function"]["name"]}"' in text for tool in tools):
            raise Refusal("the system message lists the tools already; give --ignore=tools,functions")
        found = _find(text, written) if role == "tool" else -1
        if found >= 0 and _WRAPPED_TWICE.search(written, max(0, found - 40), found + 40):
            raise Refusal("a tool's result has tags that the chat template adds again; take them off with --convert")
    for function in (tool["function"] for tool in tools or ()):
        schema = function.get("parameters")
        parameters = schema.get("properties", {} if "type" in schema else schema) if isinstance(schema, dict) else {}
        if not all(_has(written, name) for name in (function["name"], *(parameters or ()))):
            raise _left_out("a tool or its parameters", "give --ignore=tools,functions if no reply depends on them")
    if any(_find(text, written) < 0 for text in _texts_in(tools)):
        yield "have tools with details in their schemas that the chat template leaves out"
