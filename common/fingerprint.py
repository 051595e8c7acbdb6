"""Hashes that stay the same in every release: seeds, and fingerprints that recognise a model or a data set."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO


def seed_of(*key: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=7).digest(), "little")


def of_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def of_record(record: dict[str, Any]) -> str:
    """Hashes a JSON object, leaving out the key that will hold this hash."""
    return of_bytes(json.dumps(record | {"checksum": None}, sort_keys=True).encode())


def of_files(files: Iterable[BinaryIO], sample_bytes: int, samples: int) -> str:
    """Hashes all of a small file, and samples that are spread over a large one."""
    digest = hashlib.sha256()
    for file in files:
        size = os.fstat(file.fileno()).st_size
        digest.update(size.to_bytes(8, "little"))
        for start in (*range(0, size, max(sample_bytes, size // samples)), max(0, size - sample_bytes)):
            digest.update(os.pread(file.fileno(), sample_bytes, start))
    return digest.hexdigest()[:16]


def of_model(folder: Path) -> str | None:
    """Hashes a model's or an adapter's folder in a moment, whatever its size. Returns None if there is none."""

    def opened(paths: list[Path]) -> Iterator[BinaryIO]:
        for path in paths:
            with open(path, "rb") as file:
                yield file

    try:
        weights = sorted(folder.glob("*.safetensors"))
        return of_files(opened([*folder.glob("config.json"), *weights]), 1 << 16, 32) if weights else None
    except OSError:
        return None


def candidates(recorded: str, near: Path) -> list[Path]:
    """Lists where a recorded path may be after a move or a copy. The caller picks one by its fingerprint.

    Each ending of the path is tried under each folder above `near`, so a copy finds its own neighbours first.
    """
    path = Path(recorded)
    names = path.parts[1:] if path.is_absolute() else path.parts
    moved = [folder.joinpath(*names[i:]) for folder in near.resolve().parents for i in range(len(names))]
    return [*(place for place in moved if place != path), path.expanduser()]
