"""From settings to a running engine, in the order that refuses soonest: model, memory, disk, data, weights."""

import contextlib
import dataclasses
import math
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

import checkpoint
import cpu_adam
import families
import hub
import model
import state
from configure import machine
from configure.plan import Plan, Planner, checkpoint_room
from configure.settings import SHAPE, Settings, for_run, new_model
from data import loader, tokenizer
from device import Device
from disk import Scratch
from ranks import Ranks
from refusal import Refusal
from replay import Runner
from saves import OutDir, Progress, restore
from stream import Engine


@dataclass
class Origin:
    """Where a run's weights come from."""

    shape: model.GPT
    folder: checkpoint.Folder | None = None  # None: from scratch
    resumed: bool = False
    ragged: bool = False  # the data set holds conversations


@dataclass
class Run:
    s: Settings
    shape: model.GPT
    engine: Engine
    train: loader.Split
    val: loader.Split | None
    out: OutDir
    progress: Progress
    resumed: bool
    files: hub.Files  # what a checkpoint holds beside its tensors


def _identity(init_from: str) -> str:
    path = Path(init_from).expanduser()
    return str(path.absolute().parent.resolve() / path.name) if init_from != "scratch" and path.exists() else init_from


def find_origin(s: Settings, given: dict[str, Any], latest: Path | None = None) -> Origin:
    """The checkpoint `latest` if there is one, else `init_from`. No weights are read or downloaded."""
    meta = loader.describe(s.dataset)
    if latest and (latest.is_symlink() or (latest / "config.json").exists()) and not s.overwrite:
        folder = checkpoint.Folder(str(latest))
        _check_continues(s, given, folder, meta.vocab_size)
        origin = Origin(folder.shape, folder, resumed=True)
    elif s.init_from == "resume":
        raise Refusal(f"init_from=resume, but there is no checkpoint at {Path(s.out_dir) / 'latest'}")
    elif s.init_from == "scratch":
        origin = Origin(new_model(s, meta.vocab_size))
    else:
        folder = checkpoint.Folder(s.init_from)
        origin = Origin(folder.shape, folder)
    window = origin.folder and families.sliding_window(origin.folder.config)
    if window and s.block_size > window:
        raise Refusal(f"{s.init_from} has a sliding window, which is not implemented; keep block_size within {window}")
    return replace(origin, shape=for_run(origin.shape, s), ragged=meta.conversations)


def _check_continues(s: Settings, given: dict[str, Any], folder: checkpoint.Folder, vocabulary: int | None) -> None:
    way_out = "choose another out_dir, continue it with --init_from=resume, or replace it with --overwrite=True"
    if folder.state is None:
        raise Refusal(f"{folder.name} has no {checkpoint.STATE}, so it cannot be continued; choose another out_dir")
    began = folder.state.get("progress", {}).get("init_from")
    if s.init_from != "resume" and _identity(s.init_from) != began and Path(s.init_from).resolve() != folder.path:
        raise Refusal(f"{folder.name} is a run that began with init_from={began}, not {s.init_from}; {way_out}")
    wanted = {name: given[name] for name in SHAPE if given.get(name) is not None and s.init_from == "resume"}
    if s.init_from == "scratch":
        wanted = dataclasses.asdict(new_model(s, vocabulary))
    for name, value in wanted.items():
        if (has := getattr(folder.shape, name)) != value:
            raise Refusal(f"the checkpoint {folder.name} has {name}={has}, but the settings say {value}; {way_out}")


