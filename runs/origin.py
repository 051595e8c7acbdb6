"""Where a run's weights come from: its own checkpoint, another model, or nowhere. A mismatch is refused."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import checkpoint
import families
import model
from configure import forks
from configure.settings import SHAPE, Settings, for_run, new_model
from data import loader
from refusal import Refusal
from runs import choice, resuming
from runs.outdir import manifest_of


@dataclass
class Origin:
    shape: model.GPT
    folder: checkpoint.Folder | None = None  # None: from scratch
    resumed: bool = False
    ragged: bool = False  # the data set holds conversations


def identity(init_from: str) -> str:
    """As a checkpoint records it, so that it means the same from any folder."""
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
    return (s.eval_only and inside_out_dir) or identity(s.init_from) != _began_with(folder)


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


def check_base_will_stay(s: Settings, origin: Origin) -> None:
    """An adapter's checkpoint only names its base."""
    if not origin.folder or s.random_init:
        raise Refusal("adapters need a base model's weights: name one with init_from, or give --save=False")
    if origin.folder.base.path.parent == Path(s.out_dir).expanduser().resolve() and manifest_of(
        origin.folder.base.path
    ):
        raise Refusal(
            f"the adapters' checkpoints would replace their base, {origin.folder.base.name}; choose another out_dir"
        )
