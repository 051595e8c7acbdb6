"""The engine: streams a model's units through the device, double-buffered, while the CPU updates them.

A unit is the embedding, one block or the head. Every micro-batch passes through a unit before the next unit arrives.
With units 0 to 3, four things go on at once:

                forward                     backward                       next forward
    upload      [0][1]  [2]  [3]  [2]       [1]       [0]                  [0][1]           engine/weights.py
    compute        [0][ 1 ][ 2 ][ 3: loss ][    2    ][    1    ][0]          [0][ 1 ]      this file, engine/runner.py
    download                               [3]        [2]        [1][0]                     engine/gradients.py
    Adam                                      [ 3 ]      [ 2 ]      [1][0]                  cpu_adam.py

That is with clip_mode=running. By default the clip needs the whole gradient's norm, so Adam starts after backward, in
the order 0 to 3, and runs beside the next forward.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace

import torch
from torch import Tensor

import cpu_adam
from engine.activations import SavedActivations
from engine.batch import Batch, Step
from engine.device import Device, wait
from engine.gradients import Clip, Gradients
from engine.lanes import Lanes
from engine.losses import Penalties, StepObjective
from engine.micro_batch import Chunk, MicroBatch, cut
from engine.placement import Placement
from engine.runner import Runner
from engine.state import HostState, States
from engine.weights import WeightSlots
from layers.unit import Unit, Weights, lowest_trained


class Engine:
    """Runs `units` on `device`. `states` has their weights and Adam's moments, in host memory."""

    def __init__(
        self,
        units: list[Unit],
        states: States,
        device: Device,
        runner: Runner,
        placement: Placement,
        clip: Clip,
        adam_threads: int = 1,
    ) -> None:
        # A unit without optimizer state, as in a run that only evaluates, counts as frozen.
        self.units = [u if states[u.name].train else replace(u, frozen=frozenset(u.shapes)) for u in units]
        self.states = states
        self.device = device
        self.figures: dict[str, float | list] = {}  # what the last step's penalties and objective have for the log
        self._runner = runner
        self._placement = placement
        self._adam_threads = adam_threads
        self._lowest = lowest_trained(self.units)  # backward stops at this unit
        self._lanes = Lanes(device)
        self._weights = WeightSlots(units, states, device, self._lanes, runner, placement)
        self._saved = SavedActivations(self.units, device, self._lanes, placement)
        self.gradients = Gradients(self.units, states, device, self._lanes, clip)

    def step(
        self,
        batches: Sequence[Batch],
        n_targets: int,
        adamw: cpu_adam.AdamW,
        key: object = 0,  # it seeds dropout
        objective: StepObjective | None = None,
        update: Callable[..., None] | None = None,  # gradcheck puts its own function in place of cpu_adam.update
    ) -> Step:
        """Trains on the mean loss over all ranks' `n_targets` targets, or on the `objective` if there is one.

        The last updates end after this returns, beside the next step's forward.
        """
        last = len(self.units) - 1
        if self._lowest > last:
            raise ValueError("every tensor is frozen, so there is nothing to train")
        order = [*range(last), *range(last, self._lowest - 1, -1)]  # up to the head, and down again
        weights = self._weights.stream(self.units, order, self.gradients.updates)
        with_mask = any(unit.statistics for unit in self.units)
        micro_batches = [MicroBatch(batch, self.device, with_mask) for batch in batches]
        objective = objective.on(self.device) if objective else None
        penalties = Penalties(self.units, self.device, self._lanes)

        # forward
        self._forward(weights, micro_batches, penalties, key)
        figures = penalties.evaluate()

        # head
        w = next(weights)
        if objective:
            n_targets = 1  # the objective is a mean already
            total = self._weight_the_tokens(w, micro_batches, objective, figures)
            self._head(w, micro_batches, n_targets, key)
        else:
            total = self._head(w, micro_batches, n_targets, key)
        loss = self._lanes.total(total)

        # backward, which hands each unit's gradient to the optimizer
        threads = self._adam_threads  # `optimize` outlives the step, so it must not hold on to the engine

        def optimize(state: HostState, gradient: Tensor, scale: float) -> None:
            (update or cpu_adam.update)(state, gradient, scale, adamw, threads)

        self.gradients.begin(loss, optimize)
        self._backward(weights, micro_batches, penalties)

        # finish
        grad_norm = self.gradients.finish()
        self.figures = {name: value for fetched in figures for name, value in fetched.result().items()}
        return Step(loss.result() / n_targets, grad_norm)

    def _forward(
        self, weights: Iterator[Weights], micro_batches: list[MicroBatch], penalties: Penalties, key: object
    ) -> None:
        """Runs every unit but the head, and saves a tape for each micro-batch's way back."""
        for i, unit in enumerate(self.units[:-1]):
            w = next(weights)
            with self.device.span("compute", "forward", unit.name):
                for batch in micro_batches:
                    batch.x, tape = self._runner.forward(
                        unit,
                        w | batch.taken_by(unit),
                        batch.x,
                        key=(key, i, batch.number),
                        keep=self._saved.keeps_activations(i),
                        mask=batch.mask,
                        bounds=batch.bounds,
                        cache_attention=self._placement.cache_attention,
                    )
                    unit.check_notes(tape.noted)
                    batch.receive(unit, tape.noted, for_backward=i >= self._lowest)
                    penalties.add(i, tape.noted)
                    self._saved.add(i, tape)
            self._saved.forward_ended(i)
        self._saved.turn_around()

    def _head(self, w: Weights, micro_batches: list[MicroBatch], n_targets: int, key: object) -> Tensor:
        """Returns the sum of the losses. The head goes forward and backward at once, so each x becomes its gradient."""
        head, last = self.units[-1], len(self.units) - 1
        sums = self.gradients.sums(head.name)
        with self.device.span("compute", "backward", head.name):
            total = torch.zeros((), dtype=torch.float64, device=self.device.where)
            dy = torch.full((), 1 / n_targets, device=self.device.where)
            for batch in micro_batches:
                x = batch.x.flatten(0, 1)
                dx = self.device.empty(x.shape, x.dtype).zero_()  # it cannot be x, which a kept graph may hold
                for k, chunk in enumerate(batch.chunks(self._placement.chunk)):
                    side_sums = cut(batch.side_sums(head), chunk)
                    dx[chunk], loss = self._runner.loss_and_backward(
                        head,
                        w | cut(batch.taken_by(head), chunk),
                        sums | side_sums,
                        dy,
                        key=(key, last, batch.number, k),
                        x=x[chunk],
                        targets=batch.targets.flatten()[chunk],
                    )
                    total += loss
                    for name, whole in batch.side_sums(head).items():  # a chunk of scattered tokens is a copy
                        whole.flatten(0, 1)[chunk] = side_sums[name]
                batch.x = dx.view(batch.x.shape)
        return total

    def _backward(self, weights: Iterator[Weights], micro_batches: list[MicroBatch], penalties: Penalties) -> None:
        """Runs from below the head down to the lowest unit that trains."""
        self._send_gradient(len(self.units) - 1)
        for i in reversed(range(self._lowest, len(self.units) - 1)):
            unit = self.units[i]
            next(weights)  # this uploads the unit again, into the slot that its tapes still point to
            tapes = self._saved.take(i)
            sums = self.gradients.sums(unit.name)
            d_statistics = penalties.gradients(i)
            with self.device.span("compute", "backward", unit.name):
                for batch in micro_batches:  # batch.x is now a gradient, and each tape is freed as soon as it is used
                    d_noted = d_statistics | batch.side_gradients(unit)
                    batch.x = tapes.pop(0).backward(sums | batch.side_sums(unit), batch.x, d_noted)
            self._send_gradient(i)

    def _send_gradient(self, i: int) -> None:
        unit = self.units[i]
        is_tied = any(earlier.name == unit.name for earlier in self.units[:i])  # then the earlier one has more to add
        if unit.trained and not is_tied:
            self.gradients.send(unit.name)

    def _weight_the_tokens(
        self, w: Weights, micro_batches: list[MicroBatch], objective: StepObjective, figures: list[Future]
    ) -> Tensor:
        """Gives each token the objective's gradient for its loss. Returns this rank's share of the objective."""
        with self.device.span("compute", "forward", objective.head.name):
            losses = [self._token_values(objective.head, w, batch) for batch in micro_batches]
            value, token_weights, fetched = objective.differentiate(losses, self._lanes)
        for batch, weights in zip(micro_batches, token_weights):
            batch.side["token_weights"] = weights
        figures.append(fetched)
        return value / self.device.ranks.size

    # Evaluation, scoring and sampling go forward only. Their `units` may be the same model without dropout.

    def forward(self, batches: Sequence[Batch], units: list[Unit]) -> tuple[Weights, list[MicroBatch]]:
        """Runs every unit but the head. Returns the head's weights, which last until the next call, and its inputs."""
        micro_batches = [MicroBatch(batch, self.device) for batch in batches]
        weights = self._weights.stream(units, range(len(units)), self.gradients.updates)
        for unit, w in zip(units[:-1], weights):
            for batch in micro_batches:
                batch.x, noted = self._runner.evaluate(unit, w | batch.taken_by(unit), batch.x, bounds=batch.bounds)
                batch.receive(unit, noted)
        return next(weights), micro_batches

    def loss(self, batches: Sequence[Batch], units: list[Unit] | None = None) -> float:
        """Returns the sum of all ranks' losses."""
        units = units or self.units
        w, micro_batches = self.forward(batches, units)
        total = torch.zeros((), dtype=torch.float64, device=self.device.where)
        for batch in micro_batches:
            for _, loss in self._head_outputs(units[-1], w, batch):
                total += loss
        return self._lanes.total(total).result()

    def token_values(self, batches: Sequence[Batch], units: list[Unit]) -> list[Tensor]:
        """For a head that gives values for each target, returns each micro-batch's as (B, T, ...) on the host."""
        w, micro_batches = self.forward(batches, units)
        return [self._token_values(units[-1], w, batch).cpu() for batch in micro_batches]

    def _token_values(self, head: Unit, w: Weights, batch: MicroBatch) -> Tensor:
        outputs = list(self._head_outputs(head, w, batch))
        first = outputs[0][1]
        table = first.new_zeros(batch.targets.numel(), *first.shape[1:])
        for chunk, values in outputs:
            table[chunk] = values
        return table.unflatten(0, batch.targets.shape)

    def _head_outputs(self, head: Unit, w: Weights, batch: MicroBatch) -> Iterator[tuple[Chunk, Tensor]]:
        x = batch.x.flatten(0, 1)
        for chunk in batch.chunks(self._placement.chunk):
            inputs = x[chunk], batch.targets.flatten()[chunk]
            yield chunk, self._runner.evaluate(head, w | cut(batch.taken_by(head), chunk), *inputs)[0]

    @property
    def grad_norms(self) -> dict[str, float]:
        """Each unit's gradient norm in the last step, before clipping."""
        return self.gradients.norms

    def drain(self) -> None:
        """Waits for the last step's updates. Only saving and exit need this."""
        for update in self.gradients.updates.values():
            wait(update)  # nobody reads the state while Adam writes it

    def close(self) -> None:
        self._lanes.close()
