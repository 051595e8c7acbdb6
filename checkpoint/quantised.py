"""Finds the MXFP4 and FP8 tensors in a model's files, to be read as they are or decoded to fp32 a block at a time."""

import math
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import torch

from checkpoint.tensors import Computed, Joined, Readable, Tensors, as_float32
from common.errors import Refusal
from layers.lora import expert_stacks, projections
from layers.quantised import CODES, SCALES, TABLES, Packing, Packings, decode
from layers.unit import Unit
from zoo.configs import Config
from zoo.names import TensorNames

_SCALE_NAMES = ("weight_scale_inv", "scale", "qscale_weight", "weight_scale")  # in place of an FP8 tensor's "weight"
_INFERENCE_SCALES = ("activation_scale", "qscale_act", "input_scale")  # these serve only to compute in FP8
_SCALE_DTYPES = ("F32", "BF16", "F16", "U8", "F8_E8M0")


def in_files(name: str, config: Config, stored: Collection[str]) -> list[str]:
    """Lists the names of a tensor's codes, its scales and any other parts, or nothing if it is not quantised."""
    if config["quant_method"] == "mxfp4":
        return [f"{name}_blocks", f"{name}_scales"] if f"{name}_blocks" in stored else []
    module = name.removesuffix("weight")
    scales = [module + ending for ending in _SCALE_NAMES] if name.endswith(".weight") else [f"{name}_scale_inv"]
    others = [f"{name}_activation_scale", *(module + ending for ending in _INFERENCE_SCALES)]
    found = [scale for scale in scales if scale in stored][:1]
    return [name, *found, *(other for other in others if other in stored)] if found else []


def packings(units: list[Unit], config: Config, names: TensorNames, stored: Mapping[str, Any] = {}) -> Packings:
    """`stored` has the files' tensors, or None for those still to download. Without it, `config` decides."""
    left_out = [f"{module}.*" for module in config.get("modules_to_not_convert") or ()]
    found = {}
    for unit in units:
        usual = expert_stacks(unit) + [
            f"{name}.weight" for name in projections(unit) if config["quant_method"] == "fp8"
        ]
        for name, shape in unit.shapes.items():
            pieces = names.of(unit, name)
            first, piece_shape = next(iter(pieces.items()))
            if stored:
                is_packed = len(shape) > 1 and all(in_files(piece, config, stored) for piece in pieces)
                is_packed &= getattr(stored.get(first), "dtype", "F8_E4M3") == "F8_E4M3"
            else:
                is_packed = name in usual and not any(fnmatchcase(first, pattern) for pattern in left_out)
            if is_packed:
                scales = stored.get(in_files(first, config, stored)[1]) if stored else None
                found[unit.prefix + name] = _packing(config, math.prod(shape), piece_shape[-2:], scales)
    return frozenset(found.items())


