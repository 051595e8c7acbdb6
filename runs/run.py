"""All that a run in progress consists of."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

import model
from checkpoint.outdir import OutDir, Progress
from common import hub
from configure.settings import Settings
from data.loader import Rows, Split
from engine.ranks import Ranks
from engine.weighing import StepObjective
from layers import heads
from layers.costs import Load
from layers.objectives import OBJECTIVES, Tokens
from layers.unit import costs_of
from plan.memory import _padding
from stream import Batch, Engine
from zoo.names import PLAIN, Arrangement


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
    more_val: dict[str, Split] = field(default_factory=dict)  # by their folders' names
    _figures: dict[str, float] = field(default_factory=dict)  # of the last evaluation

    @property
    def finished(self) -> bool:
        return self.progress.iter >= self.s.max_iters

    @cached_property
    def _without_dropout(self) -> list[model.Unit]:
        return _units(replace(self.shape, dropout=0.0))

    def val_loss(self, val: Split) -> float:
        """On the same rows each time."""
        self._figures = self._evaluate(val, *_evaluated_rows(self.s, val))
        return self._figures["loss"]

    def validation(self, val: Split) -> dict[str, float]:
        """An evaluation's figures for the log."""
        figures = {"val_loss": self.val_loss(val)}
        figures |= {f"val_{name}": value for name, value in self._figures.items() if name != "loss"}
        return figures | {f"val_loss_{name}": self.val_loss(split) for name, split in self.more_val.items()}

    def mean_loss(self, data: Split, first: int, n: int, seed: int) -> float:
        """Over n rows, with no dropout and no update."""
        return self._evaluate(data, first, n, seed)["loss"]

    def _evaluate(self, data: Split, first: int, n: int, seed: int) -> dict[str, float]:
        """By the objective; or by cross-entropy, if that needs pairs and the data has none."""
        s, engine, units = self.s, self.engine, self._without_dropout
        at_once = s.rows * min(2, self.shape.n_layer)  # a pass keeps no inputs, so it has room for more
        function = OBJECTIVES[s.objective].function if data._sides == s._sides else None
        loss, seen, losses = 0.0, Rows([], s.block_size), []
        for rows in _in_passes(data, first, n, seed, at_once):
            batches = micro_batches(s, self.shape, engine, data, rows)
            if function:
                head = heads.head(units[-1], heads.token_losses, self.shape)
                losses += _by_row(engine.device.ranks, rows, batches, iter(engine._per_token(batches, head, units)))
            else:
                loss += engine.loss(batches, [*units[:-1], engine.units[-1]] if s.teacher else units)
            seen.rows.extend(rows.rows)
        if not function:
            return {"loss": loss / seen.targets}
        value, figures = function(Tokens(_table(losses), *_trained_and_reference(data, seen)), s)
        return {name: float(it) for name, it in ({"loss": value} | figures).items()}


def _evaluated_rows(s: Settings, val: Split) -> tuple[int, int, int]:
    """As (first, n, seed)."""
    return 0, min(len(val), s.eval_iters * s.batch_size), 0


def _in_passes(data: Split, first: int, n: int, seed: int, at_once: int) -> Iterator[Rows]:
    return (data.take(first + done, min(at_once, n - done), seed) for done in range(0, n, at_once))


def _by_row(ranks: Ranks, rows: Rows, batches: list[Any], values: Iterator[Tensor]) -> list[np.ndarray]:
    """Every rank's values for its micro-batches, as one array for each of `rows`."""
    ours = {i: it[: len(rows.rows[i][0])].numpy() for batch in batches for i, it in zip(batch.rows, next(values))}
    everyone = {i: it for theirs in ranks.agree(ours) for i, it in theirs.items()}
    return [everyone[i] for i in range(len(rows.rows))]


def _table(rows: list[np.ndarray], length: int = 0) -> Tensor:
    """Padded with zeros, to `length` or to the longest."""
    table = np.zeros((len(rows), length or max(map(len, rows)), *rows[0].shape[1:]), np.float32)
    for place, row in zip(table, rows):
        place[: len(row)] = row
    return torch.from_numpy(table)


def _trained_and_reference(data: Split, rows: Rows) -> tuple[Tensor, Tensor]:
    trained = _table([y >= 0 for _, y in rows.rows])
    return trained, _table([data.scores[row][:, 0] for row in rows.rows]) if data.scores else torch.zeros_like(trained)


def _step_objective(s: Settings, shape: model.GPT, data: Split, rows: Rows, batches: list[Any]) -> dict[str, Any]:
    """What `Engine.step` needs for an objective that is no sum over the tokens."""
    if not (function := OBJECTIVES[s.objective].function):
        return {}
    head, places = heads.head(_units(shape)[-1], heads.token_losses, shape), [torch.tensor(b.rows) for b in batches]
    return {"objective": StepObjective(lambda t: function(t, s), head, *_trained_and_reference(data, rows), places)}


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
    batches: list[Any] = rows.batches(
        data._sides * s.batch_size, ranks.rank, ranks.size, *_padding(s, shape, data.ragged)
    )
    for batch in batches if s.teacher and data.scores else ():
        batch.side = {"teacher": _table([data.scores[rows.rows[i]] for i in batch.rows], batch.x.size(1))}
    return batches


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
