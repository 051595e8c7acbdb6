"""All that a run in progress consists of."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import hub
import model
from configure.settings import Settings
from data.loader import Rows, Split
from runs.outdir import OutDir, Progress
from stream import Batch, Engine


@dataclass
class Run:
    s: Settings
    shape: model.GPT
    engine: Engine
    train: Split
    val: Split | None
    out: OutDir
    progress: Progress
    resumed: bool
    files: hub.Files  # what a checkpoint holds beside its tensors
    record: dict[str, Any] = field(default_factory=dict)  # the settings and the data, as a checkpoint records them

    @property
    def finished(self) -> bool:
        return self.progress.iter >= self.s.max_iters

    @cached_property
    def _without_dropout(self) -> list[model.Unit]:
        return model.units(replace(self.shape, dropout=0.0)) if self.s.dropout else self.engine.units

    def mean_loss(self, data: Split, first: int, n: int, seed: int) -> float:
        """Over n rows, with no dropout and no update."""
        at_once = self.s.rows * min(2, self.shape.n_layer)  # a pass keeps no inputs, so it has room for more
        loss, targets = 0.0, 0
        for done in range(0, n, at_once):
            rows = data.take(first + done, min(at_once, n - done), seed)
            loss += self.engine.loss(micro_batches(self.s, self.engine, data, rows), self._without_dropout)
            targets += rows.targets
        return loss / targets


def micro_batches(s: Settings, engine: Engine, data: Split, rows: Rows) -> list[Batch]:
    """This rank's part of `rows`."""
    ranks = engine.device.ranks
    return rows.batches(s.batch_size, ranks.rank, ranks.size, s.length_multiple if data.ragged else 1)
