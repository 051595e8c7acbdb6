"""Recognises a record by its fields, and makes it a document or a conversation. It notes each field that it leaves."""

import contextlib
import re
from collections.abc import Collection, Iterator
from typing import Any

from common.errors import Refusal
from data.files import Piece
from data.messages import (
    _ARGUMENTS,
    Fields,
    _function,
    _parts,
    _take_reasoning,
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

_SHAPES = {
    "chat": ("messages",),
    "ShareGPT": ("conversations",),
    "completion": ("prompt", "completion"),
    "Alpaca": ("instruction", "output"),
}
_QUESTIONS = ("prompt", "instruction", "question", "query", "problem", "input")  # for records of none of those shapes
_ANSWERS = ("completion", "output", "response", "answer", "solution")
_MESSAGES_AS_TEXT = re.compile(r'\s*\[\s*\{(?=.*"(role|from)"\s*:)\s*"(role|from|content)".*\}\s*\]\s*', re.DOTALL)
_HALVES = {*_QUESTIONS, *_ANSWERS} - {"input", "query"}  # those two often say where a document came from


class _Unusable(Refusal):
    """A record that is skipped and counted."""


class Conversation(list):
    """Messages, and the tools that the model is offered."""

    tools: list | None = None
    template_args: dict[str, Any] = {}
    warnings: set[str] = set()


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
        text = text_of(fields.take("text"), "text")
        _refuse_conversation_as_document(record, text)
        return Piece(text)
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
    fields._refuse_what_matters()
    return first


def _refuse_conversation_as_document(record: dict[str, Any], text: str) -> None:
    for key, value in record.items():
        is_half = str(key).strip().lower() in _HALVES and value not in (None, "") and str(value).strip() not in text
        keys = value[0].keys() if isinstance(value, list) and value and isinstance(value[0], dict) else set()
        has_turns = keys & {"role", "from"} and keys & {"content", "value"}
        if is_half or has_turns:
            raise Refusal(
                f"the record has {key} beside its text, and would be trained as a document without it. If that is "
                "right, give --text_field=text; else --rename=text:completion or text:prompt"
            )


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
    answers = ("answers",) if fields.peek("tools") and not any(map(fields.peek, _ANSWERS)) else _ANSWERS
    shapes = [(question, answer) for answer in answers if question and fields.peek(answer) is not None]
    with_nulls = (*_SHAPES.values(), ("question", "answer"))
    return shapes or [keys for keys in with_nulls if "text" not in fields and all(key in fields for key in keys)]


def _refuse_preferences(fields: Fields) -> None:
    if fields.peek("chosen") and fields.peek("rejected"):
        raise Refusal(
            "this is preference data (chosen and rejected), which --pairs=True reads for objective=dpo; to train "
            "on the good replies alone, give --rename=chosen:completion (or chosen:messages, if that has every turn)"
        )
    for key in ("label", "kto_tag"):
        if str(fields.peek(key)).lower() in ("true", "false") and _shapes(fields):
            raise Refusal(
                f"this is preference data ({key} marks replies as good or bad), and tuning without pairs is not "
                f"implemented; to train on the good replies alone, give --rename={key}:train"
            )


def _conversation(keys: tuple[str, ...], fields: Fields, unused: set[str]) -> Conversation:
    if len(keys) == 1:
        messages = read_turns(parsed(fields.take(keys[0]), keys[0]) or [], None, unused)
    else:
        messages = _question_and_answer(keys[0], keys[1], fields, unused)
    system = fields.take("system", "system_prompt", "system_message")
    system = system and "".join(turn["content"] for turn in read_turns(system, "system", unused))
    if system and messages[:1] != [new_message("system", system)]:
        if messages and messages[0]["role"] == "system":
            raise Refusal("the record is ambiguous: its system field and its first message differ")
        messages.insert(0, new_message("system", system))
    if not flag(fields, "train"):
        messages = [as_context(message) for message in messages]
    conversation = Conversation(messages)
    conversation.warnings = pair_calls_with_results(conversation) | set(_oddities(conversation))
    conversation.tools = tools_of(fields.take("tools", "functions"))
    conversation.template_args = _template_args(fields.take("chat_template_kwargs"), "chat_template_kwargs")
    return conversation


def _template_args(value: Any, what: str) -> dict[str, Any]:
    given = parsed(value, what) or {}
    if not isinstance(given, dict) or given.keys() & {"messages", "tools", "chat_template", "tokenize"}:
        raise Refusal(f"{what} must be a JSON object of the chat template's own variables, not {str(value)[:60]!r}")
    return {name: it for name, it in given.items() if it is not None}


def _oddities(messages: Messages) -> Iterator[str]:
    for before, message in zip([{"role": None}, *messages], messages):
        is_empty = not message["content"].strip() and "tool_calls" not in message
        if message["role"] == "assistant" and is_empty and message.get("train", True):
            message["train"] = False
            yield "have an empty reply, which is context only"
        if message["role"] == "user" and is_empty:
            yield "have an empty user message"
        if message["role"] == before["role"] == "assistant":
            yield "have replies in a row, each of which is a turn of its own"


def _question_and_answer(question_key: str, answer_key: str, fields: Fields, unused: set[str]) -> Messages:
    history = parsed(fields.take("history"), "history") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise Refusal("history must be a list of [user, reply] pairs")
    earlier = [new_message(role, content) for pair in history for role, content in zip(("user", "assistant"), pair)]
    question = [as_context(message) for message in read_turns(_as_turns(fields.take(question_key)), "user", unused)]
    more = ["".join(_parts(fields.take(key), unused)["text"]) for key in ("input", "context") if key != question_key]
    if any(more):
        question[-1]["content"] = "\n".join(filter(None, (question[-1]["content"], *more)))
    if not earlier and not any(message["content"].strip() for message in question):
        raise _Unusable("no prompt")
    answer = read_turns(_as_calls(_as_turns(fields.take(answer_key)), fields), "assistant", unused)
    if [as_context(message) for message in answer[: len(question)]] == question:  # it repeats the prompt
        answer = answer[len(question) :]
    if answer and "reasoning" not in answer[-1] and (reasoning := _take_reasoning(fields, answer[-1])):
        answer[-1]["reasoning"] = reasoning
    return earlier + question + answer


def _as_turns(value: Any) -> Any:
    """A table holds messages as JSON."""
    return parsed(value, "messages") if isinstance(value, str) and _MESSAGES_AS_TEXT.fullmatch(value) else value


def _as_calls(answer: Any, fields: Fields) -> Any:
    """An answer that is nothing but calls of the record's tools, in JSON, becomes a message that makes them."""
    names = [tool["function"]["name"] for tool in tools_of(fields.peek("tools")) or ()]
    with contextlib.suppress(Refusal):
        calls = parsed(answer, "") if names else None
        calls = calls if isinstance(calls, list) else [calls]
        functions = [_function(call, "") for call in calls]
        if calls and all(it["name"] in names and it.keys() & {*_ARGUMENTS} for it in functions):
            return {"role": "assistant", "tool_calls": calls}
    return answer
