"""Copies tensors that are not trained, such as a vision tower, into each checkpoint. They are never held in RAM."""

import hashlib
import os
import weakref
from pathlib import Path

from checkpoint.tensors import Stored, Tensors, blocks

FILE = "model-carried.safetensors"


class OpenFiles:
    """Keeps files readable after they are removed, as the checkpoint that a run resumed from will be."""

    def __init__(self) -> None:
        self._paths: dict[Path, Path] = {}

    def hold(self, tensor: Stored) -> Stored:
        if tensor.path not in self._paths:
            fd = os.open(tensor.path, os.O_RDONLY)
            weakref.finalize(self, os.close, fd)
            self._paths[tensor.path] = Path(f"/proc/self/fd/{fd}")
        return tensor._replace(path=self._paths[tensor.path])


def append(carried: Tensors, path: Path) -> None:
    """Appends the tensors to the file that holds their header."""
    with open(path, "ab") as file:
        for tensor in carried.values():
            for block in blocks(tensor):
                file.write(tensor.read(*block).data)
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)  # it writes back, and drops what it has


def checksum(path: Path) -> str:
    digest = hashlib.sha256()
    file = Stored(path, 0, "U8", (path.stat().st_size,))
    for block in blocks(file):
        digest.update(file.read(*block).data)
    return digest.hexdigest()[:16]
