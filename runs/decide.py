"""All that a command decides and checks before it changes anything: the source, the plan, the data and the length."""

import contextlib
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from checkpoint.outdir import Progress, manifest_of
from common.errors import Refusal, say
from configure.settings import Settings
from engine.disk import check_state_dir
from engine.ranks import Ranks
from plan import advice
from plan.describe import RunLength, describe
from plan.disk import disk_for
from plan.fit import fit
from plan.machine import machine_for
from plan.memory import Plan
from runs import datasets, defaults, length, merging, resume, same_run, scorer, scoring
from runs.datasets import Data
from runs.source import Source, find_source
from runs.stop_tokens import check_new_tokens


class Decision(NamedTuple):
    source: Source
    plan: Plan | None = None  # None for a merge
    data: Data | None = None


def decide(settings: Settings, given: dict[str, Any], ranks: Ranks, reading: contextlib.ExitStack) -> Decision:
    """Finds the source and the data, and prints the plan. No weights are read, downloaded or allocated."""
    source = find_source(settings, given, reading)
    settings = source.settings
    if not source.checkpoint:
        defaults.check_new_run(settings, given, source.work.model)
    source = scorer.with_scorer(source, reading)
    disk = disk_for(settings, source.work, source.weights)
    machine = machine_for(settings, ranks, disk.checkpoint if source.only_merges else disk.total)
    if source.only_merges:
        merging.describe(source, machine)
        return Decision(source)

    plan = fit(source.work, machine)
    data = None if plan.lacks() else datasets.open_data(source)  # memory is checked first
    source, run_length = _with_length(source, data)
    settings = source.settings
    say(describe(settings, plan, disk, run_length, scoring.describe(source, machine, run_length)))
    advice.require_fit(settings, plan, wanted_a_gpu=settings.device == "cpu" and source.chosen.get("device") != "cpu")
    if data:
        datasets.comment_on(data, settings)
        scorer.check_teacher(source, data)
        check_new_tokens(source, data)
    elif datasets.needs_data(source) and (missing := datasets.how_to_get_data(source)):
        say(missing)

    if new := sorted({re.sub(r"\.\d+\.", ".*.", name) for name in source.new_tensors}):
        say(f"{settings.init_from} lacks these tensors, which start from init: {', '.join(new)}")
    if source.weights and source.weights.state and not source.checkpoint and data and settings.trains:
        say(f"Adam and the data start anew; --branch_from={settings.init_from}, in place of init_from, continues both")
    advice.warn_of_no_effect(settings, given)
    advice.warn_of_the_schedule(settings, run_length)
    if settings.lora_rank and settings.save and not settings.eval_only:
        _check_the_base_will_stay(source)
    if settings.state_dir and plan.sizes.on_disk:
        check_state_dir(Path(settings.state_dir).expanduser())
    return Decision(source, plan, data)


def _with_length(source: Source, data: Data | None) -> tuple[Source, RunLength | None]:
    """Fills in the defaults that need the data, and counts the steps that are left."""
    settings, checkpoint, train = source.settings, source.checkpoint, data.train if data else None
    progress = Progress("", "")
    if checkpoint and checkpoint.state and not settings.eval_only:
        progress = resume.progress_of(checkpoint, settings, train)
    if train and not checkpoint:
        settings = defaults.with_length(settings, source.given, length.count(settings, train, progress).epochs)
    run_length = length.count(settings, train, progress) if train else None
    steps = run_length.steps if run_length else settings.max_iters
    is_known = run_length or settings.epochs is None
    if not checkpoint:
        settings = defaults.with_warm_up(settings, source.given, steps)
    elif is_known and steps <= progress.iter and not settings.eval_only:
        if source.branches:
            raise Refusal(f"{checkpoint.name} is at step {progress.iter}, so a branch needs a higher max_iters")
        same_run.check_finished(settings, source.given, checkpoint)
    end = replace(settings, max_iters=steps).decay_end
    if (settings.cooldown_iters or 0) > end and is_known:
        raise Refusal(f"cooldown_iters={settings.cooldown_iters} is longer than the run's {end} steps")
    return replace(source, settings=settings), run_length


def _check_the_base_will_stay(source: Source) -> None:
    """An adapter's checkpoint only names its base."""
    if source.folder and source.settings.random_init and source.settings.dry_run:  # a shape stands in for its model
        return
    if not source.folder or source.settings.random_init:
        raise Refusal("adapters need a base model's weights: name one with init_from, or give --save=False")
    base = source.folder.base
    if base.path.parent == Path(source.settings.out_dir).expanduser().resolve() and manifest_of(base.path):
        raise Refusal(f"the adapters' checkpoints would replace their base, {base.name}; choose another out_dir")
