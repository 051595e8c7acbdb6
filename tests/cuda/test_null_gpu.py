"""The real CUDA path, on the null GPU. `make cuda-check` runs these; each run is a process of its own."""

import json
import os
from itertools import pairwise
from pathlib import Path

import published
import pytest
import torch
import transformers
from helpers import ROOT, TEXT, finish, flags, log, start
from runs_on_it import SMALL, conversations, faults, fork, only, probe, stand_in, succeed

from data import prepare
from layers import fla

CARDS = {  # every config for a GPU, and the GB of the card that it names
    "qwen3_5_122b": 141,
    "qwen3_5_27b": 80,
    "gpt_oss_120b": 141,
    "gpt_oss_120b_lora": 24,
    "qwen3_30b_a3b": 80,
    "gpt7b_512k": 96,
    "gpt120b": 141,
    "gpt72b": 141,
    "gpt32b": 80,
    "gpt14b": 80,
    "gpt7b": 80,
    "gpt124m": 12,
}


@pytest.mark.parametrize(
    "switches",
    [
        pytest.param("--qkv_bias --recompute=all", marks=pytest.mark.oldest),
        pytest.param("--qk_norm --qkv_bias --tie_embeddings --dropout=0.1", marks=pytest.mark.exhaustive),
    ],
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


@pytest.mark.parametrize("family", only(ZOO, "gpt_oss"))
def test_so_do_the_families_in_the_zoo(family):
    name, changes = ZOO[family]
    shape = published.stand_in(name, Path("shape"), num_hidden_layers=2, vocab_size=512, **changes)
    words = flags(block_size=1001, batch_size=8, gradient_accumulation_steps=8, max_iters=12, recompute="all")
    if "num_experts_per_tok" in published.CONFIGS[name]:
        words.append("--router_loss=0.01")
    figures = probe(*shape, *words, conversations())
    assert not faults(figures) and figures["graphs"]


@pytest.mark.parametrize("config", only(CARDS, "gpt120b", "gpt_oss_120b", "gpt_oss_120b_lora"))
def test_each_config_steps_at_full_size(config):
    figures = probe(f"configure/{config}.py", *stand_in(config), gb=CARDS[config])
    print(f"{config}: peak {figures['peak'] / 1e9:.1f} GB, planned {figures['planned'] / 1e9:.1f} GB")
    assert not faults(figures, tight=config != "gpt124m")
    assert all(step["attention_calls"] for step in figures["steps"])  # cuDNN, the fastest on Hopper


DESKTOPS = {
    "120b with experts": ("openai/gpt-oss-120b", "--lora_targets=all-linear,experts", dict(gb=24, sm=90)),
    "20b": ("openai/gpt-oss-20b", "", dict(gb=12, sm=90)),
    "fp8": ("Qwen/Qwen3-30B-A3B-FP8", "", dict(gb=24, sm=90)),
    "120b, much of it on the device": ("openai/gpt-oss-120b", "--batch_size=8", dict(gb=141, sm=90)),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", DESKTOPS)
def test_adapters_on_a_packed_base_stay_within_the_plan(case):
    name, words, card = DESKTOPS[case]
    figures = probe("configure/gpt_oss_120b_lora.py", *published.stand_in(name, Path("shape")), *words.split(), **card)
    print(f"{case}: peak {figures['peak'] / 1e9:.1f} GB, planned {figures['planned'] / 1e9:.1f} GB")
    assert not faults(figures)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "shapes", "moved"),
    [("openai/gpt-oss-120b", 2, 3.185e9 * (2 + 17 / 32)), ("Qwen/Qwen3-30B-A3B-FP8", 5, 3 * 622.9e6)],
)
def test_decoding_a_tensor_is_one_kernel(name, shapes, moved):
    """So it moves its operands and nothing else. The self-check compiles these first."""
    shape = published.stand_in(name, Path("shape"), num_hidden_layers=1, vocab_size=512)
    figures = probe("configure/gpt_oss_120b_lora.py", *shape, "--max_iters=1", "--step_tokens=4096", "--count-bytes")
    assert [len(kernels) == 1 for kernels in figures["kernels"][: shapes + 1]] == [True] * shapes + [False]
    assert figures["charged for decoding"] == pytest.approx(moved, rel=1e-3)


@pytest.mark.exhaustive
def test_with_room_for_every_graph_no_matmul_is_launched_twice():
    figures = probe("configure/gpt7b.py", "--gradient_accumulation_steps=2", "--clip_mode=running", gb=141)
    block, head = 2 * 3584 * (3584 + 512) + 3 * 3584 * 18944, 152064 * 3584
    ratio = figures["steps"][1]["matrix_flop"] / (6 * 32768 * (28 * block + head))
    print(f"matrix FLOP launched over the least possible: {ratio:.4f}")
    assert ratio == 1 and not faults(figures, tight=True)


