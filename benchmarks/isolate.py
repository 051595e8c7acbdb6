"""Runs a measurement in a process of its own, so that its memory peak is its own and a crash ends nothing else."""

import contextlib
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from common import host
from common.errors import Refusal


class Failed(Refusal):
    pass


def _serve(pipe: Connection, job: Callable[..., Any], args: tuple) -> None:
    host.volunteer_for_the_oom_killer()
    try:
        result = job(*args)
        for value in result if isinstance(result, Iterator) else [result]:
            pipe.send(value)
            if not pipe.recv():
                break
        getattr(result, "close", lambda: None)()
    except (EOFError, KeyboardInterrupt):  # the parent has gone, or is going
        pass
    except Exception as error:
        text = f"{type(error).__name__}: {error}"
        short = any(words in text.lower() for words in ("memoryerror", "out of memory", "allocate memory"))
        pipe.send(Failed("out of memory" if short else str(error) if isinstance(error, Refusal) else text[:400]))


class Isolated:
    """`job(*args)` in a new process. If it is a generator, it runs one `yield` further at each `next`."""

    def __init__(self, job: Callable[..., Any], *args: Any) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process, self._waiting = context.Process(target=_serve, args=(theirs, job, args)), False
        self._process.start()
        theirs.close()

    def next(self, seconds: float | None = None) -> Any:
        try:
            if self._waiting:
                self._pipe.send(True)
            self._waiting = False
            if not self._pipe.poll(seconds):
                raise Failed(f"no result within {seconds:.0f} s")
            value = self._pipe.recv()
        except (EOFError, OSError):
            self._process.join()
            code = self._process.exitcode
            raise Failed("out of memory" if code == -signal.SIGKILL else f"ended with exit code {code}") from None
        if isinstance(value, Failed):
            raise value
        self._waiting = True
        return value

    def close(self) -> None:
        if self._waiting:
            with contextlib.suppress(OSError):
                self._pipe.send(False)
            self._process.join(120)
        if self._process.pid and self._process.is_alive():
            _kill_with_descendants(self._process.pid)
        self._process.join()


def _kill_with_descendants(pid: int) -> None:
    """A contestant that outlived its part would hold on to the GPU. Process groups would miss torchrun's workers."""
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGSTOP)  # so that it starts no more
        for path in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError):  # that process has ended
                parent = path.read_text().rpartition(")")[2].split()[1]
                if int(parent) == pid:
                    _kill_with_descendants(int(path.parent.name))
        os.kill(pid, signal.SIGKILL)


def isolated(job: Callable[..., Any], *args: Any, seconds: float | None = None) -> Any:
    with contextlib.closing(Isolated(job, *args)) as process:
        return process.next(seconds)


def reset_peak() -> int:
    """Start a new peak of this process's RAM, and return what it holds now."""
    with contextlib.suppress(OSError), open("/proc/self/clear_refs", "w") as file:  # under gVisor the old peak stays
        file.write("5")
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
