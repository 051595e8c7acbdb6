"""Ordinary accidents: after each of them the model is still there, and a run continues as itself or not at all."""

import contextlib
import errno
import itertools
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    ROOT,
    SMALL,
    TEXT,
    assert_near,
    assert_same,
    finish,
    flags,
    heed_ctrl_c,
    log,
    run,
    saved,
    start,
    wait_for_steps,
)

import sample
import train
from benchmarks.reference import tensors
from checkpoint import checksums, save
from checkpoint.folder import INDEX, open_folder
from checkpoint.outdir import OutDir
from common.errors import Refusal
from data import prepare
from engine.ranks import Ranks
from runs.report import Report
from runs.run import Run


class Killed(BaseException):
    pass


def step_of(link="out/latest"):
    return int(Path(link).resolve().name.split("-")[1])


def contents(folder="out"):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def before_step(monkeypatch, n, accident):
    real = train.train_step
    monkeypatch.setattr(train, "train_step", lambda *args: (args[4] == n - 1 and accident(), real(*args))[1])


def kill():
    raise Killed


@pytest.mark.parametrize("rate", [30, 1e6, 1e30])
@pytest.mark.parametrize("more", [{}, dict(eval_iters=0, max_iters=4), dict(eval_iters=0, save_minutes=1e-9)])
def test_a_run_that_diverges_keeps_its_healthy_checkpoint(rate, more, tokens, capsys):
    whole = run(tokens, "whole", max_iters=3)
    run(tokens, max_iters=3)
    with contextlib.suppress(Refusal):  # if not even the weights are finite
        run(tokens, **dict(learning_rate=rate, grad_clip=0, max_iters=9) | more)
    assert_same(saved("out/latest"), saved("whole/latest"))
    train.main(re.search("diverged.*python train.py(.*)", capsys.readouterr().err)[1].split())
    assert log() == whole


def test_a_diverged_model_is_set_aside_and_a_slow_decline_does_not_pass(tokens, capsys):
    with pytest.raises(Refusal, match="has ended diverged"):
        run(tokens, learning_rate=12, warmup_iters=60, max_iters=40, eval_interval=1)
    assert "warning: the run has diverged" in capsys.readouterr().err
    assert log(key="val_loss")[step_of()] < 8 and step_of("out/diverged") == 40
    assert run(tokens, "look", init_from="out/diverged", eval_only=True)[0]["val_loss"] == log(key="val_loss")[-1]


def test_a_state_that_could_not_be_loaded_is_never_saved(tokens, monkeypatch):
    run(tokens, max_iters=3)
    before, real = saved("out/latest"), save.write

    def with_an_overflowed_moment(folder, states, *rest):
        next(states["block1"].windows(write=True))[1].v[5] = np.inf
        real(folder, states, *rest)

    monkeypatch.setattr(save, "write", with_an_overflowed_moment)
    with pytest.raises(Refusal, match=r"\.v holds a non-finite value"):
        run(tokens)
    assert_same(saved("out/latest"), before)
    assert len(list(Path("out").glob("step-*"))) == 1


def test_an_overfitting_run_gets_its_final_save(tokens):
    np.random.default_rng(0).integers(128, 256, 99, dtype=np.uint16).tofile(tokens / "val.bin")
    run(tokens, learning_rate=0.03, decay_lr=False, max_iters=60, eval_interval=20)
    assert log(key="val_loss")[-1] > log(key="val_loss")[0] + 2 and step_of() == 60


@pytest.mark.parametrize("accident", ["kill", "wandb"])
def test_overwrite_keeps_the_source_until_it_is_replaced(accident, tokens, monkeypatch):
    whole = run(tokens, "whole")
    run(tokens, max_iters=3)
    with monkeypatch.context() as patch, pytest.raises(Killed):
        before_step(patch, 2, kill)
        patch.setattr(Report, "_start_wandb", lambda _: kill())
        run(tokens, init_from="out/latest", overwrite=True, wandb_log=accident == "wandb")
    assert run(tokens) == whole
    assert len(run(tokens, init_from="out/latest", overwrite=True, max_iters=1)) == 3
    assert {path.name[:6] for path in Path("out").iterdir()} == {".lock", "latest", "log.js", "run_se", "step-1"}


def test_a_copy_that_skipped_the_links_resumes(tokens, capsys):
    settings = dict(always_save_checkpoint=False, keep_checkpoints=2)
    whole = run(tokens, "whole", **settings)
    run(tokens, "first", max_iters=3, **settings)
    shutil.copytree("first", "out", ignore=shutil.ignore_patterns("latest", "best"))
    sample.main(["--tokenizer=bytes", "--max_new_tokens=1", "--device=cpu"])
    assert run(tokens, **settings) == whole and "at step 3" in capsys.readouterr().out


