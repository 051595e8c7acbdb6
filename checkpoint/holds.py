"""What keeps a checkpoint from being removed: a process that is reading it, or a run that depends on it.

A reader holds a shared lock, which the system drops if it dies. A run leaves a note in the folder of its adapters'
base, its reference or its teacher. Only the user removes a note, as a moved run looks just like a deleted one.
"""

import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path

from engine.disk import sync

_LOCKED = "generation_config.json"  # every checkpoint has one; a lock on a folder would not reach across a network
_NOTE = "needed-by-{}.txt"


def while_reading(path: Path, stack: contextlib.ExitStack) -> Path:
    """Returns the folder that `path` leads to, which stays whole until `stack` closes."""
    while True:
        folder = path.resolve()
        with contextlib.suppress(OSError):  # it is no checkpoint, or its file system has no locks
            fcntl.flock(stack.enter_context(open(folder / _LOCKED, "rb")), fcntl.LOCK_SH)  # noqa: SIM115
        if path.resolve() == folder:  # a checkpoint is removed only after its link has moved on
            return folder


@contextlib.contextmanager
def readers_kept_out(folder: Path) -> Iterator[bool]:
    """Yields False if a reader is in already."""
    with contextlib.ExitStack() as stack:
        alone = True
        try:
            fcntl.flock(stack.enter_context(open(folder / _LOCKED, "r+b")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            alone = not isinstance(error, BlockingIOError)
        yield alone


def leave_note(base: Path, run: str, out_dir: Path) -> None:
    note = base / _NOTE.format(run)
    note.write_text(f"{out_dir.resolve()}\n", errors="surrogateescape")
    sync(note)
    sync(base)


def notes(folder: Path) -> dict[Path, str]:
    """Maps each note to the out_dir that it names."""
    return {note: note.read_text(errors="replace").strip() for note in sorted(folder.glob(_NOTE.format("*")))}
