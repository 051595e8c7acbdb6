"""Which of a model's tensors are published in MXFP4 or FP8, and where their codes and scales lie in the files."""

import math
from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import Any

from checkpoint.tensors import Stored
from common.errors import Refusal
from layers.lora import _stacks, adaptable
from layers.quantised import CODES, SCALES, Packing
from layers.unit import Unit
from zoo.names import Arrangement, Joined

_SUFFIXES = {"mxfp4": ("_blocks", "_scales"), "fp8": ("", "_scale_inv")}  # of the codes' and the scales' names


def packings(
    units: list[Unit], config: dict[str, Any], arrangement: Arrangement, names: Collection[str] | None = None
) -> frozenset[tuple[str, Packing]]:
    """By full name. `config` is the quantization_config, which alone decides if the files' `names` are not known."""
    method, found = config["quant_method"], {}
    for unit in units:
        usual = _stacks(unit) + [f"{name}.weight" for name in adaptable(unit) if method == "fp8"]
        for name, shape in unit.shapes.items():
            pieces = arrangement.names(unit, name)
            if names is None:
                is_packed = name in usual and not _is_spared(next(iter(pieces)), config)
            else:
                is_packed = len(shape) > 1 and all(piece + _SUFFIXES[method][1] in names for piece in pieces)
            if is_packed:
                found[unit.prefix + name] = _packing(config, shape, next(iter(pieces.values())))
    return frozenset(found.items())


def _is_spared(name: str, config: dict[str, Any]) -> bool:
    return any(fnmatchcase(name, f"{module}.*") for module in config.get("modules_to_not_convert") or ())


def _packing(config: dict[str, Any], shape: tuple[int, ...], piece: tuple[int, ...]) -> Packing:
    height, width = piece[-2:]
    n = math.prod(shape) // (height * width)
    if config["quant_method"] == "mxfp4":
        return Packing("mxfp4", (n, width, height), (1, 32), transposed=True)
    tall, wide = config.get("weight_block_size") or (height, width)
    return Packing("fp8", (n, height, width), (tall, wide))


def runs(stored: dict[str, Stored], units: list[Unit], config: dict[str, Any], arrangement: Arrangement) -> dict:
    """NAME.codes and NAME.scales, under the units' names. `stored` has the files', and its shapes have been checked."""
    packed = dict(packings(units, config, arrangement, stored))
    found = {}
    for unit in units:
        for name in (name for name in unit.shapes if unit.prefix + name in packed):
            for ours, theirs in zip((CODES, SCALES), _SUFFIXES[config["quant_method"]]):
                pieces = [stored[piece + theirs] for piece in arrangement.names(unit, name)]
                if len({piece.dtype for piece in pieces}) > 1:
                    raise Refusal(f"the experts' {unit.prefix}{name}{theirs} differ in dtype")
                size = sum(math.prod(piece.shape) for piece in pieces)
                found[unit.prefix + name + ours] = Joined(pieces, (size,), pieces[0].path, pieces[0].dtype)
    return found
