"""The memory that some work takes with a given placement, from its units' measured costs."""

import math
from collections import Counter
from typing import NamedTuple

from common.formatting import gb
from engine.disk import BUFFER_BYTES
from engine.gradients import RING
from engine.placement import Placement
from layers import quantised
from layers.measure import unit_costs
from plan.machine import Machine
from plan.sizes import Sizes
from plan.work import Work

_TOKEN_BYTES = 16  # an id and a target
_OBJECTIVE_BYTES = 40  # an objective has about ten fp32 tables, of the step's sequences padded to the longest


class DeviceMemory(NamedTuple):
    """These bytes are one rank's."""

    weight_slots: int
    side_tensors: int
    working: int
    gradient_sums: int
    frozen_weights: int
    saved_inputs: int
    kept_activations: int
    reserve: int = 0  # for the CUDA context and fragmentation


class HostMemory(NamedTuple):
    """These bytes are those of all the ranks on this host."""

    weights: int
    optimizer: int
    disk_buffers: int
    gradients: int
    spilled_inputs: int
    compute: int  # the device's memory, where that is the host's
    model_check: int = 0  # what checking a bridged model takes beyond all of the above
    reserve: int = 0  # for the runtime


class Plan(NamedTuple):
    sizes: Sizes
    machine: Machine
    placement: Placement
    device: DeviceMemory
    host: HostMemory

    @property
    def work(self) -> Work:
        return self.sizes.work

    def lacks(self) -> dict[str, int]:
        """Returns the bytes that are missing on the host and on the device. It is empty if the plan fits."""
        short = {"host": sum(self.host) - self.machine.host_free}
        if self.machine.device_free is not None:
            short["device"] = sum(self.device) - self.machine.device_free
        return {where: nbytes for where, nbytes in short.items() if nbytes > 0}

    def shortfall(self) -> str:
        return " and ".join(f"{gb(nbytes)} of {where} memory" for where, nbytes in self.lacks().items())


def memory(sizes: Sizes, machine: Machine, placement: Placement) -> Plan:
    """Also fills in the sizes that the placement implies."""
    itemsize = sizes.load.itemsize
    # A block that is recomputed needs its input, and what its notes remember, for every micro-batch.
    remembered = [c.remembered + (c.cached_attention if placement.cache_attention else 0) for c in sizes.blocks]
    saved = [sizes.micro_batches * (sizes.one_input + nbytes) for nbytes in remembered]
    placement = placement._replace(spill_size=math.ceil(max(saved, default=0) / itemsize))
    if machine.unified_memory and machine.ranks.size == 1:  # with more ranks, each holds only its shard
        placement = placement._replace(resident=frozenset(sizes.frozen), in_place=True)
    device = _on_device(sizes, placement, saved)
    placement = placement._replace(keep_bytes=device.kept_activations)
    return Plan(sizes, machine, placement, device, _on_host(sizes, machine, placement, sum(device)))


