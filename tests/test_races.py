"""The real engine on the simulated GPU: it has no race, and it needs every one of its waits."""

import ast
import contextlib
import inspect
import re
import sys
import threading
import types
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from devices import Serial
from helpers import ADAMW, ROOT, TINY, assert_same, batches_of, engine_of, everything
from simulated_gpu import SimulatedGpu, TwoRanks
from test_layout import source_files

import stream
from common.errors import Refusal
from engine.device import Device, host_empty, wait
from engine.disk import Scratch
from engine.gradients import Clip
from engine.lanes import Lanes
from engine.placement import Placement
from engine.runner import Runner
from layers.lora import LoRA
from layers.quantised import Packing
from model import GPT


def size_penalty(totals):
    size = totals["size"].square().sum()
    return size, {"size": size}


class Penalised(GPT):
    def forward(self, w, x, notes):
        y = super().forward(w, x, notes)
        notes.note("size", y.square().mean(-1))
        return y

    def block(self, layer):
        return super().block(layer).with_penalty({"size": ()}, size_penalty)


ADAPTED = dict(lora=LoRA(2, 3), frozen=frozenset({"model.layers.0.self_attn.q_proj.weight"}))
UP = frozenset((f"model.layers.{i}.mlp.up_proj.weight", Packing("fp8", (1, 24, 16), (8, 8))) for i in range(3))
SETUPS = {
    "running, spilled, two ranks": dict(clip_mode="running", spill=3, ranks=TwoRanks, dtype=torch.bfloat16),
    "global, tied, dropout, kept": dict(
        clip_mode="global", keep=2, model=replace(TINY, tie_embeddings=True, dropout=0.1)
    ),
    "running, tiled, on disk": dict(
        clip_mode="running", spill=1, keep=1, cache_attention=True, model=replace(TINY, dropout=0.1), tile=6, disk=True
    ),
    "adapters, two ranks": dict(clip_mode="global", spill=1, keep=1, ranks=TwoRanks, **ADAPTED),
    "packed, and some of it resident": dict(
        clip_mode="running", lora=LoRA(2, 3), packed=UP, keep=2, resident=frozenset({"head", "block1-packed"})
    ),
    "a penalty, two ranks": dict(clip_mode="running", model=Penalised(**vars(TINY)), ranks=TwoRanks),
}
# Each imports only those before it.
ENGINE = ["engine.lanes", "engine.gradients", "engine.activations", "engine.weights", "stream"]
SOURCES = {name: (ROOT / f"{name.replace('.', '/')}.py").read_text() for name in ENGINE}
WAITS = [
    (name, node.lineno)
    for name, source in SOURCES.items()
    for node in ast.walk(ast.parse(source))
    if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "wait"
]


def train(setup, simulated=True, delay_seed=None, kind=stream.Engine):
    options = dict(SETUPS[setup], grad_clip=0.1, spill_size=1024, chunk=8, kind=kind)
    dtype, ranks = options.pop("dtype", torch.float32), options.pop("ranks", lambda: None)()
    device = SimulatedGpu(dtype, ranks, delay_seed) if simulated else Device("cpu", dtype, ranks)
    steps = [batches_of(seed, ((2, 6), (1, 5))) for seed in range(3)]
    with contextlib.ExitStack() as stack:
        if options.pop("disk", False):
            options["scratch"] = stack.enter_context(contextlib.closing(Scratch(Path("scratch"), 0)))
        engine = stack.enter_context(engine_of(device=device, **options))
        if simulated:  # the engine's device buffers must be made under the watch
            stack.enter_context(device.watch())
            placement = Placement(**{name: options[name] for name in Placement._fields if name in options})
            clip = Clip(options["grad_clip"], options["clip_mode"])
            engine = kind(engine.units, engine.states, device, Runner(), placement, clip)
            stack.callback(engine.close)
        results = [engine.step(*steps[0], ADAMW, 0), engine.loss(steps[2][0]), engine.step(*steps[1], ADAMW, 1)]
        results.append(engine.step(*steps[2], ADAMW, 2))
        engine.drain()
        planes = {name: state.weight.clone() for name, state in engine.states.items()}  # as a save would read them
        device.watching = False
        return device, results, planes if ranks else everything(engine.states)


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("delay_seed", [1, 2])
def test_no_fault_and_equal_bits_under_random_delays(setup, delay_seed):
    _, expected_results, expected = train(setup, simulated=False)
    gpu, results, planes = train(setup, delay_seed=delay_seed)
    assert gpu.faults == []
    assert results == expected_results
    assert_same(planes, expected)
    assert gpu.values_fetched_by and "MainThread" not in gpu.values_fetched_by


