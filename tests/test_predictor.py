"""The predictor: its schedule against the engine's, its rates against what others measured, and the GPUs."""

import json
import random
import re
import sysconfig
from dataclasses import replace
from pathlib import Path

import numpy as np
import published
import pytest
import torch
from devices import Simulated
from helpers import ROOT, run

import bench
import train
from benchmarks import calibration
from common import cards, gpu
from common.errors import Refusal
from configure import settings
from cpu_adam import AdamW
from engine import state
from engine.batch import Batch
from engine.gradients import Clip
from engine.placement import Placement
from engine.ranks import Ranks
from engine.runner import Runner
from layers.unit import Unit
from plan import speed
from plan.fit import fit
from plan.machine import machine_for
from plan.schedule import Schedule
from runs.source import find_source
from stream import Engine


def template(w, x, *targets_and_notes):
    y = x.view(1, 1, 1) * w["w"]
    return y if len(targets_and_notes) == 1 else y.sum()


@pytest.mark.parametrize("seed", range(40))
def test_the_predictors_schedule_is_the_engines(seed):
    """With random durations, frozen units, spilling, a tied head and both clips."""
    chance = random.Random(seed)
    names = ["embedding", *(f"block{i}" for i in range(7)), chance.choice(["head", "embedding"])]
    frozen = {name for name in names if name != "block3" and chance.random() < 0.4 * (seed % 2)}
    blank = Unit("", {"w": (1,)}, template, lambda _, n, __: torch.ones(n))
    units = [replace(blank, name=name, frozen=frozenset(["w"] * (name in frozen))) for name in names]
    jobs = ("forward", "backward", "weights", "gradient", "inputs", "update")
    scales = {job: chance.choice([0.1, 1, 3]) for job in jobs}
    seconds = {(job, name): scales[job] * chance.random() for job in jobs for name in names}
    spill, clip_mode = chance.randrange(3), chance.choice(["global", "running"])

    device = Simulated(lambda lane, job, name: seconds.get((job, name), 0))
    state.initialise(states := state.allocate(units, device), 0)
    placement = Placement(spill=spill, spill_size=1)
    engine = Engine(units, states, device, Runner(), placement, Clip(1, clip_mode))
    token = torch.ones(1, 1, dtype=torch.long)
    for _ in range(3):
        started = device.clocks["host"]
        engine.step([Batch(token, token)], 1, AdamW(0.0))
    schedule = Schedule(units, lambda job, i: seconds[job, names[i]], placement, clip_mode == "global")
    assert schedule.steady_step() == pytest.approx(device.clocks["host"] - started)


def test_predictions_are_near_what_others_measured_and_the_docs_have_them(capsys):
    ratios = calibration.run(None)
    assert all(0.88 < ratios[row.what] < 1.12 for row in calibration.DENSE)
    assert all(0.88 < ratios[row.what] < 1.15 for row in calibration.MOE)
    assert capsys.readouterr().out in (ROOT / "docs/performance.md").read_text()


@pytest.mark.parametrize("config", ["gpt7b.py --step_tokens=32768", "gpt120b.py --step_tokens=40960", "qwen3_5_27b.py"])
def test_conversations_are_predicted_to_train_as_fast_as_documents(config):
    words = [*f"configure/{config}".split(), "--block_size=4096", "--clip_mode=running"]
    if config.startswith("qwen"):
        words += published.stand_in("Qwen/Qwen3.5-27B", Path("shape"))
    spread = 0.9
    s, _ = settings.read([*words, "--dry_run", "--machine=H200", "--host_memory_gb=1500"])
    lengths = np.random.default_rng(0).lognormal(np.log(600) - spread**2 / 2, spread, 20000).astype(int).clip(1, 4096)
    work = find_source(s, {}).work

    def tokens_a_second(work):
        plan = fit(work, machine_for(s, Ranks()))
        assert not plan.lacks()
        return work.typical_tokens / speed.seconds(plan)

    chats = replace(work, variable_length=True, conversations=True, lengths=lengths, target_share=0.5)
    ratio = tokens_a_second(chats) / tokens_a_second(work)
    print(f"conversations over documents: {ratio:.3f}")
    assert (0.99 if "120b" in config else 1) < ratio < 1.15  # the head is a small part of the 120B model


