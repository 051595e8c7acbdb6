"""Follows the memory of a real step, on tensors without storage, so that a plan of any size can be checked."""

import contextlib
import weakref
from typing import Any
from unittest import mock

import torch
from devices import Serial
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

import cpu_adam
from engine import state
from engine.batch import Batch
from engine.runner import Runner
from plan.memory import Plan
from stream import Engine


def tensors_in(value: Any) -> list[Tensor]:
    """torch's `tree_leaves` makes a reference cycle, which would keep the tensors alive."""
    if isinstance(value, (list, tuple)):
        return [t for part in value for t in tensors_in(part)]
    return [value] if isinstance(value, Tensor) else []


class Peak(TorchDispatchMode):
    """The most bytes that the storages made by operations have held at once, and the largest operand."""

    def __init__(self) -> None:
        super().__init__()
        self.now = self.peak = self.largest_operand = 0
        self.paused = False

    def _change(self, nbytes: int) -> None:
        self.now += nbytes
        self.peak = max(self.peak, self.now)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return 1.0
        result = op(*args, **(kwargs or {}))
        if not op.is_view and not self.paused:
            inputs, outputs = tensors_in(args), tensors_in(result)
            for storage in {t.untyped_storage() for t in outputs} - {t.untyped_storage() for t in inputs}:
                self._change(storage.nbytes())
                weakref.finalize(storage, self._change, -storage.nbytes())
            self.largest_operand = max(self.largest_operand, 0, *(t.numel() for t in inputs))
        return result


def _fused_attention(q: Tensor, k: Tensor, v: Tensor, **_: Any) -> Tensor:
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, is_causal=True)[0]


def trace_step(plan: Plan, where: str = "meta") -> Peak:
    """One real step. On "meta" no tensor has storage, so any size can be tried anywhere."""
    work = plan.work
    device, units, peak = Serial(where, work.dtype), work.units, Peak()
    tokens = torch.zeros(work.batch_size, work.block_size, dtype=torch.long)

    def nowhere(n: int, dtype: torch.dtype) -> Tensor:
        peak.paused = True  # host memory is not the device's
        tensor, peak.paused = torch.empty(n, dtype=dtype, device="meta"), False
        return tensor

    with contextlib.ExitStack() as stack:
        if where == "meta":  # where torch would choose quadratic attention
            stack.enter_context(mock.patch("torch.nn.functional.scaled_dot_product_attention", _fused_attention))
            stack.enter_context(mock.patch("engine.state.host_empty", nowhere))
            stack.enter_context(mock.patch("engine.device.host_empty", nowhere))
        states = state.allocate(units, device)
        stack.enter_context(peak)
        engine = Engine(units, states, device, Runner(), plan.placement, work.clip)
        engine.step([Batch(tokens, tokens)] * work.micro_batches, 1, cpu_adam.AdamW(0.0), update=lambda *_: None)
    return peak


def tensor_bytes(plan: Plan) -> int:
    return sum(plan.device) - plan.device.reserve
