"""Everything that needs a GPU, with no download, in one report. Without a GPU it runs in a small form on the CPU."""

import contextlib
import io
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks import memory, parity, published, rates, step
from benchmarks.isolate import Failed, isolated
from benchmarks.options import Options, derived
from configure import machine
from configure.plan import Planner, gb
from ranks import Ranks
from refusal import Refusal, nearest
from startup import find_origin

_SECONDS = 560  # for all the parts together


def _deepest(o: Options) -> Options:
    """As many of the model's layers as this machine has room for."""
    planner, wanted = Planner(o, Ranks()), o.n_layer
    while o.n_layer > 1 and planner.plan(o, find_origin(o, {}).shape).lacks():
        o = replace(o, n_layer=o.n_layer - 1)
    if o.n_layer < wanted:
        print(f"there is room for {o.n_layer} of the {wanted} layers")
    return o


def _sized(o: Options, *words: str) -> Options:
    """gpt7b.py with `words` on a GPU, and a tiny model on the CPU."""
    return replace(_deepest(derived(o, "configure/gpt7b.py", *words)) if o.on_gpu else parity.small(o), rounds=1)


def _plan(o: Options) -> None:
    r = memory.measure(_sized(o, "--n_layer=8", "--gradient_accumulation_steps=4"))
    pairs = [("host", "host_planned")]
    if o.on_gpu:
        pairs += [("device", "device_planned"), ("device_reserved", "device_budget")]
    for peak, planned in pairs:
        print(f"{peak}: peak {gb(r[peak])}, planned {gb(r[planned])}")
    if any(r[peak] > r[planned] for peak, planned in pairs):
        raise Refusal("a peak is over the plan")


def _cut_throughput(config: str, layers: int, o: Options) -> None:
    """Of the first few layers of a published model, with random weights."""
    name = derived(o, config).init_from
    changes = {"num_hidden_layers": layers} if o.on_gpu else published.tiny(name, 32)
    with tempfile.TemporaryDirectory() as folder:
        shape = published.stand_in(name, Path(folder), **changes)
        _time(derived(o, config, *shape) if o.on_gpu else parity.small(o, *shape))


def _throughput(o: Options) -> None:
    _time(_sized(o))


def _time(o: Options) -> None:
    ours = step.run(replace(o, baselines="none", rounds=1))["results"]["nanomega"]["tflops"]
    rate = rates.matrix_tflops(o)
    print(f"{ours:.3g} model TFLOP/s is {ours / rate:.0%} of this run's matrix rate, {rate:.3g}")


def _against_resident(o: Options) -> None:
    step.run(replace(_sized(o, "--n_layer=4", "--vocab_size=32000"), baselines="resident,checkpointed"))


_PARTS = {  # and the seconds that each may take; what matters most comes first
    "parity": (parity.eager, 90),
    "compiled": (parity.compiled, 200),
    "wide": (parity.wide, 200),
    "gpt-oss": (parity.family("openai/gpt-oss-120b"), 200),
    "qwen3-moe": (parity.family("Qwen/Qwen3-30B-A3B"), 200),
    "qwen3.5": (parity.family("Qwen/Qwen3.5-122B-A10B"), 280),
    "scaling": (parity.scaling, 90),
    "ranks": (parity.ranks, 90),
    "rates": (rates.flags, 120),
    "throughput": (_throughput, 240),
    "gpt-oss-speed": (partial(_cut_throughput, "configure/gpt_oss_120b.py", 2), 200),
    "qwen3.5-speed": (partial(_cut_throughput, "configure/qwen3_5_27b.py", 8), 240),
    "plan": (_plan, 120),
    "resident": (_against_resident, 150),
}
_UNTIMED = list(_PARTS)[: list(_PARTS).index("rates")]  # these may run side by side


class _Outcome(NamedTuple):
    verdict: str
    text: str
    value: Any = None
    seconds: float = 0


def _captured(part: Callable[[Options], Any], o: Options) -> _Outcome:
    with contextlib.redirect_stdout(io.StringIO()) as text:
        try:
            value = part(o)
        except Exception as error:
            return _Outcome("FAILED", f"{text.getvalue()}{type(error).__name__}: {error}\n")
    return _Outcome("ok", text.getvalue(), value)


def _attempt(o: Options, deadline: float, name: str) -> _Outcome:
    part, limit = _PARTS[name]
    started = time.monotonic()
    if started >= deadline:
        return _Outcome("OUT OF TIME", f"run it alone with --parts={name}\n")
    try:
        outcome = isolated(_captured, part, o, seconds=min(limit, deadline - started))
    except Failed as failure:
        outcome = _Outcome("FAILED" if time.monotonic() < deadline else "OUT OF TIME", f"{failure}\n")
    return outcome._replace(seconds=time.monotonic() - started)


def _chosen(o: Options) -> list[str]:
    names = list(_PARTS) if o.parts == "all" else [name.strip() for name in o.parts.split(",")]
    for name in names:
        if name not in _PARTS:
            raise Refusal(f"unknown part {name!r}; there are {', '.join(_PARTS)}{nearest(name, _PARTS)}")
    return names


def run(o: Options) -> dict[str, Any]:
    names = _chosen(o)
    form = "" if o.on_gpu else ". There is no GPU, so this is the small form: it says nothing about CUDA"
    setting = f"{step.hardware(o)}, torch {torch.__version__}, {gb(machine.free_memory())} of RAM free"
    pages, outcomes = [], {}

    def write(page: str) -> None:
        print(page)
        pages.append(page)
        Path(o.report).write_text("\n".join(pages))

    write(f"# GPU check\n\nMeasured on {setting}{form}.\n")
    attempt = partial(_attempt, o, time.monotonic() + _SECONDS)
    side_by_side = [name for name in names if name in _UNTIMED]
    one_by_one = [name for name in names if name not in _UNTIMED]
    for group, workers in ((side_by_side, max(1, (o.threads or machine.cores()) // 3)), (one_by_one, 1)):
        pool = ThreadPoolExecutor(workers)
        try:
            for name, outcome in zip(group, pool.map(attempt, group)):
                outcomes[name] = outcome
                write(f"## {name}: {outcome.verdict} ({outcome.seconds:.0f} s)\n\n```\n{outcome.text}```\n")
        finally:
            pool.shutdown(wait=False, cancel_futures=True)  # after Ctrl-C, no further part starts
    if "rates" in outcomes and outcomes["rates"].value:
        write(f"To predict any run on this machine:\n\n    python bench.py predict CONFIG {outcomes['rates'].value}\n")
    if failed := [name for name, outcome in outcomes.items() if outcome.verdict != "ok"]:
        raise Refusal(f"these parts did not pass: {', '.join(failed)}; see {o.report}")
    return {name: outcome.verdict for name, outcome in outcomes.items()}
