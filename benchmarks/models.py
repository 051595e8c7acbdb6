"""Predicts the RAM and the throughput of published models, in full and with adapters, against the tokens in a step."""

import contextlib
import io
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks import pictures, predict, published
from benchmarks.options import Options
from plan.fit import gb

_MODELS = {  # and the tokens in a step that the table is for
    "openai/gpt-oss-120b": 327_680,
    "Qwen/Qwen3.5-122B-A10B": 229_376,
    "meta-llama/Llama-3.1-70B": 49_152,
    "Qwen/Qwen3.5-27B": 49_152,
}
_STEPS = [2**n for n in range(12, 20)]


def _predicted(o: Options, tokens: int) -> dict[str, Any]:
    batch_size = min(o.batch_size, tokens // o.block_size)
    with contextlib.redirect_stdout(io.StringIO()):
        figures = predict.run(replace(o, step_tokens=tokens, batch_size=batch_size, plot=None, trace=None))
    return figures | {"tokens_a_day": 86400 * figures["tokens"] / figures["seconds"]}


def run(o: Options) -> dict[str, Any]:
    title = f"predicted for one {o.machine or 'H200'}, not measured: rows of 4,096 tokens, running clip"
    print(title)
    curves: dict[str, dict[str, list[tuple[int, float]]]] = {"full training": {}, "adapters of rank 16": {}}
    table = {}
    for name, tokens in _MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            published.stand_in(name, Path(folder))
            batch_size = 8 if "num_experts_per_tok" in published.CONFIGS[name] else 4
            full = replace(o, init_from=folder, block_size=4096, batch_size=batch_size, clip_mode="running")
            for kind, s in zip(curves, (full, replace(full, lora_rank=16))):
                figures = table[f"{name}, {kind}"] = _predicted(s, tokens)
                rate = f"{figures['tokens_a_day'] / 1e6:,.0f}M tokens a day"
                print(f"{name:26}{kind:21}{tokens:8,} tokens a step{gb(figures['host_bytes']):>12} of RAM  {rate}")
                if o.plot:
                    curves[kind][name.partition("/")[2]] = [(n, _predicted(s, n)["tokens_a_day"]) for n in _STEPS]
    if o.plot:
        pictures.draw_throughput(curves, title, o.plot)
    return table
