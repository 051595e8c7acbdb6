"""Reads the messages of a record, in whichever form it has them: roles, content, reasoning and tool calls."""

import contextlib
import json
import math
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from common.errors import Refusal
from data.template import CLOSE, OPEN, Messages, inline_reasoning

_ROLES = {"system": "system", "developer": "system", "user": "user", "human": "user"}
_ROLES |= dict.fromkeys(("assistant", "gpt", "model", "bot", "chatgpt", "function_call", "tool_call"), "assistant")
_ROLES |= dict.fromkeys(("tool", "function", "observation", "ipython", "tool_response", "environment"), "tool")
REASONING = ("reasoning_content", "reasoning", "thinking")
_TRAIN_FLAGS = ("weight", "loss", "train", "training", "step_loss_mask")
_MEDIA = ("image", "images", "image_url", "video", "videos", "video_url", "audio", "audios")
_TRUTH = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_SWITCH = re.compile("on|off|true|false|yes|no|(en|dis)abled|auto|none|minimal|low|medium|x?high")  # for reasoning
_CALL_PARTS, _RESULT_PARTS = ("tool_use", "tool_call", "function_call"), ("tool_result", "function_call_output")
_CALL_IDS = ("tool_use_id", "call_id")
_OF_ANY_CALL = ("name", "id", "call_id", "type", "index", "status", "cache_control")
_ARGUMENTS = ("arguments", "parameters", "args", "input", "params")
_FLAG = re.compile(r"loss|mask|(^|_)(learn|train|trainable|training|weight|ignore|skip)(_|$)")
_RECORDS_FLAG = re.compile(r"^(weight|mask|loss_?masks?|train_on\w*|trainable)$")  # a record has much else beside
_CALL = re.compile(r"^(tool|function)_?(call|use)s?$|^recipient$")
_DEEPEST = 64  # objects and lists, one within another


class Fields:
    """An object's fields in any letter case. It knows which have been taken."""

    def __init__(self, record: dict[str, Any], unused: set[str], where: str = "") -> None:
        # pandas writes a missing value as NaN.
        record = {str(key): None if type(it) is float and math.isnan(it) else it for key, it in record.items()}
        self._values = {key.strip().lower(): value for key, value in record.items()}
        self._values |= {key: value for key, value in record.items() if key in self._values}
        self._unused, self._where = unused, where
        # In Parquet, a field that a record lacks is null; in a table, it is empty.
        unused |= {where + key for key, value in self._values.items() if value not in (None, "", [], {})}
        if len(self._values) < len(record):
            unused |= {
                f"{where}{key} (a second spelling)"
                for key in record
                if record[key] is not self._values[key.strip().lower()]
            }
        self.names = ", ".join(list(record)[:12]) or "(none)"

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def peek(self, key: str) -> Any:
        return self._values.get(key)

    def take(self, *keys: str) -> Any:
        """The first of these that has a value."""
        for key in keys:
            if self._values.get(key) not in (None, "", []):
                self._unused.discard(self._where + key)
                return self._values[key]
        return None

    def _refuse_what_matters(self, calls: bool = True) -> None:
        """Of the fields that have not been taken, those that look as if they would change what is trained."""
        for key in (key for key in self._values if self._where + key in self._unused):
            value = self._values[key]
            truths = {_TRUTH.get(str(it).lower()) for it in (value if isinstance(value, list) else [value])}
            means_training = truths == {not re.search("(?<!loss)(?<!loss_)mask|ignore|skip|no_", key)}
            unread = f"and is not read; if it is none, give --rename={key}:unused"
            if (_FLAG if self._where else _RECORDS_FLAG).search(key) and None not in truths and not means_training:
                more = f"; if it is false for what is not to be learnt, --rename={key}:train"
                raise Refusal(f"{self._where}{key} looks like a loss flag, {unread}{more}")
            if calls and _CALL.match(key) and re.search(r"[{(]|^functions\.", str(value)):
                raise Refusal(f"{self._where}{key} looks like a tool call, {unread}")


@contextlib.contextmanager
def _reading(value: dict[str, Any], unused: set[str], where: str) -> Iterator[Fields]:
    """`unused` gains what this one object leaves."""
    left: set[str] = set()
    yield Fields(value, left, where)
    unused |= left


def _refuse_depth(value: Any, room: int = _DEEPEST) -> None:
    if not room:
        raise Refusal(f"the record is nested more than {_DEEPEST} deep")
    for part in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        if isinstance(part, (dict, list)):
            _refuse_depth(part, room - 1)


