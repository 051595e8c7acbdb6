"""Sets the predictor beside what others have measured on real GPUs, at their sequence lengths and step sizes."""

import contextlib
import io
from pathlib import Path
from typing import NamedTuple

from benchmarks import predict
from benchmarks.options import Options
from configure import settings


class _Report(NamedTuple):
    what: str
    tokens_per_second: int
    flags: str  # These give the nearest nanomega run.
    model: str | None = None  # This is a folder in shapes/.


_QWEN3 = "--n_kv_head=8 --vocab_size=151936 --qk_norm --block_size=1024 --batch_size=8 --step_tokens=65536"
_QWEN3_8B = f"{_QWEN3} --n_layer=36 --n_embd=4096 --n_head=32 --n_hidden=12288"
_QWEN3_14B = f"{_QWEN3} --n_layer=40 --n_embd=5120 --n_head=40 --n_hidden=17408"
_7B = "configure/gpt7b.py --step_tokens=524288"
_7B_LORA = f"{_7B} --lora_rank=16 --block_size=4096 --batch_size=2 --step_tokens=131072"
_MOE = "--machine=H100 --block_size=4096 --batch_size=8 --step_tokens=327680"
DENSE = [
    _Report("Qwen3-8B, streamed, RTX 4090", 2398, f"{_QWEN3_8B} --machine=RTX4090"),
    _Report("Qwen3-14B, streamed, RTX 4090", 1405, f"{_QWEN3_14B} --machine=RTX4090"),
    # Half a million tokens' inputs do not fit beside the fp32 gradients, so this step is a quarter of the report's.
    _Report("Qwen2.5-7B, RTX 4090", 2778, f"{_7B} --machine=RTX4090 --batch_size=8 --step_tokens=131072"),
    # The report runs one micro-batch at a time, which leaves room to recompute nothing. nanomega is given that room.
    _Report("Qwen2.5-7B, no recompute, H100", 13840, f"{_7B} --machine=H100 --gpu_memory_gb=1e4"),
    _Report("Qwen2.5-7B, adapters, H100", 14110, f"{_7B_LORA} --machine=H100"),
]
MOE = [
    _Report("Qwen3-30B-A3B, each of 8 H100s", 12040, _MOE, "qwen3-30b-a3b"),
    _Report("gpt-oss-20b, each of 8 H100s", 13058, _MOE, "gpt-oss-20b"),
    _Report("gpt-oss-120b, each of 64 H100s", 7626, _MOE, "gpt-oss-120b"),
]


def run(_: Options) -> dict[str, float]:
    print("| work | measured by others, tokens/s | predicted for nanomega | difference |\n| --- | --- | --- | --- |")
    ratios = {}
    for what, measured, flags, model in (*DENSE, *MOE):
        argv = [*flags.split(), "--clip_mode=running", "--dry_run=True"]
        if model:
            argv += [f"--init_from={Path(__file__).parent / 'shapes' / model}", "--random_init=True"]
        with contextlib.redirect_stdout(io.StringIO()):
            figures = predict.run(settings.read(argv, Options)[0])
        predicted = figures["tokens"] / figures["seconds"]
        ratios[what] = predicted / measured
        print(f"| {what} | {measured:,} | {predicted:,.0f} | {ratios[what] - 1:+.0%} |")
    return ratios
