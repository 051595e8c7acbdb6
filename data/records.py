"""Recognises a record by its fields, and reads it as a document or a conversation."""

import ast
import contextlib
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from common.errors import Refusal
from data import messages
from data.fields import Fields, Unused, as_list, parse_json, text_of
from data.files import Piece
from data.messages import as_context, new_message, read_messages
from data.template import Message

ANSWERS = ("completion", "output", "response", "answer", "solution")
_QUESTIONS = ("prompt", "instruction", "question", "query", "problem", "input")
_SHAPES = (("messages",), ("conversations",), ("prompt", "completion"), ("instruction", "output"))  # tried first
_HALVES = {*_QUESTIONS, *ANSWERS} - {"input", "query"}  # those two often say where a document came from
_PRINTED_MESSAGES = re.compile(  # a list of messages or of text parts, or one message
    r"""\s*(\[\s*\{|\{(?=\s*["'](role|from|content)\b))"""
    rf"""(?=.*["']((role|from)["']\s*:\s*["']({"|".join(messages.ROLES)})|type["']\s*:\s*["']text)["']).*[}}\]]\s*""",
    re.DOTALL | re.IGNORECASE,
)
_HOLD_MESSAGES = ("chosen", "rejected", "rejected_response", "input", "function")  # these may be objects


class Unusable(Exception):
    """The record is skipped, and counted under this reason."""


class Conversation(list[Message]):
    tools: list[dict] | None
    template_args: dict[str, Any]
    warnings: set[str]


def recognise(record: Any, unused: Unused, text_field: str | None = None) -> Piece | Conversation:
    """`unused` gains the names of the fields that hold something and were not used."""
    if isinstance(record, Piece):
        return record
    if not isinstance(record, dict):
        raise Refusal(f"a record must be an object with named fields, not {str(record)[:40]!r}")
    fields = Fields(record, unused)
    if text_field:
        if text_field.strip().lower() not in fields:
            raise Refusal(f"the record has no field {text_field!r}, only {fields.names}")
        in_any_case = fields.take(text_field.strip().lower())
        return Piece(text_of(record.get(text_field, in_any_case), text_field))
    fields.refuse_media()
    shapes = _shapes(fields)
    _refuse_preferences(fields, is_conversation=bool(shapes))
    if not shapes and "text" in fields:
        text = text_of(fields.take("text"), "text")
        _refuse_conversation_as_document(record, text)
        return Piece(text)
    if not shapes:
        raise Refusal(
            f"a record has the fields {fields.names}, and needs one of: text, messages, conversations, prompt and "
            "completion, instruction and output, question and answer; or use --text_field, or --rename=OLD:NEW"
        )
    first, *others = (_conversation(keys, fields, unused) for keys in shapes)
    if any(other != first for other in others):
        both = " and in ".join(", ".join(keys) for keys in shapes)
        spare = ",".join(key for keys in shapes[1:] for key in keys if key not in shapes[0])
        raise Refusal(
            f"the record is ambiguous: it holds different conversations in {both}; --ignore={spare} keeps one"
        )
    fields.refuse_unread()
    return first


def names_a_shape(names: Iterable[str], text_field: str | None) -> bool:
    fields = Fields(dict.fromkeys(names, "?"), {})
    return text_field.strip().lower() in fields if text_field else bool(_shapes(fields) or "text" in fields)


def rename(record: Any, renames: dict[str, str]) -> Any:
    """Renames the fields of a record and of its messages, and drops those with no new name."""
    if not renames or not isinstance(record, dict):
        return record
    kept, moved = {}, {}
    for key, value in record.items():
        if isinstance(value, list) and key != "tools":
            value = [rename(message, renames) for message in value]
        elif key in _HOLD_MESSAGES and "name" not in record:
            value = rename(value, renames)
        if key.strip().lower() not in renames:
            kept[key] = value
        elif new_name := renames[key.strip().lower()]:
            moved[new_name] = value
    return {f"old_{key}" if key.strip().lower() in moved else key: kept[key] for key in kept} | moved


def _shapes(fields: Fields) -> list[tuple[str, ...]]:
    """Returns each set of keys that holds a conversation."""
    for history in ("messages", "conversations"):
        if fields.peek(history) and fields.peek("completion") and not fields.peek("prompt"):
            return [(history, "completion")]
    shapes: list[tuple[str, ...]] = [keys for keys in _SHAPES if all(fields.peek(key) is not None for key in keys)]
    if shapes or fields.peek("text") is not None:
        return shapes
    question = next((key for key in _QUESTIONS if fields.peek(key) is not None), None)
    answers = ("answers",) if fields.peek("tools") and not any(map(fields.peek, ANSWERS)) else ANSWERS
    shapes = [(question, answer) for answer in answers if question and fields.peek(answer) is not None]
    if shapes or "text" in fields:
        return shapes
    return [keys for keys in (*_SHAPES, ("question", "answer")) if all(key in fields for key in keys)]  # with nulls


