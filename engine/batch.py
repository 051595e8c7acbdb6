"""What goes into a step and what comes out. The loader and the plan need these, and not the engine."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from common.errors import Refusal

LEAST_REAL = 0.9  # the least share of a step's tokens that are not padding
RING = 3  # host gradient buffers when Adam overlaps backward: one filling, one being read, one of slack


class Batch(NamedTuple):
    x: Tensor  # (B, T) inputs
    y: Tensor  # (B, T) targets
    number: int = 0  # its place in the step over all ranks, which seeds its random numbers


class PaddedBatch(Batch):
    """A batch whose rows may end before T, and which may carry side tensors for the units that take them."""

    real: Tensor  # (B, T): True for a token, and False for padding
    side: dict[str, Tensor]  # each is (B, T, ...)
    rows: list[int]  # which of the step's rows it holds

    def _replace(self, **changes: Any) -> "PaddedBatch":  # type: ignore[misc, override]
        batch = super()._replace(**changes)
        vars(batch).update(vars(self))
        return batch


def real_tokens(batch: Batch) -> Tensor:
    """In a batch that was built anew or cut, padding is known by its look: id 0 and no target, to the row's end."""
    real = getattr(batch, "real", None)
    if real is not None and real.shape == batch.x.shape:
        return real
    return ((batch.x != 0) | (batch.y >= 0)).flip(1).cumsum(1).flip(1) > 0


def _side_of(batch: Batch) -> dict[str, Tensor]:
    side = getattr(batch, "side", {})
    for name, tensor in side.items():
        if tensor.shape[:2] != batch.x.shape:
            raise Refusal(f"the side tensor {name} is {tuple(tensor.shape)}, in a batch of {tuple(batch.x.shape)}")
    return side


class Step(NamedTuple):
    loss: float
    grad_norm: float  # not finite if any unit went without its update


def padded_length(length: int, multiple: int) -> int:
    """Never just one chunk of a large multiple, for which the compiler would make a graph of its own."""
    return max(math.ceil(length / multiple), 1 + (multiple > 8)) * multiple
