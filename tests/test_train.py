"""train.py as its users meet it: settings, the plan, the loop, the log, and refusals."""

import json
import math
import os
import pickle
import pty
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, SMALL, TEXT, assert_same, finish, flags, log, run, saved, start
from tracing import tensor_bytes, trace_step

import model
import train
from common import host as machine
from common.errors import Refusal
from configure import settings
from data import loader
from engine.ranks import Ranks
from layers.costs import Load
from layers.measure import costs_of
from layers.unit import count_parameters
from plan.fit import fit
from plan.machine import machine_for
from runs.source import find_source


@pytest.mark.slow
def test_the_default_data_set_teaches_more_than_byte_frequencies():
    train.main(
        flags(device="cpu", n_layer=1, n_embd=32, block_size=32, batch_size=16, max_iters=150, learning_rate=0.01)
    )
    ids = np.fromfile(next(machine.cache_dir().glob("stdlib-*/val.bin")), np.uint16)
    entropy = -sum(n / len(ids) * math.log(n / len(ids)) for n in Counter(ids.tolist()).values())
    assert log(key="val_loss")[-1] < entropy - 0.4


def test_the_log_and_the_schedule(tokens, capsys):
    rows = run(tokens, max_iters=7, learning_rate=3e-3, min_lr=1e-3, gradient_accumulation_steps=3, log_interval=1)
    assert [row["iter"] for row in rows if "val_loss" in row] == [0, 3, 6, 7]
    assert [1000 * lr for lr in log(key="lr")] == pytest.approx([1, 2, 3, 2 + 0.5**0.5, 2, 2 - 0.5**0.5, 1])
    assert log(key="tokens") == [96] * 7 and min(log(key="seconds")) > 0
    out = capsys.readouterr().out
    assert "step 7/7: loss" in out and "tokens/s" in out and "\r" not in out


def test_accumulation_does_not_change_the_run(tokens):
    run(tokens, "a", batch_size=6)
    run(tokens, "b", batch_size=2, gradient_accumulation_steps=3)
    assert log("a", "loss") == pytest.approx(log("b", "loss"), rel=1e-5)


def test_evaluation_has_no_dropout_and_eval_only_changes_nothing(tokens):
    before = run(tokens, dropout=0.5)
    weights = saved("out/latest")
    assert run(tokens, eval_only=True) == before
    assert json.loads(Path("out/evaluations.jsonl").read_text())["val_loss"] == before[-1]["val_loss"]
    assert_same(saved("out/latest"), weights)


def test_epochs_stand_in_for_max_iters(tokens):
    run(tokens, epochs=2, batch_size=31)  # there are 93 sequences
    assert len(log(key="loss")) == 6
    assert settings.read(["--epochs=2", "--max_iters=3"])[0].epochs is None


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar(tokens):
    ours, theirs = pty.openpty()
    environment = os.environ | {"COLUMNS": "120", "LINES": "30", "TQDM_NCOLS": "120", "TQDM_NROWS": "30"}
    command = [sys.executable, ROOT / "train.py", *flags(**SMALL, dataset=tokens)]
    assert subprocess.run(command, stdout=theirs, env=environment, timeout=120).returncode == 0
    shown = os.read(ours, 1 << 16).decode()
    assert "%|" in shown and "TFLOP/s" in shown


def test_wandb_gets_every_step_and_one_run_across_a_resume(tokens, monkeypatch):
    import wandb

    for name, value in (("MODE", "offline"), ("ERROR_REPORTING", "false"), ("SILENT", "true")):
        monkeypatch.setenv(f"WANDB_{name}", value)
    steps, real = [], wandb.Run.log
    monkeypatch.setattr(wandb.Run, "log", lambda self, row, step=None: steps.append(step) or real(self, row, step))
    run(tokens, wandb_log=True, max_iters=3)
    run(tokens, wandb_log=True)
    wandb.teardown()
    files = sorted(Path("out/wandb").glob("offline-run-*/*.wandb"))
    assert len({file.name for file in files}) == 1
    recorded = b"".join(file.read_bytes() for file in files)
    assert all(repr(loss).encode() in recorded for loss in log(key="loss"))
    assert set(steps) == {None}  # the server drops a row whose step it has seen, as it has after a crash


def test_non_finite_steps_are_skipped_logged_and_end_the_run(tokens, capsys):
    with pytest.raises(Refusal, match="non-finite 10 steps in a row"):
        run(tokens, learning_rate=1e30, max_iters=50, eval_iters=0)
    assert log(key="skipped") == [True] * 10 and "skipped" in capsys.readouterr().err


