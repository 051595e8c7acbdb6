"""That each benchmark runs and counts rightly. What they measure is no test's business."""

import json
import math
import os
import time
from pathlib import Path

import helpers
import pytest
from helpers import assert_near, batches_of, flags

import bench
import cpu_adam
import model
from benchmarks import baselines, gpu_check, isolate, parity, step
from benchmarks.isolate import Failed, isolated
from benchmarks.reference import Resident
from common import host as machine
from common.errors import Refusal
from configure import settings
from engine.device import Device
from engine.ranks import Ranks
from runs.start import find_origin, plan_run

TINY = flags(
    n_layer=2, n_embd=16, n_head=2, n_hidden=32, block_size=16, batch_size=2, rounds=1, device="cpu", threads=1
)


def figures(*words):
    bench.main([*words, "--json=figures.json"])
    return json.loads(Path("figures.json").read_text())


@pytest.mark.slow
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
    assert figures("predict", *few, enough)["busy"]["compute"] > 0.93 and advised < 98304  # gpt14b.py's own


def test_a_prediction_follows_the_rates_given():
    def seconds(*words):
        return figures("predict", "configure/gpt7b.py", "--n_layer=4", "--clip_mode=running", *words)["seconds"]

    usual = seconds()
    for words in ("--tflops=300", "--device_gbs=500", "--link_gbs=1", "--adam_gbs=5", "--state_dir=s --disk_gbs=1"):
        assert seconds(*words.split()) > 1.3 * usual, words
    assert seconds("--state_dir=s", "--disk_gbs=1e4") == usual


def test_a_baseline_with_a_chunked_head_and_checkpointing_has_the_plain_gradients():
    units = model.units(helpers.TINY)
    tuned = baselines.MixedPrecision(baselines.tuned(units, compile=False, checkpointing=True, chunk=4), Device(), 0)
    oracle = Resident(units, tuned.weights, Device())
    assert tuned.backward(*batches_of(0)) == pytest.approx(oracle.backward(*batches_of(0)), rel=1e-6)
    assert_near(*({name: p.grad for name, p in t.weights.items()} for t in (tuned, oracle)), 2e-6)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_gpu_check_in_its_small_form(monkeypatch):
    """Without the two parts that compile: tests/test_compiled.py has those. Time limits are lifted, for a busy CPU."""
    monkeypatch.setattr(gpu_check, "_SECONDS", 3600)
    parts = [name for name in gpu_check._PARTS if name not in ("compiled", "wide")]
    assert figures("gpu-check", "--device=cpu", f"--parts={','.join(parts)}") == dict.fromkeys(parts, "ok")
    report = Path("gpu-check.md").read_text()
    assert "says nothing about CUDA" in report and report.count("of their movement") >= 10
    own_rates = report.split("CONFIG")[1].splitlines()[0].split()
    assert figures("predict", "configure/gpt124m.py", *own_rates)["rates"]["tflops"] < 10


def test_the_gpu_check_times_the_decoding_of_both_packed_forms():
    assert figures("gpu-check", "--device=cpu", "--parts=decoding") == {"decoding": "ok"}
    assert Path("gpu-check.md").read_text().count("ms a block") == 2


def test_the_gpu_check_names_its_parts_and_hands_them_the_machine():
    with pytest.raises(Refusal, match="did you mean parity"):
        bench.main(["gpu-check", "--parts=party"])
    with pytest.raises(Refusal, match="did not pass: plan;"):
        bench.main(["gpu-check", "--device=cpu", "--parts=plan", "--host_memory_gb=0.1"])
    assert "of host memory" in Path("gpu-check.md").read_text()
    assert parity.small(bench.Options(device="cpu", threads=7)).threads == 7


