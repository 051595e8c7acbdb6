"""Tensors in safetensors files, read and written a piece at a time.

The safetensors library checks every file that is read, but has no way to write a tensor in pieces.
"""

import json
import math
import mmap
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from common.errors import Refusal
from engine.disk import _write_from, read_into
from engine.state import raw

BYTES = {f"{kind}{bits}": bits // 8 for kind in ("F", "BF", "I", "U") for bits in (8, 16, 32, 64)}
BYTES |= dict.fromkeys(("BOOL", "F8_E4M3", "F8_E5M2", "F8_E8M0"), 1)
Header = dict[str, tuple[str, tuple[int, ...]]]  # each tensor's dtype and shape


class Stored(NamedTuple):
    path: Path
    start: int
    dtype: str
    shape: tuple[int, ...]

    def read(self, offset: int, n: int, to: torch.Tensor | None = None) -> np.ndarray:
        """The bit patterns of n elements, in `to` if that is given."""
        bits = np.empty(n, f"u{BYTES[self.dtype]}") if to is None else raw(to)
        return read_into(bits, self.path, self.start + offset * bits.itemsize)

    def write(self, offset: int, values: torch.Tensor) -> None:
        _write_from(raw(values), self.path, self.start + offset * values.itemsize)


def dtype_of(plane: torch.Tensor) -> str:
    return "F32" if plane.dtype == torch.float32 else "BF16"


def _nbytes(dtype: str, shape: tuple[int, ...]) -> int:
    return BYTES[dtype] * math.prod(shape)


def _whole_pages_first(tensors: Header) -> Header:
    """Each of those then starts on a page, so it moves to and from the disk directly."""
    return dict(sorted(tensors.items(), key=lambda item: _nbytes(*item[1]) % mmap.PAGESIZE > 0))


def header(tensors: Header) -> bytes:
    """The start of a file that holds these tensors, in this order."""
    table: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, (dtype, shape) in tensors.items():
        start, end = end, end + _nbytes(dtype, shape)
        table[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(table).encode()
    text += b" " * (-(len(text) + 8) % mmap.PAGESIZE)  # the data starts on a page
    return len(text).to_bytes(8, "little") + text


def entries(path: Path, head: bytes) -> dict[str, Stored]:
    """The tensors of the file that starts with `head`."""
    return {
        name: Stored(path, len(head) + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"]))
        for name, entry in json.loads(head[8:]).items()
        if name != "__metadata__"
    }


def index(path: Path) -> dict[str, Stored]:
    if not path.is_file():
        raise Refusal(f"{path} is missing")
    try:
        with safe_open(path, "np"), open(path, "rb") as file:
            length = file.read(8)
            return entries(path, length + file.read(int.from_bytes(length, "little")))
    except SafetensorError as error:
        raise Refusal(f"{path} is truncated or malformed: {error}") from None


def expect(stored: dict[str, Stored], where: object, name: str, shape: tuple, dtypes: tuple[str, ...]) -> None:
    if name not in stored:
        raise Refusal(f"{where} is missing the tensor {name}")
    if stored[name].dtype not in dtypes:
        raise Refusal(f"{where}: {name} is {stored[name].dtype}, not {'/'.join(dtypes)}; is it quantised?")
    if stored[name].shape != shape:
        raise Refusal(f"{where}: {name} has the shape {stored[name].shape}, and the config implies {shape}")


def finite(bits: np.ndarray, dtype: str) -> bool:
    """Infinities and NaNs have the largest patterns: the positive ones as signed numbers, the others as unsigned."""
    if dtype == "I16":
        return True
    with np.errstate(all="ignore"):
        if dtype == "F32" and math.isfinite(np.einsum("i->", bits.view(np.float32))):  # one pass, and not two
            return True
    infinity = {"F32": 0x7F800000, "BF16": 0x7F80, "F16": 0x7C00}[dtype]
    sign = 1 << 8 * bits.itemsize - 1
    return bool(bits.view(f"i{bits.itemsize}").max() < infinity and bits.max() < sign + infinity)


def same(a: Stored, b: Stored) -> bool:
    n, step = math.prod(a.shape), 1 << 22
    if (a.dtype, a.shape) != (b.dtype, b.shape) or a.dtype not in BYTES:
        return False
    return all(np.array_equal(a.read(i, min(step, n - i)), b.read(i, min(step, n - i))) for i in range(0, n, step))
