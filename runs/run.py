"""All that a run in progress consists of."""

import math
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

import hub
import model
from configure.needs import _padding
from configure.settings import Settings
from data.loader import Rows, Split
from formats.arrangement import PLAIN, Arrangement
from layers.costs import Load
from layers.unit import costs_of
from runs.outdir import OutDir, Progress
from stream import Batch, Engine


@dataclass
class Run:
    s: Settings
    shape: model.GPT
    engine: Engine
    train: Split  # None in a run that takes no step and has no data, such as a merge
    val: Split | None
    out: OutDir
    progress: Progress
    resumed: bool
    files: hub.Files  # what a checkpoint holds beside its tensors
    record: dict[str, Any] = field(default_factory=dict)  # the settings and the data, as a checkpoint records them
    arrangement: Arrangement = PLAIN  # of the tensors in a checkpoint's files
    most_tokens: float = math.inf  # in the largest step that would fit

    @property
    def finished(self) -> bool:
        return self.progress.iter >= self.s.max_iters

    @cached_property
    def _without_dropout(self) -> list[model.Unit]:
        return model.units(replace(self.shape, dropout=0.0)) if self.s.dropout else self.engine.units

    def val_loss(self, val: Split) -> float:
        """On the same rows each time."""
        return self.mean_loss(val, first=0, n=min(len(val), self.s.eval_iters * self.s.batch_size), seed=0)

    def mean_loss(self, data: Split, first: int, n: int, seed: int) -> float:
        """Over n rows, with no dropout and no update."""
        at_once = self.s.rows * min(2, self.shape.n_layer)  # a pass keeps no inputs, so it has room for more
        loss, targets = 0.0, 0
        for done in range(0, n, at_once):
            rows = data.take(first + done, min(at_once, n - done), seed)
            loss += self.engine.loss(micro_batches(self.s, self.shape, self.engine, data, rows), self._without_dropout)
            targets += rows.targets
        return loss / targets


def rows_in_epochs(epochs: float, data: Split) -> int:
    return math.ceil(round(epochs * len(data), 9))


def rows_in_step(s: Settings, data: Split, first_row: int) -> int:
    if not s.step_tokens:
        return s.rows
    fitting = next(data.step_sizes(first_row, s.step_tokens, s.seed))
    left = rows_in_epochs(s.epochs, data) - first_row if s.epochs else 0
    return min(fitting, left) if left > 0 else fitting  # the last step ends with the last epoch


def micro_batches(s: Settings, shape: model.GPT, engine: Engine, data: Split, rows: Rows) -> list[Batch]:
    """This rank's part of `rows`."""
    ranks = engine.device.ranks
    return rows.batches(s.batch_size, ranks.rank, ranks.size, *_padding(s, shape, data.ragged))


_units = cache(model.units)


@cache
def row_flop(shape: model.GPT, length: int) -> float:
    """Model FLOP of forward and backward, for a row of that many tokens.

    Measuring takes time, so a row that is shorter than the run's longest goes by a line through two lengths.
    """
    long, short = shape.row_length, max(1, shape.row_length // 4)
    if length < long and length != short:
        at_short, at_long = row_flop(shape, short) / short, row_flop(shape, long) / long  # for each token
        return length * (at_short + (at_long - at_short) * (length - short) / (long - short))
    return sum(costs.model_flop for costs in costs_of(_units(shape), Load(length, length)))
