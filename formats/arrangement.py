"""How a model's tensors are named and cut up in its files. A checkpoint is written the way its source was read."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from formats import tensors
from formats.tensors import Stored
from model import Shapes, Unit
from refusal import Refusal
from state import raw

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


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
            bits[start - offset : end - offset] = self.pieces[i].read(start - i * size, end - start)
        return bits


@dataclass(frozen=True)
class Arrangement:
    in_pieces: bool = False  # a stack is stored as its unit's `pieces` say

    def fitted_to(self, names: Collection[str], units: list[Unit]) -> "Arrangement":
        """As the files with these tensors have it."""
        stacks = [(unit, name) for unit in units for name in unit.pieces]
        whole = replace(self, in_pieces=False)
        in_pieces = not any(stored in names for unit, name in stacks for stored in whole.names(unit, name))
        return replace(self, in_pieces=in_pieces)

    def names(self, unit: Unit, name: str) -> Shapes:
        """What the files call a unit's tensor: one name, or its pieces' in the order of their bytes."""
        shape = unit.shapes[name]
        if not (self.in_pieces and name in unit.pieces):
            return {unit.prefix + name: shape}
        slices, height, width = shape
        patterns = unit.pieces[name]
        return {unit.prefix + p.format(i): (height // len(patterns), width) for i in range(slices) for p in patterns}

    def find(self, stored: dict[str, Stored], units: list[Unit], tied: bool, where: str) -> dict[str, Stored]:
        """The units' tensors, under the units' names. Any that is missing, misshapen or left over is refused."""
        left = dict(stored)
        head = left.pop(_HEAD, None) if tied else None
        if head and not tensors.same(left.setdefault(_EMBEDDING, head), head):
            raise Refusal(f"{where} says that its embeddings are tied, but {_HEAD} differs from {_EMBEDDING}")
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
