"""A run in progress, and how its data becomes what the engine takes."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from checkpoint.outdir import OutDir, Progress
from checkpoint.save import SaveAs
from common import hub
from common.errors import Refusal
from configure.settings import Settings
from data import tokenizer
from data.loader import Sequences, Split
from engine.batch import Batch
from engine.losses import StepObjective
from engine.ranks import Ranks
from layers import heads
from layers.objectives import OBJECTIVES, Tokens
from layers.unit import Unit
from model import IGNORE
from plan.machine import Machine
from plan.work import Work
from runs import side_files
from runs.datasets import Data
from stream import Engine
from zoo.configs import Config


@dataclass
class Run:
    settings: Settings
    work: Work
    machine: Machine
    engine: Engine
    data: Data | None  # None in a run that takes no step, such as a merge
    out: OutDir
    progress: Progress
    resumed: Path | None  # the checkpoint that it goes on from
    files: hub.Files  # what a checkpoint holds beside its tensors
    record: dict[str, Any]  # what a checkpoint says about the run
    save_as: SaveAs
    config: Config  # of the model that it began with
    branches: bool = False  # that checkpoint is another run's
    earlier_settings: Settings | None = None  # that checkpoint's

    @property
    def train(self) -> Split:
        assert self.data and self.data.train, "only a run that takes steps has training data"
        return self.data.train

    @property
    def val(self) -> Split | None:
        return self.data.val if self.data else None

    @property
    def finished(self) -> bool:
        return self.progress.iter >= self.settings.max_iters

    @cached_property
    def files_to_save(self) -> hub.Files:
        """This waits until the first save, as it may take seconds."""
        return side_files.marked_for_a_fork(self.files, self.work.model, self.config)

    def validation(self) -> dict[str, float]:
        """Returns an evaluation's figures for the log."""
        assert self.data and self.data.val
        figures = {f"val_{name}": value for name, value in self.validate(self.data.val).items()}
        return figures | {f"val_loss_{name}": self.validate(val)["loss"] for name, val in self.data.more_val.items()}

    def validate(self, val: Split) -> dict[str, float]:
        """Evaluates the same examples each time."""
        return self.evaluate(val, *validation_examples(self.settings, val))

    def evaluate(self, data: Split, first: int, n: int, seed: int) -> dict[str, Any]:
        """Goes by the objective, or by cross-entropy if that needs pairs and the data has none. There is no dropout."""
        work = self.work.without_dropout()
        at_once = self.settings.examples * min(2, work.model.n_layer)  # a pass saves no inputs, so it has room for more
        has_function = OBJECTIVES[self.settings.objective].function and data.pairs == work.pairs
        seen = Sequences([])
        total, targets = 0.0, 0
        losses = []
        for sequences in in_passes(data, first, n, seed, at_once):
            if has_function:
                losses += self._token_losses(data, sequences)
                seen.items.extend(sequences.items)
            else:
                batches = micro_batches(work, self.machine.ranks, data, sequences)
                total += self.engine.loss(batches, work.units if work.distillation else work.model.units(work.options))
                targets += sequences.targets
        if not has_function:
            return {"loss": total / targets}
        loss, figures = _objective(self.settings, Tokens(_table(losses), *_trained_and_reference(data, seen)))
        return {name: value.tolist() for name, value in ({"loss": loss} | figures).items()}

    def continuation_losses(self, texts: list[tuple[str, str]]) -> list[float]:
        """Returns the summed cross-entropy of each (prompt, continuation)'s continuation, for a fork's own figures."""
        items = []
        for prompt, continuation in texts:
            start = self._tokenizer.encode(prompt)
            ids = np.array(start + self._tokenizer.encode(continuation, add_special_tokens=False))
            if not start or len(ids) > self.settings.block_size + 1:
                raise Refusal(f"the prompt {prompt[:40]!r} is empty, or with its continuation longer than block_size")
            items.append((ids[:-1], np.where(np.arange(1, len(ids)) < len(start), IGNORE, ids[1:])))
        at_once = self.work.sequences
        passes = (Sequences(items[i : i + at_once]) for i in range(0, len(items), at_once))
        return [float(losses.sum()) for sequences in passes for losses in self._token_losses(None, sequences)]

    @cached_property
    def _tokenizer(self) -> tokenizer.Tokenizer:
        return tokenizer.load(self.files)

    def _token_losses(self, data: Split | None, sequences: Sequences) -> list[np.ndarray]:
        work, ranks = self.work.without_dropout(), self.machine.ranks
        batches = (
            micro_batches(work, ranks, data, sequences)
            if data
            else sequences.batches(work.batching, ranks.rank, ranks.size)
        )
        values = self.engine.token_values(batches, [*work.units[:-1], _token_losses(work)])
        return by_sequence(ranks, sequences, batches, values)


