"""Finds settings that have no effect, or that defeat one another."""

from collections.abc import Iterator
from typing import Any

from common.options import facts_of
from configure.settings import Settings, settings_of
from layers.architecture import Model


def without_effect(settings: Settings, given: dict[str, Any], model: Model) -> Iterator[str]:
    overruled = [name for name, value in settings_of(model).items() if given.get(name) not in (None, value)]
    if overruled and settings.init_from not in ("scratch", "resume"):
        yield f"no effect: {', '.join(overruled)}, as {settings.init_from} decides the model's architecture"
    idle: dict[str, list[str]] = {}
    for name, needs in facts_of(Settings, "needs").items():
        if name in given and given[name] != getattr(Settings, name) and not getattr(settings, needs):
            idle.setdefault(needs, []).append(name)
    for needs, names in idle.items():
        yield f"no effect: {', '.join(names)}, without {'a pretrained model' if needs == 'pretrained' else needs}"


def about_fine_tuning(settings: Settings, given: dict[str, Any]) -> Iterator[str]:
    takes_steps = settings.trains and (settings.max_iters or settings.epochs)
    if settings.pretrained and not settings.random_init and takes_steps and "learning_rate" not in given:
        yield (
            f"learning_rate={settings.learning_rate:g} is the default for a small model from scratch, and may ruin "
            f"{settings.init_from}; fine-tunes usually take about {'2e-4' if settings.lora_rank else '1e-5'}"
        )


def about_the_schedule(settings: Settings, epochs: float | None) -> Iterator[str]:
    """`settings.max_iters` is the run's length here, which takes so many `epochs`."""
    steps, peak = settings.max_iters, settings.learning_rate
    warmup, end = settings.warmup_end, settings.decay_end
    if not settings.trains or not steps:
        return
    if settings.decay_lr and warmup >= steps >= end and settings.warmup_ratio is None:
        yield (
            f"the warm-up of {warmup:,} steps outlasts the run's {steps:,}, so the learning rate never reaches "
            f"{peak:g}; give --warmup_ratio=0.05"
        )
    elif settings.decay_lr and warmup > end:
        yield f"lr_decay_iters={end} is within the warm-up of {warmup:,} steps, after which the rate drops at once"
    if settings.decay_lr and settings.min_lr is not None and settings.min_lr > peak:
        yield f"min_lr={settings.min_lr:g} is above learning_rate={peak:g}, so the rate rises as the run goes on"
    if settings.epochs and epochs and epochs > steps:
        yield f"a step holds more than all the data, so the run has only {steps:,} of them; make steps smaller"
