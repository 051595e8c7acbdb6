"""Checksums that add up: a tensor's is the sum of its pieces', so threads and ranks may cut it as they like.

Pieces begin on a row of 128 elements. Each row's 64-bit words are summed, and that sum is scrambled with the row's
number. So a flipped bit always shows, and a zeroed or misplaced block all but always. It is no guard against malice.
"""

import hashlib
import json
import threading
from collections import Counter
from typing import Any

import numpy as np

from ranks import Ranks

_ROW = 128
_ODD = np.uint64(0x9E3779B97F4A7C15)


def _of_piece(bits: np.ndarray, offset: int) -> int:
    whole = len(bits) // _ROW * _ROW
    if whole < len(bits):
        last_row = np.pad(bits[whole:], (0, whole + _ROW - len(bits)))
        return _of_piece(bits[:whole], offset) + _of_piece(last_row, offset + whole)
    words = bits.view(np.uint64).reshape(-1, _ROW * bits.itemsize // 8)
    numbers = np.arange(len(words), dtype=np.uint64) + np.uint64(offset // _ROW + 1)
    rows = (np.einsum("ij->i", words) + numbers * _ODD) * _ODD  # einsum sums short rows faster than `sum` does
    return int(((rows ^ (rows >> np.uint64(32))) * _ODD).sum())


class Tally:
    """The checksums of the pieces that this rank has seen."""

    def __init__(self) -> None:
        self._sums: Counter[str] = Counter()
        self._lock = threading.Lock()

    def add(self, name: str, bits: np.ndarray, offset: int) -> None:
        value = _of_piece(bits, offset)
        with self._lock:
            self._sums[name] += value

    def totals(self, ranks: Ranks) -> dict[str, str]:
        """Each tensor's checksum. Every rank must call this."""
        sums: Counter[str] = Counter()
        for theirs in ranks.agree(self._sums):
            sums.update(theirs)
        return {name: f"{sums[name] % 2**64:016x}" for name in sorted(sums)}


def of_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def of_record(record: dict[str, Any]) -> str:
    """Of a JSON object, but for the key that holds this checksum."""
    return of_bytes(json.dumps(record | {"checksum": None}, sort_keys=True).encode())
