"""Times train.py's own step beside baselines. Each runs in its own process, and they take turns."""

import contextlib
import importlib.util
import statistics
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

import model
from benchmarks import pictures
from benchmarks.baselines import MixedPrecision, Transformers, tuned
from benchmarks.devices import Serial
from benchmarks.isolate import Failed, Isolated
from benchmarks.options import Options
from benchmarks.zero3 import Zero3, offloads_weights
from common import host
from common.errors import Refusal, nearest
from configure.settings import for_run
from data import loader, store
from engine.device import Device
from engine.ranks import Ranks
from plan import work
from plan.fit import count, gb
from plan.memory import head_chunk
from runs.report import bottleneck, busy_shares
from runs.run import rows_in_step
from runs.start import find_origin, open_engine, plan_run, planner_of
from train import train_step
from zoo import families
from zoo.bridge import model as _bridge

# Bytes a parameter that each baseline needs at the least, on the device and on the host.
_BASELINES = {"resident": (16, 0), "checkpointed": (16, 0), "transformers": (16, 0)}
_BASELINES |= dict.fromkeys(("serial", "recomputed", "full", "bridge", "cross_entropy"), (0, 12))
_BASELINES |= dict.fromkeys(("deepspeed", "deepspeed-checkpointed"), (0, 16))
_OURS: dict[str, dict[str, Any]] = {  # the contestants that are nanomega, and the settings in which they differ
    "nanomega": {},
    "serial": {},
    "bridge": {},
    "cross_entropy": {"objective": "cross_entropy", "teacher": None},
    "recomputed": {"recompute": "all"},
    "full": {"lora_rank": 0, "lora_alpha": None, "lora_targets": None, "freeze": None},
}
_MEANINGS = {
    "recomputed": "nanomega with recompute=all",
    "bridge": "nanomega with transformers' own layers, through the bridge",
    "cross_entropy": "nanomega with that objective, on the same tokens",
    "full": "nanomega with nothing frozen",
    "resident": "the same templates with all weights on the device, and torch's fused AdamW",
    "checkpointed": "resident, with activation checkpointing of every block",
    "serial": "nanomega with its overlap turned off",
    "deepspeed": "the same templates under ZeRO-3, with the optimizer offloaded",
    "deepspeed-checkpointed": "that, with activation checkpointing of every block",
    "transformers": "transformers' own model, resident, with fused AdamW; through peft for adapters",
}
# Dense bf16 TFLOP/s from NVIDIA's data sheets. The first part of a name to match counts; other cards get no MFU.
_PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100 80GB HBM3": 989, "H200": 989, "A100": 312}
_PEAKS |= {"GeForce RTX 4090": 165}


def peak_tflops(name: str, dtype: str | None) -> int | None:
    known = dtype == "bfloat16" and not any(part in name for part in ("MIG", "Laptop", "4090 D"))
    return next((peak for part, peak in _PEAKS.items() if known and part in name), None)


def hardware(o: Options) -> str:
    return torch.cuda.get_device_name(o.device) if o.on_gpu else f"{o.threads or host.cores()} CPU cores"


def _baseline(o: Options, name: str, c: model.GPT, device: Device) -> Any:
    on_device, on_host = (size * model.parameters(c) for size in _BASELINES[name])
    device_free = torch.cuda.mem_get_info()[0] if o.on_gpu else host.free_memory()
    if on_device > device_free or on_host > host.free_memory():
        raise Refusal(f"out of memory: it needs at least {gb(on_device + on_host)}")
    if name == "transformers":
        return Transformers(o, c, device)
    checkpointing, chunk = name.endswith("checkpointed"), head_chunk(o, c)
    if not name.startswith("deepspeed"):
        return MixedPrecision(tuned(model.units(c), bool(o.compile), checkpointing, chunk), device, o.grad_clip)
    # ZeRO-3 can let go of a block's weights only if the checkpoint is around its module.
    outside = checkpointing and offloads_weights(o, model.parameters(c))
    return Zero3(o, tuned(model.units(c), bool(o.compile), checkpointing and not outside, chunk), device, outside)


