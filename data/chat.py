"""A conversation's tokens, by the model's own chat template, and which of them are trained on.

Templates seldom say where a reply lies, and some render earlier turns differently from the last. So the whole
conversation is rendered once more with marks around each reply, which must change nothing else.
"""

import re
from bisect import bisect_left
from operator import itemgetter
from typing import Any

import numpy as np

from data.tokenizer import backend
from refusal import Refusal

Messages = list[dict[str, Any]]
PLAIN = (  # for --chat_template=plain: needs no token that a base model lacks
    "{% if bos_token and bos_token != eos_token %}{{ bos_token }}{% endif %}"
    "{% for m in messages %}{{ m.role | capitalize + ':\\n' + m.content }}"
    "{% if m.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
_OPEN, _CLOSE, _SPELT = "\ufdd0", "\ufdd1", "\ufdd2"  # Unicode keeps these for a program's own use
_end = itemgetter(1)
_MARK = re.compile(f"[{_OPEN}{_CLOSE}{_SPELT}]")


class Chat:
    def __init__(self, codec: Any) -> None:
        if not codec.chat_template:
            raise Refusal(
                "the tokenizer has no chat template; use its chat model's tokenizer, or prepare the data with "
                "--chat_template=plain (or the name of a model that has one, or a .jinja file)"
            )
        self._codec = codec
        self._special = {i: t.content for i, t in codec.added_tokens_decoder.items() if t.special}
        if not self._special:
            raise Refusal("the tokenizer has no special token to end a turn with; use gpt2 or a model's tokenizer")
        self._spelt = re.compile("|".join(map(re.escape, sorted(self._special.values(), key=len, reverse=True))))
        self._turn_end = re.compile(rf"\s*({self._spelt.pattern})")

    def _render(self, messages: Messages, prompt: bool = False) -> str:
        try:
            return self._codec.apply_chat_template(messages, tokenize=False, add_generation_prompt=prompt)
        except Exception as error:  # a template is a program, and may raise anything
            raise Refusal(f"the chat template refuses this conversation: {error}") from None

    def _locate(self, messages: Messages, prompt: bool = False) -> tuple[str, list[tuple[str, int]]]:
        """The rendered text, and where each mark falls in it."""
        text = self._render(messages, prompt)
        if _MARK.search(text):
            raise Refusal("the text holds one of the noncharacters U+FDD0 to U+FDD2")
        for trimmed in (False, True):  # if the template trims a reply, the marks go inside its white space
            marked = []
            for message in messages:
                content = self._spelt.sub(lambda found: _SPELT + found[0], message["content"])
                if message["role"] == "assistant":
                    start = len(content) - len(content.lstrip()) if trimmed else 0
                    end = max(start, len(content.rstrip())) if trimmed else len(content)
                    content = f"{content[:start]}{_OPEN}{content[start:end]}{_CLOSE}{content[end:]}"
                marked.append(message | {"content": content})
            rendered = self._render(marked, prompt)
            if _MARK.sub("", rendered) == text:
                return text, [(found[0], found.start() - i) for i, found in enumerate(_MARK.finditer(rendered))]
        raise Refusal("the chat template rewrites a reply so that it cannot be found; try --chat_template=plain")

    def _tokens(self, text: str, marks: list[tuple[str, int]]) -> tuple[list[int], list[tuple[int, int]]]:
        """Ids, and each one's span of characters. A special token that a message merely spells is encoded as text."""
        encoding = backend(self._codec, specials=True).encode(text, add_special_tokens=False)
        ids, spans = encoding.ids, encoding.offsets
        if spelt := [at for mark, at in marks if mark == _SPELT]:
            fake = {encoding.char_to_token(at) for at in spelt}
            real = [-1, *(i for i, id in enumerate(ids) if id in self._special and i not in fake), len(ids)]
            for a, b in reversed(list(zip(real, real[1:]))):
                if fake.intersection(range(a + 1, b)):
                    start, end = spans[a][1] if a >= 0 else 0, spans[b][0] if b < real[-1] else len(text)
                    again = backend(self._codec, specials=False).encode(text[start:end], add_special_tokens=False)
                    ids[a + 1 : b], spans[a + 1 : b] = again.ids, [(start + i, start + j) for i, j in again.offsets]
        return ids, spans

    def prompt(self, messages: Messages) -> list[int]:
        return self._tokens(*self._locate(messages, prompt=True))[0]

    def encode(self, messages: Messages) -> tuple[np.ndarray, np.ndarray, set[int]]:
        """The ids; a mask of each reply and the token that ends it; and those ending tokens."""
        text, marks = self._locate(messages)
        ids, spans = self._tokens(text, marks)
        trained, stops, start, replies = np.zeros(len(ids), np.uint8), set(), None, 0
        for mark, at in marks:
            if mark == _OPEN:
                start = at
            elif mark == _CLOSE:
                ending = self._turn_end.match(text, at)
                if not ending:
                    raise Refusal("the chat template ends a reply with no special token; try --chat_template=plain")
                start = self._reply_start(text, at) if start is None else start
                first = min(bisect_left(spans, start + 1, key=_end), bisect_left(spans, (start,)))
                trained[first : bisect_left(spans, (at,))] = start < at  # every token that holds some of the reply
                end = bisect_left(spans, ending.end(1), key=_end)
                trained[end], start, replies = 1, None, replies + 1
                stops.add(ids[end])
        if replies != sum(message["role"] == "assistant" for message in messages):
            raise Refusal("the chat template leaves out or repeats a reply; try --chat_template=plain")
        trained[0] = 0  # nothing precedes it to predict it from
        return np.array(ids, np.uint32), trained, stops

    def _reply_start(self, text: str, end: int) -> int:
        """Where the template has rebuilt a reply's beginning, as Qwen3 does with reasoning: after the turn's header."""
        question = [{"role": "user", "content": "?"}]
        header = self._render(question, prompt=True).removeprefix(self._render(question))
        if not header or header not in text[:end]:
            raise Refusal("the chat template hides where a reply begins; try --chat_template=plain")
        return text.rindex(header, 0, end) + len(header)