def test_such_a_copy_of_the_first_release_is_refused_and_kept(tokens):
    shutil.copytree(ROOT / "tests/stored/format1/checkpoint", "out/step-3-0123abcd")
    before = contents()
    with pytest.raises(Refusal, match="ln -sfn step-3-0123abcd out/latest"):
        run(tokens)
    assert contents() == before


def test_a_file_system_without_links_is_refused_before_training(tokens, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "symlink", refuse)
    with pytest.raises(Refusal, match="cannot hold symbolic links"):
        run(tokens)
    assert not Path("out/log.jsonl").exists() and run(tokens, save=False)


@pytest.mark.parametrize("accident", ["Ctrl-C through tee", "head", "full disk", "SIGHUP"])
@pytest.mark.slow
@pytest.mark.every_other
def test_losing_the_terminal_loses_no_model(accident, tokens):
    steps = 4 if accident == "full disk" else 10**6
    words = flags(**SMALL | dict(max_iters=steps, eval_iters=0, log_interval=1), dataset=tokens)
    with open("/dev/full", "w") as full:
        output = full if accident == "full disk" else subprocess.PIPE
        process = subprocess.Popen(
            [sys.executable, ROOT / "train.py", *words], stdout=output, stderr=output, preexec_fn=heed_ctrl_c
        )
    if accident != "full disk":
        wait_for_steps(process, 2)
        process.send_signal(signal.SIGSTOP)  # so that the signal and the closed pipe come at once
        process.stdout.close()
        process.stderr.close()
        if accident != "head":
            process.send_signal(signal.SIGHUP if accident == "SIGHUP" else signal.SIGINT)
        process.send_signal(signal.SIGCONT)
    code = {"Ctrl-C through tee": 130, "head": 141, "full disk": 0, "SIGHUP": 129}[accident]
    assert process.wait(100) == code and step_of() == len(log()) and saved("out/latest")


def test_resume_alone_has_the_runs_own_settings(tokens, monkeypatch):
    own = dict(learning_rate=1e-4, dropout=0.1, seed=5, grad_clip=0.2, clip_mode="running")
    whole = run(tokens, "whole", **own, max_iters=8)
    with monkeypatch.context() as patch, pytest.raises(Killed):
        before_step(patch, 5, kill)
        run("tokens", **own)
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    train.main(["--init_from=resume", "--out_dir=../out"])
    assert len(log("../out", "loss")) == 6
    train.main(["--init_from=resume", "--out_dir=../out", "--max_iters=8", "--state_dir=scratch"])
    assert log("../out") == whole


def test_a_checkpoint_that_recorded_no_settings_needs_them_again():
    shutil.copytree(ROOT / "tests/stored/format1/checkpoint", "out/latest")
    with pytest.raises(Refusal, match="recorded no settings.*--dataset and --learning_rate"):
        train.main(["--init_from=resume"])
    run(ROOT / "tests/stored/format1/data", init_from="resume", max_iters=4, **dict.fromkeys(["vocab_size"]),
        n_layer=1, n_embd=4, n_head=1, block_size=64, learning_rate=1e-3)  # fmt: skip
    assert len(list(Path("out").glob("step-*"))) == 1


def test_new_data_under_the_same_name(tokens, capsys):
    run(tokens, max_iters=3)
    ids = np.fromfile(tokens / "train.bin", np.uint16)
    ids[700] += 1
    ids.tofile(tokens / "train.bin")
    before = contents()
    for steps in (3, 6):
        with pytest.raises(Refusal, match="data set .*tokens is not.*--overwrite=True.*--init_from=resume"):
            run(tokens, max_iters=steps)
    with pytest.raises(Refusal, match="max_iters above 3"):
        train.main(["--init_from=resume"])
    assert contents() == before
    run(tokens, init_from="resume", max_iters=5)
    assert "from its start" in capsys.readouterr().err
    assert open_folder("out/latest").state["progress"]["rows"] == 4


@pytest.mark.parametrize(
    ("more", "steps"), [(dict(batch_size=3), 31), (dict(batch_size=93), 1), (dict(block_size=8), 7)]
)
def test_epochs_count_sequences_across_a_change_of_size(more, steps, tokens):
    run(tokens, epochs=1, batch_size=31, eval_iters=0)  # there are 93 sequences of 16 tokens, or 187 of 8
    run(tokens, **dict(epochs=2, batch_size=31, eval_iters=0) | more)
    assert len(log()) == 3 + steps


