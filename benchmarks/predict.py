"""Predicts a step on a machine: the real engine's schedule, with each job's duration from stated rates."""

from dataclasses import replace
from itertools import cycle
from typing import Any

import numpy as np
import torch

import model
import state
from benchmarks import pictures
from benchmarks.devices import Simulated
from benchmarks.options import Options
from configure.plan import Plan, Planner, count, gb
from configure.rates import MACHINES, Rates, adam_seconds, compute_seconds, link_seconds, size
from cpu_adam import AdamW
from data import loader
from device import Span
from layers.costs import Load
from ranks import Ranks
from refusal import Refusal, nearest
from report import bottleneck, busy_shares
from runs.run import row_flop, rows_in_step
from startup import find_origin, planner_of
from stream import Batch, Engine
from zoo.experts import Mixture

__all__ = ["MACHINES", "Rates", "run", "simulate"]
_SAMPLED_STEPS = 8  # of conversations


def _work(o: Options, c: model.GPT) -> tuple[dict[Load, float], float, float]:
    """An average step: how many micro-batches of each shape it has, its real tokens, and its model FLOP."""
    if not loader.describe(o.dataset).conversations:
        load = Load(o.batch_size * o.block_size, o.block_size, compiled=True)
        return {load: o.rows / o.batch_size}, o.rows * o.block_size, o.rows * row_flop(c, o.block_size)
    data = loader.Dataset(o.dataset).split("train", o.block_size, c.vocab_size)
    loads: dict[Load, float] = {}
    lengths: list[int] = []
    for _ in range(_SAMPLED_STEPS):
        rows = data.take(len(lengths), rows_in_step(replace(o, epochs=None), data, len(lengths)), o.seed)
        lengths += [len(x) for x, _ in rows.rows]
        for batch in rows.batches(o.batch_size, multiple=c.length_multiple):
            load = Load(batch.x.numel(), batch.x.size(1), compiled=True)
            loads[load] = loads.get(load, 0) + 1 / _SAMPLED_STEPS
    return loads, sum(lengths) / _SAMPLED_STEPS, sum(row_flop(c, n) for n in lengths) / _SAMPLED_STEPS


def _stand_ins(units: list[model.Unit]) -> list[model.Unit]:
    """Units of the same names, with nothing in them."""

    def template(w: model.Weights, x: torch.Tensor, targets: torch.Tensor | None = None) -> torch.Tensor:
        y = x.view(1, 1, 1) * w["w"]
        return y if targets is None else y.sum()

    blank = model.Unit("", {"w": (1,)}, template, lambda _, n, __: torch.ones(n))
    return [replace(blank, name=unit.name, frozen=frozenset([] if unit.trained else ["w"])) for unit in units]


def simulate(
    o: Options, c: model.GPT, rates: Rates, spill: int = 0, plan: Plan | None = None
) -> tuple[float, list[Span]]:
    """The seconds of a step in the steady state, and its spans."""
    units = model.units(c)
    plan = plan or replace(Planner(replace(o, device="cpu"), Ranks()).plan(replace(o, recompute="all"), c), spill=spill)
    by_name = {unit.name: unit for unit in units}
    by_load = [
        n * np.concatenate(compute_seconds(units, load, rates, plan.chunk, plan.keep, plan.roomy))
        for load, n in _work(o, c)[0].items()
    ]
    compute = cycle(np.sum(by_load, axis=0).tolist())  # in the order of the schedule

    def seconds(lane: str, job: str, name: str) -> float:
        unit = by_name[name]
        if lane == "compute":
            return next(compute)
        if lane == "adam":
            return adam_seconds(size(unit.trained), name in plan.on_disk, rates)
        moved = {"reduce": 0, "inputs": plan.spill_size, "weights": size(unit.shapes), "gradient": size(unit.trained)}
        return link_seconds(moved[job], rates)

    device, empty = Simulated(seconds), _stand_ins(units)
    states = state.allocate(empty, device)
    state.initialise(states, 0)
    engine = Engine(empty, states, device, grad_clip=o.grad_clip, clip_mode=o.clip_mode, spill=spill, spill_size=1)
    row = torch.ones(1, 1, dtype=torch.long)
    for _ in range(3):
        device.spans = []
        started = device.clocks["host"]
        engine.step([Batch(row, row)], 1, AdamW(0.0))
    return device.clocks["host"] - started, device.timeline()


def _machine(o: Options) -> tuple[str, Rates]:
    """The named machine's rates, with the user's own in their place."""
    name = o.machine.upper().replace(" ", "")
    if name not in MACHINES:
        raise Refusal(
            f"unknown machine {o.machine}; there are {', '.join(MACHINES)}, and any other is given by its rates, as "
            f"`make gpu-check` prints them{nearest(name, MACHINES)}"
        )
    given = {rate: getattr(o, "gpu_memory_gb" if rate == "memory_gb" else rate) for rate in Rates._fields}
    own = {rate: value for rate, value in given.items() if value is not None}
    if "tflops" in own:  # unless it is given too, the experts' rate keeps its proportion
        own.setdefault("expert_tflops", own["tflops"] * MACHINES[name].expert_tflops / MACHINES[name].tflops)
    return "GPU with the rates given" if own else name, MACHINES[name]._replace(**own)


def run(o: Options) -> dict[str, Any]:
    name, rates = _machine(o)
    o = replace(o, device="cuda", dtype="bfloat16", compile=True)
    o = replace(o, gpu_memory_gb=rates.memory_gb, host_memory_gb=o.host_memory_gb or 1e6)
    origin = find_origin(o, {})
    c, planner = origin.shape, planner_of(o, origin, Ranks())
    plan = planner.check(o, c)
    seconds, spans = simulate(o, c, rates, plan.spill, plan)
    _, real_tokens, flop = _work(o, c)
    tokens, tflops = round(real_tokens), flop / seconds / 1e12
    busy = busy_shares(spans, seconds)
    title = f"predicted, not measured: {count(model.parameters(c))} parameters, {tokens:,} tokens a step, on one {name}"
    assumed = [
        f"{rates.tflops:g} TFLOP/s",
        *([f"{rates.expert_tflops:g} in the experts"] if isinstance(c, Mixture) else []),
        f"{rates.device_gbs:g} GB/s of device memory",
        f"{rates.link_gbs:g} GB/s each way on the link",
        f"{rates.adam_gbs:g} GB/s for Adam",
        *([f"{rates.disk_gbs:g} GB/s of disk"] if o.state_dir else []),
    ]
    print(
        title,
        f"assuming {', '.join(assumed)}, and {gb(sum(plan.host.values()))} of RAM",
        f"{plan.keep} blocks keep their activations, and the inputs of {plan.spill} wait on the host",
        f"{seconds:.1f} s a step, {tokens / seconds:,.0f} tokens/s, {86400e-6 * tokens / seconds:,.0f}M tokens a day, "
        f"{tflops:.0f} model TFLOP/s",
        "busy: " + ", ".join(f"{lane} {share:.1%}" for lane, share in busy.items()),
        bottleneck(busy, tokens, o.clip_mode, planner.most_tokens(o, c), bool(plan.scratch)),
        sep="\n",
    )
    if o.trace:
        pictures.write_trace(spans, o.trace)
    if o.plot:
        pictures.draw_timeline(spans, title, o.plot)
    return {
        "what": title,
        "rates": rates._asdict(),
        "seconds": seconds,
        "tflops": tflops,
        "busy": busy,
        "tokens": tokens,
        "host_bytes": sum(plan.host.values()),
    }
