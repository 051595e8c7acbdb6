"""Turns an objective over a step's tokens into a weight for each token's loss.

Forward ends before backward begins. So the head first gives each token's loss, the objective makes a scalar of them
all, and that scalar's gradient weighs the head's usual pass. Every rank works on the whole step's losses.
"""

from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.device import Device, wait
from engine.lanes import Lanes
from layers.objectives import Tokens
from layers.unit import Unit


class StepObjective(NamedTuple):
    function: Callable[[Tokens], tuple[Tensor, dict[str, Tensor]]]
    head: Unit  # which gives each token's loss
    trained: Tensor  # (R, T) on the host, as `Tokens` has it
    reference: Tensor
    rows: list[Tensor]  # for each of this rank's micro-batches, which of the R it holds


class Weighing:
    """For one step."""

    def __init__(self, objective: StepObjective, device: Device, lanes: Lanes) -> None:
        self._function, self._device, self._lanes = objective.function, device, lanes
        self._trained, self._reference = device.put(objective.trained), device.put(objective.reference)
        self._rows = [device.put(rows) for rows in objective.rows]
        self.figures: Future

    def weights(self, losses: list[Tensor]) -> tuple[list[Tensor], Tensor]:
        """For each micro-batch's losses (B, T); and this rank's share of the objective."""
        table, ranks = torch.zeros_like(self._trained), self._device.ranks
        for rows, ours in zip(self._rows, losses):
            table[:, : ours.size(1)].index_copy_(0, rows, ours[:, : table.size(1)])  # a batch may have more padding

        def add_up() -> None:
            ranks.add_up(table)
            wait(self._device.mark())  # the table is whole before this job counts as done

        if ranks.size > 1:
            wait(self._lanes.after_compute(add_up))  # the objective is of all the ranks' tokens
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            loss, figures = self._function(Tokens(table.requires_grad_(), self._trained, self._reference))
            (slopes,) = torch.autograd.grad(loss, table)
        self.figures = self._lanes.after_compute(lambda: {name: value.item() for name, value in figures.items()})
        weights = [F.pad(slopes[rows], (0, it.size(1) - table.size(1))) for rows, it in zip(self._rows, losses)]
        return [it.contiguous() for it in weights], loss.detach().double() / ranks.size
