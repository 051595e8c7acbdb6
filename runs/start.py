"""Goes from settings to a run that is ready for its next step, in the order that refuses soonest.

One decision comes first: is the run from scratch, from a pretrained model, or resumed (source.py)? Then come the plan
and the data, where a dry run ends. The lock on out_dir, any scores, and the engine with its weights follow.
"""

import contextlib
import re
import secrets
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from checkpoint import holds
from checkpoint.outdir import OutDir, Progress, manifest_of
from common.errors import Refusal, say, warn
from configure.settings import Settings
from engine.device import Device
from engine.disk import check_state_dir
from engine.ranks import Ranks
from plan import advice
from plan.describe import RunLength, describe
from plan.disk import disk_for
from plan.fit import fit
from plan.machine import machine_for
from plan.memory import Plan
from runs import datasets, defaults, length, merging, resume, same_run, scoring, side_files
from runs.build import fill_weights, open_engine
from runs.datasets import Data
from runs.run import Run
from runs.source import Source, find_source, newest_checkpoint
from runs.stop_tokens import check_new_tokens, revive_stop_tokens
from zoo import forks

_ATTEMPTS = 4  # another run's save may replace what this one starts from, between the decision and the lock


class _Decision(NamedTuple):
    source: Source
    plan: Plan | None = None  # None for a merge
    data: Data | None = None


@contextlib.contextmanager
def open_run(settings: Settings, given: dict[str, Any]) -> Iterator[Run | None]:
    """Yields None after a dry run or a merge. `given` has the settings that the command gave."""
    ranks = Ranks()
    with contextlib.ExitStack() as stack:
        reading = stack.enter_context(contextlib.ExitStack())  # this keeps the source's files from being removed
        source, plan, data = _decide(settings, given, ranks, reading)  # a command that is refused here leaves no trace
        if settings.dry_run:
            yield None
            return
        ranks.connect(Device(source.work.device, ranks=ranks).where)
        out = OutDir(settings.out_dir, ranks, overwrite=settings.overwrite)
        if not ranks.agree(settings.eval_only and out.has_a_run())[0]:  # an evaluation may visit a run that is going
            ranks.together(lambda: out.lock(stack), everyone=False)
        for _ in range(_ATTEMPTS):  # only what is seen under the lock counts
            if _still_holds(source, ranks):
                break
            source, plan, data = _decide(settings, given, ranks, reading)
        else:
            raise Refusal(f"the ranks do not find the same weights at {settings.init_from}, or in {settings.out_dir}")
        if not plan:
            merging.write(source, out, ranks)
            yield None
            return
        run = _start(source, plan, data, out, stack)
        reading.close()
        yield run
        run.engine.drain()
    ranks.close()


def _decide(settings: Settings, given: dict[str, Any], ranks: Ranks, reading: contextlib.ExitStack) -> _Decision:
    """Finds the source and the data, and prints the plan. No weights are read, downloaded or allocated."""
    source = find_source(settings, given, reading)
    settings = source.settings
    if not source.checkpoint:
        defaults.check_new_run(settings, given, source.work.model)
    source = scoring.with_scorer(source, reading)
    disk = disk_for(settings, source.work, source.weights)
    machine = machine_for(settings, ranks, disk.checkpoint if source.only_merges else disk.total)
    if source.only_merges:
        merging.describe(source, machine)
        return _Decision(source)

    plan = fit(source.work, machine)
    data = None if plan.lacks() else datasets.open_data(source)  # memory is checked first
    source, run_length = _with_length(source, data)
    settings = source.settings
    say(describe(settings, plan, disk, run_length, scoring.describe(source, machine, run_length)))
    advice.require_fit(settings, plan, wanted_a_gpu=settings.device == "cpu" and source.chosen.get("device") != "cpu")
    if data:
        datasets.comment_on(data, settings)
        scoring.check_teacher(source, data)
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
    return _Decision(source, plan, data)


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
    if not checkpoint:
        settings = defaults.with_warm_up(settings, source.given, steps)
    elif steps <= progress.iter and not settings.eval_only:
        if source.branches:
            raise Refusal(f"{checkpoint.name} is at step {progress.iter}, so a branch needs a higher max_iters")
        same_run.check_finished(settings, source.given, checkpoint)
    end = replace(settings, max_iters=steps).decay_end
    if (settings.cooldown_iters or 0) > end and (run_length or settings.epochs is None):
        raise Refusal(f"cooldown_iters={settings.cooldown_iters} is longer than the run's {end} steps")
    return replace(source, settings=settings), run_length


