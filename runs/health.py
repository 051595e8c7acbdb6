"""Whether a run has gone bad, and so must not replace its checkpoint.

The step after a save measures that checkpoint's loss on some training examples. A run has gone bad if it now does far
worse on those very examples. Noise between batches cannot cause that, and overfitting does the opposite.
That test takes a forward pass, so it is made only when there is a reason to doubt.

With pairs, the chosen replies' cross-entropy is judged too. DPO's loss falls to 0 even in a model that is wrecked, so
long as the rejected replies sink faster.

A run has also gone bad if its weights have exploded. The loss may hide that: norms that overflow give even odds.
"""

import math
import statistics
from typing import Any, NamedTuple

import torch

from runs.length import examples_in_step
from runs.run import Run

YARDSTICKS = {"loss": "yardstick", "chosen_loss": "chosen_yardstick"}  # the figures, and their keys in a checkpoint
_MARGIN = 1.5  # nats: 4.5 times the perplexity
_GROWTH = 1000  # of the weights' mean size, between two checkpoints
_LEAST_SIZE = 0.02  # that of new weights, which tensors that start at zero may grow from
_SAMPLED = 4099  # weights of each unit; a prime, so that they fall in many columns


class _ReferenceLoss(NamedTuple):
    """Checkpoints store these fields in this order."""

    loss: float
    first_example: int = 0
    examples: int = 0
    seed: int = 0


class Health:
    def __init__(self, run: Run) -> None:
        self._run = run
        saved = run.record.get("health", {})  # a restart forgets nothing
        # The reference is the lowest loss so far, so that a slow decline cannot pass a save at a time.
        none_yet = [math.inf, run.progress.rows, 0, run.settings.seed]
        figures = list(YARDSTICKS) if run.settings.pairs else ["loss"]
        self._references = {name: _ReferenceLoss(*saved.get(YARDSTICKS[name], none_yet)) for name in figures}
        self._lr = saved.get("lr", 0.0)
        self._at_a_checkpoint = True
        self._doubt = False
        self._size = self._size_of_weights()

    def stepped(self, row: dict, first_example: int) -> None:
        run = self._run
        for name, reference in self._references.items():
            if self._at_a_checkpoint and row[name] < reference.loss:
                examples = examples_in_step(run.settings, run.train, first_example)
                self._references[name] = _ReferenceLoss(row[name], first_example, examples, run.settings.seed)
        # A step's loss comes before its update, so it says nothing about a learning rate that has only just jumped.
        self._doubt = any(self._too_high(name, row[name]) for name in self._references) or row["lr"] > 2 * self._lr
        self._at_a_checkpoint = False
        self._lr = row["lr"]

    def evaluated(self, figures: dict[str, Any]) -> None:
        self._doubt |= any(self._too_high(name, figures[f"val_{name}"]) for name in self._references)

    def record(self) -> dict[str, Any]:
        """Returns what the next checkpoint keeps, so that a restart judges alike."""
        known = {YARDSTICKS[name]: reference for name, reference in self._references.items() if reference.examples}
        return known | {"lr": self._lr} if known else {}

    def saved(self) -> None:
        self._at_a_checkpoint = True
        self._size = self._size_of_weights()

    def fault(self, doubt: bool = False) -> str | None:
        """Says what is wrong with the weights now. `doubt` is one more reason to look. Every rank must call this."""
        if self._at_a_checkpoint:
            return None
        size = self._size_of_weights()
        if not size <= _GROWTH * max(self._size, _LEAST_SIZE):
            return f"the mean size of its weights has gone from {self._size:.2g} to {size:.2g}"
        if not (self._doubt or doubt):
            return None
        for name, then in self._references.items():
            now = self._run.evaluate(self._run.train, then.first_example, then.examples or 1, then.seed)[name]
            if self._too_high(name, now):
                return f"its {name} on the same training examples has gone from {then.loss:.3g} to {now:.3g}"
        return None

    def _size_of_weights(self) -> float:
        engine = self._run.engine
        engine.drain()
        states = list(engine.states.values())
        trained = [state for state in states if state.train]
        samples = [state.weight[:: len(state.weight) // _SAMPLED + 1] for state in trained or states]
        return statistics.fmean(engine.device.ranks.agree(torch.cat(samples).double().abs().mean().item()))

    def _too_high(self, name: str, loss: float) -> bool:
        return not loss < self._references[name].loss + _MARGIN  # true of NaN too
