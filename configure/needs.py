"""The bytes that a run needs, worked out from its units' own costs. plan.py fits them to a machine."""

import math
from collections import Counter

import numpy as np

import model
from configure.settings import Settings
from disk import BUFFER_BYTES
from engine.records import LEAST_REAL, RING, padded_length
from layers.costs import Load
from layers.unit import lowest_trained
from ranks import Ranks
from state import Layout, cold_bytes

_TOKEN_BYTES = 16  # an id and a target


def head_chunk(s: Settings, c: model.GPT) -> int:
    """The most tokens that the head takes at a time. Kernels overflow from 2^31 logits."""
    return min(s.tile_size // 4, (2**31 - 1) // c.vocab_size)


def _most_in_a_step(s: Settings, longest: int, multiple: int, lengths: np.ndarray | None) -> int:
    """Tokens in a step of conversations, padding included. `lengths` are the data's, where those are known."""
    if not s.step_tokens:
        return s.rows * longest
    typical = s.block_size if lengths is None else int(lengths.mean())
    rounding = padded_length(typical + multiple // 2, multiple) / typical
    return int(s.step_tokens * rounding / LEAST_REAL)


class Needs:
    """On the device they are one rank's, and on the host those of all the ranks there."""

    def __init__(
        self, s: Settings, c: model.GPT, ranks: Ranks, ragged: bool, lengths: np.ndarray | None = None
    ) -> None:
        self.s, self._ranks = s, ranks
        self._units = model.units(c)
        sizes = {part.name: Layout(part.shapes, ranks.size).size for unit in self._units for part in unit.parts()}
        self._trained = {unit.name: sizes[unit.name] for unit in self._units if unit.trained and s.trains}
        self._slot = max(sum(sizes[part.name] for part in unit.parts()) for unit in self._units)
        self._largest_trained = max(self._trained.values(), default=0)
        self._parameters = ranks.local_size * sum(sizes.values()) // ranks.size
        self._trained_parameters = ranks.local_size * sum(self._trained.values()) // ranks.size
        self.optimizer = self._trained_parameters * cold_bytes(s.torch_dtype)

        multiple = c.length_multiple if ragged and s.compile else 1
        length = padded_length(s.block_size if lengths is None else int(lengths.max()), multiple)
        tokens = _most_in_a_step(s, length, multiple, lengths) if ragged else s.rows * length
        micro_batch = min(tokens, s.batch_size * padded_length(s.block_size, multiple))
        self._load = Load(micro_batch, length, s.torch_dtype.itemsize, bool(s.compile))
        self.chunk = min(self._load.tokens, head_chunk(s, c))
        self._costs = [unit.costs(self._load) for unit in self._units[:-1]]
        self.blocks = self._costs[max(1, lowest_trained(self._units)) :]  # those that backward passes through

        # Conversations make uneven micro-batches, so a rank may get up to one more than its share.
        uneven = ragged and ranks.size > 1
        self.micro_batches = math.ceil(tokens / micro_batch / ranks.size) + uneven
        self._one_input = self._load.tokens * c.n_embd * self._load.itemsize
        self.inputs = self.micro_batches * self._one_input  # of one block
        self.evaluated_inputs = min(2 * self.micro_batches, s.eval_iters + uneven) * self._one_input

    def kept(self, blocks: int) -> int:
        """By the graphs of that many of the last blocks."""
        return self.micro_batches * sum(costs.kept(self._load) for costs in self.blocks[len(self.blocks) - blocks :])

    def waiting(self, roomy: bool) -> list[int]:
        """For each block, what a recompute starts from."""
        remembered = [costs.remembered + roomy * costs.remembered_if_roomy for costs in self.blocks]
        return [self.inputs + self.micro_batches * more for more in remembered]

    def fixed_on_device(self, roomy: bool, keeping: bool) -> dict[str, int]:
        e, tokens = self._load.itemsize, self.micro_batches * self._load.tokens
        head = self._units[-1].costs(self._load._replace(tokens=self.chunk))
        parts = {"weight slots": 2 * e * self._slot}
        working = max(costs.forward_scratch for costs in (*self._costs, head))
        if not self.s.trains:
            return parts | {"working": working + 2 * _TOKEN_BYTES * tokens}
        # The plan counts a block's kept graph, or its remembered attention, under another heading.
        blocks = [c.working - (c.kept(self._load) if keeping else roomy * c.remembered_if_roomy) for c in self.blocks]
        working = max(working, self._costs[0].working, *blocks, head.working + self._one_input)
        visits = Counter(unit.name for unit in self._units)
        shared = sum(size for name, size in self._trained.items() if visits[name] > 1)
        rounded = e * self._largest_trained // self._ranks.size if e < 4 else 0  # a gradient on its way down
        sums = 4 * (2 * self._largest_trained + shared) + rounded
        return parts | {"working": working + _TOKEN_BYTES * tokens, "gradient sums": sums}

    def fixed_on_host(self) -> dict[str, int]:
        s, e, local = self.s, self._load.itemsize, self._ranks.local_size
        parts = {"weights": e * self._parameters}
        if not s.trains:
            return parts
        parts |= {"disk buffers": local * BUFFER_BYTES} if s.state_dir else {"optimizer": self.optimizer}
        ring = local * RING * self._largest_trained // self._ranks.size
        return parts | {"gradients": e * (self._trained_parameters if s.keeps_gradients else ring)}
