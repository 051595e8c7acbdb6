"""Losses that are no sum over tokens: penalties on the blocks' statistics, and objectives such as DPO.

Forward ends before backward begins. So such a loss can be worked out from the whole step in between, and is exact
however the step is cut into micro-batches and ranks.
"""

from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

import torch
from torch import Tensor

from engine.device import Device
from engine.lanes import Lanes
from layers.notes import Statistics
from layers.objectives import Tokens
from layers.unit import Unit


def differentiate(units: list[Unit], totals: Statistics) -> tuple[Statistics, Statistics]:
    """Returns the gradients of the units' penalties with respect to the totals, and their figures for the log."""
    leaves = {name: total.detach().requires_grad_() for name, total in totals.items()}
    all_figures: Statistics = {}
    with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
        for penalty in dict.fromkeys(penalty for unit in units for penalty in unit.penalties):
            loss, figures = penalty(leaves)
            all_figures |= {name: value.detach() for name, value in figures.items()}
            if loss is not None:
                loss.backward()
    return {name: leaf.grad.float() for name, leaf in leaves.items() if leaf.grad is not None}, all_figures


class Penalties:
    """Lives for one step: `add` in forward, `evaluate` between the passes, and `gradients` in backward."""

    def __init__(self, units: list[Unit], device: Device, lanes: Lanes) -> None:
        self._units = units
        self._lanes = lanes
        self._owners: dict[str, list[int]] = {}  # the units that note each statistic, which are its total's rows
        for i, unit in enumerate(units):
            for name in unit.statistics:
                self._owners.setdefault(name, []).append(i)
        self._totals = {
            name: device.empty((len(owners), *units[owners[0]].statistics[name]), torch.float64).zero_()
            for name, owners in self._owners.items()
        }
        self._gradients: Statistics = {}

    def add(self, i: int, statistics: Statistics) -> None:
        for name, value in statistics.items():
            self._totals[name][self._owners[name].index(i)] += value

    def evaluate(self) -> list[Future]:
        """Returns the figures for the log, if there are any, as they will arrive on the host."""
        if not self._totals:
            return []
        self._lanes.all_reduce(list(self._totals.values()))
        self._gradients, figures = differentiate(self._units, self._totals)
        return [self._lanes.fetch(figures)]

    def gradients(self, i: int) -> Statistics:
        """Returns the penalties' gradients with respect to unit i's statistics."""
        names = [name for name in self._gradients if i in self._owners[name]]
        return {name: self._gradients[name][self._owners[name].index(i)].clone() for name in names}


class StepObjective(NamedTuple):
    """The head first gives each token's loss. The objective's gradient for that then weights the head's usual pass."""

    function: Callable[[Tokens], tuple[Tensor, dict[str, Tensor]]]
    head: Unit  # it gives each token's loss
    trained: Tensor  # (sequences, T), as in `Tokens`
    reference: Tensor
    cells: list[Tensor]  # (B, T) for each of this rank's micro-batches: where its tokens lie in those tables, if flat

    def on(self, device: Device) -> "StepObjective":
        cells = [device.put(tensor) for tensor in self.cells]
        return self._replace(trained=device.put(self.trained), reference=device.put(self.reference), cells=cells)

    def differentiate(self, losses: list[Tensor], lanes: Lanes) -> tuple[Tensor, list[Tensor], Future]:
        """Takes each micro-batch's (B, T) losses. Returns the objective, its gradients for them, and its figures."""
        table = torch.zeros_like(self.trained)
        for cells, batch_losses in zip(self.cells, losses):  # padding adds its loss of 0 to the first cell
            table.view(-1).index_add_(0, cells.flatten(), batch_losses.flatten())
        lanes.all_reduce([table])
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            loss, figures = self.function(Tokens(table.requires_grad_(), self.trained, self.reference))
            (gradient,) = torch.autograd.grad(loss, table)
        return loss.detach().double(), [gradient.flatten()[cells] for cells in self.cells], lanes.fetch(figures)
