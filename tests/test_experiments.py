"""A fork's edit takes effect or says why not, and what the fork saves knows its mathematics."""

import json
import math
import re
import shutil
import sys
import types
from dataclasses import replace
from pathlib import Path

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import ROOT, SMALL, TINY, assert_near, finish, flags, log, run, start
from test_accidents import contents, step_of
from test_carried import rewrite
from test_objectives import DISTILL, DPO, llama, padded, pairs, scored_sequences
from test_prepare import LETTERS
from test_ranks import torchrun
from test_recipes import ACCURACY, GATE, GATES_RATE, SETTING, SOME_LAYERS, fork, in_fork
from test_zoo import make, reopen, stored

import cpu_adam
import model
import sample
import train
from common.errors import Refusal
from data import loader
from layers import architecture, measure
from runs import plot
from zoo import mathematics, stock

SOURCE = (ROOT / "model.py").read_text()
DEEP = replace(TINY, n_layer=30, windows=(0, 128) * 15)


def edited(old, new):
    """Returns the same model, from a model.py with one edit."""
    assert SOURCE.count(old) == 1
    module = sys.modules["edited_model"] = types.ModuleType("edited_model")
    exec(SOURCE.replace(old, new), vars(module))
    return module.GPT(**vars(DEEP))


EDITS = {
    "activation": ("F.silu(", "F.gelu("),
    "epsilon": ("eps=self.norm_eps", "eps=1e-6"),
    "rotation": ("self.head_dim, self.rope_theta,", "self.head_dim, 1.1 * self.rope_theta,"),
    "no rotation of the keys": ("rotary.rotate(k, cos, sin), v", "k, v"),
    "a window": ("notes.window, w.get", "notes.window or 4096, w.get"),
    "a longer window": ("window=self.windows[layer]", "window=2 * self.windows[layer]"),
    "the attention's scale": ("return attend(q, k", "return attend(1.02 * q, k"),
    "a late layer": (
        "bound(type(self).forward, self)",
        "bound(type(self).forward, replace(self, norm_eps=1e-3) if layer == 28 else self)",
    ),
    "the embedding's scale": ("return self.drop(F.embedding(", "return 1.01 * self.drop(F.embedding("),
    "a cap on the logits": ('else "lm_head", x).float()', 'else "lm_head", x).float().div(50).tanh().mul(50)'),
    "the residual": ("x = x + self.drop(self.mlp(", "x = x + 0.99 * self.drop(self.mlp("),
}
REFACTORINGS = {
    "a comment": ("    # The mathematics.", "    # What it computes."),
    "a name": (
        "attended = notes.across(self.qkv, self.attend, w, x)\n",
        "attended = mixed = notes.across(self.qkv, self.attend, w, x)\n",
    ),
    "silu by hand": (
        'F.silu(linear(w, f"{name}.gate_proj", x))',
        '(lambda g: g * g.sigmoid())(linear(w, f"{name}.gate_proj", x))',
    ),
    "a matmul by hand": ('linear(w, "self_attn.o_proj", attended)', 'attended @ w["self_attn.o_proj.weight"].T'),
    "the norm by hand": (
        "F.rms_norm(x, x.shape[-1:], eps=self.norm_eps)",
        "x * (x.square().mean(-1, True) + self.norm_eps).rsqrt()",
    ),
    "a wider dtype": (
        "F.rms_norm(x, x.shape[-1:], eps=self.norm_eps)",
        "F.rms_norm(x.double(), x.shape[-1:], eps=self.norm_eps).to(x.dtype)",
    ),
    "the scale moved": ("return attend(q, k", "return attend(3 * q, k / 3"),
    "the order of the weights": (
        'attention_shapes(self) | swiglu_shapes(self, "mlp")',
        'swiglu_shapes(self, "mlp") | attention_shapes(self)',
    ),
    "another start": ("min(0.02, self.n_embd**-0.5)", "0.01"),
    "the training loss": ('reduction="sum")', 'reduction="sum", label_smoothing=0.1)'),
    "a template for each layer": ("bound(type(self).forward, self)", "lambda *args: self.forward(*args)"),
}


