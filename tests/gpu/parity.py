"""The parts of the GPU check that are about values: the engine beside the resident model, on the real kernels."""

import contextlib
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

import model
from benchmarks import published
from benchmarks.gradcheck import _relative_errors, streamed_gradients
from benchmarks.options import Options, derived
from benchmarks.reference import Resident, tensors
from common import host
from common.errors import Refusal
from cpu_adam import AdamW
from engine.device import Device
from runs.start import find_origin, open_engine, plan_run
from stream import Batch, Engine

# Two key heads that two query heads share each, with biases: the kernels that a Qwen2 takes.
SMALL = ["--n_layer=4", "--n_embd=256", "--n_head=4", "--n_kv_head=2", "--qkv_bias", "--block_size=64"]
SMALL += ["--batch_size=2", "--gradient_accumulation_steps=2", "--compile=False"]
_NARROW = ["--n_embd=32"]  # for the CPU, where bfloat16 is slow
_EVEN = [(2, 64), (2, 64)]
_RAGGED = [(3, 24), (2, 56), (5, 8)]
_FLOAT32_LIMITS = 1e-4, 1e-3  # of the loss and the norm, and of the weights
# In bfloat16 the limit is a multiple of what rounding costs plain PyTorch in the same run, beside float32. Two
# results that are each that far from the truth are 1.4 times as far from each other.
_TIMES_PLAIN = 3
_ROUNDING = 2**-8  # is added, as plain PyTorch may be near by luck
_MOST_PLAIN = 0.5  # beyond this, plain PyTorch's own kernels are wrong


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


def small(o: Options, *words: str) -> Options:
    return derived(o, *SMALL, *([] if o.on_gpu else _NARROW), *words)


def _on_a_desktop(o: Options) -> bool:
    """Whether the large parts must take their smaller sizes."""
    if not o.on_gpu:
        return False
    on_device = o.gpu_memory_gb or torch.cuda.get_device_properties(o.device).total_memory / 1e9
    return on_device < 70 or (o.host_memory_gb or host.free_memory() / 1e9) < 125


def _batches(shapes: list[tuple[int, int]], seed: int) -> tuple[list[Batch], int]:
    generator = torch.Generator().manual_seed(seed)
    pairs = [torch.randint(256, (2, *shape), generator=generator) for shape in shapes]
    return [Batch(x, y, i) for i, (x, y) in enumerate(pairs)], sum(y.numel() for _, y in pairs)


def _graphs() -> int:
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def _distance(a: model.Weights, b: model.Weights) -> float:
    return max(torch.cat([(a[name] - b[name]).flatten() for name in b]).norm().item(), 1e-30)


def _five_steps_of(trainer: Engine | Resident, ragged: bool) -> np.ndarray:
    """The losses and the norms."""
    shapes = _RAGGED if ragged else _EVEN
    return np.array([trainer.step(*_batches(shapes, key), AdamW(1e-3, weight_decay=0.1), key) for key in range(5)])


def _plain_steps(
    s: Options, units: list[model.Unit], start: model.Weights, dtype: torch.dtype, ragged: bool
) -> tuple[np.ndarray, model.Weights]:
    resident = Resident(units, start, Device(str(s.device), dtype), s.grad_clip)
    return _five_steps_of(resident, ragged), {name: t.detach().cpu() for name, t in resident.weights.items()}


def _errors(got: tuple, wanted: tuple, start: model.Weights) -> tuple[float, float]:
    """Of the losses and norms, and of the weights against how far they have moved."""
    return float(np.abs(got[0] / wanted[0] - 1).max()), _distance(got[1], wanted[1]) / _distance(start, wanted[1])


def _limit(plain_error: float) -> float:
    return _TIMES_PLAIN * plain_error + _ROUNDING if plain_error < _MOST_PLAIN else 0


def _five_steps(s: Options, spill: int = 0, ragged: bool = False) -> bool:
    """Whether they agree with the resident model, which is never compiled."""
    origin = replace(find_origin(s, {}), ragged=ragged)
    device = _Jittery(str(s.device), s.torch_dtype)
    plan = replace(plan_run(s, origin, device.ranks, show=False), spill=spill, keep=1)  # the others are recomputed
    with open_engine(s, origin, plan, device) as engine:
        start, figures = tensors(engine.states), _five_steps_of(engine, ragged)
        engine.drain()
        ours = figures, tensors(engine.states)
    errors = _errors(ours, _plain_steps(s, engine.units, start, s.torch_dtype, ragged), start)
    limits: Sequence[float] = _FLOAT32_LIMITS
    if s.dtype == "bfloat16":
        units = model.units(replace(origin.shape, dropout=0.0))  # each dtype may draw masks of its own
        narrow, wide = (_plain_steps(s, units, start, dtype, ragged) for dtype in (torch.bfloat16, torch.float32))
        limits = [_limit(error) for error in _errors(narrow, wide, start)]
    print(
        f"{s.dtype}, {s.clip_mode} clip, compile={s.compile}, ragged={ragged}, spill={spill}, "
        f"tile={origin.shape.tile}, state_dir={bool(s.state_dir)}: loss and norm off by {errors[0]:.1e} "
        f"(limit {limits[0]:.1e}), weights by {errors[1]:.1e} of their movement (limit {limits[1]:.1e})"
    )
    return all(error < limit for error, limit in zip(errors, limits))


def _require(*agreements: bool) -> None:
    if not all(agreements):
        raise Refusal("the errors are over their limits")


