"""Measures the rates of this machine that `bench.py predict` goes by, and prints them as its flags."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks import adam
from benchmarks.options import Options
from common import host
from engine.device import Device, host_empty, wait
from engine.disk import bypass_cache, move_bytes
from plan.speed import ADAM_BYTES


def _seconds(device: Device, job: Callable[[], object], times: int = 1) -> float:
    def repeat() -> None:
        for _ in range(times):
            job()
        wait(device.mark())

    return adam.median_seconds({"job": repeat}, rounds=3)["job"] / times


def _pcie_seconds(device: Device, nbytes: int) -> float:
    """The time of an upload and a download that run at once."""
    upload, download = device.lane("upload"), device.lane("download")
    on_host = [device.pinned(nbytes, torch.uint8) for _ in range(2)]
    on_gpu = [device.empty(nbytes, torch.uint8) for _ in range(2)]

    def copy(target: torch.Tensor, source: torch.Tensor) -> None:
        target.copy_(source, non_blocking=True)
        wait(device.mark())

    def both_ways() -> None:
        for done in (upload.submit(copy, on_gpu[0], on_host[0]), download.submit(copy, on_host[1], on_gpu[1])):
            wait(done)

    return _seconds(device, both_ways)


def _disk_seconds(folder: Path, nbytes: int) -> float:
    """The time of writing a file in place and reading it back, past the page cache, as `state_dir` does."""
    buffer = host_empty(nbytes, torch.uint8).random_().numpy().data
    with tempfile.TemporaryFile(dir=folder) as file:
        bypass_cache(file.fileno())

        def write_and_read() -> None:
            move_bytes(os.pwritev, file.fileno(), buffer, 0)
            move_bytes(os.preadv, file.fileno(), buffer, 0)

        return _seconds(Device(), write_and_read)


def run(options: Options) -> dict[str, float]:
    device = Device(str(options.device), getattr(torch, str(options.dtype)))
    width = 8192 if device.cuda else 256
    nbytes = 2**30 if device.cuda else 2**24
    matrix = device.empty((width, width), device.dtype).normal_()
    vector = device.empty(nbytes // 4, torch.float32).zero_()
    rates = {
        # 200 matmuls last long enough for the GPU to reach its power limit.
        "tflops": 2 * width**3 / _seconds(device, lambda: matrix @ matrix, times=200) / 1e12,
        "device_gbs": 2 * nbytes / _seconds(device, lambda: vector.add_(1), times=20) / 1e9,
        "link_gbs": nbytes / _pcie_seconds(device, nbytes) / 1e9,
        "adam_gbs": ADAM_BYTES * adam.run(options)["ours"] / 1e9,
        "disk_gbs": 2 * nbytes / _disk_seconds(host.existing(Path(options.out_dir)), nbytes) / 1e9,
    }
    device.close()
    if device.cuda:
        rates["gpu_memory_gb"] = torch.cuda.mem_get_info()[1] / 1e9
    print("python bench.py predict CONFIG", *(f"--{name}={rate:.4g}" for name, rate in rates.items()))
    return rates
