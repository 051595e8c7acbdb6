"""The real CUDA path, on the null GPU. `make cuda-check` runs these; each run is a process of its own."""

import json
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, TEXT, finish, flags, log, start

from benchmarks import published
from configure import settings
from data import prepare

CARDS = {  # every config for a GPU, and the GB of the card that it names
    "qwen3_5_122b": 141,
    "qwen3_5_27b": 80,
    "gpt_oss_120b": 141,
    "gpt_oss_120b_lora": 32,
    "qwen3_30b_a3b": 80,
    "gpt7b_512k": 96,
    "gpt120b": 141,
    "gpt72b": 141,
    "gpt32b": 80,
    "gpt14b": 80,
    "gpt7b": 80,
    "gpt124m": 12,
}
SMALL = flags(n_layer=2, n_embd=256, n_head=4, n_kv_head=2, n_hidden=512, vocab_size=512, batch_size=4, block_size=256)


def succeed(script, *words, gb=80):
    code, out, err = finish(start(script, *words, env=os.environ | {"NULL_GPU_GB": str(gb)}), seconds=800)
    assert code == 0, err[-4000:]
    return out


def probe(*words, gb=80, root=ROOT):
    """What two steps of train.py do on the device. The words may change any of these settings."""
    Path("tokens").mkdir(exist_ok=True)
    for split in ("train", "val"):
        np.zeros(2**20 + 1, np.uint16).tofile(f"tokens/{split}.bin")
    usual = flags(dataset="tokens", host_memory_gb=5000, max_iters=2, eval_iters=0, save=False)
    configs = [word for word in words if word.endswith(".py")]
    rest = [word for word in words if word not in configs]
    succeed(root / "tests/cuda/probe.py", "figures.json", *configs, *usual, *rest, gb=gb)
    return json.loads(Path("figures.json").read_text())


