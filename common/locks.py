"""Keeps other processes out of a folder, and lets them in again once the holder has died.

That is flock's job. Where a file system lacks it, as some Lustre mounts do, the holder keeps changing the lock's file,
and one that has stood still for a while is taken over. No clocks are compared, so this works between machines.
"""

import contextlib
import errno
import fcntl
import os
import secrets
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from common.errors import Refusal

_BEAT = 2.0  # seconds between a holder's changes
_SILENT_BEATS = 15
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextlib.contextmanager
def locked(path: Path, refusal: str, wait: bool = False) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    while True:
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(open(path, "ab"))
            try:
                fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_ours = _is_at(file, path)  # the last holder may have removed the file
            except OSError as error:
                if not isinstance(error, BlockingIOError) and error.errno not in _NO_FLOCK:
                    raise
                is_ours = error.errno in _NO_FLOCK and _is_abandoned(path) and _take_over(path, stack)
            if is_ours:
                yield
                return
        if not wait:
            raise Refusal(refusal)


def _is_at(file: BinaryIO, path: Path) -> bool:
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as there:
        return os.path.sameopenfile(file.fileno(), there.fileno())
    return False


def _is_abandoned(path: Path) -> bool:
    with contextlib.suppress(FileNotFoundError):
        first = path.read_bytes()
        for _ in range(_SILENT_BEATS if first else 0):
            time.sleep(_BEAT)
            if (now := path.read_bytes()) != first:
                return not now
    return True


def _take_over(path: Path, stack: contextlib.ExitStack) -> bool:
    """The file is a new one, so a holder that was only stalled sees that it has lost the lock."""
    new = path.with_name(f"{path.name}-{secrets.token_hex(8)}")
    file = stack.enter_context(open(new, "xb", buffering=0))  # noqa: SIM115
    released = threading.Event()

    def change() -> None:
        with contextlib.suppress(OSError):
            os.pwrite(file.fileno(), secrets.token_hex(8).encode(), 0)
            os.fsync(file.fileno())

    def keep_changing() -> None:
        while not released.wait(_BEAT):
            change()

    change()
    new.replace(path)
    thread = threading.Thread(target=keep_changing, daemon=True)
    thread.start()
    stack.callback(file.truncate, 0)
    stack.callback(thread.join)
    stack.callback(released.set)
    time.sleep(_BEAT)  # of two that take over at once, the later one wins
    return _is_at(file, path)
