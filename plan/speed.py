"""Predicts how long a step takes, from the units' costs and a card's rates. Nothing here is measured on a GPU."""

import math

import numpy as np

from common.cards import CARDS, Card
from engine.device import Span
from layers.costs import Load
from layers.kernels import CUDNN_FROM_LENGTH
from layers.measure import costs_of
from layers.unit import Unit, size
from plan.memory import Plan
from plan.schedule import Schedule

ADAM_BYTES = 26  # of host memory traffic for each parameter
_DISK_BYTES = 20  # read and written for each parameter whose state is on disk
_SUM_BYTES = 8  # an fp32 sum is read and written in every call of backward
_UNFUSED_BYTES = 4  # the gradient is written and read too, if it comes from a kept graph or from a grouped GEMM
_LAUNCH_SECONDS = 5e-6  # for a kernel that is too small to fill the GPU
_ATTENTION_BACKWARD = 3.1  # times its forward: 2.5 times the FLOP, at four fifths of the speed
_HALF_SPEED_LENGTH = {"flash": 256, "cudnn": 900}  # at this sequence length, a kernel reaches half its speed
_PADDED_CUDNN = 0.8  # this much of cuDNN's speed is left after padding and copying sequences of varied length
_SAMPLED_STEPS = 8  # of conversations


def step(plan: Plan) -> tuple[float, list[Span]]:
    """Returns the seconds of a training step in the steady state, and its spans."""
    schedule = Schedule(plan.work.units, JobSeconds(plan), plan.placement, plan.work.clip.defers_updates)
    return schedule.steady_step(), schedule.spans


def forward_pass(plan: Plan, fraction: float = 1.0) -> float:
    """Returns the seconds of a pass with no backward, over that fraction of a step's tokens."""
    job = JobSeconds(plan)
    last = len(plan.work.units) - 1
    computing = [job("forward", i) for i in range(last)] + [job.head_forward * job.micro_batches]
    uploads = [job("weights", i) for i in range(last + 1)]
    return uploads[0] + sum(max(fraction * a, b) for a, b in zip(computing, [*uploads[1:], 0]))


def seconds(plan: Plan) -> float:
    return step(plan)[0] if plan.work.trains else forward_pass(plan)


