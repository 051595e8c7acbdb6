"""Everything that needs a GPU, with no download, in one report. Without a GPU it runs in a small form on the CPU."""

import contextlib
import io
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import adam, memory, step
from benchmarks.isolate import Failed, isolated
from benchmarks.options import Options
from configure import machine, settings
from configure.plan import gb
from cpu_adam import AdamW
from device import Device, wait
from refusal import Refusal
from resident import Resident, tensors
from startup import find_origin, open_engine, plan_run
from stream import Batch

_SECONDS = 470
_SMALL = ["--n_layer=4", "--n_embd=64", "--n_head=2", "--n_kv_head=1", "--block_size=32", "--batch_size=2"]
_SMALL += ["--gradient_accumulation_steps=2", "--compile=False"]


class _Jittery(Device):
    """Holds each job's stream up for a few milliseconds. A tiny model would otherwise win every race."""

    @contextlib.contextmanager
    def span(self, lane: str, job: str, unit: str) -> Iterator[None]:
        seconds = random.choice((0, 0.001, 0.005))
        if self.cuda and lane != "adam":
            self.cuda._sleep(int(seconds * 1.5e9))  # in clock cycles
        else:
            time.sleep(seconds)
        yield


def _options(o: Options, *words: str) -> Options:
    return settings.read([f"--device={o.device}", *words], Options)[0]


def _parity_of(s: Options, spill: int = 0) -> None:
    """Five steps beside the resident model. The running clip is exact while it does not act, so its limit is high."""
    origin, device = find_origin(s, {}), _Jittery(str(s.device), s.torch_dtype)
    plan = replace(plan_run(s, origin, device.ranks, show=False), spill=spill)
    tokens, errors = torch.randint(256, (5, 2, 2, 33), generator=torch.Generator().manual_seed(0)), []
    with open_engine(s, origin, plan, device) as engine:
        start = tensors(engine.states)
        resident = Resident(engine.units, start, device, s.grad_clip, compile=bool(s.compile))
        for key, rows in enumerate(tokens):
            batches = [Batch(t[:, :-1], t[:, 1:], i) for i, t in enumerate(rows)]
            ours, theirs = (t.step(batches, 128, AdamW(1e-3, weight_decay=0.1), key) for t in (engine, resident))
            errors += [abs(a / b - 1) for a, b in zip(ours, theirs)]
        engine.drain()
        got = tensors(engine.states)
    moved, off = (
        torch.cat([(w[n].detach().cpu() - got[n]).flatten() for n in got]).norm().item()
        for w in (start, resident.weights)
    )
    worst, limits = float(np.max(errors)), (1e-4, 1e-3) if s.dtype == "float32" else (2e-2, 1e-1)
    print(
        f"{s.dtype}, {s.clip_mode} clip, compile={s.compile}, spill={spill}, tile={origin.shape.tile}, state_dir="
        f"{bool(s.state_dir)}: loss and norm off by {worst:.1e}, weights by {off / moved:.1e} of their movement"
    )
    if not (worst < limits[0] and off / moved < limits[1]):
        raise Refusal(f"the errors are over their limits, {limits}")


def _parity(o: Options) -> None:
    for dtype in ("float32", "bfloat16"):
        for clip in (["--grad_clip=0.5"], ["--clip_mode=running", "--grad_clip=1000", "--tie_embeddings"]):
            _parity_of(_options(o, *_SMALL, f"--dtype={dtype}", "--dropout=0.1", *clip))


def _scaling(o: Options) -> None:
    _parity_of(_options(o, *_SMALL, "--tile_size=16"), spill=2)
    with tempfile.TemporaryDirectory(dir=".") as folder:
        _parity_of(_options(o, *_SMALL, "--grad_clip=0", f"--state_dir={folder}"))


def _compiled(o: Options) -> None:
    _parity_of(_options(o, *_SMALL, "--dropout=0.1", f"--compile={o.on_gpu}"))


def _ranks(o: Options) -> None:
    """Two ranks against one: on two GPUs if there are two, else on the CPU."""
    where, losses = "cuda" if o.on_gpu and torch.cuda.device_count() > 1 else "cpu", []
    with tempfile.TemporaryDirectory() as folder:
        np.random.default_rng(0).integers(256, size=4096, dtype=np.uint16).tofile(f"{folder}/train.bin")
        words = [*_SMALL, f"--device={where}", "--dtype=float32", f"--dataset={folder}", f"--out_dir={folder}"]
        words += ["--vocab_size=256", "--max_iters=4", "--eval_iters=0", "--save=False", "--threads=1"]
        for launcher in (
            [],
            ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc_per_node=2"],
        ):
            command = [sys.executable, *launcher, str(Path(__file__).parent.parent / "train.py"), *words]
            if (ran := subprocess.run(command, capture_output=True, text=True)).returncode:
                raise Refusal(ran.stderr[-600:])
            losses.append([json.loads(line)["loss"] for line in Path(folder, "log.jsonl").read_text().splitlines()])
    print(f"2 ranks on {where}: losses off by {(worst := np.abs(np.diff(losses, axis=0)).max()):.1e}")
    if not worst < 1e-4:
        raise Refusal("two ranks differ from one")


