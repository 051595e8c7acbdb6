"""Where the source files lie, and which of them may import which."""

import ast
from importlib.util import resolve_name

from helpers import ROOT

ROWS = [  # each entry imports only from the rows below its own
    "bench",
    "benchmarks",
    "train sample",
    "runs",
    "plan",
    "stream checkpoint configure",
    "cpu_adam data zoo",
    "model engine",
    "layers",
    "common",
]
DEPTH = {entry: depth for depth, row in enumerate(ROWS) for entry in row.split()}


def source_files():
    files = list(ROOT.glob("*.py"))
    for folder in {path.parent for path in ROOT.glob("*/*.py")}:
        if folder.name != "tests" and not folder.name.startswith((".", "out")):
            files += folder.glob("*.py" if folder.name == "data" else "**/*.py")  # data's folders are data sets
    return sorted(files)


def entry_of(path):
    return path.relative_to(ROOT).parts[0].removesuffix(".py")


def imports_of(path):
    """The dotted names of what the file takes from our own code, be it by `import` or as `module.name`."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    package = ".".join(path.relative_to(ROOT).parent.parts)
    found = []  # of (the name in this file, the dotted name)
    for node in nodes:
        if isinstance(node, ast.Import):
            found += [(alias.asname or alias.name, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            found += [(alias.asname or alias.name, f"{module}.{alias.name}") for alias in node.names]
    ours = [(local, name) for local, name in found if name.partition(".")[0] in DEPTH]
    modules = {local: name for local, name in ours if (ROOT / f"{name.replace('.', '/')}.py").is_file()}
    used = [node for node in nodes if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") in modules]
    return {name for _, name in ours} | {f"{modules[node.value.id]}.{node.attr}" for node in used}


def test_imports_run_one_way():
    assert {entry_of(path) for path in source_files()} == DEPTH.keys()
    wrong = [
        (path, name)
        for path in source_files()
        for name in imports_of(path)
        if (other := name.partition(".")[0]) != entry_of(path) and DEPTH[other] <= DEPTH[entry_of(path)]
    ]
    assert wrong == []


def test_the_top_level_has_only_these_source_files():
    found = {path.name for path in ROOT.iterdir() if path.suffix in (".py", ".cpp")}
    assert found == {"model.py", "stream.py", "cpu_adam.cpp", "cpu_adam.py", "train.py", "sample.py", "bench.py"}


def test_no_file_has_a_private_name():
    assert [path for path in source_files() if path.name.startswith("_") and path.name != "__init__.py"] == []


def test_no_file_takes_a_private_name_from_another():
    taken = [(path, name) for path in source_files() for name in imports_of(path)]
    assert [(path, name) for path, name in taken if "._" in name and not name.endswith("__")] == []
