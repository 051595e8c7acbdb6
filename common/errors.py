"""How a command speaks. Bad input ends it with one message that names the cause, and no traceback.

A run's output cannot fail: a closed pipe, a lost terminal or a full disk under stdout is no reason to lose a model.
"""

import contextlib
import difflib
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TextIO

from tqdm import tqdm


class Refusal(Exception):
    """Something that the user can put right. The message says what, and how."""


def nearest(name: str, known: Iterable[str]) -> str:
    """Returns a hint that ends a message about an unknown name."""
    close = difflib.get_close_matches(name, list(known), n=1, cutoff=0.5)
    return f"; did you mean {close[0]}?" if close else ""


def end_at_the_caller_of(error: BaseException, *functions: str) -> None:
    """Cuts the traceback short where it enters one of those functions, which only passed a mistake on."""
    entry = error.__traceback__
    while entry and entry.tb_next:
        if entry.tb_next.tb_frame.f_code.co_name in functions:
            entry.tb_next = None
        entry = entry.tb_next


def say(text: str) -> None:
    """Prints above any progress bar. Of a job's ranks, only the first speaks."""
    if not int(os.environ.get("RANK", 0)):
        tqdm.write(text, sys.stdout)


def warn(text: str, every_rank: bool = False) -> None:
    if every_rank or not int(os.environ.get("RANK", 0)):
        tqdm.write(f"warning: {text}", sys.stderr)


def quit_on_ctrl_c() -> None:
    """Scripts call this first, as an interrupt inside torch's slow import would end in a traceback or a crash."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _quit)


def _quit(*_: object) -> None:
    os.write(2, b"interrupted\n")
    os._exit(130)


def run_command(main: Callable[[list[str]], object]) -> None:
    for stream in (sys.stdout, sys.stderr):  # any text can be shown, in any locale, and at once through a pipe
        stream.reconfigure(errors="backslashreplace", line_buffering=True)  # type: ignore[union-attr]
    try:
        if signal.getsignal(signal.SIGINT) is _quit:  # from here on, there are things to clean up
            signal.signal(signal.SIGINT, signal.default_int_handler)
        main(sys.argv[1:])
    except (Refusal, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        sys.exit(130)


class _Forgiving:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.reader_left = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._attempt(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def release(self) -> None:
        try:
            self._stream.flush()
        except OSError:  # Python would try once more as it exits, and fail the run for it
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())

    def _attempt(self, call: Callable[..., object], *arguments: str) -> None:
        try:
            call(*arguments)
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
