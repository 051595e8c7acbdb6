"""Runs a measurement in a process of its own, so that its memory peak is its own and a crash ends nothing else."""

import contextlib
import multiprocessing
import signal
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

from common import host
from common.errors import Refusal


class Failed(Refusal):
    """The measurement's process ended without a result."""


def _serve(pipe: Connection, job: Callable[..., Any], args: tuple) -> None:
    host.volunteer_for_the_oom_killer()
    try:
        result = job(*args)
        for value in result if isinstance(result, Iterator) else [result]:
            pipe.send(value)
            pipe.recv()  # The parent asks for the next value, or closes the pipe.
    except (EOFError, KeyboardInterrupt):
        pass
    except Exception as error:
        message = str(error) if isinstance(error, Refusal) else f"{type(error).__name__}: {error}"[:400]
        if any(words in message.lower() for words in ("memoryerror", "out of memory", "allocate memory")):
            message = "out of memory"
        pipe.send(Failed(message))


class Isolated:
    """`job(*args)` in a new process. A generator runs one `yield` further at each `next`."""

    def __init__(self, job: Callable[..., Any], *args: Any) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, child_pipe = context.Pipe()
        self._paused = False
        self._process = context.Process(target=_serve, args=(child_pipe, job, args))
        self._process.start()
        child_pipe.close()

    def next(self) -> Any:
        try:
            if self._paused:
                self._pipe.send(None)
            self._paused = False
            value = self._pipe.recv()
        except (EOFError, OSError):
            self._process.join()
            code = self._process.exitcode
            raise Failed("out of memory" if code == -signal.SIGKILL else f"ended with exit code {code}") from None
        if isinstance(value, Failed):
            raise value
        self._paused = True
        return value

    def close(self) -> None:
        self._pipe.close()
        self._process.join(120 if self._paused else 0)  # A paused job gets time to clean up.
        self._process.kill()
        self._process.join()


def isolated(job: Callable[..., Any], *args: Any) -> Any:
    with contextlib.closing(Isolated(job, *args)) as process:
        return process.next()
