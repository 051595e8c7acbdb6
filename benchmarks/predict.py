"""Predicts a step on a named machine: the real engine's schedule, with each job's duration from stated rates."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch

import model
import state
from benchmarks import pictures
from benchmarks.devices import Simulated
from benchmarks.options import Options
from configure.plan import Planner, count, gb
from cpu_adam import AdamW
from device import Span
from ranks import Ranks
from refusal import Refusal, nearest
from report import bottleneck, busy_shares
from startup import find_origin
from stream import Batch, Engine


class Rates(NamedTuple):
    memory_gb: int
    tflops: int  # sustained, in bf16
    link_gbs: int  # each way, with both ways in use
    adam_gbs: int  # of host memory traffic


MACHINES = {
    "H200": Rates(141, 650, 40, 150),
    "H100": Rates(80, 650, 40, 150),
    "GH200": Rates(96, 650, 150, 150),
    "RTX4090": Rates(24, 140, 19, 40),
}
_DISK_GBS = 5  # one NVMe drive


def simulate(o: Options, c: model.GPT, rates: Rates, spill: int = 0) -> tuple[float, list[Span]]:
    """The seconds of a step in the steady state, and its spans."""
    tokens, units = o.rows * o.block_size, model.units(c)
    sizes = {unit.name: sum(map(math.prod, unit.shapes.values())) for unit in units}
    rate = rates.tflops * 1e12 / (1 + 335 / (o.batch_size * o.block_size))  # less the fp32 sums, once a micro-batch
    attention = 2 * o.block_size * c.n_head * c.head_dim  # forward FLOP a token
    heads = iter([True, False] * 3)  # a tied embedding goes backward twice a step under one name: the head is first

    def seconds(lane: str, job: str, unit: str) -> float:
        n = sizes[unit]
        if lane == "compute" and unit.startswith("block"):
            forward = 2 * n + attention
            recompute = forward + 2 * n if c.tile else forward - 2 * c.n_embd * c.n_hidden
            return tokens * (forward if job == "forward" else recompute + 4 * n + 2.5 * attention) / rate
        if lane == "compute":
            return 6 * n * tokens / rate if job == "backward" and next(heads) else 0.0
        if lane == "adam":
            return max(26 * n / rates.adam_gbs, 20 * n / _DISK_GBS if o.state_dir else 0) / 1e9
        return {"reduce": 0, "inputs": tokens * c.n_embd}.get(job, n) * 2 / rates.link_gbs / 1e9

    tiny = model.units(model.GPT(c.n_layer, 2, 1, 1, 2, 2, 2, c.tie_embeddings))  # the same units, with nothing in them
    device, row = Simulated(seconds), torch.zeros(1, 1, dtype=torch.long)
    state.initialise(states := state.allocate(tiny, device), 0)
    engine = Engine(tiny, states, device, grad_clip=o.grad_clip, clip_mode=o.clip_mode, spill=spill, spill_size=2)
    for _ in range(3):
        device.spans, started = [], device.clocks["host"]
        engine.step([Batch(row, row)], 1, AdamW(0.0))
    return device.clocks["host"] - started, device.timeline()


def run(o: Options) -> dict[str, Any]:
    if (name := o.machine.upper().replace(" ", "")) not in MACHINES:
        raise Refusal(f"unknown machine {o.machine}; there are {', '.join(MACHINES)}{nearest(name, MACHINES)}")
    rates = MACHINES[name]
    o = replace(o, device="cuda", dtype="bfloat16", gpu_memory_gb=o.gpu_memory_gb or rates.memory_gb)
    o = replace(o, host_memory_gb=o.host_memory_gb or 1e6)
    c, tokens = find_origin(o, {}).shape, o.rows * o.block_size
    plan = Planner(o, Ranks()).check(o, c)
    seconds, spans = simulate(o, c, rates, plan.spill)
    per_token, per_pair = model.flops(c)
    busy, tflops = busy_shares(spans, seconds), tokens * (per_token + per_pair * o.block_size / 2) / seconds / 1e12
    title = f"predicted, not measured: {count(model.parameters(c))} parameters, {tokens:,} tokens a step, on one {name}"
    print(
        title,
        f"assuming {rates.tflops} TFLOP/s, {rates.link_gbs} GB/s each way on the link, {rates.adam_gbs} GB/s "
        f"for Adam{f', {_DISK_GBS} GB/s of disk' if o.state_dir else ''}, and {gb(sum(plan.host.values()))} of RAM",
        f"{seconds:.1f} s a step, {tokens / seconds:,.0f} tokens/s, {86400e-6 * tokens / seconds:,.0f}M tokens a day, "
        f"{tflops:.0f} model TFLOP/s",
        "busy: " + ", ".join(f"{lane} {share:.1%}" for lane, share in busy.items()),
        bottleneck(busy, tokens, o.clip_mode),
        sep="\n",
    )
    if o.trace:
        pictures.write_trace(spans, o.trace)
    if o.plot:
        pictures.draw_timeline(spans, title, o.plot)
    return {"what": title, "rates": rates._asdict(), "seconds": seconds, "tflops": tflops, "busy": busy}
