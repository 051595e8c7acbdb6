"""Tokenizes records on every core, in order. If a record kills its worker, the error names that record."""

import contextlib
import hashlib
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence, Set
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np

from common import host
from common.errors import Refusal
from data import chat, tokenizer
from data.files import Piece
from data.pairs import Pair
from data.records import Conversation
from data.template import reasoning_of

Item = Piece | Conversation | Pair
Task = list[tuple[str, Item]]  # each item comes with its FILE:LINE
OUT_OF_MEMORY = "a worker ran out of memory on this record; split it up or leave it out"
_encoder: "Encoder"  # the workers inherit this when they fork


class Hashes(NamedTuple):
    """These are 64-bit hashes of a record's content. For a document, all three are of its text."""

    opening: int  # all that precedes the first trained reply
    prompts: int  # all but the trained replies
    whole: int


def _hashes(item: Item) -> Hashes:
    def digest(text: str) -> int:
        return int.from_bytes(hashlib.sha1(text.encode(), usedforsecurity=False).digest()[:8], "little")

    if isinstance(item, Piece):
        return Hashes(*[digest(item.text.rstrip())] * 3)
    sides = item if isinstance(item, Pair) else [item]
    texts = [[f"{m['role']}\0{m['content']}\0{m.get('reasoning')}{_calls(m)}" for m in side] for side in sides]
    trained = [i > 0 and chat.is_trained(message) for i, message in enumerate(sides[0])]
    opening = texts[0][: trained.index(True) if any(trained) else 0]
    prompts = opening if len(sides) > 1 else [text for text, is_trained in zip(texts[0], trained) if not is_trained]
    whole = [text for side in texts for text in side]
    return Hashes(*(digest("\0".join([str(sides[0].tools), *part])) for part in (opening, prompts, whole)))


def _calls(message: dict) -> list:
    return [call["function"] for call in message.get("tool_calls", ())]


class Record(NamedTuple):
    where: str
    sequences: Sequence[tuple[np.ndarray, np.ndarray | None]]  # ids and loss mask; a document has no mask
    warnings: set[str]
    stop_ids: Set[int] = frozenset()
    begins: bool = True  # False for the later pieces of a long text file
    whole: bool = True
    extra_tokens: int = 0  # beyond what --one_row=True would give
    hashes: Hashes = Hashes(0, 0, 0)
    input: int = 0  # which of the weighted inputs it is from

    @property
    def is_document(self) -> bool:
        return self.sequences[0][1] is None

    @property
    def tokens(self) -> int:
        return sum(len(ids) for ids, _ in self.sequences)


@contextlib.contextmanager
def at(where: str) -> Iterator[None]:
    try:
        yield
    except Refusal as error:
        raise Refusal(f"{where}: {error}") from None
    except MemoryError:
        raise Refusal(f"{where}: {OUT_OF_MEMORY}") from None


