"""The memory that some work takes with a given placement, from its units' measured costs."""

import math
from collections import Counter
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from common.formatting import gb
from engine.batch import LEAST_REAL
from engine.disk import BUFFER_BYTES
from engine.gradients import RING
from engine.placement import Placement
from engine.ranks import Ranks
from engine.state import Layout, cold_bytes
from layers import quantised
from layers.architecture import Model, RunOptions
from layers.costs import Load
from layers.measure import costs_of, unit_costs
from layers.unit import lowest_trained
from plan.machine import Machine
from plan.work import Work

_TOKEN_BYTES = 16  # an id and a target
_OBJECTIVE_BYTES = 40  # an objective has about ten fp32 tables, of the step's sequences padded to the longest


class Segment(NamedTuple):
    name: str
    unit: str
    elements: int
    nbytes: int
    trained: bool
    decoded_bytes: int  # on the device, if it is packed


class Sizes:
    """Holds the sizes that follow from the work alone, wherever things are placed."""

    def __init__(self, work: Work, ranks: Ranks) -> None:
        self.work, self.ranks = work, ranks

        # The largest step and the largest micro-batch decide the memory.
        batching = work.batching
        length = batching.padded(work.block_size if work.lengths is None else int(work.lengths.max()))
        tokens = _most_tokens_in_a_step(work, length)
        micro_batch = min(tokens, batching.most_tokens)
        self.load = Load(micro_batch, length, work.dtype.itemsize, work.compile, batching.packed)
        self.largest_shape = (1, micro_batch) if batching.packed else (max(1, micro_batch // length), length)
        self.largest_chunk = min(micro_batch, work.head_chunk)
        # Conversations make uneven micro-batches, so a rank may get one more than its share.
        self.uneven = int(work.variable_length and ranks.size > 1)
        self.micro_batches = math.ceil(tokens / micro_batch / ranks.size) + self.uneven
        self.one_input = self.load.size(work.model.n_embd)  # the bytes of one micro-batch's input to a block

        self.costs = costs_of(work.units[:-1], self.load)
        self.blocks = self.costs[max(1, lowest_trained(work.units)) :]  # those that backward passes through

        self.segments = _segments(work.model, work.options, work.dtype, ranks.size)
        self.trained = {s.name: s.elements for s in self.segments if s.trained and work.trains}
        self.frozen = {s.name: s.nbytes for s in self.segments if s.name not in self.trained}
        optimizer = {name: self.on_this_host(n) * cold_bytes(work.dtype) for name, n in self.trained.items()}
        self.on_disk = _beyond_ram(optimizer, work.state_ram_gb * 1e9) if work.state_dir else frozenset()
        self.optimizer_on_disk = sum(optimizer[name] for name in self.on_disk)
        self.optimizer_in_ram = sum(optimizer.values()) - self.optimizer_on_disk
        self.verification_bytes = _verification_bytes(work.model, work.block_size)

    def on_this_host(self, n: int) -> int:
        return self.ranks.local_size * n // self.ranks.size

    def uploads(self, resident: frozenset[str]) -> dict[str, int]:
        """Returns the bytes that go up at each visit to each unit."""
        nbytes = {segment.unit: 0 for segment in self.segments}
        for segment in self.segments:
            nbytes[segment.unit] += 0 if segment.name in resident else segment.nbytes
        return nbytes


def _most_tokens_in_a_step(work: Work, longest: int) -> int:
    """Padding is included."""
    if not (work.variable_length and work.step_tokens):
        return work.sequences * longest
    batching = work.batching
    typical = work.block_size if work.lengths is None else int(np.mean(work.lengths))
    with_padding = 1 if batching.packed else batching.padded(typical + batching.multiple // 2) / typical / LEAST_REAL
    return max(batching.padded(int(work.step_tokens * with_padding)), 2 * longest if work.pairs else longest)


@lru_cache(16)  # a search makes many plans for one model
def _segments(model: Model, options: RunOptions, dtype: torch.dtype, ranks: int) -> list[Segment]:
    found = {}
    for unit in model.units(options):
        for segment in unit.segments():
            shapes, stored_dtype = segment.stored_as(dtype)
            n = Layout(shapes, ranks).size
            decoded = Layout(segment.shapes).size * dtype.itemsize if segment.packed else 0
            nbytes = n * stored_dtype.itemsize
            found[segment.name] = Segment(segment.name, unit.name, n, nbytes, bool(segment.trained), decoded)
    return list(found.values())


@lru_cache(16)
def _verification_bytes(model: Model, max_length: int) -> int:
    return model.verification_bytes(max_length)


def _beyond_ram(states: dict[str, int], room: float) -> frozenset[str]:
    """Picks the states that go to disk. Those that stay in RAM are spread among them, which keeps the disk busy."""
    fraction = room / max(1, sum(states.values()))
    credit = 0.0
    on_disk = set()
    for name, nbytes in states.items():
        credit += fraction * nbytes
        if credit >= nbytes:
            credit -= nbytes
        else:
            on_disk.add(name)
    return frozenset(on_disk)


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
        """Returns the bytes that are missing on the host and on the device, so nothing if the plan fits."""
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
    """Side tensors stay for the whole step. Those that a unit gives have a gradient in fp32."""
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
    runtime = 4 * 10**9 if work.on_gpu else 5 * 10**8 + device // 4
    return host._replace(model_check=model_check, reserve=ranks * runtime)
