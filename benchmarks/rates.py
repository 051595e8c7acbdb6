"""Measures the rates of this machine that `bench.py predict` goes by."""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks import adam, storage
from benchmarks.options import Options
from engine.device import Device, wait
from plan.rates import ADAM_BYTES


def _seconds(device: Device, job: Callable[[], object], times: int) -> float:
    def repeat() -> None:
        for _ in range(times):
            job()
        wait(device.mark())

    return adam.medians({"": repeat}, 3)[""] / times


def matrix_tflops(o: Options) -> float:
    device, n = Device(str(o.device), o.torch_dtype), 8192 if o.on_gpu else 256
    a = device.empty((n, n), device.dtype).normal_()
    return 2 * n**3 / _seconds(device, lambda: a @ a, 200) / 1e12  # long enough for the card to reach its power limit


def _device_gbs(device: Device, n: int) -> float:
    values = device.empty(n // 4, torch.float32).zero_()
    return 2 * n / _seconds(device, lambda: values.add_(1), 20) / 1e9


def _link_gbs(device: Device, n: int) -> float:
    """Each way, with both ways in use."""
    copies = {
        "up": (device.lane("upload"), device.empty(n, torch.uint8), device.pinned(n, torch.uint8)),
        "down": (device.lane("download"), device.pinned(n, torch.uint8), device.empty(n, torch.uint8)),
    }

    def copy(to: torch.Tensor, source: torch.Tensor) -> None:
        to.copy_(source, non_blocking=True)
        wait(device.mark())

    def job(*ways: str) -> Callable[[], object]:
        return lambda: [done.result() for done in [copies[way][0].submit(copy, *copies[way][1:]) for way in ways]]

    seconds = adam.medians({"up": job("up"), "down": job("down"), "each way at once": job("up", "down")}, 5)
    for name, taken in seconds.items():
        print(f"link, {name}: {n / taken / 1e9:.1f} GB/s")
    return n / seconds["each way at once"] / 1e9


def flags(o: Options) -> str:
    """The rates, as flags for `bench.py predict`."""
    device, n = Device(str(o.device)), 1 << (30 if o.on_gpu else 22)
    rates = {"tflops": matrix_tflops(o), "device_gbs": _device_gbs(device, n), "link_gbs": _link_gbs(device, n)}
    device.close()
    rates["adam_gbs"] = ADAM_BYTES * adam.run(replace(o, size=1e8 if o.on_gpu else 1e6, rounds=1))["ours"] / 1e9
    with tempfile.TemporaryDirectory(dir=".") as folder:
        rates["disk_gbs"] = storage.rewriting_rate(Path(folder, "file"), n) / 1e9
    if o.on_gpu:
        rates["gpu_memory_gb"] = torch.cuda.mem_get_info()[1] / 1e9
    text = " ".join(f"--{name}={value:.4g}" for name, value in rates.items())
    print(text)
    return text