def _packing(config: Config, size: int, matrix: tuple[int, ...], scales: Readable | None) -> Packing:
    height, width = matrix
    n = size // (height * width)
    if config["quant_method"] == "mxfp4":
        return Packing("mxfp4", (n, width, height), (1, 32), transposed=True)
    tall, wide = config.get("weight_block_size", (128, 128)) or matrix
    packing = Packing("fp8", (n, height, width), (tall, wide))
    rows, columns = scales.shape[-2:] if scales and len(scales.shape) > 1 else (1, 1)
    if scales and (rows, columns) != packing.tiles[1:] and not (height % rows or width % columns):
        return packing._replace(tile=(height // rows, width // columns))
    return packing


def codes_and_scales(stored: Tensors, units: list[Unit], config: Config, names: TensorNames) -> Tensors:
    """Returns NAME.codes and NAME.scales under the units' full names. `decoded` has checked their shapes."""
    found: Tensors = {}
    for name, _ in packings(units, config, names, stored):
        for i, suffix in enumerate((CODES, SCALES)):
            pieces = [stored[in_files(piece, config, stored)[i]] for piece in names.in_files.get(name, [name])]
            if len({(piece.dtype, piece.shape) for piece in pieces}) > 1:
                raise Refusal(f"the experts' {name}{suffix} differ in dtype or shape")
            found[name + suffix] = Joined(pieces, (sum(math.prod(piece.shape) for piece in pieces),))
    return found


def decoded(stored: Tensors, config: Config) -> Tensors:
    """Returns the same tensors, with each quantised one and its scales as one tensor of fp32."""
    result = dict(stored)
    is_fp8 = config["quant_method"] == "fp8"
    for name, tensor in stored.items():
        if tensor.dtype == "F8_E4M3" if is_fp8 else name.endswith("_blocks"):
            name = name.removesuffix("_blocks")
            parts = in_files(name, config, stored) or [f"{name}_scale_inv"]
            if missing := [part for part in parts if part not in result]:
                raise Refusal(f"the tensor {missing[0]} is missing, without which {name} cannot be decoded")
            codes, scales, *_ = map(result.pop, parts)
            result[name] = _fp8(name, codes, scales, config) if is_fp8 else _mxfp4(name, codes, scales)
    return result


def _decode(packing: Packing, codes: np.ndarray, scales: np.ndarray, width: int, first_row: int = 0) -> np.ndarray:
    """Decodes some rows of one matrix."""
    operands = {"codes": torch.from_numpy(codes)[None], "scales": torch.from_numpy(scales)[None]}
    return decode(packing, operands | TABLES | {"out": torch.empty(1, len(codes), width)}, first_row)[0].numpy()


def _mxfp4(name: str, blocks: Readable, scales: Readable) -> Computed:
    """The files have (E, out, in/32, 16) bytes and (E, out, in/32) scales. The model wants (E, in, out)."""
    if {blocks.dtype, scales.dtype} != {"U8"} or len(scales.shape) != 3 or blocks.shape != (*scales.shape, 16):
        raise Refusal(f"{name}_blocks is {blocks.dtype} {blocks.shape} and {name}_scales {scales.dtype} {scales.shape}")
    n_experts, n_out, groups = scales.shape
    packing = Packing("mxfp4", (n_experts, n_out, 32 * groups), (1, 32))

    def rows(expert: int, first: int, end: int) -> np.ndarray:
        cut = slice(first // 32, math.ceil(end / 32))
        n = n_out * groups
        codes = blocks.read(16 * n * expert, 16 * n).reshape(n_out, groups, 16)[:, cut].reshape(n_out, -1)
        values = _decode(packing, codes, scales.read(n * expert, n).reshape(n_out, groups)[:, cut], 2 * codes.shape[1])
        values += 0  # this makes -0 into 0, as the checksums in stored adapters have it
        return values.T[first % 32 :][: end - first]

    return Computed(blocks.path, (n_experts, 32 * groups, n_out), rows)


def _fp8(name: str, weight: Readable, scales: Readable, config: Config) -> Computed:
    """The files have a scale for each tile of a matrix, or one for all of it."""
    if len(weight.shape) < 2:
        raise Refusal(f"{name} is FP8, but no matrix")
    *stack, height, width = weight.shape
    packing = _packing(config, math.prod(weight.shape), (height, width), scales)
    tiles = packing.tiles[1:]
    has_one_each = math.prod(scales.shape) == math.prod(stack) and tiles == (1, 1)
    if not (has_one_each or scales.shape == (*stack, *tiles)) or scales.dtype not in _SCALE_DTYPES:
        raise Refusal(f"{name}_scale_inv is {scales.dtype} {scales.shape}, and its weight implies {(*stack, *tiles)}")

    def rows(matrix: int, first: int, end: int) -> np.ndarray:
        factors = as_float32(scales.read(matrix * math.prod(tiles), math.prod(tiles)), scales.dtype).reshape(tiles)
        codes = weight.read((matrix * height + first) * width, (end - first) * width).reshape(-1, width)
        return _decode(packing, codes, factors, width, first)

    return Computed(weight.path, weight.shape, rows)