@pytest.mark.parametrize("case", EDITS | REFACTORINGS)
def test_an_edit_changes_the_fingerprint_and_a_refactoring_does_not(case):
    changed = mathematics.probed(edited(*(EDITS | REFACTORINGS)[case]))[1]
    where = mathematics.difference(mathematics.fingerprint(DEEP), changed)
    assert bool(where) == (case in EDITS) and (where == "block 28") == (case == "a late layer")


@pytest.fixture
def edit(monkeypatch):
    """Returns a function that changes the activation, as an edit to model.py would, until the test ends."""

    def forget():
        mathematics.probed.cache_clear()
        architecture._units.cache_clear()
        measure._measured.clear()

    def edit():
        monkeypatch.setattr(model, "F", types.SimpleNamespace(**vars(F) | {"silu": F.relu}))
        forget()

    yield edit
    monkeypatch.undo()
    forget()


def test_other_mathematics_are_refused_until_they_are_allowed(edit, tokens):
    run(tokens, max_iters=3)
    run(tokens, "lora", init_from="out/latest", lora_rank=2, max_iters=1)
    edit()
    before = contents(".")
    commands = [
        (train.main, "--init_from=out/latest --eval_only --out_dir=look --dataset=tokens --block_size=16"),
        (sample.main, "--tokenizer=bytes --max_new_tokens=1"),
        (train.main, "--init_from=lora/latest --max_iters=0 --save_optimizer=False --out_dir=merged"),
        (train.main, "--init_from=resume --max_iters=4"),
    ]
    for main, words in commands:
        with pytest.raises(Refusal, match="other mathematics .* block 0.*--allow_new_mathematics=True"):
            main(words.split())
    assert contents(".") == before
    for main, words in commands:
        main([*words.split(), "--allow_new_mathematics"])
    assert set(json.loads(Path("out/latest/optimizer/state.json").read_text())["steps"].values()) == {4}
    train.main(["--init_from=resume", "--max_iters=5"])
    for folder in ("out/latest", "merged/latest"):
        with pytest.raises(ValueError, match="nanomega_llama"):
            reopen(folder)


def test_a_checkpoint_without_a_fingerprint_opens_as_it_did(edit, tokens):
    run(tokens, max_iters=3)
    Path("out/latest/mathematics.json").unlink()
    edit()
    run(tokens)
    assert step_of() == 6


