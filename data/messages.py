"""Reads a record's messages, in any producer's form: roles, content, reasoning and tool calls."""

import json
import re
from itertools import pairwise, takewhile
from operator import itemgetter
from typing import Any

from common.errors import Refusal
from data.fields import MEDIA, Fields, Unused, as_list, parse_json, reading, refuse_list_of_texts, text_of
from data.template import CLOSE, OPEN, Message, inline_reasoning

ROLES = {"system": "system", "developer": "system", "user": "user", "human": "user"}
ROLES |= dict.fromkeys(("assistant", "gpt", "model", "bot", "chatgpt", "function_call", "tool_call"), "assistant")
ROLES |= dict.fromkeys(("tool", "function", "observation", "ipython", "tool_response", "environment"), "tool")
REASONING = ("reasoning_content", "reasoning", "thinking")
SWITCH = re.compile("on|off|true|false|yes|no|(en|dis)abled|auto|none|minimal|low|medium|x?high")
_TRAIN_FLAGS = ("weight", "loss", "train", "training", "step_loss_mask")
_CALL_TYPES = ("tool_use", "tool_call", "function_call")
_RESULT_TYPES = ("tool_result", "function_call_output")
_CALL_IDS = ("tool_use_id", "call_id")
_CALL_METADATA = ("name", "id", "call_id", "type", "index", "status", "cache_control")
_ARGUMENTS = ("arguments", "parameters", "args", "input", "params")


def new_message(role: Any, content: Any) -> Message:
    name = str(role).strip().lower()
    if name not in ROLES:
        raise Refusal(f"unknown role {role!r}; the roles are system, user (or human), assistant (or gpt) and tool")
    return {"role": ROLES[name], "content": text_of(content, "content")}


def as_context(message: Message) -> Message:
    return message | {"train": False} if message["role"] == "assistant" else message


def read_messages(value: Any, implied_role: str | None, unused: Unused) -> list[Message]:
    """Reads a list of messages, or one. Where the field implies a role, `value` may be just the content."""
    turns = as_list(value)
    keys = {key.strip().lower() for turn in turns if isinstance(turn, dict) for key in turn}
    if implied_role and not keys & {"role", "from"}:
        turns = [{"role": implied_role, "content": value}]
    if not all(isinstance(turn, dict) for turn in turns):
        raise Refusal(f"messages must be a list of objects with a role and content, not {str(value)[:40]!r}")
    messages: list[Message] = []
    for turn in turns:
        if not turn.get("role") and turn.get("type") in (*_CALL_TYPES, *_RESULT_TYPES, "reasoning"):  # OpenAI's items
            turn = {"role": "user" if turn["type"] in _RESULT_TYPES else "assistant", "content": [turn]}
        with reading(turn, unused, "a message's ") as fields:
            for message in _read_turn(fields, unused):
                if not (messages and _merge(messages[-1], message)):
                    messages.append(message)
    return messages


def _merge(first: Message, second: Message) -> bool:
    """Adds `second` to `first` if they are one reply: some producers send reasoning, text and calls separately."""
    alike = first["role"] == second["role"] == "assistant" and first.get("train") == second.get("train")
    _, answer = inline_reasoning(first["content"]) or ("", first["content"])
    only_reasoning = not answer.strip() and "tool_calls" not in first  # encrypted reasoning leaves it empty
    only_calls = "tool_calls" in second and not second["content"] and "reasoning" not in second
    if not (alike and (only_reasoning or only_calls)):
        return False
    first["content"] += second["content"]
    if "reasoning" in second:
        first["reasoning"] = "\n\n".join(filter(None, (first.get("reasoning"), second["reasoning"])))
    if "tool_calls" in second:
        first["tool_calls"] = [*first.get("tool_calls", ()), *second["tool_calls"]]
    return True


