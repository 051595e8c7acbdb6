"""Decodes tensors that were published in MXFP4 or FP8: on the device if they stay packed, and else as they load."""

import math
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from common.errors import Refusal

CODES, SCALES = ".codes", ".scales"  # these follow a packed tensor's name, for the two arrays of bytes that hold it
_BAND = 1 << 22  # elements that an eager decoding works on at a time
SCRATCH = 20 * _BAND  # the bytes that it holds for them

_FP4 = torch.tensor([sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
TABLES = {  # what each of the 256 bytes stands for
    "mxfp4": torch.stack((_FP4.repeat(16), _FP4.repeat_interleave(16)), dim=1),  # two values, the low half first
    "fp8": torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()[:, None],
    "powers": torch.tensor([*(2.0 ** (byte - 127) for byte in range(255)), math.nan]),  # for MXFP4's scales
}


class Packing(NamedTuple):
    """Describes matrices of codes, with a scale for each tile. MXFP4's scales are bytes, and FP8's are held in fp32."""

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

    def views(self, buffer: Tensor) -> tuple[Tensor, Tensor]:
        """Views `buffer`, which has the model's shape, as the files have the matrices and as the model has them.

        A GPU's matmuls take either order, so there the values stay in the files' order, and decoding is one sweep.
        """
        if not self.transposed:
            return buffer.view(self.matrices), buffer
        if buffer.is_cuda:
            return buffer.view(self.matrices), buffer.view(self.matrices).mT
        return buffer.mT, buffer

    def operands(self, codes: Tensor, scales: Tensor, out: Tensor) -> dict[str, Tensor]:
        """Shapes the two arrays of bytes for `decode`."""
        scales = scales if self.method == "mxfp4" else scales.view(torch.float32)
        return {"codes": codes.view(*self.matrices[:2], -1), "scales": scales.view(self.tiles), "out": out}


Packings = frozenset[tuple[str, Packing]]  # by the tensors' full names


def check_config(config: Any) -> None:
    """Refuses a quantization_config that cannot be decoded."""
    method = config.get("quant_method")
    if method not in ("mxfp4", "fp8"):
        raise Refusal(
            f"the weights are quantised with {method} (quantization_config), and only mxfp4 and fp8 can be decoded; "
            "use the model's full-precision release"
        )
    tile = config.get("weight_block_size")
    if tile and not (isinstance(tile, list) and len(tile) == 2 and all(type(n) is int and n > 0 for n in tile)):
        raise Refusal(f"quantization_config has weight_block_size={tile}, where two sizes are needed")


def decode(packing: Packing, tensors: dict[str, Tensor], first_row: int = 0) -> Tensor:
    """`tensors` has the operands and the `TABLES`. Compiled, this is one kernel."""
    out = tensors["out"]
    tall, wide = packing.tile
    values = torch.embedding(tensors[packing.method], tensors["codes"].int()).flatten(2)
    scales = tensors["scales"][:, (first_row + torch.arange(out.size(1), device=out.device)) // tall]
    if packing.method == "mxfp4":
        scales = tensors["powers"][scales.int()]
    return out.copy_(values * scales.repeat_interleave(wide, dim=2)[..., : out.size(2)])


def decode_in_bands(packing: Packing, tensors: dict[str, Tensor]) -> None:
    """Each step of an eager decoding has a result in fp32, so it takes a few rows at a time."""
    n, height, width = packing.matrices
    n_matrices = max(1, _BAND // (height * width))
    n_rows = max(1, _BAND // width)
    for matrix, row in product(range(0, n, n_matrices), range(0, height, n_rows)):
        matrices = slice(matrix, matrix + n_matrices)
        band = {name: tensors[name][matrices, row : row + n_rows] for name in ("codes", "out")}
        decode(packing, tensors | band | {"scales": tensors["scales"][matrices]}, row)


def random_bytes(packing: Packing, kind: str, n: int, generator: torch.Generator) -> Tensor:
    """Draws n bytes of CODES or SCALES, for a model with random weights of about 0.02."""
    if kind == CODES:
        codes = torch.randint(256, (n,), generator=generator, dtype=torch.uint8)
        return codes if packing.method == "mxfp4" else codes & 0b10111111  # below 2, and so never NaN
    if packing.method == "mxfp4":
        return torch.full((n,), 120, dtype=torch.uint8)
    return torch.full((n // 4,), 0.04).view(torch.uint8)
