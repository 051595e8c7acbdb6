"""The README's table: what four machines can train, and the predicted tokens a second."""

import contextlib
import io
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import published
from benchmarks.options import Options
from configure import settings
from engine.ranks import Ranks
from runs.start import find_origin, planner_of

_MACHINES = {
    "RTX 4090, 64 GB of RAM": "--machine=RTX4090 --host_memory_gb=64",
    "RTX 4090, 128 GB": "--machine=RTX4090 --host_memory_gb=128",
    "DGX Spark": "--machine=SPARK",
    "H200, 1.5 TB": "--machine=H200 --host_memory_gb=1500",
}
_LLAMA, _ADAPTERS = "meta-llama/Llama-3.1-70B", "--lora_rank=16"
_3B = dict(
    num_hidden_layers=28, hidden_size=3072, num_attention_heads=24, intermediate_size=8192, tie_word_embeddings=True
)
_8B = dict(num_hidden_layers=32, hidden_size=4096, num_attention_heads=32, intermediate_size=14336)
_JOBS: dict[str, tuple[str, dict[str, Any], str]] = {  # a published shape, how this one differs, and settings
    "Llama 3.2 3B, in full": (_LLAMA, _3B, ""),
    "Llama 3.1 8B, in full": (_LLAMA, _8B, ""),
    "Qwen3-30B-A3B-FP8, adapters": ("Qwen/Qwen3-30B-A3B-FP8", {}, _ADAPTERS),
    "gpt-oss-120b, adapters": ("openai/gpt-oss-120b", {}, _ADAPTERS),
    "Llama 3.1 70B, in full": (_LLAMA, {}, ""),
    "gpt-oss-120b, in full": ("openai/gpt-oss-120b", {}, "--step_tokens=327680"),
}
_USUAL = "--dry_run=True --block_size=2048 --step_tokens=32768 --clip_mode=running"


def _cell(shape: list[str], job: str, machine: str) -> str:
    words = f"{_USUAL} --batch_size={16 if 'H200' in machine and job else 2} {job} {machine}".split()
    with contextlib.redirect_stdout(io.StringIO()):
        s, _ = settings.read([*shape, *words])
        origin = find_origin(s, {})
    speed = planner_of(s, origin, Ranks())._speed(s, origin.shape)
    return f"{float(f'{speed:.2g}'):,.0f}" if speed else "no"


def run(_: Options) -> dict[str, Any]:
    table = {}
    print(f"| tokens a second, predicted | {' | '.join(_MACHINES)} |\n|{' --- |' * (1 + len(_MACHINES))}")
    for title, (name, changes, job) in _JOBS.items():
        with tempfile.TemporaryDirectory() as folder:
            shape = published.stand_in(name, Path(folder), **changes)
            table[title] = [_cell(shape, job, machine) for machine in _MACHINES.values()]
        print(f"| {title} | {' | '.join(table[title])} |")
    return table
