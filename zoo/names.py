"""What a model's files call its tensors. A checkpoint is written under the names that its source had."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property

from common.errors import Refusal
from layers.unit import Shapes, Unit

# A text model lies under one of these prefixes: by itself, or inside a model that also sees.
_BODIES = ("model.", "model.language_model.", "language_model.model.")
_HEADS = ("lm_head.", "language_model.lm_head.")
_PER_EXPERT = {  # files may hold these stacks as a set of tensors for each expert
    "gate_up_proj": ("gate_proj.weight", "up_proj.weight"),
    "down_proj": ("down_proj.weight",),
}


@dataclass(frozen=True)
class TensorNames:
    in_files: dict[str, list[str]] = field(default_factory=dict)  # by full name; a stack may lie in several pieces
    head: str = "lm_head.weight"  # the files of a model with tied embeddings may hold a copy under this name
    own_prefixes: tuple[str, ...] = ("",)  # any other tensor, such as a vision tower's, is carried along untrained
    unused: frozenset[str] = frozenset()  # such tensors that lie inside a layer, which may be a fault

    def of(self, unit: Unit, name: str) -> Shapes:
        """Returns a unit's tensor as the files have it: under one name, or in pieces, in the order of their bytes."""
        shape = unit.shapes[name]
        pieces = self.in_files.get(unit.prefix + name, [unit.prefix + name])
        if len(pieces) == 1 and not (len(shape) == 3 and ".experts.0." in pieces[0]):
            return {pieces[0]: shape}
        if len(shape) != 3 or len(pieces) % shape[0]:
            raise Refusal(f"the files have {len(pieces)} tensors for {unit.prefix}{name}, whose shape is {shape}")
        return dict.fromkeys(pieces, (shape[0] * shape[1] // len(pieces), shape[2]))

    def is_carried(self, name: str) -> bool:
        return not (name in self._taken or name.startswith(self.own_prefixes))

    @cached_property
    def _taken(self) -> set[str]:
        return {self.head, *(piece for pieces in self.in_files.values() for piece in pieces)}


def hand_written(units: list[Unit], stored: Collection[str], split_experts: bool, carries: bool) -> TensorNames:
    """`stored` has the files' names. If those are not known yet, `split_experts` says what is usual."""
    body = next((body for body in _BODIES if f"{body}norm.weight" in stored), _BODIES[0])
    head = next((head for head in _HEADS if f"{head}weight" in stored), _HEADS[0])
    if stored:
        split_experts = any(name.startswith(body) and ".experts.0." in name for name in stored)
    in_files = {}
    for name, shape in (item for unit in units for item in unit.full_shapes.items()):
        renamed = re.sub(r"^model\.", body, name)
        renamed = re.sub(r"^lm_head\.", head, renamed)
        module, _, stack = renamed.rpartition(".")
        if split_experts and module.endswith(".experts") and stack in _PER_EXPERT:
            in_files[name] = [f"{module}.{i}.{piece}" for i in range(shape[0]) for piece in _PER_EXPERT[stack]]
        else:
            in_files[name] = [renamed]
    return TensorNames(in_files, f"{head}weight", (body, head) if carries else ("",))
