"""Measures nanomega, on train.py's own step and settings. `python bench.py --help` lists the modes."""

from common.errors import Refusal, quit_on_ctrl_c, run_command
from common.host import _spin_briefly

if __name__ == "__main__":
    quit_on_ctrl_c()
    _spin_briefly()

import json
from pathlib import Path

from benchmarks import (
    adam,
    calibration,
    families,
    gpu_check,
    gradcheck,
    machines,
    memory,
    models,
    packed,
    predict,
    preparation,
    step,
    storage,
)
from benchmarks.options import Options
from configure import settings
from engine.ranks import Ranks

_MODES = {
    "sweep": step.sweep,
    "adam": adam.run,
    "predict": predict.run,
    "models": models.run,
    "machines": machines.run,
    "calibration": calibration.run,
    "plan": memory.check_plan,
    "memory": memory.run,
    "disk": storage.run,
    "packed": packed.run,
    "families": families.run,
    "data": preparation.run,
    "gpu-check": gpu_check.run,
}


def main(argv: list[str]) -> None:
    if argv[:1] == ["gradcheck"]:
        return gradcheck.main(argv[1:])
    mode = argv.pop(0) if argv and argv[0] in _MODES else ""
    if mode == "plan":  # which needs no device
        argv = ["--dry_run=True", *argv]
    o, _ = settings.read(argv, Options)
    if Ranks().size > 1:
        raise Refusal("bench.py measures one process; under torchrun, read tokens/s from train.py")
    for path in filter(None, (o.json, o.trace, o.plot)):
        if not Path(path).parent.is_dir():
            raise Refusal(f"there is no folder to write {path} in")
    figures = _MODES.get(mode, step.run)(o)
    if o.json:
        Path(o.json).write_text(json.dumps(figures, indent=1))


if __name__ == "__main__":
    run_command(main)
