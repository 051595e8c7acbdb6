"""A unit is what the engine streams: the embedding, one block, or the head.

It is a table of its weights' shapes and a template, which is a pure function of those weights and an input.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from common.errors import Refusal
from layers.costs import Costs, Load
from layers.notes import Penalty
from layers.quantised import Packing

Weights = dict[str, Tensor]
Shapes = dict[str, tuple[int, ...]]
Template = Callable[..., Tensor]  # (w, x, notes) -> y. The head's is (w, x, targets, notes) -> the sum of the losses.


class Side(NamedTuple):
    """Describes a side tensor by what it holds for one token."""

    shape: tuple[int, ...] = ()
    dtype: torch.dtype | None = None  # None means the weights' dtype


@dataclass(frozen=True)
class Unit:
    name: str  # units with one name share their weights
    shapes: Shapes
    template: Template
    init: Callable[[str, int, torch.Generator], Tensor]  # gives n initial values for the named tensor
    prefix: str = ""  # a checkpoint puts this before the names in `shapes`
    window: int = 0  # how many keys a query of this block sees; 0 for all
    compilable: bool = True
    costs: Callable[[Load], Costs] | None = None  # a fork may state them here; else they are measured

    # These declare what the template passes on beside its output (see layers/notes.py).
    statistics: Shapes = field(default_factory=dict)
    penalties: tuple[Penalty, ...] = ()  # losses that come from the step's totals of the statistics
    gives: dict[str, Side] = field(default_factory=dict)  # side tensors that it leaves for later units
    takes: dict[str, Side] = field(default_factory=dict)  # side tensors that it needs from earlier units or the batch

    # These say how the weights are trained and stored.
    frozen: frozenset[str] = frozenset()  # tensors that never change
    buffers: frozenset[str] = frozenset()  # frozen tensors that are float32 in any run
    packed: dict[str, Packing] = field(default_factory=dict)  # frozen tensors that stay in MXFP4 or FP8
    projections: tuple[str, ...] | None = None  # the matrices that take adapters, if "proj" in a name does not tell
    transposed: bool = False  # its stacks of experts are (E, in, out); or if it has none, its matrices are (in, out)

    # Model.units fills these in, for measuring costs.
    role: Literal["embedding", "block", "head"] = "block"
    width: int = 0  # of the residual stream

    def with_penalty(self, statistics: Shapes, penalty: Penalty) -> "Unit":
        """Adds a penalty to any that the unit has. Units that have the same function share one penalty."""
        return replace(self, statistics=self.statistics | statistics, penalties=(*self.penalties, penalty))

    def check_notes(self, noted: Collection[str]) -> None:
        """Checks that the template has noted and given just what the unit declares."""
        declared = self.statistics.keys() | self.gives.keys()
        if unknown := sorted({*noted} - declared):
            raise Refusal(f"{self.name} notes or gives {unknown[0]}, but its unit does not declare that")
        if absent := sorted(declared - {*noted}):
            raise Refusal(f"{self.name} declares {absent[0]}, but its template never notes or gives that")

    @property
    def kind(self) -> tuple:
        """Units of one kind cost the same, and are compiled once."""
        tables = (self.shapes, self.packed, self.takes, self.gives, self.statistics)
        return self.template, self.frozen, *(tuple(table.items()) for table in tables)

    @property
    def full_shapes(self) -> Shapes:
        return {self.prefix + name: shape for name, shape in self.shapes.items()}

    @property
    def trained(self) -> Shapes:
        return {name: shape for name, shape in self.shapes.items() if name not in self.frozen}

    def is_transposed(self, name: str) -> bool:
        return self.transposed and len(self.shapes[name]) == max(map(len, self.shapes.values()))

    def segments(self) -> list["Unit"]:
        """Splits the unit into what the host stores apart: trained, frozen and packed tensors, and buffers."""
        groups: dict[str, Collection[str]] = {
            "": self.trained,
            "-frozen": self.frozen - self.packed.keys() - self.buffers,
            "-buffers": self.buffers,
            "-packed": self.packed,
        }
        segments: list[Unit] = []
        for suffix, names in groups.items():
            if shapes := {name: shape for name, shape in self.shapes.items() if name in names}:
                segment = replace(self, shapes=shapes, frozen=self.frozen & {*names}, buffers=self.buffers & {*names})
                segment = replace(segment, packed=self.packed if suffix == "-packed" else {})
                segments.append(replace(segment, name=self.name + suffix) if segments else segment)
        return segments or [self]

    def stored_as(self, dtype: torch.dtype) -> tuple[Shapes, torch.dtype]:
        """Returns what the host holds of a segment, in a run that computes in `dtype`."""
        if not self.packed:
            return self.shapes, torch.float32 if self.buffers else dtype
        shapes: Shapes = {}
        for name, packing in self.packed.items():
            shapes |= packing.byte_shapes(name)
        return shapes, torch.uint8


@lru_cache(512)
def bound(function: Callable[..., Any], *arguments: object) -> Callable[..., Any]:
    """Like `partial`, but equal arguments give the very same function, which is then compiled once for all layers."""
    return partial(function, *arguments)


def lowest_trained(units: list[Unit]) -> int:
    """Returns the index at which backward stops."""
    return next((i for i, unit in enumerate(units) if unit.trained), len(units))


def size(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))


def count_parameters(units: list[Unit], trained_only: bool = False) -> int:
    distinct = {unit.name: unit for unit in units}.values()
    return sum(size(unit.trained if trained_only else unit.shapes) for unit in distinct)
