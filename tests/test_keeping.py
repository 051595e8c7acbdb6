"""Kept activations, cached attention and spilling change speed and memory, and no bit of any result."""

import contextlib
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import ADAMW, TINY, assert_same, batches_of, engine_of, everything, flags
from test_engine import check_gradients, with_template
from torch.utils.flop_counter import FlopCounterMode
from tracing import tensor_bytes, trace_step

import train
from configure import settings
from engine.device import Device
from engine.disk import Scratch
from engine.ranks import Ranks
from layers import kernels
from model import GPT
from plan.fit import fit
from plan.machine import machine_for
from plan.memory import Sizes
from runs.source import find_source

RICH = replace(TINY, dropout=0.2, tie_embeddings=True, qk_norm=True, biases=("q_proj",))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("tile", [0, 6], ids=["whole", "tiled"])
def test_every_choice_gives_the_same_bits(tile, dtype):
    def three_steps(**options):
        with engine_of(
            RICH, Device(dtype=dtype), tile=tile, grad_clip=0.1, clip_mode="running", spill_size=2000, **options
        ) as engine:
            steps = [engine.step(*batches_of(i), ADAMW, key=i) for i in range(3)]
            engine.drain()
            return steps, everything(engine.states)

    expected = three_steps()
    with contextlib.closing(Scratch(Path("scratch"), 0)) as scratch:
        for options in (
            dict(keep=1, spill=2, cache_attention=True),
            dict(keep=2, scratch=scratch),
            dict(keep=3),
            dict(keep=3, keep_bytes=30_000, cache_attention=True),
        ):
            assert_same(three_steps(**options), expected)


@pytest.mark.parametrize("keep", [0, 1, 3])
def test_a_kept_block_is_computed_once(keep):
    with engine_of(keep=keep) as engine, FlopCounterMode(display=False) as counter:
        engine.step(*batches_of(0, [(2, 8)]), ADAMW)
    block = 2 * 16 * 16 + 2 * 16 * 8 + 3 * 16 * 24
    again = (3 - keep) * 2 * (block - 16 * 24)  # all but the last matmul
    assert counter.get_flop_counts()["Global"][torch.ops.aten.mm] == 16 * (6 * (3 * block + 16 * 37) + again)


@pytest.mark.parametrize(
    ("options", "times"), [({}, 2), (dict(cache_attention=True), 1), (dict(cache_attention=True, spill=3), 1)]
)
def test_at_long_context_attention_runs_forward_once(options, times, monkeypatch):
    calls, real = [], kernels.attention
    monkeypatch.setattr(kernels, "attention", lambda *args: calls.append(1) or real(*args))
    with engine_of(tile=6, spill_size=1000, **options) as engine:
        engine.step(*batches_of(0, [(2, 9)]), ADAMW)
    assert len(calls) == times * TINY.n_layer * TINY.n_kv_head


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.x = x  # not by save_for_backward
        return x * x

    @staticmethod
    def backward(ctx, dy):
        return 2 * ctx.x * dy


@pytest.mark.parametrize("options", [{}, dict(keep=3), dict(spill=3, spill_size=640)])
@pytest.mark.parametrize("end", [Square.apply, torch.tanh], ids=["a custom Function", "one that saves its output"])
def test_a_template_may_end_in_anything(end, options):
    with engine_of(with_template(3, lambda inner, *args: end(inner(*args))), **options) as engine:
        for seed in range(2):
            check_gradients(engine, *batches_of(seed))


def plan_of(*words):
    s, _ = settings.read(["--dry_run", *words])
    return fit(find_source(s, {}).work, machine_for(s, Ranks()))


class Greedy(GPT):
    def drop(self, x):
        return x.repeat(1, 1, 8).tanh()[..., : self.n_embd]


def test_a_template_that_holds_more_than_was_planned_stays_within_the_plan():
    plan = plan_of("--device=cpu", "--n_layer=12", "--gradient_accumulation_steps=4", "--batch_size=2")
    honest = trace_step(plan).peak
    assert plan.placement.keep == 12 and honest <= tensor_bytes(plan)
    greedy = replace(plan.work, model=Greedy(**vars(plan.work.model)))
    assert trace_step(plan._replace(sizes=Sizes(greedy, Ranks()))).peak < 1.2 * honest  # unchecked: 2


@pytest.mark.parametrize("config", ["gpt7b", "gpt7b_512k"])
def test_auto_fits_wherever_all_does(config):
    for gpu, host in [(gpu, host) for gpu in (20, 50, 62, 96, 141, 500) for host in (112, 170, 220, 480)]:
        words = [f"configure/{config}.py", *flags(gpu_memory_gb=gpu, host_memory_gb=host)]
        auto, lean = (plan_of(*words, f"--recompute={recompute}") for recompute in ("auto", "all"))
        assert auto.lacks() == lean.lacks() and (lean.placement.keep, lean.placement.cache_attention) == (0, False)


def test_the_plan_says_how_many_blocks_keep(capsys):
    words = ["configure/gpt7b.py", *flags(dry_run=True, gpu_memory_gb=141, host_memory_gb=200)]
    train.main(words)
    kept = int(re.search(r"keep +(\d+) of 28 ", capsys.readouterr().out)[1])
    assert 0 < kept < 28 and kept == plan_of(*words).placement.keep
    assert plan_of(*words, "--gradient_accumulation_steps=2").placement.keep == 28


def test_evaluation_plans_only_for_what_it_holds():
    words = ["configure/gpt7b_512k.py", "--eval_only", *flags(gpu_memory_gb=40, host_memory_gb=24)]
    assert not plan_of(*words).lacks()
