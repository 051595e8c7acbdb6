"""What goes into a step, and what comes out of it."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor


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
