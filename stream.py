"""The engine: streams units through the device, double-buffered, while the CPU updates them.

                forward                     backward                       next forward
    upload      [0][1]  [2]  [3]  [2]       [1]       [0]                  [0][1]
    compute        [0][ 1 ][ 2 ][ 3: loss ][    2    ][    1    ][0]          [0][ 1 ]
    download                               [3]        [2]        [1][0]
    Adam                                      [ 3 ]      [ 2 ]      [1][0]

Every micro-batch passes through a unit before the next unit arrives. This file has the two passes and the uploads.
In engine/, lanes.py has the threads beside compute, _slots.py the weights' places, waiting.py what forward leaves for
backward, gradients.py the picture's last two rows, statistics.py the losses that blocks add, _sides.py the side
tensors, and _weighing.py the objectives that are no sum over tokens.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from itertools import repeat

import torch
from torch import Tensor

import cpu_adam
from engine.activations import Waiting
from engine.batch import Batch, Step, _side_of, real_tokens
from engine.device import Device, wait
from engine.gradients import Gradients, Optimize
from engine.lanes import Lanes
from engine.losses import Totals
from engine.micro_batch import Sides
from engine.runner import Runner
from engine.state import HostState, States
from engine.weighing import StepObjective, Weighing
from engine.weights import Slots
from layers.unit import Unit, Weights, lowest_trained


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
        spill: int = 0,  # the inputs of this many of the first blocks wait for backward in host memory,
        spill_size: int = 0,  # each in a buffer of this many elements
        keep: int = 0,  # this many of the last blocks keep their graphs,
        keep_bytes: float = math.inf,  # until those hold this much
        roomy: bool = False,  # blocks may remember what is large but slow to recompute
        threads: int = 1,  # for Adam
        stay: Collection[str] = (),  # the frozen states that stay on the device,
        in_place: bool = False,  # or that it reads where they lie
    ) -> None:
        self.states, self.device = states, device
        self.units = [
            unit if states[unit.name].train else replace(unit, frozen=frozenset(unit.shapes)) for unit in units
        ]
        self._lowest = lowest_trained(self.units)  # backward stops there
        self.figures: dict[str, float] = {}  # what the units' penalties say of the last step
        self._runner = runner or Runner()
        self._chunk, self._roomy, self._threads = chunk, roomy, threads
        self._slots = Slots(units, states, device, self._runner, stay, in_place)
        self._lanes = Lanes(device)
        self._waiting = Waiting(self.units, device, self._lanes, spill, spill_size, keep, keep_bytes)
        self._gradients = Gradients(units, states, device, self._lanes, grad_clip, clip_mode)

    def step(
        self,
        batches: Sequence[Batch],
        n_targets: int,
        adamw: cpu_adam.AdamW,
        key: object = 0,
        update: Callable[..., None] | None = None,  # in place of cpu_adam.update
        objective: StepObjective | None = None,  # in place of that mean
    ) -> Step:
        """Train on the mean loss over `n_targets` targets (of all ranks). The last updates end after this returns."""

        def optimize(state: HostState, gradient: Tensor, scale: float) -> None:
            with cpu_adam._NoSharedRandomNumbers():
                (update or cpu_adam.update)(state, gradient, scale, adamw, self._threads)

        last = len(self.units) - 1
        if self._lowest > last:
            raise ValueError("every tensor is frozen, so there is nothing to train")
        weights = self._stream(self.units, [*range(last), *range(last, self._lowest - 1, -1)])
        targets = [self.device.put(batch.y) for batch in batches]
        weighing = objective and Weighing(objective, self.device, self._lanes)
        totals = Totals(self.units, self.device, self._lanes)
        sides = [Sides(_side_of(batch), self.device) for batch in batches]
        xs = self._forward_pass(weights, batches, sides, key, totals)
        totals.penalise()
        keys = [(key, last, batch.number) for batch in batches]
        w, total = next(weights), None
        if objective and weighing:
            with self.device.span("compute", "forward", objective.head.name):
                token_weights, total = weighing.weights(list(self._token_values(objective.head, w, xs, targets, sides)))
            for side, its_weights in zip(sides, token_weights):
                side.carry("token_weights", its_weights)
            n_targets = 1
        summed = self._head(w, xs, targets, sides, n_targets, keys)
        loss = self._lanes.total(summed if total is None else total)
        self._backward_pass(weights, xs, sides, totals, loss, optimize)
        grad_norm = self._gradients.finish(loss, optimize)
        self.figures = totals.figures() | (weighing.figures.result() if weighing else {})
        return Step(loss.result() / n_targets, grad_norm)

    def _forward_pass(
        self, weights: Iterator[Weights], batches: Sequence[Batch], sides: list[Sides], key: object, totals: Totals
    ) -> list[Tensor]:
        """Through every unit but the head. Returns the head's inputs."""
        xs = [self.device.put(batch.x) for batch in batches]
        noting = any(unit.statistics for unit in self.units)
        real = [self.device.put(real_tokens(batch)) if noting else None for batch in batches]
        for i, unit in enumerate(self.units[:-1]):
            w = next(weights)
            with self.device.span("compute", "forward", unit.name):
                for j, batch in enumerate(batches):
                    keep = self._waiting.keeps_graph(i)
                    its_key = (key, i, batch.number)  # which seeds its dropout
                    its_w = w | sides[j].taken_by(unit)
                    xs[j], tape = self._runner.record(unit, its_w, xs[j], its_key, keep, real[j], self._roomy)
                    unit._check_notes(tape.statistics)
                    sides[j].keep_from(unit, tape.statistics, for_backward=i >= self._lowest)
                    totals.add(i, tape.statistics)
                    self._waiting.add(i, tape)
            self._waiting.forward_ended(i)
        self._waiting.turn_around()
        return xs

    def _head(
        self, w: Weights, xs: list[Tensor], targets: list[Tensor], sides: list[Sides], n_targets: int, keys: list[tuple]
    ) -> Tensor:
        """The loss. Forward and backward go a chunk of tokens at a time, and each x gives way to its gradient."""
        head, where = self.units[-1], self.device.where
        sums = self._gradients.sums(head.name)
        with self.device.span("compute", "backward", head.name):
            total = torch.zeros((), dtype=torch.float64, device=where)
            dy = torch.full((), 1 / n_targets, device=where)
            for j, key in enumerate(keys):
                dx = self.device.empty(xs[j].shape, xs[j].dtype)  # not x itself, which a kept graph may hold
                taken, their_sums = self._in_chunks(sides[j].taken_by(head)), self._in_chunks(sides[j].sums(head))
                for k, (x, y, place) in enumerate(self._chunks(xs[j], targets[j], dx)):
                    its_w, its_sums = w | next(taken), sums | next(their_sums)
                    gradient, loss = self._runner.backward(head, its_w, its_sums, dy, (*key, k), x, y)
                    place.copy_(gradient)
                    total += loss
                xs[j] = dx
        return total

    def _backward_pass(
        self,
        weights: Iterator[Weights],
        dys: list[Tensor],
        sides: list[Sides],
        totals: Totals,
        loss: Future,
        optimize: Optimize,
    ) -> None:
        """From the head down to the lowest unit that trains. Each gradient leaves as soon as it is complete."""
        for i in reversed(range(self._lowest, len(self.units) - 1)):
            self._send(i + 1, loss, optimize)
            next(weights)  # they come back to the slot that the tapes know them by
            tapes = self._waiting.take(i)
            unit = self.units[i]
            sums, seeds = self._gradients.sums(unit.name), totals.seeds(i)
            with self.device.span("compute", "backward", unit.name):
                for j, side in enumerate(sides):  # in place, so that each tape is freed as soon as it is used
                    dys[j] = tapes.pop(0).backward(sums | side.sums(unit), dys[j], seeds | side.seeds(unit))
        self._send(self._lowest, loss, optimize)

    def _send(self, i: int, loss: Future, optimize: Optimize) -> None:
        name = self.units[i].name
        tied_to_an_earlier = any(earlier.name == name for earlier in self.units[:i])  # which has more to add
        if self.units[i].trained and not tied_to_an_earlier:
            self._gradients.send(name, loss, optimize)

    def loss(self, batches: Sequence[Batch], units: list[Unit] | None = None) -> float:
        """The sum of all ranks' losses, in one forward pass. `units` may be the same model without dropout."""
        units = units or self.units
        targets = [self.device.put(batch.y) for batch in batches]
        sides = [Sides(_side_of(batch), self.device) for batch in batches]
        w, xs = self.forward([batch.x for batch in batches], units, sides)
        total = torch.zeros((), dtype=torch.float64, device=self.device.where)
        for x, y, side in zip(xs, targets, sides):
            for chunk, taken in zip(self._chunks(x, y), self._in_chunks(side.taken_by(units[-1]))):
                total += self._runner.forward(units[-1], w | taken, *chunk)
        return self._lanes.total(total).result()

    def _per_token(self, batches: Sequence[Batch], head: Unit, units: list[Unit] | None = None) -> list[Tensor]:
        """What `head` gives for each token, (B, T, ...) on the host, in one forward pass."""
        targets = [self.device.put(batch.y) for batch in batches]
        sides = [Sides(_side_of(batch), self.device) for batch in batches]
        w, xs = self.forward([batch.x for batch in batches], units, sides)
        return [values.cpu() for values in self._token_values(head, w, xs, targets, sides)]

    def _token_values(
        self, head: Unit, w: Weights, xs: list[Tensor], targets: list[Tensor], sides: list[Sides]
    ) -> Iterator[Tensor]:
        for x, y, side in zip(xs, targets, sides):
            chunks = zip(self._chunks(x, y), self._in_chunks(side.taken_by(head)))
            yield torch.cat([self._runner.forward(head, w | taken, *it) for it, taken in chunks]).unflatten(0, y.shape)

    def forward(
        self, xs: list[Tensor], units: list[Unit] | None = None, sides: list[Sides] | None = None
    ) -> tuple[Weights, list[Tensor]]:
        """The last unit's weights and inputs, on the device. The weights last until the engine is next called."""
        units = units or self.units
        xs = [self.device.put(x) for x in xs]
        sides = sides or [Sides({}, self.device) for _ in xs]
        weights = self._stream(units, range(len(units)))
        for unit, w in zip(units[:-1], weights):
            for j, side in enumerate(sides):
                xs[j], noted = self._runner._evaluate(unit, w | side.taken_by(unit), xs[j])
                side.keep_from(unit, noted)
        return next(weights), xs

    def drain(self) -> None:
        """Wait for the last step's updates. Only saving and exit need this: a step's tail overlaps the next."""
        for updated in self._gradients.updated.values():
            wait(updated)  # nobody reads the state while Adam writes it

    def close(self) -> None:
        self._lanes.close()

    @property
    def grad_norms(self) -> dict[str, float]:
        """Of each unit in the last step, before clipping."""
        return self._gradients.norms

    @property
    def shares(self) -> dict[str, float]:
        """Each unit's share of the last step's squared norm, which the running clip goes by."""
        return self._gradients.shares

    @shares.setter
    def shares(self, shares: dict[str, float]) -> None:
        self._gradients.shares = shares

    def _chunks(self, *tensors: Tensor) -> Iterable[tuple[Tensor, ...]]:
        return zip(*(t.flatten(0, 1).split(self._chunk) for t in tensors))

    def _in_chunks(self, named: Weights) -> Iterator[Weights]:
        return (dict(zip(named, chunk)) for chunk in self._chunks(*named.values())) if named else repeat({})

    def _stream(self, units: list[Unit], order: Sequence[int]) -> Iterator[Weights]:
        """The units' weights in that order. While the caller computes with one slot, the other is being filled.

        Unit i always lands in slot i % 2, so that what forward has bound is valid again in backward.
        """
        arriving = self._upload(units[order[0]], order[0] % 2)
        for i, following in zip(order, [*order[1:], None]):
            filled = arriving
            if following is not None:
                arriving = self._upload(units[following], following % 2)
            wait(filled)  # a unit is computed only after its upload
            yield self._slots.weights(units[i], i % 2)

    def _upload(self, unit: Unit, slot: int) -> Future:
        device, places = self.device, self._slots.to_fill(unit, slot)
        ours = [device.ranks.share(place) for _, place in places]
        updated = self._gradients.updated.get(unit.name)
        on_host = [state.weight for state, _ in places]
        uploaded = self._lanes.move("upload", "weights", unit.name, ours, on_host, updated)

        def gather() -> None:
            wait(uploaded)  # our share is in the slot before the other ranks get it
            with device.span("network", "gather", unit.name):
                for _, place in places:
                    device.ranks.gather(place)
                wait(device.mark())  # and theirs are in it before this job counts as done

        return self._lanes.on_the_network(gather) if device.ranks.size > 1 else uploaded
