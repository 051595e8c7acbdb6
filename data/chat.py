"""A conversation's rows of tokens, and which of those are trained on.

One rule decides. A reply's context is the template's generation prompt for the turns before it, and the trained
tokens are all that the model must then write, through the token that ends its turn. Replies share a row where one's
prompt begins with the row so far; where the template rewrites earlier turns, a new row begins, unless
`one_row` asks for the earlier replies to stay as they were written.
"""

import contextlib
import hashlib
import re
from collections.abc import Iterator
from functools import lru_cache, reduce
from itertools import islice, pairwise
from typing import Any, NamedTuple

import numpy as np

from common.errors import Refusal
from data import accounting
from data.template import CLOSE, MARK, OPEN, Messages, Template, Turn, inline_reasoning
from data.tokenizer import backend, spelling_of_specials

PLAIN = (  # for --chat_template=plain: needs no token that a base model lacks
    "{% if bos_token and bos_token != eos_token %}{{ bos_token }}{% endif %}"
    "{% if tools %}{{ 'Tools:\\n' + tools | tojson + '\\n\\n' }}{% endif %}"
    "{% for m in messages %}{{ m.role | capitalize + ':\\n' + m.content }}"
    "{% for call in m.tool_calls or [] %}{{ '<tool_call>' + call.function | tojson + '</tool_call>' }}{% endfor %}"
    "{% if m.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
SPELT_WARNING = "spell a special token, which stays text; --special_tokens=True reads it as that token"
_DATE_WARNING = (
    "have today's date in them, from the chat template, so another day gives other tokens; "
    """--template_args='{"today": "2026-01-31"}' fixes the day"""
)
_SPELT = "\ufdd2"  # inside a special token's spelling, it keeps that from being taken for the token
_FEW = 16  # replies; with more, rendering all that precedes each would take quadratic time
_ANCHOR = 48  # characters of context that decide how the text after them is tokenized
_Row = list[str]  # context, reply, context, reply, ... and a last context, which may be empty


class Encoded(NamedTuple):
    rows: list[tuple[np.ndarray, np.ndarray]]  # the ids, and 1 for each that is trained on
    stops: set[int]  # the tokens that end its replies
    warnings: set[str]


class Chat:
    """With `special_tokens`, a message that spells a special token means that token."""

    def __init__(self, codec: Any, special_tokens: bool = False, template_args: dict[str, Any] | None = None) -> None:
        if not codec.chat_template:
            raise Refusal(
                "the tokenizer has no chat template; use its chat model's tokenizer, or prepare the data with "
                "--chat_template=plain (or the name of a model that has one, or a .jinja file)"
            )
        special = spelling_of_specials(token.content for token in codec.added_tokens_decoder.values() if token.special)
        if not special:
            raise Refusal("the tokenizer has no special token to end a turn with; use gpt2 or a model's tokenizer")
        self._codec, self._special, self._specials_as_text = codec, special, not special_tokens
        self._template = Template(codec, special)
        self._template.variables = self._template_args = template_args or {}
        self._remembered_ids = lru_cache(1024)(self._ids)  # for the template's own words, which every record has

    def prompt(self, messages: Messages, tools: list | None = None, thinking: bool | None = None) -> list[int]:
        messages, tools = self._escaped([[self._template.native(message) for message in messages], tools])
        return self._ids(self._template.render(messages, tools, True, thinking))

    def rows(
        self, messages: Messages, tools: list | None = None, template_args: dict | None = None, one_row: bool = False
    ) -> Encoded:
        """A message may have `reasoning`, `tool_calls`, and `train` False if it is a reply that is only context."""
        self._template.variables = self._template_args | self._escaped(template_args or {})
        try:
            return self._rows(messages, tools, one_row)
        except Refusal:
            for concessions in ([_short_ids], [_no_words_beside_calls], [_short_ids, _no_words_beside_calls]):
                changed = [reduce(lambda it, concede: concede(it), concessions, message) for message in messages]
                with contextlib.suppress(Refusal):
                    encoded = self._rows(changed, tools, one_row) if changed != messages else None
                    if encoded:
                        return encoded._replace(warnings=encoded.warnings | {_CONCEDED[it] for it in concessions})
            raise

    def _rows(self, messages: Messages, tools: list | None, one_row: bool) -> Encoded:
        trained = [i for i, m in enumerate(messages) if m["role"] == "assistant" and m.get("train", True)]
        given = [[self._template.native({k: v for k, v in m.items() if k != "train"}) for m in messages], tools]
        messages, tools = self._escaped(given)
        warnings = {SPELT_WARNING} if [messages, tools] != given else set()
        for message in messages:
            if (
                message["role"] == "assistant"
                and CLOSE in message["content"]
                and not inline_reasoning(message["content"])
            ):
                warnings.add(f"have {CLOSE} within a line of a reply, where it is taken for text")
                if CLOSE in self._template.source:  # which would cut the reply there
                    message["content"] = message["content"].replace(CLOSE, CLOSE[0] + _SPELT + CLOSE[1:])
        thinks = any(self._template.reasoning_of(messages[i]) for i in trained)
        if thinks and self._template.variables.get("enable_thinking") is False:
            self._template.variables = self._template.variables | {"enable_thinking": True}
            warnings.add("have reasoning, and so are written with thinking on, although enable_thinking is false")
        if trained[:1] == [0]:
            warnings.add("begin with a reply, which is context only, as no prompt precedes it")
            trained = trained[1:]
        rows = list(self._texts(messages, trained, tools, len(trained) <= _FEW, one_row))
        if not rows:
            return Encoded([], set(), warnings)
        warnings |= {_DATE_WARNING} if self._template._writes_the_date(messages[: trained[0]], tools) else set()
        if trained[-1] + 1 < len(messages):
            whole, so_far = self._template.render(messages, tools, False, None), "".join(rows[-1][:-1])
            rows[-1][-1] = whole.removeprefix(so_far) if whole.startswith(so_far) else ""
        replies, last_row = dict(zip(trained, (reply for row in rows for reply in row[1::2]))), "".join(rows[-1])
        warnings.update(accounting.of_context(self._template, messages, tools, last_row))
        for i, message in enumerate(messages):
            if message["role"] == "assistant":
                warnings.update(accounting.of_reply(self._template, message, replies.get(i, last_row), i in replies))
        unread = [name for name in self._template.variables if name not in self._template.source and name != "today"]
        warnings |= {f"have the variable {name}, which the chat template does not read" for name in unread}
        ends = {self._special.findall(reply[-_ANCHOR:])[-1] for reply in replies.values()}
        return Encoded([self._tokens(row) for row in rows], set(map(self._codec.convert_tokens_to_ids, ends)), warnings)

    def _texts(
        self, messages: Messages, trained: list[int], tools: list | None, at_once: bool, one_row: bool = False
    ) -> Iterator[_Row]:
        """Unless `at_once`, a row grows by what a short excerpt shows, and is checked against the whole at its end."""

        def excerpt(start: int, end: int) -> Messages:
            return [*(messages[:1] if start and messages[0]["role"] == "system" else []), *messages[start:end]]

        def turn(i: int, start: int = 0) -> Turn:
            return self._template.turn(excerpt(start, i), messages[i], tools)

        done = 0
        while done < len(trained):
            last = turn(trained[done])
            row, first, rewritten = [last.prompt, last.reply], done, False
            for previous, i in pairwise(islice(trained, first, None)):
                start = 0 if at_once else next((j for j in range(previous, 0, -1) if messages[j]["role"] == "user"), 0)
                before = last if at_once else turn(previous, start)
                following = turn(i, start)
                if following.prompt.startswith(before.prompt + before.reply):
                    row += [following.prompt[len(before.prompt + before.reply) :], following.reply]
                elif one_row:
                    history, thinking = excerpt(start, i), bool(self._template.reasoning_of(messages[i]))
                    row += [
                        self._template._between(history, len(history) - i + previous, tools, thinking),
                        following.reply,
                    ]
                    rewritten = True
                else:
                    break
                last = following
            done = first + len(row) // 2
            if not (at_once or rewritten) and len(row) > 2 and "".join(turn(trained[done - 1])[:2]) != "".join(row):
                yield from self._texts(messages, trained[first:done], tools, True, one_row)
            else:
                yield [*row, last.trailer]

    def _escaped(self, value: Any) -> Any:
        """With the spelling of special tokens broken up, in every string."""
        if isinstance(value, dict):
            return {self._escaped(key): self._escaped(part) for key, part in value.items()}
        if isinstance(value, list):
            return [self._escaped(part) for part in value]
        if not isinstance(value, str):
            return value
        if MARK in value or _SPELT in value:
            raise Refusal("the text holds one of the noncharacters U+FDD0 and U+FDD2")
        return self._special.sub(_broken_up, value) if self._specials_as_text else value

    def _tokens(self, row: _Row) -> tuple[np.ndarray, np.ndarray]:
        """Each part on its own, as at inference no token spans the end of the prompt."""
        parts = [self._ids(row[0]), *(self._ids_after(before, text) for before, text in zip(row, row[1:]))]
        trained = np.repeat((np.arange(len(parts)) % 2).astype(np.uint8), [len(part) for part in parts])
        trained[0] = 0  # nothing precedes it to predict it from
        return np.concatenate([np.array(part, np.uint32) for part in parts]), trained

    def _ids_after(self, before: str, text: str) -> list[int]:
        """Some tokenizers treat the start of a text specially, so it is tokenized after an anchor, which is dropped."""
        end = before[-_ANCHOR:]
        start = max((found.start() for found in self._special.finditer(end)), default=0)  # nothing reaches across one
        encode = self._remembered_ids if len(text) < _ANCHOR else self._ids
        merged: list[int] = []  # the last token of an anchor that ran into the text
        for anchor in (end[start:], "\n", "."):
            lead = self._remembered_ids(anchor)
            if merged and lead == merged:
                continue
            ids = encode(anchor + text)
            if ids[: len(lead)] == lead:
                return ids[len(lead) :]
            merged = lead[-1:]
        return self._ids(text)

    def _ids(self, text: str) -> list[int]:
        def encode(text: str, specials: bool) -> list[int]:
            return backend(self._codec, specials=specials).encode_batch_fast([text], add_special_tokens=False)[0].ids

        if _SPELT not in text:
            return encode(text, specials=True)
        pieces = re.split(f"({self._special.pattern})", text)  # text and real special tokens in turn
        return [id for i, piece in enumerate(pieces) for id in encode(piece.replace(_SPELT, ""), specials=i % 2 == 1)]


def _broken_up(found: re.Match) -> str:
    return found[0] if found[0] in (OPEN, CLOSE) else found[0][0] + _SPELT + found[0][1:]


def _short_ids(message: dict[str, Any]) -> dict[str, Any]:
    """Of nine characters, as some templates insist."""

    def short(id: object) -> str:
        return hashlib.sha256(str(id).encode()).hexdigest()[:9]

    if "tool_calls" in message:
        return message | {"tool_calls": [call | {"id": short(call.get("id"))} for call in message["tool_calls"]]}
    return message | {"tool_call_id": short(message["tool_call_id"])} if "tool_call_id" in message else message


def _no_words_beside_calls(message: dict[str, Any]) -> dict[str, Any]:
    inline = inline_reasoning(message["content"])
    has_all = "tool_calls" in message and (inline or "reasoning" in message)
    return message | {"content": inline[0] if inline else ""} if has_all else message


_CONCEDED = {  # to a template that refuses a conversation as it is
    _short_ids: "have ids of tool calls that the chat template refuses, which are replaced",
    _no_words_beside_calls: "have words beside reasoning and a call, which the template refuses, so they are left out",
}
