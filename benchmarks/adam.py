"""The Adam kernel on its whole job, bf16 gradient in and bf16 weight out, beside torch and the memory's limit."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

import cpu_adam
from benchmarks.options import Options
from common import host
from common.errors import Refusal
from engine.device import Device, host_empty
from engine.state import HostState
from model import Unit


def medians(jobs: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Each job's seconds, over alternating rounds after an untimed one."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for name in [*jobs] * (rounds + 1):
        started = time.perf_counter()
        jobs[name]()
        times[name].append(time.perf_counter() - started)
    return {name: statistics.median(taken[1:]) for name, taken in times.items()}


def run(o: Options) -> dict[str, Any]:
    n, threads = int(o.size) // 128 * 128, o.threads or host.cores()
    if not cpu_adam.kernel():
        raise Refusal("there is no kernel to time")
    torch.set_num_threads(threads)
    unit = Unit("flat", {"w": (1, n)}, torch.add, lambda name, n, generator: torch.zeros(n))
    state, grad = HostState(unit, Device(dtype=torch.bfloat16)), host_empty(n, torch.bfloat16).normal_()
    weight, out = host_empty(n, torch.float32).normal_(), host_empty(n, torch.bfloat16)
    state.weight.copy_(weight)
    weight.grad = wide = host_empty(n, torch.float32)
    optimizer = torch.optim.AdamW([weight], fused=True)
    planes = [host_empty(n, torch.float32) for _ in range(3)]

    def torch_fused() -> None:
        wide.copy_(grad)
        optimizer.step()
        out.copy_(weight)

    jobs: dict[str, Callable[[], object]] = {
        "ours": lambda: cpu_adam.update(state, grad, 1.0, cpu_adam.AdamW(1e-3, weight_decay=0.01), threads),
        "torch_fused": torch_fused,
        "memory_limit": lambda: [plane.add_(1) for plane in planes],  # read and write three fp32 arrays
    }
    rates = {name: n / seconds for name, seconds in medians(jobs, 5 * o.rounds).items()}
    print(f"{n / 1e6:.0f}M parameters, measured on {threads} threads")
    for name, rate in rates.items():
        print(f"{name:13}{rate / 1e9:6.2f} G parameters/s; ours is {rates['ours'] / rate:.2f} times that")
    return rates
