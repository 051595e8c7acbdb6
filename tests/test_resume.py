"""Checkpoints: a run that is stopped, killed or refused loses nothing."""

import errno
import json
import os
import shutil
import signal
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import ROOT, SMALL, assert_same, finish, flags, log, run, saved, start, wait_for_steps

import train
from checkpoint.folder import STATE, open_folder
from common import fingerprint
from common.errors import Refusal
from engine import disk
from engine.device import host_empty

RICH = dict(dropout=0.1, grad_clip=0.2, tie_embeddings=True, gradient_accumulation_steps=2)
KILLER = """
import os, sys
sys.path.insert(0, {root!r})
import {module} as module, train
real, calls = module.{name}, []
def deadly(*args, **kwargs):
    calls.append(1)
    if len(calls) == {count}:
        os.kill(os.getpid(), 9)
    return real(*args, **kwargs)
module.{name} = deadly
train.main(sys.argv[1:])
"""


@pytest.mark.parametrize(
    "more",
    [
        dict(clip_mode="global", dtype="bfloat16"),
        dict(clip_mode="running"),
        dict(clip_mode="running", state_dir="scratch", dtype="bfloat16"),
        dict(n_layer=4, tile_size=8, gpu_memory_gb=0.00016),
    ],
)
def test_a_resumed_run_equals_an_uninterrupted_one(more, tokens, capsys):
    whole = run(tokens, "whole", **RICH, **more)
    run(tokens, max_iters=3, **RICH, **more)
    assert run(tokens, **RICH, **more) == whole == run(tokens, **RICH, **more)
    assert_same(saved("out/latest"), saved("whole/latest"))
    out = capsys.readouterr().out
    assert "resuming from out/latest at step 3" in out and ("spilled" in out) == ("gpu_memory_gb" in more)


@pytest.mark.parametrize(
    ("clip_mode", "module", "name", "count"),
    [
        ("global", "cpu_adam", "update", 14),  # in the middle of a step's updates
        ("running", "os", "pwritev", 100),  # in the middle of the second save
        ("global", "os", "replace", 2),  # it is whole, and nothing points at it yet
        ("running", "os", "unlink", 9),  # while the older one is being removed
    ],
)
@pytest.mark.slow
@pytest.mark.every_other
def test_sigkill_at_any_moment(clip_mode, module, name, count, tokens):
    settings = (
        RICH | dict(clip_mode=clip_mode, eval_interval=2) | ({"state_dir": "scratch"} if name == "pwritev" else {})
    )
    whole = run(tokens, "whole", **settings)
    (script := Path("killer.py").absolute()).write_text(
        KILLER.format(root=str(ROOT), module=module, name=name, count=count)
    )
    assert finish(start(script, *flags(**SMALL | settings, dataset=tokens)))[0] == -signal.SIGKILL
    assert Path("out/latest/config.json").exists() and log(key="iter")[-1] < 6
    assert run(tokens, **settings) == whole
    assert_same(saved("out/latest"), saved("whole/latest"))
    assert len(list(Path("out").glob("step-*"))) == 1 and not list(Path("scratch").glob("*"))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_saves_and_stops(number, tokens, monkeypatch):
    whole, real = run(tokens, "whole"), train.train_step

    def step(*args):
        if args[4] == 2:
            os.kill(os.getpid(), number)
        return real(*args)

    monkeypatch.setattr(train, "train_step", step)
    with pytest.raises(SystemExit, match=str(128 + number)):
        run(tokens)
    assert os.readlink("out/latest").startswith("step-3-")
    assert run(tokens) == whole


def test_a_second_run_is_refused_and_a_second_ctrl_c_quits_at_once(tokens):
    script = Path("slow.py").absolute()
    script.write_text(
        f"import sys, time\nsys.path.insert(0, {str(ROOT)!r})\nimport train\nfrom checkpoint import save\n"
        "save.write = lambda *_: print('saving', file=sys.stderr) or time.sleep(600)\ntrain.main(sys.argv[1:])"
    )
    process = start(script, *flags(**SMALL | dict(max_iters=10**6, eval_iters=0), dataset=tokens))
    wait_for_steps(process, 2)
    with pytest.raises(Refusal, match="another run is using"):
        run(tokens)
    process.send_signal(signal.SIGINT)
    assert "saving\n" in iter(process.stderr.readline, "")
    process.send_signal(signal.SIGINT)
    assert finish(process)[0] == 130


def test_timed_saves(tokens, capsys):
    run(tokens, save_minutes=1e-9, eval_iters=0)
    assert capsys.readouterr().out.count("saved step") == 6


def test_a_checkpoint_opens_under_the_other_dtype(tokens):
    for ours, other in (("float32", "bfloat16"), ("bfloat16", "float32")):
        run(tokens, ours, dtype=ours, max_iters=3)
        assert_same(saved(f"{ours}/latest", torch.bfloat16), saved(f"{ours}/latest", torch.float32))
        run(tokens, ours, dtype=other)
        assert open_folder(f"{ours}/latest").config["torch_dtype"] == other
    assert log("float32", "loss") == pytest.approx(log("bfloat16", "loss"), abs=0.01)


def test_the_best_weights_stay(tokens):
    np.array([*b"The keeper", *[200] * 7] * 9, np.uint16).tofile(
        tokens / "val.bin"
    )  # it learns some, and then overfits
    run(tokens, always_save_checkpoint=False, max_iters=3)
    run(tokens, always_save_checkpoint=False, max_iters=9, min_lr=0.1)
    losses = log(key="val_loss")
    assert min(losses) == losses[2] and os.readlink("out/best").startswith("step-6-")
    (line,) = run(tokens, "check", init_from="out/best", eval_only=True)
    assert (line["iter"], line["val_loss"]) == (6, losses[2])
    assert os.readlink("out/latest").startswith("step-9-")


