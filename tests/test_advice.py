"""The plan's advice: what it suggests fits when it is pasted, and what it says agrees with the figures."""

import json
import random
import re
from pathlib import Path

import published
import pytest
from helpers import assert_same, flags, run, saved

import bench
import train
from common.errors import Refusal
from runs.report import bottleneck


def ways_out(words):
    try:
        train.main([*words, "--dry_run"])
    except Refusal as refusal:
        return [
            re.findall(r"--\w+=[\w.]+", way) for way in str(refusal).split("would fit with ")[1].split(", or with ")
        ]
    return None


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow
@pytest.mark.every_other
def test_every_suggestion_fits_when_it_is_pasted(seed):
    chance = random.Random(seed)
    name = chance.choice([*published.CONFIGS, "configure/gpt32b.py", "configure/gpt7b.py"])
    words = [name] if name.endswith(".py") else published.stand_in(name, Path("shape"))[:1]
    words += flags(batch_size=chance.choice([1, 3, 8]), block_size=chance.choice([1024, 4096, 65536]))
    words += [chance.choice(["--gradient_accumulation_steps=6", "--step_tokens=131072"])]
    words += flags(gpu_memory_gb=chance.choice([24, 48, 80, 141]), clip_mode=chance.choice(["global", "running"]))
    for host in (1500, 512, 256, 96, 16):
        if (ways := ways_out([*words, f"--host_memory_gb={host}"])) is not None:
            break
    assert len({tuple(way) for way in ways}) == len(ways)
    assert name.endswith(".py") or not any("--n_layer" in word for way in ways for word in way)
    for way in filter(None, ways):
        assert ways_out([*words, f"--host_memory_gb={host}", *way]) is None, way


def test_suggestions_begin_with_what_keeps_the_run_as_it_is(capsys):
    words = [*published.stand_in("meta-llama/Llama-3.1-70B", Path("shape"))[:1], "--block_size=4096", "--batch_size=4"]
    words += ["--gpu_memory_gb=80", "--host_memory_gb=512"]
    on_disk, adapters, _ = ways_out(words)
    capsys.readouterr()
    assert "--state_dir=scratch" in on_disk and ways_out([*words, *on_disk]) is None
    assert 300 < int(re.search(r"--state_ram_gb=(\d+)", capsys.readouterr().out)[1]) < 360
    assert adapters == ["--lora_rank=16"]
    long = flags(batch_size=1, block_size=16384, gpu_memory_gb=21, host_memory_gb=512)
    assert ways_out(["configure/gpt32b.py", *long]) == [["--tile_size=4096"], []]  # and RAM is not what lacks


def test_without_a_gpu_the_120b_config_says_what_it_needs_on_an_h200(monkeypatch, capsys):
    monkeypatch.setattr("common.gpu.count", lambda: 0)
    monkeypatch.setattr("common.gpu._refuse_unusable", lambda: None)
    monkeypatch.setattr("common.host.free_memory", lambda: 16 * 10**9)
    with pytest.raises(Refusal, match="this machine has no GPU") as refusal:
        train.main(["configure/gpt120b.py"])
    message = str(refusal.value)
    assert "smaller model" not in message and "n_layer" not in message
    needs = r"On an H200 it needs ([\d.,]+ GB) of GPU memory and ([\d.,]+ GB) of RAM\. To see that plan, add (.*)"
    device, host, dry_run = re.search(needs, message).groups()
    assert re.fullmatch(r"--dry_run=True --machine=H200 --host_memory_gb=\d+", dry_run)
    capsys.readouterr()
    train.main(["configure/gpt120b.py", *dry_run.split()])  # a plan that does not fit is refused
    plan = " ".join(capsys.readouterr().out.split())
    assert f"device {device} of 141.0 GB" in plan and f"host {host} of" in plan and not list(Path().iterdir())


@pytest.mark.parametrize("words", ["gpt7b.py", "gpt120b.py", "gpt120b.py --state_dir=s --state_ram_gb=500"])
def test_the_plan_names_the_run_and_its_duration_within_80_columns(words, capsys):
    words = [*f"configure/{words}".split(), "--gpu_memory_gb=141", "--host_memory_gb=1500"]
    train.main([*words, "--dry_run"])
    plan = capsys.readouterr().out.partition("no data set")[0]
    assert max(map(len, plan.splitlines())) <= 80 and "10,000 steps on fineweb-edu, at a learning rate of" in plan
    duration = r"tokens/s: ([\d.]+) (s|minutes) a step, .* in all \(predicted for the H200"
    number, unit = re.search(duration, " ".join(plan.split())).groups()
    bench.main(["predict", *words, "--json=figures.json"])
    assert float(number) * (60 if unit == "minutes" else 1) == pytest.approx(
        json.loads(Path("figures.json").read_text())["seconds"], rel=0.01
    )
    assert ("--state_ram_gb=1" in plan) == ("--state_dir=s" in words)


def test_settings_without_effect_get_a_warning(tokens, capsys):
    run(tokens, "base", max_iters=0, bias=False)
    assert not capsys.readouterr().err
    run(tokens, init_from="base/latest", state_ram_gb=1, decay_lr=False, dry_run=False)
    warnings = capsys.readouterr().err
    assert "no effect: state_ram_gb" in warnings and "no effect: warmup_iters" in warnings
    with pytest.raises(Refusal, match="qkv_bias"):
        run(tokens, bias=True)


def test_state_that_stays_in_ram_changes_no_bit(tokens, capsys):
    usual = dict(n_layer=4, clip_mode="running", dtype="bfloat16")
    assert run(tokens, **usual, state_dir="scratch", state_ram_gb=1.5e-4) == run(tokens, "whole", **usual)
    assert_same(saved("out/latest"), saved("whole/latest"))
    assert re.search(r"(?s)optimizer\s+0\.1 MB.*scratch 0\.1 MB", capsys.readouterr().out)


def test_the_verdict_agrees_with_its_figures():
    idle = dict(compute=0.5, upload=0.01, download=0.01, adam=0.01)
    assert "overhead" in bottleneck(idle, 1024, "global") and "Adam" not in bottleneck(idle, 1024, "global")
    slow = idle | dict(compute=0.1, adam=0.95)
    assert "the disk" in bottleneck(slow, 1024, "running", on_disk=True) and "Adam" in bottleneck(slow, 1024, "running")
    assert "about 15,360 tokens" in bottleneck(slow, 1024, "running", most=20000)
    assert "no step that fits" in bottleneck(slow, 1024, "running", most=9000)


def test_a_prediction_goes_by_the_real_lengths_of_conversations():
    from test_chat import spread_of_lengths

    mean = spread_of_lengths().lengths.mean()
    results = []
    for step in ("--gradient_accumulation_steps=1", "--step_tokens=65536"):
        bench.main(["predict", "configure/gpt7b.py", "--dataset=set", "--block_size=4096", step, "--json=figures.json"])
        results.append(json.loads(Path("figures.json").read_text()))
    assert results[0]["tokens"] == pytest.approx(16 * mean, rel=0.2) and results[0]["busy"]["compute"] < 0.5
    assert results[1]["tokens"] > 0.99 * 65536 and results[1]["busy"]["compute"] > 0.9
