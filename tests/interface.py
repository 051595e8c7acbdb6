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
    return " ".join(name for name in names if name not in ("self", "cls"))


def _fields(node):
    """Of a dataclass or a NamedTuple, as `_parameters` has them."""
    bases = [ast.unparse(base) for base in node.bases]
    if not node.decorator_list and bases != ["NamedTuple"]:
        return None
    annotated = [f for f in node.body if isinstance(f, ast.AnnAssign) and "ClassVar" not in ast.unparse(f.annotation)]
    fields = ["*" if f.target.id == "_" else f.target.id + "=" * bool(f.value) for f in annotated]
    inherits_fields = bases not in ([], ["NamedTuple"])
    return " ".join(["*"] * inherits_fields + fields) if fields else None


def _public(body, prefix=""):
    for node in body:
        if isinstance(node, ast.FunctionDef) and (node.name == "__init__" or not node.name.startswith("_")):
            decorators = [ast.unparse(decorator) for decorator in node.decorator_list]
            has_no_signature = any(word in d for d in decorators for word in ("property", "setter", "custom_op"))
            yield prefix + node.name, None if has_no_signature else _parameters(node)
        elif isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
            yield node.name, _fields(node)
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
