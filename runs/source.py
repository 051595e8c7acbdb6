"""Decides where a run's weights come from: its own checkpoint, a pretrained model, or random numbers."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from checkpoint.folder import Folder, open_folder
from checkpoint.outdir import OutDir
from common.errors import Refusal
from configure.settings import Settings, complete, new_model, with_fields, with_regularisers
from data import loader
from engine.ranks import Ranks
from layers.architecture import Model
from plan.work import Work
from runs import resume, same_run
from runs.datasets import check_pairs
from runs.trainable import choose_trainable
from zoo import families, forks


@dataclass(frozen=True)
class Source:
    settings: Settings  # with init_from=resume, these include what the checkpoint recorded
    given: dict[str, Any]  # the settings that this command gave
    chosen: dict[str, Any]  # those, and with init_from=resume the recorded ones too
    work: Work
    folder: Folder | None  # None for a run from scratch
    checkpoint: Path | None  # the run's own, if it is resumed
    scorer: dict[str, Any] | None = None  # describes the reference or the teacher, if the objective has one

    @property
    def resumed(self) -> bool:
        return self.checkpoint is not None


def newest_checkpoint(settings: Settings, given: dict[str, Any]) -> Path | None:
    """A checkpoint in `out_dir` goes before `init_from`, but an evaluation is of the model that it names."""
    names_a_model = settings.init_from != "resume" and (settings.pretrained or "init_from" in given)
    if settings.overwrite or (settings.eval_only and names_a_model):
        return None
    return OutDir(settings.out_dir, Ranks()).newest()


def find_source(settings: Settings, given: dict[str, Any], reading: ExitStack | None = None) -> Source:
    """No weights are read or downloaded. The source's folder stays whole until `reading` closes."""
    newest = newest_checkpoint(settings, given)
    chosen, folder = given, None
    model: Model
    if newest:
        folder = open_folder(str(newest), reading=reading)
        folder.check_record()
        recorded = resume.recorded_settings(folder)
        if settings.init_from == "resume":
            chosen = resume.settings_to_go_on_with(folder, recorded, given)
            settings = complete(Settings(**chosen))
        same_run.check(settings, given, folder)
        model = folder.model
    elif settings.init_from == "resume":
        raise Refusal(f"init_from=resume, but there is no checkpoint at {Path(settings.out_dir) / 'latest'}")
    elif settings.pretrained:
        folder = open_folder(settings.init_from, reading=reading)
        folder = folder.text_only() if settings.random_init else folder
        model = with_fields(folder.model, forks.chosen(settings))
    else:
        model = new_model(settings, loader.describe(settings.dataset).vocab_size)

    forks.check_fields(model)
    if folder and not settings.eval_only:
        families.check_trainable(folder.config, folder.name, settings.block_size)
    if loader.find(settings.dataset) or settings.dataset == "stdlib":
        check_pairs(settings, settings.dataset)
    work = choose_trainable(settings, with_regularisers(model, settings), folder).under(settings)
    return Source(settings, given, chosen, work, folder, folder.path if folder and newest else None)
