"""Adapters pass between nanomega and peft, in both directions and with the same logits."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import tiny_models
import torch
import transformers
from helpers import assert_same, run
from safetensors.torch import load_file, save_file
from test_adapters import LORA, X, with_peft
from test_carried import make as make_with_vision
from test_carried import reopen as reopen_with_vision
from test_pretrained import our_logits
from test_zoo import CHATS, SIZES, make, reopen, stored

from common.errors import Refusal

WEIGHTS = "adapter_model.safetensors"


def llama(tied=False):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SIZES, tie_word_embeddings=tied, initializer_range=0.2)
    transformers.LlamaForCausalLM(config).save_pretrained("source")
    return reopen("source")


def saved_by_peft(base, **options):
    theirs = peft.get_peft_model(base, peft.LoraConfig(r=2, lora_alpha=3, **options))
    for parameter in theirs.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) if parameter.requires_grad else 0
    theirs.save_pretrained("theirs")
    return theirs


def assert_logits(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=3e-5)


def assert_opens_merges_and_goes_back(wanted, reopen=reopen):
    assert_logits(our_logits("theirs", X), wanted)
    run(CHATS, "merged", init_from="theirs", max_iters=0, eval_iters=0, save_optimizer=False, block_size=96)
    assert_logits(reopen("merged/latest")(input_ids=X).logits, wanted)
    run(CHATS, init_from="theirs", lora_rank=2, block_size=96, max_iters=1, learning_rate=0, eval_iters=0)
    assert_logits(peft.PeftModel.from_pretrained(reopen("source"), "out/latest")(input_ids=X).logits, wanted)


ORDINARY = {
    "patterns": (llama, dict(rank_pattern={"1.self_attn.q_proj": 5}, alpha_pattern={"v_proj": 9}, use_rslora=True)),
    "saved modules": (llama, dict(modules_to_save=["embed_tokens", "lm_head", "norm"])),
    "tied": (lambda: llama(True), dict(modules_to_save=["lm_head"], ensure_weight_tying=True)),
    "all-linear with a router": (lambda: make("qwen3_moe"), dict(target_modules="all-linear")),
}


@pytest.mark.parametrize("case", ORDINARY)
def test_an_ordinary_adapter_of_pefts(case):
    base, options = ORDINARY[case]
    assert_opens_merges_and_goes_back(saved_by_peft(base(), **options)(X).logits)


def rewrite_adapter(tensors, **changes):
    save_file({name: t.contiguous().clone() for name, t in tensors.items()}, "new")
    Path("new").replace(f"theirs/{WEIGHTS}")
    path = Path("theirs/adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral"])
def test_a_pair_for_each_expert(kind):
    if kind == "mixtral":
        tiny_models.tiny(kind, vocab_size=264).save_pretrained("source")
    base = make(kind) if kind == "qwen3_moe" else reopen("source")
    module, names = ("block_sparse_moe", "w1 w3 w2") if kind == "mixtral" else ("mlp", "gate_proj up_proj down_proj")
    mlp, tensors = base.model.layers[1].mlp, {}
    matrices = {"gate": mlp.gate.weight.data}
    for i, (both, down) in enumerate(zip(mlp.experts.gate_up_proj.data, mlp.experts.down_proj.data)):
        matrices |= {f"experts.{i}.{name}": matrix for name, matrix in zip(names.split(), (*both.chunk(2), down))}
    for name, matrix in matrices.items():
        a, b = 0.2 * torch.randn(2, matrix.size(1)), 0.2 * torch.randn(matrix.size(0), 2)
        matrix += 1.5 * b @ a
        tensors |= {f"base_model.model.model.layers.1.{module}.{name}.lora_{x}.weight": t for x, t in zip("AB", (a, b))}
    saved_by_peft(reopen("source"), target_modules=["q_proj"])
    rewrite_adapter(tensors, target_modules=names.split())
    assert_opens_merges_and_goes_back(base(X).logits)


@pytest.mark.parametrize(("family", "version"), [("qwen3_moe", "0.18.1"), ("qwen3_moe", None), ("gpt_oss", "0.19.0")])
def test_a_stack_as_older_versions_of_peft_laid_it_out(family, version):
    stacks = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    wanted = saved_by_peft(make(family), target_modules=[], target_parameters=stacks)(X).logits
    new, old = load_file(f"theirs/{WEIGHTS}"), {}
    for name in [name for name in new if "lora_A" in name]:
        a, b = new[name].unflatten(0, (8, 2)), new[name.replace("_A", "_B")].unflatten(1, (2, 8))
        old[name] = torch.einsum("ore->ero", b).flatten(0, 1)
        old[name.replace("_A", "_B")] = torch.einsum("eri->ire", a).flatten(1)
    rewrite_adapter(old, peft_version=version)
    assert_opens_merges_and_goes_back(wanted)


def test_the_names_of_older_transformers():
    wanted = saved_by_peft(
        make_with_vision("mistral3"), target_modules=r".*language.*q_proj", modules_to_save=["lm_head"]
    )
    renamed = {
        name.replace("model.model.language_model", "model.language_model.model").replace(
            ".lm_head", ".language_model.lm_head"
        ): t
        for name, t in load_file(f"theirs/{WEIGHTS}").items()
    }
    rewrite_adapter(renamed)
    assert_opens_merges_and_goes_back(wanted(input_ids=X).logits, reopen_with_vision)


def test_what_cannot_be_read_rightly_is_refused():
    saved_by_peft(llama(tied=True), modules_to_save=["lm_head"])
    with pytest.raises(Refusal, match="untied"):
        our_logits("theirs", X)
    shutil.copytree("theirs", "source", dirs_exist_ok=True)
    with pytest.raises(Refusal, match="both full weights and an adapter"):
        our_logits("source", X)


@pytest.mark.parametrize(("tied", "modules"), [(True, "lm_head"), (True, "embed_tokens,norm"), (False, "lm_head,norm")])
def test_saved_modules_train_beside_adapters_resume_and_open_in_peft(tied, modules):
    llama(tied)
    usual = LORA | dict(lora_modules_to_save=modules, learning_rate=0.01)
    run(CHATS, "start", **usual, max_iters=0)
    assert_logits(our_logits("start/latest", X), reopen("source")(X).logits)
    whole = run(CHATS, "whole", **usual)
    run(CHATS, **usual, max_iters=3)
    assert run(CHATS, **usual) == whole
    assert_same(stored("out/latest"), stored("whole/latest"))
    theirs = with_peft("out/latest")
    assert_logits(theirs(X).logits, our_logits("out/latest", X))
    theirs = theirs.merge_and_unload()
    assert not theirs.lm_head.weight.equal(reopen("source").lm_head.weight)
    assert theirs.lm_head.weight.equal(theirs.model.embed_tokens.weight) == tied
    with pytest.raises(Refusal, match="no module with weights ends in lm_haed; did you mean"):
        run(CHATS, "other", **LORA, lora_modules_to_save="lm_haed")


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_the_mlps_names_reach_the_experts(family):
    make(family)
    run(CHATS, **LORA, lora_targets="gate_proj,up_proj,down_proj", learning_rate=0.01, max_iters=2)
    assert len(stored("out/latest")) == 8 and all(".experts." in name for name in stored("out/latest"))
    assert_logits(with_peft("out/latest")(X).logits, our_logits("out/latest", X))


@pytest.mark.parametrize("kind", ["nemotron_h", "falcon", "opt", "jamba", "gpt2", "glm4_moe", "laguna"])
def test_adapters_on_a_bridged_model_pass_both_ways(kind):
    assert tiny_models.adapter_verdicts(kind)[0] == ("right", "")


@pytest.mark.slow
@pytest.mark.exhaustive
def test_no_adapter_on_any_model_of_transformers_is_wrong():
    """With -s, this lists the verdicts on our adapter in peft, and on peft's here."""
    verdicts = []
    for kind in transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        for whose, (verdict, why) in zip(("ours", "peft's"), tiny_models.adapter_verdicts(kind)):
            print(f"{kind:28}{whose:8}{verdict:12}{why}")
            verdicts.append(verdict)
    print({verdict: verdicts.count(verdict) for verdict in sorted(set(verdicts))})
    assert "WRONG" not in verdicts and verdicts.count("right") > 200
