"""Decides where each record goes: to validation, or some number of times into the training split."""

import itertools
import math
import pickle
import random
import tempfile
from collections.abc import Callable, Iterator
from operator import attrgetter
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from common.errors import Refusal
from data.workers import Record

_BUCKETS = 1 << 20  # hashes are counted in a table of this size, whatever the number of records
_SAMPLING_BLOCK = 64  # records
_LONG_DOCUMENT = 4096  # tokens


def parse_weights(text: str, inputs: list[str]) -> list[float]:
    try:
        weights = [float(word) for word in text.split(",")]
    except ValueError:
        raise Refusal(f"--weights takes numbers with commas between them, not {text!r}") from None
    if len(weights) != len(inputs):
        raise Refusal(f"--weights has {len(weights)} numbers for {len(inputs)} inputs; quote a glob to make it one")
    if not all(0 <= weight < 1e6 for weight in weights) or not any(weights):
        raise Refusal(f"--weights must be below a million, none may be negative, and not all can be 0: {text}")
    return weights


def is_long_document(record: Record) -> bool:
    return record.is_document and (record.tokens > _LONG_DOCUMENT or not record.whole)


class _Sides:
    """Decides sides by hashes of the content, and so alike for duplicates, and in whatever order the records come."""

    def __init__(self, fraction: float) -> None:
        self._fraction = fraction
        self._counts = np.zeros((2, _BUCKETS), np.uint32)  # of the openings, and of all the prompts
        self._records = 0

    def add(self, record: Record) -> None:
        self._records += 1
        if not record.is_document:
            self._counts[0, record.hashes.opening % _BUCKETS] += 1
            self._counts[1, record.hashes.prompts % _BUCKETS] += 1

    def group(self, record: Record) -> tuple[int, int]:
        """Returns the size and the hash of the record's group. Where an opening is common, later prompts count too."""
        opening, prompts, _ = record.hashes
        size = int(self._counts[0, opening % _BUCKETS])
        is_common = size > self._fraction * self._records
        return (int(self._counts[1, prompts % _BUCKETS]), prompts) if is_common else (size, opening)

    def is_held_out(self, record: Record) -> bool:
        size, key = self.group(record)
        return record.whole and key < self._fraction * 2**64 and size <= self._fraction * self._records


def _replay(spool: BinaryIO) -> Iterator[Record]:
    spool.seek(0)
    while spool.peek(1):  # type: ignore[attr-defined]
        yield pickle.load(spool)


def split(records: Iterator[Record], fraction: float, weighted: bool, folder: Path) -> Iterator[tuple[Record, bool]]:
    """Yields each record, and whether it is held out. With weights, a long document gives its end.

    Records wait in a file in `folder` until their sides are certain: conversations until all have been counted, and
    documents until both sides have one.
    """
    if fraction in (0, 1):
        yield from ((record, bool(fraction)) for record in records)
        return
    sides = _Sides(fraction)
    seen: set[bool] = set()  # the sides that documents have filled
    with tempfile.TemporaryFile(dir=folder) as spool:
        for record in records:
            pickle.dump(record, spool)
            sides.add(record)
            if record.is_document:
                seen |= {sides.is_held_out(record), True} if is_long_document(record) else {sides.is_held_out(record)}
            if len(seen) == 2 and not weighted:
                break
        is_moved = _filling_an_empty_side(sides, spool) if len(seen) < 2 else lambda _: False
        for record in itertools.chain(_replay(spool), records):
            if weighted and is_long_document(record):
                ids = record.sequences[0][0]
                cut = len(ids) - math.ceil(fraction * len(ids))
                yield record._replace(sequences=[(ids[:cut], None)]), False
                yield record._replace(sequences=[(ids[cut:], None)], begins=False), True
            else:
                yield record, sides.is_held_out(record) != is_moved(record)


def _filling_an_empty_side(sides: _Sides, spool: BinaryIO) -> Callable[[Record], bool]:
    """If all records have one side, the smallest group changes sides. If they are one group, a record does."""
    first = next(_replay(spool), None)
    if not first or any(sides.is_held_out(record) != sides.is_held_out(first) for record in _replay(spool)):
        return lambda _: False

    def by_group(record: Record) -> tuple:
        return record.is_document, *sides.group(record)  # among conversations, a document may be a whole input

    key: Callable[[Record], Any]
    for key in (by_group, attrgetter("hashes.whole")):
        if any(key(record) != key(first) for record in _replay(spool)):
            least = min(map(key, _replay(spool)))
            return lambda record: key(record) == least  # noqa: B023
    return sides.is_held_out  # there is only one record, which is trained on


def repeat(records: Iterator[Record], weight: float) -> Iterator[Record]:
    """A fractional weight repeats a seeded sample of the records once more, and the start of each long document."""
    rng = random.Random(0)
    times, fraction = int(weight), weight % 1
    seen = sampled = 0
    while block := list(itertools.islice(records, _SAMPLING_BLOCK if fraction else 1)):
        for record in filter(is_long_document, block):
            yield from itertools.repeat(record, times)
            if length := round(fraction * record.tokens):
                yield record._replace(sequences=[(record.sequences[0][0][:length], None)])
        block = [record for record in block if not is_long_document(record)]
        seen += len(block)
        sample = rng.sample(range(len(block)), min(len(block), int(fraction * seen + 0.5) - sampled))
        sampled += len(sample)
        for i, record in enumerate(block):
            yield from itertools.repeat(record, times + (i in sample))