def _read_turn(turn: Fields, unused: Unused) -> list[Message]:
    """Reads one message. Tool results among its parts become messages of their own."""
    turn.refuse_media()
    role = turn.take("role", "from")
    content = turn.take("content", "value", "refusal")
    calls = parse_json(turn.take("tool_calls", "function_call", "function_calls"), "a tool call") or []
    if not (calls or "content" in turn or "value" in turn or any(map(turn.peek, REASONING))):
        raise Refusal(f"a message has no content, only {turn.names}")
    message = new_message(role, None)
    is_reply = message["role"] == "assistant"
    parts = content if isinstance(content, list) else []
    is_result = [part.get("type") in _RESULT_TYPES for part in parts if isinstance(part, dict)]
    if message["role"] == "tool" and not any(is_result):
        names = {"name": turn.take("name", "tool_name"), "tool_call_id": turn.take("tool_call_id", *_CALL_IDS)}
        return [_read_result(content, unused) | {key: name for key, name in names.items() if name}]
    if is_reply and (True, False) in pairwise(is_result):
        raise Refusal("a reply goes on after a tool's result, which must be a message of its own")
    if str(role).strip().lower() in _CALL_TYPES:  # in ShareGPT, the content is the call
        content, call = (isinstance(content, str) and inline_reasoning(content)) or ("", content)
        calls = parse_json(call, "a tool call") or calls
    found = _read_parts(content, unused, is_reply)
    message["content"] = "".join(found["text"])
    calls = [_read_call(call, unused) for call in as_list(calls)]
    calls += [call for call in found["calls"] if not (call["id"] and call in calls)]
    if is_reply:
        return [_finish_reply(turn, message, "".join(found["reasoning"]), calls), *found["results"]]
    if calls:
        raise Refusal(f"a {message['role']} message has tool calls, which only the assistant can make")
    return found["results"] if found["results"] and not message["content"] else [*found["results"], message]


def _finish_reply(turn: Fields, reply: Message, reasoning: str, calls: list[dict]) -> Message:
    if turn.peek("channel") in ("analysis", "final", "commentary") and turn.take("channel") == "analysis":
        reasoning += reply["content"]
        reply["content"] = ""
    before, closed, _ = f"{reply['content']}\n".partition(f"\n{CLOSE}\n")
    if closed and OPEN not in before and before.count("```") % 2 == 0:  # the opening tag was in the prompt
        reply["content"] = f"{OPEN}\n{reply['content']}"
    if reasoning := reasoning or take_reasoning(turn, reply):
        reply["reasoning"] = reasoning
    if calls:
        reply["tool_calls"] = calls
    trained = all([turn.take_flag(key) for key in _TRAIN_FLAGS]) and not turn.take_flag("masked", default=False)
    turn.refuse_unread()
    return reply if trained else as_context(reply)


def take_reasoning(fields: Fields, reply: Message) -> str:
    """Takes reasoning from a field, unless the reply has it inline or the field is a switch such as "on"."""
    keys = [key for key in REASONING if not SWITCH.fullmatch(str(fields.peek(key)).strip().lower())]
    return "" if inline_reasoning(reply["content"]) else text_of(fields.take(*keys), "reasoning")


def _read_parts(content: Any, unused: Unused, is_reply: bool = False) -> dict[str, list]:
    """Sorts content into text, reasoning, calls and results."""
    found: dict[str, list] = {"text": [], "reasoning": [], "calls": [], "results": []}
    if not isinstance(content, list):
        return found | {"text": [text_of(str(content) if type(content) in (int, float) else content, "content")]}
    refuse_list_of_texts(content, "content")
    for part in content:
        if not isinstance(part, dict):
            found["text"].append(text_of(part, "content"))
            continue
        kind = "thinking" if part.get("thought") is True else str(Fields(part, {}).peek("type") or "text")
        if kind in _CALL_TYPES:
            call = part.get("value") or part.get(kind)
            unused |= {f"a part's {key}": [part[key]] for key in part.keys() - {"type", "value", kind} if call}
            found["calls"].append(_read_call(parse_json(call, "a tool call") or part, unused))
            continue
        with reading(part, unused, "a part's ") as fields:
            fields.refuse_media()
            fields.take("type")
            if kind in _RESULT_TYPES:
                result = _read_result(fields.take("content", "output"), unused)
                call_id = fields.take(*_CALL_IDS)
                found["results"].append(result | {"tool_call_id": call_id} if call_id else result)
            elif kind in ("thinking", "reasoning", "redacted_thinking"):
                if is_reply:
                    reasoning = fields.take("thinking", "reasoning", "text", "value", "content", "summary")
                    found["reasoning"].append(read_text(reasoning, unused))
                    fields.take("data")  # it is encrypted
            elif kind.endswith(("text", "refusal")) and any(key in fields for key in ("text", "value", "refusal")):
                found["text"].append(text_of(fields.take("text", "value", "refusal"), "content"))
            else:
                raise Refusal(f"content must be text, or a list of text parts, not {str(part)[:60]!r}")
            if is_reply:
                fields.refuse_unread()
    return found


def read_text(content: Any, unused: Unused) -> str:
    found = _read_parts(content, unused)
    if found["calls"] or found["results"]:
        raise Refusal(f"a tool call or a result stands where text belongs, in {str(content)[:60]!r}")
    return "".join(found["text"])