def faults(figures, tight=False):
    """The promises that a run has broken."""
    steady = figures["steps"][1:]
    broken = {
        "over the plan": figures["peak"] > figures["planned"] or figures["reserved"] > figures["budget"],
        "far under the plan": tight and figures["peak"] < 0.85 * figures["planned"],
        "a sync in a layer": any(step["syncs"] for step in steady if not step["graphs"]),
        "quadratic attention": figures["widest_batched_product"] >= 256,
        "compiles in the steady state": any(step["graphs"] for step in steady[len(steady) // 2 :]),
        "more than two graphs": max(figures["graphs"].values(), default=0) > 2,
    }
    return {fault for fault, found in broken.items() if found}


def stand_in(config, **changes):
    """For a config that starts from a published model: that model's shape, with nothing to download."""
    name = settings.read([f"configure/{config}.py"])[0].init_from
    return [] if name == "scratch" else published.stand_in(name, Path("shape"), **changes)


def conversations(n=400):
    """From two tokens to over a thousand."""
    lengths = random.Random(0)
    replies = ["x" * int(lengths.choice((1, 1, 8)) * lengths.lognormvariate(3, 1.3) + 1) for _ in range(n)]
    turns = [[{"role": "user", "content": ""}, {"role": "assistant", "content": reply}] for reply in replies]
    Path("chats.jsonl").write_text("\n".join(json.dumps({"messages": messages}) for messages in turns))
    Path("bare.jinja").write_text("{% for m in messages %}{{ m.content + eos_token }}{% endfor %}")
    tokenizer = ROOT / "tests/stored/format1/data/tokenizer"
    prepare.main(["chats.jsonl", "--out=chats", f"--tokenizer={tokenizer}", "--chat_template=bare.jinja"])
    return "--dataset=chats"


@pytest.mark.parametrize(
    "switches", ["--qkv_bias --recompute=all", "--qk_norm --qkv_bias --tie_embeddings --dropout=0.1"]
)
def test_conversations_of_any_length_need_two_graphs(switches):
    """Wide enough for Inductor's thresholds on size to lie among the micro-batches."""
    sizes = flags(n_layer=2, n_embd=2048, n_head=16, n_kv_head=4, vocab_size=512, block_size=1001, batch_size=8)
    figures = probe(*sizes, conversations(), "--max_iters=12", "--gradient_accumulation_steps=8", *switches.split())
    assert not faults(figures) and figures["graphs"]


MISTRAL_ROPE = dict(rope_type="yarn", factor=16.0, original_max_position_embeddings=512, llama_4_scaling_beta=0.1)
MISTRAL_3B = dict(model_type="ministral3", hidden_size=3072, num_attention_heads=32, intermediate_size=9216)
ZOO = {  # cut so that two layers hold each kind of block
    "gpt_oss": ("openai/gpt-oss-120b", dict(num_local_experts=8)),
    "qwen3_5_moe": ("Qwen/Qwen3.5-122B-A10B", dict(hidden_size=1024, num_experts=16, full_attention_interval=2)),
    "qwen3_5": ("Qwen/Qwen3.5-27B", dict(hidden_size=1024, intermediate_size=2048, full_attention_interval=2)),
    "qwen3_moe": ("Qwen/Qwen3-30B-A3B", dict(num_experts=16)),
    "ministral3": ("meta-llama/Llama-3.1-70B", MISTRAL_3B | dict(rope_parameters=MISTRAL_ROPE)),
}


@pytest.mark.parametrize("family", ZOO)
def test_so_do_the_families_in_the_zoo(family):
    name, changes = ZOO[family]
    shape = published.stand_in(name, Path("shape"), num_hidden_layers=2, vocab_size=512, **changes)
    words = flags(block_size=1001, batch_size=8, gradient_accumulation_steps=8, max_iters=12, recompute="all")
    if "num_experts_per_tok" in published.CONFIGS[name]:
        words.append("--router_loss=0.01")
    figures = probe(*shape, *words, conversations())
    assert not faults(figures) and figures["graphs"]


@pytest.mark.parametrize("config", CARDS)
def test_each_config_steps_at_full_size(config):
    figures = probe(f"configure/{config}.py", *stand_in(config), gb=CARDS[config])
    print(f"{config}: peak {figures['peak'] / 1e9:.1f} GB, planned {figures['planned'] / 1e9:.1f} GB")
    assert not faults(figures, tight=config != "gpt124m")
    assert all(step["attention_calls"] for step in figures["steps"])  # cuDNN, the fastest on Hopper


def test_with_room_for_every_graph_no_product_is_launched_twice():
    figures = probe("configure/gpt7b.py", "--gradient_accumulation_steps=2", "--clip_mode=running", gb=141)
    block, head = 2 * 3584 * (3584 + 512) + 3 * 3584 * 18944, 152064 * 3584
    ratio = figures["steps"][1]["matrix_flop"] / (6 * 32768 * (28 * block + head))
    print(f"matrix FLOP launched over the least possible: {ratio:.4f}")
    assert ratio == 1 and not faults(figures, tight=True)


def test_at_long_context_attention_runs_forward_once_and_evaluation_fits():
    words = ["configure/gpt7b_512k.py", "--n_layer=4"]
    assert (
        probe(*words, "--max_iters=1", gb=75)["steps"][0]["attention_calls"] == 2 * 4 * 4
    )  # directions, layers, key heads
    assert not faults(probe(*words, "--eval_only", "--eval_iters=2", gb=40), tight=True)


def test_the_delta_net_is_charged_for_its_bytes_and_launches():
    """A 27B block at 16k tokens."""
    figures = probe("configure/qwen3_5_27b.py", *stand_in("qwen3_5_27b", num_hidden_layers=1, vocab_size=512),
        "--gradient_accumulation_steps=1", "--recompute=all", "--count-bytes")  # fmt: skip
    forward, _, backward = map(sum, figures["kernels"])
    forward += figures["in_operators"]["forward"]
    backward += figures["in_operators"]["forward"] + figures["in_operators"]["backward"]
    print(f"{forward / 1e9:.1f} GB forward, {backward / 1e9:.1f} backward, {figures['steps'][1]['launches']} launches")
    assert [forward, backward] == pytest.approx(figures["charged"], rel=0.1)
    assert 0 < figures["steps"][1]["launches"] - figures["charged_launches"] < 400  # the large kernels, and the head


def test_a_frozen_tensor_costs_no_product_and_backward_stops_at_the_lowest_that_trains():
    frozen = "model.embed_tokens.*,model.layers.[02].*,model.layers.3.mlp.*,lm_head.*"
    figures = probe(*SMALL, "--n_layer=4", "--compile=False", f"--freeze={frozen}")
    attention, mlp, head = 2 * 256 * (256 + 128), 3 * 256 * 512, 512 * 256
    products = (1 + 3 + 2) * (attention + mlp) + 3 * attention + 2 * mlp + 2 * head
    assert figures["steps"][1]["matrix_flop"] == 2 * 1024 * products and not figures["steps"][1]["syncs"]


def test_no_config_is_left_out():
    configs = {path.stem for path in ROOT.glob("configure/*.py") if "\nout_dir" in path.read_text()}
    assert configs == {*CARDS, "finetune"}


def test_training_evaluation_saving_resuming_and_sampling():
    Path("a.txt").write_text(TEXT * 9)
    prepare.main(["a.txt", "--out=text", "--tokenizer=bytes", "--val_fraction=0.2"])
    words = [*SMALL, *flags(dataset="text", eval_interval=2, eval_iters=2)]
    assert "bfloat16 on cuda" in succeed("train.py", *words, "--max_iters=2")
    assert "resuming from out/latest at step 2" in succeed("train.py", *words, "--max_iters=7")
    assert (len(log(key="loss")), len(log(key="val_loss"))) == (7, 5)
    for more in ([], ["--dtype=float32"]):
        assert succeed("sample.py", "--device=cuda", "--start=The", "--max_new_tokens=3", *more).startswith("The")


def test_the_bytes_moved_outside_the_products_are_what_the_predictor_charges():
    figures = probe(
        "configure/gpt7b.py", "--n_layer=1", "--vocab_size=512", "--max_iters=1", "--recompute=all", "--count-bytes"
    )
    forward, _, backward = map(sum, figures["kernels"])
    print(f"a 7B block and 16k tokens: {forward / 1e9:.1f} GB forward, {backward / 1e9:.1f} GB backward")
    assert [forward, backward] == pytest.approx(figures["charged"], rel=0.03)
    assert not figures["inlined_rotation"]


def test_the_checkpointed_baseline_launches_no_more_products_than_we_do():
    launched = json.loads(
        succeed("tests/cuda/baseline.py", *SMALL, "--tile_size=2048", "--recompute=all").splitlines()[-1]
    )
    assert launched["checkpointed"] == launched["nanomega"] > launched["resident"]


def test_the_gpu_check_gets_as_far_as_its_values():
    """No value is right here, so a part about values must fail on just that, and any other must pass."""
    words = ["gpu-check", "--parts=parity,scaling,wide,rates", "--threads=1"]
    code, out, _ = finish(start("bench.py", *words), seconds=800)
    assert code == 1 and out.count("Refusal: the errors are over their limits") == 3, out
    assert "## rates: ok" in out and "--gpu_memory_gb=80" in out


ATTENTION = "y = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=q.size(1) != k.size(1))"
LINEAR = "def linear(w: Weights, name: str, x: Tensor) -> Tensor:\n"
BREAKS = {
    "over the plan": (
        "stream.py",
        "= Lanes(device)\n",
        "= Lanes(device)\n        self._ = device.empty(2**33, torch.uint8)\n",
    ),
    "far under the plan": ("configure/needs.py", "_TOKEN_BYTES = 16", "_TOKEN_BYTES = 2**18"),
    "a sync in a layer": ("model.py", LINEAR, f"{LINEAR}    x.sum().item()\n"),
    "quadratic attention": ("layers/attention.py", ATTENTION, "y = (q @ q.mT).softmax(-1) @ q"),
}


def fork(name, old, new):
    shutil.copytree(ROOT, "fork", ignore=shutil.ignore_patterns(".*", "docs", "stored", "out", "out-*", "*.bin"))
    text = Path("fork", name).read_text()
    assert text.count(old) == 1
    Path("fork", name).write_text(text.replace(old, new))
    return Path("fork").absolute()


EAGER = ["configure/gpt7b.py", "--n_layer=12", "--compile=False", "--gradient_accumulation_steps=6"]


def test_the_eager_path_breaks_no_promise():
    assert not faults(probe(*EAGER), tight=True)


@pytest.mark.parametrize("fault", BREAKS)
def test_a_promise_that_is_broken_on_purpose_is_caught(fault):
    assert fault in faults(probe(*EAGER, root=fork(*BREAKS[fault])), tight=True)


def test_compiling_for_every_shape_is_caught():
    root = fork("replay.py", "torch._dynamo.maybe_mark_dynamic(t, dim)", "pass")
    words = [*SMALL, conversations(), "--batch_size=1", "--max_iters=4", "--dynamo-only"]
    assert faults(probe(*words, root=root)) >= {"compiles in the steady state", "more than two graphs"}
