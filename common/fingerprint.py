"""Finds a base or a data set that a checkpoint names by its path, after their folder has been moved or copied."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO


def candidates(recorded: str, near: Path) -> list[Path]:
    """Each ending of the recorded path, under each folder above `near`: the nearest first, the path itself last.

    So a copy finds its own neighbours before the original's. The caller tells the right one by its content.
    """
    parts = Path(recorded).parts[1:] if Path(recorded).is_absolute() else Path(recorded).parts
    endings = [Path(*parts[i:]) for i in range(len(parts))]
    found = [folder / ending for folder in near.resolve().parents for ending in endings]
    return [*(path for path in found if path != Path(recorded)), Path(recorded).expanduser()]


def fingerprint(files: Iterable[BinaryIO], stretch: int, stretches: int) -> str:
    """Tells content from other content: by all of a small file, and by stretches spread over a large one."""
    digest = hashlib.sha256()
    for file in files:
        size = os.fstat(file.fileno()).st_size
        digest.update(size.to_bytes(8, "little"))
        for start in (*range(0, size, max(stretch, size // stretches)), max(0, size - stretch)):
            digest.update(os.pread(file.fileno(), stretch, start))
    return digest.hexdigest()[:16]


def model_fingerprint(folder: Path) -> str | None:
    """Of a model's or an adapter's folder, in a moment whatever its size. None if there is none."""

    def opened(paths: list[Path]) -> Iterable[BinaryIO]:
        for path in paths:
            with open(path, "rb") as file:
                yield file

    try:
        weights = sorted(folder.glob("*.safetensors"))
        return fingerprint(opened([*folder.glob("config.json"), *weights]), 1 << 16, 32) if weights else None
    except OSError:
        return None
