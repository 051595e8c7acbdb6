"""Predicts a step on a machine: the real engine's schedule, with each job's duration from stated rates."""

import math
from dataclasses import replace
from itertools import cycle
from typing import Any, NamedTuple

import torch

import model
import state
from benchmarks import pictures
from benchmarks.devices import Simulated
from benchmarks.options import Options
from configure.needs import head_chunk
from configure.plan import Plan, Planner, count, gb
from cpu_adam import AdamW
from device import Span
from layers.costs import Costs, Load
from layers.unit import lowest_trained
from ranks import Ranks
from refusal import Refusal, nearest
from report import bottleneck, busy_shares
from runs.run import row_flop
from startup import find_origin
from stream import Batch, Engine
from zoo.experts import Mixture


class Rates(NamedTuple):
    memory_gb: float
    tflops: float  # sustained, in bf16
    link_gbs: float  # each way, with both ways in use
    adam_gbs: float  # of host memory traffic
    device_gbs: float = 3000  # of the device's memory, in kernels other than the products
    disk_gbs: float = 5  # one NVMe drive
    expert_tflops: float = 500  # in grouped products


MACHINES = {
    "H200": Rates(141, 650, 40, 150, 4000),
    "H100": Rates(80, 650, 40, 150, 2800),
    "GH200": Rates(96, 650, 150, 150, 3400),
    "RTX4090": Rates(24, 140, 19, 40, 850, expert_tflops=110),
}
ADAM_BYTES = 26  # of host memory traffic for each parameter
_SUM_BYTES = 8  # an fp32 sum is read and written in every call of backward
_UNFUSED_BYTES = 4  # and so is the gradient, if it comes from a kept graph or a grouped product
_LAUNCH_SECONDS = 5e-6  # of the device, for a kernel that is too small to fill it
_ATTENTION_BACKWARD = 2.5  # times its forward, as the kernel works the scores out again


def _size(shapes: model.Shapes) -> int:
    return sum(map(math.prod, shapes.values()))


def _compute_seconds(
    o: Options, units: list[model.Unit], rates: Rates, chunk: int, keep: int, roomy: bool
) -> list[float]:
    """Each unit's time over a step's micro-batches, in the order of the schedule: forward, then backward."""
    load = Load(o.batch_size * o.block_size, o.block_size, compiled=True)

    def seconds(costs: Costs, products: float, attention: float, traffic: float, launches: int = 0) -> float:
        """`products` are FLOP of both kinds, in the proportion that forward has them."""
        grouped = products * costs.experts / (costs.products + costs.experts or 1)
        flop_seconds = (products - grouped + attention) / rates.tflops + grouped / rates.expert_tflops
        other_seconds = traffic / rates.device_gbs / 1e9 + launches * _LAUNCH_SECONDS
        return o.gradient_accumulation_steps * (flop_seconds / 1e12 + other_seconds)

    forward, backward = [], []
    for i, unit in enumerate(units[:-1]):
        costs = unit.costs(load)
        once = costs.products + costs.experts
        forward.append(seconds(costs, once, costs.attention, costs.forward_traffic, costs.forward_launches))
        if i < lowest_trained(units):
            continue
        products, attention = 2 * once + costs.repeated - costs.spared, _ATTENTION_BACKWARD * costs.attention
        kept = i >= len(units) - 1 - keep
        if not kept:
            products += once - costs.last_product
            attention += 0 if roomy and costs.remembered_if_roomy else costs.attention
        sums = (_SUM_BYTES + _UNFUSED_BYTES * (kept or costs.experts > 0)) * _size(unit.trained)
        backward.append(seconds(costs, products, attention, costs.backward_traffic + sums, costs.backward_launches))
    head, calls = units[-1].costs(load), math.ceil(load.tokens / chunk)
    backward.append(
        seconds(head, head.model_flop, 0, head.backward_traffic + calls * _SUM_BYTES * _size(units[-1].trained))
    )
    return [*forward, *reversed(backward)]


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
    sizes = {unit.name: _size(unit.shapes) for unit in units}
    trained = {unit.name: _size(unit.trained) for unit in units}
    chunk, keep, roomy = (plan.chunk, plan.keep, plan.roomy) if plan else (head_chunk(o, c), 0, False)
    compute = cycle(_compute_seconds(o, units, rates, chunk, keep, roomy))
    spilled = plan.spill_size if plan else o.rows * o.block_size * c.n_embd

    def seconds(lane: str, job: str, unit: str) -> float:
        if lane == "compute":
            return next(compute)
        if lane == "adam":
            on_disk = 2 * state.cold_bytes(torch.bfloat16) / rates.disk_gbs if o.state_dir else 0
            return trained[unit] * max(ADAM_BYTES / rates.adam_gbs, on_disk) / 1e9
        elements = {"reduce": 0, "inputs": spilled, "weights": sizes[unit], "gradient": trained[unit]}[job]
        return 2 * elements / rates.link_gbs / 1e9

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
    c, tokens = find_origin(o, {}).shape, o.rows * o.block_size
    plan = Planner(o, Ranks()).check(o, c)
    seconds, spans = simulate(o, c, rates, plan.spill, plan)
    tflops = o.rows * row_flop(c, o.block_size) / seconds / 1e12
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
        bottleneck(busy, tokens, o.clip_mode),
        sep="\n",
    )
    if o.trace:
        pictures.write_trace(spans, o.trace)
    if o.plot:
        pictures.draw_timeline(spans, title, o.plot)
    return {"what": title, "rates": rates._asdict(), "seconds": seconds, "tflops": tflops, "busy": busy}
