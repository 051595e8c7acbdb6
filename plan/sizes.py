"""The sizes that follow from the work alone, wherever things are placed: of micro-batches, weights and state."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from engine.grouping import LEAST_REAL, padded_length
from engine.ranks import Ranks
from engine.state import Layout, cold_bytes
from layers.architecture import Model, RunOptions
from layers.costs import Load
from layers.measure import costs_of
from layers.unit import lowest_trained
from plan.work import Work


class Segment(NamedTuple):
    name: str
    unit: str
    elements: int
    nbytes: int
    trained: bool
    decoded_bytes: int  # on the device, if it is packed


class Sizes:
    def __init__(self, work: Work, ranks: Ranks) -> None:
        self.work, self.ranks = work, ranks

        # The largest step and the largest micro-batch decide the memory.
        multiple = work.padding[0]
        length = padded_length(work.block_size if work.lengths is None else int(work.lengths.max()), multiple)
        tokens = _most_tokens_in_a_step(work, length)
        micro_batch = min(tokens, work.batch_size * padded_length(work.block_size, multiple))
        self.load = Load(micro_batch, length, work.dtype.itemsize, work.compile)
        self.largest_shape = max(1, micro_batch // length), length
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
    multiple = work.padding[0]
    typical = work.block_size if work.lengths is None else int(np.mean(work.lengths))
    rounding = padded_length(typical + multiple // 2, multiple) / typical
    return max(int(work.step_tokens * rounding / LEAST_REAL), 2 * longest if work.pairs else longest)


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
