"""Goes from settings to a run that is ready for its next step, in the order that refuses soonest.

One decision comes first: is the run from scratch, from a pretrained model, or resumed (source.py)? Then come the plan,
the lock on out_dir, the data, any scores, and the engine with its weights.
"""

import contextlib
import math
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
from plan.disk import Disk, disk_for
from plan.fit import fit, most_tokens
from plan.machine import machine_for
from plan.memory import Plan
from runs import length, resume, same_run, scoring, side_files
from runs.build import fill_weights, open_engine
from runs.datasets import open_data
from runs.run import Run
from runs.source import Source, find_source, newest_checkpoint
from runs.stop_tokens import revive_stop_tokens

_ATTEMPTS = 4  # another run's save may replace what this one starts from, between the decision and the lock


@contextlib.contextmanager
def open_run(settings: Settings, given: dict[str, Any]) -> Iterator[Run | None]:
    """Yields None after a dry run. `given` has the settings that the command gave."""
    ranks = Ranks()
    with contextlib.ExitStack() as stack:
        reading = stack.enter_context(contextlib.ExitStack())  # it keeps the source's files from being removed
        source, plan = _decide(settings, given, ranks, reading)  # a command that is refused here leaves no trace
        if settings.dry_run:
            yield None
            return
        ranks.connect(Device(plan.work.device, ranks=ranks).where)
        out = OutDir(settings.out_dir, ranks, overwrite=settings.overwrite)
        if not ranks.agree(settings.eval_only and out.has_a_run())[0]:  # an evaluation may visit a run that is going
            ranks.together(lambda: out.lock(stack), everyone=False)
        for _ in range(_ATTEMPTS):  # only what is seen under the lock counts
            if _still_holds(source, ranks):
                break
            source, plan = _decide(settings, given, ranks, reading)
        else:
            raise Refusal(f"the ranks do not find the same weights at {settings.init_from}, or in {settings.out_dir}")
        run = _start(source, plan, out, stack)
        reading.close()
        yield run
        run.engine.drain()
    ranks.close()


def _decide(
    settings: Settings, given: dict[str, Any], ranks: Ranks, reading: contextlib.ExitStack
) -> tuple[Source, Plan]:
    """Finds the source, and prints the plan. Nothing large is read, downloaded or allocated."""
    source = scoring.with_scorer(find_source(settings, given, reading))
    settings = source.settings
    plan = fit(source.work, machine_for(settings, ranks))
    checkpoint = source.folder if source.resumed else None
    run_length = length.count(
        source, resume.progress_of(checkpoint) if checkpoint and checkpoint.state else Progress("", "")
    )
    say(describe(settings, plan, _disk(source), run_length, scoring.describe(source, plan.machine, run_length)))
    advice.require_fit(settings, plan, wanted_a_gpu=settings.device == "cpu" and source.chosen.get("device") != "cpu")

    found = list(advice.without_effect(settings, given, source.work.model))
    if not source.resumed:
        found += advice.about_fine_tuning(settings, given)
    if run_length:
        found += advice.about_the_schedule(replace(settings, max_iters=run_length.steps), run_length.epochs)
    elif settings.epochs is None:
        found += advice.about_the_schedule(settings, None)
    for warning in found:
        warn(warning)
    if settings.lora_rank and settings.save and not settings.dry_run and not settings.eval_only:
        _check_the_base_will_stay(source)
    return source, plan


def _still_holds(source: Source, ranks: Ranks) -> bool:
    """Whether `out_dir` is as it was found, and all ranks have found the same weights."""
    newest = newest_checkpoint(source.settings, source.given)
    unchanged = source.settings.eval_only or source.checkpoint == (newest and newest.resolve())
    views = ranks.agree((unchanged, source.folder and source.folder.path.name))
    return unchanged and len(set(views)) == 1


def _start(source: Source, plan: Plan, out: OutDir, stack: contextlib.ExitStack) -> Run:
    settings, folder, ranks = source.settings, source.folder, plan.machine.ranks
    saving = settings.save and not settings.eval_only
    out.keep = settings.keep_checkpoints
    if saving:
        ranks.together(lambda: out.check_room(_disk(source).total), everyone=False)

    # data, and the run's place in it
    data = open_data(source)
    record = resume.record(source, data)
    progress = _progress(source, record)
    if settings.epochs is not None:
        settings = replace(
            settings, max_iters=length.steps_for_epochs(settings, data.train if data else None, progress)
        )

    # scores, by a model that is freed before this one is loaded
    if source.scorer and data:
        scoring.score(replace(source, settings=settings), plan.machine, data, progress, record.get("health", {}))

    # engine and weights
    engine = stack.enter_context(open_engine(plan, settings.threads))
    weights = folder if source.resumed or not settings.random_init else None
    loaded = fill_weights(engine, weights, settings.seed, optimizer=source.resumed and settings.trains)
    if folder and source.resumed and settings.trains:
        resume.restore(folder, engine)
    elif folder and loaded and data and settings.trains and settings.max_iters:
        # With a reference or a teacher, the model must stay the one that they were compared with.
        stops = data.meta.stop_ids if data.meta.conversations and not source.scorer else []
        revive_stop_tokens(folder, loaded, engine.states, stops, data.tokenizer)

    # run
    files, save_as = side_files.for_checkpoints(replace(source, settings=settings), data, loaded)
    if saving and folder and source.work.lora and manifest_of(folder.base.path):
        ranks.together(lambda: _hold_the_base(folder.base.path, progress, out), everyone=False)
    advises = plan.work.on_gpu or settings.state_dir
    most = most_tokens(plan.work, plan.machine) if advises else math.inf
    run = Run(settings, plan.work, engine, data, out, progress, source.resumed, files, record, save_as, most)
    if folder and source.resumed and saving:
        resume.evaluate_best_again(run, folder)
    if saving:  # this comes last, so that a run that is refused has changed nothing
        ranks.together(out.tidy, everyone=False)
    return run


def _disk(source: Source) -> Disk:
    work, folder = source.work, source.folder
    copies_tensors = not work.lora and (source.resumed or not source.settings.random_init)
    carried = folder.carried_bytes(work.frozen, work.dtype.itemsize) if folder and copies_tensors else 0
    return disk_for(source.settings, work, carried)


def _progress(source: Source, record: dict[str, Any]) -> Progress:
    settings, folder = source.settings, source.folder
    if not (folder and folder.state and source.resumed):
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