def as_context(message: dict[str, Any]) -> dict[str, Any]:
    return message | {"train": False} if message["role"] == "assistant" else message


def read_turns(value: Any, role: str | None, unused: set[str]) -> Messages:
    """A list of messages, or one; or, where the field implies a role, one message's content."""
    turns = value if isinstance(value, list) else [value]
    keys = {key.strip().lower() for turn in turns if isinstance(turn, dict) for key in turn}
    if role and not keys & {"role", "from"}:
        turns = [{"role": role, "content": value}]
    if not all(isinstance(turn, dict) for turn in turns):
        raise Refusal(f"messages must be a list of objects with a role and content, not {str(value)[:40]!r}")
    messages: Messages = []
    for turn in turns:
        if not turn.get("role") and turn.get("type") in (*_CALL_PARTS, *_RESULT_PARTS, "reasoning"):  # OpenAI's items
            turn = {"role": "user" if turn["type"] in _RESULT_PARTS else "assistant", "content": [turn]}
        with _reading(turn, unused, "a message's ") as fields:
            for message in _turn(fields, unused):
                if not (messages and _join(messages[-1], message)):
                    messages.append(message)
    return messages


def _join(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """Some producers give one reply's reasoning, words and calls as a message each."""
    alike = first["role"] == second["role"] == "assistant" and first.get("train") == second.get("train")
    only_thought = not first["content"] and "tool_calls" not in first  # or nothing, if the thought was encrypted
    only_calls = "tool_calls" in second and not second["content"] and "reasoning" not in second
    if not (alike and (only_thought or only_calls)):
        return False
    first["content"] += second["content"]
    if "reasoning" in second:
        first["reasoning"] = "\n\n".join(filter(None, (first.get("reasoning"), second["reasoning"])))
    if "tool_calls" in second:
        first["tool_calls"] = [*first.get("tool_calls", ()), *second["tool_calls"]]
    return True


def _turn(turn: Fields, unused: set[str]) -> Messages:
    """One message; but results that it holds as parts come first, as messages of their own."""
    refuse_media(turn)
    role, content = turn.take("role", "from"), turn.take("content", "value", "refusal")
    calls = parsed(turn.take("tool_calls", "function_call", "function_calls"), "a tool call") or []
    if not (calls or "content" in turn or "value" in turn or any(map(turn.peek, REASONING))):
        raise Refusal(f"a message has no content, only {turn.names}")
    message = new_message(role, None)
    kinds = [str(it.get("type")) for it in content if isinstance(it, dict)] if isinstance(content, list) else []
    if message["role"] == "tool" and not {*kinds} & {*_RESULT_PARTS}:
        known_by = {"name": turn.take("name", "tool_name"), "tool_call_id": turn.take("tool_call_id", *_CALL_IDS)}
        return [_result(content, unused) | {key: value for key, value in known_by.items() if value}]
    if message["role"] == "assistant" and any(
        a in _RESULT_PARTS and b not in _RESULT_PARTS for a, b in pairwise(kinds)
    ):
        raise Refusal("a reply goes on after a tool's result, which must be a message of its own")
    if str(role).strip().lower() in _CALL_PARTS:
        thought, call = (isinstance(content, str) and inline_reasoning(content)) or ("", content)
        calls, content = parsed(call, "a tool call") or calls, thought
    parts = _parts(content, unused, is_reply=message["role"] == "assistant")
    message["content"] = "".join(parts["text"])
    calls = [_call(call, unused) for call in (calls if isinstance(calls, list) else [calls])]
    calls += [call for call in parts["calls"] if not (call["id"] and call in calls)]
    if message["role"] != "assistant":
        if calls:
            raise Refusal(f"a {message['role']} message has tool calls, which only the assistant can make")
        return parts["results"] + [message] * bool(message["content"] or not parts["results"])
    if turn.peek("channel") in ("analysis", "final", "commentary") and turn.take("channel") == "analysis":
        parts["reasoning"].append(message["content"])
        message["content"] = ""
    thought, closed, _ = f"{message['content']}\n".partition(f"\n{CLOSE}\n")
    if closed and OPEN not in thought and thought.count("```") % 2 == 0:  # the prompt had the opening tag
        message["content"] = f"{OPEN}\n{message['content']}"
    if reasoning := "".join(parts["reasoning"]) or _take_reasoning(turn, message):
        message["reasoning"] = reasoning
    message |= {"tool_calls": calls} if calls else {}
    trained = all([flag(turn, key) for key in _TRAIN_FLAGS]) and not flag(turn, "masked", default=False)
    turn._refuse_what_matters()
    return [message if trained else as_context(message), *parts["results"]]


def _take_reasoning(fields: Fields, reply: dict[str, Any]) -> str:
    """From a field beside the reply. A switch such as "on" is none, and the reply's own block goes first."""
    keys = [key for key in REASONING if not _SWITCH.fullmatch(str(fields.peek(key)).strip().lower())]
    return "" if inline_reasoning(reply["content"]) else text_of(fields.take(*keys), "reasoning")


def _parts(content: Any, unused: set[str], is_reply: bool = False) -> dict[str, list]:
    """Content, sorted into text, reasoning, calls and results."""
    found: dict[str, list] = {"text": [], "reasoning": [], "calls": [], "results": []}
    if isinstance(content, list) and sum(isinstance(part, str) for part in content) > 1:
        unused.add("the breaks in a list of texts, which are joined with nothing between them")
    part: Any
    for part in content if isinstance(content, list) else [str(content) if type(content) in (int, float) else content]:
        kind = None
        if isinstance(part, dict) and isinstance(content, list):
            kind = "thinking" if part.get("thought") is True else str(Fields(part, set()).peek("type") or "text")
        if kind in _CALL_PARTS:
            call = part.get("value") or part.get(kind)
            unused |= {f"a part's {key}" for key in part.keys() - {"type", "value", kind} if call and part[key]}
            found["calls"].append(_call(parsed(call, "a tool call") or part, unused))
        elif kind is None:
            found["text"].append(text_of(part, "content"))
        else:
            with _reading(part, unused, "a part's ") as fields:
                refuse_media(fields)
                fields.take("type")
                if kind in _RESULT_PARTS:
                    result, id = _result(fields.take("content", "output"), unused), fields.take(*_CALL_IDS)
                    found["results"].append(result | ({"tool_call_id": id} if id else {}))
                elif kind in ("thinking", "reasoning", "redacted_thinking"):
                    thought = fields.take("thinking", "text", "content", "summary") if is_reply else None
                    found["reasoning"] += _parts(thought, unused)["text"]
                elif kind.endswith(("text", "refusal")) and any(key in fields for key in ("text", "value", "refusal")):
                    found["text"].append(text_of(fields.take("text", "value", "refusal"), "content"))
                else:
                    raise Refusal(f"content must be text, or a list of text parts, not {str(part)[:60]!r}")
                if is_reply:
                    fields._refuse_what_matters()
    return found


def _result(content: Any, unused: set[str]) -> dict[str, Any]:
    parts = content if isinstance(content, list) else []
    kinds = {str(part.get("type")) if isinstance(part, dict) else "" for part in parts}
    if content is None or isinstance(content, str) or (kinds and all(it.endswith(("text", *_MEDIA)) for it in kinds)):
        return new_message("tool", "".join(_parts(content, unused)["text"]))
    return new_message("tool", json.dumps(content, ensure_ascii=False, default=str)) | {"is_json": True}


def flag(fields: Fields, key: str, default: bool = True) -> bool:
    value = fields.take(key)
    if value is not None and str(value).strip().lower() not in _TRUTH:
        raise Refusal(f"{key} is {value!r}, but a reply is either trained on or not; or give --rename={key}:unused")
    return default if value is None else _TRUTH[str(value).strip().lower()]


def parsed(value: Any, what: str) -> Any:
    """Tables and some data sets hold JSON as text."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise Refusal(f"{what} must be JSON ({error}), not {value[:40]!r}") from None
    _refuse_depth(value)
    return value


def _function(value: Any, what: str) -> dict[str, Any]:
    function = value.get("function") or value if isinstance(value, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise Refusal(f"{what} must be an object with a name, not {str(value)[:60]!r}")
    return function


def _call(call: Any, unused: set[str]) -> dict[str, Any]:
    """In the form that chat templates take, where the arguments are an object."""
    call = parsed(call, "a tool call")
    function = _function(call, "a tool call")
    beside = {key: value for key, value in call.items() if value is not function and key not in function}
    with _reading(beside | function, unused, "a call's ") as fields:
        name, id, _ = fields.take("name"), fields.take("call_id", "id"), fields.take("type")
        arguments = parsed(fields.take(*filter(fields.peek, _ARGUMENTS)) or {}, "a tool call's arguments")
        others = {key: it for key, it in (beside | function).items() if it and key.lower() not in _OF_ANY_CALL}
        is_flat = not any(key in fields for key in _ARGUMENTS)
        if not arguments and (lost := [key for key, it in others.items() if is_flat or isinstance(it, dict)]):
            raise Refusal(f"the call of {name} would be trained with no arguments, as {lost[0]} is not read")
        fields._refuse_what_matters(calls=False)
    if not isinstance(arguments, dict):
        raise Refusal(f"a tool call's arguments must be an object, not {str(arguments)[:60]!r}")
    text_of(json.dumps(arguments, ensure_ascii=False, default=str), "a tool call")
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def pair_calls_with_results(messages: Messages) -> set[str]:
    """Puts results in the order of their calls, by id or else by name, and makes up ids. Returns any warnings."""
    warnings = set()
    for place, message in enumerate(messages):
        calls = message.get("tool_calls", ())
        if not calls:
            continue
        for i, call in enumerate(calls):
            call["id"] = call["id"] or f"{place:06}{i:03}"
        end = next((i for i in range(place + 1, len(messages)) if messages[i]["role"] != "tool"), len(messages))
        waiting, answered = dict(enumerate(calls)), []
        for result in sorted(messages[place + 1 : end], key=lambda result: "tool_call_id" not in result):
            by_id = [i for i, call in waiting.items() if call["id"] == result.get("tool_call_id")]
            by_name = [i for i, call in waiting.items() if call["function"]["name"] == result.get("name")]
            if not waiting or ("tool_call_id" in result and not by_id):
                warnings.add("have a tool message whose tool_call_id is none of the calls' before it")
            i = next(iter([i for i in by_id if i in by_name] or by_id or by_name or waiting), len(calls))
            answered.append((i, {"tool_call_id": waiting.pop(i)["id"]} | result if waiting else result))
        messages[place + 1 : end] = [result for _, result in sorted(answered, key=lambda pair: pair[0])]
        if answered and waiting:
            warnings.add("have results for only some of a reply's calls, which a template may take for the first")
    return warnings


def tools_of(value: Any) -> list | None:
    tools = parsed(value, "tools") or []
    text_of(json.dumps(tools, ensure_ascii=False, default=str), "tools")
    return [_tool(parsed(tool, "a tool")) for tool in (tools if isinstance(tools, list) else [tools])] or None


def _tool(tool: Any) -> dict[str, Any]:
    """In OpenAI's form. A parameter that is null is another tool's, as Arrow pads them all alike."""
    names = {"input_schema": "parameters", "inputSchema": "parameters"}
    function = {names.get(key, key): value for key, value in _function(tool, "a tool").items()}
    schema = function.get("parameters")
    if isinstance(schema, dict) and isinstance(schema.get("properties"), dict):
        properties = {name: it for name, it in schema["properties"].items() if it is not None}
        function["parameters"] = schema | {"properties": properties}
    return (tool if "function" in tool else {"type": "function"}) | {"function": function}


def new_message(role: Any, content: Any) -> dict[str, Any]:
    name = str(role).strip().lower()
    if name not in _ROLES:
        raise Refusal(f"unknown role {role!r}; the roles are system, user (or human), assistant (or gpt) and tool")
    return {"role": _ROLES[name], "content": text_of(content, "content")}


def text_of(value: Any, field: str) -> str:
    if isinstance(value, list):
        value = _joined(value)
    if value is not None and not isinstance(value, str):
        raise Refusal(f"{field} must be text, or a list of text parts, not {str(value)[:60]!r}")
    try:
        (value or "").encode()
    except UnicodeEncodeError as error:
        raise Refusal(f"{field} holds half a character, the lone surrogate {error.object[error.start]!a}") from None
    return value or ""


def _joined(parts: list) -> Any:
    """The text of a list of parts; the list itself if they are not all text."""
    texts = []
    for part in parts:
        if isinstance(part, dict):
            fields = Fields(part, set())
            refuse_media(fields)
            is_text = str(part.get("type", "text")).endswith("text") and ("text" in fields or "value" in fields)
            part = fields.take("text", "value") or "" if is_text else part
        texts.append(part)
    return "".join(texts) if all(isinstance(text, str) for text in texts) else parts


def refuse_media(fields: Fields) -> None:
    """Without its picture, a record would teach the model to make up what it sees."""
    kind = fields.peek("type")
    is_part = isinstance(kind, str) and kind.removeprefix("input_") in _MEDIA and not fields.peek("text")
    name = kind if is_part else next((name for name in _MEDIA if fields.peek(name)), None)
    if name:
        raise Refusal(
            f"the record has images or other media ({name}), but content must be text; leave such records out, or "
            f"if the text stands alone, give --rename={name}:unused"
        )
