"""Reads the messages of a record, in whichever form it has them: roles, content, reasoning and tool calls."""

import json
from typing import Any

from data.template import Messages
from refusal import Refusal

_ROLES = {"system": "system", "developer": "system", "user": "user", "human": "user"}
_ROLES |= dict.fromkeys(("assistant", "gpt", "model", "bot", "chatgpt", "function_call"), "assistant")
_ROLES |= dict.fromkeys(("tool", "function", "observation", "ipython", "tool_response"), "tool")
REASONING = ("reasoning_content", "reasoning", "thinking")
_TRAIN_FLAGS = ("weight", "loss", "train", "training", "step_loss_mask")
_MEDIA = ("image", "images", "image_url", "video", "videos", "video_url", "audio", "audios")
_TRUTH = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


class Fields:
    """An object's fields in any letter case. It knows which have been taken."""

    def __init__(self, record: dict[str, Any], unused: set[str], where: str = "") -> None:
        self._values = {key.strip().lower(): value for key, value in record.items()}
        self._values |= {key: value for key, value in record.items() if key in self._values}
        self._unused, self._where = unused, where
        # In Parquet, a field that a record lacks is null; in a table, it is empty.
        unused |= {where + key for key, value in self._values.items() if value not in (None, "", [], {})}
        self.names = ", ".join(list(record)[:12]) or "(none)"

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def peek(self, key: str) -> Any:
        return self._values.get(key)

    def take(self, *keys: str) -> Any:
        """The first of these that has a value."""
        for key in keys:
            if self._values.get(key) not in (None, ""):
                self._unused.discard(self._where + key)
                return self._values[key]
        return None


def as_context(message: dict[str, Any]) -> dict[str, Any]:
    return message | {"train": False} if message["role"] == "assistant" else message


def read_turns(value: Any, role: str | None, unused: set[str]) -> Messages:
    """A list of messages, or one; or, where the field implies a role, one message's content."""
    turns = value if isinstance(value, list) else [value]
    keys = {key.strip().lower() for turn in turns if isinstance(turn, dict) for key in turn}
    if role and not keys & {"role", "from"}:
        return [new_message(role, value)]
    if not all(isinstance(turn, dict) for turn in turns):
        raise Refusal(f"messages must be a list of objects with a role and content, not {str(value)[:40]!r}")
    messages = []
    for turn in turns:
        left: set[str] = set()
        messages.append(_turn(Fields(turn, left, "a message's ")))
        unused |= left
    return messages


def _turn(turn: Fields) -> dict[str, Any]:
    refuse_media(turn)
    role, content = turn.take("role", "from"), turn.take("content", "value")
    calls = turn.take("tool_calls", "function_call")
    if not (calls or "content" in turn or "value" in turn):
        raise Refusal(f"a message has no content, only {turn.names}")
    if str(role).strip().lower() == "function_call":
        calls, content = content, None
    if (
        _ROLES.get(str(role).strip().lower()) == "tool"
        and not isinstance(content, (str, type(None)))
        and not _is_parts(content)
    ):
        content = json.dumps(content, ensure_ascii=False)
    thoughts = [part for part in content if _is_thinking(part)] if isinstance(content, list) else []
    message: dict[str, Any] = new_message(
        role, [part for part in content if part not in thoughts] if thoughts else content
    )
    if message["role"] == "tool":
        message |= {key: value for key in ("name", "tool_call_id") if (value := turn.take(key))}
    if message["role"] != "assistant":
        if calls:
            raise Refusal(f"a {message['role']} message has tool calls, which only the assistant can make")
        return message
    reasoning = "".join(text_of(part.get("thinking") or part.get("text"), "thinking") for part in thoughts)
    if reasoning := reasoning or text_of(turn.take(*REASONING), "reasoning"):
        message["reasoning"] = reasoning
    if calls := parsed(calls, "a tool call"):
        message["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    trained = all([flag(turn, key) for key in _TRAIN_FLAGS]) and not flag(turn, "masked", default=False)
    return message if trained else as_context(message)


def _is_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)


def _is_thinking(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in ("thinking", "reasoning")


def flag(fields: Fields, key: str, default: bool = True) -> bool:
    value = fields.take(key)
    if value is not None and str(value).strip().lower() not in _TRUTH:
        raise Refusal(f"{key} is {value!r}, but a reply is either trained on or not; or give --rename={key}:unused")
    return default if value is None else _TRUTH[str(value).strip().lower()]


def parsed(value: Any, what: str) -> Any:
    """Tables and some data sets hold JSON as text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise Refusal(f"{what} must be JSON ({error}), not {value[:40]!r}") from None


def _function(value: Any, what: str) -> dict[str, Any]:
    function = value.get("function") or value if isinstance(value, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise Refusal(f"{what} must be an object with a name, not {str(value)[:60]!r}")
    return function


def _call(call: Any) -> dict[str, Any]:
    """In the form that chat templates take, where the arguments are an object."""
    function = _function(call, "a tool call")
    arguments = parsed(function.get("arguments") or function.get("parameters") or {}, "a tool call's arguments")
    if not isinstance(arguments, dict):
        raise Refusal(f"a tool call's arguments must be an object, not {str(arguments)[:60]!r}")
    text_of(json.dumps(arguments, ensure_ascii=False, default=str), "a tool call")
    return {"id": call.get("id"), "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def pair_calls_with_results(messages: Messages) -> None:
    """Some templates need ids, of nine characters. Where there are none, results follow in the order of their calls."""
    waiting: list[str] = []
    for place, message in enumerate(messages):
        if message["role"] == "assistant":
            for i, call in enumerate(message.get("tool_calls", ())):
                call["id"] = call["id"] or f"{place:06}{i:03}"
            waiting = [call["id"] for call in message.get("tool_calls", ())]
        elif message["role"] == "tool" and waiting:
            message.setdefault("tool_call_id", waiting.pop(0))


def tools_of(value: Any) -> list | None:
    tools = parsed(value, "tools") or []
    tools = [parsed(tool, "a tool") for tool in (tools if isinstance(tools, list) else [tools])]
    functions = [_function(tool, "a tool") for tool in tools]
    return [
        tool if "function" in tool else {"type": "function", "function": f} for tool, f in zip(tools, functions)
    ] or None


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