@dataclass
class Encoder:
    text: tokenizer.Text
    special_tokens: bool | None
    template_args: dict
    one_row: bool

    @cached_property
    def chat(self) -> chat.Chat:
        return chat.Chat(self.text.tokenizer, self.special_tokens, self.template_args)

    def record(self, where: str, item: Item) -> Record:
        with at(where):
            if isinstance(item, Piece):
                return self._document(where, item)
            if isinstance(item, Pair):
                return self._pair(where, item)
            record = self._conversation(where, item, self.one_row)
            if len(record.sequences) > 1:
                with contextlib.suppress(Refusal):
                    extra_tokens = record.tokens - self._conversation(where, item, one_row=True).tokens
                    return record._replace(extra_tokens=extra_tokens)
            return record

    def _document(self, where: str, piece: Piece) -> Record:
        spelt = self.text.special_tokens_in(piece.text)
        text = piece.text.strip() if spelt else ""
        if self.special_tokens is None and len(spelt) > 1 and (text.startswith(spelt) or text.endswith(spelt)):
            raise Refusal(
                f"the text looks formatted, with {' and '.join(spelt[:2])}. Give --special_tokens=True to read those "
                "as tokens, or --special_tokens=False if it only quotes them"
            )
        ids = self.text.document(*piece, specials=bool(spelt and self.special_tokens))
        warnings = {chat.SPECIAL_TOKEN_WARNING} if spelt and not self.special_tokens else set()
        return Record(where, [(ids, None)], warnings, begins=piece.first, whole=piece.first and piece.last)

    def _conversation(self, where: str, item: Conversation, one_row: bool, always_thinks: bool = False) -> Record:
        encoded = self.chat.encode(item, item.tools, item.template_args, one_row, always_thinks)
        sequences = [(ids.astype(self.text.dtype), mask) for ids, mask in encoded.sequences]
        return Record(where, sequences, encoded.warnings | item.warnings, encoded.stop_ids)

    def _pair(self, where: str, pair: Pair) -> Record:
        first_replies = [next(filter(chat.is_trained, side)) for side in pair]
        only_one_thinks = len({bool(reasoning_of(reply)) for reply in first_replies}) > 1
        chosen, rejected = (self._conversation(where, side, True, only_one_thinks) for side in pair)
        both = [*chosen.sequences, *rejected.sequences]
        if len(both) < 2 or np.array_equal(both[0][0], both[1][0]):
            warning = "are left out, as the chat template writes their sides alike, or one with no reply"
            return Record(where, [], {warning})
        if len({ids[: cast(np.ndarray, mask).argmax()].tobytes() for ids, mask in both}) > 1:
            raise Refusal("the chat template gives the chosen and the rejected reply different prompts")
        return Record(where, both, chosen.warnings | rejected.warnings, chosen.stop_ids | rejected.stop_ids)


def encode(tasks: Iterable[Task], encoder: Encoder) -> Iterator[Record]:
    """Only a few tasks are under way at a time, so memory stays flat."""
    global _encoder
    _encoder = encoder
    cores = host.cores()
    pending: deque[tuple[Task, Future]] = deque()

    def collect(leave: int) -> Iterator[Record]:
        while len(pending) > leave:
            yield from pending[0][1].result()
            pending.popleft()

    try:
        with _pool(cores) as pool:
            for task in tasks:
                if not isinstance(task[0][1], Piece):
                    _ = encoder.chat  # loads the template once, before the workers fork
                if encoder.text.name == "bytes":  # sending the text to a worker would cost more than encoding it
                    yield from _work(task)
                else:
                    pending.append((task, pool.submit(_work, task)))
                    yield from collect(leave=2 * cores)
            yield from collect(leave=0)
    except BrokenProcessPool:
        raise _find_culprit([item for task, _ in pending for item in task]) from None


def _find_culprit(suspects: Task) -> Refusal:
    """The pool does not say which record killed a worker, so the records under way are tried one by one."""
    with _pool(1) as pool:
        for where, item in suspects:
            try:
                pool.submit(_work, [(where, item)]).result()
            except BrokenProcessPool:
                return Refusal(f"{where}: {OUT_OF_MEMORY}")
    return Refusal(f"{suspects[0][0]}: a worker was killed at or soon after this record; is memory short?")


def _work(task: Task) -> list[Record]:
    return [_encoder.record(where, item)._replace(hashes=_hashes(item)) for where, item in task]


@contextlib.contextmanager
def _pool(size: int) -> Iterator[ProcessPoolExecutor]:
    others = set(multiprocessing.active_children())
    with ProcessPoolExecutor(size, multiprocessing.get_context("fork"), _start_worker) as pool:
        try:
            yield pool
        except BaseException:  # after an error or Ctrl-C, nobody waits for a record that takes long
            for worker in set(multiprocessing.active_children()) - others:
                worker.kill()
            raise


def _start_worker() -> None:
    def exit_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    host.volunteer_for_the_oom_killer()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()
