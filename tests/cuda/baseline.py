"""Prints the matrix FLOP that a turn of nanomega and of each resident baseline launches on the null GPU."""

import json
import sys
from pathlib import Path

from null_gpu import counter

sys.path.insert(0, str(Path(__file__).parents[2]))

from benchmarks import step
from benchmarks.options import Options
from configure import settings

options, _ = settings.read([*sys.argv[1:], "--dataset=random"], Options)
launched = {}
for name in ("nanomega", "checkpointed", "resident"):
    turns = step.take_turns(options, name)
    next(turns)  # compiles
    before = counter("matrix_flop")
    next(turns)
    launched[name] = counter("matrix_flop") - before
    turns.close()
print(json.dumps(launched))
