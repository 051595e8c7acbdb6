"""The same units as an ordinary PyTorch model: all weights on the device, autograd, and torch's AdamW.

It is the oracle that the engine is checked against, and the baseline that it is timed against.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from common.fingerprint import seed_of
from cpu_adam import AdamW
from engine.batch import Batch, Step
from engine.device import Device
from engine.runner import reseed
from engine.state import HostState, States, decays
from layers import quantised
from layers.notes import Notes
from layers.unit import Unit, Weights


def tensors(states: States, plane: str = "weight") -> Weights:
    """Copies this rank's fp32 weights, or of a moment, by checkpoint name."""
    found: Weights = {}
    for state in states.values():
        if plane != "weight" and not state.train:
            continue
        if state.unit.packed:
            found |= _decoded(state)
            continue
        windows = [
            (w.read() if plane == "weight" else getattr(w, plane)).clone() for _, w in state.windows(write=False)
        ]
        found |= {state.unit.prefix + name: t for name, t in state.layout.bind(torch.cat(windows)).items()}
    return found


def _decoded(state: HostState) -> Weights:
    held = state.layout.bind(state.weight)
    found = {}
    for name, packing in state.unit.packed.items():
        out, found[state.unit.prefix + name] = packing.views(torch.empty(state.unit.shapes[name]))
        operands = packing.operands(held[name + quantised.CODES], held[name + quantised.SCALES], out)
        quantised.decode_in_bands(packing, operands | quantised.TABLES)
    return found


class _RoundLikeTheHost(torch.autograd.Function):
    """The host state rounds ties away from zero, where `.bfloat16()` rounds them to even."""

    @staticmethod
    def forward(ctx: object, weight: Tensor) -> Tensor:
        return ((weight.view(torch.int32) + 0x8000) >> 16).to(torch.int16).view(torch.bfloat16)

    @staticmethod
    def backward(ctx: object, grad: Tensor) -> Tensor:  # type: ignore[override]
        return grad.float()


class Resident:
    """Has the engine's `step`. With bfloat16 it is mixed precision: fp32 weights and sums, bf16 compute."""

    def __init__(self, units: list[Unit], weights: Weights, device: Device, grad_clip: float = 0.0) -> None:
        self.figures: dict[str, float | list] = {}
        self._totals: dict[str, dict[int, Tensor]] = {}  # of each statistic, by unit
        self.units = units
        self.device = device
        self._grad_clip = grad_clip
        self.weights: Weights = {name: torch.nn.Parameter(t.to(device.where, copy=True)) for name, t in weights.items()}
        for name in (unit.prefix + name for unit in units for name in unit.frozen):
            self.weights[name].requires_grad_(False)
        groups = [[p for name, p in self.weights.items() if decays(name, p.shape) == group] for group in (True, False)]
        self.optimizer = torch.optim.AdamW([{"params": group} for group in groups], fused=True)

    def _weight(self, name: str) -> Tensor:
        weight = self.weights[name]
        return _RoundLikeTheHost.apply(weight) if self.device.dtype == torch.bfloat16 else weight

    def _run(self, unit: Unit, side: Weights, notes: Notes, *inputs: Tensor) -> Tensor:
        w = {name: self._weight(unit.prefix + name) for name in unit.shapes} | {name: side[name] for name in unit.takes}
        w |= {name: self.weights[unit.prefix + name] for name in unit.buffers}
        return unit.template(w, *inputs, notes)

    def loss(self, batch: Batch, key: object = 0) -> Tensor:
        """Returns the sum of one micro-batch's losses."""
        x = batch.x.to(self.device.where)
        side = {name: t.to(x.device) for name, t in batch.side.items()}
        bounds = batch.bounds(x.device)

        def notes_for(i: int) -> Notes:
            mask = batch.mask.to(x.device) if self.units[i].statistics else None
            return Notes(mask, seed=torch.tensor(seed_of(key, i)), takes=tuple(self.units[i].takes), bounds=bounds)

        for i, unit in enumerate(self.units[:-1]):
            reseed(x.device, key, i, batch.number)
            notes = notes_for(i)
            x = self._run(unit, side, notes, x)
            side |= notes.given
            for name, value in notes.statistics.items():
                totals = self._totals.setdefault(name, {})
                totals[i] = totals.get(i, 0) + value
        last = len(self.units) - 1
        flat = {name: t.flatten(0, 1) for name, t in side.items()}
        reseed(x.device, key, last, batch.number, 0)
        return self._run(self.units[last], flat, notes_for(last), x.flatten(0, 1), batch.y.to(x.device).flatten())

    def backward(self, batches: Sequence[Batch], n_targets: int, key: object = 0) -> float:
        self.optimizer.zero_grad()
        total = torch.zeros((), device=self.device.where)
        penalties = {penalty for unit in self.units for penalty in unit.penalties}
        for batch in batches:
            loss = self.loss(batch, key) / n_targets
            loss.backward(retain_graph=bool(penalties))  # a penalty needs all the micro-batches' graphs at once
            total += loss.detach()
        totals = {name: torch.stack(list(by_unit.values())) for name, by_unit in self._totals.items()}
        for penalty in penalties:
            extra, figures = penalty(totals)
            self.figures |= {name: value.tolist() for name, value in figures.items()}
            if extra is not None:
                extra.backward(retain_graph=True)
        self._totals.clear()
        for p in self.weights.values():  # the engine gives an unused weight a zero gradient
            if p.grad is None and p.requires_grad:
                p.grad = torch.zeros_like(p)
        return total.item()

    def step(
        self, batches: Sequence[Batch], n_targets: int, adamw: AdamW, key: object = 0, objective: None = None
    ) -> Step:
        loss = self.backward(batches, n_targets, key)
        norm = torch.nn.utils.clip_grad_norm_(self.weights.values(), self._grad_clip or float("inf"))
        for group, decay in zip(self.optimizer.param_groups, (adamw.weight_decay, 0.0)):
            group.update(lr=adamw.lr, betas=(adamw.beta1, adamw.beta2), eps=adamw.eps, weight_decay=decay)
        self.optimizer.step()
        return Step(loss, norm.item())