def _refuse_conversation_as_document(record: dict[str, Any], text: str) -> None:
    for key, value in record.items():
        is_half = key.strip().lower() in _HALVES and value not in (None, "") and str(value).strip() not in text
        keys = value[0].keys() if isinstance(value, list) and value and isinstance(value[0], dict) else set()
        if is_half or (keys & {"role", "from"} and keys & {"content", "value", "text"}):
            other_half = "prompt" if key.strip().lower() in ANSWERS else "completion"
            raise Refusal(
                f"the record has {key} beside its text, and would be trained as a document without it. If that is "
                f"right, give --text_field=text{f'; else --rename=text:{other_half}' if is_half else ''}"
            )


def _refuse_preferences(fields: Fields, is_conversation: bool) -> None:
    if fields.peek("chosen") and fields.peek("rejected"):
        advice = ""
        if isinstance(fields.peek("chosen"), str) and any(map(fields.peek, _QUESTIONS)):
            advice = "; to train on the good replies alone, give --rename=chosen:completion --ignore=rejected"
        raise Refusal(f"this is preference data (chosen and rejected), which --pairs=True reads for DPO{advice}")
    for key in ("label", "kto_tag"):
        if is_conversation and str(fields.peek(key)).lower() in ("true", "false"):
            raise Refusal(
                f"this is preference data ({key} marks replies as good or bad), and tuning without pairs is not "
                f"implemented; to train on the good replies alone, give --rename={key}:train"
            )


def _conversation(keys: tuple[str, ...], fields: Fields, unused: Unused) -> Conversation:
    if len(keys) == 1:
        turns = read_messages(parse_json(fields.take(keys[0]), keys[0]) or [], None, unused)
    else:
        turns = _question_and_answer(keys[0], keys[1], fields, unused)
    system = fields.take("system", "system_prompt", "system_message")
    system = system and "".join(turn["content"] for turn in read_messages(system, "system", unused))
    if system and turns[:1] != [new_message("system", system)]:
        if turns and turns[0]["role"] == "system":
            raise Refusal("the record is ambiguous: its system field and its first message differ")
        turns.insert(0, new_message("system", system))
    conversation = Conversation(turns if fields.take_flag("train") else map(as_context, turns))
    messages.match_results_to_calls(conversation)
    conversation.warnings = set(_check_turns(conversation))
    conversation.tools = messages.tools_of(fields.take("tools", "functions"))
    conversation.template_args = parse_template_args(fields.take("chat_template_kwargs"), "chat_template_kwargs")
    return conversation


def parse_template_args(value: Any, what: str) -> dict[str, Any]:
    variables = parse_json(value, what) or {}
    if not isinstance(variables, dict) or variables.keys() & {"messages", "tools", "chat_template", "tokenize"}:
        raise Refusal(f"{what} must be a JSON object of the chat template's own variables, not {str(value)[:60]!r}")
    return {name: variables[name] for name in variables if variables[name] is not None}


def is_empty(message: Message) -> bool:
    return not message["content"].strip() and "tool_calls" not in message


def _check_turns(turns: list[Message]) -> Iterator[str]:
    """Yields warnings, and marks empty replies as context."""
    for previous, message in zip([{"role": None}, *turns], turns):
        if message["role"] == "assistant" and is_empty(message) and message.get("train", True):
            message["train"] = False
            yield "have an empty reply, which is context only"
        if message["role"] == "user" and is_empty(message):
            yield "have an empty user message"
        if message["role"] == previous["role"] == "assistant":
            raise Refusal(
                "two replies follow each other, and may be one turn or two; join them, or put a message between"
            )


def _question_and_answer(question_key: str, answer_key: str, fields: Fields, unused: Unused) -> list[Message]:
    history = parse_json(fields.take("history"), "history") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise Refusal("history must be a list of [user, reply] pairs")
    earlier = [new_message(role, content) for pair in history for role, content in zip(("user", "assistant"), pair)]
    question = [as_context(turn) for turn in read_messages(fields.take(question_key), "user", unused)]
    more = [messages.read_text(fields.take(key), unused) for key in ("input", "context") if key != question_key]
    if any(more):
        question[-1]["content"] = "\n".join(filter(None, (question[-1]["content"], *more)))
    if not earlier and not any(turn["content"].strip() for turn in question):
        raise Unusable("no prompt")
    answer = read_messages(_as_calls(fields.take(answer_key), fields), "assistant", unused)
    if [as_context(turn) for turn in answer[: len(question)]] == question:  # the answer repeats the prompt
        answer = answer[len(question) :]
    if answer and "reasoning" not in answer[-1] and (reasoning := messages.take_reasoning(fields, answer[-1])):
        answer[-1]["reasoning"] = reasoning
    return earlier + question + answer


def parse_cell(name: str, value: Any) -> Any:
    """A table's cell may hold messages as JSON, or as Python prints them."""
    if not (isinstance(value, str) and name.strip().lower() != "text" and _PRINTED_MESSAGES.fullmatch(value)):
        return value
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(value.strip())
    raise Refusal(f"{name} holds messages that are printed as neither JSON nor Python; save the data as JSON Lines")


def _as_calls(answer: Any, fields: Fields) -> Any:
    """An answer that is nothing but calls of the record's tools, in JSON, becomes a message that makes them."""
    if tools := messages.tools_of(fields.peek("tools")):
        with contextlib.suppress(Refusal):
            calls = as_list(parse_json(answer, "the answer"))
            if calls and all(messages.is_call_of(tools, call) for call in calls):
                return {"role": "assistant", "tool_calls": calls}
    return answer
