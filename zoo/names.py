"""How a model's tensors are named and cut up in its files. A checkpoint is written the way its source was read."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from checkpoint import tensors
from checkpoint.carried import OpenFiles
from checkpoint.tensors import Stored
from common.errors import Refusal
from engine.state import raw
from layers.lora import _is_stack
from model import Shapes, Unit

# Where a text model lies in the files: by itself, or inside a model that also sees.
_BODIES = ("model.", "model.language_model.", "language_model.model.")
_HEADS = ("lm_head.", "language_model.lm_head.")


class Joined(NamedTuple):
    """A stack that is stored in pieces. It reads as one stored tensor does."""

    pieces: list[Stored]
    shape: tuple[int, ...]
    path: Path
    dtype: str

    def read(self, offset: int, n: int, to: torch.Tensor | None = None) -> np.ndarray:
        bits = np.empty(n, f"u{tensors.BYTES[self.dtype]}") if to is None else raw(to)
        size = math.prod(self.pieces[0].shape)
        for i in range(offset // size, math.ceil((offset + n) / size)):
            start, end = max(offset, i * size), min(offset + n, (i + 1) * size)
            place = torch.from_numpy(bits[start - offset : end - offset])
            self.pieces[i].read(start - i * size, end - start, place)
        return bits


def _as_in_peft(name: str, others: Collection[str]) -> str:
    """peft wraps the experts' module once for each adapted stack, and the last stack, down_proj, is outermost."""
    stack, _, ending = name.partition(".lora_")
    if not ending or not _is_stack(stack):
        return name
    module, _, own = stack.rpartition(".")
    inner = own != "down_proj" and f"{module}.down_proj.lora_{ending}" in others
    return f"{module}{'.base_layer' * inner}.lora_{ending}"


@dataclass(frozen=True)
class Arrangement:
    in_pieces: bool = False  # a stack is stored as its unit's `pieces` say
    carries: bool = False  # the files may hold more than the text model
    body: str = _BODIES[0]  # what stands for "model." in the files
    head: str = _HEADS[0]
    carried: dict[str, Stored] = field(default_factory=dict)  # those other tensors
    sources: OpenFiles = field(default_factory=OpenFiles)  # which they are read from
    adapter: bool = False  # the files hold the trained tensors alone, as peft has them

    def fitted_to(self, names: Collection[str], units: list[Unit]) -> "Arrangement":
        """As the files with these tensors have it."""
        body = next((body for body in _BODIES if f"{body}norm.weight" in names), self.body)
        head = next((head for head in _HEADS if f"{head}weight" in names), self.head)
        whole = Arrangement(False, self.carries, body, head)
        stacks = [
            stored for unit in units for name in unit.pieces.keys() & unit.shapes for stored in whole.names(unit, name)
        ]
        return replace(whole, in_pieces=not any(stack in names for stack in stacks) if names else self.in_pieces)

    @staticmethod
    def for_adapter(body: str) -> "Arrangement":
        """`body` is what the text model's modules are called in transformers."""
        return Arrangement(body=f"base_model.model.{body}", adapter=True)

    def is_carried(self, name: str) -> bool:
        return self.carries and not name.startswith((self.body, self.head))

    def rename(self, name: str) -> str:
        """From a unit's full name for a tensor to the files'."""
        for ours, theirs in ((_BODIES[0], self.body), (_HEADS[0], self.head)):
            if name.startswith(ours):
                return theirs + name.removeprefix(ours)
        return f"base_model.model.{name}" if self.adapter else name

    def names(self, unit: Unit, name: str) -> Shapes:
        """What the files call a unit's tensor: one name, or its pieces' in the order of their bytes."""
        shape = unit.shapes[name]
        if self.adapter:
            return {self.rename(unit.prefix + _as_in_peft(name, unit.shapes)): shape}
        if not (self.in_pieces and name in unit.pieces):
            return {self.rename(unit.prefix + name): shape}
        slices, height, width = shape
        pieces = [pattern.format(i) for i in range(slices) for pattern in unit.pieces[name]]
        return {self.rename(unit.prefix + piece): (height * slices // len(pieces), width) for piece in pieces}

    def find(self, stored: dict[str, Stored], units: list[Unit], tied: bool, where: str) -> dict[str, Stored]:
        """The units' tensors, under the units' names. Any that is missing, misshapen or left over is refused."""
        left = {name: tensor for name, tensor in stored.items() if not self.is_carried(name)}
        embedding, head = self.rename("model.embed_tokens.weight"), self.rename("lm_head.weight")
        if tied and head in left and not tensors.same(left.setdefault(embedding, left[head]), left.pop(head)):
            raise Refusal(f"{where} says that its embeddings are tied, but {head} differs from {embedding}")
        found = {unit.prefix + name: self._take(left, unit, name, where) for unit in units for name in unit.shapes}
        for name in sorted(left):
            if not name.endswith("rotary_emb.inv_freq"):  # old files hold these, which are no weights
                raise Refusal(f"{where} has an extra tensor, {name}, that the model has no use for")
        return found

    def _take(self, stored: dict[str, Stored], unit: Unit, name: str, where: str) -> Stored:
        pieces: list[Stored] = []
        for piece, shape in self.names(unit, name).items():
            tensors.expect(stored, where, piece, shape, (pieces[0].dtype,) if pieces else ("F32", "BF16", "F16"))
            pieces.append(stored.pop(piece))
        first = pieces[0]
        return first if first.shape == unit.shapes[name] else Joined(pieces, unit.shapes[name], first.path, first.dtype)  # type: ignore[return-value]


PLAIN = Arrangement()
