"""The machine's rates, and then timed runs that have the GPU to themselves. No test asserts anything about time."""

import contextlib
import json
import shutil
import statistics
import subprocess
import threading
import time

import corpus
import pytest
from helpers import ROOT, flags
from machine import DEVICE, LARGE, ON_GPU, run_script

pytestmark = pytest.mark.slow

RUNS = {  # These fit in 80 GB on the GPU and 115 GB of RAM.
    "gpt7b": ["configure/gpt7b.py"],
    "gpt120b_three_layers": ["configure/gpt120b.py", "--n_layer=3"],
    "conversations": ["configure/gpt7b.py", *flags(n_layer=8, block_size=4096, batch_size=4, step_tokens=65536)],
}
ON_A_DESKTOP = flags(n_layer=2, n_embd=2048, n_head=16, n_kv_head=4, n_hidden=8192, vocab_size=32000)
ON_A_DESKTOP += flags(batch_size=2, step_tokens=32768)
ON_THE_CPU = flags(n_layer=2, n_embd=32, n_head=2, n_kv_head=1, n_hidden=64, vocab_size=512)
ON_THE_CPU += flags(block_size=128, batch_size=2, step_tokens=512, threads=1)
SMALLER = [] if LARGE else ON_A_DESKTOP if ON_GPU else ON_THE_CPU


def bench(folder, *words):
    """Returns what bench.py prints, and its figures."""
    try:
        output = run_script(folder, ROOT / "bench.py", *words, f"--device={DEVICE}", "--json=figures.json")
    except RuntimeError as error:
        print(f"\n{error}", flush=True)
        raise
    return output, json.loads((folder / "figures.json").read_text())


@contextlib.contextmanager
def power_readings():
    """Yields a list that fills with (time, watts). It stays empty without nvidia-smi."""
    readings = []
    if not (ON_GPU and shutil.which("nvidia-smi")):
        yield readings
        return

    def read(lines):
        for line in lines:
            with contextlib.suppress(ValueError):  # Some GPUs answer "[N/A]".
                readings.append((time.time(), float(line)))

    query = ["nvidia-smi", "--id=0", "--query-gpu=power.draw", "--format=csv,noheader,nounits", "--loop-ms=200"]
    process = subprocess.Popen(query, stdout=subprocess.PIPE, text=True)
    threading.Thread(target=read, args=(process.stdout,), daemon=True).start()
    try:
        yield readings
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def measured_rates():
    """`test_rates` fills this in. If it has failed or was not selected, the predictions are for an H100."""
    return {}


def test_rates(measured_rates, tmp_path):
    output, rates = bench(tmp_path, "rates", "--rounds=1", f"--size={1e8 if ON_GPU else 1e6}")
    print(f"\n{output}", flush=True)
    del rates["settings"], rates["provenance"]
    assert all(rate > 0 for rate in rates.values())
    measured_rates.update(rates)


@pytest.mark.parametrize("name", RUNS)
def test_timed_run(name, measured_rates, tmp_path):
    steps = 1 if name == "gpt7b" else 3  # One step of gpt7b.py is predicted to take 14 s.
    words = [*RUNS[name], *SMALLER, f"--steps={steps}"]
    if name == "conversations":
        words.append(corpus.conversations(tmp_path, mean_length=600 if ON_GPU else 40, n=2000))
    with power_readings() as readings:
        output, figures = bench(tmp_path, *words, "--baselines=none", "--rounds=1", "--kernels=10")
    run = figures["results"]["nanomega"]
    print(f"\n{output}", end="")

    timed_from = run["ended_at"] - run["seconds"] * steps
    watts = [power for when, power in readings if timed_from <= when <= run["ended_at"]]
    print(f"power: {statistics.fmean(watts):.0f} W" if watts else "power: no reading")
    for place, key in [("RAM", "host")] + [("GPU memory", "device")] * ON_GPU:
        print(f"{place}: peak {run[f'peak_{key}_bytes'] / 1e9:.1f} GB, plan {run[f'planned_{key}_bytes'] / 1e9:.1f} GB")

    _, predicted = bench(tmp_path, "predict", *words, "--machine=H100", *flags(**measured_rates))
    source = "this machine's rates" if measured_rates else "an H100's rates"
    print(f"model TFLOP/s: {run['tflops']:.3g} measured, {predicted['tflops']:.3g} predicted from {source}", flush=True)
    if ON_GPU:
        assert run["peak_device_bytes"] <= run["planned_device_bytes"]
    if LARGE:  # A small run's RAM is mostly the libraries'.
        assert run["peak_host_bytes"] <= run["planned_host_bytes"]
