"""Totals the statistics that blocks note in forward, and differentiates the penalties on those totals.

Forward ends before backward begins. So a loss that is no sum over tokens, such as the experts' balance loss, is
exact however the step is cut into micro-batches and ranks.
"""

from concurrent.futures import Future

import torch

from engine.device import Device
from engine.lanes import Lanes
from layers.notes import Statistics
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
