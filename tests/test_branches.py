"""The life of a long run: branching it, rewinding it, cooling it down, and comparing it with others."""

import json
import os
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import ROOT, SMALL, assert_near, flags, log, run, saved
from test_accidents import before_step, contents, step_of
from test_objectives import DPO, llama, pairs
from test_ranks import torchrun
from test_runs_meeting import tensor_files

import bench
import train
from checkpoint.folder import open_folder
from common import provenance
from common.errors import Refusal
from configure import settings
from plan import pauses
from runs import plot, saving
from runs.run import Run


def branch(out_dir="out", trunk="trunk/latest", **changes):
    train.main(flags(branch_from=trunk, out_dir=out_dir, **changes))
    return log(out_dir)


@pytest.mark.parametrize(
    "more",
    [dict(dropout=0.1), dict(clip_mode="running", state_dir="scratch"), dict(init_from="source", lora_rank=2), DPO],
    ids=["plain", "state_dir", "adapters", "dpo"],
)
def test_a_branch_equals_the_trunks_own_continuation(more, tokens):
    llama("source", 0)
    dataset = pairs() if more is DPO else tokens
    run(dataset, "trunk", **more | dict(max_iters=3))
    before = contents("trunk")
    branch(max_iters=5)
    assert contents("trunk") == before
    train.main(["--init_from=resume", "--out_dir=trunk", "--max_iters=5"])
    train.main(["--init_from=resume", "--out_dir=trunk", "--max_iters=6"])
    assert branch(max_iters=6) == log("trunk") and tensor_files("out") == tensor_files("trunk")
    assert branch(max_iters=6) == log("trunk") and len(list(Path("out").glob("step-*"))) == 1
    assert len({open_folder(f"{out}/latest").state["progress"]["wandb_id"] for out in ("out", "trunk")}) == 2
    assert log(key="total_tokens")[-1] == sum(log(key="tokens"))


@pytest.mark.slow
def test_a_branch_may_have_more_ranks(tokens):
    run(tokens, "trunk", max_iters=3, gradient_accumulation_steps=2)
    torchrun(2, branch_from="trunk/latest", dataset=tokens, gradient_accumulation_steps=2)
    run(tokens, "trunk", gradient_accumulation_steps=2)
    assert log(key="loss") == pytest.approx(log("trunk", "loss"), rel=1e-5)
    assert_near(saved("out/latest"), saved("trunk/latest"), 1e-3)


def test_a_branch_is_taken_while_the_trunk_is_going(tokens, monkeypatch):
    def meanwhile():
        monkeypatch.undo()
        os.chdir(tokens.parent)
        branch()

    before_step(monkeypatch, 5, meanwhile)
    assert run(tokens, "trunk") == log()


def test_a_branch_from_before_a_spike_recovers(tokens, capsys):
    usual = dict(decay_lr=False, eval_interval=10, keep_optimizers=2)
    whole = run(tokens, "whole", **usual, max_iters=40)
    run(tokens, "trunk", **usual, max_iters=30)
    assert "saving needs room for 3" in " ".join(capsys.readouterr().out.split())
    run(tokens, "trunk", **usual, max_iters=31, learning_rate=0.01, weight_decay=40)
    assert "rate is 0.01, where the earlier settings would have given 0.003" in capsys.readouterr().out
    *_, before, after = log("trunk", "val_loss")
    assert before + 0.2 < after < before + 1.5 and step_of("trunk/latest") == 31
    assert sorted(step_of(folder.parent) for folder in Path("trunk").glob("step-*/optimizer")) == [30, 31]
    assert branch(trunk="trunk/step-30-*", max_iters=40) == whole


def test_a_cooldown_goes_from_the_trunks_rate_to_min_lr(tokens, capsys):
    run(tokens, "trunk", decay_lr=False, learning_rate=0.01)
    cooldown = dict(decay_lr=True, schedule="wsd", lr_decay_iters=None, min_lr=0.002, max_iters=10)
    branch(**cooldown, cooldown_iters=4)
    assert log(key="lr")[5:] == pytest.approx([0.01, 0.01, 0.008, 0.006, 0.004])
    assert train.learning_rate(settings.read(flags(**cooldown, cooldown_iters=4, warmup_iters=0))[0], 10) == 0.002
    assert "next learning rate" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(trunk="trunk/step-3-*"), "no optimizer state"),
        (dict(trunk="trunk/step-*"), "must name one checkpoint"),
        (dict(out_dir="other"), "holds another run"),
        (dict(out_dir="trunk"), "holds another run"),
        (dict(out_dir="trunk", overwrite=True), "a branch needs another out_dir"),
        (dict(init_from="resume"), "leave init_from out"),
        (dict(n_layer=3), "has n_layer=2, but the settings say 3"),
        (dict(freeze="*norm*"), "began with freeze=None"),
        (dict(max_iters=6), "a branch needs a higher max_iters"),
        (dict(cooldown_iters=2), "needs --schedule=wsd"),
        (dict(cooldown_iters=7, schedule="wsd"), "longer than the run's 6 steps"),
    ],
)
def test_a_bad_branch_is_refused(changes, message, tokens):
    run(tokens, "trunk", keep_checkpoints=2)
    run(tokens, "other", max_iters=1)
    before = contents(".")
    with pytest.raises(Refusal, match=message):
        branch(**dict(max_iters=9) | changes)
    assert contents(".") == before


