"""Recognises a record by its fields, and makes it a document or a list of messages."""

from typing import Any

from data.chat import Messages
from data.files import Piece
from refusal import Refusal

_ROLES = {"system": "system", "developer": "system", "user": "user", "human": "user"}
_ROLES |= dict.fromkeys(("assistant", "gpt", "model", "bot", "chatgpt"), "assistant")
_MEDIA = ("image", "images", "image_url", "video", "videos", "video_url", "audio", "audios")
_SHAPES = {
    "chat": ("messages",),
    "ShareGPT": ("conversations",),
    "completion": ("prompt", "completion"),
    "Alpaca": ("instruction", "output"),
}


def recognise(record: Any, text_field: str | None = None) -> Piece | Messages:
    if isinstance(record, Piece):
        return record
    if not isinstance(record, dict):
        raise Refusal(f"a record must be an object with named fields, not {str(record)[:40]!r}")
    if text_field:
        if text_field not in record:
            raise Refusal(f"the record has no field {text_field!r}, only {_names(record)}")
        return Piece(_text(record[text_field], text_field))
    fields = _fields(record)
    _refuse_media(fields)
    # In Parquet, a field that a record lacks is null.
    shapes = [name for name, keys in _SHAPES.items() if all(fields.get(key) is not None for key in keys)]
    shapes = shapes or [name for name, keys in _SHAPES.items() if "text" not in fields and fields.keys() >= set(keys)]
    if not shapes and "text" in fields:
        return Piece(_text(fields["text"], "text"))
    if not shapes:
        known = ", ".join(["text", *(" and ".join(keys) for keys in _SHAPES.values())])
        raise Refusal(f"a record has the fields {_names(record)}, and needs one of: {known}; or use --text_field")
    first, *others = (_conversation(shape, fields) for shape in shapes)
    if any(other != first for other in others):
        raise Refusal(f"the record is ambiguous: it holds different conversations as {' and as '.join(shapes)}")
    return first


def _refuse_media(fields: dict[str, Any]) -> None:
    """Without its picture, a record would teach the model to make up what it sees."""
    kind = fields.get("type")
    is_part = isinstance(kind, str) and kind.removeprefix("input_") in _MEDIA and not fields.get("text")
    for name in [kind] if is_part else (name for name in _MEDIA if fields.get(name)):
        raise Refusal(
            f"the record has images or other media ({name}), and only text can be trained on; leave such records "
            "out, or remove that field if the text stands alone"
        )


def _names(record: dict[str, Any]) -> str:
    return ", ".join(list(record)[:12]) or "(none)"


def _fields(record: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in record.items()} | record


def _conversation(shape: str, fields: dict[str, Any]) -> Messages:
    if shape == "completion":
        messages = _turns(fields["prompt"], "user") + _turns(fields["completion"], "assistant")
    elif shape == "Alpaca":
        history = fields.get("history") or []
        if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise Refusal("history must be a list of [user, reply] pairs")
        question = "\n".join(filter(None, (_text(fields.get(key), key) for key in ("instruction", "input"))))
        pairs = [*history, (question, fields["output"])]
        messages = [_message(role, content) for pair in pairs for role, content in zip(("user", "assistant"), pair)]
    else:
        messages = _turns(fields[_SHAPES[shape][0]] or [], None)
    if fields.get("system") and messages[:1] != [system := _message("system", fields["system"])]:
        if messages and messages[0]["role"] == "system":
            raise Refusal("the record is ambiguous: its system field and its first message differ")
        messages.insert(0, system)
    return messages


def _turns(value: Any, role: str | None) -> Messages:
    """A list of messages; or, where the field implies a role, one message's content."""
    turns = [_fields(turn) for turn in value if isinstance(turn, dict)] if isinstance(value, list) else []
    if role and not any("role" in turn or "from" in turn for turn in turns):
        return [_message(role, value)]
    if not isinstance(value, list) or len(turns) != len(value):
        raise Refusal(f"messages must be a list of objects with a role and content, not {str(value)[:40]!r}")
    for turn in turns:
        _refuse_media(turn)
        if turn.get("tool_calls") or turn.get("function_call"):
            raise Refusal("tool calls are not supported; write them into the message's content")
        if not {"content", "value"} & turn.keys():
            raise Refusal(f"a message has no content, only {_names(turn)}")
    contents = (turn.get("value") if turn.get("content") is None else turn["content"] for turn in turns)
    return [_message(turn.get("role") or turn.get("from"), content) for turn, content in zip(turns, contents)]


def _message(role: Any, content: Any) -> dict[str, str]:
    if (name := str(role).strip().lower()) not in _ROLES:
        raise Refusal(f"unknown role {role!r}; the roles are system, user (or human) and assistant (or gpt)")
    return {"role": _ROLES[name], "content": _text(content, "content")}


def _text(value: Any, field: str) -> str:
    if isinstance(value, list):
        for part in (part for part in value if isinstance(part, dict)):
            _refuse_media(part)
        parts = [
            p.get("text") if isinstance(p, dict) and str(p.get("type", "text")).endswith("text") else p for p in value
        ]
        if all(isinstance(part, str) for part in parts):
            value = "".join(parts)  # type: ignore[arg-type]
    if value is not None and not isinstance(value, str):
        raise Refusal(f"{field} must be text, or a list of text parts, not {str(value)[:60]!r}")
    try:
        (value or "").encode()
    except UnicodeEncodeError as error:
        raise Refusal(f"{field} holds half a character, the lone surrogate {error.object[error.start]!a}") from None
    return value or ""
