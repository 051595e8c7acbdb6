"""From settings to a running engine, in the order that refuses soonest: model, memory, disk, data, weights."""

import contextlib
import math
import secrets
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

import checkpoint
import cpu_adam
import families
import hub
import model
import state
from configure import advice, forks, machine, settings
from configure.plan import Plan, Planner, checkpoint_room
from configure.settings import SHAPE, Settings, for_run, new_model
from data import loader, tokenizer
from device import Device
from disk import Scratch
from formats import adapter
from formats.arrangement import PLAIN, Arrangement
from ranks import Ranks
from refusal import Refusal
from replay import Runner
from runs import choice, resuming, stopping
from runs.outdir import OutDir, Progress, manifest_of
from runs.run import Run
from stream import Engine


@dataclass
class Origin:
    """Where a run's weights come from."""

    shape: model.GPT
    folder: checkpoint.Folder | None = None  # None: from scratch
    resumed: bool = False
    ragged: bool = False  # the data set holds conversations


def _identity(init_from: str) -> str:
    path = Path(init_from).expanduser()
    return str(path.absolute().parent.resolve() / path.name) if init_from != "scratch" and path.exists() else init_from


def find_origin(s: Settings, given: dict[str, Any], latest: Path | None = None) -> Origin:
    """The checkpoint `latest` if there is one, else `init_from`. No weights are read or downloaded."""
    meta = loader.describe(s.dataset)
    folder = None
    if latest and (latest.is_symlink() or checkpoint.holds_a_model(latest)) and not s.overwrite:
        folder = checkpoint.Folder(str(latest))
    if folder and not (s.eval_only and _names_another_model(s, folder)):
        _check_continues(s, given, folder, meta.vocab_size)
        origin = Origin(folder.shape, folder, resumed=True)
    elif s.init_from == "resume":
        raise Refusal(f"init_from=resume, but there is no checkpoint at {Path(s.out_dir) / 'latest'}")
    elif s.init_from == "scratch":
        origin = Origin(new_model(s, meta.vocab_size))
    else:
        folder = checkpoint.Folder(s.init_from)
        if s.random_init:
            folder.leave_out_all_but_text()
        origin = Origin(replace(folder.shape, **forks.chosen(s)), folder)
    if origin.folder and not s.eval_only:
        families.check_trainable(origin.folder.config, origin.folder.name, s.block_size)
    return replace(origin, shape=for_run(choice.tuned(s, origin.shape, origin.folder), s), ragged=meta.conversations)


def _began_with(folder: checkpoint.Folder) -> str | None:
    manifest = manifest_of(folder.path)
    return (folder.state or {}).get("progress", {}).get("init_from") or (manifest and manifest.init_from)


def _names_another_model(s: Settings, folder: checkpoint.Folder) -> bool:
    """Whether `init_from` is a model, and neither this checkpoint nor what its run began with."""
    if s.init_from in ("scratch", "resume") or Path(s.init_from).resolve() == folder.path:
        return False
    inside_out_dir = Path(s.init_from).resolve().parent == folder.path.parent
    return (s.eval_only and inside_out_dir) or _identity(s.init_from) != _began_with(folder)


def _check_continues(s: Settings, given: dict[str, Any], folder: checkpoint.Folder, vocabulary: int | None) -> None:
    way_out = "choose another out_dir, continue it with --init_from=resume, or replace it with --overwrite=True"
    folder.check_record()
    if folder.state is None and not s.eval_only:
        raise Refusal(
            f"{folder.name} holds weights but no optimizer state ({checkpoint.STATE}), so it cannot be resumed; "
            f"start a new run from them with --init_from={folder.name}, and another out_dir or --overwrite=True"
        )
    began = _began_with(folder)
    if _names_another_model(s, folder) or (s.init_from == "scratch" and began != "scratch"):
        raise Refusal(f"{folder.name} is a run that began with init_from={began}, not {s.init_from}; {way_out}")
    if not s.eval_only:
        resuming.check_same_kind_of_run(s, folder, way_out)
    wanted = {name: given[name] for name in SHAPE if given.get(name) is not None and s.init_from == "resume"}
    wanted |= forks.chosen(s)
    if s.init_from == "scratch":
        wanted = vars(new_model(s, vocabulary))
    for name, value in wanted.items():
        if (has := getattr(folder.shape, name)) != value:
            raise Refusal(f"the checkpoint {folder.name} has {name}={has}, but the settings say {value}; {way_out}")


