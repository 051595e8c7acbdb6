"""Totals the statistics that blocks note in forward, and turns a penalty of those totals into seeds for backward.

Forward ends before backward begins. So a loss that is no sum over tokens, such as the experts' balance loss, is
exact however the step is cut into micro-batches and ranks.
"""

from concurrent.futures import Future

import torch

from common.errors import Refusal
from engine.device import Device, wait
from engine.lanes import Lanes
from layers.notes import Statistics
from model import Unit


def _penalised(units: list[Unit], totals: Statistics) -> tuple[Statistics, Statistics]:
    """The gradients of the units' penalties with respect to the totals, and their figures for the log."""
    leaves = {name: total.detach().requires_grad_() for name, total in totals.items()}
    all_figures: Statistics = {}
    with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
        for penalty in dict.fromkeys(penalty for unit in units for penalty in unit.penalties):
            loss, figures = penalty(leaves)
            all_figures |= {name: value.detach() for name, value in figures.items()}
            if loss is not None:
                loss.backward()
    return {name: leaf.grad.float() for name, leaf in leaves.items() if leaf.grad is not None}, all_figures


class Totals:
    """For one step."""

    def __init__(self, units: list[Unit], device: Device, lanes: Lanes) -> None:
        self._units, self._device, self._lanes = units, device, lanes
        if units[-1].statistics or units[-1].penalties:
            raise Refusal("the head cannot have statistics or a penalty; add the term to its loss")
        self._owners: dict[str, list[int]] = {}  # the units that note each statistic, which are its total's rows
        for i, unit in enumerate(units):
            for name in unit.statistics:
                self._owners.setdefault(name, []).append(i)
        self._totals = {
            name: device.empty((len(owners), *units[owners[0]].statistics[name]), torch.float64).zero_()
            for name, owners in self._owners.items()
        }
        self._gradients: Statistics = {}
        self._figures: Statistics = {}
        self._fetched: Future | None = None

    def add(self, i: int, statistics: Statistics) -> None:
        for name, value in statistics.items():
            self._totals[name][self._owners[name].index(i)] += value

    def penalise(self) -> None:
        """Between the passes."""
        if not self._totals:
            return
        ranks, totals = self._device.ranks, list(self._totals.values())

        def add_up() -> None:
            for total in totals:
                ranks.add_up(total)
            wait(self._device.mark())  # the sums are whole before this job counts as done

        if ranks.size > 1:
            wait(self._lanes.after_compute(add_up))  # the penalty is of all the ranks' tokens
        self._gradients, self._figures = _penalised(self._units, self._totals)
        self._fetched = self._lanes.after_compute(lambda: {name: value.item() for name, value in self._figures.items()})

    def seeds(self, i: int) -> Statistics:
        """The penalty's gradients with respect to unit i's statistics."""
        names = [name for name in self._gradients if i in self._owners[name]]
        return {name: self._gradients[name][self._owners[name].index(i)].clone() for name in names}

    def figures(self) -> dict[str, float]:
        return self._fetched.result() if self._fetched else {}
