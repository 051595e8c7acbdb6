"""Recognises a record by its fields, and makes it a document or a conversation. It notes each field that it leaves."""

import json
from collections.abc import Collection
from typing import Any

from data.files import Piece
from data.template import Messages
from refusal import Refusal

_ROLES = {"system": "system", "developer": "system", "user": "user", "human": "user"}
_ROLES |= dict.fromkeys(("assistant", "gpt", "model", "bot", "chatgpt", "function_call"), "assistant")
_ROLES |= dict.fromkeys(("tool", "function", "observation", "ipython", "tool_response"), "tool")
_SHAPES = {
    "chat": ("messages",),
    "ShareGPT": ("conversations",),
    "completion": ("prompt", "completion"),
    "Alpaca": ("instruction", "output"),
}
_QUESTIONS = ("prompt", "instruction", "question", "query", "problem", "input")  # for records of none of those shapes
_ANSWERS = ("completion", "output", "response", "answer", "solution")
_REASONING = ("reasoning_content", "reasoning", "thinking")
_TRAIN_FLAGS = ("weight", "loss", "train", "training", "step_loss_mask")
_MEDIA = ("image", "images", "image_url", "video", "videos", "video_url", "audio", "audios")
_TRUTH = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


class Conversation(list):
    """Messages, and the tools that the model is offered."""

    tools: list | None = None


class _Fields:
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


def recognise(record: Any, text_field: str | None = None, unused: set[str] | None = None) -> Piece | Messages:
    """`unused` gains the names of the fields that hold something and were not used."""
    if isinstance(record, Piece):
        return record
    if not isinstance(record, dict):
        raise Refusal(f"a record must be an object with named fields, not {str(record)[:40]!r}")
    unused = set() if unused is None else unused
    fields = _Fields(record, unused)
    if text_field:
        if text_field.strip().lower() not in fields:
            raise Refusal(f"the record has no field {text_field!r}, only {fields.names}")
        taken = fields.take(text_field.strip().lower())
        return Piece(_text(record.get(text_field, taken), text_field))
    _refuse_media(fields)
    _refuse_preferences(fields)
    shapes = _shapes(fields)
    if not shapes and "text" in fields:
        return Piece(_text(fields.take("text"), "text"))
    if not shapes:
        known = ", ".join(["text", *(" and ".join(keys) for keys in _SHAPES.values()), "question and answer"])
        raise Refusal(
            f"a record has the fields {fields.names}, and needs one of: {known}; or use --text_field, or "
            "--rename=THEIRS:OURS"
        )
    first, *others = (_conversation(keys, fields, unused) for keys in shapes)
    if any(other != first for other in others):
        held = " and in ".join(", ".join(keys) for keys in shapes)
        raise Refusal(f"the record is ambiguous: it holds different conversations in {held}; --rename=FIELD:unused one")
    return first


def names_a_shape(names: Collection[str], text_field: str | None) -> bool:
    """Whether a table's row can be its header."""
    fields = _Fields(dict.fromkeys(names, "?"), set())
    return text_field.strip().lower() in fields if text_field else bool(_shapes(fields) or "text" in fields)


def renamed(record: Any, renames: dict[str, str]) -> Any:
    """`renames` has lower-case keys. They apply to messages' fields too, and a new name displaces one that is there."""
    if not renames or not isinstance(record, dict):
        return record
    inner = {
        key: [renamed(m, renames) for m in value] if isinstance(value, list) and key != "tools" else value
        for key, value in record.items()
    }
    moved = {renames[key.strip().lower()]: value for key, value in inner.items() if key.strip().lower() in renames}
    others = {key: value for key, value in inner.items() if key.strip().lower() not in renames}
    return {
        f"{key} (displaced)" if key.strip().lower() in moved else key: value for key, value in others.items()
    } | moved


def _shapes(fields: _Fields) -> list[tuple[str, ...]]:
    """The sets of keys that each hold a conversation."""
    for history in ("messages", "conversations"):
        if fields.peek(history) and fields.peek("completion") and not fields.peek("prompt"):
            return [(history, "completion")]
    shapes = [keys for keys in _SHAPES.values() if all(fields.peek(key) is not None for key in keys)]
    if shapes or fields.peek("text") is not None:
        return shapes
    question = next((key for key in _QUESTIONS if fields.peek(key) is not None), None)
    shapes = [(question, answer) for answer in _ANSWERS if question and fields.peek(answer) is not None]
    return shapes or [keys for keys in _SHAPES.values() if "text" not in fields and all(key in fields for key in keys)]


def _refuse_media(fields: _Fields) -> None:
    """Without its picture, a record would teach the model to make up what it sees."""
    kind = fields.peek("type")
    is_part = isinstance(kind, str) and kind.removeprefix("input_") in _MEDIA and not fields.peek("text")
    for name in [kind] if is_part else (name for name in _MEDIA if fields.peek(name)):
        raise Refusal(
            f"the record has images or other media ({name}), but content must be text; leave such records out, or "
            f"if the text stands alone, give --rename={name}:unused"
        )


def _refuse_preferences(fields: _Fields) -> None:
    if fields.peek("chosen") and fields.peek("rejected"):
        raise Refusal(
            "this is preference data (chosen and rejected), and preference tuning is not implemented; to train on the "
            "good replies, give --rename=chosen:completion (or chosen:messages, if that holds all of the conversation)"
        )
    for key in ("label", "kto_tag"):
        if str(fields.peek(key)).lower() in ("true", "false") and _shapes(fields):
            raise Refusal(
                f"this is preference data ({key} marks replies as good or bad), and preference tuning is not "
                f"implemented; to train on the good replies alone, give --rename={key}:train"
            )


