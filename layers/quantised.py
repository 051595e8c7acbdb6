"""A frozen tensor in the form that it was published in, MXFP4 or FP8, and its decoding on the device."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

CODES, SCALES = ".codes", ".scales"  # after a tensor's name: the two runs of bytes that hold it
_AT_ONCE = 1 << 22  # elements that an eager decoding has in hand
SCRATCH = 20 * _AT_ONCE  # and their bytes

_FP4 = torch.tensor([sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
TABLES = {  # what each of the 256 bytes stands for
    "mxfp4": torch.stack((_FP4.repeat(16), _FP4.repeat_interleave(16)), dim=1),  # two values, the low half first
    "fp8": torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()[:, None],
    "powers": torch.tensor([*(2.0 ** (byte - 127) for byte in range(255)), math.nan]),  # for MXFP4's scales
}


class Packing(NamedTuple):
    """Matrices of codes, with a scale for each tile. MXFP4's scales are bytes, and FP8's are held in fp32."""

    method: str  # mxfp4 or fp8
    matrices: tuple[int, int, int]  # how many, and their height and width in the files
    tile: tuple[int, int]
    transposed: bool = False  # the model has each matrix the other way round

    @property
    def tiles(self) -> tuple[int, int, int]:
        n, height, width = self.matrices
        return n, math.ceil(height / self.tile[0]), math.ceil(width / self.tile[1])

    def byte_shapes(self, name: str) -> dict[str, tuple[int, ...]]:
        codes, scales = math.prod(self.matrices), math.prod(self.tiles)
        if self.method == "mxfp4":
            return {name + CODES: (codes // 2,), name + SCALES: (scales,)}
        return {name + CODES: (codes,), name + SCALES: (4 * scales,)}

    def arranged(self, place: Tensor) -> tuple[Tensor, Tensor]:
        """Two views of `place`, which has the model's shape: as the files have the matrices, and as the model has.

        A GPU's products take either order, so there the values stay in the files' order, and decoding is one sweep.
        """
        if not self.transposed:
            return place.view(self.matrices), place
        if place.is_cuda:
            return place.view(self.matrices), place.view(self.matrices).mT
        return place.mT, place

    def operands(self, codes: Tensor, scales: Tensor, out: Tensor) -> dict[str, Tensor]:
        """For `decode`, from the two runs of bytes."""
        scales = scales if self.method == "mxfp4" else scales.view(torch.float32)
        return {"codes": codes.view(*self.matrices[:2], -1), "scales": scales.view(self.tiles), "out": out}


def decode(packing: Packing, w: dict[str, Tensor], first_row: int = 0) -> Tensor:
    """`w` has the operands and the `TABLES`. Compiled, this is one kernel."""
    out, (tall, wide) = w["out"], packing.tile
    values = torch.embedding(w[packing.method], w["codes"].int()).flatten(2)
    scales = w["scales"][:, (first_row + torch.arange(out.size(1), device=out.device)) // tall]
    if packing.method == "mxfp4":
        scales = w["powers"][scales.int()]
    return out.copy_(values * scales.repeat_interleave(wide, dim=2)[..., : out.size(2)])


def decode_in_bands(packing: Packing, w: dict[str, Tensor]) -> None:
    """Eagerly each step has a result in fp32, so a few rows go at a time."""
    for matrices, rows in _bands(*packing.matrices):
        band = {"codes": w["codes"][matrices, rows], "scales": w["scales"][matrices], "out": w["out"][matrices, rows]}
        decode(packing, w | band, rows.start)


def _bands(n: int, height: int, width: int) -> Iterator[tuple[slice, slice]]:
    together, rows = max(1, _AT_ONCE // (height * width)), max(1, _AT_ONCE // width)
    for matrix in range(0, n, together):
        for row in range(0, height, rows):
            yield slice(matrix, matrix + together), slice(row, row + rows)


def random_bytes(packing: Packing, kind: str, n: int, generator: torch.Generator) -> Tensor:
    """n bytes of CODES or SCALES for a model with random weights, whose size is then about 0.02."""
    if kind == CODES:
        codes = torch.randint(256, (n,), generator=generator, dtype=torch.uint8)
        return codes if packing.method == "mxfp4" else codes & 0b10111111  # below 2, and so never NaN
    if packing.method == "mxfp4":
        return torch.full((n,), 120, dtype=torch.uint8)
    return torch.full((n // 4,), 0.04).view(torch.uint8)
