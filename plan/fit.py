"""Chooses the placement with which some work fits a machine and runs fastest."""

import bisect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from engine.activations import KEPT_MARGIN
from engine.placement import Placement
from plan import speed
from plan.machine import Machine
from plan.memory import Plan, Sizes, memory
from plan.work import Work

_KEPT_MARGIN_ON_CPU = 1.0  # RAM has other users, and malloc gives little back
_LEAST_CHUNK = 256  # tokens; with fewer, the head's matmuls wait for its weights


def fit(work: Work, machine: Machine) -> Plan:
    """Returns the fastest plan that fits, or else one that says what is lacking."""
    plan = _place_activations(Sizes(work, machine.ranks), machine)
    if plan.lacks() or machine.unified_memory or not plan.sizes.frozen:
        return plan
    # Kept activations and resident weights compete for the spare memory, so a few ways to divide it are compared.
    keeps = sorted({plan.placement.keep * quarters // 4 for quarters in range(5)}, reverse=True)
    return min((_with_resident_weights(_changed(plan, keep=keep)) for keep in keeps), key=speed.seconds)


def most_tokens(work: Work, machine: Machine) -> int:
    """Returns the size of the largest step that fits, of whole micro-batches."""

    def fits(micro_batches: int) -> bool:
        larger = replace(work, accumulation=micro_batches, step_tokens=None, keeps_activations=False)
        return not _place_activations(Sizes(larger, machine.ranks), machine).lacks()

    return _most(2**20 - 1, fits) * work.batch_size * work.block_size


def _place_activations(sizes: Sizes, machine: Machine) -> Plan:
    """Gives up cached attention, and then halves the head's chunk, until the work fits."""
    may_keep = sizes.work.trains and sizes.work.keeps_activations
    halvings = max(1, (sizes.largest_chunk // _LEAST_CHUNK).bit_length())
    for chunk in (sizes.largest_chunk >> n for n in range(halvings)):
        for cache_attention in (True, False) if may_keep else (False,):
            plan = _with_least_spill(memory(sizes, machine, Placement(chunk, cache_attention=cache_attention)))
            if not plan.lacks():
                return _with_most_kept(plan) if may_keep and not plan.placement.spill else plan
    return _with_least_spill(memory(sizes, machine, Placement(sizes.largest_chunk)))


def _with_least_spill(plan: Plan) -> Plan:
    most = max(0, len(plan.sizes.blocks) - 2) if plan.work.trains else 0
    spill = bisect.bisect(range(most), False, key=lambda n: "device" not in _changed(plan, spill=n).lacks())
    return _changed(plan, spill=spill)


def _with_most_kept(plan: Plan) -> Plan:
    return _changed(plan, keep=_most(len(plan.sizes.blocks), lambda n: _fits_safely(_changed(plan, keep=n))))


def _with_resident_weights(plan: Plan) -> Plan:
    """The first frozen segments are taken first, as nothing hides their uploads."""

    def with_first(n: int) -> Plan:
        return _changed(plan, resident=frozenset(list(plan.sizes.frozen)[:n]))

    return with_first(_most(len(plan.sizes.frozen), lambda n: _fits_safely(with_first(n))))


def _fits_safely(plan: Plan) -> bool:
    """The size of kept activations is an estimate, so a margin stays free beside them."""
    machine = plan.machine
    margin = int((KEPT_MARGIN if plan.work.on_gpu else _KEPT_MARGIN_ON_CPU) * plan.device.kept_activations)
    if machine.unified_memory:
        machine = machine._replace(host_free=machine.host_free - margin * machine.ranks.local_size)
    if plan.work.on_gpu and machine.device_free:
        machine = machine._replace(device_free=machine.device_free - margin)
    return not plan._replace(machine=machine).lacks()


def _changed(plan: Plan, **changes: Any) -> Plan:
    return memory(plan.sizes, plan.machine, plan.placement._replace(**changes))


def _most(limit: int, fits: Callable[[int], bool]) -> int:
    """Finds the largest number from 1 to `limit` that fits, or 0."""
    return bisect.bisect(range(1, limit + 1), False, key=lambda n: not fits(n))