@pytest.mark.parametrize("damage", ["zeroed", "flipped"])
@pytest.mark.parametrize(
    "name", ["model-block1.safetensors", "optimizer/head.state", "optimizer/state.json", "config.json"]
)
def test_a_damaged_file_is_named_and_the_weights_can_still_be_taken(name, damage, tokens):
    run(tokens, max_iters=3, dtype="bfloat16")
    weights = {name: t for name, t in saved("out/latest").items() if name.endswith("weight")}
    content = bytearray((path := Path("out/latest", name)).read_bytes())
    at = content.index(b"1e-05" if name == "config.json" else b"16,") if name.endswith("json") else len(content) - 600
    content[at : at + 512] = bytes(512) if damage == "zeroed" else bytes([content[at] ^ 2]) + content[at + 1 : at + 512]
    path.write_bytes(content)
    before = contents()
    with pytest.raises(Refusal, match=name):
        run(tokens, dtype="bfloat16")
    assert contents() == before
    if name != "config.json":
        if name.startswith("model"):
            with pytest.raises(Refusal, match="move out/latest/optimizer away"):
                run(tokens, "rescued", init_from="out/latest", max_iters=0)
            Path("out/latest/optimizer").rename("optimizer")
        run(tokens, "rescued", init_from="out/latest", max_iters=0)
        if name.startswith("optimizer"):
            assert_near({name: saved("rescued/latest")[name] for name in weights}, weights, 2**-8)


def test_checksums_add_up_over_any_cut_and_notice_any_bit_and_any_move():
    def checksum(bits, cuts=()):
        tally, edges = checksums.Tally(), [0, *cuts, len(bits)]
        for a, b in zip(edges, edges[1:]):
            tally.add("t", bits[a:b], a)
        return tally.totals(Ranks())

    for dtype in (np.uint16, np.uint32):
        bits = np.random.default_rng(0).integers(np.iinfo(dtype).max, size=9001, dtype=dtype)
        assert checksum(bits) == checksum(bits, [128]) == checksum(bits, [128, 2048, 4224, 8960])
        assert checksum(np.concatenate([bits[2048:4096], bits[:2048], bits[4096:]])) != checksum(bits)
        for place, bit in itertools.product([0, 1, 2, 3, 4095, 9000], range(8 * bits.itemsize)):
            changed = bits.copy()
            changed[place] ^= 1 << bit
            assert checksum(changed) != checksum(bits)


@pytest.mark.parametrize("theirs", ["meta.json", "tokenizer/tokenizer.json", "train.bin", "later"])
def test_prepare_leaves_the_users_own_files_alone(theirs):
    Path("a.txt").write_text(TEXT)
    words = ["a.txt", "--out=set", "--tokenizer=bytes"]
    if theirs == "later":
        prepare.main(words)
        theirs = "tokenizer/notes.txt"
    Path("set", theirs).parent.mkdir(parents=True, exist_ok=True)
    Path("set", theirs).write_text('{"format": 1}')
    before = contents("set")
    with pytest.raises(Refusal, match=f"set/{theirs.split('/')[0]}.* is in the way"):
        prepare.main(words)
    assert contents("set") == before


@pytest.mark.parametrize("rest", ["", "\n"])
def test_half_a_line_in_the_log_costs_no_other(rest, tokens):
    whole = run(tokens, "whole")
    run(tokens, max_iters=3)
    lines = Path("out/log.jsonl").read_text().splitlines(keepends=True)
    Path("out/log.jsonl").write_text("".join([lines[0], lines[1][:20] + rest, *lines[2:]]))
    assert run(tokens) == [whole[0], *whole[2:]]


@pytest.mark.parametrize(("owner", "name"), [(Run, "validate"), (save, "write")])
def test_sigterm_in_an_evaluation_or_a_save_saves_once_and_stops(owner, name, tokens, monkeypatch, capsys):
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: (log() and os.kill(os.getpid(), signal.SIGTERM), real(*args))[1])
    with pytest.raises(SystemExit, match="143"):
        run(tokens)
    assert capsys.readouterr().out.count("saved step") == 1 and len(log(key="loss")) == step_of() == 3


def test_older_weights_stay_as_asked(tokens, capsys):
    run(tokens, keep_checkpoints=3, eval_interval=1)
    folders = sorted(Path("out").glob("step-*"))
    assert [(step_of(folder), (folder / "optimizer").exists()) for folder in folders] == [(4, 0), (5, 0), (6, 1)]
    assert run(tokens, "look", init_from=folders[0], eval_only=True)[0]["val_loss"] == log(key="val_loss")[4]
    assert re.search(r"disk +0\.5 MB", capsys.readouterr().out)  # 14,416 parameters x (12 + 12 + 4 + 4) bytes


