"""What a run will go through, counted before it starts: its steps and tokens, and what block_size cuts off."""

import contextlib
import itertools
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from checkpoint.outdir import Progress
from common.errors import Refusal
from configure.settings import Settings
from data import loader
from runs import resume
from runs.run import rows_in_epochs

_MOST_ROWS, _MOST_EPOCHS = 10**7, 1000  # that are counted; the rest of a longer run is estimated from them


class Outlook(NamedTuple):
    steps: int  # of the whole run
    done: int
    tokens: int  # in those that are still to come
    epochs: float
    different_tokens: int  # in the rows that it will visit, those of an evaluation too
    truncation: str


def outlook(s: Settings, vocab_size: int, progress: Progress) -> Outlook | None:
    """None without the data. A fault in that is named later, as memory is checked first."""
    if loader.find(s.dataset):
        with contextlib.suppress(Refusal, OSError):
            return _count(s, loader.Dataset(s.dataset).split("train", s.block_size, vocab_size), progress)
    return None


def _count(s: Settings, train: loader.Split, progress: Progress) -> Outlook:
    if s.epochs is not None:
        s = replace(s, max_iters=resume.steps_for_epochs(s, s.epochs, train, progress))
    steps = max(0, s.max_iters - progress.iter)
    rows, most = steps * s.rows, min(_MOST_ROWS, _MOST_EPOCHS * len(train))
    if s.step_tokens and train.ragged:
        sizes = itertools.islice(train.step_sizes(progress.rows, s.step_tokens, s.seed), steps)
        for counted_steps, taken in enumerate(itertools.accumulate(sizes), 1):
            rows = taken * steps // counted_steps
            if taken > most:
                break
    if s.step_tokens and s.epochs is not None:
        rows = max(0, rows_in_epochs(s.epochs, train) - progress.rows)
    lengths = np.array([s.block_size]) if train.lengths is None else train.lengths
    counted = min(rows, most) if train.ragged else 0
    tokens = int(lengths[train._order(progress.rows, counted, s.seed)].sum() + (rows - counted) * lengths.mean())
    different = min(tokens, len(train) * lengths.mean()) + s.eval_iters * s.batch_size * lengths.mean()
    return Outlook(
        s.max_iters, progress.iter, tokens, (progress.rows + rows) / len(train), int(different), train._truncation()
    )