def test_the_forms_that_people_type():
    Path("run.py").write_text(
        "import math\nfrom math import ceil\n_n = 3\nn_layer = ceil(_n * math.e)\nseed = seed + 1"
    )
    words = [
        "--seed=4",
        "run.py",
        "--learning_rate=1",
        "--max_iters=1e3",
        "--compile=false",
        "--n-head",
        "2",
        "--overwrite",
    ]
    s, _ = settings.read([*words, "--out_dir=123"])
    assert (s.n_layer, s.seed, s.max_iters, s.compile, s.n_head, s.overwrite) == (9, 5, 1000, False, 2, True)
    assert (type(s.learning_rate), s.out_dir) == (float, "123")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--learning_rte=1", "unknown setting learning_rte; did you mean learning_rate"),
        ("typo.py", "typo.py: unknown setting n_layers; did you mean n_layer"),
        ("broken.py", "broken.py:2: NameError"),
        ("configure/gpt12b.py", "no config file"),
        ("--max_iters=1.5", "whole number"),
        ("--learning_rate=nan", "finite"),
        ("--compile=maybe", "True or False"),
        ("--dropout=1", "below 1"),
        ("--batch_size=0", "at least 1"),
        ("--batch_size", "needs a value"),
        ("--clip_mode=local", "global or running"),
        ("--n_head=3", "n_embd=16 must divide"),
        ("--n_head=4 --n_kv_head=3", "multiple of n_kv_head"),
        ("--device=cuda:63", "CUDA devices"),
        ("--device=tpu", "device must be"),
        ("--dataset=nowhere", "no data set nowhere"),
        ("--dataset=fineweb-edu", "(?s)hf download HuggingFaceFW/fineweb-edu.*data/prepare.py"),
        ("--block_size=4000", "train.bin is too short"),
        ("--block_size=1000", "val.bin is too short.*eval_iters=0"),
        ("--vocab_size=100", "token id 117, beyond the vocabulary"),
        ("--init_from=resume", "no checkpoint"),
        ("--state_dir=scratch", "clip_mode=running"),
        ("--state_dir=/dev/shm/nanomega --grad_clip=0", "RAM-backed"),
        ("--state_dir=typo.py/scratch --grad_clip=0", "cannot be written to"),
        ("--out_dir=typo.py", "cannot be written to"),
        ("--host_memory_gb=0.1 --dataset=nowhere", "lacks .* of host memory"),
    ],
)
def test_bad_input_is_refused_by_name(words, message, tokens):
    Path("typo.py").write_text("n_layers = 2")
    Path("broken.py").write_text("n_layer = 2\nn_head = heads")
    with pytest.raises(Refusal, match=message):
        train.main([*flags(**SMALL, dataset=tokens), *words.split()])


@pytest.mark.parametrize(("content", "message"), [(b"", "empty"), (b"abc", "whole number of uint16")])
def test_a_broken_token_file_is_refused(content, message, tokens):
    (tokens / "train.bin").write_bytes(content)
    with pytest.raises(Refusal, match=message):
        run(tokens)


@pytest.mark.slow
def test_a_refusal_is_one_line_and_help_lists_the_settings(capsys):
    code, _, err = finish(start("train.py", "configure/gpt120b.py", "--host_memory_gb=24", "--device=cpu"))
    assert code == 1 and err.count("\n") == 1 and "GB of host memory" in err
    with pytest.raises(SystemExit):
        train.main(["--help"])
    assert "--clip_mode='global'" in capsys.readouterr().out


