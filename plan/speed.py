"""The one predictor of a step's time: each job's duration from a card's rates, in the order of the engine's schedule.

The schedule is stream.py's, with a clock for each lane in place of its thread. A test holds the two together.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from itertools import cycle
from typing import TYPE_CHECKING

from common.cards import Card
from engine.batch import RING
from engine.device import Span
from layers import kernels
from layers.unit import Unit, lowest_trained
from plan import rates
from plan.memory import Needs

if TYPE_CHECKING:
    from plan.fit import Plan

Durations = Callable[[str, int], float]  # the seconds of a job on the unit at that place
_HALF_RATE = {"flash": 256, "cudnn": 900}  # the length of row at which a kernel reaches half its rate
_PADDED_CUDNN = 0.8  # of cuDNN's rate, what is left after padding and copying rows of varied length


def attention_share(card: Card, needs: Needs) -> float:
    """Attention's rate over that of the matrix products, with each micro-batch counted by its work."""
    work = time = 0.0
    for rows, length in needs._micro_batch_shapes:
        if card.cudnn and (not needs.ragged or length >= kernels._CUDNN_FROM):
            share = card.cudnn * length / (length + _HALF_RATE["cudnn"]) * (_PADDED_CUDNN if needs.ragged else 1)
        else:
            share = card.flash * length / (length + _HALF_RATE["flash"])
        work += rows * length**2
        time += rows * length**2 / share
    return work / time


def decoding_bytes(unit: Unit) -> int:
    """What each visit reads and writes in the device's memory, to decode the unit's packed tensors."""
    return sum(rates.size(p.byte_shapes(name)) + 2 * math.prod(p.matrices) for name, p in unit.packed.items())


def _head_forward(needs: Needs, card: Card) -> float:
    head = needs.units[-1].costs(needs.typical_load()[0])
    return head.products / card.rates.tflops / 1e12 + head.forward_traffic / card.rates.device_gbs / 1e9


def forward_pass(needs: Needs, plan: "Plan", card: Card, share_of_a_step: float = 1.0) -> float:
    """The seconds of a pass with no backward, over so many tokens."""
    seconds, last = durations(needs, plan, card), len(needs.units) - 1
    computing = [seconds("forward", i) for i in range(last)]
    computing.append(_head_forward(needs, card) * needs.typical_load()[1] / needs.ranks.size)
    uploads = [seconds("weights", i) for i in range(last + 1)]
    return uploads[0] + sum(max(share_of_a_step * a, b) for a, b in zip(computing, [*uploads[1:], 0]))


def durations(needs: Needs, plan: "Plan", card: Card) -> Durations:
    units, ranks = needs.units, needs.ranks
    load, micro_batches = needs.typical_load()
    share = attention_share(card, needs)
    forward, backward = rates.compute_seconds(units, load, card.rates, plan.chunk, plan.keep, plan.roomy, share)
    backward[0] += needs._weighs * _head_forward(needs, card)

    def of_job(job: str, i: int) -> float:
        """Ranks share the work, and those of one host its memory."""
        if job in ("forward", "backward"):
            once = forward[i] if job == "forward" else backward[len(units) - 1 - i]
            return decoding_bytes(units[i]) / card.rates.device_gbs / 1e9 + once * micro_batches / ranks.size
        if job == "update":
            return rates.adam_seconds(needs.trained[units[i].name], units[i].name in needs.on_disk, card.rates)
        if job == "inputs":
            return rates.link_seconds(plan.spill_size, card.rates)
        moved = needs._passing(units[i].name, plan.stay) / 2 if job == "weights" else rates.size(units[i].trained)
        return rates.link_seconds(moved / ranks.size, card.rates)

    return of_job


class Schedule:
    """`now` is when compute can go on. A job on another lane starts no sooner than it was submitted."""

    def __init__(self, units: list[Unit], seconds: Durations, spill: int, defers: bool) -> None:
        self.now = 0.0
        self.spans: list[Span] = []
        self._units, self._seconds, self._defers = units, seconds, defers
        self._lowest = lowest_trained(units)
        self._spilled = range(max(1, self._lowest), max(1, self._lowest) + spill)
        self._free: defaultdict[object, float] = defaultdict(float)  # when each lane, buffer and unit's state is
        self._sums, self._on_host = cycle(range(2)), cycle(range(RING))

    def steady_step(self) -> float:
        """Its seconds. The first steps fill the pipeline."""
        for _ in range(3):
            self.spans, started = [], self.now
            self._step()
        return self.now - started

    def _run(self, lane: str, job: str, i: int, *after: float) -> float:
        start = max(self.now, self._free[lane], *after)
        end = self._free[lane] = start + self._seconds(job, i)
        self.spans.append(Span(lane, job, self._units[i].name, start, end))
        return end

    def _upload(self, i: int) -> float:
        return self._run("upload", "weights", i, self._free["state", self._units[i].name])

    def _fetch(self, i: int) -> float:
        return self._run("upload", "inputs", i) if i in self._spilled else 0

    def _step(self) -> None:
        last = len(self._units) - 1
        arriving, leaving = self._upload(0), 0.0
        for i in range(last):
            filled, arriving = arriving, self._upload(i + 1)
            self.now = max(self._run("compute", "forward", i, filled), leaving)
            if i in self._spilled:
                leaving = self._run("download", "inputs", i)
        self.now = max(self.now, leaving)
        self._backward(last, arriving, returning=self._fetch(last - 1))

    def _backward(self, last: int, arriving: float, returning: float) -> None:
        names = [unit.name for unit in self._units]
        deferred, norm_known = [], 0.0
        for i in range(last, self._lowest - 1, -1):
            filled, arriving = arriving, self._upload(i - 1) if i > self._lowest else 0
            self.now = max(self.now, filled)
            if i < last:
                self.now = max(self.now, returning)
                returning = self._fetch(i - 1)
            trains, tied = bool(self._units[i].trained), names.count(names[i]) > 1
            sums = "sums", next(self._sums) if trains and not tied else names[i]
            self.now = self._run("compute", "backward", i, self._free[sums])
            if not trains or names[i] in names[:i]:
                continue
            norm_known = max(self.now, self._free["download"])
            on_host = "gradient", names[i] if self._defers else next(self._on_host)
            self._free[sums] = self._run("download", "gradient", i, self._free[on_host])
            deferred.append((i, on_host, self._free[sums]))
            if not self._defers:
                self._update(*deferred.pop())
        self.now = max(self.now, norm_known)
        for update in reversed(deferred):
            self._update(*update)

    def _update(self, i: int, on_host: object, arrived: float) -> None:
        self._free[on_host] = self._free["state", self._units[i].name] = self._run("adam", "update", i, arrived)


def step(needs: Needs, plan: "Plan", card: Card) -> tuple[float, list[Span]]:
    """The seconds of a step in the steady state, and its spans."""
    schedule = Schedule(needs.units, durations(needs, plan, card), plan.spill, needs.s.keeps_gradients)
    return schedule.steady_step(), schedule.spans
