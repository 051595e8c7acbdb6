"""Runs a model's units on a few tokens with made-up weights, on the CPU, to learn what its templates compute.

Even the widest model takes only moments. A matrix is a view of one short array, and stands for a matrix whose columns
repeat, so a matmul can add its input up first.
"""

import zlib
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from layers import grouped  # noqa: F401  (it defines the operator below)
from layers.architecture import Model, RunOptions
from layers.bounds import bounds_of
from layers.notes import Notes
from layers.unit import Unit, Weights

_PERIOD = 8  # after this many columns, a matrix repeats
_LENGTHS = [11, 1, 7]
_TOLERANCE = 1e-4


def noise(name: str, *shape: int) -> Tensor:
    """Draws values with a variance of 1. numpy promises that this generator's numbers never change."""
    return torch.from_numpy(np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)).float()


def made_up_weights(unit: Unit) -> Weights:
    w = {}
    for name, shape in unit.shapes.items():
        array = noise(name, sum(shape) + 1)
        values = 0.3 * array + 0.5 if len(shape) < 2 else array * max(shape[-2:]) ** -0.5
        w[name] = values.as_strided(shape, [1] * len(shape))
    return w


class CheapMatmuls(TorchFunctionMode):
    """It also notes the length of each range that a template makes."""

    def __init__(self) -> None:
        super().__init__()
        self.ranges: set[int] = set()

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if function is F.embedding:
            return args[1][args[0]]
        if function is F.linear and _is_made_up(args[1]):
            args = (_folded(args[0]), args[1][:, :_PERIOD], *args[2:])
        elif function is torch.ops.nanomega.grouped_mm.default and _is_made_up(args[1]):
            rows, matrices, ends = args
            experts = torch.searchsorted(ends, torch.arange(len(rows)), right=True)
            return (_folded(rows)[:, None] @ matrices[:, :_PERIOD][experts])[:, 0]
        result = function(*args, **(kwargs or {}))
        if function is torch.arange:
            self.ranges.add(len(result))
        return result


def _is_made_up(matrix: Tensor) -> bool:
    return matrix.ndim > 1 and matrix.stride()[-2:] == (1, 1) and min(matrix.shape[-2:]) > _PERIOD


def _folded(x: Tensor) -> Tensor:
    return F.pad(x, (0, -x.size(-1) % _PERIOD)).unflatten(-1, (-1, _PERIOD)).sum(-2)


@cache
def keeps_sequences_apart(model: Model, max_length: int) -> bool:
    """Whether sequences that are packed into one row get just what each would get alone."""
    units = {unit.kind: unit for unit in model.units(RunOptions(max_length))[:-1]}.values()
    try:
        return model.may_pack and all(_stay_apart(unit, seed) for unit in units for seed in (None, torch.tensor(0)))
    except Exception:  # a fault that has nothing to do with packing shows again when the plan measures the unit
        return False


@torch.no_grad()
def _stay_apart(unit: Unit, seed: Tensor | None) -> bool:
    T = sum(_LENGTHS)
    w = made_up_weights(unit)
    x = torch.arange(T)[None] % 7 if unit.role == "embedding" else noise("x", 1, T, unit.width)
    sides = {name: noise(name, 1, T, *side.shape).abs().to(side.dtype) for name, side in unit.takes.items()}

    def run(cut: slice, **known: Any) -> tuple[Weights, Weights]:
        notes = Notes(torch.ones(1, T, dtype=torch.bool)[:, cut], seed=seed, takes=tuple(unit.takes), **known)
        y = unit.template(w | {name: side[:, cut] for name, side in sides.items()}, x[:, cut], notes)
        return {name: t.float() for name, t in {"": y, **notes.given}.items()}, notes.statistics

    bounds = bounds_of(_LENGTHS, x.device)
    edges = bounds.starts.tolist()
    with torch.random.fork_rng([]), CheapMatmuls() as mode:
        outputs, statistics = run(slice(None), bounds=bounds)
        if unit.role == "block" and T in mode.ranges:  # it counts positions itself, which may show only in long rows
            return False
        alone = [run(slice(start, end)) for start, end in pairwise(edges)]
    wanted = {name: torch.cat([one[name] for one, _ in alone], dim=1) for name in outputs}
    wanted |= {name: torch.stack([one[name] for _, one in alone]).sum(0) for name in statistics}
    results = outputs | statistics
    return all((got - wanted[name]).abs().max() <= _TOLERANCE * got.abs().max() for name, got in results.items())