@contextlib.contextmanager
def open_engine(s: Settings, origin: Origin, plan: Plan, device: Device) -> Iterator[Engine]:
    """Allocate the host state and the device's buffers, and fill in the weights."""
    train, units, ranks = s.trains, model.units(origin.shape), device.ranks
    threads = s.threads or max(1, machine.cores() // ranks.local_size)
    if not s.on_gpu:
        torch.set_num_threads(threads)
    elif origin.ragged:  # cuDNN builds a graph for every new length
        torch.backends.cuda.enable_cudnn_sdp(False)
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
            Runner(bool(s.compile), origin.ragged, origin.shape.length_multiple),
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
        _check_base_will_stay(s, origin)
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
        files = _side_files(s, origin, data)
        arrangement = origin.folder.arrangement if origin.folder else PLAIN
        if origin.folder and origin.shape.tuning.rank:
            files, arrangement = _for_adapters(origin.folder, origin.shape, files)
            record["adapter_alpha"] = origin.shape.tuning.alpha
        yield Run(
            s, origin.shape, engine, train, val, out, progress, origin.resumed, files, record, arrangement, most_tokens
        )
        engine.drain()
    ranks.close()


def _check_base_will_stay(s: Settings, origin: Origin) -> None:
    """An adapter's checkpoint only names its base."""
    if not origin.folder or s.random_init:
        raise Refusal("adapters need a base model's weights: name one with init_from, or give --save=False")
    if origin.folder.base.path.parent == Path(s.out_dir).expanduser().resolve() and manifest_of(
        origin.folder.base.path
    ):
        raise Refusal(
            f"the adapters' checkpoints would replace their base, {origin.folder.base.name}; choose another out_dir"
        )


def _for_adapters(source: checkpoint.Folder, shape: model.GPT, files: hub.Files) -> tuple[hub.Files, Arrangement]:
    base, body = source.base, families.text_modules(source.config)
    name = base.name if base.commit else str(base.path)
    theirs = adapter.files(
        shape.tuning, model.units(shape), body, name, base.commit, source.base_checksum, forks.beyond(shape, base.shape)
    )
    return {name: data for name, data in files.items() if name != "config.json"} | theirs, Arrangement.for_adapter(body)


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
    return Progress(_identity(s.init_from), wandb_id=secrets.token_hex(8), iter=manifest.step if manifest else 0)


def _side_files(s: Settings, origin: Origin, data: loader.Dataset) -> hub.Files:
    """The config; the data's tokenizer, whose chat template was trained on, else the model's; the stop tokens."""
    source, theirs = (origin.folder.config, origin.folder.files) if origin.folder else ({}, {})
    config = families.write_config(origin.shape, source, str(s.dtype), s.block_size)
    generation = {key: config.get(key, families.text_of(config).get(key)) for key in ("bos_token_id", "eos_token_id")}
    generation |= hub.parse_json(theirs.get("generation_config.json", b"{}"), "generation_config.json")
    generation.pop("_from_model_config", None)  # or transformers would go back to the config's stop token
    if stops := list(dict.fromkeys([*tokenizer.stop_ids(generation), *data.meta.stop_ids])):
        generation["eos_token_id"] = stops
    files = data.tokenizer if data.meta.conversations or not tokenizer.present(theirs) else theirs
    files = files | {name: theirs[name] for name in checkpoint.PROCESSOR_FILES if name in theirs}
    if "chat_template.json" in files and "chat_template.jinja" in files:  # a processor would prefer the first
        files["chat_template.json"] = hub.to_json({"chat_template": files["chat_template.jinja"].decode()})
    return files | {"config.json": hub.to_json(config), "generation_config.json": hub.to_json(generation)}
