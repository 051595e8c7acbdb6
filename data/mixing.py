"""Decides where each record goes: to validation, or some number of times into the training split."""

import itertools
import math
import random
from collections.abc import Iterator

from common.errors import Refusal
from data.workers import Record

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


def _is_long_document(record: Record) -> bool:
    return record.is_document and record.tokens > _LONG_DOCUMENT


def split(records: Iterator[Record], fraction: float, weighted: bool) -> Iterator[tuple[Record, bool]]:
    """Yields each record, and whether it is held out. The number held out stays within one of the fraction.

    If there are two records, one at least is held out. With weights, a long document gives its end instead.
    """
    rng = random.Random(0)
    n_train = n_val = 0
    for record, following in itertools.pairwise(itertools.chain(records, [None])):
        assert record
        if fraction in (0, 1):
            yield record, bool(fraction)
        elif weighted and _is_long_document(record):
            ids = record.sequences[0][0]
            cut = len(ids) - math.ceil(fraction * len(ids))
            yield record._replace(sequences=[(ids[:cut], None)]), False
            yield record._replace(sequences=[(ids[cut:], None)], begins=False), True
        else:
            owed = fraction * (n_train + n_val + 1) - n_val
            last_chance = not following and not n_val and (weighted or not record.is_document)
            held_out = bool(record.whole and n_train and (rng.random() < owed or last_chance))
            n_val += held_out
            n_train += record.begins and not held_out
            yield record, held_out


def repeat(records: Iterator[Record], weight: float) -> Iterator[Record]:
    """A fractional weight repeats a seeded sample of the records once more, and the start of each long document."""
    rng = random.Random(0)
    times, fraction = int(weight), weight % 1
    seen = sampled = 0
    while block := list(itertools.islice(records, _SAMPLING_BLOCK if fraction else 1)):
        for record in filter(_is_long_document, block):
            yield from itertools.repeat(record, times)
            if length := round(fraction * record.tokens):
                yield record._replace(sequences=[(record.sequences[0][0][:length], None)])
        block = [record for record in block if not _is_long_document(record)]
        seen += len(block)
        sample = rng.sample(range(len(block)), min(len(block), int(fraction * seen + 0.5) - sampled))
        sampled += len(sample)
        for i, record in enumerate(block):
            yield from itertools.repeat(record, times + (i in sample))
