"""Where the sequences lie that have been packed end to end, as one row of T tokens."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

CHUNK = 64  # the delta rule takes this many tokens at a time


class Bounds(NamedTuple):
    """All of this is worked out on the host, so that no kernel's launch waits for the device."""

    positions: Tensor  # (1, T): each token's place in its own sequence
    starts: Tensor  # of each sequence, and then T
    starts_on_host: Tensor
    chunks: Tensor  # for each chunk of each sequence in turn: the sequence's index, and the chunk's index in it


def bounds_of(lengths: list[int], device: torch.device) -> Bounds:
    starts = torch.tensor(np.cumsum([0, *lengths]), dtype=torch.int32)
    positions = torch.from_numpy(np.concatenate([np.arange(length) for length in lengths]))
    pairs = [(i, chunk) for i, length in enumerate(lengths) for chunk in range(-(-length // CHUNK))]
    chunks = torch.tensor(pairs, dtype=torch.int32).flatten()
    return Bounds(positions[None].to(device), starts.to(device), starts, chunks.to(device))


def most_sequences(tokens: int) -> int:
    """Kernels set memory aside for each sequence, however short, so a row of that many tokens holds only so many."""
    return max(64, tokens // 64)
