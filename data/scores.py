"""A reference's or a teacher's scores for a data set's sequences. They lie in DATA/scores/KEY/, for later runs too.

    about.json    the format version, and the model, data and settings that KEY is a hash of
    scores.bin    for each sequence that has been scored, float32 values for each of its targets
    index.bin     three int64 for each such sequence: a hash of its tokens, where its scores start, and their CRC-32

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

from common import fingerprint, host, hub, locks
from common.errors import Refusal

FORMAT = 1
Sequence = tuple[np.ndarray, np.ndarray]  # inputs and targets
_ENTRY = 24  # bytes


def _hash(sequence: Sequence) -> int:
    return int.from_bytes(
        hashlib.blake2b(sequence[0].tobytes() + sequence[1].tobytes(), digest_size=7).digest(), "little"
    )


def descriptions(data: Path) -> Iterator[dict[str, Any]]:
    """Yields the about.json of each set of scores that the data set may have."""
    for path in (path for place in (data, host.cache_dir()) for path in sorted(place.glob("scores/*/about.json"))):
        with contextlib.suppress(Refusal):
            yield hub.read_json(path)


class Scores:
    """Holds `width` values for each target. Where the data set is read-only, further scores go to the cache."""

    def __init__(self, data: Path, about: dict[str, Any], width: int, only_reads: bool = False) -> None:
        self._about = about | {"format": FORMAT}
        self._width = width
        self.folder = data / "scores" / fingerprint.of_record(self._about)
        self._earlier: Scores | None = None
        places = (host.existing(self.folder), *self.folder.glob("*"))
        if not (only_reads or all(os.access(place, os.W_OK) for place in places)):
            self._earlier = Scores(data, about, width, only_reads=True)
            self.folder = host.cache_dir() / "scores" / self.folder.name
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

    def _place(self, sequence: Sequence) -> int | None:
        key = _hash(sequence)
        place = int(self._hashes.searchsorted(key))
        return place if place < len(self._hashes) and self._hashes[place] == key else None

    def __contains__(self, sequence: Sequence) -> bool:
        return self._place(sequence) is not None or (self._earlier is not None and sequence in self._earlier)

    def __getitem__(self, sequence: Sequence) -> np.ndarray:
        """Returns (T, width), and 0 where there is no target."""
        if self._earlier is not None and sequence in self._earlier:
            return self._earlier[sequence]
        place = self._place(sequence)
        trained = sequence[1] >= 0
        data = b""
        if place is not None and self._fd is not None:
            data = os.pread(self._fd, 4 * self._width * int(trained.sum()), self._starts[place])
        if place is None or not data or zlib.crc32(data) != self._sums[place]:
            raise self._refusal("are damaged")
        scores = np.zeros((len(trained), self._width), np.float32)
        scores[trained] = np.frombuffer(data, np.float32).reshape(-1, self._width)
        return scores

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        with locks.locked(self.folder / ".lock", "", wait=True):
            yield

    def add(self, scored: list[tuple[Sequence, np.ndarray]]) -> None:
        """The caller must hold the lock. Of two entries for one sequence, the first counts."""
        if not self._is_as_described():
            (self.folder / "about.json").write_bytes(hub.to_json(self._about))
        entries = []
        with open(self.folder / "scores.bin", "ab") as file:
            for sequence, scores in scored:
                data = scores[sequence[1] >= 0].tobytes()
                entries.append((_hash(sequence), file.tell(), zlib.crc32(data)))
                file.write(data)
            file.flush()
            os.fsync(file.fileno())
        with open(self.folder / "index.bin", "ab") as file:
            file.truncate(file.tell() // _ENTRY * _ENTRY)
            file.write(np.array(entries, np.int64).tobytes())
