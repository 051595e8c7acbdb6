"""Frozen weights that stay in MXFP4 or FP8, or on the device, and adapters on experts."""

import json
import shutil
from pathlib import Path

import peft
import published
import pytest
import torch
import torch.nn.functional as F
from helpers import ADAMW, ROOT, TINY, assert_near, assert_same, batches_of, engine_of, everything, flags, log, run
from safetensors.torch import load_file, save_file
from test_adapters import LORA, X, with_peft
from test_pretrained import edit_config, our_logits
from test_ranks import torchrun
from test_zoo import CHATS, make, quantise, reopen, stored
from torch.utils._python_dispatch import TorchDispatchMode
from tracing import tensor_bytes, trace_step
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import bench
import sample
import train
from benchmarks.options import plan_for
from benchmarks.reference import tensors
from checkpoint.folder import open_folder
from checkpoint.load import load
from common.errors import Refusal
from configure import settings
from data import loader
from engine import state
from engine.batch import Batching
from engine.device import Device
from engine.ranks import Ranks
from layers import quantised
from layers.architecture import RunOptions
from layers.lora import LoRA
from layers.quantised import Packing
from plan import fit, speed
from runs.build import open_engine
from zoo import qwen3_moe

FORMS = [("gpt_oss", "mxfp4"), ("qwen3_moe", "fp8"), ("qwen3_5_moe_text", "fp8"), ("ministral3", "fp8  whole")]
DESKTOP = flags(lora_rank=16, block_size=2048, batch_size=2, step_tokens=32768, dry_run=True)


def decoded(packing, codes, scales, dtype):
    out = torch.empty(packing.matrices, dtype=dtype)
    operands = packing.operands(codes.view(torch.uint8).flatten(), scales.view(torch.uint8).flatten(), out)
    quantised.decode_in_bands(packing, operands | quantised.TABLES)
    return out


def assert_same_bits(ours, theirs):
    assert ours.isnan().equal(theirs.isnan())
    assert ours.nan_to_num().contiguous().view(torch.uint8).equal(theirs.nan_to_num().contiguous().view(torch.uint8))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_every_code_and_scale_decodes_as_in_transformers(dtype, monkeypatch):
    """But for MXFP4's scale 255, which stands for NaN and is refused."""
    monkeypatch.setattr(quantised, "_BAND", 1500)  # so that bands end inside tiles
    blocks = torch.arange(256, dtype=torch.uint8).view(16, 16).expand(3, 85, 16, 16).contiguous()
    scales = torch.arange(255, dtype=torch.uint8).view(3, 85, 1).expand(3, 85, 16).contiguous()
    theirs = convert_moe_packed_tensors(blocks, scales, dtype=dtype)
    assert_same_bits(decoded(Packing("mxfp4", (3, 85, 512), (1, 32)), blocks, scales, dtype).mT, theirs)

    scales = torch.arange(0x2000, 0x4400).short().view(torch.bfloat16).float().view(-1, 8)
    scales = torch.cat((scales, torch.rand(64, 8, generator=torch.Generator().manual_seed(0))))
    codes = torch.arange(256, dtype=torch.uint8).view(4, 64).repeat(len(scales), 8).view(torch.float8_e4m3fn)
    theirs = Fp8Dequantize(None)._dequantize_one(codes, scales, dtype)
    assert_same_bits(decoded(Packing("fp8", (1, *codes.shape), (4, 64)), codes, scales, dtype)[0], theirs)


def make_packed(variant, method):
    make(variant, hidden_size=64, intermediate_size=96)
    quantise(method)
    return LORA | dict(lora_targets="all-linear" + ",experts" * (variant != "ministral3"), max_iters=3)