def test_init_from_a_resumable_checkpoint_mentions_branching(tokens, capsys):
    run(tokens, "trunk", max_iters=1)
    run(tokens, init_from="trunk/latest", max_iters=1)
    assert capsys.readouterr().out.count("--branch_from=trunk/latest") == 1


def test_by_default_validation_does_not_depend_on_the_batch_size(tokens):
    losses = [
        run(tokens, f"out{n}", max_iters=0, eval_iters=None, block_size=2, batch_size=n)[0]["val_loss"] for n in (4, 64)
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-6)


@pytest.mark.parametrize("seed", range(12))
def test_the_plan_counts_the_saves_and_evaluations_of_the_run(seed, tokens, monkeypatch):
    chance, now, saves = random.Random(seed), [0.0], []
    step, evaluation = chance.choice([7, 62, 400]), chance.choice([1, 90])
    usual = dict(
        eval_interval=chance.randint(2, 12), eval_iters=chance.choice([0, 1, 1]), max_iters=chance.randint(5, 30)
    )
    usual |= dict(save_minutes=chance.choice([0, 2, 9, 30]), n_layer=1)
    done = chance.choice([0, 4])
    if done:
        run(tokens, **usual | dict(max_iters=done))

    def taking(seconds, real):
        def timed(*args):
            now[0] += seconds
            return real(*args)

        return timed

    monkeypatch.setattr(saving, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(train, "train_step", taking(step, train.train_step))
    monkeypatch.setattr(Run, "validation", taking(evaluation, Run.validation))
    monkeypatch.setattr("checkpoint.outdir.OutDir.save", lambda *_: saves.append(1) or "saved")
    evaluations = sum("val_loss" in row and (row["iter"] > done or not done) for row in run(tokens, **usual))
    counted = pauses.count(settings.read(flags(**SMALL | usual))[0], done, usual["max_iters"], step, evaluation)
    assert counted == (evaluations, len(saves))


@pytest.mark.parametrize(("config", "machine"), [("7b", "H100"), ("72b", "H200"), ("120b", "H200")])
def test_a_config_saves_once_early_and_then_at_its_evaluations(config, machine, capsys):
    train.main([f"configure/gpt{config}.py", *flags(dry_run=True, machine=machine, host_memory_gb=1500)])
    plan = " ".join(capsys.readouterr().out.split())
    assert "41 evaluations and 41 saves" in plan
    assert f"--tokenizer={'gpt2' if config == '120b' else 'Qwen/Qwen2.5-7B'} " in plan


def test_a_result_says_where_it_came_from(tokens, monkeypatch):
    Path("code").mkdir()
    git = ["git", "-C", "code", "-c", "user.name=n", "-c", "user.email=n@example.com"]
    for words in (["init", "-q"], ["commit", "-q", "--allow-empty", "-m", "first"]):
        subprocess.run([*git, *words], check=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    monkeypatch.setattr(provenance, "_PROJECT", Path("code").absolute())
    run(tokens, max_iters=3)
    Path("code/edit.py").touch()
    run(tokens)
    record = json.loads(Path("out/run_settings.json").read_text())
    starts = [(start["iter"], start["git_commit"], start["git_changed"]) for start in record["starts"]]
    assert starts == [(0, commit, False), (3, commit, True)] and record["settings"]["max_iters"] == 6
    bench.main(["predict", "configure/gpt124m.py", "--json=figures.json"])
    figures = json.loads(Path("figures.json").read_text())
    assert (
        figures["provenance"] | {"iter": 3} == record["starts"][1]
        and figures["provenance"]["torch"] == torch.__version__
    )
    assert figures["mfu"] == pytest.approx(figures["tflops"] / 989)


@pytest.mark.slow
def test_the_small_study_in_the_docs():
    (commands,) = re.findall(r"(?s)## A small study.*?```sh\n(.*?)```", (ROOT / "docs/pretraining.md").read_text())
    for name in ("train.py", "runs"):
        Path(name).symlink_to(ROOT / name)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    subprocess.run([shutil.which("bash"), "-ec", commands], check=True, env=environment)
    for n in (10, 30):
        rates = log(f"out-cool{n}", "lr")
        assert rates[59] == rates[60] == 3e-3 and rates[-1] == pytest.approx(3e-4 + 2.7e-3 / n)
        assert log(f"out-cool{n}", "val_loss")[-1] < log("out-trunk", "val_loss")[-1]
    assert max(plot._curves(Path("out-cool30"), "tokens")["val_loss"]) == 90 * 1024 and Path("cooldowns.png").exists()
