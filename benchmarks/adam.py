"""Times the Adam kernel, bf16 gradient in and bf16 weight out, beside torch and the limit that memory sets."""

import statistics
import time
from collections.abc import Callable

import torch

import cpu_adam
from benchmarks.options import Options
from common import host
from common.errors import Refusal
from engine.device import Device, host_empty
from engine.state import HostState
from layers.unit import Unit


def median_seconds(jobs: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """The jobs take turns, and their first round does not count."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for name in [*jobs] * (rounds + 1):
        started = time.perf_counter()
        jobs[name]()
        times[name].append(time.perf_counter() - started)
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def run(options: Options) -> dict[str, float]:
    if not cpu_adam.kernel():
        raise Refusal("there is no kernel to time")
    n = int(options.size) // 128 * 128
    threads = options.threads or host.cores()
    torch.set_num_threads(threads)
    unit = Unit("flat", {"w": (1, n)}, torch.add, lambda name, n, generator: torch.zeros(n))
    state = HostState(unit, Device(dtype=torch.bfloat16))
    grad = host_empty(n, torch.bfloat16).normal_()
    weight = host_empty(n, torch.float32).normal_()
    state.weight.copy_(weight)
    weight.grad = fp32_grad = host_empty(n, torch.float32)
    bf16_weight = host_empty(n, torch.bfloat16)
    optimizer = torch.optim.AdamW([weight], fused=True)
    arrays = [host_empty(n, torch.float32) for _ in range(3)]  # These stand for the weight and both moments.

    def torch_fused() -> None:
        fp32_grad.copy_(grad)
        optimizer.step()
        bf16_weight.copy_(weight)

    jobs: dict[str, Callable[[], object]] = {
        "ours": lambda: cpu_adam.update(state, grad, 1.0, cpu_adam.AdamW(1e-3, weight_decay=0.01), threads),
        "torch_fused": torch_fused,
        "memory_limit": lambda: [array.add_(1) for array in arrays],
    }
    rates = {name: n / seconds for name, seconds in median_seconds(jobs, 5 * options.rounds).items()}
    print(f"Adam on {n / 1e6:g}M parameters, measured on {threads} threads")
    for name, rate in rates.items():
        print(f"{name:13}{rate / 1e9:6.2f} G parameters/s; the kernel is {rates['ours'] / rate:.2f} times that")
    return rates