def test_weights_alone_are_small_and_cannot_be_resumed(tokens, capsys):
    rows = run(tokens, save_optimizer=False)
    assert re.search(r"disk +0\.1 MB", capsys.readouterr().out) and not Path("out/latest/optimizer").exists()
    run(tokens, eval_only=True)
    assert json.loads(Path("out/evaluations.jsonl").read_text())["val_loss"] == rows[-1]["val_loss"]
    with pytest.raises(Refusal, match="cannot be resumed"):
        run(tokens, max_iters=9)


@pytest.mark.parametrize("file", ["../other/model.safetensors", "/etc/hostname"])
def test_an_index_may_not_lead_out_of_its_folder(file, tokens):
    run(tokens, max_iters=0)
    index = json.loads((path := Path("out/latest", INDEX)).read_text())
    path.write_text(json.dumps(index | {"weight_map": index["weight_map"] | {"lm_head.weight": file}}))
    with pytest.raises(Refusal, match="outside the model's folder"):
        run(tokens, "new", init_from="out/latest")


@pytest.mark.parametrize("taken", [False, True])
def test_an_out_dir_that_vanishes_is_noticed(taken, tokens, monkeypatch, capsys):
    def vanish():
        shutil.rmtree("out")
        if taken:
            Path("out").mkdir()
            Path("out/.lock").touch()

    whole = run(tokens, "whole")
    before_step(monkeypatch, 5, vanish)
    train.main(flags(**SMALL, dataset=tokens))
    (out,) = Path().glob("out-*" if taken else "out")
    assert "has vanished" in capsys.readouterr().err and log(out) == whole
    assert_same(saved(out / "latest"), saved("whole/latest"))


def test_ctrl_c_while_torch_is_imported_shows_no_traceback():
    process = start("train.py", "--max_iters=1")
    while "libtorch" not in Path(f"/proc/{process.pid}/maps").read_text():
        time.sleep(0.005)
    process.send_signal(signal.SIGINT)
    assert finish(process) == (130, "", "interrupted\n")


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.every_other
def test_no_sequence_of_accidents_loses_the_last_checkpoint_that_was_reported(seed, tokens, monkeypatch):
    """A kill is an exception from which no clean-up follows, as every later change to the disk raises it again."""
    chance, reported, real_save = random.Random(seed), [], OutDir.save

    def noting_save(out, states, *args, **kwargs):
        attempt.append(tensors(states))
        message = real_save(out, states, *args, **kwargs)
        if message.startswith("saved"):
            assert accident != "divergence" or args[0].iter == began_at
            reported.append(attempt.pop())
        return message

    def failing(call, countdown, error):
        def changed(*args, **kwargs):
            countdown[0] -= 1
            if countdown[0] == 0 or (countdown[0] < 0 and error is Killed):
                raise error
            return call(*args, **kwargs)

        return changed

    monkeypatch.setattr(OutDir, "save", noting_save)
    for _ in range(14):
        accident, attempt = chance.choice(["none", "kill", "kill", "failed write", "divergence", "links lost"]), []
        newest = OutDir("out", Ranks()).newest()
        overwrite = chance.random() < 0.3 and accident != "divergence"
        began_at = open_folder(str(newest)).state["progress"]["iter"] if newest and not overwrite else 0
        settings = dict(max_iters=began_at + 4, eval_interval=2, n_layer=1, overwrite=overwrite)
        settings |= dict(learning_rate=3e-3, grad_clip=1)
        settings |= dict(always_save_checkpoint=chance.random() < 0.7, keep_checkpoints=chance.randint(1, 2))
        settings |= dict(keep_optimizers=chance.randint(1, 2))
        with monkeypatch.context() as patch:
            if accident in ("kill", "failed write"):
                error = Killed if accident == "kill" else OSError(errno.ENOSPC, "No space left on device")
                names = ["fsync", "rename", "replace", "unlink", "symlink", "rmdir", "mkdir"]
                countdown = [chance.randint(1, 70)]
                for name in names + ["pwritev"] * (chance.random() < 0.3):
                    patch.setattr(os, name, failing(getattr(os, name), countdown, error))
            if accident == "divergence":
                settings |= dict(learning_rate=chance.choice([30, 1e6]), grad_clip=0)
            with contextlib.suppress(*{"none": (), "links lost": ()}.get(accident, (Killed, Refusal, OSError))):
                train.main(flags(**SMALL | settings, dataset=tokens))
        if accident == "links lost":
            for link in filter(Path.is_symlink, Path("out").iterdir()):
                link.unlink()
        if reported:
            found = saved(OutDir("out", Ranks()).newest())
            candidates = [reported[-1], *attempt * (accident != "divergence")]  # it may be whole, and not yet reported
            (reported[-1], *_) = (c for c in candidates if all(found[f"{n} weight"].equal(t) for n, t in c.items()))
    assert len(reported) > 5
