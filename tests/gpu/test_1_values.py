"""Whether the GPU computes the right values. Compiling takes most of the time, so the cases run side by side."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import corpus
import parity
import pytest
import real_runs
import torch
from helpers import ROOT, log
from machine import CORES, GPU_GB, LARGE, ON_GPU, RAM_GB, run_main, run_script, stop_scripts

import train

pytestmark = pytest.mark.slow

# Each case plans for its own share of the GPU, as what is free depends on the other cases.
SHARE_GB = 3
WIDE_SHARE_GB = 24 if LARGE else 12
RAM_SHARE_GB = 6
AT_ONCE = max(1, int(min(CORES, RAM_GB / RAM_SHARE_GB, 1 + (GPU_GB - WIDE_SHARE_GB) / SHARE_GB if ON_GPU else CORES)))


def share_of_the_gpu(name):
    return [f"--gpu_memory_gb={WIDE_SHARE_GB if name == 'wide' else SHARE_GB}"] if ON_GPU else []


def against_the_resident_model(name, folder):
    return run_script(folder, parity.__file__, name, *share_of_the_gpu(name))


def against_the_cpu(name, folder):
    return real_runs.compare(name, folder, *share_of_the_gpu(name))


def two_ranks_against_one(folder):
    """They run on two GPUs if there are two, and else on the CPU."""
    device = "cuda" if torch.cuda.device_count() > 1 else "cpu"
    words = [*real_runs.USUAL, *real_runs.DENSE, corpus.documents(folder), f"--device={device}"]
    words += ["--dtype=float32", "--compile=False", "--save=False"]
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc_per_node=2"]
    run_main(train.main, folder, *words, "--out_dir=one", "--device=cpu")
    run_script(folder, *torchrun, ROOT / "train.py", *words, "--out_dir=two")
    assert log(folder / "two", "loss") == pytest.approx(log(folder / "one", "loss"), abs=1e-4)
    return f"two ranks on {device} have the losses of one on the CPU"


CASES = {f"parity-{name}": partial(against_the_resident_model, name) for name in parity.CASES}
CASES |= {f"train-{name}": partial(against_the_cpu, name) for name in real_runs.CASES}
CASES["two_ranks"] = two_ranks_against_one


def run_and_print(case, folder):
    """pytest shows a failure only at its end, which a run with a time limit may not reach."""
    try:
        report = CASES[case](folder)
    except Exception as error:
        print(f"\n== {case}: FAILED\n{error}", flush=True)
        raise
    print(f"\n== {case}: ok\n{report.strip()}", flush=True)


@pytest.fixture(scope="module")
def started(request, tmp_path_factory):
    """The futures of the selected cases. A worker of pytest-xdist cannot know its cases, so it starts none ahead."""
    selected = [item.callspec.params["case"] for item in request.session.items if item.function is test_values]
    if "PYTEST_XDIST_WORKER" in os.environ:
        selected = []
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(AT_ONCE) as pool:
        patch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")  # Otherwise each case starts a compiler for every core.
        yield {case: pool.submit(run_and_print, case, tmp_path_factory.mktemp(case)) for case in selected}
        pool.shutdown(wait=False, cancel_futures=True)
        stop_scripts()


@pytest.mark.parametrize("case", CASES)
def test_values(case, started, tmp_path):
    if case in started:
        started[case].result()
    else:
        run_and_print(case, tmp_path)
