"""Models that go through the bridge, tiny and random in their published layout, against transformers."""

import json
import sys
from pathlib import Path

import peft
import published
import pytest
import tiny_models
import torch
import torch.nn.functional as F
import transformers
from helpers import ROOT, TEXT, assert_near, assert_same, batches_of, engine_of, flags, log, run, saved
from safetensors.torch import save_file
from test_adapters import X
from test_engine import check_gradients
from test_pretrained import edit_config, our_logits
from test_ranks import torchrun
from test_zoo import CHATS, padded_step, reopen, stored

import sample
import train
from benchmarks import gradcheck
from checkpoint.folder import open_folder
from common.errors import Refusal
from data import loader, prepare
from engine import state
from engine.batch import Batching
from engine.runner import Runner
from model import GPT, IGNORE
from zoo import forks
from zoo.bridge import kernels
from zoo.bridge.parts import Decoder

LONGROPE = dict(rope_type="longrope", short_factor=[1.0] * 8, long_factor=[2.0] * 8, factor=2.0, rope_theta=1e4)
FAMILIES = {
    "gemma3_text": {},
    "gemma4_text": dict(attention_k_eq_v=True, num_global_key_value_heads=1, final_logit_softcapping=3.0),
    "glm4_moe": {},
    "glm4_moe_lite": {},
    "nemotron_h": dict(moe_latent_size=32),
    "mixtral": {},
    "phi3": dict(rope_parameters=LONGROPE, original_max_position_embeddings=96, max_position_embeddings=192),
    "olmo3": {},
    "granite": dict(embedding_multiplier=3.0, logits_scaling=2.0, residual_multiplier=0.5, attention_multiplier=0.1),
    "gpt2": dict(scale_attn_by_inverse_layer_idx=True),
}
USUAL = dict(init_from="source", block_size=96, gradient_accumulation_steps=3, batch_size=1, eval_iters=0)
USUAL |= dict(decay_lr=False, learning_rate=1e-3)


def make(kind, **changes):
    theirs = tiny_models.tiny(kind, vocab_size=264, **FAMILIES.get(kind, {}) | changes)
    for name, p in theirs.named_parameters():
        # With these at 1 the tiny model is chaotic: its attention is all but one-hot, or a branch swamps the stream.
        p.data *= (
            0.2
            if name.endswith(("q_norm.weight", "post_attention_layernorm.weight", "post_feedforward_layernorm.weight"))
            else 1
        )
    theirs.save_pretrained("source")
    return reopen("source")


def rewrite(change):
    save_file(change(stored("source")), "new", {"format": "pt"})
    Path("new").replace("source/model.safetensors")


