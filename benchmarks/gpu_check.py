"""Everything that needs a GPU, with no download, in one report. Without a GPU it runs in a small form on the CPU.

A call stops itself within ten minutes, and the next goes on with the parts that have not passed yet.
"""

import contextlib
import hashlib
import io
import json
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks import memory, packed, parity, published, rates, step
from benchmarks.isolate import Failed, isolated
from benchmarks.options import Options, derived
from common import host
from common.errors import Refusal, nearest
from engine.ranks import Ranks
from plan.fit import Planner, gb
from runs.start import find_origin

_SECONDS = 560  # for one call
_WORTH_STARTING = 60  # the fewest seconds left in which a part begins
_RAM_A_PART = 8e9  # of those that run side by side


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
    if not o.on_gpu:
        return replace(parity.small(o), rounds=1)
    smaller = ["--batch_size=4", "--step_tokens=32768", "--clip_mode=running"] if parity._on_a_desktop(o) else []
    return replace(_deepest(derived(o, "configure/gpt7b.py", *words, *smaller)), rounds=1)


def _plan(o: Options) -> None:
    r = memory.measure(_sized(o, "--n_layer=8", "--gradient_accumulation_steps=4"))
    pairs = [("host", "host_planned")]
    if o.on_gpu:
        pairs += [("device", "device_planned"), ("device_reserved", "device_budget")]
    for peak, planned in pairs:
        print(f"{peak}: peak {gb(r[peak])}, planned {gb(r[planned])}")
    if any(r[peak] > r[planned] for peak, planned in pairs):
        raise Refusal("a peak is over the plan")


def _cut(o: Options, config: str, layers: int, folder: Path) -> Options:
    """The first few layers of a published model, with random weights."""
    name = derived(o, config).init_from
    if not o.on_gpu:
        return parity.small(o, *published.stand_in(name, folder, **published.tiny(name, 32)))
    if not parity._on_a_desktop(o):
        return derived(o, config, *published.stand_in(name, folder, num_hidden_layers=layers))
    changes = {"num_hidden_layers": min(layers, 4), "vocab_size": 32000, "num_local_experts": 16}
    return derived(o, config, *published.stand_in(name, folder, **changes), "--batch_size=2", "--step_tokens=32768")


def _cut_throughput(config: str, layers: int, o: Options) -> None:
    with tempfile.TemporaryDirectory() as folder:
        _time(_cut(o, config, layers, Path(folder)))


def _throughput(o: Options) -> None:
    _time(_sized(o))


def _time(o: Options) -> None:
    ours = step.run(replace(o, baselines="none", rounds=1))["results"]["nanomega"]["tflops"]
    rate = rates.matrix_tflops(o)
    print(f"{ours:.3g} model TFLOP/s is {ours / rate:.0%} of this run's matrix rate, {rate:.3g}")


def _against_resident(o: Options) -> None:
    layers = 2 if parity._on_a_desktop(o) else 4
    step.run(replace(_sized(o, f"--n_layer={layers}", "--vocab_size=32000"), baselines="resident,checkpointed"))


# First whether the values are right, for what most runs use and then for the rest; then the memory; then the speed.
_PARTS: dict[str, Callable[[Options], Any]] = {
    "parity": parity.eager,
    "compiled": parity.compiled,
    "wide": parity.wide,
    "scaling": parity.scaling,
    "gpt-oss": parity.family("openai/gpt-oss-120b"),
    "qwen3-moe": parity.family("Qwen/Qwen3-30B-A3B"),
    "qwen3.5": parity.family("Qwen/Qwen3.5-122B-A10B"),
    "ranks": parity.ranks,
    "plan": _plan,
    "throughput": _throughput,
    "rates": rates.flags,
    "decoding": packed.decoding,
    "gpt-oss-speed": partial(_cut_throughput, "configure/gpt_oss_120b.py", 2),
    "qwen3.5-speed": partial(_cut_throughput, "configure/qwen3_5_27b.py", 8),
    "resident": _against_resident,
}
_UNTIMED = list(_PARTS)[: list(_PARTS).index("plan")]  # these may run side by side
_NOT_YET = "still to run"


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
    """A part has failed for lack of time only if it had a whole call to itself."""
    started = time.monotonic()
    left = deadline - started
    if left < _WORTH_STARTING:
        return _Outcome(_NOT_YET, "")
    try:
        outcome = isolated(_captured, _PARTS[name], o, seconds=left)
    except Failed as failure:
        cut_short = time.monotonic() >= deadline and left < 0.99 * _SECONDS
        outcome = _Outcome(_NOT_YET if cut_short else "FAILED", f"{failure}\n")
    return outcome._replace(seconds=time.monotonic() - started)


