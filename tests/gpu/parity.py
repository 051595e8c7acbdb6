"""Compares the engine with the resident model on the same device, under random delays:  parity.py CASE [FLAGS]"""

import contextlib
import random
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import published
import torch
from machine import DEVICE, LARGE, ON_GPU, WIDTH, tensor_errors

from benchmarks.gradcheck import streamed_gradients
from benchmarks.reference import Resident, tensors
from common import host
from configure import settings
from cpu_adam import AdamW
from engine.batch import Batch
from engine.device import Device
from engine.ranks import Ranks
from plan.advice import require_fit
from plan.fit import fit
from plan.machine import machine_for
from runs import build
from runs.source import find_source

# Two key heads that two query heads share each, with biases, take the kernels that a Qwen2 takes.
SMALL = ["--n_layer=4", f"--n_embd={WIDTH}", "--n_head=4", "--n_kv_head=2", "--qkv_bias", "--block_size=64"]
SMALL += ["--batch_size=2", "--gradient_accumulation_steps=2", "--compile=False", "--threads=1", f"--device={DEVICE}"]
EVEN = [(2, 64), (2, 64)]  # These are the shapes of a step's micro-batches.
VARIED = [(3, 24), (2, 56), (5, 8)]
FLOAT32_LIMITS = 1e-4, 1e-3  # The first is for the loss and the norm, and the second for the weights.
OVER = "the errors are over their limits"
machine_flags = []  # These come from the command line, and go to every run.


class Jittery(Device):
    """Holds each job's stream up for a few milliseconds. A tiny model would otherwise win every race."""

    @contextlib.contextmanager
    def span(self, lane, job, unit):
        seconds = random.choice((0, 0.001, 0.005))
        if self.cuda and lane != "adam":
            self.cuda._sleep(int(seconds * 1.5e9))  # It counts clock cycles.
        else:
            time.sleep(seconds)
        yield


def small(*flags):
    return settings.read([*SMALL, *flags, *machine_flags])[0]


@contextlib.contextmanager
def opened(config, device_class=Device, variable_length=False, **placement):
    """Yields the engine, with random weights, and its work. `placement` overrides the plan's choices."""
    work = replace(find_source(config, {}).work, variable_length=variable_length)
    plan = fit(work, machine_for(config, Ranks()))
    require_fit(config, plan)
    plan = plan._replace(placement=plan.placement._replace(**placement))
    with mock.patch.object(build, "Device", device_class), build.open_engine(plan, config.threads) as engine:
        build.fill_weights(engine, None, config.seed)
        yield engine, work


def batches(shapes, seed):
    generator = torch.Generator().manual_seed(seed)
    pairs = [torch.randint(256, (2, *shape), generator=generator) for shape in shapes]
    return [Batch(x, y, i) for i, (x, y) in enumerate(pairs)], sum(y.numel() for _, y in pairs)


def bfloat16_limit(plain_error):
    """Three times what rounding costs plain PyTorch in the same run, beside float32.

    Two results that are each that far from the truth are 1.4 times as far from each other. One rounding is added, as
    plain PyTorch may be near by luck. Beyond an error of 0.5, its own kernels are wrong.
    """
    return 3 * plain_error + 2**-8 if plain_error < 0.5 else 0


def five_steps_agree(config, spill=0, variable_length=False):
    """Whether the engine agrees with the resident model, which is never compiled."""

    def five_steps(trainer):
        adamw = AdamW(1e-3, weight_decay=0.1)
        shapes = VARIED if variable_length else EVEN
        return np.array([trainer.step(*batches(shapes, key), adamw, key) for key in range(5)])

    def plain(units, dtype):
        resident = Resident(units, start, Device(config.device, dtype), config.grad_clip)
        return five_steps(resident), {name: weight.detach().cpu() for name, weight in resident.weights.items()}

    def distance(a, b):
        return max(torch.cat([(a[name] - b[name]).flatten() for name in b]).norm().item(), 1e-30)

    def errors_between(got, wanted):
        """The error of the losses and norms, and that of the weights over how far they have moved."""
        return float(np.abs(got[0] / wanted[0] - 1).max()), distance(got[1], wanted[1]) / distance(start, wanted[1])

    # One block keeps its activations, and the others are recomputed.
    with opened(config, Jittery, variable_length, spill=spill, keep=1) as (engine, work):
        start = tensors(engine.states)
        losses_and_norms = five_steps(engine)
        engine.drain()
        streamed = losses_and_norms, tensors(engine.states)
    errors = errors_between(streamed, plain(engine.units, work.dtype))
    limits = FLOAT32_LIMITS
    if config.dtype == "bfloat16":
        units = work.without_dropout().units  # Each dtype may draw masks of its own.
        rounding = errors_between(plain(units, torch.bfloat16), plain(units, torch.float32))
        limits = [bfloat16_limit(error) for error in rounding]
    print(
        f"{config.dtype}, {config.clip_mode} clip, spill={spill}: loss and norm off by {errors[0]:.1e} "
        f"(limit {limits[0]:.1e}), weights by {errors[1]:.1e} of their movement (limit {limits[1]:.1e})"
    )
    return all(error < limit for error, limit in zip(errors, limits))


