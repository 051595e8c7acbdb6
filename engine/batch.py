"""What goes into a step and what comes out of it, and how a step's sequences are grouped into micro-batches."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

LEAST_REAL = 0.9  # at least this fraction of a step's tokens are not padding


@dataclass
class Batch:
    """One micro-batch, on the host."""

    x: Tensor  # (B, T) inputs
    y: Tensor  # (B, T) targets
    number: int = 0  # its place in the step over all ranks, which seeds its random numbers
    lengths: list[int] | None = None  # of its sequences, which are padded on the right; None if none is padded
    indices: list[int] = field(default_factory=list)  # which of the step's sequences it holds
    side: dict[str, Tensor] = field(default_factory=dict)  # (B, T, ...) tensors for the units that take them

    @property
    def mask(self) -> Tensor:
        """(B, T): True for a token, and False for padding."""
        B, T = self.x.shape
        return torch.arange(T) < torch.tensor(self.lengths or [T] * B)[:, None]


class Step(NamedTuple):
    loss: float
    grad_norm: float  # not finite if any unit went without its update


def padded_length(length: int, multiple: int) -> int:
    """Rounds up. A large multiple is taken at least twice, as the compiler would make a graph for just one."""
    return max(math.ceil(length / multiple), 2 if multiple > 8 else 1) * multiple


def group_sizes(lengths: list[int], most_tokens: int, overhead: float | None = None) -> list[int]:
    """Returns how many sequences each micro-batch takes. They come sorted, longest first.

    `overhead` is what one more micro-batch costs on a GPU, in tokens. Without it, each is as large as it may be.
    """
    if overhead is None:
        return _largest(lengths, most_tokens)
    while True:
        sizes = _cheapest(lengths, most_tokens, overhead)
        if sum(lengths) >= LEAST_REAL * sum(size * length for size, length in shapes(lengths, sizes)):
            return sizes
        overhead *= 0.75


def shapes(lengths: list[int], sizes: list[int]) -> list[tuple[int, int]]:
    return [(size, lengths[end - size]) for size, end in zip(sizes, np.cumsum(sizes))]


def _largest(lengths: list[int], most_tokens: int) -> list[int]:
    sizes: list[int] = []
    longest = real = 0
    for length in lengths:
        real += length
        padded = (sizes[-1] + 1) * longest if sizes else np.inf
        if padded > most_tokens or real < LEAST_REAL * padded:
            sizes.append(0)
            longest = real = length
        sizes[-1] += 1
    return sizes


def _cheapest(lengths: list[int], most_tokens: int, overhead: float) -> list[int]:
    """Minimises padding plus overhead by dynamic programming, from the last sequence back."""
    n = len(lengths)
    cost_from = np.zeros(n + 1)
    sizes_from: dict[int, list[int]] = {n: []}
    for first in reversed(range(n)):
        choices = np.arange(1, min(n - first, max(1, most_tokens // lengths[first])) + 1)
        costs = choices * lengths[first] + overhead + cost_from[first + choices]
        size = int(choices[costs.argmin()])
        cost_from[first] = costs.min()
        sizes_from[first] = [size, *sizes_from[first + size]]
    return sizes_from[0]
