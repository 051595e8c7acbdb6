"""Finds the MXFP4 and FP8 tensors in a model's files, to be read as they are or decoded to fp32 a block at a time."""

import math
from collections.abc import Collection
from fnmatch import fnmatchcase

import numpy as np
import torch

from checkpoint.tensors import Computed, Joined, Readable, Tensors, as_float32
from common.errors import Refusal
from layers.lora import expert_stacks, projections
from layers.quantised import CODES, SCALES, TABLES, Packing, Packings, decode
from layers.unit import Unit
from zoo.configs import Config
from zoo.names import TensorNames

_SUFFIXES = {"mxfp4": ("_blocks", "_scales"), "fp8": ("", "_scale_inv")}  # of the codes' and the scales' names
_SCALE_DTYPES = ("F32", "BF16", "F16", "U8", "F8_E8M0")


def packings(units: list[Unit], config: Config, names: TensorNames, stored: Collection[str] = ()) -> Packings:
    """`config` is the quantization_config, which alone decides if the files' names are not known."""
    method = config["quant_method"]
    left_out = [f"{module}.*" for module in config.get("modules_to_not_convert") or ()]
    found = {}
    for unit in units:
        usual = expert_stacks(unit) + [f"{name}.weight" for name in projections(unit) if method == "fp8"]
        for name, shape in unit.shapes.items():
            pieces = names.of(unit, name)
            first, piece_shape = next(iter(pieces.items()))
            if stored:
                is_packed = len(shape) > 1 and all(piece + _SUFFIXES[method][1] in stored for piece in pieces)
            else:
                is_packed = name in usual and not any(fnmatchcase(first, pattern) for pattern in left_out)
            if is_packed:
                found[unit.prefix + name] = _packing(config, math.prod(shape), *piece_shape[-2:])
    return frozenset(found.items())


def _packing(config: Config, size: int, height: int, width: int) -> Packing:
    n = size // (height * width)
    if config["quant_method"] == "mxfp4":
        return Packing("mxfp4", (n, width, height), (1, 32), transposed=True)
    tall, wide = config.get("weight_block_size") or (height, width)
    return Packing("fp8", (n, height, width), (tall, wide))


def codes_and_scales(stored: Tensors, units: list[Unit], config: Config, names: TensorNames) -> Tensors:
    """Returns NAME.codes and NAME.scales under the units' full names. `decoded` has checked their shapes."""
    found: Tensors = {}
    for name, _ in packings(units, config, names, stored):
        for suffix, in_files in zip((CODES, SCALES), _SUFFIXES[config["quant_method"]]):
            pieces = [stored[piece + in_files] for piece in names.in_files.get(name, [name])]
            if len({piece.dtype for piece in pieces}) > 1:
                raise Refusal(f"the experts' {name}{in_files} differ in dtype")
            found[name + suffix] = Joined(pieces, (sum(math.prod(piece.shape) for piece in pieces),))
    return found


def decoded(stored: Tensors, config: Config) -> Tensors:
    """Returns the same tensors, with each quantised one and its scales as one tensor of fp32."""
    result = dict(stored)

    def take_scales(name: str, suffix: str) -> Readable:
        if name + suffix not in result:
            raise Refusal(f"the tensor {name}{suffix} is missing, without which {name} cannot be decoded")
        return result.pop(name + suffix)

    for name, tensor in stored.items():
        if config["quant_method"] == "mxfp4" and name.endswith("_blocks"):
            name = name.removesuffix("_blocks")
            result[name] = _mxfp4(name, result.pop(f"{name}_blocks"), take_scales(name, "_scales"))
        elif config["quant_method"] == "fp8" and tensor.dtype == "F8_E4M3":
            result[name] = _fp8(name, tensor, take_scales(name, "_scale_inv"), config)
            result.pop(f"{name.removesuffix('.weight')}.activation_scale", None)  # it is for inference in FP8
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
    packing = _packing(config, math.prod(weight.shape), height, width)
    tiles = packing.tiles[1:]
    has_one_each = math.prod(scales.shape) == math.prod(stack) and not config.get("weight_block_size")
    if not (has_one_each or scales.shape == (*stack, *tiles)) or scales.dtype not in _SCALE_DTYPES:
        raise Refusal(f"{name}_scale_inv is {scales.dtype} {scales.shape}, and its weight implies {(*stack, *tiles)}")

    def rows(matrix: int, first: int, end: int) -> np.ndarray:
        factors = as_float32(scales.read(matrix * math.prod(tiles), math.prod(tiles)), scales.dtype).reshape(tiles)
        codes = weight.read((matrix * height + first) * width, (end - first) * width).reshape(-1, width)
        return _decode(packing, codes, factors, width, first)

    return Computed(weight.path, weight.shape, rows)