def _chosen(o: Options) -> list[str]:
    names = list(_PARTS) if o.parts == "all" else [name.strip() for name in o.parts.split(",")]
    for name in names:
        if name not in _PARTS:
            raise Refusal(f"unknown part {name!r}; there are {', '.join(_PARTS)}{nearest(name, _PARTS)}")
    return names


def _subject(o: Options) -> str:
    """What is being checked: an earlier call counts only for the same card, torch and source."""
    root = Path(__file__).parents[1]
    source = b"".join(path.read_bytes() for path in sorted([*root.glob("*.py"), *root.glob("[!.]*/*.py")]))
    return f"{step.hardware(o)}, torch {torch.__version__}, source {hashlib.sha256(source).hexdigest()[:8]}"


def _passed_before(o: Options, record: Path, subject: str) -> dict[str, _Outcome]:
    """Once all have passed, the check begins anew."""
    try:
        earlier = json.loads(record.read_bytes()).get(subject, {})
    except (OSError, ValueError):
        return {}
    passed = {name: _Outcome(*outcome) for name, outcome in earlier.items() if outcome[0] == "ok"}
    return {} if o.parts == "all" and passed.keys() >= _PARTS.keys() else passed


def run(o: Options) -> dict[str, Any]:
    subject, record = _subject(o), Path(o.report).with_suffix(".progress")
    outcomes = _passed_before(o, record, subject)
    names = [name for name in _chosen(o) if o.parts != "all" or name not in outcomes]
    form = "" if o.on_gpu else ". There is no GPU, so this is the small form: it says nothing about CUDA"
    print(title := f"# GPU check\n\nMeasured on {subject}, {gb(host.free_memory())} of RAM free{form}.\n")

    def page(name: str) -> str:
        verdict, text, value, seconds = outcomes[name]
        flags = f"\nTo predict any run on this machine:\n\n    python bench.py predict CONFIG {value}\n"
        return f"## {name}: {verdict} ({seconds:.0f} s)\n\n```\n{text}```\n" + flags * bool(name == "rates" and value)

    attempt = partial(_attempt, o, time.monotonic() + _SECONDS)
    side_by_side = [name for name in names if name in _UNTIMED]
    one_by_one = [name for name in names if name not in _UNTIMED]
    at_once = max(1, min((o.threads or host.cores()) // 3, int(host.free_memory() / _RAM_A_PART)))
    for group, workers in ((side_by_side, at_once), (one_by_one, 1)):
        pool = ThreadPoolExecutor(workers)
        try:
            for name, outcome in zip(group, pool.map(attempt, group)):
                outcomes[name] = outcome
                print(page(name))
                Path(o.report).write_text("\n".join([title, *(page(part) for part in _PARTS if part in outcomes)]))
                record.write_text(json.dumps({subject: outcomes}))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)  # after Ctrl-C, no further part starts
    if failed := [name for name in names if outcomes[name].verdict == "FAILED"]:
        raise Refusal(f"these parts did not pass: {', '.join(failed)}; see {o.report}")
    if waiting := [name for name in names if outcomes[name].verdict == _NOT_YET]:
        print(f"No part has failed, but time is up. The same command goes on with: {', '.join(waiting)}")
    return {name: outcome.verdict for name, outcome in outcomes.items()}
