"""Checks the plan: against the real step on tensors without storage, and against measured RAM."""

import contextlib
import weakref
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

import cpu_adam
import model
from benchmarks.devices import Serial
from benchmarks.isolate import isolated, reset_peak
from benchmarks.options import Options
from common import host
from configure.settings import Settings
from engine import state
from engine.device import Device
from engine.ranks import Ranks
from plan.fit import RESERVE, Plan, count, gb
from runs.start import find_origin, open_engine, plan_run
from stream import Batch, Engine


def tensors_in(value: Any) -> list[Tensor]:
    """torch's `tree_leaves` makes a reference cycle, which would keep the tensors alive."""
    if isinstance(value, (list, tuple)):
        return [t for part in value for t in tensors_in(part)]
    return [value] if isinstance(value, Tensor) else []


class _Peak(TorchDispatchMode):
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


def trace_step(s: Settings, c: model.GPT, plan: Plan, where: str = "meta") -> _Peak:
    """One real step. On "meta" no tensor has storage, so any size can be tried anywhere."""
    device, units, peak = Serial(where, s.torch_dtype), model.units(c), _Peak()
    rows = torch.zeros(s.batch_size, s.block_size, dtype=torch.long)

    def nowhere(n: int, dtype: torch.dtype) -> Tensor:
        peak.paused = True  # host memory is not the device's
        tensor, peak.paused = torch.empty(n, dtype=dtype, device="meta"), False
        return tensor

    with contextlib.ExitStack() as stack:
        if where == "meta":  # where torch would choose quadratic attention
            stack.enter_context(mock.patch("torch.nn.functional.scaled_dot_product_attention", _fused_attention))
            stack.enter_context(mock.patch("state.host_empty", nowhere))
            stack.enter_context(mock.patch("device.host_empty", nowhere))
        states = state.allocate(units, device)
        stack.enter_context(peak)
        engine = Engine(units, states, device, grad_clip=s.grad_clip, clip_mode=s.clip_mode, **plan.for_engine())
        engine.step([Batch(rows, rows)] * s.micro_batches, 1, cpu_adam.AdamW(0.0), update=lambda *_: None)
    return peak


def tensor_bytes(plan: Plan) -> int:
    return sum(plan.device.values()) - plan.device[RESERVE]


def check_plan(o: Options) -> dict[str, Any]:
    o = replace(o, compile=False)  # tensors without storage run eagerly
    origin = find_origin(o, {})
    plan = plan_run(o, origin, Ranks())
    traced = trace_step(o, origin.shape, plan)
    print(
        f"simulated, on tensors without storage: the step peaks at {gb(traced.peak)}; the plan without its reserve is "
        f"{gb(tensor_bytes(plan))}, {tensor_bytes(plan) / traced.peak:.3f} times that. The largest operand has "
        f"{traced.largest_operand / 2**31:.2f} x 2^31 elements"
    )
    return {"planned": tensor_bytes(plan), "traced": traced.peak, "largest_operand": traced.largest_operand}


def measure(s: Settings, steps: int = 2, times_as_deep: int = 1) -> dict[str, Any]:
    """This process's peaks over a few real steps, beside the plan's."""
    origin, device, before = find_origin(s, {}), Device(str(s.device), s.torch_dtype), reset_peak()
    c = origin.shape
    origin = replace(origin, shape=replace(c, n_layer=c.n_layer * times_as_deep, windows=c.windows * times_as_deep))
    plan = plan_run(s, origin, device.ranks, show=False)
    rows = torch.randint(origin.shape.vocab_size, (s.batch_size, s.block_size))
    with open_engine(s, origin, plan, device) as engine:
        for _ in range(steps):
            engine.step([Batch(rows, rows)] * s.micro_batches, s.rows * s.block_size, cpu_adam.AdamW(1e-5))
        engine.drain()
    figures = {"host": host.peak_memory() - before, "host_planned": sum(plan.host.values())}
    if s.on_gpu:
        figures |= {"device": torch.cuda.max_memory_allocated(), "device_planned": tensor_bytes(plan)}
        figures |= {"device_reserved": torch.cuda.max_memory_reserved(), "device_budget": sum(plan.device.values())}
    return figures | {"parameters": model.parameters(origin.shape)}


def run(o: Options) -> dict[str, Any]:
    """Growth with depth, from the settings given, and for the plain GPT with context too, on a narrow one."""
    o = replace(o, recompute="all")
    print("measured: the growth of the process's peak RAM, beside the plan, with no activations kept")
    depths = [isolated(measure, o, 2, times) for times in (1, 4)]
    for r in depths:
        print(f"{count(r['parameters']):>8} parameters  {gb(r['host'])}, planned {gb(r['host_planned'])}")
    slope = (depths[1]["host"] - depths[0]["host"]) / (depths[1]["parameters"] - depths[0]["parameters"])
    print(f"{slope:.2f} bytes for each added parameter, with clip_mode={o.clip_mode}")
    if o.init_from != "scratch" or o.lora_rank:
        return {"bytes_per_parameter": slope, "depths": depths}
    narrow, contexts = replace(o, n_layer=2, n_embd=128, n_head=2, n_kv_head=1, batch_size=1, tile_size=2048), {}
    for tokens in (4096, 10240, 20480, 40960):
        contexts[tokens] = r = isolated(measure, replace(narrow, block_size=tokens), 1)
        print(f"{tokens:8,} tokens      {gb(r['host'])}, planned {gb(r['host_planned'])}")
    return {"bytes_per_parameter": slope, "depths": depths, "contexts": contexts}
