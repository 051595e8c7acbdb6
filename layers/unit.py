"""What the engine streams: a table of named shapes, and a template that computes with tensors of those shapes."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from common.errors import Refusal
from layers.costs import Costs, Load
from layers.notes import Penalty
from layers.quantised import Packing

Weights = dict[str, Tensor]
Shapes = dict[str, tuple[int, ...]]


class Side(NamedTuple):
    """A side tensor, as one token has it."""

    shape: tuple[int, ...] = ()
    dtype: torch.dtype | None = None  # None: that of the weights


@dataclass(frozen=True)
class Unit:
    name: str  # units with one name share their weights
    shapes: Shapes
    template: Callable[..., Tensor]
    init: Callable[[str, int, torch.Generator], Tensor]  # n initial values for the named tensor
    prefix: str = ""  # what a checkpoint puts before the names in `shapes`
    compilable: bool = True
    costs: Callable[[Load], Costs] = lambda load: Costs()  # in a GPT, they are measured unless they are stated
    statistics: Shapes = field(default_factory=dict)  # what the template puts in its notes,
    penalty: Penalty | None = None  # and the loss that comes of their totals
    pieces: dict[str, tuple[str, ...]] = field(default_factory=dict)  # for a stack that files may hold in slices
    frozen: frozenset[str] = frozenset()  # the tensors that never change
    gives: dict[str, Side] = field(default_factory=dict)  # what it leaves for later units, through its notes
    takes: dict[str, Side] = field(default_factory=dict)  # of those, and of what a batch carries
    added_penalties: tuple[Penalty, ...] = ()
    transposed: bool = False  # its stacks of experts are (E, in, out); or if it has none, its matrices (in, out)
    packed: dict[str, Packing] = field(default_factory=dict)  # frozen tensors that are held as they were published
    buffers: frozenset[str] = frozenset()  # frozen tensors that are float32 whatever the others are
    projections: tuple[str, ...] | None = None  # the matrices that take adapters, if "proj" does not tell

    def with_penalty(self, statistics: Shapes, penalty: Penalty) -> "Unit":
        """Beside any that it has. Units that have the same function share one penalty."""
        return replace(self, statistics=self.statistics | statistics, added_penalties=(*self.added_penalties, penalty))

    @property
    def penalties(self) -> list[Penalty]:
        return [*filter(None, [self.penalty]), *(self.added_penalties if self.statistics else ())]

    def _check_notes(self, noted: Collection[str]) -> None:
        """`noted` has the names of what its template has noted and given."""
        declared = self.statistics.keys() | self.gives.keys()
        if unknown := sorted({*noted} - declared):
            raise Refusal(f"{self.name} notes or gives {unknown[0]}, but its unit does not declare that")
        if absent := sorted(declared - {*noted}):
            raise Refusal(f"{self.name} declares {absent[0]}, but its template never notes or gives that")

    @property
    def _kind(self) -> tuple:
        """Units of one kind cost the same, and are compiled once."""
        return (
            self.template,
            self.frozen,
            *self.packed.values(),
            *self.shapes.items(),
            *self.takes.items(),
            None,
            *self.gives.items(),
            *self.statistics,
        )

    @property
    def named(self) -> Shapes:
        """By the tensors' full names."""
        return {self.prefix + name: shape for name, shape in self.shapes.items()}

    @property
    def trained(self) -> Shapes:
        return {name: shape for name, shape in self.shapes.items() if name not in self.frozen}

    @property
    def _held(self) -> Shapes:
        """What the host holds of one of `parts`. If that is packed, these are runs of bytes."""
        runs = [packing.byte_shapes(name) for name, packing in self.packed.items()]
        return {name: shape for run in runs for name, shape in run.items()} or self.shapes

    def _held_as(self, dtype: torch.dtype) -> torch.dtype:
        """One of `parts`, in a run of that dtype."""
        return torch.uint8 if self.packed else torch.float32 if self.buffers else dtype

    def _is_in_out(self, name: str) -> bool:
        return self.transposed and len(self.shapes[name]) == max(map(len, self.shapes.values()))

    def parts(self) -> list["Unit"]:
        """Its trained, frozen and packed tensors and its buffers, which are stored apart. The first has its name."""
        plain = self.frozen - self.packed.keys() - self.buffers
        parts: list[Unit] = []
        for suffix, names in {
            "": self.trained,
            "-frozen": plain,
            "-buffers": self.buffers,
            "-packed": self.packed,
        }.items():
            if shapes := {name: shape for name, shape in self.shapes.items() if name in names}:
                part = replace(self, name=self.name + suffix * bool(parts), shapes=shapes)
                packed = self.packed if suffix == "-packed" else {}
                parts.append(
                    replace(part, frozen=self.frozen & {*shapes}, buffers=self.buffers & {*shapes}, packed=packed)
                )
        return parts if len(parts) > 1 else [self]


def lowest_trained(units: list[Unit]) -> int:
    """Where backward stops."""
    return next((i for i, unit in enumerate(units) if unit.trained), len(units))


def costs_of(units: list[Unit], load: Load) -> list[Costs]:
    """Each unit's, worked out once for all that are alike."""
    lowest = lowest_trained(units)
    kinds = [(unit._kind, i < lowest) for i, unit in enumerate(units)]
    by_kind = {kind: unit.costs(load) for kind, unit in dict(zip(kinds, units)).items()}
    return [by_kind[kind] for kind in kinds]
