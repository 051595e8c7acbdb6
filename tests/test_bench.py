"""That each benchmark runs and counts rightly. What they measure is no test's business."""

import json
import math
from pathlib import Path

import pytest
from helpers import flags

import bench
from benchmarks import gpu_check, step
from benchmarks.isolate import Failed, isolated
from refusal import Refusal

TINY = flags(
    n_layer=2, n_embd=16, n_head=2, n_hidden=32, block_size=16, batch_size=2, rounds=1, device="cpu", threads=1
)


def figures(*words):
    bench.main([*words, "--json=figures.json"])
    return json.loads(Path("figures.json").read_text())


def test_the_step_beside_baselines_with_its_timeline():
    words = ["--baselines=checkpointed,serial", "--trace=trace.json", "--plot=timeline.png"]
    results = figures(*TINY, *words)["results"]
    per_token = 6 * (2 * (4 * 16 * 16 + 3 * 16 * 32) + 256 * 16) + 2 * 6 * 16 * 16
    assert [(r["tokens"], r["flops"], r["mfu"]) for r in results.values()] == [(32, 32 * per_token, None)] * 3
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert sum(event["name"] == "backward block1" for event in events) == 2 and Path("timeline.png").exists()


def test_a_baseline_that_cannot_fit_is_reported():
    huge = bench.settings.read([*TINY, "--n_embd=65536", "--n_layer=999"], bench.Options)[0]
    assert "out of memory" in step.race({"resident": (huge, "resident")}, 1)["resident"]["failed"]
    with pytest.raises(Failed, match="out of memory"):
        isolated(bytearray, 2**62)


def test_only_known_cards_get_an_mfu():
    names = ("NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "NVIDIA H200 NVL", "NVIDIA GH200 480GB", "Tesla T4")
    assert [step.peak_tflops(name, "bfloat16") for name in names] == [989, 756, 835, 989, None]
    assert step.peak_tflops(names[0], "float32") is None


def test_adam_and_disk_report_their_figures():
    assert figures("adam", "--size=1e5", "--rounds=1").keys() == {"ours", "torch_fused", "memory_limit"}
    assert all(figures("disk", *TINY)[name]["share"] > 0 for name in ("save", "load", "resume", "state_dir"))


@pytest.mark.parametrize("words", ["gpt120b.py", "gpt14b.py", "gpt14b.py --clip_mode=running"])
def test_the_schedule_keeps_a_simulated_h200_busy(words):
    """Simulated time, which does not depend on this machine."""
    predicted = figures("predict", *f"configure/{words}".split())
    assert 0.95 <= predicted["busy"]["compute"] <= 1 and "predicted" in predicted["what"]


@pytest.mark.parametrize("config", ["gpt120b.py", "gpt14b.py"])
def test_the_advised_tokens_hide_the_wait(config, capsys):
    few = [f"configure/{config}", "--batch_size=2", "--block_size=4096"]
    assert figures("predict", *few, "--gradient_accumulation_steps=1")["busy"]["compute"] < 0.7
    advised = int(capsys.readouterr().out.split("about ")[1].split()[0].replace(",", ""))
    enough = f"--gradient_accumulation_steps={math.ceil(advised / 8192)}"
    assert figures("predict", *few, enough)["busy"]["compute"] > 0.93 and advised < 65536


def test_the_gpu_check_in_its_small_form():
    assert set(figures("gpu-check", "--device=cpu").values()) == {"ok"}
    report = Path("gpu-check.md").read_text()
    assert "says nothing about CUDA" in report and report.count("of their movement") == 7


def test_the_gpu_check_goes_on_after_a_failed_part(monkeypatch):
    monkeypatch.setattr(gpu_check, "_PARTS", {"broken": (len, 60), "sound": (str, 60)})
    with pytest.raises(Refusal, match="did not pass: broken;"):
        bench.main(["gpu-check", "--device=cpu"])
    assert "## sound: ok" in Path("gpu-check.md").read_text()