def gradients(config):
    with opened(config) as (engine, _):
        loss, found = streamed_gradients(engine, *batches([(config.batch_size, config.block_size)] * 2, 0))
    torch.cuda.empty_cache()  # Other cases share the GPU.
    assert any(gradient.any() for gradient in found.values()), f"{OVER}: every gradient is zero, or none is finite"
    return found | {"the loss": torch.tensor(loss)}


def assert_same_gradients(config):
    """Compares with eager float32. Eager arithmetic in the config's own dtype gives the limits."""
    eager = replace(config, compile=False)
    wanted = gradients(replace(eager, dtype="float32"))
    errors = tensor_errors(gradients(config), wanted)
    eager_errors = tensor_errors(gradients(eager), wanted)
    print(
        f"{config.dtype} gradients with compile={config.compile} are off by at most {np.max([*errors.values()]):.1e}, "
        f"and eager ones by {np.max([*eager_errors.values()]):.1e}"
    )
    wrong = [name for name, error in errors.items() if not error < bfloat16_limit(eager_errors[name])]
    assert not wrong, f"{OVER} in {', '.join(wrong)}"


def eager():
    """The running clip is exact while it does not act, so its limit is high."""
    clips = (["--grad_clip=0.5"], ["--clip_mode=running", "--grad_clip=1000", "--tie_embeddings"])
    cases = [[f"--dtype={dtype}", *clip] for dtype in ("float32", "bfloat16") for clip in clips]
    assert all([five_steps_agree(small("--dropout=0.1", *case)) for case in cases]), OVER


def scaling():
    """Tiles with spilled inputs, and then the optimizer's state on disk."""
    agreements = [five_steps_agree(small("--tile_size=16"), spill=2)]
    if host.file_system(Path()) in host.RAM_BACKED:
        print("state_dir was not checked, as this folder is in RAM")
    else:
        agreements.append(five_steps_agree(small("--grad_clip=0", "--state_dir=state")))
    assert all(agreements), OVER


def compiled():
    """Sequences of varied length, as conversations have, go through one graph for each template and direction."""
    assert five_steps_agree(small(f"--compile={ON_GPU}", "--dropout=0.1", "--qk_norm"), variable_length=True), OVER
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    print(f"{graphs} graphs were compiled")
    assert graphs or not ON_GPU, "nothing was compiled; is TORCHDYNAMO_DISABLE or TORCH_COMPILE_DISABLE set?"


def wide():
    """One block of gpt7b.py. At this size, other kernels are chosen than for a tiny model."""
    flags = ["configure/gpt7b.py", "--n_layer=1", "--vocab_size=32000", "--gradient_accumulation_steps=2"]
    flags += [f"--batch_size={16 if LARGE else 4}", "--threads=4", *machine_flags]
    assert_same_gradients(settings.read(flags)[0] if ON_GPU else small("--n_layer=1", "--dtype=bfloat16"))


def family(name):
    """Each dtype beside the resident model, and then compiled bfloat16 beside eager float32.

    The resident model shares the kernels of its dtype, and float32 takes none of bfloat16's. In the second comparison
    every expert is chosen, so that rounding cannot change the routing.
    """
    sizes = published.tiny(name, WIDTH)
    routed = [*published.stand_in(name, Path("routed"), **sizes), "--router_loss=0.1"]
    assert all([five_steps_agree(small(*routed, f"--dtype={dtype}")) for dtype in ("float32", "bfloat16")]), OVER
    sizes["num_experts_per_tok"] = published.TINY_EXPERTS
    unrouted = [*published.stand_in(name, Path("unrouted"), **sizes), "--router_loss=0.1", "--dtype=bfloat16"]
    assert_same_gradients(small(*unrouted, "--block_size=256", "--recompute=all", f"--compile={ON_GPU}"))


CASES = {
    "eager": eager,
    "scaling": scaling,
    "compiled": compiled,
    "wide": wide,
    "gpt_oss": partial(family, "openai/gpt-oss-120b"),
    "qwen3_moe": partial(family, "Qwen/Qwen3-30B-A3B"),
    "qwen3_5_moe": partial(family, "Qwen/Qwen3.5-122B-A10B"),
}

if __name__ == "__main__":
    machine_flags += sys.argv[2:]
    CASES[sys.argv[1]]()