def test_meta_pkl_is_read_and_never_executed(tokens):
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("executed",)

    (tokens / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": 130, "stoi": {chr(i): i for i in range(130)}}))
    assert loader.describe(str(tokens)).vocab_size == 130
    (tokens / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": Trap()}))
    with pytest.raises(Refusal, match="meta.pkl"):
        run(tokens)
    assert not Path("executed").exists()


def test_an_epoch_visits_every_sequence_once_in_its_own_order(tokens):
    split = loader.Dataset(str(tokens)).split("train", 16, 256)

    def sequences(first, n, seed=0):
        return [bytes([*x, y[-1]]) for x, y in split.take(first, n, seed).items]

    wanted = [TEXT.encode()[16 * i : 16 * i + 17] for i in range(93)]
    assert sorted(sequences(0, 93)) == sorted(sequences(93, 93)) == sorted(wanted)
    assert len({tuple(order) for order in (wanted, sequences(0, 93), sequences(93, 93), sequences(0, 93, seed=1))}) == 4
    assert sequences(90, 7) == sequences(0, 186)[90:97]


@pytest.mark.parametrize("n", [1, 2, 3, 16, 17, 1000, 4097])
def test_the_order_is_a_permutation(n):
    assert sorted(loader._shuffled(np.arange(n), n, 5)) == list(range(n))


@pytest.mark.parametrize(
    ("config", "gpu", "host", "more", "parameters"),
    [
        ("gpt120b", 141, 1500, "", "120.27B"),
        ("gpt120b", 141, 320, "--state_dir=scratch", "120.27B"),
        ("gpt72b", 141, 1000, "", "72.71B"),
        ("gpt32b", 80, 512, "", "32.76B"),
        ("gpt32b", 80, 128, "--state_dir=scratch", "32.76B"),
        ("gpt14b", 80, 256, "", "14.77B"),
        ("gpt7b", 80, 128, "", "7.62B"),
        ("gpt7b_512k", 96, 480, "", "7.62B"),
        ("gpt124m", 12, 8, "", "123.59M"),
    ],
)
def test_each_config_fits_its_machine(config, gpu, host, more, parameters, capsys):
    train.main([f"configure/{config}.py", *flags(dry_run=True, gpu_memory_gb=gpu, host_memory_gb=host), *more.split()])
    assert f"{parameters} parameters" in capsys.readouterr().out and not list(Path().iterdir())
    s, _ = settings.read([f"configure/{config}.py"])
    assert s.examples * s.block_size >= 32768


@pytest.mark.parametrize("change", ["--clip_mode=global", "--host_memory_gb=400", "--gradient_accumulation_steps=64"])
@pytest.mark.slow
def test_the_settings_that_a_refusal_suggests_do_fit(change):
    words = ["configure/gpt120b.py", *flags(dry_run=True, gpu_memory_gb=141, host_memory_gb=1500), change]
    with pytest.raises(Refusal, match="lacks .* GB") as refusal:
        train.main(words)
    for way in str(refusal.value).split("would fit with ")[1].split(", or with "):
        train.main(words + [word.strip("()") for word in way.split() if "--" in word])


def plan_of(*words):
    s, _ = settings.read(list(words))
    return fit(find_source(s, {}).work, machine_for(s, Ranks()))


@pytest.mark.parametrize(
    "words",
    [
        "configure/gpt120b.py --n_layer=12 --gradient_accumulation_steps=1 --batch_size=8 --gpu_memory_gb=141",
        "configure/gpt7b_512k.py --n_layer=4 --block_size=131072 --gpu_memory_gb=25",
        "configure/gpt124m.py --n_layer=2 --gradient_accumulation_steps=1 --gpu_memory_gb=12 --qk_norm --dropout=0.1",
        "--device=cpu --n_embd=256 --n_layer=3",
        "--device=cpu --n_embd=256 --n_layer=3 --recompute=all",
        "--device=cpu --n_embd=64 --n_layer=6 --dtype=bfloat16 --qk_norm --dropout=0.1",
        "--device=cpu --n_embd=64 --n_layer=6 --block_size=1024 --batch_size=1 --tile_size=128",
    ],
)
def test_the_plan_covers_the_real_step(words):
    plan = plan_of("--dry_run", "--compile=False", *words.split())
    traced = trace_step(plan, "meta" if plan.work.on_gpu else "cpu")
    assert traced.peak <= tensor_bytes(plan) <= 1.15 * traced.peak


def test_device_memory_is_flat_in_depth_but_for_the_saved_inputs():
    plans = [plan_of("--device=cpu", "--recompute=all", f"--n_layer={n}") for n in (2, 20)]
    shallow, deep = (trace_step(plan).peak for plan in plans)
    work = plans[0].work
    assert deep - shallow == 18 * work.sequences * work.block_size * work.model.n_embd * 4


@pytest.mark.parametrize("version", [1, 2])
def test_control_groups_limit_memory_and_cores(version, tmp_path, monkeypatch):
    files = {"proc/meminfo": "MemAvailable: 9000000 kB", "proc/self/cgroup": "0::/job/step"}
    files |= {"job/memory.max": "5000", "job/memory.current": "3000", "job/memory.stat": "anon 1\ninactive_file 500"}
    files |= {"job/step/memory.max": "max", "job/step/cpu.max": "max 100000", "job/cpu.max": "50000 100000"}
    if version == 1:
        files = {"proc/meminfo": files["proc/meminfo"], "proc/self/cgroup": "4:memory:/job\n2:cpu,cpuacct:/job"}
        files |= {"memory/memory.limit_in_bytes": "5000", "memory/memory.usage_in_bytes": "2500"}
        files |= {"cpu/job/cpu.cfs_quota_us": "100000", "cpu/job/cpu.cfs_period_us": "100000"}
    for name, text in files.items():
        (path := tmp_path / ("" if name.startswith("proc") else "sys/fs/cgroup") / name).parent.mkdir(
            parents=True, exist_ok=True
        )
        path.write_text(text)
    monkeypatch.setattr(machine, "_ROOT", tmp_path)
    assert (machine.free_memory(), machine.cores()) == (2500, 1)


def test_flops_count_matrices_and_causal_attention():
    c = model.GPT(2, 8, 2, 1, 4, 16, 10, tie_embeddings=True)
    costs = costs_of(c.units(), Load(64, 64))
    attention = 3 * sum(unit.attention_flop for unit in costs)
    assert sum(unit.model_flop for unit in costs) - attention == 64 * 6 * (2 * (2 * 64 + 2 * 32 + 3 * 128) + 80)
    assert attention == 64**2 / 2 * (2 * 12 * 8)  # for each pair of a query and an earlier key
    assert count_parameters(c.units()) == sum(t.numel() for t in map(torch.empty, [80, 8, *[576, 8, 8] * 2]))