@pytest.mark.slow
def test_a_part_that_times_out_leaves_no_process_behind():
    with pytest.raises(Failed, match="no result"):
        isolated(os.system, "setsid sh -c 'echo $$ > pid; exec sleep 600' & sleep 600", seconds=8)
    state = Path("/proc", Path("pid").read_text().strip(), "stat")
    time.sleep(0.2)
    assert not state.exists() or state.read_text().split()[2] == "Z"


def test_peaks_are_read_where_proc_has_less(tmp_path, monkeypatch):
    """As under gVisor."""
    monkeypatch.setattr(machine, "_ROOT", tmp_path)

    def without_clear_refs(path, *mode):
        return open(path.replace("clear_", "no/"), *mode)

    monkeypatch.setattr(isolate, "open", without_clear_refs, raising=False)
    assert machine.peak_memory() > 0.9 * isolate.reset_peak() > 0


@pytest.mark.slow
def test_the_gpu_check_goes_on_after_a_failed_part(monkeypatch):
    monkeypatch.setattr(gpu_check, "_PARTS", {"broken": len, "sound": str})
    with pytest.raises(Refusal, match="did not pass: broken;"):
        bench.main(["gpu-check", "--device=cpu"])
    assert "## sound: ok" in Path("gpu-check.md").read_text()


def test_a_second_call_of_the_gpu_check_goes_on_from_the_first(monkeypatch, capsys):
    ran = []

    def one_a_call(o, deadline, name):
        ran.append(name)
        return gpu_check._Outcome("ok" if len(ran) == 1 else gpu_check._NOT_YET, "")

    def call():
        ran.clear()
        return figures("gpu-check", "--device=cpu"), list(ran)

    monkeypatch.setattr(gpu_check, "_PARTS", {"first": str, "second": str})
    monkeypatch.setattr(gpu_check, "_attempt", one_a_call)
    assert call() == ({"first": "ok", "second": "still to run"}, ["first", "second"])
    assert "goes on with: second" in capsys.readouterr().out
    assert call() == ({"first": "ok", "second": "ok"}, ["second"])
    assert Path("gpu-check.md").read_text().count(": ok") == 2
    assert call()[1] == ["first", "second"]  # all had passed
    monkeypatch.setattr(gpu_check.torch, "__version__", "9.9")
    assert call()[1] == ["first", "second"]


@pytest.mark.parametrize(("gpu", "host"), [(24, 30), (24, 500), (32, 60), (80, 128), (141, 128)])
def test_the_large_parts_of_the_gpu_check_fit_the_machines_that_people_have(gpu, host, monkeypatch):
    planned = []

    def only_plan(s, *_):
        planned.append(plan_run(s, find_origin(s, {}), Ranks(), show=False))  # it refuses what does not fit
        raise StopIteration

    for module in (gpu_check, parity):
        monkeypatch.setattr(module, "derived", lambda _, *words: settings.read([*machine_of, *words], bench.Options)[0])
    for module, name in ((step, "run"), (gpu_check.memory, "measure"), (parity, "_gradients")):
        monkeypatch.setattr(module, name, only_plan)
    machine_of = flags(dry_run=True, gpu_memory_gb=gpu - 1, host_memory_gb=host)
    parts = ("wide", "plan", "throughput", "gpt-oss-speed", "qwen3.5-speed", "resident")
    for name in parts:
        with pytest.raises(StopIteration):
            gpu_check._PARTS[name](settings.read(machine_of, bench.Options)[0])
    assert len(planned) == len(parts)


def test_the_limit_in_bfloat16_follows_plain_pytorch_and_catches_a_wrong_update(monkeypatch):
    s = parity.small(bench.Options(device="cpu", threads=1), "--dtype=bfloat16", "--n_layer=2")
    assert parity._five_steps(s)
    monkeypatch.setattr(cpu_adam, "update", lambda state, g, scale, o, n, usual=cpu_adam.update: usual(
        state, g, scale, o._replace(lr=1.5 * o.lr), n))  # fmt: skip
    assert not parity._five_steps(s)
