"""The defaults that follow the job and its data, and the refusals that keep a new run from a wrong result.

A checkpoint lists the settings that were left to their defaults. Its run keeps those values, whatever the defaults
would be by now.
"""

import math
from dataclasses import replace
from typing import Any

from checkpoint.folder import Folder
from common.errors import Refusal
from configure.settings import Settings, complete, settings_of
from data import loader
from layers.architecture import Model
from layers.objectives import OBJECTIVES
from zoo import families

_ALIKE = (  # to give one setting of a group is to choose them all
    ("learning_rate",),
    ("block_size",),
    ("eval_iters",),
    ("dataset",),
    ("max_iters", "epochs"),
    ("warmup_iters", "warmup_ratio"),
)
_MOST_EPOCHS = 3
_ROOMY_BLOCK = 2048  # with step_tokens, a shorter block_size would only make micro-batches small


def left_open(given: dict[str, Any]) -> list[str]:
    return [name for group in _ALIKE if not given.keys() & group for name in group]


def kept(checkpoint: Folder, given: dict[str, Any]) -> list[str]:
    """Lists the settings that were left open when the run began, and still are. Older checkpoints have no list."""
    then = (checkpoint.state or {}).get("defaults", left_open({}))
    return [name for name in left_open(given) if name in then]


def for_the_job(settings: Settings, given: dict[str, Any], folder: Folder | None) -> Settings:
    """Fills in the learning rate and block_size."""
    if "learning_rate" not in given and settings.fine_tunes:
        usual = 1e-6 if settings.pairs else 2e-5
        with_adapters = 1e-5 if settings.pairs else 2e-4
        settings = replace(settings, learning_rate=with_adapters if settings.lora_rank else usual)
    if "block_size" not in given and (needed := loader.length_of_nearly_all(settings.dataset)):
        roomy = min(_ROOMY_BLOCK, (settings.step_tokens or 0) // settings.batch_size)
        block_size = max(settings.block_size, roomy, 64 * math.ceil(needed / 64))
        context = families.context_of(folder.config) if folder else None
        settings = complete(replace(settings, block_size=min(block_size, context or block_size)))
    return settings


def with_length(settings: Settings, given: dict[str, Any], epochs: float) -> Settings:
    """`epochs` is how many the run would take as it is."""
    is_too_long = "max_iters" in left_open(given) and settings.fine_tunes and epochs > _MOST_EPOCHS
    return replace(settings, epochs=float(_MOST_EPOCHS)) if is_too_long else settings


def with_warm_up(settings: Settings, given: dict[str, Any], steps: int) -> Settings:
    if "warmup_iters" not in left_open(given):
        return settings
    tenth = replace(settings, max_iters=steps).decay_end // 10
    return replace(settings, warmup_iters=min(settings.warmup_iters, tenth))


def check_new_run(settings: Settings, given: dict[str, Any], model: Model) -> None:
    for name, value in settings_of(model).items() if settings.pretrained else ():
        if given.get(name) not in (None, value):
            raise Refusal(
                f"{name}={given[name]} would have no effect, as {settings.init_from} decides the model's shape. Leave "
                "it out, or give --init_from a copy of the model's folder with another config.json"
            )
    needs_data = settings.eval_only or settings.max_iters or settings.epochs
    if settings.fine_tunes and needs_data and "dataset" not in given and not settings.dry_run:
        raise Refusal(
            f"name the data for {settings.init_from} with --dataset: a folder from data/prepare.py, or "
            "--dataset=stdlib for Python's own source"
        )
    if settings.dropout and OBJECTIVES[settings.objective].reference and not settings.eval_only:
        raise Refusal(f"objective={settings.objective} compares with a reference that has no dropout; give --dropout=0")
