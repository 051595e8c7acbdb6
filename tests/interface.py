"""Prints a checkout's public names and signatures, which a release adds to tests/stored/interface.json:

python tests/interface.py CHECKOUT
"""

import ast
import json
import sys
from pathlib import Path


def _parameters(function):
    """In order, as `name`, `name=` where there is a default, and `*` before those that are keywords alone."""
    a = function.args
    positional = [*a.posonlyargs, *a.args]
    names = [p.arg + "=" * (i >= len(positional) - len(a.defaults)) for i, p in enumerate(positional)]
    if a.kwonlyargs:
        names += ["*", *(p.arg + "=" * bool(default) for p, default in zip(a.kwonlyargs, a.kw_defaults))]
    return " ".join(name for name in names if name != "self")


def _public(body, prefix=""):
    for node in body:
        if isinstance(node, ast.FunctionDef) and (node.name == "__init__" or not node.name.startswith("_")):
            is_property = any(getattr(d, "id", "") == "property" for d in node.decorator_list)
            yield prefix + node.name, None if is_property else _parameters(node)
        elif isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
            fields = [f.target.id + "=" * bool(f.value) for f in node.body if isinstance(f, ast.AnnAssign)]
            inherits_fields = any(getattr(base, "id", "NamedTuple") != "NamedTuple" for base in node.bases)
            yield node.name, " ".join(["*"] * inherits_fields + fields) if fields else None
            yield from _public(node.body, f"{node.name}.")
        elif isinstance(node, ast.Assign) and not prefix:
            names = (name.id for name in ast.walk(node.targets[0]) if isinstance(name, ast.Name))
            yield from ((name, None) for name in names if not name.startswith("_"))


if __name__ == "__main__":
    root = Path(sys.argv[1])
    paths = [*root.glob("*.py"), *(path for path in root.glob("*/[!_]*.py") if path.parent.name != "tests")]
    modules = {".".join(path.relative_to(root).with_suffix("").parts): path for path in sorted(paths)}
    print(
        json.dumps({name: dict(_public(ast.parse(path.read_text()).body)) for name, path in modules.items()}, indent=1)
    )
