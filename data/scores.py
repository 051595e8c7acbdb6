"""What a reference or a teacher has made of a data set's rows. It lies in DATA/scores/KEY/, for later runs too.

    about.json    the format version, and the model, data and settings that KEY is a hash of
    scores.bin    for each row that has been scored, float32 values for each of its targets
    index.bin     three int64 for each such row: a hash of its tokens, where its scores start, and their CRC-32

Both are only appended to, the scores first, so a kill loses no more than the pass that was under way.
"""

import contextlib
import hashlib
import os
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from checkpoint import checksums
from common import host, hub
from common.errors import Refusal

FORMAT = 1
Row = tuple[np.ndarray, np.ndarray]  # inputs and targets
_ENTRY = 24  # bytes


def _hash(row: Row) -> int:
    return int.from_bytes(hashlib.blake2b(row[0].tobytes() + row[1].tobytes(), digest_size=7).digest(), "little")


class Scores:
    """`width` values for each target."""

    def __init__(self, data: Path, about: dict[str, Any], width: int) -> None:
        self._about, self._width = about | {"format": FORMAT}, width
        key = checksums.of_record(self._about)
        writable = os.access(data, os.W_OK) or (data / "scores" / key).exists()
        self.folder = (data if writable else host.cache_dir()) / "scores" / key
        self._fd: int | None = None
        self.refresh()

    def refresh(self) -> None:
        """Reads the index again, as another process may have added to it."""
        path = self.folder / "index.bin"
        entries = path.read_bytes() if path.exists() else b""
        if entries and not self._is_as_described():
            raise self._refusal("belong to another model or other data, by their about.json")
        if self._fd is None and (self.folder / "scores.bin").exists():  # held open, so that removing it ends no run
            self._fd = os.open(self.folder / "scores.bin", os.O_RDONLY)
            weakref.finalize(self, os.close, self._fd)
        index = np.frombuffer(entries[: len(entries) // _ENTRY * _ENTRY], np.int64).reshape(-1, 3)
        self._hashes, self._starts, self._sums = np.ascontiguousarray(index[index[:, 0].argsort(kind="stable")].T)

    def _is_as_described(self) -> bool:
        with contextlib.suppress(Refusal):
            return hub.read_json(self.folder / "about.json") == self._about
        return False

    def _refusal(self, fault: str) -> Refusal:
        return Refusal(f"the scores in {self.folder} {fault}; remove that folder, and they are made anew")

    def _place(self, row: Row) -> int | None:
        place = int(self._hashes.searchsorted(key := _hash(row)))
        return place if place < len(self._hashes) and self._hashes[place] == key else None

    def __contains__(self, row: Row) -> bool:
        return self._place(row) is not None

    def __getitem__(self, row: Row) -> np.ndarray:
        """(T, width), and 0 where there is no target."""
        place, trained, data = self._place(row), row[1] >= 0, b""
        if place is not None and self._fd is not None:
            data = os.pread(self._fd, 4 * self._width * int(trained.sum()), self._starts[place])
        if place is None or not data or zlib.crc32(data) != self._sums[place]:
            raise self._refusal("are damaged")
        scores = np.zeros((len(trained), self._width), np.float32)
        scores[trained] = np.frombuffer(data, np.float32).reshape(-1, self._width)
        return scores

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        with host.locked(self.folder / ".lock", "", wait=True):
            yield

    def add(self, scored: list[tuple[Row, np.ndarray]]) -> None:
        """Under the lock. Of two entries for one row, the first counts."""
        if not self._is_as_described():
            (self.folder / "about.json").write_bytes(hub.to_json(self._about))
        entries = []
        with open(self.folder / "scores.bin", "ab") as file:
            for row, scores in scored:
                data = scores[row[1] >= 0].tobytes()
                entries.append((_hash(row), file.tell(), zlib.crc32(data)))
                file.write(data)
            file.flush()
            os.fsync(file.fileno())
        with open(self.folder / "index.bin", "ab") as file:
            file.truncate(file.tell() // _ENTRY * _ENTRY)
            file.write(np.array(entries, np.int64).tobytes())