def test_a_reference_scores_anew_and_a_teacher_is_refused(edit, tokens):
    llama("source", 0), llama("teacher", 1)
    run(pairs(), **DPO | dict(max_iters=1))
    run(tokens, "own", max_iters=1, vocab_size=264)
    edit()
    assert run("set", "new", **DPO | dict(max_iters=1))[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    train.main(["--init_from=resume", "--max_iters=2", "--allow_new_mathematics"])
    assert len(list(Path("set/scores").iterdir())) == 2 and scored_sequences("set") == 6 + 12
    for teacher in ("teacher", "own/latest"):
        with pytest.raises(Refusal, match="what the teacher .* computes. Put the edit behind a field"):
            run(tokens, "student", **DISTILL | dict(teacher=teacher))


def test_a_missing_tensor_of_the_stock_model_is_still_refused(tokens):
    llama("source", 0)
    rewrite({name: t for name, t in stored("source").items() if "1.mlp.up_proj" not in name})
    with pytest.raises(Refusal, match="missing the tensor model.layers.1.mlp.up_proj.weight"):
        run(tokens, init_from="source")
    assert stock.lacks(json.loads(Path("source/config.json").read_text()), {"lm_head.weight", "mine"}) == {"mine"}


@pytest.mark.parametrize("bad", [dict(lr=-1.0), dict(weight_decay=math.nan)])
def test_a_bad_rule_is_refused_by_the_tensors_name(bad, tokens, monkeypatch):
    monkeypatch.setattr(
        cpu_adam, "rule_for", lambda name, _, adamw: adamw._replace(**bad) if "1.mlp.up" in name else adamw
    )
    with pytest.raises(Refusal, match="gives model.layers.1.mlp.up_proj.weight"):
        run(tokens)


def with_gates(theirs):
    """The gate recipe, in transformers."""
    for attention in (layer.self_attn for layer in theirs.model.layers):
        attention.gate = torch.nn.Linear(32, 2, bias=False)
        attention.gate.weight.data.zero_()
        attention.q_proj.register_forward_pre_hook(
            lambda _, x, a=attention: setattr(a, "gates", 2 * a.gate(x[0]).sigmoid())
        )
        attention.o_proj.register_forward_pre_hook(lambda _, x, a=attention: x[0] * a.gates.repeat_interleave(16, -1))
    return theirs


@pytest.mark.slow
def test_the_gate_recipe_follows_torchs_adamw_with_the_same_groups(tokens):
    fork(GATE, GATES_RATE, ACCURACY)
    theirs = with_gates(llama("source", 0))
    shutil.copytree(LETTERS, "source", dirs_exist_ok=True)
    usual = dict(dataset=tokens, init_from="source", decay_lr=False, learning_rate=1e-3, grad_clip=0, max_iters=4)
    gated = flags(**SMALL | usual, gated=True)
    commands = [
        ["train", *gated, "--max_iters=2"],
        ["train", *gated, "--state_dir=scratch"],
        ["train", *gated, "--out_dir=lora", "--lora_rank=2", "--max_iters=2"],
        ["train", *gated, "--out_dir=lora", "--lora_rank=2"],
        ["train", "--init_from=lora/latest", "--max_iters=0", "--save_optimizer=False", "--out_dir=merged"],
        ["train", *gated, "--init_from=merged/latest", "--eval_only", "--out_dir=look"],
        ["train", *flags(**SMALL | usual), "--out_dir=stock"],
        ["train", *gated, "--out_dir=dpo", "--objective=dpo", f"--dataset={pairs()}", "--block_size=64"],
        ["sample", "--max_new_tokens=2"],
    ]
    Path("fork/all.py").write_text(
        "import sample, train\n" + "".join(f"{name}.main({words})\n" for name, *words in commands)
    )
    assert in_fork("all.py").count("start from init: model.layers.*.self_attn.gate.weight") == 3

    named = dict(theirs.named_parameters())
    groups = [
        {"params": [p], "lr": 1e-2, "weight_decay": 0}
        if "attn.gate" in name
        else {"params": [p], "weight_decay": 0.1 * (p.ndim > 1)}
        for name, p in named.items()
    ]
    optimizer = torch.optim.AdamW(groups, 1e-3, (0.9, 0.95))
    split = loader.Dataset(str(tokens)).split("train", 16, 264)
    for i, ours in enumerate(log(key="loss")):
        x, y = padded(split.take(2 * i, 2, 1337).items)
        loss = F.cross_entropy(theirs(x).logits.mT, y)
        assert ours == pytest.approx(loss.item(), rel=1e-5)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert_near(stored("out/latest"), named, 1e-3)
    assert log(key="loss")[0] == log("stock", "loss")[0] and log("dpo", "loss")[0] == pytest.approx(math.log(2))
    assert log("look", "val_loss")[0] == pytest.approx(log("lora", "val_loss")[-1], rel=1e-5)
    assert stored("merged/latest")["model.layers.0.self_attn.gate.weight"].any()

    def loss_of(question, answer):
        ids = torch.tensor([list((question + answer).encode())])
        return F.cross_entropy(theirs(ids[:, :-1]).logits[0], ids[0, 1:], reduction="none")[-len(answer) :].sum()

    right = [
        loss_of("The sky is", " blue") < loss_of("The sky is", " loud"),
        loss_of("Ice is", " cold") < loss_of("Ice is", " hot"),
    ]
    assert log(key="accuracy")[-1] == sum(right) / 2

    assert reopen("stock/latest")
    with pytest.raises(ValueError, match="nanomega_llama"):
        transformers.AutoModelForCausalLM.from_pretrained("out/latest")
    with pytest.raises(KeyError, match="NANOMEGA_LORA"):
        peft.PeftModel.from_pretrained(reopen("source"), "lora/latest")
    for folder in ("out/latest", "lora/latest"):
        with pytest.raises(Refusal, match="a fork whose model has the field gated"):
            run(tokens, "other", init_from=folder)


@pytest.mark.slow
def test_a_weight_without_a_field_and_its_rule_on_two_ranks(tokens, monkeypatch):
    name, diff = GATE
    fork((name, diff.split("@@\n", 1)[1].replace("self.gated", "True")), GATES_RATE)
    llama("source", 0)
    usual = dict(dataset=tokens, init_from="source", gradient_accumulation_steps=2, learning_rate=1e-3)
    in_fork("train.py", *flags(**SMALL | usual, out_dir="one"))
    monkeypatch.setattr("helpers.ROOT", Path("fork").absolute())
    torchrun(2, **usual)
    assert_near(stored("out/latest"), stored("one/latest"), 1e-3)
    with pytest.raises(Refusal, match="has an extra tensor, model.layers.0.self_attn.gate.weight"):
        run(tokens, "other", init_from="out/latest")


@pytest.mark.slow
def test_a_field_that_the_model_does_not_read_is_refused(tokens):
    name, diff = SETTING
    in_the_mlp = '-        return swiglu(w, "mlp", x)\n+        return (1 + self.logit_cap) * swiglu(w, "mlp", x)\n'
    fork((name, f"{diff.split('@@')[0]}@@\n{in_the_mlp}"))
    make("gpt_oss")
    words = flags(**SMALL, dataset=tokens, init_from="source", dry_run=True)
    assert "model.py's, but GptOss has its own mlp" in in_fork("train.py", *words)
    code, _, err = finish(start(Path("fork/train.py").absolute(), *words, "--logit_cap=1"))
    assert code == 1 and err.startswith("error: logit_cap would have no effect")


@pytest.mark.slow
def test_the_recipe_for_some_layers_and_a_fields_default_in_an_objective(tokens):
    fork(SOME_LAYERS)
    with open("fork/layers/objectives.py", "a") as file:
        file.write("@objective()\ndef scaled(t, s):\n    return (2 + len(s.without_mlp)) * t.losses.mean(), {}\n")
    theirs = llama("source", 0)
    theirs.model.layers[1].mlp.down_proj.weight.data.zero_()
    theirs.save_pretrained("zeroed")
    usual = flags(**SMALL | dict(max_iters=1), dataset=tokens, init_from="source")
    assert "without_mlp=(1,)" in in_fork("train.py", *usual, "--without_mlp=1")
    assert log()[0] == run(tokens, "expected", init_from="zeroed", max_iters=1)[0]
    in_fork("train.py", *usual, "--objective=scaled", "--out_dir=scaled")
    plain = run(tokens, "plain", init_from="source", max_iters=1)[1]["loss"]
    assert (log("scaled", "loss")[0], plot._curves(Path("scaled"))["loss"][1]) == pytest.approx((2 * plain, plain))


MISTAKES = [
    ("model.py", "x = x + self.drop(self.mlp(", "x = x.mT + self.drop(self.mlp("),
    ("model.py", 'linear(w, "self_attn.o_proj", attended)', 'linear(w, "self_attn.out_proj", attended)'),
    ("model.py", 'linear(w, f"{name}.down_proj", hidden)', 'linear(w, f"{name}.down_proj", hidden[..., 1:])'),
    ("zoo/qwen3_moe.py", "        logits = logits.float()", "        logits = logits.flaot()"),
    ("zoo/qwen3_moe.py", "    return Qwen3Moe(\n", "    return Qwen3Moe(\n        width=1,\n"),
]


@pytest.mark.parametrize(("file", "old", "new"), MISTAKES, ids=range(5))
@pytest.mark.slow
@pytest.mark.every_other
def test_a_mistake_ends_at_its_own_line(file, old, new, tokens):
    fork()
    make("qwen3_moe")
    text = Path("fork", file).read_text()
    Path("fork", file).write_text(text.replace(old, new))
    more = dict(init_from="source") if "zoo" in file else dict(block_size=12)
    code, _, err = finish(start(Path("fork/train.py").absolute(), *flags(**SMALL | more, dataset=tokens)))
    frames = re.findall(r'File ".*/fork/(\S+)", line (\d+)', err)
    assert code == 1 and frames[-1] == (file, str(text[: text.index(old)].count("\n") + 1)), err
