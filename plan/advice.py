"""Advises on settings: flags that would make a run fit, and settings that have no effect or defeat one another."""

import bisect
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from checkpoint.quantised import packings
from common.cards import CARDS
from common.errors import Refusal, warn
from common.formatting import gb
from common.options import facts_of
from configure.settings import Settings
from plan.describe import RunLength
from plan.fit import fit
from plan.machine import Machine, with_card
from plan.memory import Plan
from plan.work import Work
from zoo.names import TensorNames

_SHORTEST_SEQUENCE = 128
_IN_WORDS = {"pretrained": "a pretrained model", "evaluates": "evaluation"}
_RELEASES: dict[str, Any] = {
    "FP8": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "MXFP4": {"quant_method": "mxfp4"},
}


class _Change(NamedTuple):
    flags: dict[str, Any]
    price: str


_ADAPTERS = _Change({"lora_rank": 16}, "adapters, not full training")


def require_fit(settings: Settings, plan: Plan, wanted_a_gpu: bool = False) -> None:
    """`wanted_a_gpu` says that the run is on the CPU only because this machine has no GPU."""
    if not plan.lacks():
        return
    work, machine = plan.work, plan.machine
    starts: list[list[_Change]] = [[]]
    if settings.trains and settings.init_from not in ("scratch", "resume") and not (work.lora or settings.random_init):
        starts.append([_ADAPTERS])
    ways = list(filter(None, (_way_to_fit(settings, work, machine, start) for start in starts)))
    if wanted_a_gpu and (on_a_gpu := _on_an_h200(settings, work, machine)):
        here = f". Here it would fit with {', or with '.join(ways)}" if ways else ""
        raise Refusal(f"this machine has no GPU, and on its CPU the run lacks {plan.shortfall()}. {on_a_gpu}{here}")
    ways.append(_smaller_model(settings, work, machine))
    raise Refusal(
        f"this run does not fit: it lacks {plan.shortfall()}. It would fit with {', or with '.join(ways)}"
        + _quantised_releases(settings, work, machine)
    )