@pytest.mark.parametrize(("module", "line"), WAITS)
@pytest.mark.slow
def test_taking_out_any_wait_is_caught(module, line, monkeypatch):
    lines = SOURCES[module].splitlines()
    assert "#" in lines[line - 1], "a wait says which hazard it prevents"
    lines[line - 1] = lines[line - 1].replace("wait(", "(", 1)  # what it waited for still runs
    for name, source in (SOURCES | {module: "\n".join(lines)}).items():
        monkeypatch.setitem(sys.modules, name, mutant := types.ModuleType(name))
        exec(source, vars(mutant))
    setups = ("running, spilled, two ranks", "a penalty, two ranks")  # only the second reaches Lanes.all_reduce
    try:
        faults = (fault for setup in setups for fault in train(setup, kind=mutant.Engine)[0].faults)
        assert any(fault.startswith("race") for fault in faults)
    except RuntimeError as error:  # now and then the race really happens, and autograd sees it first
        assert "modified by an inplace operation" in str(error)


def test_every_wait_is_among_those_that_are_taken_out():
    calling = [
        path
        for path in source_files()
        if path.parent.name == "engine" and re.search(r"(?<!def )\bwait\(", path.read_text())
    ]
    assert {f"engine.{path.stem}" for path in calling} | {"stream"} == {module for module, _ in WAITS}


def test_adam_that_runs_late_clips_by_the_shares_of_its_own_step():
    """With the running clip, a step's last updates may still be waiting when the step notes its new shares."""

    class LateAdam(Device):
        stepped = threading.Event()

        def span(self, lane, job, unit):
            if (lane, unit) == ("adam", "block0"):  # the ring of gradients lets backward end without this one
                assert self.stepped.wait(60)
            return super().span(lane, job, unit)

    results = []
    for device in (Serial(), LateAdam()):
        with engine_of(device=device, grad_clip=0.1, clip_mode="running") as engine:
            engine.step(*batches_of(0), ADAMW)
            if isinstance(device, LateAdam):
                device.stepped.set()
            engine.drain()
            results.append(everything(engine.states))
    assert_same(*results)


def test_after_a_failure_on_the_network_lane_no_collective_follows():
    ran = []
    with contextlib.closing(Lanes(Device(ranks=TwoRanks()))) as lanes:
        lanes.on_the_network(lambda: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            lanes.on_the_network(lambda: ran.append(1)).result()
    assert not ran


def test_a_spill_buffer_that_is_too_small_grows_and_the_old_one_is_unpinned():
    gpu = SimulatedGpu()
    with engine_of(device=gpu, spill=2, spill_size=8) as engine, engine_of() as plain:
        registered = len(gpu.registered)
        assert engine.step(*batches_of(0), ADAMW) == plain.step(*batches_of(0), ADAMW)
        assert len(gpu.registered) == registered


def test_the_simulator_reports_each_kind_of_fault():
    def faults(job):
        with (gpu := SimulatedGpu()).watch():
            job(gpu, gpu.empty(4, torch.float32))
        return " ".join(gpu.faults)

    def free_under_a_copy(gpu, _):
        held, host = [gpu.empty(4, torch.float32)], gpu.pinned(4, torch.float32)
        ready = gpu.mark()
        gpu.lane("download").submit(lambda: wait(ready) or host.copy_(held[0], non_blocking=True)).result()
        held.clear()

    assert "mixes" in faults(lambda gpu, x: x + torch.arange(4))
    assert "unpinned" in faults(lambda gpu, x: x.copy_(host_empty(4, torch.float32), non_blocking=True))
    assert "converts" in faults(lambda gpu, x: x.copy_(gpu.pinned(4, torch.bfloat16), non_blocking=True))
    assert "race" in faults(lambda gpu, x: gpu.lane("upload").submit(x.zero_).result())
    assert "freed" in faults(free_under_a_copy)
    assert not faults(lambda gpu, x: x.copy_(gpu.pinned(4, torch.float32), non_blocking=True))


def test_pinning_is_exact_checked_and_undone():
    gpu = SimulatedGpu()
    gpu.pinned(3 << 20, torch.bfloat16)
    assert list(gpu.registered.values()) == [6 << 20]
    gpu.close()
    assert not gpu.registered
    gpu.cuda.cudart().cudaHostRegister = lambda *_: 2
    with pytest.raises(Refusal, match="CUDA error 2"):
        gpu.pinned(8, torch.float32)


def test_compute_is_timed_by_events():
    gpu = SimulatedGpu()
    with engine_of(device=gpu) as engine:
        gpu.spans = []
        engine.step(*batches_of(0), ADAMW)
        engine.drain()
        spans = gpu.timeline()
    assert [s.job for s in spans if s.lane == "compute"] == ["forward"] * 4 + ["backward"] * 5
    assert all(s.start <= s.end for s in spans) and sum(s.lane == "adam" for s in spans) == 5


def test_the_cuda_calls_exist_in_this_torch():
    """The stand-in would accept a call that torch does not."""
    names = {
        node.attr
        for path in source_files()
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("torch.cuda", "self.cuda")
    }
    assert len(names) > 10 and [name for name in names if not hasattr(torch.cuda, name)] == []
    assert {"blocking", "enable_timing"} <= inspect.signature(torch.cuda.Event.__new__).parameters.keys()
    assert "priority" in inspect.signature(torch.cuda.Stream.__new__).parameters
