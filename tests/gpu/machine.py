"""What the tests in this folder share: the sizes that suit this machine, and running a script on it.

Without a GPU the same tests run in a small form on the CPU, which says nothing about CUDA.
"""

import contextlib
import io
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import torch
from helpers import ROOT

from common import host

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
GPU_GB = torch.cuda.get_device_properties(0).total_memory / 1e9 if ON_GPU else 0
RAM_GB = host.free_memory() / 1e9
CORES = host.cores()
LARGE = GPU_GB > 75 and RAM_GB > 115  # gpt7b.py fits as it is.
WIDTH = 256 if ON_GPU else 32  # The small models are this wide. bfloat16 is slow on most CPUs.

_SECONDS = 300 if LARGE else 900  # A script that takes longer is taken to hang, and must not hold up the other tests.
_running = set()
_cpu_workers = ProcessPoolExecutor(max(1, CORES // 3), multiprocessing.get_context("spawn"))


def run_script(folder, *words, **environment):
    """Runs Python in `folder`, and returns the output. A failure raises, with the end of the output."""
    command = ["timeout", "--kill-after=10", str(_SECONDS), sys.executable, *map(str, words)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])} | environment
    with open(folder / "output.txt", "w+") as output:
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=output, stderr=subprocess.STDOUT)
        _running.add(process)
        try:
            code = process.wait()
        finally:
            process.terminate()  # After Ctrl-C, `timeout` passes this on to the script and its children.
            _running.remove(process)
        output.seek(0)
        text = output.read()
    if code:
        cause = f"gave no result in {_SECONDS} s" if code == 124 else f"ended with exit code {code}"
        raise RuntimeError(f"{' '.join(map(str, words))} {cause}:\n{text[-3000:]}")
    return text


def _quietly(main, folder, argv):
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        main(argv)


def run_main(main, folder, *words):
    """Runs a script's `main` in `folder`. This is for work on the CPU, whose processes can be used again."""
    _cpu_workers.submit(_quietly, main, folder, [*map(str, words)]).result(_SECONDS)


def stop_scripts():
    for process in list(_running):
        process.terminate()


def tensor_errors(got, wanted):
    """Each tensor's error over its norm, or over a floor: some gradients, such as a key bias's, are mostly rounding."""
    assert got.keys() == wanted.keys()
    floor = 1e-3 * max(tensor.norm() for tensor in wanted.values())
    return {name: float((got[name] - tensor).norm() / max(tensor.norm(), floor)) for name, tensor in wanted.items()}
