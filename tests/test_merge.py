"""Merging an adapter: the update survives bfloat16, and quantised tensors that it leaves alone stay as they are."""

import json
import shutil
from pathlib import Path

import numpy as np
import published
import pytest
import torch
from helpers import assert_same, run, saved
from safetensors.torch import load_file, save_file
from test_adapters import LORA, X
from test_peft import llama
from test_pretrained import our_logits
from test_zoo import CHATS, make, quantise, reopen, stored

import train
from checkpoint import carried, merge
from common.errors import Refusal


def merged(out_dir="merged", *words):
    usual = ["--init_from=out/latest", "--max_iters=0", "--save_optimizer=False", "--dtype=bfloat16"]
    train.main([*usual, f"--out_dir={out_dir}", *words])
    return stored(f"{out_dir}/latest")


@pytest.fixture
def small_update():
    """An adapter whose update is about a tenth of bfloat16's spacing. Returns the base, and the update."""
    llama().bfloat16().save_pretrained("source")
    run(CHATS, **LORA | dict(lora_alpha=4), lora_targets="q_proj,down_proj", max_iters=0)
    base, pairs, update = stored("source"), load_file("out/latest/adapter_model.safetensors"), {}
    for name in [name for name in pairs if "lora_B" in name]:
        target = name.removeprefix("base_model.model.").replace(".lora_B", "")
        up, down = torch.randn_like(pairs[name]), pairs[name.replace("lora_B", "lora_A")]
        pairs[name] = up * 0.1 * 2**-7.5 * base[target].float().abs().mean() / (up @ down).abs().mean()
        update[target] = pairs[name] @ down
    save_file(pairs, "new")
    Path("new").replace("out/latest/adapter_model.safetensors")
    shutil.rmtree("out/latest/optimizer")
    return base, update


def test_a_merge_keeps_an_update_far_below_the_spacing(small_update, monkeypatch):
    base, update = small_update
    result = merged()
    moved = sum(((result[name].float() - base[name].float()) * step).sum() for name, step in update.items())
    assert moved / sum(step.square().sum() for step in update.values()) == pytest.approx(1, abs=0.2)  # of 7,000 weights
    assert all(result[name].equal(tensor) for name, tensor in base.items() if name not in update)

    monkeypatch.setattr("checkpoint.tensors.AT_ONCE", 104)
    monkeypatch.setattr(carried, "_SHARD_BYTES", 9000)
    assert_same(merged("again"), result)
    assert len(list(Path("again/latest").glob("model-0*"))) > 3 and reopen("again/latest")
    assert_same(merged("full", "--save_optimizer=True"), result)
    weights = saved("full/latest")
    assert all(weights[f"{name} weight"].equal(result[name].float()) for name in update)


def test_stochastic_rounding_is_unbiased_and_leaves_alone_what_has_not_changed():
    generator = np.random.default_rng(0)
    values = torch.from_numpy(generator.uniform(1, 2, 10**6) * generator.choice([-1, 1], 10**6)).bfloat16().float()
    step = np.float32(0.1 * 2**-7 * generator.choice([-1, 1], 10**6))
    moved = merge.add(values.numpy(), step, "BF16", "a", 0) - values.numpy()
    assert moved @ step / (step @ step) == pytest.approx(1, abs=0.02)
    still = np.float32([-0.0, 0.0, 1.5])
    assert merge.add(still, 0 * np.ones(3, np.float32), "BF16", "a", 5).tobytes() == still.tobytes()


@pytest.mark.parametrize("words", [[], ["--save_optimizer=True"]])
def test_merging_again_after_more_training_never_keeps_the_old_weights(words):
    llama()
    run(CHATS, **LORA, max_iters=1)
    first = merged("merged", *words)
    run(CHATS, **LORA, max_iters=3)
    with pytest.raises(Refusal, match="--overwrite=True"):
        merged("merged", *words)
    again = merged("merged", *words, "--overwrite=True")
    assert_same(again, merged("fresh"))
    assert not all(again[name].equal(first[name]) for name in first)


@pytest.mark.parametrize(
    ("variant", "method", "targets", "decoded"),
    [
        ("gpt_oss", "mxfp4", "all-linear", ()),
        ("gpt_oss", "mxfp4", "layers.0.mlp.experts.down_proj", ("experts.",)),
        ("qwen3_moe", "fp8", "q_proj", ("q_proj", "k_proj", "v_proj")),
        ("qwen3_moe", "fp8", "o_proj,layers.0.mlp.experts.down_proj", ("o_proj", "layers.0.mlp.experts.")),
    ],
)
def test_what_no_adapter_touches_stays_quantised(variant, method, targets, decoded):
    make(
        variant,
        hidden_size=96,
        intermediate_size=96,
        head_dim=12,
        **{"moe_intermediate_size": 24} if method == "fp8" else {},
    )
    quantise(method)
    run(CHATS, **LORA, lora_targets=targets, max_iters=2, learning_rate=0.01)
    result = merged("merged", "--dtype=float32")
    scales = [name for name in stored("source") if "scale" in name]
    kept = [name for name in scales if not any(part in name for part in decoded)]
    assert [name for name in scales if name in result] == kept
    assert all(result[name].equal(stored("source")[name]) for name in kept)
    assert ("quantization_config" in json.loads(Path("merged/latest/config.json").read_text())) == bool(kept)
    wanted = our_logits("out/latest", X)
    torch.testing.assert_close(our_logits("merged/latest", X), wanted, rtol=0, atol=2e-5)
    theirs = reopen("merged/latest").float()
    assert (theirs(X).logits - wanted).norm() < 0.02 * wanted.norm()  # transformers decodes to bfloat16


def test_a_merge_that_fails_or_lacks_disk_leaves_no_model(small_update, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Refusal, match="too little disk"):
        patch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(1, 1, 1000))
        merged()
    assert not list(Path("merged").glob("step-*"))

    def killed(path, header, tensors):
        path.write_bytes(header)
        shutil.copytree("merged", "killed", symlinks=True)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(carried, "write", killed)
        merged()
    (folder,) = Path("killed").glob("step-*")
    assert not Path("killed/latest").exists() and (folder / "unfinished.json").exists()
    with pytest.raises(Exception, match="not fully covered|incomplete"):
        reopen(folder)
    assert merged("killed") and not folder.exists()


def test_the_plan_merges_gpt_oss_120b_on_a_desktop(capsys):
    published.stand_in("openai/gpt-oss-120b", Path("shape"))
    Path("out/latest").mkdir(parents=True)
    config = dict(base_model_name_or_path="shape", r=1, lora_alpha=1)
    Path("out/latest/adapter_config.json").write_text(json.dumps(config))
    pair = {"lora_A": torch.ones(1, 2880), "lora_B": torch.ones(4096, 1)}
    pair = {f"base_model.model.model.layers.0.self_attn.q_proj.{name}.weight": t for name, t in pair.items()}
    save_file(pair, "out/latest/adapter_model.safetensors")
    merged("merged", "--dry_run", "--host_memory_gb=32")
    assert "116.83B parameters" in capsys.readouterr().out
