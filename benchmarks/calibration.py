"""The predictor beside what others have measured on real cards, with their rows and tokens a step."""

import contextlib
import io
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import predict, published
from benchmarks.options import Options
from configure import settings


class _Row(NamedTuple):
    what: str
    measured: int  # tokens a second
    words: str  # the nearest run of ours
    model: str | None = None  # a published shape


_QWEN3 = "--n_kv_head=8 --vocab_size=151936 --qk_norm --block_size=1024 --batch_size=8 --step_tokens=65536"
_QWEN3_8B = f"{_QWEN3} --n_layer=36 --n_embd=4096 --n_head=32 --n_hidden=12288"
_QWEN3_14B = f"{_QWEN3} --n_layer=40 --n_embd=5120 --n_head=40 --n_hidden=17408"
_7B = "configure/gpt7b.py --step_tokens=524288"
_MIXTURE = "--machine=H100 --block_size=4096 --batch_size=8 --step_tokens=327680"
DENSE = [
    _Row("Qwen3-8B, streamed, RTX 4090", 2398, f"{_QWEN3_8B} --machine=RTX4090"),
    _Row("Qwen3-14B, streamed, RTX 4090", 1405, f"{_QWEN3_14B} --machine=RTX4090"),
    # Half a million tokens' inputs do not fit beside our fp32 sums, so this step is a quarter of theirs.
    _Row("Qwen2.5-7B, RTX 4090", 2778, f"{_7B} --machine=RTX4090 --batch_size=8 --step_tokens=131072"),
    # They go one micro-batch at a time, which leaves room to recompute nothing. We are given that room.
    _Row("Qwen2.5-7B, no recompute, H100", 13840, f"{_7B} --machine=H100 --gpu_memory_gb=1e4"),
    _Row(
        "Qwen2.5-7B, adapters, H100",
        14110,
        f"{_7B} --machine=H100 --lora_rank=16 --block_size=4096 --batch_size=2 --step_tokens=131072",
    ),
]
MIXTURES = [
    _Row("Qwen3-30B-A3B, each of 8 H100s", 12040, _MIXTURE, "Qwen/Qwen3-30B-A3B"),
    _Row("gpt-oss-20b, each of 8 H100s", 13058, _MIXTURE, "openai/gpt-oss-20b"),
    _Row("gpt-oss-120b, each of 64 H100s", 7626, _MIXTURE, "openai/gpt-oss-120b"),
]


def predicted(row: _Row) -> float:
    """Tokens a second."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        shape = published.stand_in(row.model, Path(folder)) if row.model else []
        o, _ = settings.read([*row.words.split(), *shape, "--clip_mode=running", "--dry_run=True"], Options)
        figures = predict.run(o)
    return figures["tokens"] / figures["seconds"]


def run(_: Options) -> dict[str, Any]:
    print("| work | measured by others, tokens/s | predicted for nanomega | difference |\n| --- | --- | --- | --- |")
    ratios = {}
    for row in (*DENSE, *MIXTURES):
        ours = predicted(row)
        ratios[row.what] = ours / row.measured
        print(f"| {row.what} | {row.measured:,} | {ours:,.0f} | {ours / row.measured - 1:+.0%} |")
    return ratios
