"""Follows stream.py's schedule with a clock for each lane in place of its thread. A test holds the two together."""

from collections import defaultdict
from collections.abc import Callable
from itertools import cycle

from engine.device import Span
from engine.gradients import RING
from engine.placement import Placement
from layers.unit import Unit, lowest_trained

Durations = Callable[[str, int], float]  # gives the seconds of a job on the unit with that index


class Schedule:
    """`now` is when compute can go on. A job on another lane starts no sooner than it was submitted."""

    def __init__(self, units: list[Unit], seconds: Durations, placement: Placement, defers: bool) -> None:
        self.now = 0.0
        self.spans: list[Span] = []
        self._units, self._seconds, self._defers = units, seconds, defers
        self._lowest = lowest_trained(units)
        self._spilled = placement.spilled(self._lowest)
        self._free: defaultdict[object, float] = defaultdict(float)  # when each lane, buffer and state is free
        self._sums = cycle(range(2))
        self._on_host = cycle(range(RING))

    def steady_step(self) -> float:
        """Returns a step's seconds, once the first steps have filled the pipeline."""
        for _ in range(3):
            self.spans = []
            started = self.now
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
        arriving = self._upload(0)
        leaving = 0.0
        for i in range(last):
            filled, arriving = arriving, self._upload(i + 1)
            self.now = max(self._run("compute", "forward", i, filled), leaving)
            if i in self._spilled:
                leaving = self._run("download", "inputs", i)
        self.now = max(self.now, leaving)
        self._backward(last, arriving, returning=self._fetch(last - 1))

    def _backward(self, last: int, arriving: float, returning: float) -> None:
        names = [unit.name for unit in self._units]
        deferred = []
        norm_known = 0.0
        for i in range(last, self._lowest - 1, -1):
            filled, arriving = arriving, self._upload(i - 1) if i > self._lowest else 0
            self.now = max(self.now, filled)
            if i < last:
                self.now = max(self.now, returning)
                returning = self._fetch(i - 1)
            trains = bool(self._units[i].trained)
            tied = names.count(names[i]) > 1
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
