"""Measures how RAM grows with a model's depth and with its context, beside the plan."""

import contextlib
import os
from dataclasses import replace
from typing import Any

import torch

from benchmarks.isolate import isolated
from benchmarks.options import Options, plan_for
from common import host
from common.formatting import count, gb
from cpu_adam import AdamW
from engine.batch import Batch
from layers.unit import count_parameters
from plan.fit import fit
from runs.build import fill_weights, open_engine


def reset_peak() -> int:
    """Start a new peak of this process's RAM, and return the bytes that it holds now."""
    with contextlib.suppress(OSError), open("/proc/self/clear_refs", "w") as file:  # Under gVisor the old peak stays.
        file.write("5")
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def _measure(options: Options, steps: int, times_as_deep: int = 1) -> dict[str, Any]:
    """This process's peaks over a few real steps, beside the plan's."""
    _, plan = plan_for(options)
    model: Any = plan.work.model
    model = replace(model, n_layer=model.n_layer * times_as_deep, windows=model.windows * times_as_deep)
    work = replace(plan.work, model=model)
    before = reset_peak()
    plan = fit(work, plan.machine)
    tokens = torch.randint(model.vocab_size, (options.batch_size, options.block_size))
    with open_engine(plan, options.threads) as engine:
        fill_weights(engine, None)
        for _ in range(steps):
            engine.step([Batch(tokens, tokens)] * work.micro_batches, work.typical_tokens, AdamW(1e-5))
        engine.drain()
    figures = {"host": host.peak_memory() - before, "host_planned": sum(plan.host)}
    if work.on_gpu:
        budget = sum(plan.device)
        figures |= {"device": torch.cuda.max_memory_allocated(), "device_planned": budget - plan.device.reserve}
        figures |= {"device_reserved": torch.cuda.max_memory_reserved(), "device_budget": budget}
    return figures | {"parameters": count_parameters(work.units)}


def run(options: Options) -> dict[str, Any]:
    options = replace(options, recompute="all")
    print("measured: the growth of the process's peak RAM, beside the plan, with no activations kept")
    shallow, deep = (isolated(_measure, options, 2, times_as_deep) for times_as_deep in (1, 4))
    for peaks in (shallow, deep):
        print(f"{count(peaks['parameters']):>8} parameters  {gb(peaks['host'])}, planned {gb(peaks['host_planned'])}")
    slope = (deep["host"] - shallow["host"]) / (deep["parameters"] - shallow["parameters"])
    print(f"{slope:.2f} bytes for each added parameter, with clip_mode={options.clip_mode}")
    figures = {"bytes_per_parameter": slope, "depths": [shallow, deep]}
    if options.init_from != "scratch" or options.lora_rank:
        return figures

    # The context grows on a narrow model, whose long steps a CPU can afford.
    narrow = replace(options, n_layer=2, n_embd=128, n_head=2, n_kv_head=1, batch_size=1, tile_size=2048)
    figures["contexts"] = {}
    for length in (4096, 10240, 20480, 40960):
        figures["contexts"][length] = peaks = isolated(_measure, replace(narrow, block_size=length), 1)
        print(f"{length:8,} tokens      {gb(peaks['host'])}, planned {gb(peaks['host_planned'])}")
    return figures
