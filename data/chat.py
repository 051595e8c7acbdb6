"""Turns a conversation into sequences of tokens, each with a loss mask.

One rule decides. A reply's context is the template's generation prompt for the turns before it, and the trained
tokens are all that the model must then write, through the stop token. Replies share a sequence where one's prompt
begins with the sequence so far. Where the template rewrites earlier turns, a new sequence begins, unless `one_row`
asks for the earlier replies to stay as they were generated.
"""

import hashlib
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from common.errors import Refusal
from data import accounting
from data.template import CLOSE, MARK, OPEN, Message, Template, inline_reasoning, reasoning_of
from data.tokenizer import Tokenizer, encode, special_token_pattern

PLAIN = (  # --chat_template=plain needs no token that a base model lacks
    "{% if bos_token and bos_token != eos_token %}{{ bos_token }}{% endif %}"
    "{% if tools %}{{ 'Tools:\\n' + tools | tojson + '\\n\\n' }}{% endif %}"
    "{% for m in messages %}{{ m.role | capitalize + ':\\n' + m.content }}"
    "{% for call in m.tool_calls or [] %}{{ '<tool_call>' + call.function | tojson + '</tool_call>' }}{% endfor %}"
    "{% if m.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
SPECIAL_TOKEN_WARNING = "spell a special token, which stays text; --special_tokens=True reads it as that token"
_DATE_WARNING = (
    "have today's date in them, from the chat template, so another day gives other tokens; "
    """--template_args='{"today": "2026-01-31"}' fixes the day"""
)
_ESCAPE = "\ufdd2"  # put inside a special token's spelling, this keeps the spelling text
_FEW_REPLIES = 16  # with more, rendering the whole history for each would take quadratic time
_ANCHOR = 48  # characters of context that decide how the text after them is tokenized
_Texts = list[str]  # one sequence: context, reply, context, reply, ..., and a last context, which may be empty


class Encoded(NamedTuple):
    sequences: list[tuple[np.ndarray, np.ndarray]]  # ids and loss mask
    stop_ids: set[int]
    warnings: set[str]


class Chat:
    """With `special_tokens`, a message that spells a special token means that token. None leaves that undecided."""

    def __init__(
        self, tokenizer: Tokenizer, special_tokens: bool | None = False, template_args: dict | None = None
    ) -> None:
        if not tokenizer.chat_template:
            raise Refusal(
                "the tokenizer has no chat template; use its chat model's tokenizer, or prepare the data with "
                "--chat_template=plain (or the name of a model that has one, or a .jinja file)"
            )
        special = special_token_pattern(tokenizer)
        if not special:
            raise Refusal("the tokenizer has no special token to end a turn with; use gpt2 or a model's tokenizer")
        self._tokenizer = tokenizer
        self._special = special
        self._special_tokens = special_tokens
        self._template = Template(tokenizer, special)
        self._template.variables = self._template_args = template_args or {}
        self._cached_ids = lru_cache(1024)(self._ids)  # every record repeats the template's own words

    def prompt(self, messages: list[Message], tools: list | None = None, thinking: bool | None = None) -> list[int]:
        messages, tools = self._escape([[self._template.place_reasoning(message) for message in messages], tools])
        return self._ids(self._template.render(messages, tools, prompt=True, thinking=thinking))

    def encode(
        self,
        messages: list[Message],
        tools: list | None = None,
        variables: dict | None = None,
        one_row: bool = False,
        always_thinks: bool = False,  # every reply has the prompt of one that reasons
    ) -> Encoded:
        """A reply may have `reasoning`, `tool_calls`, and `train` False if it is only context."""
        self._template.variables = self._template_args | self._escape(variables or {})
        self._template.always_thinks = always_thinks
        if self._special_tokens is not False:
            self._refuse_formatted(messages)
        try:
            return self._encode(messages, tools, one_row)
        except Refusal:
            if not any("tool_calls" in message for message in messages):
                raise
        encoded = self._encode(list(map(_shorten_ids, messages)), tools, one_row)
        encoded.warnings.add("have ids of tool calls that the chat template refuses, which are replaced")
        return encoded

    def _refuse_formatted(self, messages: list[Message]) -> None:
        """A message that has the template's own turn tokens would be wrapped in them twice, or be spelt in letters."""
        for message in (message for message in messages if self._special.search(message["content"])):
            text, turn_tokens = message["content"].strip(), self._template.turn_tokens
            several = sum(map(text.count, turn_tokens)) > 1
            is_wrapped = (several and text.startswith(turn_tokens)) or text.endswith(turn_tokens)
            if is_wrapped if self._special_tokens else several:
                as_tokens = "" if is_wrapped else ", or --special_tokens=True if they are meant as tokens"
                raise Refusal(
                    f"a {message['role']} message has the chat template's turn tokens already. Take them off with "
                    f"--convert, or give --special_tokens=False if the text only quotes them{as_tokens}"
                )

    def _encode(self, messages: list[Message], tools: list | None, one_row: bool) -> Encoded:
        template = self._template
        trained = [i for i, message in enumerate(messages) if is_trained(message)]
        messages, tools, warnings = self._for_template(messages, tools)
        thinks = template.always_thinks or any(reasoning_of(messages[i]) for i in trained)
        if thinks and template.variables.get("enable_thinking") is False:
            template.variables = template.variables | {"enable_thinking": True}
            warnings.add("have reasoning, and so are written with thinking on, although enable_thinking is false")
        if trained[:1] == [0]:
            warnings.add("begin with a reply, which is context only, as no prompt precedes it")
            trained = trained[1:]
        if not trained:
            return Encoded([], set(), warnings)

        sequences = list(self._render(messages, trained, tools, one_row, excerpts=len(trained) > _FEW_REPLIES))
        last = sequences[-1]
        if trained[-1] + 1 < len(messages):  # the messages after the last reply are kept as context
            whole = template.render(messages, tools)
            so_far = "".join(last[:-1])
            last[-1] = whole.removeprefix(so_far) if whole.startswith(so_far) else ""
        replies = dict(zip(trained, (reply for texts in sequences for reply in texts[1::2])))
        warnings.update(self._check(messages, tools, replies, "".join(map("".join, sequences))))
        stops = {self._special.findall(reply[-_ANCHOR:])[-1] for reply in replies.values()}
        stop_ids = set(map(self._tokenizer.convert_tokens_to_ids, stops))
        return Encoded([self._tokenize(texts) for texts in sequences], stop_ids, warnings)

    def _for_template(self, messages: list[Message], tools: list | None) -> tuple[list[Message], list | None, set[str]]:
        """Returns copies of the messages and tools that are safe to render, and warnings."""
        placed = [self._template.place_reasoning(message) for message in messages]
        for message in placed:
            message.pop("train", None)
        messages, escaped_tools = self._escape([placed, tools])
        warnings = {SPECIAL_TOKEN_WARNING} if (messages, escaped_tools) != (placed, tools) else set()
        for message in filter(_has_stray_closing_tag, messages):
            warnings.add(f"have {CLOSE} within a line of a reply, where it is taken for text")
            if CLOSE in self._template.source:  # the template would cut the reply there
                message["content"] = message["content"].replace(CLOSE, CLOSE[0] + _ESCAPE + CLOSE[1:])
        return messages, escaped_tools, warnings

    def _check(self, messages: list[Message], tools: list | None, replies: dict[int, str], whole: str) -> Iterator[str]:
        template = self._template
        if template.writes_date(messages[: min(replies)], tools):
            yield _DATE_WARNING
        yield from accounting.check_context(template, messages[: max(replies)], tools, whole)
        for i, message in enumerate(messages):
            if message["role"] == "assistant":
                yield from accounting.check_reply(template, message, replies.get(i, whole), trained=i in replies)
        for name, value in template.variables.items():
            if name not in template.source and name != "today":
                if isinstance(value, (list, dict)) or " " in str(value):
                    raise Refusal(f"the chat template does not read the variable {name}, on which a reply may depend")
                yield f"have the variable {name}, which the chat template does not read"

    def _render(
        self, messages: list[Message], trained: list[int], tools: list | None, one_row: bool, excerpts: bool
    ) -> Iterator[_Texts]:
        """With `excerpts`, a sequence grows by what the last few turns show, and is checked whole at its end."""
        template = self._template
        while trained:
            last = template.turn(messages[: trained[0]], messages[trained[0]], tools)
            texts = [last.prompt, last.reply]
            rewritten = False
            for previous, i in pairwise(trained):
                history = _excerpt(messages, previous, i) if excerpts else messages[:i]
                index = len(history) - (i - previous)  # of the previous reply, in `history`
                before = template.turn(history[:index], messages[previous], tools) if excerpts else last
                turn = template.turn(history, messages[i], tools)
                if turn.continues(before):
                    context = turn.prompt.removeprefix(before.prompt + before.reply)
                elif one_row:
                    context = template.text_after_reply(history, index, tools, messages[i])
                    rewritten = True
                else:
                    break
                texts += [context, turn.reply]
                last = turn
            done, trained = trained[: len(texts) // 2], trained[len(texts) // 2 :]
            if excerpts and not rewritten and len(done) > 1:
                whole = template.turn(messages[: done[-1]], messages[done[-1]], tools)
                if whole.prompt + whole.reply != "".join(texts):  # a template that numbers its turns gets here
                    yield from self._render(messages, done, tools, one_row, excerpts=False)
                    continue
            yield [*texts, last.trailer]

    def _escape(self, value: Any) -> Any:
        """Breaks up the spelling of special tokens in every string."""
        if isinstance(value, dict):
            return {self._escape(key): self._escape(child) for key, child in value.items()}
        if isinstance(value, list):
            return [self._escape(child) for child in value]
        if not isinstance(value, str):
            return value
        if MARK in value or _ESCAPE in value:
            raise Refusal("the text holds one of the noncharacters U+FDD0 and U+FDD2")
        return value if self._special_tokens else self._special.sub(_break_up, value)

    def _tokenize(self, texts: _Texts) -> tuple[np.ndarray, np.ndarray]:
        """Each text is tokenized on its own, as at inference no token spans the end of the prompt."""
        ids = [self._ids(texts[0]), *(self._ids_after(before, text) for before, text in pairwise(texts))]
        mask = np.repeat((np.arange(len(ids)) % 2).astype(np.uint8), [len(part) for part in ids])
        mask[0] = 0  # nothing predicts the first token
        return np.concatenate([np.array(part, np.uint32) for part in ids]), mask

    def _ids_after(self, before: str, text: str) -> list[int]:
        """Some tokenizers treat the start of a text specially, so it is tokenized after an anchor, which is dropped."""
        tail = before[-_ANCHOR:]
        start = max((match.start() for match in self._special.finditer(tail)), default=0)  # no merge crosses one
        to_ids = self._cached_ids if len(text) < _ANCHOR else self._ids
        merged: list[int] = []  # the last token of an anchor that merged with the text
        for anchor in (tail[start:], "\n", "."):
            anchor_ids = self._cached_ids(anchor)
            if merged and anchor_ids == merged:
                continue
            ids = to_ids(anchor + text)
            if ids[: len(anchor_ids)] == anchor_ids:
                return ids[len(anchor_ids) :]
            merged = anchor_ids[-1:]
        return self._ids(text)

    def _ids(self, text: str) -> list[int]:
        if _ESCAPE not in text:
            return encode(self._tokenizer, text, specials=True)
        ids = []
        for i, piece in enumerate(re.split(f"({self._special.pattern})", text)):  # odd pieces are real special tokens
            ids += encode(self._tokenizer, piece.replace(_ESCAPE, ""), specials=i % 2 == 1)
        return ids


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("train", True)


def _has_stray_closing_tag(message: Message) -> bool:
    """True for the reply "x.split('</think>')", where the tag closes no reasoning."""
    return message["role"] == "assistant" and CLOSE in message["content"] and not inline_reasoning(message["content"])


def _excerpt(messages: list[Message], previous: int, end: int) -> list[Message]:
    """Returns messages[:end] from the user message that precedes messages[previous], with any system message."""
    start = next((i for i in range(previous, 0, -1) if messages[i]["role"] == "user"), 0)
    system = messages[:1] if start and messages[0]["role"] == "system" else []
    return system + messages[start:end]


def _break_up(match: re.Match) -> str:
    return match[0] if match[0] in (OPEN, CLOSE) else match[0][0] + _ESCAPE + match[0][1:]


def _shorten_ids(message: Message) -> Message:
    def short(call_id: object) -> str:
        return hashlib.sha256(str(call_id).encode()).hexdigest()[:9]  # some templates insist on nine characters

    if "tool_calls" in message:
        return message | {"tool_calls": [call | {"id": short(call.get("id"))} for call in message["tool_calls"]]}
    return message | {"tool_call_id": short(message["tool_call_id"])} if "tool_call_id" in message else message
