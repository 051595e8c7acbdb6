"""Output that cannot fail. A closed pipe, a lost terminal or a full disk under stdout is no reason to lose a model."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO


class _Forgiving:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.reader_left = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._errors_ignored():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._errors_ignored():
            self._stream.flush()

    def release(self) -> None:
        try:
            self._stream.flush()
        except OSError:  # Python would try once more as it exits, and fail the run for it
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())

    @contextlib.contextmanager
    def _errors_ignored(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.reader_left |= isinstance(error, BrokenPipeError)


@contextlib.contextmanager
def forgiving_output() -> Iterator[None]:
    out = _Forgiving(sys.stdout)
    err = _Forgiving(sys.stderr)
    try:
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            yield
    finally:
        out.release()
        err.release()


def reader_left() -> bool:
    """Whether stdout is a pipe that nobody reads any more, as after `| head`."""
    return getattr(sys.stdout, "reader_left", False)
