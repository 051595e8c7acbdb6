"""The installed `nanomega` command. It runs the same scripts as a checkout does, from the folder that holds them."""

import os
import sys
from pathlib import Path

_SCRIPTS = {
    "train": "train.py",
    "prepare": "data/prepare.py",
    "sample": "sample.py",
    "bench": "bench.py",
    "plot": "runs/plot.py",
}


def main() -> None:
    command, *words = sys.argv[1:] or [""]
    if command not in _SCRIPTS:
        asked = command in ("--help", "-h")
        print(f"usage: nanomega {'|'.join(_SCRIPTS)} [--help] ...", file=sys.stdout if asked else sys.stderr)
        sys.exit(0 if asked else 2)
    os.environ.pop("PYTHONSAFEPATH", None)  # the scripts import their neighbours
    # -B: nothing is written beside the installed files, not even bytecode.
    os.execv(sys.executable, [sys.executable, "-B", str(Path(__file__).parent.parent / _SCRIPTS[command]), *words])
