"""Reads a command line, and the config files that it names, into a dataclass of typed options."""

import ast
import builtins
import contextlib
import dataclasses
import inspect
import math
import os
import sys
import textwrap
import traceback
import types
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from common.errors import Refusal, nearest

_PROJECT = Path(__file__).parent.parent
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_KINDS = {bool: "True or False", int: "a whole number", float: "a finite number", str: "text"}


def option(default: Any, help: str, least: float | None = None, below: float | None = None, **facts: Any) -> Any:
    """Declares a dataclass's field as an option. `facts` are for other code to look up with `facts_of`."""
    return dataclasses.field(default=default, metadata={"help": help, "least": least, "below": below, **facts})


def facts_of(kind: type, fact: str) -> dict[str, Any]:
    """Maps each option that declares the fact to its value."""
    return {field.name: field.metadata[fact] for field in dataclasses.fields(kind) if fact in field.metadata}


def parse(kind: type, argv: list[str]) -> Iterator[tuple[str | None, Any]]:
    """Yields each (option, checked value) in order, and (None, word) for a word that is no option."""
    if {"--help", "-h"} & set(argv):
        print(_help(kind))
        sys.exit(0)
    words = list(argv)
    hints = typing.get_type_hints(kind)
    while words:
        word = words.pop(0)
        if not word.startswith("--"):
            yield None, word
            continue
        name, equals, text = word[2:].partition("=")
        name = name.replace("-", "_")
        if not equals and name in hints:
            if bool in (hints[name], *typing.get_args(hints[name])):
                text = words.pop(0) if words and words[0].lower() in _TRUTH else "True"
            elif words and not words[0].startswith("--"):
                text = words.pop(0)
            else:
                raise Refusal(f"--{name} needs a value")
        yield name, _checked(kind, name, text)


def values(kind: type, argv: list[str]) -> dict[str, Any]:
    """Reads the options of a command that takes nothing else."""
    given = dict(parse(kind, argv))
    if None in given:
        raise Refusal(f"{given[None]!r} is not an option; write --key=value, or see --help")
    return typing.cast(dict[str, Any], given)


def read_config(kind: type, word: str, so_far: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yields a config file's assignments. The file may read the settings so far. Bundled ones work from any folder."""
    path = next((p for p in (Path(word), _PROJECT / word) if p.is_file()), None)
    if path is None:
        bundled = (f"configure/{p.name}" for p in _PROJECT.glob("configure/*.py"))
        hint = f"; did you mean --{word}?" if "=" in word else nearest(word, bundled)
        raise Refusal(f"no config file {word}{hint}")
    names: dict[str, Any] = {"__builtins__": vars(builtins) | so_far, "__file__": str(path)}
    try:
        exec(compile(path.read_bytes(), str(path), "exec"), names)
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        line = lines[-1] if lines else getattr(error, "lineno", 1)
        raise Refusal(f"{word}:{line}: {type(error).__name__}: {error}") from None
    for name, value in names.items():
        if not (name.startswith("_") or inspect.ismodule(value) or callable(value)):
            yield name, _checked(kind, name, value, f"{word}: ")


def _checked(kind: type, name: str, given: Any, where: str = "") -> Any:
    fields = {field.name: field for field in dataclasses.fields(kind)}
    if name not in fields:
        raise Refusal(f"{where}unknown setting {name}{nearest(name, fields)}")
    hint = typing.get_type_hints(kind)[name]
    value: Any = os.fspath(given) if isinstance(given, Path) else given
    if typing.get_origin(hint) in (types.UnionType, typing.Union):
        if value in (None, "None"):
            return None
        hint = typing.get_args(hint)[0]
    if typing.get_origin(hint) is Literal:
        if value not in typing.get_args(hint):
            raise Refusal(f"{where}{name} must be {' or '.join(typing.get_args(hint))}, not {given!r}")
        return value
    if isinstance(value, str) and hint is not str and not where:  # the command line has only text
        value = _TRUTH.get(value.lower()) if hint is bool else _number(value)
    if hint in (int, float) and type(value) in (int, float):
        value = hint(value) if math.isfinite(value) and (hint is float or value == int(value)) else None
    if hint not in _KINDS:  # a fork's own type, such as a tuple
        return value if where else _literal(name, given, hint)
    if type(value) is not hint:
        raise Refusal(f"{where}{name} must be {_KINDS[hint]}, not {given!r}")
    least, below = fields[name].metadata["least"], fields[name].metadata["below"]
    if (least is not None and value < least) or (below is not None and value >= below):
        raise Refusal(f"{where}{name} must be at least {least}{f' and below {below}' if below else ''}, not {given}")
    return value


def _literal(name: str, text: str, hint: Any) -> Any:
    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError):
        raise Refusal(f"{name} must be a Python literal, such as 14,15, not {text!r}") from None
    if (typing.get_origin(hint) or hint) is not tuple:
        return value
    return tuple(value) if isinstance(value, (list, tuple)) else (value,)


def _number(text: str) -> float | None:
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(text)
    return None


def _help(kind: type) -> str:
    rows = [inspect.cleandoc(kind.__doc__ or ""), ""]
    for field in dataclasses.fields(kind):
        if "topic" in field.metadata:
            rows += ["", f"{field.metadata['topic']}:"]
        start = f"  --{field.name}={field.default!r}".ljust(35) + " "
        rows.append(textwrap.fill(field.metadata["help"], 118, initial_indent=start, subsequent_indent=" " * 36))
    return "\n".join(rows)
