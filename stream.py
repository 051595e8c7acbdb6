"""The engine: streams units through the device, double-buffered, while the CPU updates them.

                forward                     backward                       next forward
    upload      [0][1]  [2]  [3]  [2]       [1]       [0]                  [0][1]
    compute        [0][ 1 ][ 2 ][ 3: loss ][    2    ][    1    ][0]          [0][ 1 ]
    download                               [3]        [2]        [1][0]
    Adam                                      [ 3 ]      [ 2 ]      [1][0]

Every micro-batch passes through a unit before the next unit arrives. Forward keeps only each unit's input;
backward recomputes from it. A lane is one thread that runs its jobs in order. A job is given its buffers when it
is submitted, waits only for work submitted before it, and ends only when its own copies have: so lanes cannot
deadlock, and no tensor is freed under a copy. With several ranks a network lane carries every collective.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import cycle
from typing import NamedTuple

import torch
from torch import Tensor

import cpu_adam
from device import Device, wait
from model import Unit, Weights
from replay import Runner, reseed
from state import ALIGN, States

RING = 3  # host gradient buffers when Adam overlaps backward: one filling, one being read, one of slack


class Batch(NamedTuple):
    x: Tensor  # (B, T) inputs
    y: Tensor  # (B, T) targets
    number: int = 0  # its place in the step over all ranks, which seeds its random numbers


class Step(NamedTuple):
    loss: float
    grad_norm: float  # not finite if any unit went without its update


@dataclass
class _Buffer:
    data: Tensor
    free: Future | None = None  # the job that reads it last


def _clip_scale(squares: dict[str, float], shares: dict[str, float], limit: float) -> float:
    """The factor that clips the gradient, judged by the squared norms of the units seen so far.

    Their sum is divided by the share that the same units had in the last step. Once all are seen, this is exact.
    """
    share = sum(shares[name] for name in squares) if len(squares) < len(shares) else 1.0
    norm = math.sqrt(sum(squares.values()) / share)
    return min(1.0, limit / (norm + 1e-6)) if limit else 1.0


class Engine:
    """Runs `units` on `device`. The last unit takes the targets too, and returns the sum of its tokens' losses."""

    def __init__(
        self,
        units: list[Unit],
        states: States,
        device: Device,
        runner: Runner | None = None,
        *,
        grad_clip: float = 0.0,
        clip_mode: str = "global",
        chunk: int = 4096,  # tokens that the last unit takes at a time
        spill: int = 0,  # the inputs of units 1 to `spill` wait for backward in host memory,
        spill_size: int = 0,  # each in a buffer of this many elements
        threads: int = 1,  # for Adam
    ) -> None:
        self.units, self.states, self.device, self._runner = units, states, device, runner or Runner()
        self._limit, self._chunk, self._threads = grad_clip, chunk, threads
        self._deferred = clip_mode == "global" and grad_clip > 0  # no update until the whole norm is known
        sizes = {name: sum(map(math.prod, state.unit.shapes.values())) for name, state in states.items()}
        self.shares = {name: size / sum(sizes.values()) for name, size in sizes.items()}  # of the squared norm
        self._updated: dict[str, Future] = {}

        largest = max((state.layout for state in states.values()), key=lambda layout: layout.size)
        self._weight_slots = cycle([device.empty(largest.size, device.dtype) for _ in range(2)])
        if states[units[0].name].train:
            self._sum_slots = cycle([_Buffer(device.empty(largest.size, torch.float32)) for _ in range(2)])
            self._tied = {  # a shared unit's sum lives through the whole backward
                name: _Buffer(device.empty(state.layout.size, torch.float32))
                for name, state in states.items()
                if sum(unit.name == name for unit in units) > 1
            }
            self._spilled = {i: device.pinned(spill_size, device.dtype) for i in range(1, spill + 1)}
            arriving = [states[name].layout.share for name in reversed(states)]  # in the order of backward
            landing = arriving if self._deferred else [largest.share] * RING
            self._host_grads = cycle([_Buffer(device.pinned(n, device.dtype)) for n in landing])

        self._up, self._down, self._adam = device.lane("upload"), device.lane("download"), device.lane("adam")
        self._net = device.lane("network") if device.ranks.size > 1 else self._down

    def step(self, batches: Sequence[Batch], n_targets: int, adamw: cpu_adam.AdamW, key: object = 0) -> Step:
        """Train on the mean loss over `n_targets` targets (of all ranks). The last updates end after this returns."""
        device, units, last = self.device, self.units, len(self.units) - 1
        xs, targets = [device.put(b.x) for b in batches], [device.put(b.y) for b in batches]
        weights = self._stream([*units, *reversed(units[:-1])])
        inputs = {}

        for i, unit in enumerate(units[:-1]):
            w, inputs[i], leaving = next(weights), xs, None
            if i in self._spilled:
                inputs[i] = _carve(self._spilled[i], xs)
                leaving = self._move("download", "inputs", unit, inputs[i], xs)
            with device.span("compute", "forward", unit.name):
                ys = [self._forward(unit, w, x, (key, i, b.number)) for x, b in zip(xs, batches)]
            wait(leaving)  # the inputs are whole on the host before they are fetched back, and free the device now
            xs = ys
        inputs[last], returning = xs, None

        open_sums: dict[str, _Buffer] = {}
        squares: dict[str, Future] = {}
        deferred = []
        for i, unit in reversed(list(enumerate(units))):
            w, xs, layout = next(weights), inputs.pop(i), self.states[unit.name].layout
            wait(returning)  # spilled inputs are read only once they are back
            if i - 1 in self._spilled:
                away, inputs[i - 1] = inputs[i - 1], [device.empty(x.shape, x.dtype) for x in inputs[i - 1]]
                returning = self._move("upload", "inputs", units[i - 1], inputs[i - 1], away)
            if unit.name not in open_sums:
                open_sums[unit.name] = self._tied.get(unit.name) or next(self._sum_slots)
                wait(open_sums[unit.name].free)  # the gradient that was here has gone down
                open_sums[unit.name].data[: layout.size].zero_()
            sums = layout.bind(open_sums[unit.name].data)
            with device.span("compute", "backward", unit.name):
                if i == last:
                    dys, total = self._head(w, sums, xs, targets, n_targets, [(key, i, b.number) for b in batches])
                    loss = self._total(total)
                else:
                    for j, batch in enumerate(batches):  # in place, so that each input is freed as soon as it is used
                        dys[j] = self._runner.backward(unit, w, sums, dys[j], (key, i, batch.number), xs.pop(0))[0]
            if all(earlier.name != unit.name for earlier in units[:i]):  # the gradient is complete
                squares[unit.name], grad, arrived = self._download(unit.name, open_sums[unit.name])
                if self._deferred:
                    deferred.append((unit.name, grad, arrived))
                else:
                    self._update(unit.name, grad, arrived, dict(squares), loss, adamw)
        for name, grad, arrived in reversed(deferred):  # in the order that the next forward needs them
            self._update(name, grad, arrived, squares, loss, adamw)

        known = {name: square.result() for name, square in squares.items()}
        square = sum(known.values()) if math.isfinite(loss.result()) else math.nan
        if 0 < square < math.inf:
            self.shares = {name: max(part / square, 1e-30) for name, part in known.items()}
        return Step(loss.result() / n_targets, math.sqrt(square))

    def loss(self, batches: Sequence[Batch], units: list[Unit] | None = None) -> float:
        """The sum of all ranks' losses, in one forward pass. `units` may be the same model without dropout."""
        *body, head = units or self.units
        targets = [self.device.put(b.y) for b in batches]
        w, xs = self.forward([b.x for b in batches], [*body, head])
        total = torch.zeros((), dtype=torch.float64, device=self.device.where)
        for x, y in zip(xs, targets):
            for chunk in self._chunks(x, y):
                total += self._runner.forward(head, w, *chunk)
        return self._total(total).result()

    def forward(self, xs: list[Tensor], units: list[Unit] | None = None) -> tuple[Weights, list[Tensor]]:
        """The last unit's weights and inputs, on the device. The weights last until the engine is next called."""
        units, xs = units or self.units, [self.device.put(x) for x in xs]
        weights = self._stream(units)
        for unit, w in zip(units[:-1], weights):
            for j in range(len(xs)):
                xs[j] = self._runner.forward(unit, w, xs[j])
        return next(weights), xs

    def drain(self) -> None:
        """Wait for the last step's updates. Only saving and exit need this: a step's tail overlaps the next."""
        for updated in self._updated.values():
            wait(updated)  # nobody reads the state while Adam writes it

    def close(self) -> None:
        lanes = (self._up, self._down, self._adam, self._net)
        for finish in (False, True):  # first cancel what has not started, as a running job may be waiting for it
            for lane in lanes:
                lane.shutdown(wait=finish, cancel_futures=True)

    def _forward(self, unit: Unit, w: Weights, x: Tensor, key: tuple) -> Tensor:
        reseed(x.device, *key)  # backward will draw the same numbers
        return self._runner.forward(unit, w, x)

    def _chunks(self, x: Tensor, y: Tensor) -> Iterable[tuple[Tensor, Tensor]]:
        return zip(x.flatten(0, 1).split(self._chunk), y.flatten().split(self._chunk))

    def _head(
        self, w: Weights, sums: Weights, xs: list[Tensor], targets: list[Tensor], n_targets: int, keys: list[tuple]
    ) -> tuple[list[Tensor], Tensor]:
        """The loss and its gradients, a chunk of tokens at a time. Each x is overwritten with its own gradient."""
        total = torch.zeros((), dtype=torch.float64, device=self.device.where)
        dy = torch.full((), 1 / n_targets, device=self.device.where)
        for j, key in enumerate(keys):
            xs[j] = xs[j].contiguous()
            for k, (x, y) in enumerate(self._chunks(xs[j], targets[j])):
                dx, loss = self._runner.backward(self.units[-1], w, sums, dy, (*key, k), x, y)
                x.copy_(dx)
                total += loss
        return xs, total

    def _stream(self, order: list[Unit]) -> Iterator[Weights]:
        """Each unit's weights in turn. While the caller computes with one slot, the other is being filled."""
        arriving = self._upload(order[0])
        for i, unit in enumerate(order):
            slot, filled = arriving
            if i + 1 < len(order):
                arriving = self._upload(order[i + 1])
            wait(filled)  # a unit is computed only after its upload
            yield self.states[unit.name].layout.bind(slot)

    def _upload(self, unit: Unit) -> tuple[Tensor, Future]:
        device, state = self.device, self.states[unit.name]
        slot, updated = next(self._weight_slots)[: state.layout.size], self._updated.get(unit.name)
        uploaded = self._move("upload", "weights", unit, [device.ranks.share(slot)], [state.weight], updated)

        def gather() -> None:
            wait(uploaded)  # our share is in the slot before the other ranks get it
            with device.span("network", "gather", unit.name):
                device.ranks.gather(slot)
                wait(device.mark())  # and theirs are in it before this job counts as done

        return slot, self._net.submit(gather) if device.ranks.size > 1 else uploaded

    def _move(
        self, lane: str, job: str, unit: Unit, to: list[Tensor], sources: list[Tensor], after: Future | None = None
    ) -> Future:
        computed = self.device.mark()

        def move() -> None:
            wait(computed)  # compute has finished reading what is overwritten, and writing what is read
            wait(after)  # weights go up only after their update, so no step sees a stale one
            with self.device.span(lane, job, unit.name):
                self._copy(to, sources)

        return (self._up if lane == "upload" else self._down).submit(move)

    def _copy(self, to: list[Tensor], sources: list[Tensor]) -> None:
        for target, source in zip(to, sources):
            target.copy_(source, non_blocking=True)
        wait(self.device.mark())  # a job ends only when its copies have

    def _total(self, value: Tensor) -> Future:
        """A scalar's sum over the ranks, fetched by a lane so that the compute thread never waits for a value."""
        return self._after_compute(lambda: self.device.ranks.total(value))

    def _after_compute(self, job: Callable[[], float]) -> Future:
        computed = self.device.mark()

        def run() -> float:
            wait(computed)  # a loss or a gradient is read only when it is complete
            return job()

        return self._net.submit(run)

    def _download(self, name: str, sums: _Buffer) -> tuple[Future, _Buffer, Future]:
        """Send a unit's gradient to the host. Returns its squared norm, where it will land, and its arrival."""
        device, layout, grad = self.device, self.states[name].layout, next(self._host_grads)
        flat, read = sums.data[: layout.size], grad.free

        def reduce() -> float:
            with device.span("network" if device.ranks.size > 1 else "download", "reduce", name):
                rows = device.ranks.reduce(flat).view(-1, ALIGN)  # one long fp32 sum would lose digits
                return device.ranks.total(torch.linalg.vector_norm(rows, dim=1).square().sum(dtype=torch.float64))

        def download() -> None:
            wait(square)  # the ranks' gradients have been summed
            wait(read)  # Adam has finished with the gradient that was in the host buffer
            with device.span("download", "gradient", name):
                self._copy([grad.data[: layout.share]], [device.ranks.share(flat).to(device.dtype)])

        square = self._after_compute(reduce)
        sums.free = self._down.submit(download)
        return square, grad, sums.free

    def _update(
        self, name: str, grad: _Buffer, arrived: Future, squares: dict[str, Future], loss: Future, o: cpu_adam.AdamW
    ) -> None:
        shares = self.shares

        def update() -> None:
            wait(arrived)  # Adam runs only after the download
            known = {unit: square.result() for unit, square in squares.items()}
            if math.isfinite(loss.result() + sum(known.values())):  # nothing else may reach the weights or moments
                with self.device.span("adam", "update", name):
                    scale = _clip_scale(known, shares, self._limit)
                    cpu_adam.update(self.states[name], grad.data, scale, o, self._threads)

        grad.free = self._updated[name] = self._adam.submit(update)


def _carve(flat: Tensor, like: list[Tensor]) -> list[Tensor]:
    sizes = [x.numel() for x in like]
    return [part.view(x.shape) for part, x in zip(flat[: sum(sizes)].split(sizes), like)] if like else []
