"""The recipes of docs/hacking.md, applied as printed to a copy of the source."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from helpers import ROOT, SMALL, finish, flags, log, run, saved, start

import gradcheck
import replay

MLP, LION, Z_LOSS = re.findall(r"```diff\n--- (\S+)\n(.*?)```", (ROOT / "docs/hacking.md").read_text(), re.DOTALL)


def fork(name, diff):
    shutil.copytree(
        ROOT, "fork", ignore=shutil.ignore_patterns(".*", "tests", "docs", "*.bin", "step-*", "latest", "best")
    )
    text = Path("fork", name).read_text()
    for hunk in diff.split("@@\n"):
        old, new = ("\n".join(line[1:] for line in hunk.splitlines() if line[0] != other) for other in "+-")
        assert text.count(old) == 1
        text = text.replace(old, new)
    Path("fork", name).write_text(text)


def in_fork(script, *words):
    code, out, err = finish(start(Path("fork", script).absolute(), *words))
    assert code == 0, err
    return out


def test_a_different_mlp_in_every_second_block(tokens):
    fork(*MLP)
    assert "37 gradients agree" in in_fork("gradcheck.py", "--device=cpu")  # 39, less two gates
    in_fork("train.py", *flags(**SMALL, dataset=tokens))
    index = Path("out/latest/model.safetensors.index.json").read_text()
    assert "0.mlp.gate_proj" in index and "1.mlp.gate_proj" not in index


def test_lion(tokens):
    fork(*LION)
    once = dict(decay_lr=False, learning_rate=0.01, weight_decay=0, grad_clip=0, max_iters=1)
    run(tokens, "start", **once | dict(max_iters=0))
    in_fork("train.py", *flags(**SMALL | once, dataset=tokens))
    before, after = saved("start/latest"), saved("out/latest")
    for name in (name.removesuffix(" m") for name in after if name.endswith(" m")):
        expected = before[f"{name} weight"] - 0.01 * after[f"{name} m"].sign()
        torch.testing.assert_close(after[f"{name} weight"], expected, rtol=0, atol=1e-7)
        assert after[f"{name} m"].any() and not after[f"{name} v"].any()


def test_an_extra_loss_term(tokens):
    fork(*Z_LOSS)
    assert in_fork("gradcheck.py", "--device=cpu").startswith("ok")
    in_fork("train.py", *flags(**SMALL, dataset=tokens))
    run(tokens, "plain")
    assert log(key="loss")[0] - log("plain", "loss")[0] == pytest.approx(1e-4 * 5.545**2, rel=0.02)  # ln 256


def test_gradcheck_fails_when_recompute_draws_other_random_numbers(monkeypatch):
    monkeypatch.setattr(replay, "reseed", lambda *_: None)
    with pytest.raises(SystemExit, match="FAILED"):
        gradcheck.main(["--dropout=0.3", "--device=cpu"])
