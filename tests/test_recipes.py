"""The recipes of docs/hacking.md, applied as printed to a copy of the source."""

import math
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from helpers import ROOT, SMALL, finish, flags, log, run, saved, start

import gradcheck
import replay
from data import loader
from refusal import Refusal

DIFFS = re.findall(r"```diff\n--- (\S+)\n(.*?)```", (ROOT / "docs/hacking.md").read_text(), re.DOTALL)
SETTING, FIGURE, MLP, LION, Z_LOSS, AUXILIARY, *FAMILY = DIFFS


def fork(*diffs):
    shutil.copytree(ROOT, "fork", ignore=shutil.ignore_patterns(".*", "tests", "docs", "*.bin", "out", "out-*"))
    for name, diff in diffs:
        path = Path("fork", name)
        text = path.read_text() if path.exists() else ""
        for hunk in diff.split("@@\n"):
            old, new = ("\n".join(line[1:] for line in hunk.splitlines() if line[0] != other) for other in "+-")
            assert text.count(old) == 1
            text = text.replace(old, new)
        path.write_text(text)


def in_fork(script, *words):
    code, out, err = finish(start(Path("fork", script).absolute(), *words))
    assert code == 0, err
    return out


def test_a_different_mlp_in_every_second_block(tokens):
    fork(MLP)
    assert "37 gradients agree" in in_fork("gradcheck.py", "--device=cpu")  # 39, less two gates
    in_fork("train.py", *flags(**SMALL, dataset=tokens))
    index = Path("out/latest/model.safetensors.index.json").read_text()
    assert "0.mlp.gate_proj" in index and "1.mlp.gate_proj" not in index


def test_a_new_setting_survives_resuming_and_sampling_and_a_figure_takes_a_line(tokens):
    fork(SETTING, FIGURE)
    usual = flags(**SMALL, dataset=tokens)
    in_fork("train.py", *usual, "--logit_cap=0.001", "--max_iters=3")
    in_fork("train.py", "--init_from=resume", "--max_iters=6")
    assert log(key="loss") == pytest.approx([math.log(256)] * 6, abs=0.002)  # so the cap acts throughout
    last = log()[-2]
    assert math.hypot(*last["grad_norms"].values()) == pytest.approx(last["grad_norm"]) and len(last["grad_norms"]) == 4
    assert len(set(in_fork("sample.py", "--tokenizer=bytes", "--temperature=0.01", "--top_k=0"))) > 60
    assert "logit_cap=0.001" in finish(start(Path("fork/train.py").absolute(), *usual))[2]
    with pytest.raises(Refusal, match="a fork whose model has the field logit_cap"):
        run(tokens)


def test_an_auxiliary_loss_from_a_block(tokens):
    fork(AUXILIARY)
    assert in_fork("gradcheck.py", "--device=cpu").startswith("ok")
    in_fork("train.py", *flags(**SMALL, dataset=tokens))
    run(tokens, "plain")
    assert log(key="attention_size")[0] > 0 and log(key="loss")[0] == log("plain", "loss")[0]
    assert log(key="grad_norm")[0] != pytest.approx(log("plain", "grad_norm")[0], rel=1e-4)


def test_a_new_family(tokens):
    fork(*FAMILY)
    sizes = dict(vocab_size=256, hidden_size=32, intermediate_size=48, num_hidden_layers=4, num_attention_heads=4)
    config = transformers.SmolLM3Config(**sizes, pad_token_id=None, initializer_range=0.3)
    (theirs := transformers.SmolLM3ForCausalLM(config)).save_pretrained("source")
    in_fork("train.py", *flags(**SMALL, dataset=tokens, init_from="source"))
    (batch,) = loader.Dataset(str(tokens)).split("train", 16, 256).take(0, 2, 1337).batches(2)
    loss = torch.nn.functional.cross_entropy(theirs(batch.x).logits.flatten(0, 1), batch.y.flatten())
    assert log(key="loss")[0] == pytest.approx(loss.item(), rel=1e-5)
    assert type(transformers.AutoModelForCausalLM.from_pretrained("out/latest")) is type(theirs)


def test_lion(tokens):
    fork(LION)
    once = dict(decay_lr=False, learning_rate=0.01, weight_decay=0, grad_clip=0, max_iters=1)
    run(tokens, "start", **once | dict(max_iters=0))
    in_fork("train.py", *flags(**SMALL | once, dataset=tokens))
    before, after = saved("start/latest"), saved("out/latest")
    for name in (name.removesuffix(" m") for name in after if name.endswith(" m")):
        expected = before[f"{name} weight"] - 0.01 * after[f"{name} m"].sign()
        torch.testing.assert_close(after[f"{name} weight"], expected, rtol=0, atol=1e-7)
        assert after[f"{name} m"].any() and not after[f"{name} v"].any()


def test_an_extra_loss_term(tokens):
    fork(Z_LOSS)
    assert in_fork("gradcheck.py", "--device=cpu").startswith("ok")
    in_fork("train.py", *flags(**SMALL, dataset=tokens))
    run(tokens, "plain")
    assert log(key="loss")[0] - log("plain", "loss")[0] == pytest.approx(1e-4 * 5.545**2, rel=0.02)  # ln 256


def test_gradcheck_fails_when_recompute_draws_other_random_numbers(monkeypatch):
    monkeypatch.setattr(replay, "reseed", lambda *_: None)
    with pytest.raises(SystemExit, match="FAILED"):
        gradcheck.main(["--dropout=0.3", "--device=cpu"])