def assert_ten_steps_equal(theirs, tolerance=2e-5):
    trained = {name: p for name, p in theirs.named_parameters() if p.requires_grad}
    groups = [{"params": [p], "weight_decay": 0.1 * state.decays(name, p.shape)} for name, p in trained.items()]
    optimizer = torch.optim.AdamW(groups, 1e-3, (0.9, 0.95))
    assert len(log()) == 10
    for i, ours in enumerate(log()):
        x, y = padded_step(i)
        loss = F.cross_entropy(theirs(input_ids=x.clamp(min=0), use_cache=False).logits.flatten(0, 1), y.flatten())
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(trained.values(), 1.0)
        optimizer.step()
        assert (ours["loss"], ours["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=tolerance)


@pytest.mark.parametrize("kind", FAMILIES)
def test_ten_steps_equal_transformers(kind, capsys):
    theirs = make(kind)
    run(CHATS, **USUAL, max_iters=10)
    plan = " ".join(capsys.readouterr().out.split())
    assert "block transformers' own" in plan and ("dropout is off (" in plan) == (kind == "gpt2")
    # Moving Gemma 4's weights by one ulp moves the oracle's own tenth norm by 5e-5.
    assert_ten_steps_equal(theirs, 5e-4 if kind == "gemma4_text" else 2e-5)
    ours = reopen("out/latest").state_dict()
    for name, t in theirs.state_dict().items():
        # Softmax all but ignores a key's bias, so that gradient is mostly rounding, which Adam scales up to a step.
        assert_near({name: ours[name]}, {name: t}, 2e-2 if name.endswith("c_attn.bias") else 2e-4)
    assert stored("out/latest").keys() == stored("source").keys()


@pytest.mark.parametrize("kind", ["glm4_moe", "nemotron_h"])
@pytest.mark.slow
@pytest.mark.every_other
def test_with_everything_else(kind, capsys):
    theirs = make(kind)
    rewrite(lambda w: w | {"mtp.layers.0.weight": torch.arange(5)})
    usual = USUAL | dict(max_iters=3, dtype="bfloat16", grad_clip=1e3, freeze="*.layers.0.*")
    whole = run(CHATS, "whole", **usual)
    lean = usual | dict(clip_mode="running", state_dir="scratch", recompute="all")
    run(CHATS, **lean | dict(max_iters=2))
    assert run(CHATS, **lean) == whole
    source, result = stored("source"), stored("out/latest")
    assert_same(result, stored("whole/latest"))
    kept = [name for name in source if "correction_bias" in name or "mtp" in name or ".layers.0." in name]
    assert_same({name: result[name] for name in kept}, {name: source[name] for name in kept})
    assert source.keys() == result.keys() and any("correction_bias" in name for name in kept)

    capsys.readouterr()
    gradcheck.main(flags(init_from="source", device="cpu"))
    assert capsys.readouterr().out.startswith("ok")
    sample.main(flags(init_from="source", tokenizer="bytes", start="The keeper", temperature=0, max_new_tokens=5))
    greedy = theirs.generate(torch.tensor([list(b"The keeper")]), max_new_tokens=5, suppress_tokens=range(256, 264))
    assert capsys.readouterr().out == bytes(greedy[0].tolist()).decode(errors="replace") + "\n"


def test_a_buffer_is_not_rounded_on_its_way_to_the_layer():
    """In bfloat16 all these biases would be 1, and the router would choose otherwise."""
    make("glm4_moe")
    losses = []
    for spread in (0, 2**-13):
        bias = {name: 1 + spread * torch.arange(8.0) for name in stored("source") if "correction_bias" in name}
        flat = {name: 0 * t for name, t in stored("source").items() if name.endswith("mlp.gate.weight")}
        rewrite(lambda w, more=bias | flat: w | more)
        for sign in (1, -1):
            rewrite(lambda w, bias=bias, sign=sign: w | {name: sign * t for name, t in bias.items()})
            losses.append(run(CHATS, f"{spread}{sign}", **USUAL, dtype="bfloat16", max_iters=1)[0]["loss"])
    assert losses[0] == losses[1] and losses[2] != losses[3]


@pytest.mark.slow
def test_ranks_and_random_weights():
    make("mixtral")
    torchrun(2, **USUAL, max_iters=3)
    for ours, expected in zip(log(), run(CHATS, "whole", **USUAL, max_iters=3), strict=True):
        assert ours == pytest.approx(expected, rel=1e-5)
    assert_near(saved("out/latest"), saved("whole/latest"), 1e-3)
    run(CHATS, "random", **USUAL, random_init=True, max_iters=1)
    assert run(CHATS, "random", **USUAL, random_init=True, max_iters=2)[0]["loss"] == pytest.approx(5.58, abs=0.2)
    reopen("random/latest")


@pytest.mark.parametrize(("kind", "targets"), [("gpt2", "all-linear"), ("glm4_moe", "all-linear,experts")])
@pytest.mark.every_other
def test_adapters_equal_peft_and_merge(kind, targets):
    make(kind)
    usual = USUAL | dict(lora_rank=4, lora_alpha=6, lora_targets=targets)
    run(CHATS, "start", **usual, max_iters=0)
    theirs = peft.PeftModel.from_pretrained(reopen("source"), "start/latest", is_trainable=True).eval()
    run(CHATS, **usual, max_iters=5)
    run(CHATS, **usual, max_iters=10)
    assert_ten_steps_equal(theirs)
    run(CHATS, "merged", init_from="out/latest", block_size=96, max_iters=0, eval_iters=0, save_optimizer=False)
    torch.testing.assert_close(reopen("merged/latest")(X).logits, theirs(X).logits, rtol=0, atol=1e-4)


def test_a_model_that_also_sees_keeps_its_names_and_its_tower():
    text = tiny_models.tiny("gemma3_text", vocab_size=264).config.to_dict()
    vision = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=4, num_attention_heads=2, image_size=28)
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision | dict(patch_size=14), mm_tokens_per_image=4
    )
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained("source")
    theirs = reopen("source")
    run(CHATS, **USUAL, max_iters=10)
    assert_ten_steps_equal(theirs)
    source, result = stored("source"), stored("out/latest")
    assert all(result[name].equal(t) == ("language_model" not in name) for name, t in source.items())
    run(CHATS, "lora", **USUAL, lora_rank=2, max_iters=2)
    opened = peft.PeftModel.from_pretrained(reopen("source"), "lora/latest")
    assert all(p.any() for name, p in opened.named_parameters() if "lora_B" in name)


