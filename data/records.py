"""Recognises a record by its fields, and makes it a document or a conversation. It notes each field that it leaves."""

from collections.abc import Collection
from typing import Any

from data.files import Piece
from data.messages import (
    REASONING,
    Fields,
    as_context,
    flag,
    new_message,
    pair_calls_with_results,
    parsed,
    read_turns,
    refuse_media,
    text_of,
    tools_of,
)
from data.template import Messages
from refusal import Refusal

_SHAPES = {
    "chat": ("messages",),
    "ShareGPT": ("conversations",),
    "completion": ("prompt", "completion"),
    "Alpaca": ("instruction", "output"),
}
_QUESTIONS = ("prompt", "instruction", "question", "query", "problem", "input")  # for records of none of those shapes
_ANSWERS = ("completion", "output", "response", "answer", "solution")


class Conversation(list):
    """Messages, and the tools that the model is offered."""

    tools: list | None = None


def recognise(record: Any, text_field: str | None = None, unused: set[str] | None = None) -> Piece | Messages:
    """`unused` gains the names of the fields that hold something and were not used."""
    if isinstance(record, Piece):
        return record
    if not isinstance(record, dict):
        raise Refusal(f"a record must be an object with named fields, not {str(record)[:40]!r}")
    unused = set() if unused is None else unused
    fields = Fields(record, unused)
    if text_field:
        if text_field.strip().lower() not in fields:
            raise Refusal(f"the record has no field {text_field!r}, only {fields.names}")
        taken = fields.take(text_field.strip().lower())
        return Piece(text_of(record.get(text_field, taken), text_field))
    refuse_media(fields)
    _refuse_preferences(fields)
    shapes = _shapes(fields)
    if not shapes and "text" in fields:
        return Piece(text_of(fields.take("text"), "text"))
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
    fields = Fields(dict.fromkeys(names, "?"), set())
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


def _shapes(fields: Fields) -> list[tuple[str, ...]]:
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


def _refuse_preferences(fields: Fields) -> None:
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


def _conversation(keys: tuple[str, ...], fields: Fields, unused: set[str]) -> Conversation:
    if len(keys) == 1:
        messages = read_turns(parsed(fields.take(keys[0]), keys[0]) or [], None, unused)
    else:
        messages = _question_and_answer(keys[0], keys[1], fields, unused)
    system = fields.take("system", "system_prompt", "system_message")
    if system and messages[:1] != [new_message("system", system)]:
        if messages and messages[0]["role"] == "system":
            raise Refusal("the record is ambiguous: its system field and its first message differ")
        messages.insert(0, new_message("system", system))
    if not flag(fields, "train"):
        messages = [as_context(message) for message in messages]
    pair_calls_with_results(messages)
    conversation = Conversation(messages)
    conversation.tools = tools_of(fields.take("tools", "functions"))
    return conversation


def _question_and_answer(question_key: str, answer_key: str, fields: Fields, unused: set[str]) -> Messages:
    history = parsed(fields.take("history"), "history") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise Refusal("history must be a list of [user, reply] pairs")
    earlier = [new_message(role, content) for pair in history for role, content in zip(("user", "assistant"), pair)]
    question = [as_context(message) for message in read_turns(fields.take(question_key), "user", unused)]
    more = [text_of(fields.take(key), key) for key in ("input", "context") if key != question_key]
    if any(more):
        question[-1]["content"] = "\n".join(filter(None, (question[-1]["content"], *more)))
    answer = read_turns(fields.take(answer_key), "assistant", unused)
    if [as_context(message) for message in answer[: len(question)]] == question:  # it repeats the prompt
        answer = answer[len(question) :]
    reasoning = fields.take(*REASONING) if answer and "reasoning" not in answer[-1] else None
    if reasoning:
        answer[-1]["reasoning"] = text_of(reasoning, "reasoning")
    return earlier + question + answer