@pytest.mark.parametrize(("variant", "method"), FORMS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.every_other
def test_a_packed_base_gives_the_bits_of_the_decoded_one(variant, method, dtype, capsys):
    usual = make_packed(variant, method) | dict(dtype=dtype, clip_mode="running", eval_iters=1)
    expected = run(CHATS, "decoded", **usual | dict(init_from="plain"))
    assert "as published" not in capsys.readouterr().out
    run(CHATS, **usual | dict(max_iters=2, eval_interval=3))
    assert "as published" in capsys.readouterr().out
    resumed = run(CHATS, **usual, state_dir="scratch", recompute="all")
    assert [row for row in resumed if "loss" in row] == [row for row in expected if "loss" in row]
    assert_same(stored("out/latest"), stored("decoded/latest"))


@pytest.mark.parametrize(("variant", "method"), FORMS[:2])
@pytest.mark.slow
@pytest.mark.every_other
def test_so_it_does_on_ranks_in_samples_and_merged(variant, method, capsys):
    usual = make_packed(variant, method) | dict(gradient_accumulation_steps=3, learning_rate=0.01)
    torchrun(3, **usual)
    for ours, expected in zip(log(), run(CHATS, "decoded", **usual | dict(init_from="plain")), strict=True):
        assert ours == pytest.approx(expected, rel=1e-5)
    texts = []
    for adapter in ("out", "decoded"):
        capsys.readouterr()
        sample.main(flags(out_dir=adapter, start="The", temperature=0, max_new_tokens=8))
        texts.append(capsys.readouterr().out)
    assert texts[0] == texts[1]
    run(CHATS, "merged", init_from="out/latest", block_size=96, max_iters=0, eval_iters=0, save_optimizer=False)
    torch.testing.assert_close(reopen("merged/latest")(X).logits, our_logits("decoded/latest", X), rtol=0, atol=1e-4)


@pytest.mark.parametrize("save", [True, False])
def test_frozen_experts_are_decoded_if_they_go_into_checkpoints(save, capsys):
    make_packed("gpt_oss", "mxfp4")
    usual = dict(block_size=96, freeze="*experts*", max_iters=2, save=save)
    ours = run(CHATS, init_from="source", **usual)
    assert ("as published" in capsys.readouterr().out) != save
    assert ours == run(CHATS, "decoded", init_from="plain", **usual)


def test_the_host_holds_the_published_bytes_and_the_plan_covers_the_step():
    usual = make_packed("gpt_oss", "mxfp4")
    s, _ = settings.read(flags(**usual | dict(block_size=512), batch_size=1, device="cpu", recompute="all"))
    folder, plan = plan_for(s)
    load(folder, states := state.allocate(plan.work.units, Device()), Ranks())
    on_disk = [t for name, t in stored("source").items() if name.endswith(("_blocks", "_scales"))]
    assert sum(it.weight.nbytes for it in states.values() if it.unit.packed) == sum(t.nbytes for t in on_disk)
    assert all(t.equal(stored("plain")[name]) for name, t in tensors(states).items() if "lora" not in name)
    assert 1 <= tensor_bytes(plan) / trace_step(plan, "cpu").peak < 1.5


@pytest.mark.parametrize("options", [dict(resident=["embedding", "block1-frozen"]), dict(in_place=True)], ids=str)
def test_what_is_resident_is_not_uploaded_again_and_changes_no_bit(options):
    units = TINY.units(RunOptions(lora=LoRA(rank=2, alpha=3)))
    frozen = [segment.name for unit in units for segment in unit.segments() if not segment.trained]
    options = options | dict(resident=frozenset(options.get("resident", frozen)))
    with engine_of(units, keep=1) as plain, engine_of(units, keep=1, **options) as engine:
        for i in range(3):
            assert engine.step(*batches_of(i), ADAMW) == plain.step(*batches_of(i), ADAMW)
            for name in options["resident"] if "in_place" not in options else ():
                engine.states[name].weight.fill_(torch.nan)
        engine.drain()
        plain.drain()
        trained = {name: t for name, t in everything(plain.states).items() if "lora" in name}
        assert_same({name: everything(engine.states)[name] for name in trained}, trained)
        head = engine.forward(batches_of(0)[0][:1], engine.units)[0]["lm_head.weight"]
        assert (head.data_ptr() == engine.states["head"].weight.data_ptr()) == ("in_place" in options)


@pytest.mark.parametrize(
    ("variant", "method", "name", "value"),
    [
        ("gpt_oss", "mxfp4", "1.mlp.experts.down_proj_scales", 255),
        ("gpt_oss", "mxfp4", "1.mlp.experts.down_proj_scales", 254),
        ("qwen3_moe", "fp8", "0.mlp.experts.3.up_proj.weight", torch.nan),
        ("qwen3_moe", "fp8", "0.mlp.experts.3.up_proj.weight_scale_inv", torch.inf),
        ("qwen3_moe", "fp8", "0.mlp.experts.3.up_proj.weight_scale_inv", None),
        ("gpt_oss", "mxfp4", "1.mlp.experts.down_proj_scales", None),
    ],
)
def test_a_broken_packed_tensor_is_named(variant, method, name, value):
    usual, weights = make_packed(variant, method), stored("source")
    if value is None:
        del weights[f"model.layers.{name}"]
    else:
        weights[f"model.layers.{name}"].view(-1)[-1] = value
    save_file(weights, "new")
    Path("new").replace("source/model.safetensors")
    message = f"{name} is missing" if value is None else f"layers.{name[:13]}.*_proj holds a non-finite"
    with pytest.raises(Refusal, match=message):
        run(CHATS, **usual)


def test_a_packed_base_that_has_changed_is_refused():
    usual = make_packed("qwen3_moe", "fp8")
    run(CHATS, **usual)
    weights = stored("source")
    weights["model.layers.1.mlp.experts.5.down_proj.weight_scale_inv"][1, 1] *= 2
    save_file(weights, "new")
    Path("new").replace("source/model.safetensors")
    for attempt in (dict(out_dir="merged", init_from="out/latest", block_size=96), usual):
        with pytest.raises(Refusal, match="changed"):
            run(CHATS, **attempt)


@pytest.mark.parametrize("adapter", ["decoded", "experts"])
def test_stored_adapters_on_a_packed_base_go_on(adapter):
    """`decoded` has a checksum of the base's decoded values. The losses are those of the code that wrote each."""
    examples = ROOT / "tests/stored/packed"
    shutil.copytree(examples / "base", "base")
    shutil.copytree(examples / adapter, "out/latest")
    train.main(["--init_from=resume", f"--dataset={CHATS}", "--max_iters=4"])
    assert log(key="loss") == pytest.approx(json.loads((examples / "expected.json").read_text())[adapter], rel=1e-5)
    assert open_folder("out/latest").adapter.base_checksum.startswith("packed-")


class Allocations(TorchDispatchMode):
    shapes = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not op.is_view and not result.is_meta:
            self.shapes = self.shapes | {tuple(result.shape)}
        return result


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("gpt_oss", "all-linear,experts"),
        ("qwen3_moe", "experts"),
        ("qwen3_5_moe_text", "q_proj,layers.0.mlp.experts.gate_up_proj,layers.1.mlp.experts.down_proj"),
    ],
)
def test_ten_steps_of_expert_adapters_equal_peft(family, targets, tokens):
    make(family, **{"intermediate_size" if family == "gpt_oss" else "moe_intermediate_size": 24})
    usual = LORA | dict(lora_targets=targets, learning_rate=1e-3, gradient_accumulation_steps=2, grad_clip=0.01)
    run(tokens, "start", **usual, max_iters=0)
    theirs = with_peft("start/latest", is_trainable=True)
    with Allocations() as allocations:
        run(tokens, **usual, max_iters=10)
    stacks = {tuple(p.shape) for p in theirs.parameters() if p.ndim == 3 and len(p) == 8}
    assert len(stacks) == 2 and not allocations.shapes & (stacks | {(e, b, a) for e, a, b in stacks})
    assert any(shape[:1] == (8,) and 4 in shape[1:] for shape in allocations.shapes)  # the adapters' own gradients

    trained = [p for p in theirs.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-3, (0.9, 0.95), weight_decay=0.1)
    split = loader.Dataset(str(tokens)).split("train", 96, 256)
    for i, ours in enumerate(log()):
        (batch,) = split.take(4 * i, 4, 1337).batches(Batching(10**6))
        loss = F.cross_entropy(theirs(batch.x).logits.flatten(0, 1), batch.y.flatten())
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, 0.01)
        optimizer.step()
        assert (ours["loss"], ours["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=2e-5)
    assert_near(load_file("out/latest/adapter_model.safetensors"), peft.get_peft_model_state_dict(theirs), 2e-4)

    expected = with_peft("out/latest")(X).logits
    run(tokens, "merged", init_from="out/latest", max_iters=0, eval_iters=0, save_optimizer=False)
    for logits in (our_logits("out/latest", X), reopen("merged/latest")(X).logits):
        torch.testing.assert_close(logits, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_moe"])
@pytest.mark.parametrize(
    "targets", [["mlp.experts.down_proj", "mlp.experts.gate_up_proj"], ["1.mlp.experts.down_proj"]]
)
def test_expert_adapters_that_peft_wrote_are_read_and_trained_on(family, targets, tokens):
    adapters = peft.LoraConfig(r=2, target_modules=["v_proj"], target_parameters=targets, init_lora_weights=False)
    theirs = peft.get_peft_model(make(family), adapters)
    theirs.save_pretrained("theirs")
    torch.testing.assert_close(our_logits("theirs", X), theirs(X).logits, rtol=0, atol=1e-5)
    run(tokens, init_from="theirs", lora_rank=2, lora_targets="experts", max_iters=0)
    torch.testing.assert_close(with_peft("out/latest")(X).logits, theirs(X).logits, rtol=0, atol=1e-5)


def test_what_cannot_be_done_is_refused_with_a_way_out(tokens, monkeypatch):
    make("ministral3")
    with pytest.raises(Refusal, match="experts matches none"):
        run(tokens, **LORA, lora_targets="experts")
    peft.get_peft_model(
        reopen("source"), peft.LoraConfig(lora_dropout=0.1, target_modules="all-linear")
    ).save_pretrained("a")
    with pytest.raises(Refusal, match="set lora_dropout to 0 in its adapter_config.json"):
        run(tokens, init_from="a", lora_rank=8)
    for config in ({"quant_method": "gptq"}, {"quant_method": "fp8", "weight_block_size": [0]}):
        edit_config(quantization_config=config)
        with pytest.raises(Refusal, match="gptq|weight_block_size"):
            run(tokens, **LORA)
    make("qwen3_moe")
    monkeypatch.setattr(qwen3_moe.experts.Groups, "project", lambda g, w, name, rows: g.linear(rows, w[name].mT))
    with pytest.raises(Refusal, match="never uses the adapter mlp.experts"):
        run(tokens, **LORA | dict(block_size=19), lora_targets="experts")


def desktop_plan(name, *words):
    s, _ = settings.read([published.stand_in(name, Path("shape"))[0], *DESKTOP, *words])
    return plan_for(s)[1]


@pytest.mark.parametrize(
    ("name", "gpu", "host", "targets"),
    [
        ("openai/gpt-oss-120b", 24, 80, "all-linear"),
        ("openai/gpt-oss-120b", 24, 96, "all-linear,experts"),
        ("openai/gpt-oss-20b", 12, 24, "all-linear"),
        ("Qwen/Qwen3-30B-A3B-FP8", 24, 48, "all-linear"),
    ],
)
def test_the_plan_fits_a_desktop(name, gpu, host, targets):
    plan = desktop_plan(name, *flags(gpu_memory_gb=gpu, host_memory_gb=host, lora_targets=targets))
    assert plan.placement.chunk == 4096 and not plan.placement.in_place


def test_the_heads_chunk_shrinks_just_as_far_as_it_must():
    more, less = (desktop_plan("openai/gpt-oss-20b", *flags(gpu_memory_gb=gb, host_memory_gb=24)) for gb in (10, 8))
    assert more.placement.chunk == 2048 > less.placement.chunk


def test_spare_memory_goes_to_what_saves_most_time():
    """A short step waits for PCIe, and a long one for its recompute."""
    machine = flags(machine="H100", host_memory_gb=100, batch_size=8)
    kept = []  # of the blocks that could keep their activations
    for tokens in (2048, 32768, 65536):
        plan = desktop_plan("openai/gpt-oss-120b", *machine, f"--step_tokens={tokens}")
        all_for_activations = fit._place_activations(plan.sizes, plan.machine)
        all_for_weights = fit._with_resident_weights(fit._changed(all_for_activations, keep=0))
        seconds = [speed.seconds(p) for p in (plan, all_for_activations, all_for_weights)]
        assert seconds[0] == min(seconds) < max(seconds) and not plan.lacks()
        kept.append(plan.placement.keep / max(1, all_for_activations.placement.keep))
    assert kept[0] < kept[-1]


def test_on_a_spark_frozen_weights_are_counted_once():
    plan = desktop_plan("openai/gpt-oss-120b", "--machine=SPARK", "--recompute=all")
    assert plan.placement.in_place and sum(plan.host) < 92e9


@pytest.mark.parametrize(("words", "least"), [("--machine=RTX4090", 2800), ("--machine=H200 --batch_size=8", 10000)])
def test_the_desktop_config_is_predicted_to_be_fast(words, least):
    shape = published.stand_in("openai/gpt-oss-120b", Path("shape"))
    bench.main(["predict", "configure/gpt_oss_120b_lora.py", *shape, *words.split(), "--json=figures.json"])
    figures = json.loads(Path("figures.json").read_text())
    assert figures["tokens"] / figures["seconds"] > least and figures["host_bytes"] < 80e9


@pytest.mark.parametrize(
    ("host", "verdict"), [(48, "FP8 would fit"), (30, "FP8 would not fit, and one in MXFP4 would fit")]
)
def test_the_plan_says_whether_a_quantised_release_would_fit(host, verdict):
    with pytest.raises(Refusal, match=f"A release in {verdict}"):
        desktop_plan("Qwen/Qwen3-30B-A3B", *flags(gpu_memory_gb=24, host_memory_gb=host))


def test_an_evaluation_leaves_all_the_weights_that_fit_on_the_device():
    plan = desktop_plan(
        "openai/gpt-oss-20b", "--machine=RTX5090", "--host_memory_gb=32", "--lora_rank=0", "--eval_only"
    )
    assert plan.device.frozen_weights == plan.host.weights < 14e9


def test_ranks_agree_on_what_is_resident(monkeypatch):
    s, _ = settings.read(flags(lora_rank=2, device="cpu", n_layer=1))
    _, plan = plan_for(s)
    roomy = plan.placement._replace(in_place=False)
    crowded = roomy._replace(resident=frozenset(["head"]))
    monkeypatch.setattr(plan.machine.ranks, "agree", lambda own: [own, (1, crowded)])
    with open_engine(plan._replace(placement=roomy, machine=plan.machine._replace(device_free=2)), threads=1) as engine:
        assert len(roomy.resident) == 3 and engine._weights._resident.keys() == {"head"}