def _changes(settings: Settings, work: Work) -> Iterator[_Change]:
    """Yields the changes that save memory, in the order of what they give up."""

    def step_of(examples: int) -> dict[str, Any]:
        if settings.step_tokens:
            return {"batch_size": 1, "step_tokens": examples * settings.block_size * (2 if settings.pairs else 1)}
        return {"batch_size": 1, "gradient_accumulation_steps": examples}

    yield _Change(step_of(settings.examples), "the same step in smaller pieces")
    for tile_size in (4096, 1024):
        if tile_size < settings.tile_size:
            yield _Change({"tile_size": tile_size}, "the same step in smaller pieces")
    running = {"clip_mode": "running"} if work.clip.defers_updates else {}
    if work.trains:
        yield _Change(running, "an estimated clip")
    if work.trains and not work.lora:
        on_disk = {"state_dir": settings.state_dir or "scratch", "state_ram_gb": 0}
        yield _Change(running | on_disk, "optimizer state on disk, which is slow")
    for halvings in range(1, settings.examples.bit_length()):
        yield _Change(step_of(settings.examples >> halvings), "fewer tokens a step")
    for halvings in range(1, (settings.block_size // _SHORTEST_SEQUENCE).bit_length()):
        yield _Change(step_of(1) | {"block_size": settings.block_size >> halvings}, "shorter sequences")


def _way_to_fit(settings: Settings, work: Work, machine: Machine, first: list[_Change]) -> str | None:
    """Makes the changes that help until the run fits, and then takes back those that turn out to be needless."""

    def merged(changes: list[_Change]) -> dict[str, Any]:
        flags = {name: value for change in (*first, *changes) for name, value in change.flags.items()}
        return {name: value for name, value in flags.items() if value != getattr(settings, name)}

    def lacking(changes: list[_Change]) -> int:
        return sum(fit(work.under(replace(settings, **merged(changes))), machine).lacks().values())

    made: list[_Change] = []
    least = lacking(made)
    for change in _changes(settings, work.under(replace(settings, **merged([])))):
        if least and (now := lacking([*made, change])) < least:
            made.append(change)
            least = now
    if least:
        return None
    for change in reversed(made[:-1]):
        if not lacking([other for other in made if other is not change]):
            made.remove(change)
    flags = " ".join(f"--{name}={value}" for name, value in merged(made).items())
    return f"{flags} ({'; '.join(dict.fromkeys(change.price for change in (*first, *made)))})"


def _smaller_model(settings: Settings, work: Work, machine: Machine) -> str:
    def is_too_deep(n_layer: int) -> bool:
        model: Any = work.model
        return bool(fit(replace(work, model=replace(model, n_layer=n_layer)), machine).lacks())

    n_layer = 0 if settings.pretrained else bisect.bisect(range(1, work.model.n_layer), False, key=is_too_deep)
    return f"a smaller model (--n_layer={n_layer})" if n_layer else "a smaller model"


def _on_an_h200(settings: Settings, work: Work, machine: Machine) -> str | None:
    on_gpu = work.under(replace(settings, device="cuda", dtype="bfloat16", compile=True))
    if any(kind.head_size % 8 for kind in work.model.attention_kinds()):
        return None
    plan = fit(on_gpu, with_card(CARDS["H200"], machine.ranks)._replace(host_free=10**15))
    if plan.lacks():
        return None
    return (
        f"On an H200 it needs {gb(sum(plan.device))} of GPU memory and {gb(sum(plan.host))} of RAM. To see that plan, "
        f"add --dry_run=True --machine=H200 --host_memory_gb={100 * math.ceil(sum(plan.host) / 1e11)}"
    )


def _quantised_releases(settings: Settings, work: Work, machine: Machine) -> str:
    """Says whether a quantised release of the same model would fit, as adapters leave its weights packed."""
    if work.published or not settings.pretrained:
        return ""
    needs_adapters = not (settings.lora_rank or settings.eval_only)
    settings = replace(settings, **_ADAPTERS.flags) if needs_adapters else settings
    if not fit(work.under(settings), machine).lacks():
        return ""
    verdicts = []
    for name, config in _RELEASES.items():
        if published := packings(work.model.units(), config, TensorNames()):
            lacks = fit(replace(work, published=published).under(settings), machine).lacks()
            verdicts.append(f"in {name} would not fit" if lacks else f"in {name} would fit")
    return f". {'With adapters, a' if needs_adapters else 'A'} release {', and one '.join(verdicts)}"


def warn_of_no_effect(settings: Settings, given: dict[str, Any]) -> None:
    idle: dict[str, list[str]] = {}
    for name, needs in facts_of(Settings, "needs").items():
        if name in given and given[name] != getattr(Settings, name) and not getattr(settings, needs):
            idle.setdefault(needs, []).append(name)
    for needs, names in idle.items():
        warn(f"no effect: {', '.join(names)}, without {_IN_WORDS.get(needs, needs)}")


def warn_of_the_schedule(settings: Settings, length: RunLength | None) -> None:
    if length:
        settings = replace(settings, max_iters=length.steps)
    steps, peak = settings.max_iters, settings.learning_rate
    warmup, end = settings.warmup_end, settings.decay_end
    if not (settings.trains and steps and (length or settings.epochs is None)):  # without data, epochs have no length
        return
    if settings.decay_lr and warmup >= steps >= end and settings.warmup_ratio is None:
        warn(
            f"the warm-up of {warmup:,} steps outlasts the run's {steps:,}, so the learning rate never reaches "
            f"{peak:g}; give --warmup_ratio=0.05"
        )
    elif settings.decay_lr and warmup > end:
        warn(f"lr_decay_iters={end} is within the warm-up of {warmup:,} steps, after which the rate drops at once")
    if settings.decay_lr and settings.min_lr is not None and settings.min_lr > peak:
        warn(f"min_lr={settings.min_lr:g} is above learning_rate={peak:g}, so the rate rises as the run goes on")
    if settings.epochs and length and length.epochs > steps:
        warn(f"a step holds more than all the data, so the run has only {steps:,} of them; make steps smaller")
