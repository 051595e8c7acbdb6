"""A conversation's rows of tokens, and which of those are trained on.

One rule decides. A reply's context is the template's generation prompt for the turns before it, and the trained
tokens are all that the model must then write, through the token that ends its turn. Replies share a row where one's
prompt begins with the row so far; where the template rewrites earlier turns, a new row begins.
"""

import json
import re
from collections.abc import Iterator
from functools import partial
from itertools import islice, pairwise
from typing import Any, NamedTuple

import numpy as np

from data.template import CLOSE, MARK, OPEN, Messages, Template, Turn
from data.tokenizer import backend, spelling_of_specials
from refusal import Refusal

__all__ = ["PLAIN", "Chat", "Messages"]

PLAIN = (  # for --chat_template=plain: needs no token that a base model lacks
    "{% if bos_token and bos_token != eos_token %}{{ bos_token }}{% endif %}"
    "{% if tools %}{{ 'Tools:\\n' + tools | tojson + '\\n\\n' }}{% endif %}"
    "{% for m in messages %}{{ m.role | capitalize + ':\\n' + m.content }}"
    "{% for call in m.tool_calls or [] %}{{ '<tool_call>' + call.function | tojson + '</tool_call>' }}{% endfor %}"
    "{% if m.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
SPELT_WARNING = "spell a special token, which stays text; --special_tokens=True reads it as that token"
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

    def __init__(self, codec: Any, special_tokens: bool = False) -> None:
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

    def prompt(self, messages: Messages, tools: list | None = None, thinking: bool | None = None) -> list[int]:
        messages, tools = self._escaped([[self._template.native(message) for message in messages], tools])
        return self._ids(self._template.render(messages, tools, True, thinking))

    def encode(self, messages: Messages) -> tuple[np.ndarray, np.ndarray, set[int]]:
        """The ids and the mask of the conversation's last row, which is usually all of it; and the ending tokens."""
        encoded = self.rows(messages)
        return *encoded.rows[-1], encoded.stops

    def rows(self, messages: Messages, tools: list | None = None) -> Encoded:
        """A message may have `reasoning`, `tool_calls`, and `train` False if it is a reply that is only context."""
        trained = [i for i, m in enumerate(messages) if m["role"] == "assistant" and m.get("train", True)]
        given = [[self._template.native({k: v for k, v in m.items() if k != "train"}) for m in messages], tools]
        messages, tools = self._escaped(given)
        warnings = {SPELT_WARNING} if [messages, tools] != given else set()
        if trained[:1] == [0]:
            warnings.add("begin with a reply, which is context only, as no prompt precedes it")
            trained = trained[1:]
        rows = list(self._texts(messages, trained, tools, at_once=len(trained) <= _FEW))
        if not rows:
            return Encoded([], set(), warnings)
        if trained[-1] + 1 < len(messages):
            whole, so_far = self._template.render(messages, tools, False, None), "".join(rows[-1][:-1])
            rows[-1][-1] = whole.removeprefix(so_far) if whole.startswith(so_far) else ""
        replies = [reply for row in rows for reply in row[1::2]]
        warnings |= set(self._cuts(messages, trained, tools, replies, "".join(rows[-1])))
        encoded = [self._tokens(row) for row in rows]
        stops = {self._codec.convert_tokens_to_ids(self._special.findall(reply[-_ANCHOR:])[-1]) for reply in replies}
        return Encoded(encoded, stops, warnings)

    def _texts(self, messages: Messages, trained: list[int], tools: list | None, at_once: bool) -> Iterator[_Row]:
        """Unless `at_once`, a row grows by what a short excerpt shows, and is checked against the whole at its end."""

        def turn(i: int, start: int = 0) -> Turn:
            system = messages[:1] if start and messages[0]["role"] == "system" else []
            return self._template.turn([*system, *messages[start:i]], messages[i], tools)

        done = 0
        while done < len(trained):
            last = turn(trained[done])
            row, first = [last.prompt, last.reply], done
            for previous, i in pairwise(islice(trained, first, None)):
                start = 0 if at_once else next((j for j in range(previous, 0, -1) if messages[j]["role"] == "user"), 0)
                before = last if at_once else turn(previous, start)
                following = turn(i, start)
                if not following.prompt.startswith(before.prompt + before.reply):
                    break
                row += [following.prompt[len(before.prompt + before.reply) :], following.reply]
                last = following
            done = first + len(row) // 2
            if not at_once and len(row) > 2 and "".join(turn(trained[done - 1])[:2]) != "".join(row):
                yield from self._texts(messages, trained[first:done], tools, at_once=True)
            else:
                yield [*row, last.trailer]

    def _cuts(
        self, messages: Messages, trained: list[int], tools: list | None, replies: list[str], last_row: str
    ) -> Iterator[str]:
        """What the template has left out."""
        for i, reply in zip(trained, replies):
            message = messages[i]
            names = [call["function"]["name"] for call in message.get("tool_calls", ())]
            if any(reply.count(name) < names.count(name) for name in names):
                what = "tool calls" if names[0] not in reply else "several tool calls in one reply"
                raise Refusal(f"the chat template cannot write {what}; use one that can, such as --chat_template=plain")
            if self._template.reasoning_of(message) not in reply:
                yield "have reasoning that the chat template leaves out or rewrites"
            if message["content"].rpartition(CLOSE)[2].strip() not in reply:
                yield "have a reply that the chat template leaves out or rewrites"
        at = 0
        for message in (message for message in messages[: trained[-1]] if message["role"] != "assistant"):
            text = message["content"].strip()
            spellings = (text, json.dumps(text, ensure_ascii=False)[1:-1])
            start = 0 if message["role"] == "system" else at
            found = next((place for spelling in spellings if (place := last_row.find(spelling, start)) >= 0), None)
            if found is None:
                yield f"have a {message['role']} message that the chat template leaves out or rewrites"
            elif message["role"] != "system":
                at = found
        first_prompt = partial(self._template.render, messages[: trained[0]], prompt=True, thinking=None)
        if tools and first_prompt(tools) == first_prompt(None):
            yield "have tools, whose schemas the chat template leaves out"

    def _escaped(self, value: Any) -> Any:
        """With the spelling of special tokens broken up, in every string."""
        if isinstance(value, dict):
            return {key: self._escaped(part) for key, part in value.items()}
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
        for anchor in (before[-_ANCHOR:], "\n", "."):
            lead, ids = self._ids(anchor), self._ids(anchor + text)
            if ids[: len(lead)] == lead:
                return ids[len(lead) :]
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
