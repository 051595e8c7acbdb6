"""Tensors in safetensors files, read and written a piece at a time.

The safetensors library checks every file that is read, but has no way to write a tensor in pieces.
"""

import json
import math
import mmap
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from common.errors import Refusal
from engine.disk import read_into
from engine.state import raw
from layers.quantised import TABLES

BYTES = {f"{kind}{bits}": bits // 8 for kind in ("F", "BF", "I", "U") for bits in (8, 16, 32, 64)}
BYTES |= dict.fromkeys(("BOOL", "F8_E4M3", "F8_E5M2", "F8_E8M0"), 1)
AT_ONCE = 1 << 23  # elements that are read or written at a time, as direct I/O is fast when it is large
FLOATS = ("F32", "BF16", "F16")
Header = dict[str, tuple[str, tuple[int, ...]]]  # each tensor's dtype and shape


class Stored(NamedTuple):
    path: Path
    start: int
    dtype: str
    shape: tuple[int, ...]

    def read(self, offset: int, n: int, to: torch.Tensor | None = None) -> np.ndarray:
        """Reads the bit patterns of n elements, in `to` if that is given."""
        bits = np.empty(n, f"u{BYTES[self.dtype]}") if to is None else raw(to)
        return read_into(bits, self.path, self.start + offset * bits.itemsize)


class Joined:
    """Reads as one tensor, for a stack of experts that is stored in pieces."""

    def __init__(self, pieces: list["Readable"], shape: tuple[int, ...]) -> None:
        self.pieces = pieces
        self.shape = shape
        self.path: Path = pieces[0].path
        self.dtype: str = pieces[0].dtype

    def read(self, offset: int, n: int, to: torch.Tensor | None = None) -> np.ndarray:
        bits = np.empty(n, f"u{BYTES[self.dtype]}") if to is None else raw(to)
        size = math.prod(self.pieces[0].shape)
        for i in range(offset // size, math.ceil((offset + n) / size)):
            start, end = max(offset, i * size), min(offset + n, (i + 1) * size)
            self.pieces[i].read(start - i * size, end - start, torch.from_numpy(bits[start - offset : end - offset]))
        return bits


class Computed(NamedTuple):
    """Reads as a stored fp32 tensor, for matrices that are decoded or multiplied out as they are needed."""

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
            piece = self.rows(matrix, first, end).reshape(-1)[column : column + n - done]
            values[done : done + len(piece)] = piece
            done += len(piece)
        return values.view(np.uint32)


Readable = Stored | Joined | Computed
Tensors = dict[str, Readable]


def blocks(tensor: Readable) -> list[tuple[int, int]]:
    """Lists the offsets and lengths to read all of a tensor in."""
    n = math.prod(tensor.shape)
    return [(offset, min(AT_ONCE, n - offset)) for offset in range(0, n, AT_ONCE)]


def as_float32(bits: np.ndarray, dtype: str) -> np.ndarray:
    if dtype == "BF16":
        return (bits.astype(np.uint32) << 16).view(np.float32)
    if bits.itemsize == 1:  # a scale that is stored as a power of two
        return TABLES["powers"].numpy()[bits]
    return bits.view(f"f{bits.itemsize}").astype(np.float32, copy=False)


def values_of(tensor: Readable) -> np.ndarray:
    """Reads all of a small tensor, in fp32."""
    return as_float32(tensor.read(0, math.prod(tensor.shape)), tensor.dtype).reshape(tensor.shape)


def in_memory(origin: Readable, matrix: np.ndarray) -> Computed:
    return Computed(origin.path, matrix.shape, lambda _, first, end: matrix[first:end])


def dtype_of(plane: torch.Tensor) -> str:
    return "F32" if plane.dtype == torch.float32 else "BF16"


def nbytes(dtype: str, shape: tuple[int, ...]) -> int:
    return BYTES[dtype] * math.prod(shape)


def whole_pages_first(tensors: Header) -> Header:
    """Each tensor of whole pages then starts on a page, so it moves to and from the disk directly."""
    return dict(sorted(tensors.items(), key=lambda item: nbytes(*item[1]) % mmap.PAGESIZE > 0))


def header(tensors: Header) -> bytes:
    """Returns the start of a file that holds these tensors, in this order."""
    table: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, (dtype, shape) in tensors.items():
        start, end = end, end + nbytes(dtype, shape)
        table[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(table).encode()
    text += b" " * (-(len(text) + 8) % mmap.PAGESIZE)  # the data starts on a page
    return len(text).to_bytes(8, "little") + text


def entries(path: Path, head: bytes) -> dict[str, Stored]:
    """Lists the tensors of the file that starts with `head`."""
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


def expect(stored: Mapping[str, Readable], where: object, name: str, shape: tuple, dtypes: tuple[str, ...]) -> None:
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


def same(a: Readable, b: Readable) -> bool:
    if (a.dtype, a.shape) != (b.dtype, b.shape) or a.dtype not in BYTES:
        return False
    return all(np.array_equal(a.read(*block), b.read(*block)) for block in blocks(a))
