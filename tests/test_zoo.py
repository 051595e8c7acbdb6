"""The families in zoo/, as tiny random models in their published layout: against transformers, and with all else."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import published
import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import ADAMW, ROOT, SMALL, assert_near, assert_same, batches_of, engine_of, flags, log, run, saved
from safetensors.torch import load_file, save_file
from test_engine import check_gradients
from test_pretrained import edit_config, our_logits
from test_ranks import torchrun
from tracing import tensor_bytes, trace_step
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

import bench
import model
import sample
import train
from benchmarks import gradcheck
from benchmarks.options import plan_for
from checkpoint.folder import open_folder
from common.errors import Refusal
from configure import settings
from data import loader
from engine.runner import Runner
from layers.attention import attend
from layers.costs import Load
from layers.grouped import Groups
from layers.measure import costs_of
from layers.notes import Notes
from zoo import families

CHATS = ROOT / "tests/stored/format1/data"  # conversations of 40 to 90 tokens, so sequences are padded
SIZES = dict(vocab_size=264, hidden_size=32, intermediate_size=32, num_hidden_layers=2, num_attention_heads=4)
SIZES |= dict(num_key_value_heads=2, head_dim=8, pad_token_id=None, bos_token_id=None, eos_token_id=None)
# In a tiny random model the delta net's gated norm amplifies rounding, unless its epsilon is large.
DELTA = dict(linear_num_key_heads=2, linear_num_value_heads=4, linear_key_head_dim=8, linear_value_head_dim=12)
DELTA |= dict(head_dim=16, full_attention_interval=2, rms_norm_eps=1e-2)
YARN = dict(
    rope_type="yarn", factor=4.0, original_max_position_embeddings=16, rope_theta=500.0, mscale=1.0, mscale_all_dim=0.0
)
FAMILIES = {
    "gpt_oss": dict(num_local_experts=8, num_experts_per_tok=2, sliding_window=5, swiglu_limit=0.7),
    "qwen3_moe": dict(num_experts=8, num_experts_per_tok=2, moe_intermediate_size=16, norm_topk_prob=True),
    "qwen3_5_text": DELTA,
    "qwen3_5_moe_text": DELTA
    | dict(num_experts=8, num_experts_per_tok=2, moe_intermediate_size=16, shared_expert_intermediate_size=8),
    "ministral3": dict(rope_parameters=YARN | dict(llama_4_scaling_beta=0.1), max_position_embeddings=64),
}
VARIANTS = {name: (name, {}) for name in FAMILIES} | {
    "qwen3_5 with separate experts": ("qwen3_5_moe_text", dict(attention_bias=True, tie_word_embeddings=True)),
    "qwen3_moe with a dense layer": ("qwen3_moe", dict(norm_topk_prob=False, mlp_only_layers=[0], attention_bias=True)),
}


def make(variant, **changes):
    """Writes `source`. Where the router has a bias, the first expert gets no token."""
    family, more = VARIANTS[variant]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family] | more | changes)
    theirs = transformers.AutoModelForCausalLM.from_config(config)
    for name, p in theirs.named_parameters():
        p.data += 0.1 * torch.randn_like(p)
        if name.endswith("router.bias"):
            p.data[0] = -9
        if name.endswith("A_log"):
            p.data = torch.linspace(-4, -1, len(p))  # heads that forget at once would have only rounding as gradients
    theirs.save_pretrained("source", save_original_format=variant != "qwen3_5_moe_text")  # published fused
    return reopen("source")


def reopen(folder):
    theirs, notes = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, experts_implementation="eager"
    )
    assert not any(notes.values()), notes
    return theirs


def stored(folder):
    return {name: t for path in Path(folder).glob("*.safetensors") for name, t in load_file(path).items()}


def assert_same_logits(folder, theirs, length=70):
    x = torch.randint(256, (2, length), generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(our_logits(folder, x), theirs(x).logits, rtol=0, atol=1e-5)


def has_experts(variant):
    return "num_experts_per_tok" in FAMILIES[VARIANTS[variant][0]]


def settings_for(variant):
    common = dict(init_from="source", block_size=96, gradient_accumulation_steps=3, batch_size=1, eval_iters=0)
    return common | dict(decay_lr=False, learning_rate=1e-3, router_loss=0.5 * has_experts(variant))


def padded_step(i):
    split = loader.Dataset(str(CHATS)).split("train", 96, 264)
    sequences = [[torch.tensor(t) for t in sequence] for sequence in split.take(3 * i, 3, 1337).items]
    return (torch.nn.utils.rnn.pad_sequence(ts, True, pad) for ts, pad in zip(zip(*sequences), (-1, model.IGNORE)))


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_and_ten_steps_equal_transformers(variant):
    """transformers takes each step as one padded batch, and nanomega as micro-batches of its own cutting."""
    theirs = make(variant)
    assert_same_logits("source", theirs)
    run(CHATS, **settings_for(variant), max_iters=10)
    decays = {p: p.ndim > 1 and not name.endswith("bias") for name, p in theirs.named_parameters()}
    optimizer = torch.optim.AdamW(
        [{"params": [p], "weight_decay": 0.1 * d} for p, d in decays.items()], 1e-3, (0.9, 0.95)
    )
    for i, ours in enumerate(log()):
        x, y = padded_step(i)
        out = theirs(
            x.clamp(min=0), attention_mask=x >= 0, **{"output_router_logits": True} if has_experts(variant) else {}
        )
        loss = F.cross_entropy(out.logits.flatten(0, 1), y.flatten())
        optimizer.zero_grad()
        (loss + 0.5 * getattr(out, "aux_loss", 0)).backward()
        norm = torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        optimizer.step()
        assert (ours["loss"], ours["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=2e-5)
        if has_experts(variant):
            assert ours["router_loss"] == pytest.approx(out.aux_loss.item(), rel=1e-5)
            assert ours["expert_load_max"] > 1 > ours["expert_load_min"] and not (
                variant == "gpt_oss" and ours["expert_load_min"]
            )
    ours = dict(reopen("out/latest").named_parameters())
    for key, p in theirs.named_parameters():
        # Softmax all but ignores a key's bias, so that gradient is mostly rounding, which Adam scales up to a step.
        assert_near({key: ours[key]}, {key: p}, 1e-3 if key.endswith("k_proj.bias") else 2e-5)
    assert stored("out/latest").keys() == stored("source").keys()
    assert_same_logits("out/latest", reopen("out/latest"))


@pytest.mark.parametrize("variant", FAMILIES)
@pytest.mark.slow
@pytest.mark.every_other
def test_with_everything_else(variant, capsys):
    """The running clip is exact while it does not act."""
    theirs = make(variant, num_hidden_layers=4)
    usual = settings_for(variant) | dict(max_iters=3, grad_clip=1e3, batch_size=2)
    whole = run(CHATS, "whole", **usual)
    lean = usual | dict(clip_mode="running", state_dir="scratch", recompute="all")
    run(CHATS, **lean | dict(max_iters=2))
    assert run(CHATS, **lean) == whole
    assert_same(saved("out/latest"), saved("whole/latest"))

    tiled = usual | dict(tile_size=32, device="cpu")
    s, _ = settings.read(flags(**SMALL | tiled | dict(recompute="all"), dataset=CHATS))
    room = tensor_bytes(plan_for(s)[1])
    capsys.readouterr()
    for ours, expected in zip(run(CHATS, "tiled", **tiled, gpu_memory_gb=(room - 1) / 1e9), whole, strict=True):
        assert ours == pytest.approx(expected, rel=2e-5)
    assert "spilled inputs" in capsys.readouterr().out

    gradcheck.main(flags(init_from="source", device="cpu", dropout=0.1, router_loss=usual["router_loss"]))
    assert capsys.readouterr().out.startswith("ok")
    sample.main(flags(init_from="source", tokenizer="bytes", start="The keeper", temperature=0, max_new_tokens=5))
    greedy = theirs.generate(torch.tensor([list(b"The keeper")]), max_new_tokens=5, suppress_tokens=range(256, 264))
    assert capsys.readouterr().out == bytes(greedy[0].tolist()).decode(errors="replace") + "\n"


@pytest.mark.parametrize("variant", ["gpt_oss", "qwen3_5_moe_text"])
@pytest.mark.slow
@pytest.mark.every_other
def test_the_balance_loss_is_the_same_on_three_ranks_of_which_one_is_idle(variant):
    make(variant)
    usual = settings_for(variant) | dict(max_iters=3, gradient_accumulation_steps=2)
    torchrun(3, **usual)
    for ours, expected in zip(log(), run(CHATS, "whole", **usual), strict=True):
        assert ours == pytest.approx(expected, rel=1e-5)
    assert_near(saved("out/latest"), saved("whole/latest"), 1e-3)


def shape_of(variant, **fields):
    make(variant)
    return replace(open_folder("source").model, **fields, **{"router_loss": 0.5} if has_experts(variant) else {})


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["gpt_oss", "qwen3_5_text"])
def test_compiled_gradients_are_right_kept_or_recomputed(variant):
    torch._dynamo.reset()
    # The decay's gradients are sums that cancel: moving the oracle's weights by one ulp moves them by 1e-4.
    tolerance = 2e-5 if variant == "gpt_oss" else 3e-4
    one_kind_of_block = dict(windows=(5, 5)) if variant == "gpt_oss" else dict(attention_layers=())
    with engine_of(shape_of(variant, **one_kind_of_block), runner=Runner(compile=True), keep=1) as engine:
        check_gradients(engine, *batches_of(0, [(2, 70)]), tolerance=tolerance)


def test_backward_routes_as_forward_did(monkeypatch):
    """However the recompute rounds: here it would choose the very worst experts."""
    with engine_of(shape_of("qwen3_moe")) as engine:
        expected = engine.step(*batches_of(0), ADAMW, update=lambda *_: None)
        calls, real = [], torch.Tensor.topk
        monkeypatch.setattr(torch.Tensor, "topk", lambda t, k: calls.append(1) or real(t, k, largest=len(calls) <= 6))
        assert engine.step(*batches_of(0), ADAMW, update=lambda *_: None) == expected and len(calls) == 6


@pytest.mark.parametrize("variant", FAMILIES)
@pytest.mark.parametrize("more", ["--recompute=all", "--recompute=auto", "--tile_size=64 --recompute=all"])
def test_the_plan_covers_the_real_step(variant, more):
    make(variant, num_hidden_layers=4)
    s, _ = settings.read(["--init_from=source", "--device=cpu", "--batch_size=1", "--block_size=512", *more.split()])
    _, plan = plan_for(s)
    assert 1 <= tensor_bytes(plan) / trace_step(plan, "cpu").peak < 1.5


@pytest.mark.parametrize("length", [1, 7, 300])
@pytest.mark.parametrize("window", [0, 1, 5, 200])
@pytest.mark.parametrize("tiled", [False, True])
def test_windows_and_sinks_equal_a_plain_softmax(length, window, tiled):
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, length, heads, 8, dtype=torch.float64, requires_grad=True) for heads in (4, 2, 2))
    sinks, dy = torch.randn(4, dtype=torch.float64, requires_grad=True), torch.randn(2, length, 32).double()
    back = torch.arange(length)[:, None] - torch.arange(length)
    scores = torch.einsum("bihd,bjhd->bhij", q, k.repeat_interleave(2, 2)) / 8**0.5
    scores = scores.masked_fill((back < 0) | (back >= (window or length)), -torch.inf)
    chances = torch.cat((scores, sinks[:, None, None].expand(2, 4, length, 1)), -1).softmax(-1)[..., :-1]
    expected = torch.einsum("bhij,bjhd->bihd", chances, v.repeat_interleave(2, 2)).flatten(2)
    notes = Notes()
    notes.tiled = tiled
    ours = attend(q, k, v, window, sinks, notes)
    results = [(y, *torch.autograd.grad(y, (q, k, v, sinks), dy)) for y in (ours, expected)]
    torch.testing.assert_close(*results, rtol=0, atol=1e-12)


@pytest.mark.parametrize(("dtype", "width"), [(torch.float64, 8), (torch.float32, 8), (torch.float32, 5)])
def test_grouped_matmuls_with_empty_groups(dtype, width):
    torch.manual_seed(0)
    x, weights, bias = (
        torch.randn(s, dtype=dtype, requires_grad=True) for s in [(2, 5, width), (6, 12, width), (6, 12)]
    )
    picks, dy = torch.tensor([1, 2, 4])[torch.rand(2, 5, 3).argsort()[..., :2]], torch.randn(2, 5, 12, dtype=dtype)
    groups = Groups(picks, 6)
    ours = groups.summed(groups.linear(groups.spread(x), weights.mT, bias))
    expected = torch.einsum("bti,btkoi->bto", x, weights[picks]) + bias[picks].sum(2)
    torch.testing.assert_close(*[(y, *torch.autograd.grad(y, (x, weights, bias), dy)) for y in (ours, expected)])


def quantise(method):
    """Rewrites `source` with random quantised weights, and writes what transformers decodes them to into `plain`."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    weights, plain = stored("source"), stored("source")
    for name, t in plain.items():
        if method == "mxfp4" and name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            n_experts, n_in, n_out = weights.pop(name).shape
            blocks = weights[f"{name}_blocks"] = torch.randint(256, (n_experts, n_out, n_in // 32, 16)).byte()
            scales = weights[f"{name}_scales"] = torch.randint(120, 124, blocks.shape[:3]).byte()
            plain[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).contiguous()
        elif method != "mxfp4" and name.endswith("_proj.weight"):
            tiles = (-(-t.size(0) // 12), -(-t.size(1) // 8)) if method == "fp8" else ()
            scales = weights[f"{name}_scale_inv"] = (torch.rand(tiles) / 50 + 0.01).bfloat16()
            weights[name] = (t * 50).to(torch.float8_e4m3fn)
            spread = (
                torch.kron(scales.float(), torch.ones(12, 8))[: t.size(0), : t.size(1)] if tiles else scales.float()
            )
            plain[name] = weights[name].float() * spread
            if not tiles:
                weights[name.replace("weight", "activation_scale")] = torch.ones(())
    shutil.copytree("source", "plain")
    for folder, tensors in (("plain", plain), ("source", weights)):
        save_file(tensors, "new.safetensors", {"format": "pt"})
        Path("new.safetensors").replace(f"{folder}/model.safetensors")
    size = {"weight_block_size": [12, 8] if method == "fp8" else None}
    edit_config(quantization_config={"quant_method": method[:5].strip(), **size})


@pytest.mark.parametrize(
    ("variant", "method"), [("gpt_oss", "mxfp4"), ("qwen3_moe", "fp8"), ("ministral3", "fp8  whole")]
)
def test_quantised_weights_are_decoded_and_saved_in_full(variant, method, monkeypatch):
    make(variant, hidden_size=64, intermediate_size=96)
    quantise(method)
    for module in ("disk", "state"):  # so that reads begin and end inside rows and inside experts
        monkeypatch.setattr(f"engine.{module}.WINDOW", 896)
    run(CHATS, **settings_for(variant), max_iters=0, grad_clip=0, state_dir="scratch")
    assert_same(stored("out/latest"), stored("plain"))
    assert_same_logits("source", reopen("out/latest"))


@pytest.mark.parametrize(
    ("variant", "method", "name", "change", "message"),
    [
        ("gpt_oss", "mxfp4", "1.mlp.experts.down_proj_scales", None, "down_proj_scales is missing"),
        ("gpt_oss", "mxfp4", "1.mlp.experts.down_proj_scales", lambda t: t[:7], "down_proj_scales U8"),
        ("gpt_oss", "mxfp4", "1.mlp.experts.down_proj_scales", lambda t: t * 0 + 255, "down_proj holds a non-finite"),
        ("qwen3_moe", "fp8", "0.mlp.experts.3.up_proj.weight_scale_inv", None, "3.up_proj.weight_scale_inv is missing"),
        ("qwen3_moe", "fp8", "0.self_attn.q_proj.weight_scale_inv", torch.t, "q_proj.weight_scale_inv is BF16"),
        ("qwen3_moe", None, "1.mlp.experts.7.up_proj.weight", torch.t, "experts.7.up_proj.weight has the shape"),
        ("qwen3_moe", None, "1.mlp.experts.7.up_proj.weight", None, "missing the tensor .*experts.7.up_proj.weight"),
    ],
)
def test_a_broken_tensor_is_named(variant, method, name, change, message):
    make(variant)
    if method:
        quantise(method)
    weights = stored("source")
    tensor = weights.pop(name := f"model.layers.{name}")
    save_file(weights | ({name: change(tensor).contiguous()} if change else {}), "new")
    Path("new").replace("source/model.safetensors")
    with pytest.raises(Refusal, match=message):
        run(CHATS, **settings_for(variant))


@pytest.mark.parametrize(
    "change",
    [
        dict(layer_types=["full_attention", "chunked_attention"]),
        dict(layer_types=["full_attention"]),
        dict(attention_dropout=0.1),
        dict(router_jitter_noise=0.1),
        dict(final_logit_softcapping=30.0),
        dict(num_experts_per_tok=9),
        dict(experts_per_token=3),
        dict(sliding_window=0),
        dict(partial_rotary_factor=0.5),
        dict(quantization_config={"quant_method": "awq"}),
    ],
    ids=str,
)
def test_a_key_that_is_not_implemented_is_refused_by_name(change):
    make("gpt_oss")
    edit_config(**change)
    with pytest.raises(Refusal, match=next(iter(change))):
        run(CHATS, **settings_for("gpt_oss"))


@pytest.mark.parametrize(
    ("family", "head_dim", "keys"),
    [
        ("gpt_oss", 64, "attention_bias sliding_window layer_types rope_parameters swiglu_limit"),
        ("qwen3", 128, "attention_bias use_sliding_window layer_types rope_parameters"),
        ("ministral3", 128, "sliding_window pad_token_id"),
    ],
)
def test_keys_that_a_config_leaves_out_get_transformers_defaults(family, head_dim, keys):
    """The sequences are longer than gpt-oss's default window."""
    torch.manual_seed(0)
    experts = dict(num_local_experts=4, num_experts_per_tok=2) if family == "gpt_oss" else {}
    theirs = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **SIZES | experts | dict(head_dim=head_dim))
    )
    for p in theirs.parameters():
        p.data += 0.1 * torch.randn_like(p)
    theirs.save_pretrained("source")
    edit_config(**dict.fromkeys(["head_dim", "rms_norm_eps", "hidden_act", "tie_word_embeddings", *keys.split()], ...))
    assert_same_logits("source", reopen("source"), length=140)


@pytest.mark.parametrize("variant", FAMILIES)
def test_random_init_reads_no_weights_and_resumes_as_itself(variant):
    make(variant)
    names = stored("source").keys()
    for path in Path("source").glob("*.safetensors"):
        path.unlink()
    usual = settings_for(variant) | dict(random_init=True, max_iters=2)
    run(CHATS, **usual | dict(max_iters=1))
    assert run(CHATS, **usual) == run(CHATS, "whole", **usual) and log(key="loss")[0] == pytest.approx(
        np.log(264), abs=0.1
    )
    assert_same_logits("out/latest", reopen("out/latest"))
    assert variant != "qwen3_moe" or stored("out/latest").keys() == names
    with pytest.raises(Refusal, match="began with random_init=True"):
        run(CHATS, **usual | dict(random_init=False))


def test_balancing_each_layer_is_the_mean_of_transformers_loss_for_one_layer():
    theirs = make("qwen3_moe")
    run(CHATS, **settings_for("qwen3_moe"), max_iters=1, balance_each_layer=True)
    x, y = padded_step(0)
    out = theirs(x.clamp(min=0), attention_mask=x >= 0, output_router_logits=True)
    sizes = theirs.num_experts, theirs.num_experts_per_tok
    balance = torch.stack([load_balancing_loss_func((layer,), *sizes, x >= 0) for layer in out.router_logits]).mean()
    (F.cross_entropy(out.logits.flatten(0, 1), y.flatten()) + 0.5 * balance).backward()
    norm = torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
    assert balance.item() != pytest.approx(out.aux_loss.item(), rel=1e-3)
    assert (log()[0]["router_loss"], log()[0]["grad_norm"]) == pytest.approx((balance.item(), norm.item()), rel=2e-5)
    assert "balance_each_layer" not in Path("out/latest/config.json").read_text()


def test_router_loss_needs_experts(tokens):
    with pytest.raises(Refusal, match="router_loss is not implemented for this model, only for .* with experts"):
        run(tokens, router_loss=0.01)


@pytest.mark.parametrize(
    ("config", "gpu", "host", "parameters", "active"),
    [
        ("gpt_oss_120b", 141, 1500, "116.83B", 5.1),
        ("qwen3_30b_a3b", 80, 512, "30.53B", 3.0),
        ("qwen3_5_122b", 141, 1500, "122.11B", 9.0),
        ("qwen3_5_27b", 80, 384, "26.90B", 25.6),
    ],
)
def test_each_config_fits_its_machine_and_keeps_it_busy(config, gpu, host, parameters, active, capsys):
    name = settings.read([f"configure/{config}.py"])[0].init_from
    words = [
        f"configure/{config}.py",
        *published.stand_in(name, Path("shape")),
        *flags(gpu_memory_gb=gpu, host_memory_gb=host),
    ]
    train.main([*words, "--dry_run"])
    assert f"{parameters} parameters" in capsys.readouterr().out
    # Beside the active parameters' matmuls, this counts the delta rule's own and those of gpt-oss's biases.
    costs = costs_of(families.read_config(published.CONFIGS[name], name).units(), Load(64, 64))
    assert sum(c.model_flop - 3 * c.attention_flop for c in costs) / 64 / 6e9 == pytest.approx(active, rel=0.02)
    bench.main(["predict", *words, "--json=figures.json"])
    assert json.loads(Path("figures.json").read_text())["busy"]["compute"] >= 0.9


def test_a_mistral_checkpoint_has_its_query_scale_where_vllm_reads_it():
    make("ministral3")
    run(CHATS, **settings_for("ministral3"), max_iters=1)
    config = json.loads(Path("out/latest/config.json").read_text())
    assert config["llama_4_scaling"] == {"beta": 0.1, "original_max_position_embeddings": 16}
    assert_same_logits("out/latest", reopen("out/latest"))
