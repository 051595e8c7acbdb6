"""The recipes of docs/hacking.md, applied as printed to a copy of the source."""

import math
import re
import shutil
from pathlib import Path

import published
import pytest
import torch
import transformers
from helpers import ROOT, SMALL, finish, flags, log, run, saved, start
from test_runs_meeting import tensor_files

from benchmarks import gradcheck
from common.errors import Refusal
from data import loader
from engine import runner
from engine.batch import Batching

DIFFS = re.findall(r"```diff\n--- (\S+)\n(.*?)```", (ROOT / "docs/hacking.md").read_text(), re.DOTALL)
(
    SETTING,
    GATE,
    GATES_RATE,
    SOME_LAYERS,
    ACCURACY,
    FIGURE,
    GEMMA,
    BUILDING_GEMMA,
    VALUE_RESIDUALS,
    MUON,
    Z_LOSS,
    AUXILIARY,
    *FAMILY,
) = DIFFS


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


@pytest.mark.parametrize(
    ("diffs", "gradients"),
    [([GEMMA, BUILDING_GEMMA], 47), ([VALUE_RESIDUALS], 39), ([MUON], 39)],
    ids=["Gemma", "value residuals", "Muon"],
)
@pytest.mark.slow
def test_a_recipe_equals_autograd_in_every_way_and_resumes_exactly(diffs, gradients, tokens):
    fork(*diffs)
    usual = flags(**SMALL | dict(n_layer=3), dataset=tokens)
    commands = [
        ["gradcheck", "--device=cpu"],
        ["train", *usual, "--out_dir=whole"],
        ["train", *usual, "--max_iters=3", "--recompute=all"],
        ["train", "--init_from=resume", "--max_iters=6"],
        ["sample", "--tokenizer=bytes", "--max_new_tokens=2"],
    ]
    script = "import sample, train\nfrom benchmarks import gradcheck\n" + "".join(
        f"{name}.main({words})\n" for name, *words in commands
    )
    Path("fork/all.py").write_text(script)
    assert f"{gradients} gradients agree with autograd when kept, recomputed and tiled" in in_fork("all.py")
    assert log() == log("whole") != run(tokens, "plain", n_layer=3) and tensor_files("out") == tensor_files("whole")
    assert ("Nanomega" in Path("out/latest/config.json").read_text()) == (MUON not in diffs)
    if GEMMA in diffs:
        with pytest.raises(Refusal, match="a fork whose model is the class Gemma"):
            run(tokens, "other", init_from="out/latest")


@pytest.mark.slow
def test_a_new_setting_survives_resuming_and_sampling_and_a_figure_takes_a_line(tokens):
    fork(SETTING, FIGURE)
    usual = flags(**SMALL, dataset=tokens)
    in_fork("train.py", *usual, "--logit_cap=0.001", "--max_iters=3")
    in_fork("train.py", "--init_from=resume", "--max_iters=6")
    assert log(key="loss") == pytest.approx([math.log(256)] * 6, abs=0.002)  # so the cap acts throughout
    last = log()[-2]
    assert math.hypot(*last["grad_norms"].values()) == pytest.approx(last["grad_norm"]) and len(last["grad_norms"]) == 4
    assert len(set(in_fork("sample.py", "--tokenizer=bytes", "--temperature=0.01", "--top_k=0"))) > 60
    with pytest.raises(ValueError, match="nanomega_llama"):
        transformers.AutoModelForCausalLM.from_pretrained("out/latest")
    assert "logit_cap=0.001" in finish(start(Path("fork/train.py").absolute(), *usual))[2]
    with pytest.raises(Refusal, match="a fork whose model has the field logit_cap"):
        run(tokens)


@pytest.mark.slow
def test_an_auxiliary_loss_from_a_block(tokens):
    fork(AUXILIARY)
    assert in_fork("bench.py", "gradcheck", "--device=cpu").startswith("ok")
    in_fork("train.py", *flags(**SMALL, dataset=tokens))
    run(tokens, "plain")
    assert log(key="stream_size")[0] > 0 and log(key="loss")[0] == log("plain", "loss")[0]
    assert sum(log(key="stream_sizes")[0]) / 2 == pytest.approx(log(key="stream_size")[0])
    assert log(key="grad_norm")[0] != pytest.approx(log("plain", "grad_norm")[0], rel=1e-4)


