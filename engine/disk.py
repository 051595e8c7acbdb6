"""Direct I/O, and the scratch file behind `state_dir`, which is read ahead and written behind a window at a time."""

import contextlib
import ctypes
import errno
import fcntl
import mmap
import os
import secrets
import shutil
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from common import host, locks
from common.errors import Refusal
from engine.device import host_empty

WINDOW = 1 << 23  # parameters in a window
BUFFER_BYTES = 2 * 10 * WINDOW  # one window is updated while the other is written and refilled
_SECTOR = 4096  # direct I/O moves whole sectors
_BOUNCE = 1 << 24  # bytes that a thread keeps for misaligned reads and writes
_Place = list[tuple[int, int]]  # each window's offset in the file, and its bytes
_thread = threading.local()


def move_bytes(call: Callable[..., int], fd: int, data: memoryview, offset: int) -> None:
    """Repeats `os.preadv` or `os.pwritev` until all of `data` has moved."""
    data = data.cast("B")
    while data:
        moved = call(fd, [data], offset)
        if not moved:
            raise OSError(f"a file ends {len(data):,} bytes early")
        data, offset = data[moved:], offset + moved


def whole_sectors(nbytes: int) -> int:
    return -(-nbytes // _SECTOR) * _SECTOR


def bypass_cache(fd: int) -> None:
    """The page cache halves a fast disk's speed, and the state leaves it no room. Some file systems refuse this."""
    with contextlib.suppress(OSError):
        fcntl.fcntl(fd, fcntl.F_SETFL, os.O_DIRECT)


def sync(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)  # the state leaves the page cache no room
    finally:
        os.close(fd)


def _bounce_buffer() -> np.ndarray:
    if not hasattr(_thread, "sectors"):
        _thread.sectors = host_empty(_BOUNCE, torch.uint8).numpy()
    return _thread.sectors


class Output:
    """A file of `size` bytes that threads and ranks write pieces of. It is all on the disk once it is closed.

    It stays open throughout, as a file system over a bucket uploads all of a file whenever it is closed. Whole pages
    bypass the page cache, so no page is ever written in both ways.
    """

    def __init__(self, path: Path, size: int, from_several_machines: bool) -> None:
        # NFS widens a buffered write to whole pages, which would undo another machine's part. O_DSYNC prevents that.
        self._cached = os.open(path, os.O_WRONLY | os.O_CREAT | (os.O_DSYNC if from_several_machines else 0), 0o666)
        self._direct = os.open(path, os.O_WRONLY)
        bypass_cache(self._direct)
        os.ftruncate(self._cached, size)  # a write that lengthens a file would keep all others waiting

    def write(self, values: np.ndarray, start: int) -> None:
        data = values.view(np.uint8)
        if start % mmap.PAGESIZE or len(data) % mmap.PAGESIZE:
            move_bytes(os.pwritev, self._cached, data.data, start)
            os.posix_fadvise(self._cached, start, len(data), os.POSIX_FADV_DONTNEED)  # starts writing back now
            return
        try:
            move_bytes(os.pwritev, self._direct, data.data, start)
        except OSError as error:
            if error.errno != errno.EINVAL:  # which says that the memory is misaligned
                raise
            for done in range(0, len(data), _BOUNCE):
                sectors = _bounce_buffer()[: len(data) - done]
                sectors[:] = data[done : done + _BOUNCE]
                move_bytes(os.pwritev, self._direct, sectors.data, start + done)

    def close(self) -> None:
        try:
            os.fsync(self._cached)
            os.posix_fadvise(self._cached, 0, 0, os.POSIX_FADV_DONTNEED)
        finally:
            os.close(self._direct)
            os.close(self._cached)


def read_into(out: np.ndarray, path: Path, start: int) -> np.ndarray:
    """Fills `out` from any place in a file. What the disk cannot read in place goes by way of whole sectors."""
    data = out.view(np.uint8)
    with open(path, "rb", buffering=0) as file:
        fd = file.fileno()
        bypass_cache(fd)
        with contextlib.suppress(OSError):  # misaligned, most likely; any other fault will show again
            move_bytes(os.preadv, fd, data.data, start)
            return out
        sectors = _bounce_buffer()
        while len(data):
            skip = start % _SECTOR
            size = whole_sectors(skip + len(data))
            n = min(len(data), os.preadv(fd, [sectors[:size].data], start - skip) - skip)
            if n <= 0:
                raise OSError(f"{path} ends {len(data):,} bytes early")
            data[:n] = sectors[skip : skip + n]
            data, start = data[n:], start + n
    return out


def check_state_dir(folder: Path) -> None:
    if (kind := host.file_system(folder)) in host.RAM_BACKED:
        raise Refusal(f"state_dir {folder} is RAM-backed ({kind}), so it would save no memory; name a disk")


def _allocate(fd: int, start: int, end: int) -> None:
    """Where a file system cannot set room aside, the file is only lengthened. posix_fallocate would write all of it."""
    libc = ctypes.CDLL(None, use_errno=True)
    failed = libc.fallocate(fd, 0, ctypes.c_int64(start), ctypes.c_int64(end - start))
    if failed and (code := ctypes.get_errno()) not in (errno.EOPNOTSUPP, errno.ENOSYS):
        raise OSError(code, os.strerror(code))
    os.ftruncate(fd, end)


class Scratch:
    """One process's file in `folder`, which is to hold `nbytes`. It is removed on closing, or by the next run."""

    def __init__(self, folder: Path, nbytes: int) -> None:
        self._path = folder / f"nanomega-{secrets.token_hex(8)}.scratch"
        self._end = 0
        self._lock = contextlib.ExitStack()
        check_state_dir(folder)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for old in folder.glob("nanomega-*.scratch"):
                with contextlib.suppress(Refusal, OSError), locks.locked(old.with_suffix(".lock"), "it has an owner"):
                    _remove(old)
            if (free := shutil.disk_usage(folder).free) < nbytes:
                raise Refusal(f"state_dir {folder} is too full: {nbytes / 1e9:,.1f} GB needed, {free / 1e9:,.1f} free")
            self._lock.enter_context(locks.locked(self._path.with_suffix(".lock"), "the name is taken"))
            self._fd = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        except OSError as error:
            raise Refusal(f"state_dir {folder} cannot be written to: {error.strerror}") from None
        bypass_cache(self._fd)
        self._buffers = host_empty(BUFFER_BYTES, torch.uint8).chunk(2)
        self._disk = ThreadPoolExecutor(1, "disk")  # one queue: a buffer is written out before it is refilled

    def reserve(self, n: int, width: int) -> _Place:
        """Reserves room for n parameters of `width` bytes each, which reads as zeros."""
        place = []
        first = self._end
        for start in range(0, n, WINDOW):
            place.append((self._end, whole_sectors(min(WINDOW, n - start) * width)))
            self._end += place[-1][1]
        try:
            _allocate(self._fd, first, self._end)
        except OSError as error:
            raise Refusal(f"state_dir {self._path.parent} cannot hold the state: {error.strerror}") from None
        return place

    def visit(self, place: _Place, write: bool) -> Iterator[Tensor]:
        def move(call: Callable[..., int], i: int) -> Tensor:
            offset, size = place[i]
            move_bytes(call, self._fd, self._buffers[i % 2][:size].numpy().data, offset)
            return self._buffers[i % 2]

        reads = [self._disk.submit(move, os.preadv, 0)]
        writes = []
        for i in range(len(place)):
            if i + 1 < len(place):
                reads.append(self._disk.submit(move, os.preadv, i + 1))
            yield reads[i].result()
            if write:
                writes.append(self._disk.submit(move, os.pwritev, i))
        for written in writes:
            written.result()

    def close(self) -> None:
        self._disk.shutdown(cancel_futures=True)
        _remove(self._path)
        os.close(self._fd)
        self._lock.close()


def _remove(scratch: Path) -> None:
    for path in (scratch, scratch.with_suffix(".lock")):
        path.unlink(missing_ok=True)
