"""Runs the user's own `convert(record)`, which reads any other shape of record, and suggests one to start from."""

import contextlib
import json
import runpy
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from common.errors import Refusal


def load(path: str) -> Callable[[Any], Any]:
    with _user_code(path):
        convert = runpy.run_path(path).get("convert")
    if not callable(convert):
        raise Refusal(f"{path} defines no function convert(record)")

    @_user_code(path)
    def convert_to_plain_data(record: Any) -> Any:
        text = json.dumps(convert(record), default=lambda odd: odd.tolist() if hasattr(odd, "tolist") else str(odd))
        return json.loads(text)

    return convert_to_plain_data


@contextlib.contextmanager
def _user_code(path: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
        where = f"{path}:{lines[-1]}" if lines else path
        raise Refusal(f"the converter failed at {where}: {type(error).__name__}: {error}") from None


def sketch(record: Any, pairs: bool) -> str:
    """Returns a converter to start from, with the record's own keys."""
    keys = list(record) if isinstance(record, dict) else []
    fields = [f"record[{key!r}]" for key in keys if isinstance(record[key], str)] or ["record"]
    lists = [key for key in keys if isinstance(record[key], list) and record[key] and isinstance(record[key][0], dict)]
    if pairs:
        first, second, third = (fields * 3)[:3]
        body = [f"return {{'prompt': {first}, 'chosen': {second}, 'rejected': {third}}}"]
    elif lists:
        inner = list(dict.fromkeys(key for turn in record[lists[0]] if isinstance(turn, dict) for key in turn)) or ["?"]
        first, second = inner[0], inner[:2][-1]
        turn = f"t | {{'role': t[{first!r}], 'content': t[{second!r}]}} for t in turns"
        if len(str(record[lists[0]][0].get(first))) > 12 or first.lower() in ("human", "user", "question", "prompt"):
            roles = f"(('user', {first!r}), ('assistant', {second!r}))"
            turn = f"{{'role': role, 'content': t[key]}} for t in turns for role, key in {roles}"
        body = [f"turns = record[{lists[0]!r}]  # each has {', '.join(inner[:12])}"]
        body.append(f"return {{'messages': [{turn}]}}")
    else:
        body = [f"return {{'prompt': {fields[0]}, 'completion': {fields[-1]}}}"]
    lines = [f"def convert(record):  # it has {', '.join(keys[:12]) or 'no keys'}", *(f"    {line}" for line in body)]
    return "\n".join(["Any shape can be read with --convert=FILE.py, which might begin as:", *lines])