@pytest.mark.exhaustive
def test_at_long_context_attention_runs_forward_once_and_evaluation_fits():
    words = ["configure/gpt7b_512k.py", "--n_layer=4"]
    assert (
        probe(*words, "--max_iters=1", gb=75)["steps"][0]["attention_calls"] == 2 * 4 * 4
    )  # directions, layers, key heads
    assert not faults(probe(*words, "--eval_only", "--eval_iters=2", gb=40), tight=True)


def assert_traffic(figures, forward, backward, documented):
    """The predictor never sees the compiler's kernels. It estimates them from the template, and so misses re-reads."""
    assert [forward, backward] == pytest.approx(documented, rel=0.03)
    assert sum(figures["charged"]) == pytest.approx(forward + backward, rel=0.15)


@pytest.mark.exhaustive
def test_our_own_delta_rule_is_charged_for_its_bytes_and_launches():
    """A 27B block at 16k tokens."""
    figures = probe("configure/qwen3_5_27b.py", *stand_in("qwen3_5_27b", num_hidden_layers=1, vocab_size=512),
        "--gradient_accumulation_steps=1", "--recompute=all", "--count-bytes", "--without-fla")  # fmt: skip
    forward, backward, _ = map(sum, figures["kernels"])
    forward += figures["in_operators"]["forward"]
    backward += figures["in_operators"]["forward"] + figures["in_operators"]["backward"]
    print(f"{forward / 1e9:.1f} GB forward, {backward / 1e9:.1f} backward, {figures['steps'][1]['launches']} launches")
    documented = [17.4e9, 51.2e9] if torch.__version__.startswith("2.11.") else [16.2e9, 50.3e9]
    assert_traffic(figures, forward, backward, documented)
    assert 0 < figures["steps"][1]["launches"] - figures["charged_launches"] < 400  # the large kernels, and the head


@pytest.mark.exhaustive
def test_with_fla_a_packed_delta_block_takes_few_launches():
    if obstacle := fla.obstacle(128, torch.bfloat16):
        pytest.skip(obstacle)
    words = [conversations(scale=8), "--step_tokens=16384", "--recompute=all", "--max_iters=3"]
    launches = []
    for layers in (1, 2):
        figures = probe(
            "configure/qwen3_5_27b.py", *stand_in("qwen3_5_27b", num_hidden_layers=layers, vocab_size=512), *words
        )
        assert not faults(figures)
        launches.append(figures["steps"][-1]["launches"])
    print(f"{launches[1] - launches[0]} launches a block; peak {figures['peak'] / figures['planned']:.2f} of the plan")
    assert launches[1] - launches[0] <= 150


@pytest.mark.exhaustive
def test_without_fla_packed_rows_of_any_length_need_two_graphs():
    name, changes = ZOO["qwen3_5"]
    shape = published.stand_in(name, Path("shape"), num_hidden_layers=1, vocab_size=512, **changes)
    words = flags(block_size=1001, batch_size=8, gradient_accumulation_steps=8, max_iters=12, recompute="all")
    assert not faults(probe(*shape, *words, conversations(), "--without-fla"))


@pytest.mark.oldest
def test_our_own_delta_rule_compiles_for_rows_of_one_length():
    """torch 2.11 fails here if the chunks are counted with torch.sym_max in place of the builtin max."""
    name, changes = ZOO["qwen3_5"]
    shape = published.stand_in(name, Path("shape"), num_hidden_layers=1, vocab_size=512, **changes)
    figures = probe(*shape, "--block_size=256", "--recompute=all", "--without-fla", "--dynamo-only")
    assert sum(figures["graphs"].values()) > 0


def test_thousands_of_very_short_conversations_stay_within_the_plan():
    words = ["configure/gpt7b.py", "--n_layer=2", "--vocab_size=512", "--step_tokens=32768", "--compile=False"]
    assert not faults(probe(*words, conversations(n=8000, scale=0.05)))


def test_a_frozen_tensor_costs_no_matmul_and_backward_stops_at_the_lowest_that_trains():
    frozen = "model.embed_tokens.*,model.layers.[02].*,model.layers.3.mlp.*,lm_head.*"
    figures = probe(*SMALL, "--n_layer=4", "--compile=False", f"--freeze={frozen}")
    attention, mlp, head = 2 * 256 * (256 + 128), 3 * 256 * 512, 512 * 256
    matmuls = (1 + 3 + 2) * (attention + mlp) + 3 * attention + 2 * mlp + 2 * head
    assert figures["steps"][1]["matrix_flop"] == 2 * 1024 * matmuls and not figures["steps"][1]["syncs"]


def test_no_config_is_left_out():
    configs = {path.stem for path in ROOT.glob("configure/*.py") if "\nout_dir" in path.read_text()}
    assert configs == {*CARDS, "finetune", "chat", "dpo", "distill"}


