"""Save, load, resume and the `state_dir` update, beside the sequential rate of the disk that holds `out_dir`."""

import contextlib
import os
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from safetensors.torch import save_file

import cpu_adam
import model
from benchmarks.isolate import reset_peak
from benchmarks.options import Options
from checkpoint import checksums, tensors, writing
from checkpoint import folder as checkpoint
from common import host, hub
from engine import state
from engine.device import Device, host_empty
from engine.disk import Scratch, bypass_cache, move_bytes, whole_sectors
from plan.fit import count, gb
from runs.start import find_origin
from zoo import families


def _sequential(path: Path, call: Callable[..., int], nbytes: int, buffer: memoryview, sync: bool = True) -> None:
    """What dd does with direct I/O and large blocks."""
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, fd := os.open(path, os.O_RDWR | os.O_CREAT))
        bypass_cache(fd)
        for offset in range(0, nbytes, len(buffer)):
            move_bytes(call, fd, buffer[: whole_sectors(nbytes - offset)], offset)
        if sync:
            os.fsync(fd)


def rewriting_rate(path: Path, nbytes: int) -> float:
    """Bytes a second of reading a file and writing it back in place, as `state_dir` does."""
    buffer = host_empty(1 << 26, torch.uint8).random_().numpy().data
    _sequential(path, os.pwritev, nbytes, buffer)
    started = time.perf_counter()
    for call in (os.preadv, os.pwritev):
        _sequential(path, call, nbytes, buffer, sync=False)
    return 2 * nbytes / (time.perf_counter() - started)


def _forget(folder: Path) -> None:
    """Drop the files from the page cache, so that reading them reads the disk."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _published(folder: Path, states: state.States, config: bytes) -> checkpoint.Folder:
    """The weights as the safetensors library writes them, which is not aligned to the disk's sectors."""
    folder.mkdir()
    (folder / "config.json").write_bytes(config)
    named = {s.unit.prefix + name: t.clone() for s in states.values() for name, t in s.layout.bind(s.weight).items()}
    save_file(named, folder / "model.safetensors")
    writing.sync(folder / "model.safetensors")
    return checkpoint.Folder(str(folder))


@contextlib.contextmanager
def _unchecked() -> Iterator[None]:
    """Takes the checksums and the search for non-finite values out, to show what they cost."""
    with mock.patch.object(checksums.Tally, "add"), mock.patch.object(tensors, "finite", return_value=True):
        yield


def run(o: Options) -> dict[str, Any]:
    c, device, threads = find_origin(o, {}).shape, Device(dtype=o.torch_dtype), o.threads or host.cores()
    units, n, e = model.units(c), model.parameters(c), o.torch_dtype.itemsize
    state.initialise(states := state.allocate(units, device), 0)
    largest = max(s.layout.size for s in states.values())
    grad, buffer = torch.randn(largest).to(o.torch_dtype), host_empty(1 << 26, torch.uint8).random_().numpy().data
    config = hub.to_json(families.write_config(c, {}, str(o.dtype), o.block_size))
    files = {"config.json": config, checkpoint.STATE: hub.to_json({"format": checkpoint.FORMAT})}
    rates: dict[str, list[float]] = defaultdict(list)
    extra: dict[str, int] = defaultdict(int)

    def update(states: state.States) -> None:
        for unit in states.values():
            cpu_adam.update(unit, grad, 1.0, cpu_adam.AdamW(1e-4), threads)

    def timed(name: str, nbytes: int, job: Callable[..., object], *args: Any) -> None:
        _forget(folder)
        steady, started = reset_peak(), time.perf_counter()
        job(*args)
        rates[name].append(nbytes / (time.perf_counter() - started))
        extra[name] = max(extra[name], host.peak_memory() - steady)

    def save_and_resume(checked: bool) -> None:
        path, kind = folder / "paired", "checked" if checked else "unchecked"
        # A virtual machine can be three times slower on memory and blocks that it has not just used.
        writing.write(path, states, files, device.ranks)
        shutil.rmtree(path)
        with contextlib.nullcontext() if checked else _unchecked():
            timed(f"save, {kind}", 12 * n, writing.write, path, states, files, device.ranks)
            timed(f"resume, {kind}", 12 * n, checkpoint.Folder(str(path)).load, states, True)
        if not checked:  # a checkpoint with no checksums has every value checked to be finite instead
            timed("resume, finite only", 12 * n, checkpoint.Folder(str(path)).load, states, True)
        shutil.rmtree(path)

    update(states)  # every page is now in use, as in a run
    for turn in range(o.rounds):
        with tempfile.TemporaryDirectory(dir=host.existing(Path(o.out_dir))) as name:
            folder, cold = Path(name), n * state.cold_bytes(o.torch_dtype)
            timed("disk write", 12 * n, _sequential, folder / "bare", os.pwritev, 12 * n, buffer)
            timed("save", 12 * n, writing.write, folder / "saved", states, files, device.ranks)
            timed("disk read", 12 * n, _sequential, folder / "bare", os.preadv, 12 * n, buffer)
            saved = checkpoint.Folder(str(folder / "saved"))
            timed("resume", 12 * n, saved.load, states, True)
            for checked in (True, False) if turn % 2 else (False, True):
                save_and_resume(checked)
            timed("load", e * n, _published(folder / "published", states, config).load, states)
            # Scratch is written in place and never synced, which a disk may do much faster.
            timed("overwrite", 12 * n, _sequential, folder / "bare", os.pwritev, 12 * n, buffer, False)
            with contextlib.closing(Scratch(folder, cold)) as scratch:
                state.initialise(on_disk := state.allocate(units, device, scratch=scratch), 0)
                timed("state_dir", 2 * cold, update, on_disk)
    reads, writes = rates["disk read"], rates["disk write"]
    limits = {
        "save": writes,
        "load": reads,
        "resume": reads,
        "state_dir": [2 / (1 / r + 1 / w) for r, w in zip(reads, rates["overwrite"])],
    }
    print(f"measured: {count(n)} parameters in {o.dtype}; the largest unit's state is {gb(12 * largest)}")
    figures = {}
    for name, taken in rates.items():
        figures[name] = {"bytes_per_second": statistics.median(taken), "extra_bytes": extra[name]}
        line = f"{name:21}{statistics.median(taken) / 1e9:5.2f} GB/s ({min(taken) / 1e9:.2f}-{max(taken) / 1e9:.2f})"
        if name in limits:
            figures[name]["share"] = share = statistics.median(a / b for a, b in zip(taken, limits[name]))
            line += f", {share:.0%} of the disk's rate; peak {gb(extra[name])} over the steady memory"
        print(line)
    for name, other in (("save", "unchecked"), ("resume", "unchecked"), ("resume", "finite only")):
        cost = statistics.median(b / a for a, b in zip(rates[f"{name}, checked"], rates[f"{name}, {other}"])) - 1
        figures[name][f"over {other}"] = cost
        print(f"{name} takes {cost:+.0%} longer than {other}")
    return figures
