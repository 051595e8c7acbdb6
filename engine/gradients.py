"""Takes each gradient from its fp32 sum on the device down to the host, through the clip and into the optimizer."""

import math
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import cycle
from typing import NamedTuple

import torch
from torch import Tensor

from engine.device import Device, wait
from engine.lanes import Lanes
from engine.state import ALIGN, HostState, States
from layers.unit import Unit, Weights, size

RING = 3  # host gradient buffers when Adam overlaps backward: one filling, one being read, one of slack
Optimize = Callable[[HostState, Tensor, float], None]  # updates a unit with a gradient and the factor that clips it


class Clip(NamedTuple):
    limit: float = 0.0  # the largest gradient norm; 0 turns clipping off
    mode: str = "global"  # global is exact, and running estimates the norm as backward goes

    @property
    def defers_updates(self) -> bool:
        """Whether the host holds every unit's gradient until the whole norm is known."""
        return self.mode == "global" and self.limit > 0


@dataclass
class _Buffer:
    data: Tensor
    free: Future | None = None  # the job that reads it last


def _clip_scale(squares: dict[str, float], shares: dict[str, float], limit: float) -> float:
    """Returns the factor that clips the gradient, judged by the squared norms of the units seen so far.

    Their sum is divided by the share that the same units had in the last step. Once all are seen, this is exact.
    """
    share = sum(shares[name] for name in squares) if len(squares) < len(shares) else 1.0
    norm = math.sqrt(sum(squares.values()) / share)
    return min(1.0, limit / (norm + 1e-6)) if limit else 1.0


class Gradients:
    """In each backward pass, every unit adds to its `sums` and is then sent. `finish` ends the pass."""

    def __init__(self, units: list[Unit], states: States, device: Device, lanes: Lanes, clip: Clip) -> None:
        self._states = {name: state for name, state in states.items() if state.train}
        self._device = device
        self._lanes = lanes
        self._clip = clip
        sizes = {name: size(state.unit.shapes) for name, state in self._states.items()}
        self.shares = {name: n / sum(sizes.values()) for name, n in sizes.items()}  # of the last step's squared norm
        self.norms: dict[str, float] = {}  # of each unit's last gradient
        self.updates: dict[str, Future] = {}  # each unit's last update
        self._open: dict[str, _Buffer] = {}  # the sums that are being added to
        self._squares: dict[str, Future] = {}  # of the norms of this pass's units so far
        self._deferred: list[tuple[str, _Buffer, Future]] = []
        if self._states:
            self._allocate([unit for unit in units if unit.name in self._states])

    def _allocate(self, units: list[Unit]) -> None:
        device = self._device
        layouts = {name: state.layout for name, state in self._states.items()}
        largest = max(layouts.values(), key=lambda layout: layout.size)
        self._slots = cycle([_Buffer(device.empty(largest.size, torch.float32)) for _ in range(2)])
        tied = [name for name in layouts if sum(unit.name == name for unit in units) > 1]
        self._tied = {name: _Buffer(device.empty(layouts[name].size, torch.float32)) for name in tied}
        last_visits = dict.fromkeys(unit.name for unit in units)  # backward meets these last to first
        arriving = [layouts[name].shard for name in reversed(last_visits)]
        landing = arriving if self._clip.defers_updates else [largest.shard] * RING
        self._on_host = cycle([_Buffer(device.pinned(n, device.dtype)) for n in landing])

    def begin(self, loss: Future, optimize: Optimize) -> None:
        """Comes before a step's first `send`. A step whose loss is not finite updates nothing."""
        self._loss, self._optimize = loss, optimize

    def sums(self, name: str) -> Weights:
        """Returns where a unit's gradients add up. A tied unit's stay open from one visit to the next."""
        if name not in self._states:
            return {}
        layout = self._states[name].layout
        if name not in self._open:
            self._open[name] = self._tied.get(name) or next(self._slots)
            wait(self._open[name].free)  # the gradient that was here has gone down
            self._open[name].data[: layout.size].zero_()
        return layout.bind(self._open[name].data)

    def send(self, name: str) -> None:
        """Starts a unit's complete gradient on its way to the optimizer."""
        on_host = next(self._on_host)
        arrived = self._download(name, self._open.pop(name), on_host)
        if self._clip.defers_updates:
            self._deferred.append((name, on_host, arrived))
        else:
            self._update(name, on_host, arrived)

    def finish(self) -> float:
        """Returns the norm of the whole gradient. The last updates end after this returns."""
        while self._deferred:  # in the order that the next forward needs them
            self._update(*self._deferred.pop())
        squares = {name: square.result() for name, square in self._squares.items()}
        self._squares.clear()
        square = sum(squares.values()) if math.isfinite(self._loss.result()) else math.nan
        self.norms = {name: math.sqrt(value) for name, value in squares.items()}
        if 0 < square < math.inf:
            self.shares = {name: max(value / square, 1e-30) for name, value in squares.items()}
        return math.sqrt(square)

    def _download(self, name: str, sums: _Buffer, on_host: _Buffer) -> Future:
        device = self._device
        layout = self._states[name].layout
        flat = sums.data[: layout.size]
        read = on_host.free

        def reduce_and_square_norm() -> float:
            with device.span("network" if device.ranks.size > 1 else "download", "reduce", name):
                rows = device.ranks.reduce(flat).view(-1, ALIGN)  # one long fp32 sum would lose digits
                return device.ranks.total(torch.linalg.vector_norm(rows, dim=1).square().sum(dtype=torch.float64))

        def download() -> None:
            wait(square)  # the ranks' gradients have been summed
            wait(read)  # Adam has finished with the gradient that was in the host buffer
            with device.span("download", "gradient", name):
                gradient = device.ranks.shard(flat).to(device.dtype)  # the fp32 sum is rounded once, for the link
                self._lanes.copy([on_host.data[: layout.shard]], [gradient])

        square = self._squares[name] = self._lanes.after_compute(reduce_and_square_norm)
        sums.free = self._lanes.download.submit(download)
        return sums.free

    def _update(self, name: str, on_host: _Buffer, arrived: Future) -> None:
        # The job may run as late as the next step, so it takes these as they are now.
        squares = dict(self._squares)
        shares = self.shares
        loss = self._loss
        optimize = self._optimize

        def update() -> None:
            wait(arrived)  # Adam runs only after the download
            known = {unit: square.result() for unit, square in squares.items()}
            if math.isfinite(loss.result() + sum(known.values())):  # nothing else may reach the weights or moments
                with self._device.span("adam", "update", name):
                    optimize(self._states[name], on_host.data, _clip_scale(known, shares, self._clip.limit))

        on_host.free = self.updates[name] = self._lanes.adam.submit(update)
