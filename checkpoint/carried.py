"""Copies tensors that are not trained, such as a vision tower, into each checkpoint. They are never held in RAM."""

import hashlib
import os
import weakref
from pathlib import Path

from checkpoint.tensors import Stored, Tensors, blocks, nbytes

FILE = "model-carried.safetensors"
_SHARD_BYTES = 5 * 10**9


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


def by_file(carried: Tensors, sharded: bool) -> dict[str, Tensors]:
    files: dict[str, Tensors] = {}
    before = 0
    for name, tensor in carried.items():
        shard = before // _SHARD_BYTES + 1 if sharded else 0
        files.setdefault(f"model-{shard:05}.safetensors" if shard else FILE, {})[name] = tensor
        before += nbytes(tensor.dtype, tensor.shape)
    return files


def write(path: Path, header: bytes, carried: Tensors) -> None:
    with open(path, "wb") as file:
        file.write(header)
        for tensor in carried.values():
            for block in blocks(tensor):
                file.write(tensor.read(*block).data)
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)  # it writes back, and drops what it has
        file.flush()
        os.fsync(file.fileno())


def checksum(path: Path) -> str:
    digest = hashlib.sha256()
    file = Stored(path, 0, "U8", (path.stat().st_size,))
    for block in blocks(file):
        digest.update(file.read(*block).data)
    return digest.hexdigest()[:16]
