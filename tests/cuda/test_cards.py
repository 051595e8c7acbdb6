"""The main job on each kind of card, and cards that torch cannot use."""

import os
from pathlib import Path

import published
import pytest
from helpers import ROOT, finish, flags, log, start
from runs_on_it import SMALL, conversations, faults, on_card, only, probe, succeed

from data import prepare

CARDS = {  # by the setting `machine`
    "H200": dict(name="NVIDIA H200", sm=90, gb=141),
    "A100": dict(name="NVIDIA A100-SXM4-80GB", sm=80, gb=80),
    "RTX3090": dict(name="NVIDIA GeForce RTX 3090", sm=86, gb=24),
    "RTX4090": dict(name="NVIDIA GeForce RTX 4090", sm=89, gb=24),
    "B200": dict(name="NVIDIA B200", sm=100, gb=180),
    "RTX5090": dict(name="NVIDIA GeForce RTX 5090", sm=120, gb=32),
    "SPARK": dict(name="NVIDIA GB10", sm=121, gb=128),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("card", CARDS)
def test_train_py_trains_on_text_and_fine_tunes_a_published_model_on_conversations(card, instruct):
    out = succeed("train.py", "--max_iters=3", **CARDS[card])
    assert "bfloat16 on cuda" in out and f"(predicted for the {card}," in " ".join(out.split())
    assert ("within host" in out) == (card == "SPARK") and len(log(key="loss")) == 3
    prepare.main([str(ROOT / "data/example.jsonl"), "--out=chats", f"--tokenizer={instruct}"])
    words = flags(init_from=instruct, dataset="chats", max_iters=3, out_dir="tuned")
    assert "saved step 3" in succeed("train.py", "configure/finetune.py", *words, **CARDS[card])


@pytest.mark.parametrize("card", only(CARDS, "RTX4090"))
def test_a_mixture_keeps_its_promises_but_for_the_loop_where_there_is_no_grouped_gemm(card):
    name = "openai/gpt-oss-120b"
    shape = published.stand_in(name, Path("shape"), num_hidden_layers=1, vocab_size=512, num_local_experts=8)
    words = flags(block_size=1001, batch_size=8, gradient_accumulation_steps=4, max_iters=6, recompute="all")
    loops = set() if CARDS[card]["sm"] in (90, 100) else {"a sync in a layer"}
    assert faults(probe(*shape, *words, conversations(), **CARDS[card])) == loops


def test_a_spark_is_planned_as_one_pool():
    words = ["configure/gpt7b.py", "--dry_run", "--host_memory_gb=128"]
    assert on_card("train.py", *words, **CARDS["H200"])[0] == 0
    code, _, err = on_card("train.py", *words, **CARDS["SPARK"])
    assert code == 1 and "of host memory" in err and "of device memory" not in err


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("card", "cause"), [(dict(driver=12080), "driver is too old: that has CUDA 12.8"), (dict(sm=70), "no kernels")]
)
def test_a_gpu_that_torch_cannot_use_is_no_silent_run_on_the_cpu(card, cause):
    code, _, err = on_card("train.py", "--dry_run", **card)
    assert code == 1 and cause in err and "--device=cpu" in err and "Traceback" not in err
    assert "float32 on cpu" in succeed("train.py", "--dry_run", "--device=cpu", **card)


def test_kernels_that_compute_nothing_do_not_pass_the_self_check():
    env = {name: value for name, value in os.environ.items() if name != "NANOMEGA_SELF_CHECK"}
    code, _, err = finish(start("train.py", *SMALL, env=env))
    assert code == 1 and "wrong kernel, attention" in err and not Path("out/log.jsonl").exists()
