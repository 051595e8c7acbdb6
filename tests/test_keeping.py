"""Kept activations, remembered attention and spilling change speed and memory, and no bit of any result."""

import ast
import contextlib
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import ADAMW, ROOT, TINY, assert_same, batches_of, engine_of, everything, flags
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
from plan.fit import Planner
from runs.start import find_origin

RICH = replace(TINY, dropout=0.2, tie_embeddings=True, qk_norm=True, biases=("q_proj",))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("c", [RICH, replace(RICH, tile=6)], ids=["whole", "tiled"])
def test_every_choice_gives_the_same_bits(c, dtype):
    def three_steps(**options):
        with engine_of(
            c, Device(dtype=dtype), grad_clip=0.1, clip_mode="running", spill_size=2000, **options
        ) as engine:
            steps = [engine.step(*batches_of(i), ADAMW, key=i) for i in range(3)]
            engine.drain()
            return steps, everything(engine.states)

    expected = three_steps()
    with contextlib.closing(Scratch(Path("scratch"), 0)) as scratch:
        for options in (
            dict(keep=1, spill=2, roomy=True),
            dict(keep=2, scratch=scratch),
            dict(keep=3),
            dict(keep=3, keep_bytes=30_000, roomy=True),
        ):
            assert_same(three_steps(**options), expected)


@pytest.mark.parametrize("keep", [0, 1, 3])
def test_a_kept_block_is_computed_once(keep):
    with engine_of(keep=keep) as engine, FlopCounterMode(display=False) as counter:
        engine.step(*batches_of(0, [(2, 8)]), ADAMW)
    block = 2 * 16 * 16 + 2 * 16 * 8 + 3 * 16 * 24
    again = (3 - keep) * 2 * (block - 16 * 24)  # all but the last product
    assert counter.get_flop_counts()["Global"][torch.ops.aten.mm] == 16 * (6 * (3 * block + 16 * 37) + again)


@pytest.mark.parametrize(("options", "times"), [({}, 2), (dict(roomy=True), 1), (dict(roomy=True, spill=3), 1)])
def test_at_long_context_attention_runs_forward_once(options, times, monkeypatch):
    calls, real = [], kernels.attention
    monkeypatch.setattr(kernels, "attention", lambda *args: calls.append(1) or real(*args))
    with engine_of(replace(TINY, tile=6), spill_size=1000, **options) as engine:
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
    with engine_of(with_template(3, lambda inner, w, x: end(inner(w, x))), **options) as engine:
        for seed in range(2):
            check_gradients(engine, *batches_of(seed))


def plan_of(*words):
    s, _ = settings.read(["--dry_run", *words])
    c = find_origin(s, {}).shape
    return s, c, Planner(s, Ranks()).plan(s, c)


class Greedy(GPT):
    def drop(self, x):
        return x.repeat(1, 1, 8).tanh()[..., : self.n_embd]


def test_a_template_that_holds_more_than_was_planned_stays_within_the_plan():
    s, c, plan = plan_of("--device=cpu", "--n_layer=12", "--gradient_accumulation_steps=4", "--batch_size=2")
    honest = trace_step(s, c, plan).peak
    assert plan.keep == 12 and honest <= tensor_bytes(plan)
    assert trace_step(s, Greedy(**vars(c)), plan).peak < 1.2 * honest  # unchecked: 2


@pytest.mark.parametrize("config", ["gpt7b", "gpt7b_512k"])
def test_auto_fits_wherever_all_does(config):
    for gpu, host in [(gpu, host) for gpu in (20, 50, 62, 96, 141, 500) for host in (112, 170, 220, 480)]:
        words = [f"configure/{config}.py", *flags(gpu_memory_gb=gpu, host_memory_gb=host)]
        auto, lean = (plan_of(*words, f"--recompute={recompute}")[2] for recompute in ("auto", "all"))
        assert auto.lacks() == lean.lacks() and (lean.keep, lean.roomy) == (0, False)


def test_the_plan_says_how_many_blocks_keep_and_when_all_would(capsys):
    words = ["configure/gpt7b.py", *flags(dry_run=True, gpu_memory_gb=141, host_memory_gb=200)]
    train.main(words)
    kept, tokens = re.search(r"(?s)keep +(\d+) of 28 .* up\s+to\s+([\d,]+) tokens", capsys.readouterr().out).groups()
    steps = int(tokens.replace(",", "")) // 16384
    assert 0 < int(kept) < 28 and steps >= 2
    assert [plan_of(*words, f"--gradient_accumulation_steps={n}")[2].keep == 28 for n in (steps, steps + 1)] == [1, 0]


def test_evaluation_plans_only_for_what_it_holds():
    words = ["configure/gpt7b_512k.py", "--eval_only", *flags(gpu_memory_gb=40, host_memory_gb=24)]
    assert not plan_of(*words)[2].lacks()


LAYERS = [
    "refusal configure.machine configure._gpu tiles layers "
    "engine.records engine._grouping engine.compiler runs.terminal",
    "configure.options ranks hub model",
    "zoo families configure.forks configure.rates configure._cards configure.settings device replay",
    "disk state",
    "cpu_adam formats checkpoint configure._objective "
    "configure.needs configure._predictor configure.advice configure.plan",
    "engine stream data",
    "runs saves resident",
    "startup report",
    "train sample gradcheck",
    "benchmarks",
    "bench cli",
]


def test_imports_run_one_way():
    heights = {name: height for height, names in enumerate(LAYERS) for name in names.split()}

    def height(name):
        return heights.get(".".join(name.split(".")[:2]), heights.get(name.split(".")[0], -1))

    imports = {}
    for path in (path for path in (*ROOT.glob("*.py"), *ROOT.glob("*/*.py")) if path.parent.name != "tests"):
        found = imports[".".join(path.relative_to(ROOT).with_suffix("").parts)] = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                found |= {f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names}
    upward = [(name, other) for name, found in imports.items() for other in found if height(other) > height(name)]
    assert not upward
    for name, unwanted in {"data.loader": ("stream", "checkpoint"), "report": ("startup",)}.items():
        assert not [other for other in imports[name] if other.startswith(unwanted)]
