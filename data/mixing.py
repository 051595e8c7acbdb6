"""Where each record goes: to validation, or so many times into the training split."""

import itertools
import math
import random
from collections.abc import Iterator

from common.errors import Refusal
from data.workers import Record

_DRAWN_AMONG = 64  # records
_LONG = 4096  # tokens


def read_weights(text: str, inputs: list[str]) -> list[float]:
    try:
        weights = [float(word) for word in text.split(",")]
    except ValueError:
        raise Refusal(f"--weights takes numbers with commas between them, not {text!r}") from None
    if len(weights) != len(inputs):
        raise Refusal(f"--weights has {len(weights)} numbers for {len(inputs)} inputs; quote a glob to make it one")
    if not all(0 <= weight < 1e6 for weight in weights) or not any(weights):
        raise Refusal(f"--weights must be below a million, none may be negative, and not all can be 0: {text}")
    return weights


class Splitter:
    """Holds records out at random, but never more than one from the fraction; and one at least, if there are two."""

    def __init__(self, fraction: float, cuts_documents: bool) -> None:
        self._fraction, self._cuts_documents, self._chance = fraction, cuts_documents, random.Random(0)
        self._trained = self._held = 0

    def split(self, records: Iterator[Record]) -> Iterator[tuple[Record, bool]]:
        """Each, and whether it is held out."""
        for record, following in itertools.pairwise(itertools.chain(records, [None])):
            assert record
            ids, mask = record.rows[0]
            if self._fraction == 1:
                yield record, True
            elif self._cuts_documents and mask is None and len(ids) > _LONG and self._fraction:
                cut = len(ids) - math.ceil(self._fraction * len(ids))
                yield record._replace(rows=[(ids[:cut], None)]), False
                yield record._replace(rows=[(ids[cut:], None)], begins=False), True
            else:
                owed = self._fraction * (self._trained + self._held + 1) - self._held
                needed = (
                    not following and self._fraction and not self._held and (mask is not None or self._cuts_documents)
                )
                held = bool(record.whole and self._trained and (self._chance.random() < owed or needed))
                self._held += held
                self._trained += record.begins and not held
                yield record, held


def repeated(records: Iterator[Record], weight: float) -> Iterator[Record]:
    """In all, the whole number nearest to `weight` times theirs. Which come once more is drawn with a fixed seed."""
    chance, seen, extra = random.Random(0), 0, 0
    while block := list(itertools.islice(records, _DRAWN_AMONG if weight % 1 else 1)):
        long = [it for it in block if it.rows[0][1] is None and len(it.rows[0][0]) > _LONG]
        for record in long:  # of a long document, the fraction is its start
            ids = record.rows[0][0]
            yield from itertools.repeat(record, int(weight))
            if part := round(weight % 1 * len(ids)):
                yield record._replace(rows=[(ids[:part], None)])
        block = [record for record in block if not any(record is it for it in long)]
        seen += len(block)
        drawn = chance.sample(range(len(block)), min(len(block), int(weight % 1 * seen + 0.5) - extra))
        extra += len(drawn)
        for i, record in enumerate(block):
            yield from itertools.repeat(record, int(weight) + (i in drawn))
