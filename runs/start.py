"""From settings to a running engine, in the order that refuses soonest: model, memory, disk, data, weights."""

import contextlib
import math
import secrets
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch

import cpu_adam
import model
from checkpoint import folder as checkpoint
from checkpoint import holds
from checkpoint.outdir import OutDir, Progress, manifest_of
from common import gpu, host
from common.errors import Refusal, _warn
from configure import settings
from configure.settings import Settings
from data import loader, tokenizer
from engine import state
from engine.device import Device
from engine.disk import Scratch
from engine.ranks import Ranks
from engine.runner import Runner
from layers import kernels
from plan import advice, work
from plan.fit import Plan, Planner, checkpoint_room
from runs import length, resume, same_run, selfcheck, side_files, stop_tokens
from runs import scoring as _scoring
from runs.run import Run
from runs.source import Origin, _may_continue, check_base_will_stay, find_origin
from stream import Engine
from zoo.bridge import check as _bridge_check
from zoo.bridge.model import Bridged
from zoo.names import PLAIN

_LOOKS = 4  # at what a run starts from, which another run's save may replace in between


@contextlib.contextmanager
def open_engine(s: Settings, origin: Origin, plan: Plan, device: Device) -> Iterator[Engine]:
    """Allocate the host state and the device's buffers, and fill in the weights."""
    train, ranks = s.trains, device.ranks
    units = work.with_its_head(model.units(origin.shape), origin.shape, s, origin.shared)
    plans = ranks.agree(plan)
    if len({it.stay for it in plans}) > 1:  # what stays is not gathered, so it must be the same on every rank
        plan = min(plans, key=lambda it: it.device_free or 0)
    threads = s.threads or max(1, host.cores() // ranks.local_size)
    if not s.on_gpu:
        torch.set_num_threads(threads)
    kernels._shapes_vary = origin.ragged
    if s.compile:
        gpu.refuse_without_compiler()
    runner = Runner(bool(s.compile), origin.ragged, origin.shape.length_multiple)
    if isinstance(origin.shape, Bridged):
        _bridge_check.run(origin.shape)
    if s.on_gpu:
        selfcheck.run(origin.shape, device, runner, plan, train)
    with contextlib.ExitStack() as stack:
        scratch = None
        if s.state_dir and plan.scratch:
            scratch = Scratch(Path(s.state_dir).expanduser(), plan.scratch // ranks.local_size)
            stack.callback(scratch.close)
        if train and not cpu_adam.kernel() and (scratch or ranks.size > 1):
            cpu_adam._check_elementwise({u.prefix + name: it for u in units for name, it in u.trained.items()})
        stack.callback(device.close)
        states = state.allocate(units, device, train, scratch, plan.on_disk)
        if origin.folder and (origin.resumed or not s.random_init):
            origin.folder.load(states, optimizer=origin.resumed and train, ranks=ranks)
            if origin.shape.tuning.rank and not origin.folder.adapter:
                state.initialise({name: adapters for name, adapters in states.items() if adapters.train}, s.seed)
        else:
            state.initialise(states, s.seed)
        engine = Engine(
            units,
            states,
            device,
            runner,
            grad_clip=s.grad_clip,
            clip_mode=s.clip_mode,
            **plan.for_engine(),
            threads=max(1, threads - 1) if s.on_gpu else threads,  # a core stays free to feed the GPU
        )
        stack.callback(engine.close)
        yield engine


def planner_of(s: Settings, origin: Origin, ranks: Ranks) -> Planner:
    return Planner(s, ranks, origin.ragged, loader.row_lengths(s.dataset, s.block_size))


def _carried(s: Settings, origin: Origin) -> int:
    """The bytes that each checkpoint copies from the source."""
    if not origin.folder or origin.shape.tuning.rank or (s.random_init and not origin.resumed):
        return 0
    return origin.folder._carried_bytes(origin.shape.tuning.frozen, s.torch_dtype.itemsize)


def plan_run(s: Settings, origin: Origin, ranks: Ranks, show: bool = True) -> Plan:
    planner = planner_of(s, origin, ranks)
    if show and ranks.rank == 0:
        print(planner.describe(s, origin.shape, _carried(s, origin)))
    return planner.check(s, origin.shape)


class _Found(NamedTuple):
    """What a command comes to, as things stand in its `out_dir`."""

    s: Settings
    chosen: dict[str, Any]  # the settings that the user has given, now or when the run began
    origin: Origin
    plan: Plan
    newest: Path | None
    scorer: dict[str, Any] | None


def _newest(s: Settings, given: dict[str, Any], ranks: Ranks) -> Path | None:
    return OutDir(s.out_dir, ranks).newest() if _may_continue(s, given) else None


def _show_the_plan(s: Settings, given: dict[str, Any], origin: Origin, scorer: Any, ranks: Ranks) -> Plan:
    resumed = origin.folder if origin.resumed and origin.folder and origin.folder.state else None
    outlook = length.outlook(s, origin.shape.vocab_size, resume.progress_of(resumed) if resumed else Progress("", ""))
    more = {}
    if scorer and not origin.resumed:
        tokens = outlook.different_tokens if outlook else None if s.epochs else s.max_iters * s.rows * s.block_size
        more["scoring"] = _scoring.describe(s, scorer, origin, ranks, tokens)
    planner = planner_of(s, origin, ranks)
    if ranks.rank == 0:
        print(planner.describe(s, origin.shape, _carried(s, origin), outlook, **more))
    plan = planner.check(s, origin.shape)
    for warning in advice.warnings(s, given, origin.shape, origin.resumed):
        _warn(warning)
    if outlook or s.epochs is None:
        whole_run = replace(s, max_iters=outlook.steps) if outlook else s
        for warning in advice._defeating(whole_run, outlook.epochs if outlook else None):
            _warn(warning)
    return plan


def _look(s: Settings, given: dict[str, Any], ranks: Ranks, reading: contextlib.ExitStack) -> _Found:
    newest, chosen = _newest(s, given, ranks), given
    seen = newest and newest.resolve()
    if newest and s.init_from == "resume":
        chosen = resume.own_settings(checkpoint.Folder(str(newest), reading=reading), given)
        s = settings.complete(Settings(**chosen))
    origin = find_origin(s, given, newest, reading)
    if loader.find(s.dataset) or s.dataset == "stdlib":
        work.check_data(s, loader.describe(s.dataset).pairs)
    scorer = _scoring.scorer_of(s, origin)
    origin.shared = scorer["shared"] if scorer else 0
    plan = _show_the_plan(s, given, origin, scorer, ranks)
    if s.lora_rank and s.save and not s.dry_run and not s.eval_only:
        check_base_will_stay(s, origin)
    return _Found(s, chosen, origin, plan, seen, scorer)


def _still_holds(found: _Found, given: dict[str, Any], ranks: Ranks) -> bool:
    """Whether `out_dir` is as it was found, and all ranks have found the same weights."""
    newest, folder = _newest(found.s, given, ranks), found.origin.folder
    unchanged = found.s.eval_only or found.newest == (newest and newest.resolve())
    views = ranks.agree((unchanged, folder and folder.path.name))
    return unchanged and len(set(views)) == 1


@contextlib.contextmanager
def open_run(s: Settings, given: dict[str, Any]) -> Iterator[Run | None]:
    """A run that is ready for its next step; None after a dry run."""
    ranks = Ranks()
    with contextlib.ExitStack() as stack:
        reading = stack.enter_context(contextlib.ExitStack())
        found = _look(s, given, ranks, reading)  # before the lock, so that a command that is refused leaves no trace
        if s.dry_run:
            yield None
            return
        ranks.connect(Device(str(found.s.device), ranks=ranks).where)
        out = OutDir(s.out_dir, ranks, overwrite=s.overwrite)
        if not ranks.agree(s.eval_only and out._has_a_run())[0]:  # an evaluation may visit a run that is going
            ranks.together(lambda: out.lock(stack), everyone=False)
        for _ in range(_LOOKS):  # only what is seen under the lock counts
            if _still_holds(found, given, ranks):
                break
            found = _look(s, given, ranks, reading)
        else:
            raise Refusal(f"the ranks do not find the same weights at {s.init_from}, or in {s.out_dir}")
        run = _start(found, given, out, ranks, stack)
        reading.close()
        yield run
        run.engine.drain()
    ranks.close()


def _start(found: _Found, given: dict[str, Any], out: OutDir, ranks: Ranks, stack: contextlib.ExitStack) -> Run:
    s, chosen, origin, plan, _, scorer = found
    folder, saving, out.keep = origin.folder, s.save and not s.eval_only, s.keep_checkpoints
    most_tokens = planner_of(s, origin, ranks).most_tokens(s, origin.shape) if s.on_gpu or s.state_dir else math.inf
    if saving:
        ranks.together(lambda: out.check_room(checkpoint_room(s, origin.shape, _carried(s, origin))), everyone=False)

    data, train, val = _open_data(s, origin, ranks) if _needs_data(s, chosen, origin) else (None, None, None)
    record = resume.record(s, chosen, train, val)
    progress = _progress(s, origin, record, ranks)
    if folder and origin.resumed and not s.eval_only:
        record |= resume._carried_on(folder.state or {}, record)
        if changes := same_run.changed_settings(s, given, folder):
            _say(f"the run goes on with {', '.join(changes.values())}", ranks)
    elif folder and not folder.commit:
        record["source"] = same_run.source_of(folder.path)
    if s.epochs is not None:
        s = replace(s, max_iters=resume.steps_for_epochs(s, s.epochs, train, progress) if train else 0)

    more_val = _more_val(s, origin, data) if data and val else {}
    if scorer and data:
        record["scorer"] = scorer
        vals = [split for split in (val, *more_val.values()) if split and split._sides == s._sides]
        judged_on = [place[1:] for place in [record.get("health", {}).get("yardstick")] if place]
        scoring = _scoring.Scoring(s, scorer, origin, ranks, open_engine)
        scores = scoring.complete(data._folder, train, vals, progress.iter, progress.rows, judged_on)
        for split in filter(None, (train, *vals)):
            split.scores = scores

    engine = stack.enter_context(open_engine(s, origin, plan, Device(str(s.device), s.torch_dtype, ranks)))
    if folder and origin.resumed and s.trains:
        resume.restore(folder, engine)
    elif folder and data and s.trains and s.max_iters and not s.random_init:
        # With a reference or a teacher, the model must stay the one that they were compared with.
        stops = data.meta.stop_ids if data.meta.conversations and not scorer else []
        for note in stop_tokens.revive_stop_tokens(folder, engine.states, stops, data.tokenizer):
            _say(note, ranks)
    files, arrangement = side_files.for_model(s, origin, data), folder.arrangement if folder else PLAIN
    if folder and origin.shape.tuning.rank:
        files, arrangement = side_files.for_adapters(folder, origin.shape, files)
        record["adapter_alpha"] = origin.shape.tuning.alpha
        if saving and manifest_of(folder.base.path):
            ranks.together(lambda: _keep_base(folder.base.path, progress, out), everyone=False)
    rest = progress, origin.resumed, files, record, arrangement, most_tokens, more_val
    run = Run(s, origin.shape, engine, cast(loader.Split, train), val, out, *rest)
    if folder and origin.resumed and saving:
        resume._rejudge_best(run, folder)
    if saving:  # only now: a run that is refused has changed nothing
        ranks.together(out.tidy, everyone=False)
    return run


def _needs_data(s: Settings, chosen: dict[str, Any], origin: Origin) -> bool:
    """A merge or a conversion takes no step, and is evaluated only if it is asked to be."""
    steps = s.max_iters if s.epochs is None else s.epochs
    asked = ("dataset" in chosen and loader.find(s.dataset)) or chosen.get("eval_iters")
    return bool(steps or s.eval_only or asked or not origin.folder)


def _keep_base(base: Path, progress: Progress, out: OutDir) -> None:
    try:
        holds.leave_note(base, progress.wandb_id, out.path)
    except OSError as error:
        _warn(f"{base} cannot be marked as these adapters' base ({error.strerror}), so its own run may remove it")


def _say(text: str, ranks: Ranks) -> None:
    if ranks.rank == 0:
        print(text, file=sys.stderr if text.startswith("warning") else sys.stdout)


def _open_data(s: Settings, origin: Origin, ranks: Ranks) -> tuple[loader.Dataset, Any, loader.Split | None]:
    data = loader.Dataset(s.dataset, origin.folder)
    if origin.folder:
        tokenizer.check_same(data.tokenizer, origin.folder.files, s.dataset, origin.folder.name)
    ids, needs_train = (
        origin.shared or origin.shape.vocab_size,
        not (s.eval_only and loader._is_for_evaluation(data._folder)),
    )
    train = data.split("train", s.block_size, ids) if needs_train else None
    val = data.split("val", s.block_size, ids) if s.eval_iters else None
    for split in (train, val):
        if split and split.note:
            _say(split.note, ranks)
    full = train.lengths.mean() / s.block_size if train and train.lengths is not None else 1
    if full < 0.5 and s.trains and not s.step_tokens:
        planned = s.rows * s.block_size
        _say(
            f"steps are mostly empty: {full * planned:,.0f} tokens of {planned:,}; --step_tokens={planned} fills them",
            ranks,
        )
    return data, train, val


def _more_val(s: Settings, origin: Origin, data: loader.Dataset) -> dict[str, loader.Split]:
    splits = {}
    for name in settings.listed(s.more_val):
        other = loader.Dataset(name, origin.folder)
        files = data.tokenizer if tokenizer.present(data.tokenizer) or not origin.folder else origin.folder.files
        tokenizer.check_same(other.tokenizer, files, f"{name} (more_val)", data.meta.tokenizer or s.init_from)
        if other.meta.pairs:
            work.check_data(replace(s, dataset=name), has_pairs=True)
        key = Path(name).expanduser().absolute().name
        if key in splits:
            raise Refusal(f"more_val names two folders that are called {key}, and the log tells them apart by that")
        splits[key] = other.split("val", s.block_size, origin.shared or origin.shape.vocab_size)
    return splits


def _progress(s: Settings, origin: Origin, record: dict[str, Any], ranks: Ranks) -> Progress:
    if origin.folder and origin.folder.state and origin.resumed:
        progress = resume.progress_of(origin.folder)
        if s.eval_only:  # which is no part of the run, for wandb either
            return replace(progress, wandb_id=secrets.token_hex(8))
        if "data" in record:
            resume.follow_data(s, origin.folder, record["data"], progress)
        return progress
    manifest = manifest_of(origin.folder.path) if origin.folder and s.eval_only else None
    return Progress(
        same_run.identity(s.init_from), wandb_id=secrets.token_hex(8), iter=manifest.step if manifest else 0
    )