def eager(o: Options) -> None:
    """The running clip is exact while it does not act, so its limit is high."""
    clips = (["--grad_clip=0.5"], ["--clip_mode=running", "--grad_clip=1000", "--tie_embeddings"])
    cases = [[f"--dtype={dtype}", *clip] for dtype in ("float32", "bfloat16") for clip in clips]
    _require(*(_five_steps(small(o, "--dropout=0.1", *case)) for case in cases))


def scaling(o: Options) -> None:
    agreements = [_five_steps(small(o, "--tile_size=16"), spill=2)]
    if host.file_system(Path()) in host.RAM_BACKED:
        print("state_dir was not checked, as this folder is in RAM")
    else:
        with tempfile.TemporaryDirectory(dir=".") as folder:
            agreements.append(_five_steps(small(o, "--grad_clip=0", f"--state_dir={folder}")))
    _require(*agreements)


def compiled(o: Options) -> None:
    """Rows of varied length, as conversations have, through one graph for each template and direction."""
    _require(_five_steps(small(o, "--compile=True", "--dropout=0.1", "--qk_norm"), ragged=True))
    print(f"{_graphs()} graphs were compiled")
    if not _graphs():
        raise Refusal("nothing was compiled; is TORCHDYNAMO_DISABLE or TORCH_COMPILE_DISABLE set?")


def _family(name: str, o: Options) -> None:
    """Each dtype beside the resident model; then compiled bfloat16 beside eager float32.

    The resident model shares the kernels of its dtype, and float32 takes none of bfloat16's. Every expert is chosen
    there, so that rounding cannot change the routing.
    """
    with tempfile.TemporaryDirectory() as folder:
        sizes = published.tiny(name, 256 if o.on_gpu else 32)
        experts = ["--router_loss=0.1"] if "num_experts_per_tok" in sizes else []
        routed = [*published.stand_in(name, Path(folder, "routed"), **sizes), *experts]
        sizes |= {"num_experts_per_tok": published.TINY_EXPERTS} if experts else {}
        unrouted = [*published.stand_in(name, Path(folder, "unrouted"), **sizes), *experts]
        _require(_five_steps(small(o, *routed, "--dtype=float32")), _five_steps(small(o, *routed, "--dtype=bfloat16")))
        long_rows = ["--block_size=256", "--recompute=all"]
        _same_gradients(small(o, *unrouted, *long_rows, "--dtype=bfloat16", f"--compile={o.on_gpu}"))


def family(name: str) -> Callable[[Options], None]:
    return partial(_family, name)


def wide(o: Options) -> None:
    """One block of gpt7b.py. At this size, other kernels are chosen than for a tiny model."""
    words = ["configure/gpt7b.py", "--n_layer=1", "--vocab_size=32000", "--gradient_accumulation_steps=2"]
    words += ["--batch_size=4"] * _on_a_desktop(o)
    _same_gradients(replace(derived(o, *words) if o.on_gpu else small(o, "--n_layer=1"), compile=True))


def _gradients(s: Options) -> model.Weights:
    origin, device = find_origin(s, {}), Device(str(s.device), s.torch_dtype)
    with open_engine(s, origin, plan_run(s, origin, device.ranks, show=False), device) as engine:
        loss, gradients = streamed_gradients(engine, *_batches([(s.batch_size, s.block_size)] * 2, 0))
    if not any(gradient.any() for gradient in gradients.values()):
        raise Refusal("the errors are over their limits: every gradient is zero, or none is finite")
    return gradients | {"the loss": torch.tensor(loss)}


def _same_gradients(tuned: Options) -> None:
    """Beside eager float32, with eager arithmetic in the same dtype for the limits."""
    plain = replace(tuned, compile=False)
    wanted = _gradients(replace(plain, dtype="float32"))
    ours, theirs = (_relative_errors(_gradients(s), wanted) for s in (tuned, plain))
    print(
        f"{tuned.dtype} gradients with compile={tuned.compile} are off by at most {np.max([*ours.values()]):.1e}, "
        f"and eager ones by {np.max([*theirs.values()]):.1e}"
    )
    if wrong := [name for name, error in ours.items() if not error < _limit(theirs[name])]:
        raise Refusal(f"the errors are over their limits in {', '.join(wrong)}")


def ranks(o: Options) -> None:
    """Two ranks against one: on two GPUs if there are two, else on the CPU."""
    where = "cuda" if o.on_gpu and torch.cuda.device_count() > 1 else "cpu"
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc_per_node=2"]
    losses = []
    with tempfile.TemporaryDirectory() as folder:
        np.random.default_rng(0).integers(256, size=4096, dtype=np.uint16).tofile(f"{folder}/train.bin")
        words = [*SMALL, *_NARROW, f"--device={where}", "--dtype=float32", f"--dataset={folder}", f"--out_dir={folder}"]
        words += ["--vocab_size=256", "--max_iters=4", "--eval_iters=0", "--save=False", "--threads=1"]
        for launcher in ([], torchrun):
            command = [sys.executable, *launcher, str(Path(__file__).parent.parent / "train.py"), *words]
            ran = subprocess.run(command, capture_output=True, text=True)
            if ran.returncode:
                raise Refusal(ran.stderr[-600:])
            losses.append([json.loads(line)["loss"] for line in Path(folder, "log.jsonl").read_text().splitlines()])
    worst = np.abs(np.diff(losses, axis=0)).max()
    print(f"2 ranks on {where}: losses off by {worst:.1e}")
    if not worst < 1e-4:
        raise Refusal("two ranks differ from one")
