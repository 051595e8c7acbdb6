"""MXFP4 and FP8 weights that will be trained or saved, decoded to fp32 as they are read, a block at a time."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from common.errors import Refusal
from layers.quantised import TABLES

_Stored = Any  # a tensor in a file: it has a path, a dtype and a shape, and `read(offset, n)` gives its bit patterns
_FP4_PAIRS = TABLES["mxfp4"].numpy() + 0  # which makes -0 into 0, as the checksums in stored adapters have it
_FP8, _POWERS = TABLES["fp8"][:, 0].numpy(), TABLES["powers"].numpy()


class Decoded(NamedTuple):
    """Reads as a stored fp32 tensor does. Its last two dimensions are matrices."""

    path: Path
    shape: tuple[int, ...]
    rows: Callable[[int, int, int], np.ndarray]  # (matrix, first row, end) -> their values
    dtype: str = "F32"

    def read(self, offset: int, n: int, to: torch.Tensor | None = None) -> np.ndarray:
        height, width = self.shape[-2:]
        values = np.empty(n, np.float32) if to is None else to.numpy().view(np.float32)
        done = 0
        while done < n:
            row, column = divmod(offset + done, width)
            matrix, first = divmod(row, height)
            end = min(height, first + math.ceil((column + n - done) / width))
            part = self.rows(matrix, first, end).reshape(-1)[column : column + n - done]
            values[done : done + len(part)] = part
            done += len(part)
        return values.view(np.uint32)


def check(config: Any) -> None:
    """A config's quantization_config."""
    method = config.get("quant_method")
    if method not in ("mxfp4", "fp8") or config.get("fmt", "e4m3") != "e4m3":
        found = method if method != "fp8" else f"fp8 with fmt={config['fmt']}"
        raise Refusal(
            f"the weights are quantised with {found} (quantization_config), and only mxfp4 and fp8 can be decoded; "
            "use the model's full-precision release"
        )
    tile = config.get("weight_block_size")
    if tile and not (isinstance(tile, list) and len(tile) == 2 and all(type(n) is int and n > 0 for n in tile)):
        raise Refusal(f"quantization_config has weight_block_size={tile}, where two sizes are needed")


def decode(stored: dict[str, _Stored], config: dict[str, Any]) -> dict[str, _Stored]:
    """The same tensors, with each quantised one and its scales as one tensor of fp32."""
    result = dict(stored)
    for name, tensor in stored.items():
        if config["quant_method"] == "mxfp4" and name.endswith("_blocks"):
            name = name.removesuffix("_blocks")
            result[name] = _mxfp4(name, result.pop(f"{name}_blocks"), _scales(result, name, "_scales"))
        elif config["quant_method"] == "fp8" and tensor.dtype == "F8_E4M3":
            result[name] = _fp8(name, tensor, _scales(result, name, "_scale_inv"), config.get("weight_block_size"))
            result.pop(f"{name.removesuffix('.weight')}.activation_scale", None)  # for inference in FP8
    return result


def _scales(stored: dict[str, _Stored], name: str, suffix: str) -> _Stored:
    if name + suffix not in stored:
        raise Refusal(f"the tensor {name}{suffix} is missing, without which {name} cannot be decoded")
    return stored.pop(name + suffix)


def _mxfp4(name: str, blocks: _Stored, scales: _Stored) -> Decoded:
    """(E, out, in/32, 16) bytes and (E, out, in/32) scales. The model wants them as (E, in, out)."""
    if {blocks.dtype, scales.dtype} != {"U8"} or len(scales.shape) != 3 or blocks.shape != (*scales.shape, 16):
        raise Refusal(f"{name}_blocks is {blocks.dtype} {blocks.shape} and {name}_scales {scales.dtype} {scales.shape}")
    n_experts, n_out, groups = scales.shape

    def rows(expert: int, first: int, end: int) -> np.ndarray:
        cut = slice(first // 32, math.ceil(end / 32))
        n = n_out * groups
        packed = blocks.read(16 * n * expert, 16 * n).reshape(n_out, groups, 16)[:, cut]
        powers = _POWERS[scales.read(n * expert, n).reshape(n_out, groups)[:, cut]]
        with np.errstate(over="ignore"):  # the loader refuses what is not finite
            values = np.take(_FP4_PAIRS, packed, axis=0).reshape(n_out, -1, 32) * powers[..., None]
        return values.reshape(n_out, -1).T[first % 32 :][: end - first]

    return Decoded(blocks.path, (n_experts, 32 * groups, n_out), rows)


def _fp8(name: str, weight: _Stored, scales: _Stored, tile: list[int] | None) -> Decoded:
    """A scale for each tile of a matrix, or one for all of it."""
    if len(weight.shape) < 2:
        raise Refusal(f"{name} is FP8, but no matrix")
    *stack, height, width = weight.shape
    one_each = math.prod(scales.shape) == math.prod(stack) and not tile
    tall, wide = (height, width) if one_each or not tile else tile
    tiles = (math.ceil(height / tall), math.ceil(width / wide))
    if not (one_each or scales.shape == (*stack, *tiles)) or scales.dtype not in (
        "F32",
        "BF16",
        "F16",
        "U8",
        "F8_E8M0",
    ):
        raise Refusal(f"{name}_scale_inv is {scales.dtype} {scales.shape}, and its weight implies {(*stack, *tiles)}")

    def rows(matrix: int, first: int, end: int) -> np.ndarray:
        factors = as_float32(scales.read(matrix * math.prod(tiles), math.prod(tiles)), scales.dtype).reshape(tiles)
        values = _FP8[weight.read((matrix * height + first) * width, (end - first) * width)].reshape(-1, width)
        return values * factors[np.arange(first, end) // tall].repeat(wide, axis=1)[:, :width]

    return Decoded(weight.path, weight.shape, rows)


def as_float32(bits: np.ndarray, dtype: str) -> np.ndarray:
    if dtype == "BF16":
        return (bits.astype(np.uint32) << 16).view(np.float32)
    return _POWERS[bits] if bits.itemsize == 1 else bits.view(f"f{bits.itemsize}").astype(np.float32, copy=False)
