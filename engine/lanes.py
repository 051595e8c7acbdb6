"""The lanes that run beside compute: upload, download, Adam and, with several ranks, the network.

A lane is one thread that runs its jobs in order. A job is given its buffers when it is submitted, waits only for
work submitted before it, and ends only when its own copies have: so lanes cannot deadlock, and no tensor is freed
under a copy. The network lane carries every collective.
"""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from torch import Tensor

from engine.device import Device, wait


class Lanes:
    def __init__(self, device: Device) -> None:
        self._device = device
        self.upload = device.lane("upload")
        self.download = device.lane("download")
        self.adam = device.lane("adam")
        self._network = device.lane("network") if device.ranks.size > 1 else self.download
        self._failure: BaseException | None = None  # of the first job on the network lane that failed

    def move(
        self, lane: str, job: str, unit: str, to: list[Tensor], sources: list[Tensor], after: Future | None = None
    ) -> Future:
        """Copies on the lane "upload" or "download", once compute has got this far."""
        computed = self._device.mark()

        def move() -> None:
            wait(computed)  # compute has finished reading what is overwritten, and writing what is read
            wait(after)  # weights go up only after their update, so no step sees a stale one
            with self._device.span(lane, job, unit):
                self.copy(to, sources)

        return getattr(self, lane).submit(move)

    def copy(self, to: list[Tensor], sources: list[Tensor]) -> None:
        """Copies within a job that is running on a lane."""
        for target, source in zip(to, sources):
            target.copy_(source, non_blocking=True)
        wait(self._device.mark())  # a job ends only when its copies have

    def after_compute(self, job: Callable[[], Any]) -> Future:
        """Runs `job` on the network lane, once compute has got this far."""
        computed = self._device.mark()

        def run() -> Any:
            wait(computed)  # a loss or a gradient is read only when it is complete
            return job()

        return self.on_the_network(run)

    def on_the_network(self, job: Callable[[], Any]) -> Future:
        """After one job has failed here, none runs: its collectives would pair up with other ranks' earlier ones."""

        def run() -> Any:
            if self._failure:
                raise self._failure
            try:
                return job()
            except BaseException as error:
                self._failure = error
                raise

        return self._network.submit(run)

    def total(self, value: Tensor) -> Future:
        """Sums a scalar over the ranks. A lane fetches it, so that the compute thread never waits for a value."""
        return self.after_compute(lambda: self._device.ranks.total(value))

    def fetch(self, figures: dict[str, Tensor]) -> Future:
        return self.after_compute(lambda: {name: value.tolist() for name, value in figures.items()})

    def all_reduce(self, tensors: list[Tensor]) -> None:
        """Sums the tensors over the ranks, in place, for compute to go on with."""

        def add_up() -> None:
            for tensor in tensors:
                self._device.ranks.add_up(tensor)
            wait(self._device.mark())  # the sums are whole before this job counts as done

        if self._device.ranks.size > 1:
            wait(self.after_compute(add_up))  # compute reads the sums only after the job

    def close(self) -> None:
        for finish in (False, True):  # first cancel what has not started, as a running job may be waiting for it
            for lane in (self.upload, self.download, self.adam, self._network):
                lane.shutdown(wait=finish, cancel_futures=True)