@pytest.mark.oldest
def test_training_evaluation_saving_resuming_and_sampling():
    Path("a.txt").write_text(TEXT * 9)
    prepare.main(["a.txt", "--out=text", "--tokenizer=bytes", "--val_fraction=0.2"])
    words = [*SMALL, *flags(dataset="text", eval_interval=2, eval_iters=2)]
    assert "bfloat16 on cuda" in succeed("train.py", *words, "--max_iters=2")
    assert "resuming from out/latest at step 2" in succeed("train.py", *words, "--max_iters=7")
    assert (len(log(key="loss")), len(log(key="val_loss"))) == (7, 5)
    for more in ([], ["--dtype=float32"]):
        assert succeed("sample.py", "--device=cuda", "--start=The", "--max_new_tokens=3", *more).startswith("The")


def test_the_bytes_moved_outside_the_matmuls_are_what_the_predictor_charges():
    figures = probe(
        "configure/gpt7b.py", "--n_layer=1", "--vocab_size=512", "--max_iters=1", "--recompute=all", "--count-bytes"
    )
    forward, backward, _ = map(sum, figures["kernels"])
    print(f"a 7B block and 16k tokens: {forward / 1e9:.1f} GB forward, {backward / 1e9:.1f} GB backward")
    assert_traffic(figures, forward, backward, documented=[3.2e9, 7.3e9])
    assert not figures["inlined_rotation"]


@pytest.mark.exhaustive
def test_the_checkpointed_baseline_launches_no_more_matmuls_than_we_do():
    launched = json.loads(
        succeed("tests/cuda/baseline.py", *SMALL, "--tile_size=2048", "--recompute=all").splitlines()[-1]
    )
    assert launched["checkpointed"] == launched["nanomega"] > launched["resident"]


@pytest.mark.exhaustive
def test_the_gpu_check_gets_as_far_as_its_values():
    """No value is right here, so a test of values must fail on just that, and any other must pass."""
    chosen = "eager or scaling or wide or train-documents or rates or three_layers"
    pytest_flags = ["-s", "--tb=no", "-p", "no:cacheprovider", f"--basetemp={Path('temp').absolute()}", "-k", chosen]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST")}
    environment |= {"NULL_GPU_GB": "24", "NULL_GPU_SM": "89"}
    code, out, _ = finish(start("tests/gpu", *pytest_flags, launcher=["-m", "pytest"], env=environment), seconds=1500)
    print(out)
    reports = out.partition("short test summary")[0].split("\n== ")[1:]
    assert code == 1 and "4 failed, 2 passed" in out
    assert len(reports) == 4 and all("the errors are over their limits" in report for report in reports)
    assert "--gpu_memory_gb=24" in out and "GPU memory: peak" in out


ATTENTION = "y = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=q.size(1) != k.size(1))"
LINEAR = "def linear(w: Weights, name: str, x: Tensor) -> Tensor:\n"
BREAKS = {
    "over the plan": (
        "stream.py",
        "= Lanes(device)\n",
        "= Lanes(device)\n        self._ = device.empty(2**33, torch.uint8)\n",
    ),
    "uncounted memory": (
        "stream.py",
        "= Lanes(device)\n",
        "= Lanes(device)\n        self._ = device.empty(10**9, torch.uint8)\n",
    ),
    "a sync between layers": (
        "engine/gradients.py",
        "        if name not in self._open:\n",
        "        torch.cuda.synchronize()\n        if name not in self._open:\n",
    ),
    "a copy that is not pinned": ("engine/state.py", "device.pinned(n, ", "host_empty(n, "),
    "far under the plan": ("plan/memory.py", "_TOKEN_BYTES = 16", "_TOKEN_BYTES = 2**18"),
    "a sync in a layer": ("layers/lora.py", LINEAR, f"{LINEAR}    x.is_cuda and x.sum().item()\n"),
    "quadratic attention": ("layers/attention.py", ATTENTION, "y = (q @ q.mT).softmax(-1) @ q + k.sum() + v.sum()"),
}


EAGER = ["configure/gpt7b.py", "--n_layer=12", "--compile=False", "--gradient_accumulation_steps=6"]


@pytest.mark.oldest
def test_the_eager_path_breaks_no_promise():
    assert not faults(probe(*EAGER), tight=True)


def test_wide_queries_stay_within_the_plan():
    """Attention's backward then needs more than the MLP's."""
    sizes = dict(hidden_size=1024, head_dim=128, intermediate_size=1024, num_hidden_layers=2, vocab_size=512)
    shape = published.stand_in("meta-llama/Llama-3.1-70B", Path("shape"), **sizes)
    words = flags(block_size=1001, batch_size=8, gradient_accumulation_steps=8, max_iters=6, recompute="all")
    assert not faults(probe(*shape, *words, conversations()))


