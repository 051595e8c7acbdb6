"""What goes into a step and what comes out. The loader and the plan need these, and not the engine."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

LEAST_REAL = 0.9  # the least share of a step's tokens that are not padding
RING = 3  # host gradient buffers when Adam overlaps backward: one filling, one being read, one of slack


class Batch(NamedTuple):
    x: Tensor  # (B, T) inputs
    y: Tensor  # (B, T) targets
    number: int = 0  # its place in the step over all ranks, which seeds its random numbers


class PaddedBatch(Batch):
    """A batch whose rows may end before T."""

    real: Tensor  # (B, T): True for a token, and False for padding


def real_tokens(batch: Batch) -> Tensor:
    return batch.real if isinstance(batch, PaddedBatch) else torch.ones(batch.x.shape, dtype=torch.bool)


class Step(NamedTuple):
    loss: float
    grad_norm: float  # not finite if any unit went without its update


def padded_length(length: int, multiple: int) -> int:
    """Never just one chunk of a large multiple, for which the compiler would make a graph of its own."""
    return max(math.ceil(length / multiple), 1 + (multiple > 8)) * multiple
