"""Adds an adapter to its base's weights, a block at a time.

An update is often far smaller than bfloat16's spacing, and rounding to the nearest would lose it. So changed weights
are rounded stochastically, with noise that depends only on the tensor's name and the element's place.
"""

import math
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from checkpoint.adapter import Adapter
from checkpoint.tensors import Computed, Readable, Tensors, as_float32, finite, values_of
from common.errors import Refusal
from common.fingerprint import seed_of
from layers.lora import A, B
from layers.unit import Unit

DIFFERENCE = ".difference"  # follows a tensor's name, for what the adapter adds to it


def changes(adapter: Adapter, units: list[Unit]) -> Tensors:
    """Returns a difference for each tensor that the adapter changes. One that it holds whole has a difference of 0."""
    found: Tensors = {}
    for unit in units:
        for name, shape in unit.shapes.items():
            full_name = unit.prefix + name
            module = full_name.removesuffix(".weight")
            if full_name in adapter.stored:
                whole = found[full_name] = adapter.stored[full_name]
                found[full_name + DIFFERENCE] = Computed(
                    whole.path, (math.prod(shape), 1), lambda _, a, b: np.zeros(b - a)
                )
            elif module in adapter.sizes:
                a, b = adapter.stored[module + A], adapter.stored[module + B]
                rank, alpha = adapter.sizes[module]
                found[full_name + DIFFERENCE] = _product(a, b, alpha / rank, shape, unit.is_transposed(name))
    return found


def _product(a: Readable, b: Readable, scale: float, shape: tuple[int, ...], transposed: bool) -> Computed:
    n_experts = shape[0] if len(shape) == 3 else 1
    halves = cache(lambda: (values_of(a), values_of(b)))

    def rows(expert: int, first: int, end: int) -> np.ndarray:
        down = halves()[0].reshape(n_experts, -1, a.shape[1])[expert]  # (rank, in)
        up = halves()[1].reshape(b.shape[0], -1, n_experts)[:, :, expert] * np.float32(scale)  # (out, rank)
        return down.T[first:end] @ up.T if transposed else up[first:end] @ down

    return Computed(a.path, shape, rows)


def add(values: np.ndarray, difference: np.ndarray, dtype: str, name: str, offset: int) -> np.ndarray:
    """Returns the sum in fp32, as values that `dtype` holds exactly. `offset` is their place in the named tensor."""
    total = np.where(difference == 0, values, values + difference)  # a negative zero keeps its sign
    if dtype == "F32":
        return total
    counter, skipped = divmod(offset, 16)  # each count gives 16 numbers of 16 bits
    noise = np.random.Philox(key=seed_of(name), counter=counter).random_raw((skipped + len(total)) // 4 + 1)
    bits = total.view(np.uint32) + noise.view(np.uint16)[skipped : skipped + len(total)]
    return (bits & 0xFFFF0000).view(np.float32)


class Merged(NamedTuple):
    """Reads as one tensor of the merged model's files: all of a unit's tensor, or one expert's piece of it."""

    path: Path
    dtype: str
    shape: tuple[int, ...]
    stored: Tensors
    name: str  # of the unit's tensor
    start: int  # of the piece in it

    def read(self, offset: int, n: int) -> np.ndarray:
        base, offset = self.stored[self.name], self.start + offset
        values = as_float32(base.read(offset, n), base.dtype)
        if difference := self.stored.get(self.name + DIFFERENCE):
            values = add(values, difference.read(offset, n).view(np.float32), self.dtype, self.name, offset)
        if not finite(values.view(np.uint32), "F32"):
            raise Refusal(f"{self.name} holds a non-finite value once the adapter is merged")
        return values if self.dtype == "F32" else torch.from_numpy(values).bfloat16().view(torch.uint16).numpy()
