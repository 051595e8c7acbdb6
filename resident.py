"""The same units as an ordinary PyTorch model: all weights on the device, autograd, and torch's AdamW.

It is the oracle that the engine is checked against, and the baseline that it is timed against.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from cpu_adam import AdamW
from device import Device
from model import Unit, Weights
from replay import reseed
from state import States
from stream import Batch, Step


def tensors(states: States, plane: str = "weight") -> Weights:
    """A copy of this rank's fp32 weights, or of a moment, by checkpoint name."""
    found: Weights = {}
    for state in states.values():
        parts = [(w.read() if plane == "weight" else getattr(w, plane)).clone() for _, w in state.windows(write=False)]
        found |= {state.unit.prefix + name: t for name, t in state.layout.bind(torch.cat(parts)).items()}
    return found


class _RoundLikeTheHost(torch.autograd.Function):
    """bf16 as the host state's split gives it, which rounds ties away from zero where `.bfloat16()` rounds to even."""

    @staticmethod
    def forward(ctx: object, weight: Tensor) -> Tensor:
        return ((weight.view(torch.int32) + 0x8000) >> 16).to(torch.int16).view(torch.bfloat16)

    @staticmethod
    def backward(ctx: object, grad: Tensor) -> Tensor:  # type: ignore[override]
        return grad.float()


class Resident:
    """Has the engine's `step`. With bfloat16 it is mixed precision: fp32 weights and sums, bf16 compute."""

    def __init__(
        self,
        units: list[Unit],
        weights: Weights,
        device: Device,
        grad_clip: float = 0.0,
        checkpointing: bool = False,
        compile: bool = False,
        to_bfloat16: Callable[[Tensor], Tensor] = _RoundLikeTheHost.apply,
    ) -> None:
        self._to_bfloat16 = to_bfloat16
        self.units, self.device, self._limit, self._checkpointing = units, device, grad_clip, checkpointing
        self.weights: Weights = {name: torch.nn.Parameter(t.to(device.where, copy=True)) for name, t in weights.items()}
        self._templates = {
            u.template: torch.compile(u.template) if compile and u.compilable else u.template for u in units
        }
        groups = [[p for p in self.weights.values() if (p.ndim > 1) == decays] for decays in (True, False)]
        self.optimizer = torch.optim.AdamW([{"params": group} for group in groups], fused=True)

    def _weight(self, name: str) -> Tensor:
        weight = self.weights[name]
        return self._to_bfloat16(weight) if self.device.dtype == torch.bfloat16 else weight

    def _run(self, unit: Unit, *inputs: Tensor) -> Tensor:
        w = {name: self._weight(unit.prefix + name) for name in unit.shapes}
        return self._templates[unit.template](w, *inputs)

    def loss(self, batch: Batch, key: object = 0) -> Tensor:
        """The sum of one micro-batch's losses."""
        x = batch.x.to(self.device.where)
        for i, unit in enumerate(self.units[:-1]):
            reseed(x.device, key, i, batch.number)
            run = partial(self._run, unit)
            x = checkpoint(run, x, use_reentrant=False) if self._checkpointing and i else run(x)
        reseed(x.device, key, len(self.units) - 1, batch.number, 0)
        return self._run(self.units[-1], x.flatten(0, 1), batch.y.to(x.device).flatten())

    def backward(self, batches: Sequence[Batch], n_targets: int, key: object = 0) -> float:
        self.optimizer.zero_grad()
        total = torch.zeros((), device=self.device.where)
        for batch in batches:
            loss = self.loss(batch, key) / n_targets
            loss.backward()
            total += loss.detach()
        for p in self.weights.values():  # the engine gives an unused weight a zero gradient
            if p.grad is None:
                p.grad = torch.zeros_like(p)
        return total.item()

    def step(self, batches: Sequence[Batch], n_targets: int, adamw: AdamW, key: object = 0) -> Step:
        loss = self.backward(batches, n_targets, key)
        norm = torch.nn.utils.clip_grad_norm_(self.weights.values(), self._limit or float("inf"))
        for group, decay in zip(self.optimizer.param_groups, (adamw.weight_decay, 0.0)):
            group.update(lr=adamw.lr, betas=(adamw.beta1, adamw.beta2), eps=adamw.eps, weight_decay=decay)
        self.optimizer.step()
        return Step(loss, norm.item())
