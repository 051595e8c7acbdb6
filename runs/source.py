"""Where a run's weights come from: its own checkpoint, another model, or nowhere. A mismatch is refused."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import model
from checkpoint import folder as checkpoint
from checkpoint.outdir import manifest_of
from common.errors import Refusal
from configure.settings import SHAPE, Settings, for_run, listed, new_model
from data import loader
from runs import resume, same_run, trainable
from runs.same_run import WAY_OUT
from zoo import families, forks


@dataclass
class Origin:
    shape: model.GPT
    folder: checkpoint.Folder | None = None  # None: from scratch
    resumed: bool = False
    ragged: bool = False  # the data set holds conversations
    shared: int = 0  # the ids that a teacher has too


def find_origin(
    s: Settings, given: dict[str, Any], latest: Path | None = None, reading: ExitStack | None = None
) -> Origin:
    """The checkpoint `latest` if there is one, else `init_from`. No weights are read or downloaded.

    The folder stays whole until `reading` closes.
    """
    meta = loader.describe(s.dataset)
    if latest and (latest.is_symlink() or checkpoint.holds_a_model(latest)) and _may_continue(s, given):
        folder = checkpoint.Folder(str(latest), reading=reading)
        _check_continues(s, given, folder, meta.vocab_size)
        origin = Origin(folder.shape, folder, resumed=True)
    elif s.init_from == "resume":
        raise Refusal(f"init_from=resume, but there is no checkpoint at {Path(s.out_dir) / 'latest'}")
    elif s.init_from == "scratch":
        origin = Origin(new_model(s, meta.vocab_size))
    else:
        folder = checkpoint.Folder(s.init_from, reading=reading)
        if s.random_init:
            folder.leave_out_all_but_text()
        origin = Origin(replace(folder.shape, **forks.chosen(s)), folder)
    forks._check_names(origin.shape)
    if origin.folder and not s.eval_only:
        families.check_trainable(origin.folder.config, origin.folder.name, s.block_size)
    ragged = s._sides == 2 or any(loader.describe(name).conversations for name in (s.dataset, *listed(s.more_val)))
    return replace(origin, shape=for_run(trainable.tuned(s, origin.shape, origin.folder), s), ragged=ragged)


def _may_continue(s: Settings, given: dict[str, Any]) -> bool:
    """Whether a checkpoint in `out_dir` goes before `init_from`. An evaluation is of the model that it names."""
    names_a_model = s.init_from != "resume" and (s.init_from != "scratch" or "init_from" in given)
    return not s.overwrite and not (s.eval_only and names_a_model)


def _check_continues(s: Settings, given: dict[str, Any], folder: checkpoint.Folder, vocabulary: int | None) -> None:
    folder.check_record()
    if folder.state is None and not s.eval_only:
        raise Refusal(
            f"{folder.name} holds weights but no optimizer state ({checkpoint.STATE}), so it cannot be resumed; "
            f"start a new run from them with --init_from={folder.name}, and another out_dir or --overwrite=True"
        )
    same_run.check_source(s, folder)
    if not s.eval_only:
        resume.check_same_kind_of_run(s, folder, WAY_OUT)
    wanted = {name: given[name] for name in SHAPE if given.get(name) is not None and s.init_from == "resume"}
    wanted |= forks.chosen(s)
    if s.init_from == "scratch":
        new = new_model(s, vocabulary)
        wanted = {"__class__": type(new), **vars(new)}
    for name, value in wanted.items():
        if (has := getattr(folder.shape, name)) != value:
            raise Refusal(f"the checkpoint {folder.name} has {name}={has}, but the settings say {value}; {WAY_OUT}")
    if not s.eval_only:
        same_run.check_settings(s, given, folder)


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