def _read_result(content: Any, unused: Unused) -> Message:
    """A tool's result is text, or else any data, which is written as JSON."""
    is_parts = isinstance(content, list) and content and all(isinstance(part, dict) for part in content)
    is_parts = is_parts and all(str(part.get("type")).endswith(("text", *MEDIA)) for part in content)
    if content is None or isinstance(content, str) or is_parts:
        return new_message("tool", read_text(content, unused))
    return new_message("tool", json.dumps(content, ensure_ascii=False, default=str)) | {"is_json": True}


def _function_of(value: Any, what: str) -> dict[str, Any]:
    function = value.get("function") or value if isinstance(value, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise Refusal(f"{what} must be an object with a name, not {str(value)[:60]!r}")
    return function


def is_call_of(tools: list[dict], value: Any) -> bool:
    function = _function_of(value, "a tool call")
    is_offered = any(tool["function"]["name"] == function["name"] for tool in tools)
    return is_offered and any(key in function for key in _ARGUMENTS)


def _read_call(call: Any, unused: Unused) -> dict[str, Any]:
    """Returns the call in the form that chat templates take, where the arguments are an object."""
    call = parse_json(call, "a tool call")
    function = _function_of(call, "a tool call")
    flat = {key: value for key, value in call.items() if value is not function and key not in function} | function
    with reading(flat, unused, "a call's ") as fields:
        fields.take("type")
        name = fields.take("name")
        call_id = fields.take("call_id", "id")
        arguments = parse_json(fields.take(*filter(fields.peek, _ARGUMENTS)) or {}, "a tool call's arguments")
        others = [key for key, value in flat.items() if value and key.lower() not in _CALL_METADATA]
        if any(key in fields for key in _ARGUMENTS):
            others = [key for key in others if isinstance(flat[key], dict)]
        if others and not arguments:
            raise Refusal(f"the call of {name} would be trained with no arguments, as {others[0]} is not read")
        fields.refuse_unread(calls=False)
    if not isinstance(arguments, dict):
        raise Refusal(f"a tool call's arguments must be an object, not {str(arguments)[:60]!r}")
    text_of(json.dumps(arguments, ensure_ascii=False, default=str), "a tool call")  # refuses lone surrogates
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def match_results_to_calls(messages: list[Message]) -> None:
    """Puts results in the order of their calls, by id or else by name, and makes up missing ids."""
    for index, message in enumerate(messages):
        if "tool_calls" not in message:
            continue
        waiting = dict(enumerate(message["tool_calls"]))
        for i, call in waiting.items():
            call["id"] = call["id"] or f"{index:06}{i:03}"
        results = list(takewhile(lambda later: later["role"] == "tool", messages[index + 1 :]))
        matched = []
        for result in sorted(results, key=lambda result: "tool_call_id" not in result):
            by_id = [i for i, call in waiting.items() if call["id"] == result.get("tool_call_id")]
            by_name = [i for i, call in waiting.items() if call["function"]["name"] == result.get("name")]
            if len(message["tool_calls"]) > 1 and "tool_call_id" in result and not by_id:
                raise Refusal(f"the result with the tool_call_id {result['tool_call_id']} matches no call before it")
            candidates = [i for i in by_id if i in by_name] or by_id or by_name or waiting
            i = min(candidates, default=len(message["tool_calls"]))
            matched.append((i, {"tool_call_id": waiting.pop(i)["id"]} | result if waiting else result))
        messages[index + 1 : index + 1 + len(results)] = [result for _, result in sorted(matched, key=itemgetter(0))]
        if any(i > min(waiting, default=i) for i, _ in matched):
            raise Refusal("a tool call has no result, so a template would take the next call's for it")


def tools_of(value: Any) -> list[dict] | None:
    tools = parse_json(value, "tools") or []
    text_of(json.dumps(tools, ensure_ascii=False, default=str), "tools")  # refuses lone surrogates
    return [_read_tool(parse_json(tool, "a tool")) for tool in as_list(tools)] or None


def _read_tool(tool: Any) -> dict[str, Any]:
    """Returns the tool in OpenAI's form. Null parameters are dropped, as Arrow pads each tool with the others'."""
    names = {"input_schema": "parameters", "inputSchema": "parameters"}
    function = {names.get(key, key): value for key, value in _function_of(tool, "a tool").items()}
    schema = function.get("parameters")
    if isinstance(schema, dict) and isinstance(schema.get("properties"), dict):
        properties = {name: value for name, value in schema["properties"].items() if value is not None}
        function["parameters"] = schema | {"properties": properties}
    return (tool if "function" in tool else {"type": "function"}) | {"function": function}
