"""Checksums that add up: a tensor's is the sum of its pieces', so threads and ranks may cut it as they like.

It is the sum of the tensor's 64-bit words, each times an odd number that depends on which stretch of the tensor it
lies in. So a flipped bit always shows, and a zeroed or misplaced block all but always. It is no guard against malice.
"""

import threading
from collections import Counter

import numpy as np

from engine.ranks import Ranks

_STRETCH = 512  # words: a disk's block
_ODD = np.uint64(0x9E3779B97F4A7C15)


def _of_piece(bits: np.ndarray, offset: int) -> int:
    """The piece begins on a word, and only a tensor's last may end inside one."""
    data = bits.view(np.uint8)
    words = np.pad(data, (0, -len(data) % 8)).view(np.uint64) if len(data) % 8 else data.view(np.uint64)
    first, skipped = divmod(offset * bits.itemsize // 8, _STRETCH)
    sums = np.add.reduceat(words, np.arange(-skipped, len(words), _STRETCH).clip(min=0))
    scrambled = np.arange(first + 1, first + 1 + len(sums), dtype=np.uint64) * _ODD
    factors = (scrambled ^ (scrambled >> np.uint64(32))) * _ODD | np.uint64(1)
    return int((sums * factors).sum())


class Tally:
    def __init__(self) -> None:
        self._sums: Counter[str] = Counter()
        self._lock = threading.Lock()

    def add(self, name: str, bits: np.ndarray, offset: int) -> None:
        value = _of_piece(bits, offset)
        with self._lock:
            self._sums[name] += value

    def totals(self, ranks: Ranks | None = None) -> dict[str, str]:
        """Sums the pieces that this rank has seen, or with `ranks` those of every rank, which must all call this."""
        sums: Counter[str] = Counter()
        for rank_sums in ranks.agree(self._sums) if ranks else [self._sums]:
            sums.update(rank_sums)
        return {name: f"{sums[name] % 2**64:016x}" for name in sorted(sums)}