@pytest.mark.parametrize(
    ("kind", "changes", "word", "reason"),
    [
        ("llama4_text", {}, "refused", "layer 2 differs from transformers' from token 8 on.*attention_chunk_size"),
        ("llama4_text", dict(attention_chunk_size=24), "right", ""),
        ("gemma2", {}, "refused", "layer 0 .* caps its attention scores"),
        ("gemma4_text", dict(num_kv_shared_layers=2), "refused", "layer 2 .* its keys, from an earlier layer"),
        (
            "gemma4_text",
            dict(enable_moe_block=True, num_experts=8, top_k_experts=2, moe_intermediate_size=16),
            "right",
            "",
        ),
        (
            "qwen2_moe",
            dict(use_sliding_window=True, layer_types=None, max_window_layers=4),
            "refused",
            "from token 8 on",
        ),
        ("falcon_h1", {}, "right", ""),
        ("gptj", {}, "right", ""),
        ("bert", dict(is_decoder=False), "refused", "looks at later tokens"),
        ("zamba2", {}, "refused", "takes more than its input"),
    ],
)
def test_what_is_not_right_is_refused_by_name(kind, changes, word, reason):
    verdict, why = tiny_models.verdict(kind, **changes)
    assert verdict == word, why
    with pytest.raises(Refusal, match=reason or "^$"):
        raise Refusal(why)


@pytest.mark.parametrize("fault", ["window", "experts", "head"])
def test_the_check_catches_a_planted_fault(fault, monkeypatch):
    make("mixtral", sliding_window=40)
    attend, summed, logits = kernels.attend, kernels.Groups.summed, Decoder.logits
    planted = {
        "window": (kernels, "attend", lambda q, k, v, window, *rest: attend(q, k, v, window + 1, *rest)),
        "experts": (kernels.Groups, "summed", lambda groups, rows: 1.02 * summed(groups, rows)),
        "head": (Decoder, "logits", lambda parts, w, x: 1.01 * logits(parts, w, x)),
    }
    monkeypatch.setattr(*planted[fault])
    with pytest.raises(Refusal, match={"window": "token 40 on", "experts": "layer 3", "head": "the head"}[fault]):
        run(CHATS, **USUAL)


