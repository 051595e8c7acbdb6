"""The tuned path with real values: train.py compiled and in bfloat16, on the CPU, against the same run done eagerly."""

from pathlib import Path

import pytest
import torch
from helpers import ROOT, TEXT, log, run, saved
from torch._dynamo.utils import counters

from data import prepare

QWEN = dict(n_embd=32, n_head=4, n_kv_head=2, qkv_bias=True, dtype="bfloat16", max_iters=12, eval_iters=0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["text", "conversations"])
def test_compiled_bfloat16_trains_as_eager_does(kind):
    if kind == "text":
        Path("a.txt").write_text(TEXT)
        prepare.main(["a.txt", "--out=data", "--tokenizer=bytes"])
        dataset, settings = "data", QWEN | dict(tie_embeddings=True, recompute="all")
    else:
        dataset = ROOT / "tests/stored/format1/data"
        settings = QWEN | dict(block_size=90, vocab_size=257, gradient_accumulation_steps=2)
    torch._dynamo.reset()
    counters.clear()
    run(dataset, "start", **settings | dict(max_iters=0))
    run(dataset, "eager", **settings)
    run(dataset, **settings, compile=True)
    # The head's graph, and a block's: two directions if it is recomputed, and one for all packed rows if it is kept.
    assert counters["stats"]["unique_graphs"] == (3 if kind == "text" else 2)
    assert log(key="loss") == pytest.approx(log("eager", "loss"), rel=2e-3)
    assert log(key="grad_norm") == pytest.approx(log("eager", "grad_norm"), rel=2e-2)
    assert log(key="loss")[-1] < log(key="loss")[0] - 0.2
    start, eager, compiled = (
        torch.cat([t.flatten() for name, t in saved(f"{out}/latest").items() if name.endswith(" weight")])
        for out in ("start", "eager", "out")
    )
    assert (compiled - eager).norm() < 0.05 * (eager - start).norm()
