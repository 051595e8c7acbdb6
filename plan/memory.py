"""The bytes that a run needs, worked out from its units' own costs. plan.py fits them to a machine."""

import copy
import math
from collections import Counter
from dataclasses import replace
from functools import cached_property, lru_cache

import numpy as np

import model
from configure.settings import Settings
from engine import grouping
from engine.batch import LEAST_REAL, RING, padded_length
from engine.disk import BUFFER_BYTES
from engine.ranks import Ranks
from engine.state import Layout, cold_bytes
from layers import quantised
from layers.costs import Costs, Load
from layers.objectives import OBJECTIVES
from layers.unit import Unit, costs_of, lowest_trained
from plan import work
from plan.rates import size
from zoo.bridge import check as _bridge_check
from zoo.bridge.model import Bridged

_TOKEN_BYTES = 16  # an id and a target
_OBJECTIVE_BYTES = 40  # for each place in a step's rows, padded to the longest: ten tables in fp32
_SAMPLED_STEPS = 8  # of conversations, for a prediction
# What one more micro-batch costs a block on a GPU: its weights and fp32 sums are read again, and its kernels launched.
_FLOP_A_PARAMETER, _FLOP_OF_LAUNCHING = 1200, 2e11


def head_chunk(s: Settings, c: model.GPT) -> int:
    """The most tokens that the head takes at a time. Kernels overflow from 2^31 logits."""
    return min(s.tile_size // 4, (2**31 - 1) // c.vocab_size)


def _most_in_a_step(s: Settings, longest: int, multiple: int, lengths: np.ndarray | None, sides: int) -> int:
    """Tokens in a step of conversations, padding included. `lengths` are the data's, where those are known."""
    if not s.step_tokens:
        return s.rows * longest
    typical = s.block_size if lengths is None else int(lengths.mean())
    rounding = padded_length(typical + multiple // 2, multiple) / typical
    return max(int(s.step_tokens * rounding / LEAST_REAL), sides * longest)


def trained_parameters(c: model.GPT) -> int:
    return sum(size(unit.trained) for unit in {unit.name: unit for unit in model.units(c)}.values())


def _weight_bytes(s: Settings, c: model.GPT) -> int:
    """In a checkpoint. Adapters are saved in fp32, and without their base."""
    return 4 * trained_parameters(c) if c.tuning.rank else s.torch_dtype.itemsize * model.parameters(c)


def checkpoint_bytes(s: Settings, c: model.GPT) -> int:
    optimizer = trained_parameters(c) * (8 if c.tuning.rank else cold_bytes(s.torch_dtype))
    return _weight_bytes(s, c) + optimizer * s.save_optimizer


def older_weights(s: Settings) -> int:
    """How many checkpoints stay beside the last, as weights alone."""
    return s.keep_checkpoints - 1 + (not s.always_save_checkpoint)


def checkpoint_room(s: Settings, c: model.GPT, carried: int = 0) -> int:
    """Disk for the last checkpoint, the one being written, and the older weights. Each has `carried` bytes too."""
    return 2 * (checkpoint_bytes(s, c) + carried) + older_weights(s) * (_weight_bytes(s, c) + carried)


def _beyond_ram(states: dict[str, int], room: float) -> frozenset[str]:
    """The states that go to disk. Those that stay are spread among them, which keeps the disk busy."""
    share, credit, on_disk = room / max(1, sum(states.values())), 0.0, set()
    for name, nbytes in states.items():
        credit += share * nbytes
        if credit >= nbytes:
            credit -= nbytes
        else:
            on_disk.add(name)
    return frozenset(on_disk)


# A search for settings that fit makes hundreds of plans for one model.
_units = lru_cache(16)(model.units)


@lru_cache(16)
def _parts(c: model.GPT, ranks: int) -> dict[str, list[tuple[Unit, int]]]:
    """Each unit's, with the elements that the host holds of them."""
    return {unit.name: [(part, Layout(part._held, ranks).size) for part in unit.parts()] for unit in _units(c)}


@lru_cache(16)
def _most_decoded(c: model.GPT) -> int:
    return max(Layout({name: unit.shapes[name] for name in unit.packed}).size for unit in _units(c))


@lru_cache(16)
def _overhead(c: model.GPT) -> float:
    """The tokens that take as long as one more micro-batch does."""
    return max(_FLOP_A_PARAMETER * model.parameters(c), _FLOP_OF_LAUNCHING * c.n_layer) / model.flops(c)[0]


@lru_cache(64)
def _costs(c: model.GPT, load: Load) -> list[Costs]:
    return costs_of(_units(c)[:-1], load)


@lru_cache(16)
def _checking(c: model.GPT) -> int:
    """The RAM that a bridged model's check takes, before the weights load."""
    return _bridge_check.host_bytes(c) if isinstance(c, Bridged) else 0


def _padding(s: Settings, c: model.GPT, ragged: bool) -> tuple[int, float | None]:
    """What rows are padded to a multiple of, and the overhead by which they are grouped."""
    return (c.length_multiple, _overhead(c)) if ragged and s.compile else (1, None)


class Needs:
    """On the device they are one rank's, and on the host those of all the ranks there."""

    def __init__(
        self, s: Settings, c: model.GPT, ranks: Ranks, ragged: bool, lengths: np.ndarray | None = None
    ) -> None:
        self.units = work.with_its_head(_units(c), c, s)
        self._weighs = bool(OBJECTIVES[s.objective].function)  # the head goes forward once more
        sides = s._sides  # to the engine, a pair is two rows
        s = self.s = replace(s, batch_size=sides * s.batch_size, objective="cross_entropy")
        self.ranks, self.ragged = ranks, ragged
        self._lengths = lengths
        self._count_weights(_parts(c, ranks.size), _most_decoded(c))
        self._count_state(_parts(c, ranks.size))

        self._checking = _checking(c) * ranks.local_size
        self._padding = _padding(s, c, ragged)
        multiple = self._padding[0]
        length = padded_length(s.block_size if lengths is None else int(lengths.max()), multiple)
        tokens = _most_in_a_step(s, length, multiple, lengths, sides) if ragged else s.rows * length
        micro_batch = min(tokens, s.batch_size * padded_length(s.block_size, multiple))
        self._load = Load(micro_batch, length, s.torch_dtype.itemsize, bool(s.compile))
        self.largest_shape = max(1, micro_batch // length), length
        self.chunk = min(micro_batch, head_chunk(s, c))
        self._costs = _costs(c, self._load)
        self.blocks = self._costs[max(1, lowest_trained(self.units)) :]  # those that backward passes through

        # Conversations make uneven micro-batches, so a rank may get up to one more than its share.
        uneven = ragged and ranks.size > 1
        self._micro_batches = math.ceil(tokens / micro_batch / ranks.size) + uneven
        self._one_input = self._load.size(c.n_embd)
        self.inputs = self._micro_batches * self._one_input  # of one block
        self.evaluated_inputs = min(2 * self._micro_batches, s.eval_iters + uneven) * self._one_input

    def _count_weights(self, parts: dict[str, list[tuple[Unit, int]]], most_decoded: int) -> None:
        dtype = self.s.torch_dtype
        self._held = {
            unit: {p.name: n * p._held_as(dtype).itemsize for p, n in its} for unit, its in parts.items()
        }  # bytes
        frozen = [(unit, p.name) for unit, its in parts.items() for p, _ in its if not (p.trained and self.s.trains)]
        self._frozen = {name: self._held[unit][name] for unit, name in frozen}
        self._decoded_slot = dtype.itemsize * most_decoded

    def _passing(self, unit: str, stay: frozenset[str]) -> int:
        """The bytes that go up at each visit to a unit."""
        return sum(n for name, n in self._held[unit].items() if name not in stay)

    def _with_chunk(self, chunk: int) -> "Needs":
        needs = copy.copy(self)
        needs.chunk = chunk
        return needs

    def _count_state(self, parts: dict[str, list[tuple[Unit, int]]]) -> None:
        s, ranks = self.s, self.ranks
        sizes = {part.name: n for its in parts.values() for part, n in its}
        self._trained_sizes = {unit.name: sizes[unit.name] for unit in self.units if unit.trained and s.trains}
        self._largest_trained = max(self._trained_sizes.values(), default=0)
        # What follows is this host's share.
        self.parameters = ranks.local_size * sum(sizes.values()) // ranks.size
        self.trained = {name: ranks.local_size * n // ranks.size for name, n in self._trained_sizes.items()}
        optimizer = {name: n * cold_bytes(s.torch_dtype) for name, n in self.trained.items()}
        self.on_disk = _beyond_ram(optimizer, s.state_ram_gb * 1e9) if s.state_dir else frozenset()
        self.scratch = sum(optimizer[name] for name in self.on_disk)
        self._optimizer_in_ram = sum(optimizer.values()) - self.scratch

    @property
    def typical_tokens(self) -> int:
        """Real ones in a step."""
        if self._lengths is None:
            return self.s.rows * self.s.block_size
        return self.s.step_tokens or int(self.s.rows * self._lengths.mean())

    @cached_property
    def _micro_batch_shapes(self) -> list[tuple[int, int]]:
        """Rows and their length: of the one kind that documents make, or of all in a few steps of conversations."""
        if self._lengths is None:
            return [self.largest_shape]
        s, (multiple, overhead) = self.s, self._padding
        chance, shapes = np.random.default_rng(0), []
        for _ in range(_SAMPLED_STEPS):
            drawn = chance.choice(self._lengths, max(1, round(self.typical_tokens / self._lengths.mean())))
            drawn = np.ceil(drawn * self.typical_tokens / drawn.sum()).astype(
                int
            )  # so that luck does not size the step
            lengths = sorted((padded_length(n, multiple) for n in drawn.tolist()), reverse=True)
            sizes = grouping.group_sizes(lengths, s.batch_size * padded_length(s.block_size, multiple), overhead)
            shapes += grouping.shapes(lengths, sizes)
        return shapes

    def typical_load(self) -> tuple[Load, float]:
        """A micro-batch, and how many of them a step has."""
        if self._lengths is None:
            return self._load, self.typical_tokens / self._load.tokens
        rows, lengths = np.array(self._micro_batch_shapes, float).T
        length = (rows * lengths**2).sum() / (rows * lengths).sum()  # of a typical token's row
        load = self._load._replace(tokens=round((rows * lengths).mean()), length=round(length))
        return load, len(rows) / _SAMPLED_STEPS

    def kept(self, blocks: int) -> int:
        """By the graphs of that many of the last blocks."""
        return self._micro_batches * sum(costs.kept(self._load) for costs in self.blocks[len(self.blocks) - blocks :])

    def waiting(self, roomy: bool) -> list[int]:
        """For each block, what a recompute starts from."""
        remembered = [costs.remembered + roomy * costs.remembered_if_roomy for costs in self.blocks]
        return [self.inputs + self._micro_batches * more for more in remembered]

    def _side_bytes(self) -> int:
        """They stay for the whole step. Those that a unit gives have a gradient in fp32."""
        given = {name: side for unit in self.units for name, side in unit.gives.items()}
        sides = {name: side for unit in self.units for name, side in unit.takes.items()} | given
        widths = [
            math.prod(side.shape) * ((side.dtype or self.s.torch_dtype).itemsize + 4 * (name in given))
            for name, side in sides.items()
        ]
        rows = (
            self._micro_batches
            * self._load.tokens
            / (self._load.length if self._lengths is None else self._lengths.mean())
        )
        tables = _OBJECTIVE_BYTES * self._weighs * self.ranks.size * rows * self._load.length
        return self._micro_batches * self._load.tokens * sum(widths) + int(tables)

    def fixed_on_device(self, roomy: bool, keeping: bool, stay: frozenset[str] = frozenset()) -> dict[str, int]:
        e, ids = self._load.itemsize, _TOKEN_BYTES * self._micro_batches * self._load.tokens
        head = self.units[-1].costs(self._load._replace(tokens=self.chunk))
        passing = max(self._passing(unit, stay) for unit in self._held)
        slots = {"weight slots": 2 * passing + self._decoded_slot, "side tensors": self._side_bytes()}
        decoding = 0 if self._load.compiled else min(quantised.SCRATCH, 10 * self._decoded_slot)
        in_forward = max(decoding, *(costs.forward_scratch for costs in (*self._costs, head)))
        if not self.s.trains:
            return slots | {"working": in_forward + 2 * ids}
        # The plan counts a block's kept graph, or its remembered attention, under another heading.
        blocks = [c.working - (c.kept(self._load) if keeping else roomy * c.remembered_if_roomy) for c in self.blocks]
        working = max(in_forward, self._costs[0].working, *blocks, head.working + self._one_input)
        visits = Counter(unit.name for unit in self.units)
        shared = sum(n for name, n in self._trained_sizes.items() if visits[name] > 1)
        on_its_way_down = e * self._largest_trained // self.ranks.size if e < 4 else 0
        return slots | {
            "working": working + ids,
            "gradient sums": 4 * (2 * self._largest_trained + shared) + on_its_way_down,
        }

    def fixed_on_host(self) -> dict[str, int]:
        e = self._load.itemsize
        gradients = (
            sum(self.trained.values()) if self.s.keeps_gradients else RING * max(self.trained.values(), default=0)
        )
        return {
            "weights": self.ranks.local_size * sum(sum(it.values()) for it in self._held.values()) // self.ranks.size,
            "optimizer": self._optimizer_in_ram,
            "disk buffers": self.ranks.local_size * BUFFER_BYTES if self.on_disk else 0,
            "gradients": e * gradients,
        }
