"""What goes into a step and what comes out of it, and how a step's sequences are grouped into micro-batches."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from layers.bounds import Bounds, bounds_of, most_sequences

LEAST_REAL = 0.9  # with one sequence a row, at least this fraction of a micro-batch is not padding


@dataclass
class Batch:
    """One micro-batch, on the host. Any padding is on the right."""

    x: Tensor  # (B, T) inputs
    y: Tensor  # (B, T) targets
    number: int = 0  # its place in the step over all ranks, which seeds its random numbers
    lengths: list[int] | None = None  # of its sequences; None if each fills a row
    indices: list[int] = field(default_factory=list)  # which of the step's sequences it holds
    side: dict[str, Tensor] = field(default_factory=dict)  # (B, T, ...) tensors for the units that take them
    packed: bool = False  # its sequences lie end to end in one row

    @property
    def mask(self) -> Tensor:
        """(B, T): True for a token, and False for padding."""
        B, T = self.x.shape
        lengths = self.lengths or [T] * B
        return torch.arange(T) < torch.tensor([sum(lengths)] if self.packed else lengths)[:, None]

    def bounds(self, device: torch.device) -> Bounds | None:
        """In a packed row, any padding is a sequence of its own."""
        if not (self.packed and self.lengths):
            return None
        padding = self.x.size(1) - sum(self.lengths)
        return bounds_of([*self.lengths, padding] if padding else self.lengths, device)

    def lay_out(self, arrays: Sequence[np.ndarray], padding: int = 0) -> Tensor:
        """Takes an array for each of its sequences, with an entry for each token. Returns them as (B, T, ...)."""
        values = torch.from_numpy(np.concatenate(arrays))
        table = values.new_full((*self.x.shape, *values.shape[1:]), padding)
        table[self.mask] = values
        return table


class Step(NamedTuple):
    loss: float
    grad_norm: float  # not finite if any unit went without its update


class Batching(NamedTuple):
    """Says how a step's sequences become micro-batches."""

    most_tokens: int  # in a micro-batch
    multiple: int = 1  # a row is padded to a multiple of this
    packed: bool = False
    parts: int = 1  # packed micro-batches come in a multiple of this, so that ranks can share them evenly

    def padded(self, length: int) -> int:
        return math.ceil(length / self.multiple) * self.multiple

    def shape(self, lengths: list[int]) -> tuple[int, int]:
        """Returns the (B, T) of a micro-batch of such sequences."""
        return (1, self.padded(sum(lengths))) if self.packed else (len(lengths), self.padded(max(lengths)))

    def groups(self, lengths: list[int]) -> list[list[int]]:
        """Returns the indices of each micro-batch's sequences, longest first."""
        order = sorted(range(len(lengths)), key=lambda i: -lengths[i])
        return self._pack(order, lengths) if self.packed else self._group_by_length(order, lengths)

    def _pack(self, order: list[int], lengths: list[int]) -> list[list[int]]:
        """Each sequence goes to the emptiest micro-batch. If one overflows, it starts over with more of them."""
        most = most_sequences(min(self.most_tokens, sum(lengths)))
        least = max(sum(lengths) / self.most_tokens, len(order) / most)
        for n in itertools.count(math.ceil(least / self.parts) * self.parts, self.parts):
            groups: list[list[int]] = [[] for _ in range(n)]
            tokens = np.zeros(n)
            for i in order:
                emptiest = np.where([len(group) < most for group in groups], tokens, np.inf).argmin()
                groups[emptiest].append(i)
                tokens[emptiest] += lengths[i]
            if tokens.max() <= self.most_tokens or n >= len(order):
                break
        return [group for group in groups if group]

    def _group_by_length(self, order: list[int], lengths: list[int]) -> list[list[int]]:
        groups: list[list[int]] = []
        longest = real = 0
        for i in order:
            real += self.padded(lengths[i])
            padded = (len(groups[-1]) + 1) * longest if groups else math.inf
            if padded > self.most_tokens or real < LEAST_REAL * padded:
                groups.append([])
                longest = real = self.padded(lengths[i])
            groups[-1].append(i)
        return groups