def test_the_plan_gives_the_speed_and_names_a_much_faster_step(capsys):
    words = ["configure/gpt7b.py", "--machine=H200", "--host_memory_gb=500", "--batch_size=1"]
    text = plan(capsys, *words, "--step_tokens=4096")
    rate, tokens, promised = re.search(
        r"time ([\d,]+) tokens/s.*--step_tokens=(\d+) would give ([\d,]+)", text
    ).groups()
    assert int(promised.replace(",", "")) > 2 * int(rate.replace(",", ""))
    text = plan(capsys, *words, f"--step_tokens={tokens}")
    assert f"time {promised} tokens/s" in text and "would give" not in text


def plan(capsys, *words):
    train.main([*words, "--dry_run"])
    return " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("name", cards.CARDS)
def test_a_dry_run_plans_and_predicts_for_each_machine(name, capsys):
    text = plan(capsys, "configure/gpt124m.py", f"--machine={name.lower()}")
    assert f"of {cards.CARDS[name].rates.memory_gb}.0 GB" in text and "bfloat16 on cuda" in text
    assert f"predicted for the {name}, with a CPU that moves {cards.CARDS[name].rates.adam_gbs} GB/s" in text
    assert ("guessed rates: matmuls" in text) == (name in ("RTX3090", "RTX5090", "SPARK"))


def test_gpu_memory_gb_replaces_a_machines_own(capsys):
    text = plan(capsys, "configure/gpt124m.py", "--machine=A100", "--gpu_memory_gb=40")
    assert "of 40.0 GB" in text and "for the A100" in text


def test_a_spark_has_one_pool(capsys):
    with pytest.raises(Refusal, match=r"lacks [\d.]+ GB of host memory\. It would fit with --"):
        plan(capsys, "configure/gpt7b.py", "--machine=SPARK")
    capsys.readouterr()
    assert "of 200.0 GB" in plan(capsys, "configure/gpt7b.py", "--machine=SPARK", "--host_memory_gb=200")
    bench.main(["predict", "configure/gpt7b.py", "--machine=SPARK", "--lora_rank=16", "--json=figures.json"])
    assert 60e9 < json.loads(Path("figures.json").read_text())["host_bytes"] < 128e9  # what is kept fills it


@pytest.mark.parametrize(
    ("device_name", "name"),
    [("NVIDIA GH200 480GB", "GH200"), ("NVIDIA A100 80GB PCIe", "A100"), ("NVIDIA RTX A1000", None)]
    + [
        ("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", "RTXPRO6000"),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
    ],
)
def test_a_gpu_is_known_by_its_name(device_name, name):
    assert getattr(cards.recognise(device_name), "name", None) == name


@pytest.mark.parametrize(
    ("device_name", "tflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA GH200 480GB", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA H200 NVL", 835),
        ("NVIDIA RTX A1000", None),
        ("Tesla T4", None),
    ],
)
def test_a_gpus_peak_is_known_by_its_name(device_name, tflops):
    assert cards.peak_tflops(device_name) == tflops


def test_an_unknown_machine_is_refused_and_one_without_a_dry_run_has_no_effect(tokens, capsys):
    with pytest.raises(Refusal, match="unknown machine RTX409; .*did you mean RTX4090"):
        run(tokens, machine="RTX409")
    run(tokens, machine="H200", max_iters=1)
    out, err = capsys.readouterr()
    assert "float32 on cpu" in out and "no effect: machine" in err


def test_missing_headers_are_named_before_the_weights_load(tokens, monkeypatch):
    monkeypatch.setattr(sysconfig, "get_path", lambda name: "nowhere")
    monkeypatch.setattr(state, "allocate", None)
    with pytest.raises(Refusal, match="Python.h is missing.*python3-dev.*--compile=False"):
        run(tokens, compile=True)


@pytest.mark.parametrize("answer", [0, 100, 803])
def test_a_gpu_that_torch_does_not_see_is_named(answer, tokens, monkeypatch):
    class Driver:
        def cuInit(self, flags):
            return answer

        def cuDriverGetVersion(self, place):
            place._obj.value = 13000

    monkeypatch.setattr(gpu, "count", lambda: 0)
    monkeypatch.setattr(gpu.ctypes, "CDLL", lambda name: Driver())
    monkeypatch.setattr(torch.version, "cuda", "13.0" if answer else None)
    if answer == 100:  # a driver, and no GPU
        assert settings.read([])[0].device == "cpu"
        return
    with pytest.raises(Refusal, match="the driver answers 803" if answer else "built without CUDA.*--device=cpu"):
        settings.read([])
