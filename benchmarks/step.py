"""Times train.py's own step beside baselines. Each contestant has a process of its own, and they take turns."""

import contextlib
import importlib.util
import itertools
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import baselines, timeline
from benchmarks.isolate import Failed, Isolated
from benchmarks.options import Options, plan_for
from common import host
from common.cards import peak_tflops
from common.errors import Refusal, nearest
from common.formatting import count, gb
from data import loader, store
from engine.device import Device
from layers.objectives import OBJECTIVES
from layers.unit import count_parameters
from plan.fit import most_tokens
from plan.work import Work
from runs.build import fill_weights, open_engine
from runs.length import examples_in_step
from runs.report import bottleneck, busy_shares
from train import train_step


class _AnyScores:
    """Stands in for the scores of a teacher or a reference model, on which the speed does not depend."""

    def __init__(self, work: Work) -> None:
        k = work.distillation.top_k if work.distillation else 0
        self._scores = np.array([-np.log(k + 1)] * (k + 1) + [*range(k)] if k else [1], np.float32)

    def __getitem__(self, sequence: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        _, targets = sequence
        return self._scores * (targets >= 0)[:, None]


def _steps(options: Options, work: Work, trainer: Any) -> Iterator[dict[str, Any]]:
    """Takes a step at each `next`, on the data set if it exists and else on random tokens."""
    with tempfile.NamedTemporaryFile(suffix=".bin") as file:
        if loader.find(options.dataset):
            data = loader.Dataset(options.dataset).split("train", options.block_size, work.model.vocab_size)
        else:
            n = 4 * work.sequences * options.block_size + 1
            np.random.default_rng(0).integers(work.model.vocab_size, size=n, dtype=np.uint32).tofile(file.name)
            data = loader.Split(Path(file.name), store.Meta(dtype="uint32"), options.block_size, work.model.vocab_size)
        data.scores = _AnyScores(work) if options.teacher or OBJECTIVES[options.objective].reference else None
        position = 0
        for done in itertools.count():
            logged = train_step(options, work, trainer, data, done, position)
            if not np.isfinite(logged["grad_norm"]):
                raise Refusal("a step was not finite, so it skipped work and its time means nothing")
            position += examples_in_step(options, data, position)
            yield logged


def _slowest_kernels(options: Options, steps: Iterator[dict[str, Any]]) -> dict[str, float]:
    """The seconds that each takes in one more step. Without a GPU, torch's operators stand for the kernels."""
    activity = torch.profiler.ProfilerActivity.CUDA if options.device != "cpu" else torch.profiler.ProfilerActivity.CPU
    with torch.profiler.profile(activities=[activity]) as profile:
        next(steps)
    seconds: Counter[str] = Counter()
    for event in profile.key_averages():
        seconds[event.key] += (
            event.self_device_time_total if options.device != "cpu" else event.self_cpu_time_total
        ) / 1e6
    return dict(seconds.most_common(options.kernels))


def take_turns(options: Options, name: str) -> Iterator[dict[str, Any]]:
    """Yields one contestant's figures, a turn at a time."""
    if name == "recomputed":
        options = replace(options, recompute="all")
    torch.set_num_threads(options.threads or host.cores())
    folder, plan = plan_for(options)
    streams = name in ("nanomega", "recomputed")
    with contextlib.ExitStack() as stack:
        planned = {}
        if streams:
            planned = {"planned_host_bytes": sum(plan.host), "planned_device_bytes": sum(plan.device)}
            trainer: Any = stack.enter_context(open_engine(plan, options.threads))
            fill_weights(trainer, folder, options.seed)
        else:
            trainer = baselines.build(name, options, plan.work, Device(plan.work.device, plan.work.dtype))
        device = trainer.device
        steps = _steps(options, plan.work, trainer)
        next(steps)  # The first step compiles, and its updates fault the moments' pages in.
        while True:
            next(steps)  # An untimed step fills the pipeline, and its updates run during the timed ones.
            device.spans = []
            started = time.perf_counter()
            timed = [next(steps) for _ in range(options.steps)]
            seconds = time.perf_counter() - started
            spans = device.timeline()
            turn = planned | {
                "seconds": seconds / options.steps,
                "ended_at": time.time(),
                "tokens": statistics.fmean(logged["tokens"] for logged in timed),
                "flops": statistics.fmean(logged["flops"] for logged in timed),
                "peak_host_bytes": host.peak_memory(),
                "peak_device_bytes": torch.cuda.max_memory_allocated() if options.device != "cpu" else None,
                "busy": busy_shares(spans, seconds),
                "spans": spans,
                "kernels": _slowest_kernels(options, steps) if options.kernels else {},
            }
            if streams:
                trainer.drain()
            yield turn


def race(options: Options, names: list[str], stay_alive: bool = False) -> dict[str, dict[str, Any]]:
    """Each contestant's medians over alternating turns, or why it failed."""
    turns: dict[str, list[dict[str, Any]]] = {name: [] for name in names}
    failures = {}
    alive: dict[str, Isolated] = {}
    try:
        for name in names * options.rounds:
            if name in failures:
                continue
            alive[name] = alive.get(name) or Isolated(take_turns, options, name)
            try:
                turns[name].append(alive[name].next())
            except Failed as failure:
                failures[name] = {"failed": str(failure)}
            if name in failures or not stay_alive:
                alive.pop(name).close()
    finally:
        for process in alive.values():
            process.close()
    return {name: failures.get(name) or _medians(turns[name]) for name in names}


def _medians(turns: list[dict[str, Any]]) -> dict[str, Any]:
    return turns[-1] | {
        "turns": [turn["seconds"] for turn in turns],
        "seconds": statistics.median(turn["seconds"] for turn in turns),
        "tokens_per_second": statistics.median(turn["tokens"] / turn["seconds"] for turn in turns),
        "tflops": statistics.median(turn["flops"] / turn["seconds"] for turn in turns) / 1e12,
    }


def _baseline_names(options: Options) -> list[str]:
    if options.baselines == "all":
        deepspeed = ["deepspeed", "deepspeed-checkpointed"] if importlib.util.find_spec("deepspeed") else []
        return ["resident", "checkpointed", *deepspeed]
    names = [name for name in options.baselines.split(",") if name not in ("", "none")]
    for name in names:
        if name not in baselines.NAMES:
            known = ", ".join(baselines.NAMES)
            raise Refusal(f"unknown baseline {name}; there are {known}{nearest(name, baselines.NAMES)}")
    return list(dict.fromkeys(names))


def _print_table(results: dict[str, dict[str, Any]], peak: float | None) -> None:
    """Also adds each contestant's MFU, and nanomega's speedup over it, to its results."""
    columns = "{:23}{:25}{:>9}{:>9}{:>5}{:>10}{:>10}  {}"
    print(columns.format("", "s/step (least-most)", "tokens/s", "TFLOP/s", "MFU", "RAM", "GPU", "nanomega's speedup"))
    for name, result in results.items():
        if "failed" in result:
            print(f"{name:23}{result['failed']}")
            continue
        # The ratios are taken turn by turn, because a machine's speed drifts.
        ratios = np.divide(result["turns"], results["nanomega"]["turns"])
        result["speedup"] = statistics.median(ratios)
        result["mfu"] = peak and result["tflops"] / peak
        cells = [
            f"{result['seconds']:.3f} ({min(result['turns']):.3f}-{max(result['turns']):.3f})",
            f"{result['tokens_per_second']:,.0f}",
            f"{result['tflops']:.3g}",
            f"{result['mfu']:.0%}" if peak else "-",
            gb(result["peak_host_bytes"]),
            gb(result["peak_device_bytes"]) if result["peak_device_bytes"] else "-",
            f"{result['speedup']:.2f} ({min(ratios):.2f}-{max(ratios):.2f})",
        ]
        print(columns.format(name, *cells))
        for kernel, seconds in result["kernels"].items():
            print(f"{seconds:12.3f} s in {kernel[:100]}")


def run(options: Options) -> dict[str, Any]:
    names = ["nanomega", *_baseline_names(options)]
    _, plan = plan_for(options)  # A run that does not fit is refused before any process starts.
    n = count_parameters(plan.work.units)
    # Contestants that all fit in RAM at once stay alive, so that their turns lie close in time.
    stay_alive = not plan.work.on_gpu and len(names) * (26 * n + 5e8) < host.free_memory()
    results = race(options, names, stay_alive)
    nanomega = results["nanomega"]
    if "failed" in nanomega:
        raise Refusal(nanomega["failed"])

    tokens = round(nanomega["tokens"])
    cores = options.threads or host.cores()
    hardware = torch.cuda.get_device_name(options.device) if options.device != "cpu" else f"{cores} CPU cores"
    title = f"{count(n)} parameters, {tokens:,} tokens a step, {options.dtype}, "
    title += f"{options.clip_mode} clip; measured on {hardware}"
    print(title)
    _print_table(results, peak_tflops(hardware) if options.dtype == "bfloat16" else None)
    timeline.show(options, title, nanomega["spans"], nanomega["busy"])
    limit = bottleneck(
        nanomega["busy"], tokens, options.clip_mode, most_tokens(plan.work, plan.machine), bool(options.state_dir)
    )
    print(limit)
    for result in results.values():
        result.pop("spans", None)
    return {"what": title, "results": results, "bottleneck": limit}
