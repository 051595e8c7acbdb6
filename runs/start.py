"""Goes from settings to a run that is ready for its next step, in the order that refuses soonest.

One decision comes first: is the run from scratch, from a pretrained model, or resumed (source.py)? Then come the plan,
the lock on out_dir, the data, any scores, and the engine with its weights.
"""

import contextlib
import secrets
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from checkpoint import holds
from checkpoint.outdir import OutDir, Progress, manifest_of
from common.errors import Refusal, say, warn
from configure.settings import Settings
from engine.device import Device
from engine.ranks import Ranks
from plan import advice
from plan.describe import describe
from plan.disk import disk_for
from plan.fit import fit
from plan.machine import machine_for
from plan.memory import Plan
from runs import length, merging, resume, same_run, scoring, side_files
from runs.build import fill_weights, open_engine
from runs.datasets import open_data
from runs.run import Run
from runs.source import Source, find_source, newest_checkpoint
from runs.stop_tokens import check_new_tokens, revive_stop_tokens

_ATTEMPTS = 4  # another run's save may replace what this one starts from, between the decision and the lock


@contextlib.contextmanager
def open_run(settings: Settings, given: dict[str, Any]) -> Iterator[Run | None]:
    """Yields None after a dry run or a merge. `given` has the settings that the command gave."""
    ranks = Ranks()
    with contextlib.ExitStack() as stack:
        reading = stack.enter_context(contextlib.ExitStack())  # this keeps the source's files from being removed
        source, plan = _decide(settings, given, ranks, reading)  # a command that is refused here leaves no trace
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
            source, plan = _decide(settings, given, ranks, reading)
        else:
            raise Refusal(f"the ranks do not find the same weights at {settings.init_from}, or in {settings.out_dir}")
        if not plan:
            merging.write(source, out, ranks)
            yield None
            return
        run = _start(source, plan, out, stack)
        reading.close()
        yield run
        run.engine.drain()
    ranks.close()


def _decide(
    settings: Settings, given: dict[str, Any], ranks: Ranks, reading: contextlib.ExitStack
) -> tuple[Source, Plan | None]:
    """Finds the source, and prints the plan. Nothing large is read, downloaded or allocated."""
    source = scoring.with_scorer(find_source(settings, given, reading))
    settings = source.settings
    if source.only_merges:
        merging.describe(source, machine_for(settings, ranks))
        return source, None
    plan = fit(source.work, machine_for(settings, ranks))
    run_length = length.count(source)
    disk = disk_for(settings, source.work, source.weights)
    say(describe(settings, plan, disk, run_length, scoring.describe(source, plan.machine, run_length)))
    advice.require_fit(settings, plan, wanted_a_gpu=settings.device == "cpu" and source.chosen.get("device") != "cpu")

    advice.warn_of_no_effect(settings, given, source.work.model)
    if not source.checkpoint:
        advice.warn_of_the_default_rate(settings, given)
    advice.warn_of_the_schedule(settings, run_length)
    if settings.lora_rank and settings.save and not settings.dry_run and not settings.eval_only:
        _check_the_base_will_stay(source)
    return source, plan


def _still_holds(source: Source, ranks: Ranks) -> bool:
    """Whether `out_dir` is as it was found, and all ranks have found the same weights."""
    newest = newest_checkpoint(source.settings, source.given)
    found = source.checkpoint and source.checkpoint.path
    unchanged = source.settings.eval_only or found == (newest and newest.resolve())
    views = ranks.agree((unchanged, source.folder and source.folder.path.name))
    return unchanged and len(set(views)) == 1


def _start(source: Source, plan: Plan, out: OutDir, stack: contextlib.ExitStack) -> Run:
    settings, folder, checkpoint = source.settings, source.folder, source.checkpoint
    ranks = plan.machine.ranks
    saving = settings.save and not settings.eval_only
    out.keep = settings.keep_checkpoints
    if saving:
        ranks.together(lambda: out.check_room(disk_for(settings, source.work, source.weights).total), everyone=False)

    # data, and the run's place in it
    data = open_data(source)
    record = resume.record(source, data)
    progress = _progress(source, record)
    settings = replace(settings, max_iters=length.all_steps(settings, data.train if data else None, progress))
    source = replace(source, settings=settings)

    # scores, by a model that is freed before this one is loaded
    if source.scorer and data:
        scoring.score(source, plan.machine, data, progress, record.get("health", {}))

    # engine and weights
    engine = stack.enter_context(open_engine(plan, settings.threads))
    loaded = fill_weights(engine, source.weights, settings.seed, optimizer=bool(checkpoint) and settings.trains)
    if checkpoint and settings.trains:
        resume.restore(checkpoint, engine)
    elif folder and loaded and data and settings.trains and settings.max_iters:
        # With a reference or a teacher, the model must stay the one that they were compared with.
        check_new_tokens(folder, engine.states, data)
        revive_stop_tokens(folder, loaded, engine.states, data, may_change=not source.scorer)

    # run
    files, save_as = side_files.for_checkpoints(source, data, loaded)
    if saving and folder and source.work.lora and manifest_of(folder.base.path):
        ranks.together(lambda: _hold_the_base(folder.base.path, progress, out), everyone=False)
    run = Run(settings, plan.work, plan.machine, engine, data, out, progress, bool(checkpoint), files, record, save_as)
    if checkpoint and saving:
        resume.evaluate_best_again(run, checkpoint)
    if saving:  # this comes last, so that a run that is refused has changed nothing
        ranks.together(out.tidy, everyone=False)
    return run


def _progress(source: Source, record: dict[str, Any]) -> Progress:
    settings, folder = source.settings, source.folder
    if not (folder and folder.state and source.checkpoint):
        manifest = manifest_of(folder.path) if folder and settings.eval_only else None
        return Progress(same_run.identity(settings.init_from), secrets.token_hex(8), manifest.step if manifest else 0)
    progress = resume.progress_of(folder)
    if settings.eval_only:  # an evaluation is no part of the run, for wandb either
        return replace(progress, wandb_id=secrets.token_hex(8))
    if "data" in record:
        resume.follow_data(settings, folder, record["data"], progress)
    if changes := same_run.changed_settings(settings, source.given, folder):
        say(f"the run goes on with {', '.join(changes.values())}")
    return progress


def _check_the_base_will_stay(source: Source) -> None:
    """An adapter's checkpoint only names its base."""
    if not source.folder or source.settings.random_init:
        raise Refusal("adapters need a base model's weights: name one with init_from, or give --save=False")
    base = source.folder.base
    if base.path.parent == Path(source.settings.out_dir).expanduser().resolve() and manifest_of(base.path):
        raise Refusal(f"the adapters' checkpoints would replace their base, {base.name}; choose another out_dir")


def _hold_the_base(base: Path, progress: Progress, out: OutDir) -> None:
    try:
        holds.leave_note(base, progress.wandb_id, out.path)
    except OSError as error:
        warn(f"{base} cannot be marked as these adapters' base ({error.strerror}), so its own run may remove it")
