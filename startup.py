"""From settings to a running engine, in the order that refuses soonest: model, memory, disk, data, weights."""

import contextlib
import math
import secrets
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import checkpoint
import cpu_adam
import model
import state
from configure import _gpu, advice, machine, settings
from configure.plan import Plan, Planner, checkpoint_room
from configure.settings import Settings
from data import loader, tokenizer
from device import Device
from disk import Scratch
from engine import _selfcheck
from formats.arrangement import PLAIN
from layers import kernels
from ranks import Ranks
from replay import Runner
from runs import resuming, side_files, stopping
from runs.origin import Origin, check_base_will_stay, find_origin, identity
from runs.outdir import OutDir, Progress, manifest_of
from runs.run import Run
from stream import Engine


@contextlib.contextmanager
def open_engine(s: Settings, origin: Origin, plan: Plan, device: Device) -> Iterator[Engine]:
    """Allocate the host state and the device's buffers, and fill in the weights."""
    train, units, ranks = s.trains, model.units(origin.shape), device.ranks
    threads = s.threads or max(1, machine.cores() // ranks.local_size)
    if not s.on_gpu:
        torch.set_num_threads(threads)
    kernels._shapes_vary = origin.ragged
    if s.compile:
        _gpu.refuse_without_compiler()
    runner = Runner(bool(s.compile), origin.ragged, origin.shape.length_multiple)
    if s.on_gpu:
        _selfcheck.run(origin.shape, device, runner, plan, train)
    with contextlib.ExitStack() as stack:
        scratch = None
        if s.state_dir and plan.scratch:
            scratch = Scratch(Path(s.state_dir).expanduser(), plan.scratch // ranks.local_size)
            stack.callback(scratch.close)
        if train:
            cpu_adam.kernel()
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


def plan_run(s: Settings, origin: Origin, ranks: Ranks, show: bool = True) -> Plan:
    planner = planner_of(s, origin, ranks)
    if show and ranks.rank == 0:
        print(planner.describe(s, origin.shape))
    return planner.check(s, origin.shape)


@contextlib.contextmanager
def open_run(s: Settings, given: dict[str, Any]) -> Iterator[Run | None]:
    """A run that is ready for its next step; None after a dry run."""
    ranks = Ranks()
    newest = None if s.overwrite else OutDir(s.out_dir, ranks).newest()
    chosen = given
    if newest and s.init_from == "resume":
        chosen = resuming.own_settings(checkpoint.Folder(str(newest)), given, ranks.rank)
        s = settings.complete(Settings(**chosen))
    origin = find_origin(s, given, newest)
    plan = plan_run(s, origin, ranks)
    most_tokens = planner_of(s, origin, ranks).most_tokens(s, origin.shape) if s.on_gpu or s.state_dir else math.inf
    for warning in advice.warnings(s, given, origin.shape, origin.resumed):
        _say(f"warning: {warning}", ranks)
    if s.lora_rank and s.save and not s.dry_run and not s.eval_only:
        check_base_will_stay(s, origin)
    if s.dry_run:
        yield None
        return
    with contextlib.ExitStack() as stack:
        device = Device(str(s.device), s.torch_dtype, ranks)
        ranks.connect(device.where)
        out = OutDir(s.out_dir, ranks, s.keep_checkpoints, s.overwrite)
        ranks.together(lambda: out.lock(stack), everyone=False)
        saving = s.save and not s.eval_only
        if saving:
            ranks.together(lambda: out.check_room(checkpoint_room(s, origin.shape)), everyone=False)

        data, train, val = _open_data(s, origin, ranks)
        record = resuming.record(s, chosen, train, val)
        progress = _progress(s, origin, record, ranks)
        if s.epochs is not None:
            s = replace(s, max_iters=resuming.steps_for_epochs(s, s.epochs, train, progress))

        engine = stack.enter_context(open_engine(s, origin, plan, device))
        if origin.folder and origin.resumed and s.trains:
            resuming.restore(origin.folder, engine)
        elif origin.folder and data.meta.conversations and s.trains and s.max_iters and not s.random_init:
            for note in stopping.revive_stop_tokens(origin.folder, engine.states, data.meta.stop_ids, data.tokenizer):
                _say(note, ranks)
        if saving:  # only now: a run that is refused has changed nothing
            ranks.together(out.tidy, everyone=False)
        files = side_files.for_model(s, origin, data)
        arrangement = origin.folder.arrangement if origin.folder else PLAIN
        if origin.folder and origin.shape.tuning.rank:
            files, arrangement = side_files.for_adapters(origin.folder, origin.shape, files)
            record["adapter_alpha"] = origin.shape.tuning.alpha
        yield Run(
            s, origin.shape, engine, train, val, out, progress, origin.resumed, files, record, arrangement, most_tokens
        )
        engine.drain()
    ranks.close()


def _say(text: str, ranks: Ranks) -> None:
    if ranks.rank == 0:
        print(text, file=sys.stderr if text.startswith("warning") else sys.stdout)


def _open_data(s: Settings, origin: Origin, ranks: Ranks) -> tuple[loader.Dataset, loader.Split, loader.Split | None]:
    data = loader.Dataset(s.dataset, origin.folder)
    if origin.folder:
        tokenizer.check_same(data.tokenizer, origin.folder.files, s.dataset, origin.folder.name)
    train = data.split("train", s.block_size, origin.shape.vocab_size)
    val = data.split("val", s.block_size, origin.shape.vocab_size) if s.eval_iters else None
    for split in (train, val):
        if split and split.note:
            _say(split.note, ranks)
    full = train.lengths.mean() / s.block_size if train.lengths is not None else 1
    if full < 0.5 and s.trains and not s.step_tokens:
        planned = s.rows * s.block_size
        _say(
            f"steps are mostly empty: {full * planned:,.0f} tokens of {planned:,}; --step_tokens={planned} fills them",
            ranks,
        )
    return data, train, val


def _progress(s: Settings, origin: Origin, record: dict[str, Any], ranks: Ranks) -> Progress:
    if origin.folder and origin.folder.state and origin.resumed:
        progress = resuming.progress_of(origin.folder)
        if not s.eval_only:
            resuming.follow_data(s, origin.folder, record["data"], progress, ranks.rank)
        return progress
    manifest = manifest_of(origin.folder.path) if origin.folder and s.eval_only else None
    return Progress(identity(s.init_from), wandb_id=secrets.token_hex(8), iter=manifest.step if manifest else 0)
