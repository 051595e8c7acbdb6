"""The values that the CUDA path computes, on the null GPU with Triton's interpreter."""

import json
from pathlib import Path

import published
import pytest
from helpers import ROOT, TEXT, flags, log, run
from runs_on_it import fork, on_card, only, succeed

import train
from data import prepare

ROUNDING = 2**-8  # of one operation in bfloat16
LLAMA = "meta-llama/Llama-3.1-70B"
MISTRAL_ROPE = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=32, llama_4_scaling_beta=0.1)
BLOCKS = {  # a shape, its changes, and settings
    "qwen3 kept": (LLAMA, dict(model_type="qwen3", head_dim=16), ""),
    "qwen2 with adapters": (LLAMA, dict(model_type="qwen2"), "--recompute=all --lora_rank=8 --dynamic-shapes"),
    "ministral3": (LLAMA, dict(model_type="ministral3", head_dim=16, rope_parameters=MISTRAL_ROPE), "--recompute=all"),
    "gpt_oss": ("openai/gpt-oss-120b", {}, "--recompute=all --router_loss=0.1"),
    "gpt_oss kept": ("openai/gpt-oss-120b", {}, "--router_loss=0.1 --dynamic-shapes"),
    "qwen3_moe": ("Qwen/Qwen3-30B-A3B", {}, "--recompute=all --dynamic-shapes"),
    "qwen3_5": ("Qwen/Qwen3.5-27B", {}, "--dynamic-shapes"),
    "qwen3_5_moe": ("Qwen/Qwen3.5-122B-A10B", {}, "--recompute=all --router_loss=0.1"),
}
TINY = dict(n_embd=64, n_head=2, n_kv_head=1, block_size=64, max_iters=4, eval_iters=1, save=False)


def wrong_tensors(case, root=ROOT):
    """Those that are off by more than a few roundings, or by far more than the eager block is."""
    name, changes, words = BLOCKS[case]
    shape = published.stand_in(name, Path("shape"), **published.tiny(name, 64) | changes)
    script = [root / "tests/cuda/values.py", root / "tests/cuda/blocks.py", "errors.json"]
    succeed(*script, *shape, "--block_size=128", "--batch_size=2", *words.split())
    errors = json.loads(Path("errors.json").read_text())
    print(f"{case}: {len(errors)} tensors, off by at most {max(ours for ours, _ in errors.values()):.4f}")
    assert len(errors) > 10
    return [name for name, (ours, eager) in errors.items() if not ours < min(8 * ROUNDING, 2 * eager + ROUNDING)]


@pytest.mark.parametrize("case", only(BLOCKS, "gpt_oss"))
def test_a_compiled_bfloat16_block_matches_float64(case):
    assert not wrong_tensors(case)


DROPPED_WINDOW = (
    "layers/kernels.py",
    '"window_size_right": 0} if window else {}',
    '"window_size_right": 0} if 0 else {}',
)
# Inductor then writes a wrong exponential into its Triton kernels, and nothing else changes.
WRONG_TRITON = (
    "engine/compiler.py",
    "aten = torch.ops.aten\n",
    """aten = torch.ops.aten
from torch._inductor.codegen.triton import TritonOverrides
TritonOverrides.exp = staticmethod(lambda x: f"libdevice.exp(-{x})")
config.force_disable_caches = True
""",
)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("case", "fault"), [("ministral3", DROPPED_WINDOW), ("qwen3 kept", WRONG_TRITON)])
def test_a_planted_wrong_value_is_caught(case, fault):
    assert wrong_tensors(case, fork(*fault))


@pytest.mark.parametrize("kind", only(["text", "conversations"], "text"))
def test_the_tuned_path_passes_the_self_check_and_has_the_losses_of_the_cpu(kind):
    Path("a.txt").write_text(TEXT * 3)
    prepare.main(["a.txt", "--out=text", "--tokenizer=bytes", "--val_fraction=0.2"])
    chosen = TINY | dict(n_layer=2, batch_size=2, warmup_iters=2, lr_decay_iters=6, dataset="text")
    if kind == "conversations":
        chosen |= dict(dataset=ROOT / "tests/stored/format1/data", vocab_size=257, block_size=96, recompute="all")
    succeed("tests/cuda/values.py", ROOT / "train.py", *flags(**chosen))
    run(**chosen, out_dir="cpu")
    assert log(key="loss") == pytest.approx(log("cpu", "loss"), rel=1e-3)
    assert log(key="grad_norm") == pytest.approx(log("cpu", "grad_norm"), rel=2e-2)
    assert log(key="val_loss")[-1] == pytest.approx(log("cpu", "val_loss")[-1], rel=1e-3)


@pytest.mark.parametrize(
    ("name", "card"),
    [
        ("openai/gpt-oss-120b", dict(sm=89)),
        pytest.param("Qwen/Qwen3-30B-A3B-FP8", dict(sm=121), marks=pytest.mark.exhaustive),
    ],
)
def test_adapters_on_a_packed_base_have_the_losses_of_the_cpu(name, card, tokens):
    shape = published.stand_in(name, Path("shape"), **published.tiny(name, 64) | dict(num_hidden_layers=1))
    chosen = dict(block_size=64, batch_size=2, max_iters=3, eval_iters=0, save=False, decay_lr=False, dataset=tokens)
    words = [*shape, *flags(**chosen, lora_rank=8, lora_targets="all-linear,experts")]
    plan = " ".join(succeed("tests/cuda/values.py", ROOT / "train.py", *words, **card).split())
    assert "as published" in plan and ("where they lie" if card["sm"] == 121 else "stay on the device") in plan
    train.main([*words, "--device=cpu", "--out_dir=cpu"])
    assert log(key="loss") == pytest.approx(log("cpu", "loss"), rel=1e-3)
    assert log(key="grad_norm") == pytest.approx(log("cpu", "grad_norm"), rel=3e-2)


WRONG_KERNELS = {
    "attention in a window with sinks": DROPPED_WINDOW,
    "the experts' grouped GEMM": ("layers/grouped.py", "if dy.is_cuda:", "if False:"),
    "the matmul that adds into an fp32 sum": (
        "engine/compiler.py",
        "torch.addmm(total, a, b, out_dtype=total.dtype, out=total)",
        "total.copy_(total.bfloat16() + a @ b)",
    ),
    "the compiled block0": WRONG_TRITON,
    "fla-core's delta rule": ("layers/fla.py", "(dq, dk, dv, dg, d_beta)", "(dq, dk, dv, d_beta, dg)"),
}


@pytest.mark.parametrize("kernel", WRONG_KERNELS)
def test_the_self_check_names_a_planted_wrong_kernel(kernel):
    name = {"the compiled block0": LLAMA, "fla-core's delta rule": "Qwen/Qwen3.5-27B"}.get(
        kernel, "openai/gpt-oss-120b"
    )
    root = fork(*WRONG_KERNELS[kernel])
    shape = published.stand_in(name, Path("shape"), **published.tiny(name, 64))
    code, _, err = on_card(
        root / "tests/cuda/values.py", root / "train.py", *shape, "--block_size=64", "--batch_size=2"
    )
    assert code == 1 and f"wrong kernel, {kernel}:" in err and "Try " in err and "Traceback" not in err


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", ["eager", "scaling"])
def test_the_gpu_check_passes_on_a_healthy_card_of_24_gb(case, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{ROOT / 'tests'}:{ROOT / 'tests/gpu'}")
    out = succeed("tests/cuda/values.py", ROOT / "tests/gpu/parity.py", case, "--gpu_memory_gb=3", gb=24, sm=89)
    assert "of their movement" in out
