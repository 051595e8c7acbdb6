"""Runs the user's own `convert(record)`, which reads any other shape of record, and suggests one to start from."""

import contextlib
import json
import runpy
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from common.errors import Refusal


def load(path: str) -> Callable[[Any], Any]:
    with _user_code(path):
        convert = runpy.run_path(path).get("convert")
    if not callable(convert):
        raise Refusal(f"{path} defines no function convert(record)")

    @_user_code(path)
    def convert_to_plain_data(record: Any) -> Any:
        return json.loads(json.dumps(convert(record), default=_plain))

    return convert_to_plain_data


def _plain(odd: Any) -> Any:
    """Only a single value, such as a date, becomes text."""
    if hasattr(odd, "tolist"):
        return odd.tolist()
    return list(odd) if isinstance(odd, Iterable) else str(odd)


@contextlib.contextmanager
def _user_code(path: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
        where = f"{path}:{lines[-1]}" if lines else path
        raise Refusal(f"the converter failed at {where}: {type(error).__name__}: {error}") from None


def skeleton(record: Any, pairs: bool) -> str:
    """Returns a converter to start from. It fails until its blanks are filled in."""
    keys = ", ".join(map(repr, list(record)[:30])) if isinstance(record, dict) else "none"
    blanks = ", ".join(
        f'"{key}": FILL_IN' for key in (("prompt", "chosen", "rejected") if pairs else ("prompt", "completion"))
    )
    return (
        "Any shape can be read with --convert=FILE.py. Fill in this one, with text or with lists of messages:\n"
        f"def convert(record):  # its keys are {keys}\n"
        f"    return {{{blanks}}}"
    )
