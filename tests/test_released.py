"""Programs keep working: each name in tests/stored/interface.json is still there, and takes the same calls."""

import functools
import importlib
import inspect
import json
from pathlib import Path

import pytest
from helpers import ROOT, finish, start

RELEASED = json.loads((ROOT / "tests/stored/interface.json").read_text())
ALONE = """
import importlib, os, sys
import numpy, torch, tqdm  # once, and not in every child
sys.path.insert(0, sys.argv[1])
for name in sys.argv[2:]:
    if not os.fork():
        importlib.import_module(name)
        os._exit(0)
    assert not os.wait()[1], name
"""


@pytest.mark.slow
def test_each_module_imports_on_its_own():
    (script := Path("alone.py").absolute()).write_text(ALONE)
    code, _, err = finish(start(script, ROOT, *RELEASED))
    assert code == 0, err


def check_signature(found, released):
    """Both the shortest and the longest released call still bind, by position and by name."""
    signature = inspect.signature(found)
    positional, _, keywords = (part.split() for part in released.partition("*"))
    if "self" in signature.parameters:
        positional.insert(0, "self")
    names = [word.rstrip("=") for word in positional]
    assert list(signature.parameters)[: len(names)] == names
    bind = (
        signature.bind_partial if released.startswith("*") and inspect.isclass(found) else signature.bind
    )  # its base has the rest
    bind(*names, **{word.rstrip("="): None for word in keywords})
    bind(**{word: None for word in positional + keywords if not word.endswith("=")})


@pytest.mark.parametrize("module", RELEASED)
def test_public_names_and_signatures_stand(module):
    for name, released in RELEASED[module].items():
        found = functools.reduce(getattr, name.split("."), importlib.import_module(module))
        if released is not None:
            check_signature(found, released)


@pytest.mark.parametrize("changed", [lambda a: 0, lambda b, a=0: 0, lambda a, b: 0, lambda a, b=0, *, c: 0])
def test_a_changed_signature_is_caught(changed):
    check_signature(lambda a, b=0, c=0: 0, "a b=")
    with pytest.raises((AssertionError, TypeError)):
        check_signature(changed, "a b=")