def _on_device(sizes: Sizes, placement: Placement, saved: list[int]) -> DeviceMemory:
    work, load = sizes.work, sizes.load
    decoded_slot = max(segment.decoded_bytes for segment in sizes.segments)
    first_kept = len(sizes.blocks) - placement.keep
    if work.trains:
        # The head's inputs become the gradients. With any block spilled, two more blocks' inputs are on their way.
        first_on_device = min(placement.spill, len(saved) - 2) if placement.spill else 0
        inputs = (1 + placement.keep) * sizes.micro_batches * sizes.one_input + sum(saved[first_on_device:first_kept])
    else:
        inputs = min(2 * sizes.micro_batches, work.eval_batches + sizes.uneven) * sizes.one_input
    device = DeviceMemory(
        weight_slots=2 * max(sizes.uploads(placement.resident).values()) + decoded_slot,
        side_tensors=_side_tensors(sizes),
        working=_working(sizes, placement, decoded_slot),
        gradient_sums=_gradient_sums(sizes),
        frozen_weights=0 if placement.in_place else sum(sizes.frozen[name] for name in placement.resident),
        saved_inputs=inputs,
        kept_activations=sizes.micro_batches * sum(costs.kept(load) for costs in sizes.blocks[first_kept:]),
    )
    context = 2 * 10**9 if sizes.ranks.size > 1 else 10**9  # NCCL has buffers of its own
    return device._replace(reserve=context + sum(device) // 20) if work.on_gpu else device


def _working(sizes: Sizes, placement: Placement, decoded_slot: int) -> int:
    """Returns the most that any one call of a template holds."""
    load = sizes.load
    token_ids = _TOKEN_BYTES * sizes.micro_batches * load.tokens
    head = unit_costs(sizes.work.units[-1], load._replace(tokens=placement.chunk))
    decoding = 0 if load.compiled else min(quantised.SCRATCH, 10 * decoded_slot)
    in_forward = max(decoding, *(costs.forward_scratch for costs in (*sizes.costs, head)))
    if not sizes.work.trains:
        return in_forward + 2 * token_ids
    # A block's kept activations, or its cached attention, are counted under another heading.
    if placement.keep:
        blocks = [costs.working - costs.kept(load) for costs in sizes.blocks]
    else:
        blocks = [c.working - (c.cached_attention if placement.cache_attention else 0) for c in sizes.blocks]
    return max(in_forward, sizes.costs[0].working, *blocks, head.working + sizes.one_input) + token_ids


def _gradient_sums(sizes: Sizes) -> int:
    """There are two fp32 slots, one more for a tied unit, and in bfloat16 the copy that is on its way down."""
    largest = max(sizes.trained.values(), default=0)
    visits = Counter(unit.name for unit in sizes.work.units)
    tied = sum(n for name, n in sizes.trained.items() if visits[name] > 1)
    on_its_way_down = 2 * largest // sizes.ranks.size if sizes.load.itemsize == 2 else 0
    return 4 * (2 * largest + tied) + on_its_way_down


def _side_tensors(sizes: Sizes) -> int:
    """They stay for the whole step. Those that a unit gives have a gradient in fp32."""
    work = sizes.work
    tokens = sizes.micro_batches * sizes.load.tokens
    given = {name: side for unit in work.units for name, side in unit.gives.items()}
    sides = {name: side for unit in work.units for name, side in unit.takes.items()} | given
    nbytes = sum(tokens * math.prod(side.shape) * (side.dtype or work.dtype).itemsize for side in sides.values())
    nbytes += sum(tokens * math.prod(side.shape) * 4 for side in given.values())
    if work.weighted_loss:
        sequences = sizes.ranks.size * tokens / (sizes.load.length if work.lengths is None else work.lengths.mean())
        nbytes += int(_OBJECTIVE_BYTES * sequences * sizes.load.length)
    return nbytes


def _on_host(sizes: Sizes, machine: Machine, placement: Placement, device: int) -> HostMemory:
    work, ranks = sizes.work, machine.ranks.local_size
    trained = [sizes.on_this_host(n) for n in sizes.trained.values()]
    gradients = sum(trained) if work.clip.defers_updates else RING * max(trained, default=0)
    host = HostMemory(
        weights=sizes.on_this_host(sum(segment.nbytes for segment in sizes.segments)),
        optimizer=sizes.optimizer_in_ram,
        disk_buffers=ranks * BUFFER_BYTES if sizes.on_disk else 0,
        gradients=gradients * sizes.load.itemsize,
        spilled_inputs=ranks * placement.spill * placement.spill_size * sizes.load.itemsize,
        compute=ranks * device if machine.unified_memory else 0,
    )
    model_check = max(0, ranks * sizes.verification_bytes - sum(host))
    return host._replace(
        model_check=model_check, reserve=ranks * (4 * 10**9 if work.on_gpu else 5 * 10**8 + device // 4)
    )