class _AnyScores:
    """Speed does not depend on what a teacher or a reference has said."""

    def __init__(self, o: Options, c: model.GPT) -> None:
        k = work.top_k(o, c.vocab_size)
        self._one = np.array([-np.log(k + 1)] * (k + 1) + [*range(k)] if o.teacher else [1], np.float32)

    def __getitem__(self, row: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        return self._one * (row[1] >= 0)[:, None]


def _turns(o: Options, name: str) -> Iterator[dict[str, Any]]:
    """One contestant's figures, a turn at a time."""
    o = replace(o, **_OURS.get(name, {}))
    origin, device = find_origin(o, {}), (Serial if name == "serial" else Device)(str(o.device), o.torch_dtype)
    if name == "bridge":  # with random weights
        config = families.write_config(origin.shape, origin.folder.config if origin.folder else {}, "", o.block_size)
        origin = replace(
            origin, shape=for_run(replace(_bridge.read(config), tuning=origin.shape.tuning), o), folder=None
        )
    c, streams = origin.shape, name in _OURS
    torch.set_num_threads(o.threads or host.cores())
    with contextlib.ExitStack() as stack:
        if loader.find(o.dataset):
            data = loader.Dataset(o.dataset).split("train", o.block_size, c.vocab_size)
        else:  # speed does not depend on which tokens they are
            path = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "train.bin"
            ids = np.random.default_rng(0).integers(c.vocab_size, size=4 * o.rows * o.block_size + 1, dtype=np.uint32)
            ids.tofile(path)
            data = loader.Split(path, store.Meta(dtype="uint32"), o.block_size, c.vocab_size)
        data.scores = _AnyScores(o, c) if work.needs_scores(o) else None
        trainer: Any
        if streams:
            trainer = stack.enter_context(open_engine(o, origin, plan_run(o, origin, device.ranks, False), device))
        else:
            trainer = _baseline(o, name, c, device)
        done = first_row = 0
        while True:
            rows, started = [], 0.0
            # An untimed step fills the pipeline, and its updates run in the timed ones. A new process takes one more,
            # as its first updates fault the moments' pages in.
            untimed = 1 if done else 2
            for i in range(untimed + o.steps):
                if i == untimed:
                    device.spans, started = [], time.perf_counter()
                rows.append(train_step(o, c, trainer, data, done, first_row))
                first_row += rows_in_step(o, data, first_row)
                done += 1
            seconds, spans = time.perf_counter() - started, device.timeline()
            if streams:
                trainer.drain()
            if not all(np.isfinite(row["grad_norm"]) for row in rows):
                raise Refusal("a step was not finite, so it skipped work and its time means nothing")
            yield {
                "seconds": seconds / o.steps,
                **{key: sum(row[key] for row in rows[-o.steps :]) / o.steps for key in ("tokens", "flops")},
                "peak_host_bytes": host.peak_memory(),
                "peak_device_bytes": torch.cuda.max_memory_allocated() if o.on_gpu else None,
                "busy": busy_shares(spans, seconds),
                "spans": spans,
            }


def _contestants(o: Options) -> list[str]:
    if o.baselines == "all":
        usual = ["nanomega", "resident", "checkpointed", "serial"]
        return usual + [name for name in _BASELINES if "deepspeed" in name and importlib.util.find_spec("deepspeed")]
    names = [name for name in o.baselines.split(",") if name not in ("", "none")]
    for name in names:
        if name not in _BASELINES:
            raise Refusal(f"unknown baseline {name}{nearest(name, _BASELINES)}")
    return ["nanomega", *names]


def race(entries: dict[str, tuple[Options, str]], rounds: int) -> dict[str, dict[str, Any]]:
    """Medians over alternating turns. Where all fit in RAM at once they stay alive, so that turns lie close in time."""
    sizes = [model.parameters(find_origin(o, {}).shape) for o, _ in entries.values()]
    stay = not any(o.on_gpu for o, _ in entries.values()) and sum(26 * n + 5e8 for n in sizes) < host.free_memory()
    turns: dict[str, list[dict[str, Any]]] = {key: [] for key in entries}
    results: dict[str, dict[str, Any]] = {key: {} for key in entries}
    alive: dict[str, Isolated] = {}
    try:
        for key in (key for _ in range(rounds) for key in entries if not results[key]):
            alive[key] = alive.get(key) or Isolated(_turns, *entries[key])
            try:
                turns[key].append(alive[key].next())
            except Failed as failure:
                results[key] = {"failed": str(failure)}
            if results[key] or not stay:
                alive.pop(key).close()
    finally:
        for process in alive.values():
            process.close()
    for key, taken in turns.items():
        if not results[key]:
            times = [turn["seconds"] for turn in taken]
            results[key] = taken[-1] | {"seconds": statistics.median(times), "turns": times}
            results[key]["tokens_per_second"] = statistics.median(t["tokens"] / t["seconds"] for t in taken)
            results[key]["tflops"] = statistics.median(t["flops"] / t["seconds"] for t in taken) / 1e12
    return results


def run(o: Options) -> dict[str, Any]:
    origin = find_origin(o, {})
    plan_run(o, origin, Ranks(), show=False)
    most = planner_of(o, origin, Ranks()).most_tokens(o, origin.shape)
    results = race({name: (o, name) for name in _contestants(o)}, o.rounds)
    ours = results["nanomega"]
    if "failed" in ours:
        raise Refusal(ours["failed"])
    spans, peak = ours["spans"], peak_tflops(hardware(o), o.dtype)
    title = f"{count(model.parameters(origin.shape))} parameters, {ours['tokens']:,.0f} tokens a step, {o.dtype}, "
    title += f"{o.clip_mode} clip; measured on {hardware(o)}"
    print(
        title,
        f"{'':23}{'s/step (least-most)':25}{'tokens/s':>9}{'TFLOP/s':>9}{'MFU':>5}"
        f"{'host':>10}{'device':>10}  nanomega's speed / its speed",
        sep="\n",
    )
    for name, r in results.items():
        if "failed" in r:
            print(f"{name:23}{r['failed']}")
            continue
        ratios = [theirs / our for theirs, our in zip(r["turns"], ours["turns"])]  # turn by turn, as noise drifts
        r |= {"mfu": peak and r["tflops"] / peak, "speedup": statistics.median(ratios)}
        spread = f"{r['seconds']:.3f} ({min(r['turns']):.3f}-{max(r['turns']):.3f})"
        mfu, on_device = f"{r['mfu']:.0%}" if peak else "-", gb(r["peak_device_bytes"]) if o.on_gpu else "-"
        print(
            f"{name:23}{spread:25}{r['tokens_per_second']:9,.0f}{r['tflops']:9.3g}{mfu:>5}{gb(r['peak_host_bytes']):>10}"
            f"{on_device:>10}  {r['speedup']:.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
        )
        del r["spans"]
    verdict = bottleneck(ours["busy"], int(ours["tokens"]), o.clip_mode, most, bool(o.state_dir))
    print(*(f"{name:23}{_MEANINGS[name]}" for name in results if name in _MEANINGS), sep="\n")
    print("a ratio above 1 means that nanomega is faster; it is the median over turns, with the least and the most")
    print(
        "nanomega's lanes, busy for this share of its step: "
        + ", ".join(f"{lane} {share:.0%}" for lane, share in ours["busy"].items()),
        verdict,
        sep="\n",
    )
    if o.trace:
        pictures.write_trace(spans, o.trace)
    if o.plot:
        pictures.draw_timeline(spans, title, o.plot)
    return {"what": title, "results": results, "bottleneck": verdict}


def sweep(o: Options) -> dict[str, Any]:
    """Outwards from the settings given: more tokens a step, up to ten times the depth, and wider."""
    if o.init_from != "scratch":
        raise Refusal("a sweep changes the model's shape, so it needs init_from=scratch")

    def wider(n: int) -> Options:
        heads: dict[str, Any] = {
            name: (v := getattr(o, name)) and v * n for name in ("n_embd", "n_head", "n_kv_head", "n_hidden")
        }
        return replace(o, **heads)

    accumulation = o.micro_batches
    axes = {
        "tokens a step": {
            n * o.rows * o.block_size: replace(o, gradient_accumulation_steps=n * accumulation, step_tokens=None)
            for n in (1, 2, 4, 8)
        },
        "depth": {n * o.n_layer: replace(o, n_layer=n * o.n_layer) for n in (1, 3, 10)},
        "width": {n * o.n_embd: wider(n) for n in (1, 2, 3)},
    }
    names, sweeps = _contestants(replace(o, baselines="checkpointed") if o.baselines == "all" else o), {}
    print(title := f"{o.dtype}, from {o.n_layer} layers of width {o.n_embd}; measured on {hardware(o)}")
    for axis, points in axes.items():
        results = race({f"{value} {name}": (p, name) for value, p in points.items() for name in names}, o.rounds)
        sweeps[axis] = [{"value": v, "results": {name: results[f"{v} {name}"] for name in names}} for v in points]
        for value, name in ((value, name) for value in points for name in names):
            r, n = results[f"{value} {name}"], model.parameters(find_origin(points[value], {}).shape)
            if r.pop("spans", None) is not None:
                r["ns_per_parameter"] = r["seconds"] / n * 1e9
            figures = (
                r.get("failed")
                or f"{r['tflops']:.3g} TFLOP/s, {r['ns_per_parameter']:.1f} ns a parameter, "
                f"host {gb(r['peak_host_bytes'])}"
            )
            on_device = f", device {gb(r['peak_device_bytes'])}" if r.get("peak_device_bytes") else ""
            print(f"{axis} {value:<8}{name:14}{figures}{on_device}")
    if o.plot:
        pictures.draw_sweep(sweeps, title, o.plot)
    return {"what": title, "sweeps": sweeps}