def _conversation(keys: tuple[str, ...], fields: _Fields, unused: set[str]) -> Conversation:
    if len(keys) == 1:
        messages = _turns(_parsed(fields.take(keys[0]), keys[0]) or [], None, unused)
    else:
        messages = _question_and_answer(keys[0], keys[1], fields, unused)
    system = fields.take("system", "system_prompt", "system_message")
    if system and messages[:1] != [_message("system", system)]:
        if messages and messages[0]["role"] == "system":
            raise Refusal("the record is ambiguous: its system field and its first message differ")
        messages.insert(0, _message("system", system))
    if not _flag(fields, "train"):
        messages = [_as_context(message) for message in messages]
    _pair_calls_with_results(messages)
    conversation = Conversation(messages)
    conversation.tools = tools_of(fields.take("tools", "functions"))
    return conversation


def _question_and_answer(question_key: str, answer_key: str, fields: _Fields, unused: set[str]) -> Messages:
    history = _parsed(fields.take("history"), "history") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise Refusal("history must be a list of [user, reply] pairs")
    earlier = [_message(role, content) for pair in history for role, content in zip(("user", "assistant"), pair)]
    question = [_as_context(message) for message in _turns(fields.take(question_key), "user", unused)]
    more = [_text(fields.take(key), key) for key in ("input", "context") if key != question_key]
    if any(more):
        question[-1]["content"] = "\n".join(filter(None, (question[-1]["content"], *more)))
    answer = _turns(fields.take(answer_key), "assistant", unused)
    if [_as_context(message) for message in answer[: len(question)]] == question:  # it repeats the prompt
        answer = answer[len(question) :]
    reasoning = fields.take(*_REASONING) if answer and "reasoning" not in answer[-1] else None
    if reasoning:
        answer[-1]["reasoning"] = _text(reasoning, "reasoning")
    return earlier + question + answer


def _as_context(message: dict[str, Any]) -> dict[str, Any]:
    return message | {"train": False} if message["role"] == "assistant" else message


def _turns(value: Any, role: str | None, unused: set[str]) -> Messages:
    """A list of messages, or one; or, where the field implies a role, one message's content."""
    turns = value if isinstance(value, list) else [value]
    keys = {key.strip().lower() for turn in turns if isinstance(turn, dict) for key in turn}
    if role and not keys & {"role", "from"}:
        return [_message(role, value)]
    if not all(isinstance(turn, dict) for turn in turns):
        raise Refusal(f"messages must be a list of objects with a role and content, not {str(value)[:40]!r}")
    messages = []
    for turn in turns:
        left: set[str] = set()
        messages.append(_turn(_Fields(turn, left, "a message's ")))
        unused |= left
    return messages


def _turn(turn: _Fields) -> dict[str, Any]:
    _refuse_media(turn)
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
    message: dict[str, Any] = _message(
        role, [part for part in content if part not in thoughts] if thoughts else content
    )
    if message["role"] == "tool":
        message |= {key: value for key in ("name", "tool_call_id") if (value := turn.take(key))}
    if message["role"] != "assistant":
        if calls:
            raise Refusal(f"a {message['role']} message has tool calls, which only the assistant can make")
        return message
    reasoning = "".join(_text(part.get("thinking") or part.get("text"), "thinking") for part in thoughts)
    if reasoning := reasoning or _text(turn.take(*_REASONING), "reasoning"):
        message["reasoning"] = reasoning
    if calls := _parsed(calls, "a tool call"):
        message["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    trained = all([_flag(turn, key) for key in _TRAIN_FLAGS]) and not _flag(turn, "masked", default=False)
    return message if trained else _as_context(message)


def _is_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)


def _is_thinking(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in ("thinking", "reasoning")


def _flag(fields: _Fields, key: str, default: bool = True) -> bool:
    value = fields.take(key)
    if value is not None and str(value).strip().lower() not in _TRUTH:
        raise Refusal(f"{key} is {value!r}, but a reply is either trained on or not; or give --rename={key}:unused")
    return default if value is None else _TRUTH[str(value).strip().lower()]


def _parsed(value: Any, what: str) -> Any:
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
    arguments = _parsed(function.get("arguments") or function.get("parameters") or {}, "a tool call's arguments")
    if not isinstance(arguments, dict):
        raise Refusal(f"a tool call's arguments must be an object, not {str(arguments)[:60]!r}")
    _text(json.dumps(arguments, ensure_ascii=False, default=str), "a tool call")
    return {"id": call.get("id"), "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _pair_calls_with_results(messages: Messages) -> None:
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
    tools = _parsed(value, "tools") or []
    tools = [_parsed(tool, "a tool") for tool in (tools if isinstance(tools, list) else [tools])]
    functions = [_function(tool, "a tool") for tool in tools]
    return [
        tool if "function" in tool else {"type": "function", "function": f} for tool, f in zip(tools, functions)
    ] or None


def _message(role: Any, content: Any) -> dict[str, Any]:
    name = str(role).strip().lower()
    if name not in _ROLES:
        raise Refusal(f"unknown role {role!r}; the roles are system, user (or human), assistant (or gpt) and tool")
    return {"role": _ROLES[name], "content": _text(content, "content")}


def _text(value: Any, field: str) -> str:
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
            fields = _Fields(part, set())
            _refuse_media(fields)
            is_text = str(part.get("type", "text")).endswith("text") and ("text" in fields or "value" in fields)
            part = fields.take("text", "value") or "" if is_text else part
        texts.append(part)
    return "".join(texts) if all(isinstance(text, str) for text in texts) else parts