@contextlib.contextmanager
def open_engine(s: Settings, origin: Origin, plan: Plan, device: Device) -> Iterator[Engine]:
    """Allocate the host state and the device's buffers, and fill in the weights."""
    train, units, ranks = not s.eval_only, model.units(origin.shape), device.ranks
    threads = s.threads or max(1, machine.cores() // ranks.local_size)
    if not s.on_gpu:
        torch.set_num_threads(threads)
    elif origin.ragged:  # cuDNN builds a graph for every new length
        torch.backends.cuda.enable_cudnn_sdp(False)
    with contextlib.ExitStack() as stack:
        scratch = None
        if s.state_dir and train:
            scratch = Scratch(Path(s.state_dir).expanduser(), plan.scratch // ranks.local_size)
            stack.callback(scratch.close)
        if train:
            cpu_adam.kernel()
        stack.callback(device.close)
        states = state.allocate(units, device, train, scratch)
        if origin.folder:
            ranks.together(partial(origin.folder.load, states, optimizer=origin.resumed and train))
        else:
            state.initialise(states, s.seed)
        engine = Engine(
            units,
            states,
            device,
            Runner(bool(s.compile), origin.ragged),
            grad_clip=s.grad_clip,
            clip_mode=s.clip_mode,
            chunk=plan.chunk,
            spill=plan.spill,
            spill_size=plan.spill_size,
            threads=max(1, threads - 1) if s.on_gpu else threads,  # a core stays free to feed the GPU
        )
        stack.callback(engine.close)
        yield engine


def plan_run(s: Settings, origin: Origin, ranks: Ranks, show: bool = True) -> Plan:
    planner = Planner(s, ranks, origin.ragged)
    if show and ranks.rank == 0:
        print(planner.describe(s, origin.shape))
    return planner.check(s, origin.shape)


@contextlib.contextmanager
def open_run(s: Settings, given: dict[str, Any]) -> Iterator[Run | None]:
    """A run that is ready for its next step; None after a dry run."""
    ranks = Ranks()
    out = OutDir(s.out_dir, ranks)
    plan = plan_run(s, origin := find_origin(s, given, out.latest), ranks)
    if s.dry_run:
        yield None
        return
    with contextlib.ExitStack() as stack:
        device = Device(str(s.device), s.torch_dtype, ranks)
        ranks.connect(device.where)
        ranks.together(lambda: out.lock(stack), everyone=False)
        if s.save and not s.eval_only:
            ranks.together(lambda: out.check_room(checkpoint_room(s, origin.shape)), everyone=False)

        data = loader.Dataset(s.dataset, origin.folder)
        if origin.folder:
            tokenizer.check_same(data.tokenizer, origin.folder.files, s.dataset, origin.folder.name)
        train = data.split("train", s.block_size, origin.shape.vocab_size)
        val = data.split("val", s.block_size, origin.shape.vocab_size) if s.eval_iters else None
        for note in (split.note for split in (train, val) if split and split.note and ranks.rank == 0):
            print(note)
        if s.epochs is not None:
            s = replace(s, max_iters=math.ceil(round(s.epochs * len(train) / s.rows, 9)))

        engine = stack.enter_context(open_engine(s, origin, plan, device))
        progress = Progress(_identity(s.init_from), wandb_id=secrets.token_hex(8))
        if origin.folder and origin.resumed:
            progress = restore(origin.folder, engine)
        if not s.eval_only and (s.save or s.overwrite):  # only now: a run that is refused has removed nothing
            ranks.together(lambda: out.tidy(s.overwrite), everyone=False)
        yield Run(s, origin.shape, engine, train, val, out, progress, origin.resumed, _side_files(s, origin, data))
        engine.drain()
    ranks.close()


def _side_files(s: Settings, origin: Origin, data: loader.Dataset) -> hub.Files:
    """The config; the data's tokenizer, whose chat template was trained on, else the model's; the stop tokens."""
    source, theirs = (origin.folder.config, origin.folder.files) if origin.folder else ({}, {})
    config = families.write_config(origin.shape, source, str(s.dtype), s.block_size)
    generation = {key: config.get(key) for key in ("bos_token_id", "eos_token_id")}
    generation |= hub.parse_json(theirs.get("generation_config.json", b"{}"), "generation_config.json")
    generation.pop("_from_model_config", None)  # or transformers would go back to the config's stop token
    if stops := list(dict.fromkeys([*tokenizer.stop_ids(generation), *data.meta.stop_ids])):
        generation["eos_token_id"] = stops
    files = data.tokenizer if data.meta.conversations or not tokenizer.present(theirs) else theirs
    return files | {"config.json": hub.to_json(config), "generation_config.json": hub.to_json(generation)}