def test_a_failed_save_leaves_the_last_one_and_training_goes_on(tokens, monkeypatch, capsys):
    run(tokens, max_iters=3)
    before = saved("out/latest")

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "pwritev", full)
    with pytest.raises(Refusal, match="step 8 could not be saved"):
        run(tokens, max_iters=8)
    assert "warning: step 6 could not be saved" in capsys.readouterr().err
    assert_same(saved("out/latest"), before)
    assert len(list(Path("out").glob("step-*"))) == 1


@pytest.mark.parametrize(("more", "message"), [({}, "too little disk"), (dict(save=False, state_dir="s"), "too full")])
def test_too_little_disk_is_reported_before_training(more, message, tokens, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(Refusal, match=message):
        run(tokens, grad_clip=0, **more)
    assert not Path("out/log.jsonl").exists()


def test_overwrite_removes_only_what_nanomega_wrote(tokens):
    run(tokens)
    shutil.copytree("out/latest", "out/step-6-keep")
    theirs = [Path("out/notes.txt"), Path("out/latest/README.md").resolve()]
    for path in theirs:
        path.write_text("mine")
    with pytest.raises(Refusal, match="no data set"):
        run("nowhere", overwrite=True)
    assert saved("out/latest")
    assert len(run(tokens, overwrite=True, n_layer=1, max_iters=1)) == 3
    assert all(path.read_text() == "mine" for path in theirs) and saved("out/step-6-keep")
    assert list(theirs[1].parent.iterdir()) == [theirs[1]]


def test_a_copy_without_links_resumes(tokens):
    whole = run(tokens, "whole")
    run(tokens, "first", max_iters=3)
    shutil.copytree("first", "out", symlinks=False)
    assert run(tokens) == whole


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (dict(n_layer=3), "n_layer=2, but the settings say 3"),
        (dict(init_from="resume", n_embd=32), "n_embd=16, but the settings say 32"),
        (dict(init_from="other/model"), "began with init_from=scratch"),
        ("format", "format version 2"),
        ("missing", "block1.state is missing"),
    ],
)
def test_a_checkpoint_that_does_not_match_is_refused(more, message, tokens):
    before = run(tokens, max_iters=3)
    if more == "format":
        (path := Path("out/latest", STATE)).write_text(json.dumps(json.loads(path.read_text()) | {"format": 2}))
    if more == "missing":
        Path("out/latest/optimizer/block1.state").unlink()
    with pytest.raises(Refusal, match=message):
        run(tokens, **more if isinstance(more, dict) else {})
    assert log() == before


def test_a_recorded_setting_that_this_code_lacks_is_refused_by_name(tokens):
    before = run(tokens, max_iters=3)
    state = json.loads((path := Path("out/latest", STATE)).read_text())
    state["settings"]["label_smoothing"] = 0.1
    path.write_text(json.dumps(state | {"checksum": fingerprint.of_record(state)}))
    message = "saved with the setting label_smoothing, which this nanomega does not have"
    with pytest.raises(Refusal, match=message):
        train.main(["--init_from=resume", "--max_iters=6"])
    with pytest.raises(Refusal, match=message):
        run(tokens)
    assert log() == before


def test_the_stored_checkpoint_and_data_set_of_format_1_keep_opening():
    """They were written by a bfloat16 run of three steps; expected.json is how that run went on."""
    stored = ROOT / "tests/stored/format1"
    shutil.copytree(stored / "checkpoint", "out/latest")
    expected = json.loads((stored / "expected.json").read_text())
    sums = {name: t.double().sum().item() for name, t in saved("out/latest").items()}
    assert sums == pytest.approx(expected["sums"], rel=1e-12)
    train.main([*expected["settings"], f"--dataset={stored / 'data'}"])
    assert log(key="loss") == pytest.approx(expected["losses"], rel=1e-5)


@pytest.mark.parametrize(
    ("name", "losses"),
    [
        ("recorded", [3.977613647778829, 3.7742022346047794, 3.6440094189766126]),
        ("adapter", [4.91742726167043, 4.908994786879596, 4.926836918561887]),
    ],
)
def test_stored_checkpoints_with_settings_and_checksums_keep_opening(name, losses, capsys):
    """Both began from the stored checkpoint above, one with its MLP frozen. The losses are how those runs went on."""
    stored = ROOT / "tests/stored/format1"
    shutil.copytree(stored / "checkpoint", "base")
    shutil.copytree(stored / name, "out/latest")
    train.main(["--init_from=resume", f"--dataset={stored / 'data'}", "--max_iters=6", "--dtype=float32"])
    assert log(key="loss") == pytest.approx(losses, rel=1e-5) and not capsys.readouterr().err


def test_reads_from_any_place_in_a_file(monkeypatch):
    monkeypatch.setattr(disk, "_BOUNCE", 8192)
    monkeypatch.setattr(disk, "_thread", threading.local())
    random = np.random.default_rng(0)
    Path("file").write_bytes(content := random.bytes(50_001))
    for at, n in [(0, 4096), (4096, 45_905), (50_000, 1), *random.integers(1, 25_000, (30, 2)).tolist()]:
        out = host_empty(n, torch.uint8).numpy()
        assert disk.read_into(out, Path("file"), at).tobytes() == content[at : at + n]
    with pytest.raises(OSError, match="ends 9 bytes early"):
        disk.read_into(np.empty(10, np.uint8), Path("file"), 50_000)