@pytest.mark.oldest
@pytest.mark.parametrize("head_size", [128, 256])
def test_long_conversations_get_cudnn_in_few_shapes(head_size):
    sizes = flags(n_layer=1, n_embd=2 * head_size, n_head=2, vocab_size=512, block_size=4096, batch_size=4)
    figures = probe(*sizes, conversations(scale=40), "--max_iters=30", "--step_tokens=65536", "--compile=False")
    built = [step["attention_graphs"] for step in figures["steps"]]
    assert all(step["attention_calls"] for step in figures["steps"]) and not faults(figures)
    assert 0 < sum(built) <= 2 * 9  # both directions of 2,048 to 4,096 tokens in steps of 256


def test_the_mask_of_empty_groups_is_part_of_the_sum():
    """A gpt-oss-120b block at 32k tokens. One more pass over the stacks' gradients would move 13 GB."""
    figures = probe("configure/gpt_oss_120b.py", *stand_in("gpt_oss_120b", num_hidden_layers=1, vocab_size=512),
        "--step_tokens=32768", "--max_iters=1", "--recompute=all", "--count-bytes")  # fmt: skip
    forward, backward, _ = figures["kernels"]
    beside_the_sums = sorted(backward)[:-2]  # the two largest kernels add a stack's gradient each
    print(f"{sum(forward) / 1e9:.1f} GB forward, {sum(beside_the_sums) / 1e9:.1f} backward beside the sums")
    assert_traffic(figures, sum(forward), sum(beside_the_sums), documented=[7.0e9, 18.3e9])
    assert figures["masks_in_a_sum"] == 2


@pytest.mark.parametrize("fault", BREAKS)
def test_a_promise_that_is_broken_on_purpose_is_caught(fault):
    assert fault in faults(probe(*EAGER, root=fork(*BREAKS[fault])), tight=True)


def test_compiling_for_every_shape_is_caught():
    root = fork("engine/runner.py", "torch._dynamo.maybe_mark_dynamic(tensor, dim)", "pass")
    words = [*SMALL, conversations(), "--batch_size=1", "--max_iters=4", "--dynamo-only"]
    assert faults(probe(*words, root=root)) >= {"compiles in the steady state", "more than two graphs"}


BRIDGED = {  # at their full width, with one layer of each kind
    "google/gemma-4-31B": dict(num_hidden_layers=2, layer_types=["sliding_attention", "full_attention"]),
    "zai-org/GLM-4.5-Air": dict(num_hidden_layers=2),
    "nvidia/Nemotron-3-Super-120B-A12B": dict(hybrid_override_pattern="M*E"),
}


@pytest.mark.parametrize("name", only(BRIDGED, "zai-org/GLM-4.5-Air"))
def test_bridged_models_stay_within_their_plans(name):
    shape = published.stand_in(name, Path("shape"), **BRIDGED[name])
    words = flags(block_size=4096, batch_size=2, step_tokens=24576, max_iters=8, recompute="all", clip_mode="running")
    if "Nemotron" in name and transformers.__version__.startswith("5.17."):
        words.append("--batch_size=1")  # its Mamba scan holds whole outer products, so two sequences do not fit
    figures = probe(*shape, *words, conversations(scale=8), gb=141)
    print(f"{name}: peak {figures['peak'] / 1e9:.1f} GB, planned {figures['planned'] / 1e9:.1f} GB")
    portable_head_size = 512 if "gemma" in name else 0  # its full-attention heads are too wide for flash
    assert not faults(figures, portable_head_size=portable_head_size) and figures["graphs"]


@pytest.mark.parametrize("objective", ["dpo", "distill"])
def test_an_objective_adds_no_sync_and_no_graph(objective):
    """A reference or a teacher scores first. No value is right here, so its scores are all zero."""
    words = [*SMALL, *flags(objective=objective, n_layer=1, block_size=512, max_iters=8, recompute="all")]
    words += flags(n_embd=2048, n_head=16, n_hidden=4096)  # the plan leaves cuBLAS's workspaces to its reserve
    conversations()
    if objective == "dpo":
        sides = [json.loads(line)["messages"] for line in Path("chats.jsonl").read_text().splitlines()]
        Path("pairs.jsonl").write_text("".join(json.dumps(dict(chosen=a, rejected=b)) for a, b in pairwise(sides)))
        prepare.main(["pairs.jsonl", "--pairs", "--out=chats", "--tokenizer=chats/tokenizer"])
    else:
        succeed("train.py", *SMALL, *flags(device="cpu", dataset="chats", max_iters=0, out_dir="teacher"))
        words.append("--teacher=teacher/latest")
    assert not faults(probe(*words, "--dataset=chats"))