def _plan(o: Options) -> None:
    large = ["configure/gpt7b.py", "--n_layer=8", "--gradient_accumulation_steps=4"]
    r = memory.measure(_options(o, *(large if o.on_gpu else _SMALL)))
    pairs = [("host", "host_planned"), *[("device", "device_planned"), ("device_reserved", "device_budget")] * o.on_gpu]
    for peak, planned in pairs:
        print(f"{peak}: peak {gb(r[peak])}, planned {gb(r[planned])}")
    if any(r[peak] > r[planned] for peak, planned in pairs):
        raise Refusal("a peak is over the plan")


def _matrix_rate(o: Options) -> float:
    device, n = Device(str(o.device), o.torch_dtype), 8192 if o.on_gpu else 256
    a = device.empty((n, n), device.dtype).normal_()

    def multiply() -> None:
        for _ in range(200):  # long enough for the card to reach its power limit
            a @ a
        wait(device.mark())

    return 400 * n**3 / adam.medians({"": multiply}, 3)[""] / 1e12


def _rates(o: Options) -> None:
    device, n = Device(str(o.device)), 1 << (30 if o.on_gpu else 22)
    host, there = [device.pinned(n, torch.uint8) for _ in range(2)], [device.empty(n, torch.uint8) for _ in range(2)]
    copies = {"up": (device.lane("upload"), there[0], host[0]), "down": (device.lane("download"), host[1], there[1])}

    def copy(to: torch.Tensor, source: torch.Tensor) -> None:
        to.copy_(source, non_blocking=True)
        wait(device.mark())

    def job(*ways: str) -> Callable[[], object]:
        return lambda: [done.result() for done in [copies[way][0].submit(copy, *copies[way][1:]) for way in ways]]

    for name, seconds in adam.medians(
        {"up": job("up"), "down": job("down"), "each way at once": job(*copies)}, 5
    ).items():
        print(f"link, {name}: {n / seconds / 1e9:.1f} GB/s")
    device.close()
    adam.run(replace(o, size=3e8 if o.on_gpu else 1e6, rounds=1))


def _throughput(o: Options) -> None:
    words = ["configure/gpt7b.py"] if o.on_gpu else _SMALL
    ours = step.run(_options(o, *words, "--baselines=none", "--rounds=1"))["results"]["nanomega"]["tflops"]
    rate = _matrix_rate(o)
    print(
        f"{ours:.3g} model TFLOP/s is {ours / rate:.0%} of this run's matrix rate, {rate:.3g}; an H100 should reach 435"
    )


def _against_resident(o: Options) -> None:
    words = ["configure/gpt7b.py", "--n_layer=4", "--vocab_size=32000"] if o.on_gpu else _SMALL
    step.run(_options(o, *words, "--baselines=checkpointed", "--rounds=1"))


_PARTS = {  # and the seconds that each may take; what matters most comes first
    "parity": (_parity, 60),
    "link and Adam rates": (_rates, 45),
    "tiles, spilling and state_dir": (_scaling, 40),
    "compiled parity": (_compiled, 90),
    "the plan against measured peaks": (_plan, 120),
    "throughput": (_throughput, 210),
    "against resident with checkpointing": (_against_resident, 120),
    "two ranks": (_ranks, 60),
}


def _captured(part: Callable[[Options], None], o: Options) -> tuple[str, str]:
    with contextlib.redirect_stdout(io.StringIO()) as text:
        try:
            part(o)
        except Exception as error:
            return "FAILED", f"{text.getvalue()}{type(error).__name__}: {error}\n"
    return "ok", text.getvalue()


def run(o: Options) -> dict[str, Any]:
    form = "" if o.on_gpu else ". There is no GPU, so this is the small form: it says nothing about CUDA"
    setting = f"{step.hardware(o)}, torch {torch.__version__}, {gb(machine.free_memory())} of RAM free"
    pages = [f"# GPU check\n\nMeasured on {setting}{form}.\n"]
    print(pages[0])
    results, deadline = {}, time.monotonic() + _SECONDS
    for name, (part, seconds) in _PARTS.items():
        started = time.monotonic()
        try:
            results[name], text = isolated(_captured, part, o, seconds=max(0, min(seconds, deadline - started)))
        except Failed as failure:
            results[name], text = "FAILED" if time.monotonic() < deadline else "OUT OF TIME", f"{failure}\n"
        pages.append(f"## {name}: {results[name]} ({time.monotonic() - started:.0f} s)\n\n```\n{text}```\n")
        print(pages[-1])
        Path(o.report).write_text("\n".join(pages))
    if failed := [name for name, result in results.items() if result != "ok"]:
        raise Refusal(f"these parts did not pass: {', '.join(failed)}; see {o.report}")
    return results
