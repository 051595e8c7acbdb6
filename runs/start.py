"""Goes from settings to a run that is ready for its next step, in the order that refuses soonest.

decide.py comes first, and a dry run ends with it. The lock on out_dir, any scores, and the engine with its weights
follow.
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
from plan.disk import disk_for
from plan.memory import Plan
from runs import length, merging, resume, same_run, scorer, scoring, side_files
from runs.build import fill_weights, open_engine
from runs.datasets import Data
from runs.decide import decide
from runs.run import Run
from runs.source import Source, newest_checkpoint
from runs.stop_tokens import revive_stop_tokens
from zoo import forks

_ATTEMPTS = 4  # another run's save may replace what this one starts from, between the decision and the lock


@contextlib.contextmanager
def open_run(settings: Settings, given: dict[str, Any]) -> Iterator[Run | None]:
    """Yields None after a dry run or a merge. `given` has the settings that the command gave."""
    ranks = Ranks()
    with contextlib.ExitStack() as stack:
        reading = stack.enter_context(contextlib.ExitStack())  # this keeps the source's files from being removed
        source, plan, data = decide(settings, given, ranks, reading)  # a command that is refused here leaves no trace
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
            source, plan, data = decide(settings, given, ranks, reading)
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
        if saving and (scoring_model := scorer.find(source)):
            ranks.together(lambda: _hold(scoring_model.path, progress, out), everyone=False)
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


def _hold(needed: Path, progress: Progress, out: OutDir) -> None:
    """Keeps another run from removing a checkpoint that this one needs."""
    try:
        if manifest_of(needed):
            holds.leave_note(needed, progress.wandb_id, out.path)
    except OSError as error:
        warn(f"{needed} cannot be marked as needed by this run ({error.strerror}), so its own run may remove it")