def micro_batches(work: Work, ranks: Ranks, data: Split, sequences: Sequences) -> list[Batch]:
    """Returns this rank's share of the sequences. A fork adds its own side tensors to the batches here."""
    batching = work.batching
    if work.pairs and not data.pairs:
        batching = batching._replace(most_tokens=batching.most_tokens // 2)
    if work.without_dropout() is work:  # dropout's masks follow the micro-batches, which must not depend on the ranks
        batching = batching._replace(parts=ranks.size)
    batches = sequences.batches(batching, ranks.rank, ranks.size)
    if work.distillation and data.scores:
        for batch in batches:
            batch.side = {"teacher": batch.lay_out([data.scores[sequences.items[i]] for i in batch.indices])}
    return batches


def step_objective(
    settings: Settings, work: Work, data: Split, sequences: Sequences, batches: list[Batch]
) -> StepObjective | None:
    """Returns what the engine needs for an objective such as DPO, or None for a loss that is a sum over tokens."""
    if not OBJECTIVES[settings.objective].function:
        return None
    trained, reference = _trained_and_reference(data, sequences)
    places = [i * trained.size(1) + np.arange(len(x)) for i, (x, _) in enumerate(sequences.items)]
    cells = [batch.lay_out([places[i] for i in batch.indices]) for batch in batches]
    return StepObjective(partial(_objective, settings), _token_losses(work), trained, reference, cells)


def _objective(settings: Settings, tokens: Tokens) -> tuple[Tensor, dict[str, Tensor]]:
    function: Any = OBJECTIVES[settings.objective].function
    loss, figures = function(tokens, settings)
    if settings.pairs:
        figures = figures | {"chosen_loss": tokens.losses[0::2].sum() / tokens.trained[0::2].sum()}
    else:
        figures = figures | {"cross_entropy": tokens.losses.sum() / tokens.trained.sum()}
    return loss, figures


def validation_examples(settings: Settings, val: Split) -> tuple[int, int, int]:
    """Returns (first, n, seed), as `Split.take` takes them."""
    return 0, min(len(val), settings.eval_examples), 0


def in_passes(data: Split, first: int, n: int, seed: int, at_once: int) -> Iterator[Sequences]:
    return (data.take(first + done, min(at_once, n - done), seed) for done in range(0, n, at_once))


def by_sequence(ranks: Ranks, sequences: Sequences, batches: list[Batch], values: list[Tensor]) -> list[np.ndarray]:
    """Gathers every rank's (B, T, ...) values for its micro-batches, as one array for each sequence."""
    own: dict[int, np.ndarray] = {}
    for batch, batch_values in zip(batches, values):
        own |= {i: part.numpy() for i, part in zip(batch.indices, batch_values[batch.mask].split(batch.lengths))}
    gathered = {i: array for arrays in ranks.agree(own) for i, array in arrays.items()}
    return [gathered[i] for i in range(len(sequences.items))]


def _token_losses(work: Work) -> Unit:
    return heads.token_losses(work.model.units(work.options)[-1], work.model)


def _table(arrays: list[np.ndarray]) -> Tensor:
    """Stacks the arrays, padded with zeros to the longest."""
    table = np.zeros((len(arrays), max(map(len, arrays)), *arrays[0].shape[1:]), np.float32)
    for row, array in zip(table, arrays):
        row[: len(array)] = array
    return torch.from_numpy(table)


def _trained_and_reference(data: Split, sequences: Sequences) -> tuple[Tensor, Tensor]:
    trained = _table([targets >= 0 for _, targets in sequences.items])
    if not data.scores:
        return trained, torch.zeros_like(trained)
    return trained, _table([data.scores[sequence][:, 0] for sequence in sequences.items])
