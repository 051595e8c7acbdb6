"""That each benchmark runs and counts rightly. What they measure is no test's business."""

import json
import math
from pathlib import Path

import helpers
import parity
import pytest
import real_runs
import test_3_speed
from helpers import ROOT, assert_near, batches_of, flags
from published import SHAPES

import bench
import cpu_adam
import train
from benchmarks import baselines, memory, step
from benchmarks.isolate import Failed, isolated
from benchmarks.reference import Resident
from common import host as machine
from common.errors import Refusal
from engine.device import Device

TINY = flags(
    n_layer=2, n_embd=16, n_head=2, n_hidden=32, block_size=16, batch_size=2, rounds=1, device="cpu", threads=1
)


def figures(*words):
    bench.main([*words, "--json=figures.json"])
    return json.loads(Path("figures.json").read_text())


@pytest.mark.slow
def test_the_step_beside_baselines_with_its_timeline():
    words = ["--baselines=checkpointed,recomputed", "--trace=trace.json", "--plot=timeline.png"]
    results = figures(*TINY, *words)["results"]
    per_token = 6 * (2 * (4 * 16 * 16 + 3 * 16 * 32) + 256 * 16) + 2 * 6 * 16 * 16
    assert [(r["tokens"], r["flops"], r["mfu"]) for r in results.values()] == [(32, 32 * per_token, None)] * 3
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert sum(event["name"] == "backward block1" for event in events) == 2 and Path("timeline.png").exists()


def test_a_baseline_that_cannot_fit_is_reported():
    words = ["--n_embd=65536", "--n_layer=99", "--host_memory_gb=1e6"]  # the plan fits, so the baseline gets its turn
    huge = bench.settings.read([*TINY, *words], bench.Options)[0]
    assert "out of memory" in step.race(huge, ["resident"])["resident"]["failed"]
    with pytest.raises(Failed, match="out of memory"):
        isolated(bytearray, 2**62)


def test_adam_reports_its_figures():
    assert figures("adam", "--size=1e5", "--rounds=1").keys() >= {"ours", "torch_fused", "memory_limit", "provenance"}


def test_the_rates_are_printed_as_flags_for_predict(capsys):
    figures("rates", "--device=cpu", "--size=1e5", "--rounds=1", "--threads=1")
    own_rates = capsys.readouterr().out.split("CONFIG")[1].split()
    assert any(flag.startswith("--disk_gbs=") for flag in own_rates)
    assert figures("predict", "configure/gpt124m.py", *own_rates)["rates"]["tflops"] < 10


@pytest.mark.parametrize("words", ["sweep", "data --size=1e6", "--rounds 1 gpu-check"])
def test_an_unknown_mode_is_refused_with_those_that_exist(words, monkeypatch):
    monkeypatch.chdir(ROOT)  # Here data is a folder.
    with pytest.raises(Refusal, match="the modes are adam, memory, rates, predict, calibration, gradcheck"):
        bench.main(words.split())


def test_an_unknown_baseline_is_refused_with_those_that_exist():
    with pytest.raises(Refusal, match="unknown baseline serial; there are resident, checkpointed"):
        bench.main([*TINY, "--baselines=serial"])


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
    units = helpers.TINY.units()
    tuned = baselines.MixedPrecision(baselines.tuned(units, compile=False, checkpointing=True, chunk=4), Device(), 0)
    oracle = Resident(units, tuned.weights, Device())
    assert tuned.backward(*batches_of(0)) == pytest.approx(oracle.backward(*batches_of(0)), rel=1e-6)
    assert_near(*({name: p.grad for name, p in t.weights.items()} for t in (tuned, oracle)), 2e-6)


def test_peaks_are_read_where_proc_has_less(tmp_path, monkeypatch):
    """As under gVisor."""
    monkeypatch.setattr(machine, "_ROOT", tmp_path)

    def without_clear_refs(path, *mode):
        return open(path.replace("clear_", "no/"), *mode)

    monkeypatch.setattr(memory, "open", without_clear_refs, raising=False)
    assert machine.peak_memory() > 0.9 * memory.reset_peak() > 0


def test_the_readme_has_todays_table_of_machines():
    """The flags are those that docs/performance.md gives."""
    readme = (ROOT / "README.md").read_text()
    usual = "--random_init --block_size=2048 --step_tokens=32768 --clip_mode=running --batch_size=2"
    machines = ["RTX4090 --host_memory_gb=64", "RTX4090 --host_memory_gb=128", "SPARK", "H200 --host_memory_gb=1500"]
    jobs = {
        "Llama 3.2 3B, in full": "llama-3.2-3b",
        "Llama 3.1 8B, in full": "llama-3.1-8b",
        "Qwen3-30B-A3B-FP8, adapters": "qwen3-30b-a3b-fp8 --lora_rank=16",
        "gpt-oss-120b, adapters": "gpt-oss-120b --lora_rank=16",
        "Llama 3.1 70B, in full": "llama-3.1-70b",
        "gpt-oss-120b, in full": "gpt-oss-120b --step_tokens=327680",
    }

    def cell(job, machine):
        model, *more = job.split()
        more += ["--batch_size=16"] if more and "H200" in machine else []
        try:
            predicted = figures(
                "predict", f"--init_from={SHAPES / model}", *f"{usual} --machine={machine}".split(), *more
            )
        except Refusal as refusal:
            assert "does not fit" in str(refusal)
            return "no"
        two_digits = float(f"{predicted['tokens'] / predicted['seconds']:.2g}")
        return f"{two_digits:,.0f}"

    for title, job in jobs.items():
        assert f"| {title} | {' | '.join(cell(job, machine) for machine in machines)} |" in readme


@pytest.mark.parametrize(("gpu_gb", "ram_gb"), [(23, 30), (75, 115), (140, 115)])
def test_the_timed_runs_of_the_gpu_check_fit_the_machines_that_people_have(gpu_gb, ram_gb):
    for words in test_3_speed.RUNS.values():
        smaller = test_3_speed.ON_A_DESKTOP if gpu_gb < 75 else []
        train.main([*words, *smaller, *flags(dry_run=True, gpu_memory_gb=gpu_gb, host_memory_gb=ram_gb)])


def test_the_limit_in_bfloat16_follows_plain_pytorch_and_catches_a_wrong_update(monkeypatch):
    def too_large(state, grad, scale, adamw, threads, update=cpu_adam.update):
        update(state, grad, scale, adamw._replace(lr=1.5 * adamw.lr), threads)

    config = parity.small("--device=cpu", "--dtype=bfloat16", "--n_layer=2", "--n_embd=32")
    assert parity.five_steps_agree(config)
    monkeypatch.setattr(cpu_adam, "update", too_large)
    assert not parity.five_steps_agree(config)


WRONG_BACKWARD = """
import sys, torch.nn.functional as F, train
attention = F.scaled_dot_product_attention
F.scaled_dot_product_attention = lambda q, *rest, **options: attention(q + (q.detach() - q) / 4, *rest, **options)
train.main(sys.argv[1:])
"""


@pytest.mark.slow
def test_the_comparison_with_the_cpu_catches_a_gradient_that_is_a_quarter_too_small(tmp_path, monkeypatch):
    """Only the queries' gradient is wrong, which neither the loss nor the norm shows."""
    monkeypatch.setattr(real_runs, "TESTED", ["--device=cpu", "--dtype=bfloat16"])
    Path("faulty.py").write_text(WRONG_BACKWARD)
    with pytest.raises(AssertionError, match="over their limits.*q_proj"):
        real_runs.compare("documents", tmp_path, script="faulty.py")