def _still_holds(source: Source, ranks: Ranks) -> bool:
    """Whether `out_dir` is as it was found, and all ranks have found the same weights."""
    newest = newest_checkpoint(source.settings, source.given)
    found = source.checkpoint.path if source.checkpoint and not source.branches else None
    unchanged = source.settings.eval_only or found == (newest and newest.resolve())
    views = ranks.agree((unchanged, source.folder and source.folder.path.name))
    return unchanged and len(set(views)) == 1


def _start(source: Source, plan: Plan, data: Data | None, out: OutDir, stack: contextlib.ExitStack) -> Run:
    settings, folder, checkpoint = source.settings, source.folder, source.checkpoint
    ranks = plan.machine.ranks
    saving = settings.save and not settings.eval_only
    out.keep = settings.keep_checkpoints
    out.keep_optimizers = settings.keep_optimizers
    if saving:
        ranks.together(lambda: out.check_room(disk_for(settings, source.work, source.weights).total), everyone=False)

    # the run's place in its data
    record = resume.record(source, data)
    progress = _progress(source, data)
    settings = replace(settings, max_iters=length.all_steps(settings, data.train if data else None, progress))
    source = replace(source, settings=settings)

    # scores, by a model that is freed before this one is loaded
    if source.scorer and data:
        if saving and (scorer := scoring.find(source)):
            ranks.together(lambda: _hold(scorer.path, progress, out), everyone=False)
        source = scoring.score(source, plan.machine, data, progress, record.get("health", {}))
        record["scorer"] = source.scorer

    # engine and weights
    engine = stack.enter_context(open_engine(plan, settings.threads))
    loaded = fill_weights(engine, source.weights, settings.seed, optimizer=bool(checkpoint) and settings.trains)
    if checkpoint and settings.trains:
        resume.restore(checkpoint, engine)
    elif folder and loaded and data and settings.trains and settings.max_iters:
        # With a reference or a teacher, the model must stay the one that they were compared with.
        revive_stop_tokens(folder, loaded, engine.states, data, may_change=not source.scorer)

    # run
    files, save_as = side_files.for_checkpoints(source, data, loaded)
    if saving and folder and source.work.lora:
        ranks.together(lambda: _hold(folder.base.path, progress, out), everyone=False)
    settings = replace(settings, **forks.values_in(source.work.model))  # an objective may read a fork's field
    config = folder.config if folder else {}
    resumed = Path(checkpoint.name) if checkpoint else None
    run = Run(settings, plan.work, plan.machine, engine, data, out, progress, resumed, files, record, save_as, config)
    run.branches = source.branches
    if checkpoint and data and data.train and not settings.eval_only:
        run.earlier_settings = resume.earlier_settings(checkpoint, data.train, progress)
    if checkpoint and saving:
        resume.evaluate_best_again(run, checkpoint)
    if saving:  # this comes last, so that a run that is refused has changed nothing
        ranks.together(out.tidy, everyone=False)
    return run


def _progress(source: Source, data: Data | None) -> Progress:
    settings, folder = source.settings, source.folder
    if not (folder and folder.state and source.checkpoint) or settings.eval_only:  # an evaluation is no part of a run
        step = 0
        if folder and settings.eval_only:
            manifest = manifest_of(folder.path)
            step = (folder.state or {}).get("progress", {}).get("iter", manifest.step if manifest else 0)
        return Progress(same_run.identity(settings.init_from), secrets.token_hex(8), step)
    progress = resume.progress_of(folder, settings, data.train if data else None, quietly=True)
    if changes := same_run.changed_settings(settings, source.given, folder):
        say(f"the run goes on with {', '.join(changes.values())}")
    return replace(progress, wandb_id=secrets.token_hex(8), best_val_loss=None) if source.branches else progress


def _check_the_base_will_stay(source: Source) -> None:
    """An adapter's checkpoint only names its base."""
    if source.folder and source.settings.random_init and source.settings.dry_run:  # a shape stands in for its model
        return
    if not source.folder or source.settings.random_init:
        raise Refusal("adapters need a base model's weights: name one with init_from, or give --save=False")
    base = source.folder.base
    if base.path.parent == Path(source.settings.out_dir).expanduser().resolve() and manifest_of(base.path):
        raise Refusal(f"the adapters' checkpoints would replace their base, {base.name}; choose another out_dir")


def _hold(needed: Path, progress: Progress, out: OutDir) -> None:
    """Keeps another run from removing a checkpoint that this one needs."""
    try:
        if manifest_of(needed):
            holds.leave_note(needed, progress.wandb_id, out.path)
    except OSError as error:
        warn(f"{needed} cannot be marked as needed by this run ({error.strerror}), so its own run may remove it")
