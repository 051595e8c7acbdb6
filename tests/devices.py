"""Devices whose lanes are no threads: one with the overlap turned off, and one that only keeps simulated time."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from typing import Any

from engine.device import Device, Span


class _Inline(Executor):
    def __init__(self, run: Callable[[Callable[[], Any]], Future]) -> None:
        self.submit = run  # type: ignore[assignment]


class Serial(Device):
    """Runs each job as it is submitted, which the engine allows since a job waits only for earlier ones."""

    def lane(self, name: str) -> Executor:
        return _Inline(lambda job: self._run(name, job))

    def _run(self, lane: str, job: Callable[[], Any]) -> Future:
        (done := Future[Any]()).set_result(job())
        return done


class _Moment(Future):
    """Waiting for it moves the waiter's clock on to `at`."""

    def __init__(self, device: "Simulated", at: float, value: Any = None) -> None:
        super().__init__()
        self._device, self._at = device, at
        self.set_result(value)

    def result(self, timeout: float | None = None) -> Any:
        self._device.reach(self._at)
        return super().result()


class Simulated(Serial):
    """The engine's real order and waits, with `seconds(lane, job, unit)` as each job's duration."""

    def __init__(self, seconds: Callable[[str, str, str], float]) -> None:
        super().__init__()
        self._seconds, self._thread = seconds, "host"  # which issues to "compute", and runs ahead of it
        self.clocks: dict[str, float] = defaultdict(float)

    def reach(self, at: float) -> None:
        self.clocks[self._thread] = max(self.clocks[self._thread], at)

    def _run(self, lane: str, job: Callable[[], Any]) -> Future:
        self._thread = lane
        self.reach(self.clocks["host"])
        value, self._thread = job(), "host"
        return _Moment(self, self.clocks[lane], value)

    def mark(self) -> Future:
        return _Moment(self, self.clocks["compute" if self._thread == "host" else self._thread])

    @contextlib.contextmanager
    def span(self, lane: str, job: str, unit: str) -> Iterator[None]:
        start = max(self.clocks[lane], self.clocks[self._thread])
        self.clocks[lane] = start + self._seconds(lane, job, unit)
        if self.spans is not None:
            self.spans.append(Span(lane, job, unit, start, self.clocks[lane]))
        yield