class JobSeconds:
    """Gives the duration of each job in the schedule. An unknown GPU is taken for an H100."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        card = plan.machine.card or CARDS["H100"]
        self._rates = card.rates
        sampled = _sampled_micro_batches(plan)
        self._attention_speed = _attention_speed(card, np.concatenate(sampled), plan.work.variable_length)
        self._load, micro_batches = _typical_load(plan, sampled)
        self._head_share = min(1, plan.work.target_share * plan.work.typical_tokens / micro_batches / self._load.tokens)
        self.micro_batches = micro_batches / plan.machine.ranks.size
        self._costs = costs_of(plan.work.units, self._load)
        self._uploads = plan.sizes.uploads(plan.placement.resident)
        head = self._costs[-1]
        nanoseconds = head.matmul_flop / card.rates.tflops / 1e3 + head.forward_traffic / card.rates.device_gbs
        self.head_forward = self._head_share * nanoseconds / 1e9

    def __call__(self, job: str, i: int) -> float:
        plan, rates = self._plan, self._rates
        unit = plan.work.units[i]
        if job in ("forward", "backward"):
            once = self._forward(i) if job == "forward" else self._backward(i)
            return _decoding_bytes(unit) / rates.device_gbs / 1e9 + once * self.micro_batches
        if job == "update":  # the ranks on one host share its memory
            disk = _DISK_BYTES / rates.disk_gbs if unit.name in plan.sizes.on_disk else 0
            return plan.sizes.on_this_host(plan.sizes.trained[unit.name]) * max(ADAM_BYTES / rates.adam_gbs, disk) / 1e9
        if job == "inputs":
            return 2 * plan.placement.spill_size / rates.link_gbs / 1e9
        moved = self._uploads[unit.name] if job == "weights" else 2 * size(unit.trained)
        return moved / plan.machine.ranks.size / rates.link_gbs / 1e9

    def _forward(self, i: int) -> float:
        costs = self._costs[i]
        gemm_flop = costs.matmul_flop + costs.expert_flop
        return self._compute(i, gemm_flop, costs.attention_flop, costs.forward_traffic, costs.forward_launches)

    def _backward(self, i: int) -> float:
        work, placement = self._plan.work, self._plan.placement
        unit, costs = work.units[i], self._costs[i]
        if unit.role == "head":
            share = self._head_share
            sums = math.ceil(share * self._load.tokens / placement.chunk) * _SUM_BYTES * size(unit.trained)
            both_ways = self._compute(i, share * costs.model_flop, 0, share * costs.backward_traffic + sums, 0)
            return both_ways + self.head_forward if work.weighted_loss else both_ways
        forward_flop = costs.matmul_flop + costs.expert_flop
        gemm_flop = 2 * forward_flop + costs.repeated_flop - costs.skipped_flop
        attention_flop = _ATTENTION_BACKWARD * costs.attention_flop
        kept = i >= len(work.units) - 1 - placement.keep
        if not kept:
            gemm_flop += forward_flop - costs.last_matmul_flop
            attention_flop += 0 if placement.cache_attention and costs.cached_attention else costs.attention_flop
        unfused = _UNFUSED_BYTES * (kept + bool(costs.expert_flop))
        traffic = costs.backward_traffic + (_SUM_BYTES + unfused) * size(unit.trained)
        return self._compute(i, gemm_flop, attention_flop, traffic, costs.backward_launches)

    def _compute(self, i: int, gemm_flop: float, attention_flop: float, traffic: float, launches: int) -> float:
        """`gemm_flop` are of matmuls and grouped GEMMs, in the proportion that forward has them."""
        unit, costs = self._plan.work.units[i], self._costs[i]
        rates = self._rates
        passes = gemm_flop / (costs.matmul_flop + costs.expert_flop or 1)
        dense = (passes * costs.matmul_flop + attention_flop / self._attention_speed) / rates.tflops / 1e12
        # An expert may have too few tokens for its matmuls to hide the reading of its weights. The two overlap in part.
        reading = passes * self._load.itemsize * size(unit.shapes) / rates.device_gbs / 1e9 if costs.expert_flop else 0
        experts = math.hypot(passes * costs.expert_flop / rates.expert_tflops / 1e12, reading)
        return dense + experts + traffic / rates.device_gbs / 1e9 + launches * _LAUNCH_SECONDS


def _decoding_bytes(unit: Unit) -> int:
    """Each visit reads and writes this much GPU memory, to decode the unit's packed tensors."""
    return sum(
        size(packing.byte_shapes(name)) + 2 * math.prod(packing.matrices) for name, packing in unit.packed.items()
    )


def _sampled_micro_batches(plan: Plan) -> list[np.ndarray]:
    """Returns the lengths in the one micro-batch that documents make, or in all of a few steps of conversations."""
    work, batching = plan.work, plan.work.batching
    if work.lengths is None:
        return [np.full(max(1, plan.sizes.load.tokens // plan.sizes.load.length), plan.sizes.load.length)]
    generator = np.random.default_rng(0)
    sampled = []
    for _ in range(_SAMPLED_STEPS):
        drawn = generator.choice(work.lengths, max(1, round(work.typical_tokens / work.lengths.mean())))
        drawn = (drawn * work.typical_tokens // drawn.sum()).clip(1)  # so that luck does not size the step
        for group in batching._replace(parts=plan.machine.ranks.size).groups(drawn.tolist()):
            sampled.append(drawn[group] if batching.packed else np.full(*batching.shape(drawn[group].tolist())))
    return sampled


def _typical_load(plan: Plan, sampled: list[np.ndarray]) -> tuple[Load, float]:
    """Returns a typical micro-batch, and how many of them a step has."""
    load = plan.sizes.load
    if plan.work.lengths is None:
        return load, plan.work.typical_tokens / load.tokens
    lengths = np.concatenate(sampled).astype(float)
    length = (lengths**2).sum() / lengths.sum()  # of a typical token's sequence
    return load._replace(tokens=round(lengths.sum() / len(sampled)), length=round(length)), len(
        sampled
    ) / _SAMPLED_STEPS


def _attention_speed(card: Card, lengths: np.ndarray, variable_length: bool) -> float:
    """Returns attention's speed as a fraction of the matmuls', with each sequence counted by its work."""
    T = lengths.astype(float)
    speeds = card.flash * T / (T + _HALF_SPEED_LENGTH["flash"])
    if card.cudnn:
        cudnn = card.cudnn * T / (T + _HALF_SPEED_LENGTH["cudnn"])
        speeds = np.where(T >= CUDNN_FROM_LENGTH, _PADDED_CUDNN * cudnn, speeds) if variable_length else cudnn
    return float((T**2).sum() / (T**2 / speeds).sum())