def test_bad_input_is_refused_with_its_cure(monkeypatch):
    make("gpt2")
    for more, message in ((dict(block_size=200), "only 128 positions"), (dict(dropout=0.1), "dropout is not")):
        with pytest.raises(Refusal, match=message):
            run(CHATS, **USUAL | more)
    Path("source/own.py").write_text("open('ran', 'w')")
    edit_config(auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    run(CHATS, "known", **USUAL, max_iters=1)
    rewrite(lambda w: {name: t for name, t in w.items() if "h.1.ln_2.bias" not in name})
    for change, message in (
        ({}, "missing the tensor transformer.h.1.ln_2.bias"),
        (dict(architectures=["GPT2ForSequenceClassification"]), "no causal language model"),
        (dict(model_type="bert", architectures=["BertForMaskedLM"]), "no causal language model; an encoder"),
        (dict(model_type="t5", architectures=None), "no causal language model"),
        (dict(model_type="newest"), "'newest' is known neither .* pip install --upgrade transformers.* never run"),
    ):
        edit_config(**change)
        with pytest.raises(Refusal, match=message):
            run(CHATS, **USUAL)
    assert not Path("ran").exists()
    monkeypatch.setitem(sys.modules, "zoo.bridge.parts", None)
    with pytest.raises(Refusal, match="needs transformers 5"):
        run(CHATS, **USUAL)


def test_router_loss_is_refused_even_with_experts():
    make("mixtral")
    with pytest.raises(Refusal, match="router_loss is not implemented for this model, only for a hand-written family"):
        run(CHATS, **USUAL, router_loss=0.01)


def test_a_term_that_a_fork_adds_to_the_loss_takes_effect(monkeypatch):
    theirs, usual_loss = make("granite"), GPT.loss

    def with_z_loss(self, w, x, targets, notes):
        z = self.logits(w, x).logsumexp(-1) * (targets != IGNORE)
        return usual_loss(self, w, x, targets, notes) + 0.1 * z.square().sum()

    monkeypatch.setattr(GPT, "loss", with_z_loss)
    (ours,) = run(CHATS, **USUAL, max_iters=1)
    x, y = padded_step(0)
    logits = theirs(input_ids=x.clamp(min=0), use_cache=False).logits[y != IGNORE]
    loss = F.cross_entropy(logits, y[y != IGNORE]) + 0.1 * logits.logsumexp(-1).square().mean()
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
    assert (ours["loss"], ours["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=2e-5)


def test_a_forks_loss_that_needs_more_than_logits_is_refused_by_name(monkeypatch):
    make("granite")
    usual_loss = GPT.loss
    monkeypatch.setattr(GPT, "loss", lambda self, *args: usual_loss(self, *args) / self.n_head)
    with pytest.raises(Refusal, match="GPT.loss uses self.n_head, which a model that goes through the bridge lacks"):
        run(CHATS, **USUAL)


def test_an_adapter_opens_whose_stored_fields_list_one_that_a_fork_added(monkeypatch):
    make("gpt2")
    run(CHATS, **USUAL, lora_rank=2, max_iters=1)
    expected = our_logits("out/latest", X)
    path = Path("out/latest/adapter_base.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"fields": {"softcap": 30.0}}))
    with pytest.raises(Refusal, match="a fork whose model has the field softcap"):
        open_folder("out/latest")
    monkeypatch.setattr(forks, "_ADDED_NAMES", ["softcap"])
    monkeypatch.setattr(forks, "chosen", lambda settings: {})  # the fork's setting is not given
    assert open_folder("out/latest").model == open_folder("source").model
    assert_same(our_logits("out/latest", X), expected)


def test_the_bridge_names_no_family():
    source = "".join(path.read_text().lower() for path in ROOT.glob("zoo/bridge/*.py"))
    assert source and not [kind for kind in ("gemma", "glm", "nemotron", "llama", "gpt2", "phi3") if kind in source]


@pytest.mark.slow
def test_compiled_gradients_are_right_kept_or_recomputed():
    torch._dynamo.reset()
    make("mixtral", num_hidden_layers=2)
    with engine_of(open_folder("source").model, runner=Runner(compile=True), keep=1) as engine:
        check_gradients(engine, *batches_of(0, [(2, 20)]), tolerance=2e-5)


@pytest.mark.slow
def test_gpt2_has_transformers_loss_fine_tunes_and_samples(gpt2_weights, capsys):
    Path("a.txt").write_text(TEXT)
    prepare.main(["a.txt", "--out=text", "--tokenizer=gpt2", "--val_fraction=0"])
    usual = dict(block_size=64, batch_size=2, eval_iters=0, learning_rate=1e-4, decay_lr=False, save_optimizer=False)
    train.main(flags(init_from="gpt2", dataset="text", max_iters=8, threads=2, **usual))
    (batch,) = loader.Dataset("text").split("train", 64, 50257).take(0, 2, 1337).batches(Batching(10**6))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(gpt2_weights)
    losses = log(key="loss")
    assert losses[0] == pytest.approx(F.cross_entropy(theirs(batch.x).logits.double().mT, batch.y).item(), abs=1e-4)
    assert losses[-1] < 0.7 * losses[0] and "h.0.attn.bias" in stored("out/latest")
    capsys.readouterr()
    sample.main(flags(start="The keeper of", temperature=0, max_new_tokens=2))
    assert capsys.readouterr().out.startswith("The keeper of lighthouse")
    assert not transformers.AutoModelForCausalLM.from_pretrained("out/latest", output_loading_info=True)[1][
        "missing_keys"
    ]


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore")
def test_no_model_of_transformers_is_wrong():
    """With -s, this lists every causal language model of the installed transformers as right or refused."""
    verdicts = []
    for kind in transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        verdict, why = tiny_models.verdict(kind)
        print(f"{kind:28}{verdict:20}{why}")
        verdicts.append(verdict)
    assert "WRONG" not in verdicts and verdicts.count("right") > 100


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(("name", "size"), list(zip(published.BRIDGED, ("30.70B", "106.85B", "120.67B"))))
def test_the_published_sizes(name, size, capsys):
    words = flags(machine="H200", host_memory_gb=2000, block_size=4096, batch_size=2, dry_run=True)
    train.main([*published.stand_in(name, Path("shape")), *words])
    assert f"{size} parameters" in capsys.readouterr().out