@pytest.mark.slow
def test_a_new_family(tokens):
    fork(*FAMILY)
    sizes = dict(vocab_size=256, hidden_size=32, intermediate_size=48, num_hidden_layers=4, num_attention_heads=4)
    config = transformers.SmolLM3Config(**sizes, pad_token_id=None, initializer_range=0.3)
    (theirs := transformers.SmolLM3ForCausalLM(config)).save_pretrained("source")
    in_fork("train.py", *flags(**SMALL, dataset=tokens, init_from="source"))
    (batch,) = loader.Dataset(str(tokens)).split("train", 16, 256).take(0, 2, 1337).batches(Batching(10**6))
    loss = torch.nn.functional.cross_entropy(theirs(batch.x).logits.flatten(0, 1), batch.y.flatten())
    assert log(key="loss")[0] == pytest.approx(loss.item(), rel=1e-5)
    assert type(transformers.AutoModelForCausalLM.from_pretrained("out/latest")) is type(theirs)


@pytest.mark.slow
def test_muon_follows_its_definition_and_is_refused_where_tensors_are_cut_up(tokens):
    """Each Newton-Schulz step applies one polynomial to the singular values."""
    fork(MUON)
    once = dict(decay_lr=False, learning_rate=0.01, grad_clip=0, max_iters=1)
    run(tokens, "start", **once | dict(max_iters=0))
    run(tokens, "adam", **once)
    in_fork("train.py", *flags(**SMALL | once, dataset=tokens))
    before, adam, after = saved("start/latest"), saved("adam/latest"), saved("out/latest")
    for name in (name.removesuffix(" m") for name in after if name.endswith("proj.weight m")):
        left, values, right = torch.linalg.svd(adam[f"{name} m"].double(), full_matrices=False)
        values = values / values.norm()
        for _ in range(5):
            values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
        step = 0.01 * 0.2 * max(adam[f"{name} m"].shape) ** 0.5 * (left * values) @ right
        assert (0.999 * before[f"{name} weight"] - step - after[f"{name} weight"]).norm() < 1e-2 * step.norm()
    words = flags(**SMALL | once, dataset=tokens, state_dir="scratch", out_dir="cut")
    code, _, err = finish(start(Path("fork/train.py").absolute(), *words))
    assert code == 1 and "the optimizer needs all of model.layers.0.self_attn.q_proj.weight at once" in err


@pytest.mark.parametrize("field", ["beta2", "bias", "taps", "loss"])
@pytest.mark.slow
def test_a_field_whose_name_is_taken_is_refused(field):
    fork(("model.py", SETTING[1].split("@@")[0].replace("logit_cap", field)))
    shape = published.stand_in("Qwen/Qwen3.5-27B", Path("shape"))
    code, _, err = finish(start(Path("fork/train.py").absolute(), *shape, "--dry_run"))
    assert code == 1 and err.startswith(f"error: the model's field {field} has the name of")


@pytest.mark.slow
def test_an_extra_loss_term(tokens):
    fork(Z_LOSS)
    assert in_fork("bench.py", "gradcheck", "--device=cpu").startswith("ok")
    in_fork("train.py", *flags(**SMALL, dataset=tokens))
    run(tokens, "plain")
    assert log(key="loss")[0] - log("plain", "loss")[0] == pytest.approx(1e-4 * 5.545**2, rel=0.02)  # ln 256
    assert type(transformers.AutoModelForCausalLM.from_pretrained("out/latest")).__name__ == "LlamaForCausalLM"


def test_gradcheck_fails_when_recompute_draws_other_random_numbers(monkeypatch):
    monkeypatch.setattr(runner, "reseed", lambda *_: None)
    with pytest.raises(SystemExit, match="FAILED"):
        gradcheck.main(["--dropout=0.3", "--device=cpu"])
