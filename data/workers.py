"""Tokenizes records on every core, in order. A record that a worker cannot survive is named."""

import contextlib
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from common import host
from common.errors import Refusal
from data import chat, tokenizer
from data.files import Piece
from data.pairs import Pair

Task = list[tuple[str, Any]]  # records, each with its FILE:LINE
_OUT_OF_MEMORY = "a worker ran out of memory on this record; split it up or leave it out"
_inherited: list["Encoder"] = []  # by the workers, when they fork


class Record(NamedTuple):
    where: str
    rows: list[tuple[np.ndarray, np.ndarray | None]]  # ids, and for a conversation which of them are trained on
    warnings: set[str]
    stops: set[int] | None = None
    begins: bool = True  # False for the later pieces of a long text file
    whole: bool = True


class _InSeveralRows(Record):
    more_tokens = 0  # than one row would have


@contextlib.contextmanager
def at(where: str) -> Iterator[None]:
    try:
        yield
    except Refusal as error:
        raise Refusal(f"{where}: {error}") from None
    except MemoryError:
        raise Refusal(f"{where}: {_OUT_OF_MEMORY}") from None


class Encoder:
    def __init__(
        self, text: tokenizer.Text, special_tokens: bool, template_args: dict | None = None, one_row: bool = False
    ) -> None:
        self.text, self._special_tokens = text, special_tokens
        self._template_args, self._one_row = template_args, one_row

    @cached_property
    def chat(self) -> chat.Chat:
        return chat.Chat(self.text.codec, self._special_tokens, self._template_args)

    def record(self, where: str, item: Any) -> Record:
        with at(where):
            if isinstance(item, Piece):
                spelt = self.text.spells_a_special(item.text)
                ids = self.text.document(*item, specials=spelt and self._special_tokens)
                warnings = {chat.SPELT_WARNING} if spelt and not self._special_tokens else set()
                return Record(where, [(ids, None)], warnings, begins=item.first, whole=item.first and item.last)
            if isinstance(item, Pair):
                return self._pair(where, item)
            record = self._conversation(where, item, self._one_row)
            if len(record.rows) > 1:
                record = _InSeveralRows(*record)
                with contextlib.suppress(Refusal):
                    record.more_tokens = _tokens(record) - _tokens(self._conversation(where, item, one_row=True))
            return record

    def _conversation(self, where: str, item: Any, one_row: bool) -> Record:
        more = (item.template_args, one_row) if item.template_args or one_row else ()
        rows, stops, warnings = self.chat.rows(item, item.tools, *more)
        return Record(
            where, [(ids.astype(self.text.dtype), mask) for ids, mask in rows], warnings | item.warnings, stops
        )

    def _pair(self, where: str, pair: Pair) -> Record:
        chosen, rejected = (self._conversation(where, side, one_row=True) for side in pair)
        if not (chosen.rows and rejected.rows) or np.array_equal(chosen.rows[0][0], rejected.rows[0][0]):
            return Record(
                where, [], {"are left out, as the chat template writes their sides alike, or one with no reply"}
            )
        stops = {*(chosen.stops or ()), *(rejected.stops or ())}
        return Record(where, chosen.rows + rejected.rows, chosen.warnings | rejected.warnings, stops)


def _tokens(record: Record) -> int:
    return sum(len(ids) for ids, _ in record.rows)


def encode(tasks: Iterable[Task], encoder: Encoder) -> Iterator[Record]:
    """Only a few tasks are under way at a time, so memory stays flat."""
    _inherited[:] = [encoder]
    cores = host.cores()
    pending: deque[tuple[Task, Future]] = deque()
    try:
        with _pool(cores) as pool:
            for task in tasks:
                if not isinstance(task[0][1], Piece):
                    _ = encoder.chat  # loaded once, before the workers fork
                if encoder.text.name == "bytes":  # sending the text to a worker would cost more than encoding it
                    yield from _work(task)
                    continue
                pending.append((task, pool.submit(_work, task)))
                while len(pending) > 2 * cores:
                    yield from _first_result(pending)
            while pending:
                yield from _first_result(pending)
    except BrokenProcessPool:
        raise _culprit([record for task, _ in pending for record in task]) from None


def _first_result(pending: deque[tuple[Task, Future]]) -> list[Record]:
    result = pending[0][1].result()
    pending.popleft()
    return result


def _culprit(records: Task) -> Refusal:
    """A worker has been killed, and the pool does not say at what. So the records under way are tried one by one."""
    with _pool(1) as pool:
        for record in records:
            try:
                pool.submit(_work, [record]).result()
            except BrokenProcessPool:
                return Refusal(f"{record[0]}: {_OUT_OF_MEMORY}")
    return Refusal(f"{records[0][0]}: a worker was killed at or soon after this record; is memory short?")


def _work(task: Task) -> list[Record]:
    return [_inherited[0].record(where, item) for where, item in task]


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
    def outlive_nobody() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    host.volunteer_for_the_oom_killer()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=outlive_nobody, daemon=True).start()
