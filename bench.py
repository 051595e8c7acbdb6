"""Measures nanomega, on train.py's own step and settings. `python bench.py --help` lists the modes."""

from common.errors import Refusal, quit_on_ctrl_c, run_command
from common.host import limit_openmp_spinning

if __name__ == "__main__":  # these must come before torch is imported
    quit_on_ctrl_c()
    limit_openmp_spinning()

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks import adam, calibration, gradcheck, memory, predict, rates, step
from benchmarks.options import Options
from checkpoint.folder import open_folder
from common import provenance
from common.options import parse
from configure import settings
from engine.ranks import Ranks
from runs import defaults

MODES = {
    "adam": adam.run,
    "memory": memory.run,
    "rates": rates.run,
    "predict": predict.run,
    "calibration": calibration.run,
}


def main(argv: list[str]) -> None:
    if argv[:1] == ["gradcheck"]:
        return gradcheck.main(argv[1:])
    mode = argv.pop(0) if argv and argv[0] in MODES else ""
    for flag, word in parse(Options, argv):
        if flag is None and not (word.endswith(".py") or "=" in word or Path(word).is_file()):
            modes = ", ".join([*MODES, "gradcheck"])
            raise Refusal(f"{word} is no mode or config file. A mode comes first, and the modes are {modes}")
    options: Any
    options, given = settings.read(argv, Options)
    options = defaults.for_the_job(options, given, open_folder(options.init_from) if options.pretrained else None)
    if Ranks().size > 1:
        raise Refusal("bench.py measures one process; under torchrun, read tokens/s from train.py")
    for path in filter(None, (options.json, options.trace, options.plot)):
        if not Path(path).parent.is_dir():
            raise Refusal(f"there is no folder to write {path} in")
    figures = MODES.get(mode, step.run)(options)
    if options.json:
        record = {"settings": asdict(options), "provenance": provenance.record(options.device)}
        Path(options.json).write_text(json.dumps(figures | record, indent=1))


if __name__ == "__main__":
    run_command(main)
