"""Reads a checkpoint's settings, and checks that a command describes its run or names what differs."""

import glob
import os
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from checkpoint.folder import STATE, Folder
from checkpoint.outdir import manifest_of
from common import fingerprint
from common.errors import Refusal, warn
from configure.settings import REPLACES, Settings, new_model, on_resuming, settings_of
from data import loader
from zoo import forks

_WAY_OUT = "choose another out_dir, continue it with --init_from=resume, or replace it with --overwrite=True"
_ABOUT_SAVING = ("keep_checkpoints", "keep_optimizers", "save_optimizer")


def recorded_settings(checkpoint: Folder) -> dict[str, Any]:
    recorded = (checkpoint.state or {}).get("settings", {})
    if unknown := sorted(recorded.keys() - {field.name for field in fields(Settings)}):
        raise Refusal(
            f"{checkpoint.name} was saved with the setting {unknown[0]}, which this nanomega does not have. "
            f"Continue it with the code that saved it, or take its weights into a new run, with "
            f"--init_from={checkpoint.name} and another out_dir"
        )
    return dict(recorded)


def settings_to_go_on_with(checkpoint: Folder, recorded: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Puts the `given` settings on top of the recorded ones."""
    needed = {"dataset"} if given.get("eval_only") else {"dataset", "learning_rate"}
    if checkpoint.state and not recorded and needed - given.keys():
        raise Refusal(
            f"{checkpoint.name} recorded no settings; give them again, at least --{' and --'.join(sorted(needed))}"
        )
    data = (checkpoint.state or {}).get("data", {})
    if data.get("folder") and "dataset" not in given:  # its name may mean another folder from here
        recorded = recorded | {"dataset": _own_data(checkpoint, data, recorded["dataset"])}
    return recorded | {REPLACES[name]: None for name in given.keys() & REPLACES} | given


def _own_data(checkpoint: Folder, data: dict[str, Any], name: str) -> str:
    if found := loader.find_again(data["folder"], data["train"], checkpoint.path):
        return str(found)
    out_dir = str(checkpoint.path.parent)
    if data.get("out_dir", out_dir) != out_dir:
        raise Refusal(
            f"{checkpoint.name} has moved, and the data that it was trained on is neither beside it nor at "
            f"{data['folder']}; name that data, or other data to go on with, with --dataset"
        )
    return data["folder"] if loader.find(data["folder"]) else name


def trunk(settings: Settings) -> str:
    """Returns the checkpoint that `branch_from` names. A shell does not expand a pattern inside a flag."""
    name = os.path.expanduser(str(settings.branch_from))
    found = [name] if os.path.exists(name) else sorted(glob.glob(name))
    if len(found) != 1:
        raise Refusal(f"branch_from={name} must name one checkpoint, and names {', '.join(found) or 'none'}")
    return found[0]


def check_branch(settings: Settings, checkpoint: Folder, is_own: bool) -> None:
    """`is_own` says that the checkpoint is the one in out_dir, and not the trunk's."""
    name = str(settings.branch_from)
    began = (checkpoint.state or {}).get("branch_from", "")
    if is_own and began != str(absolute(name)) and not _has_moved_along(began, name, checkpoint):
        raise Refusal(f"{settings.out_dir} holds another run than a branch from {name}; choose another out_dir")
    if not is_own and checkpoint.path.parent == Path(settings.out_dir).expanduser().resolve():
        raise Refusal(f"{name} is a checkpoint of the run in {settings.out_dir}; a branch needs another out_dir")
    if not is_own and checkpoint.state is None:
        raise Refusal(
            f"{name} has no optimizer state to branch from; keep_optimizers keeps that in older checkpoints, and "
            f"--init_from={checkpoint.name} starts a new run from the weights"
        )


def check(settings: Settings, given: dict[str, Any], checkpoint: Folder) -> None:
    if checkpoint.state is None and not settings.trains and not settings.eval_only:
        raise Refusal(f"{checkpoint.name} holds a model already; choose another out_dir, or give --overwrite=True")
    if checkpoint.state is None and not settings.eval_only:
        raise Refusal(
            f"{checkpoint.name} holds weights but no optimizer state ({STATE}), so it cannot be resumed; start a new "
            f"run from them with --init_from={checkpoint.name}, and another out_dir or --overwrite=True"
        )
    if settings.init_from != "resume" and not _names_itself(settings, checkpoint):
        _check_source(settings, checkpoint)
    if not settings.eval_only:
        _check_fixed_settings(settings, checkpoint)
    _check_model(settings, given, checkpoint)
    if not settings.eval_only:
        _check_other_settings(settings, given, checkpoint)


def identity(init_from: str) -> str:
    """Returns `init_from` as a checkpoint records it, so that it means the same from any folder."""
    return str(absolute(init_from)) if init_from != "scratch" and Path(init_from).expanduser().exists() else init_from


def absolute(name: str) -> Path:
    path = Path(name).expanduser().absolute()
    return path.parent.resolve() / path.name  # a link such as `latest` stays a link


def source_record(folder: Path) -> dict[str, Any] | None:
    """Returns what a run records of the model that it begins with."""
    manifest = manifest_of(folder)
    found = fingerprint.of_model(folder)
    return {"fingerprint": found, "run": manifest and manifest.run} if found else None


def _names_itself(settings: Settings, checkpoint: Folder) -> bool:
    """An example is `--init_from=out/latest --out_dir=out`."""
    return Path(settings.init_from).expanduser().resolve() == checkpoint.path


def _has_moved_along(began: str, init_from: str, checkpoint: Folder) -> bool:
    """An example is a run that began with /old/base, and has been copied to /new/run together with /new/base."""
    return began.startswith("/") and absolute(init_from) in fingerprint.candidates(began, checkpoint.path)


def _check_source(settings: Settings, checkpoint: Folder) -> None:
    init_from = settings.init_from
    state = checkpoint.state or {}
    manifest = manifest_of(checkpoint.path)
    began = state.get("progress", {}).get("init_from") or (manifest and manifest.init_from) or ""
    then = state.get("source")
    now = source_record(Path(init_from).expanduser()) if settings.pretrained else None
    if then and now and then["fingerprint"] == now["fingerprint"]:  # it is the same model, under whatever name
        return
    if identity(init_from) != began and not _has_moved_along(began, init_from, checkpoint):
        raise Refusal(f"{checkpoint.name} is a run that began with init_from={began}, not {init_from}; {_WAY_OUT}")
    if not (then and now):  # it is from scratch or from the hub, so there is no content to compare
        return
    if manifest and now["run"] == manifest.run:  # the run began with its own out/best, and has moved that link
        return
    source_went_on = then["run"] and then["run"] == now["run"]  # the run began with other/latest, and other saved again
    holds_the_base = then["run"] and checkpoint.adapter  # an adapter holds the checkpoint that it began with
    changed = f"{init_from} has changed since the run in {settings.out_dir} began with it"
    has_trained = state.get("progress", {}).get("iter")  # a merge or a conversion would stay one of the old weights
    if not (has_trained and (source_went_on or holds_the_base)):
        raise Refusal(f"{changed}; {_WAY_OUT}")
    warn(f"{changed}, as another run saves there. This run continues from its own checkpoint")


def _check_fixed_settings(settings: Settings, checkpoint: Folder) -> None:
    """Settings that decide what the checkpoint holds cannot change in the middle of a run."""
    state = checkpoint.state or {}
    for name in on_resuming("fixed"):
        then = state.get("settings", {}).get(name, getattr(Settings, name))
        now = getattr(settings, name)
        if then != now:
            raise Refusal(f"{checkpoint.name} is a run that began with {name}={then}, not {now}; {_WAY_OUT}")
    if checkpoint.adapter and checkpoint.adapter.alpha != state.get("adapter_alpha"):
        raise Refusal(
            f"{checkpoint.path / 'adapter_config.json'} is damaged: lora_alpha has changed since it was saved"
        )


def _check_model(settings: Settings, given: dict[str, Any], checkpoint: Folder) -> None:
    has = {"__class__": type(checkpoint.model), **settings_of(checkpoint.model), **vars(checkpoint.model)}
    wanted = forks.chosen(settings)
    if settings.init_from == "resume":
        wanted |= {name: given[name] for name in on_resuming("model") if given.get(name) is not None}
    elif settings.init_from == "scratch":
        model = new_model(settings, loader.describe(settings.dataset).vocab_size)
        wanted = {"__class__": type(model), **vars(model)}
    for name, value in wanted.items():
        if has.get(name) != value:
            raise Refusal(
                f"the checkpoint {checkpoint.name} has {name}={has.get(name)}, but the settings say {value}; {_WAY_OUT}"
            )


def changed_settings(settings: Settings, given: dict[str, Any], checkpoint: Folder) -> dict[str, str]:
    """Maps each setting that differs from the checkpoint's record to words that say how."""
    recorded = (checkpoint.state or {}).get("settings", {})
    now = asdict(settings) | {name: given.get(name, recorded.get(name)) for name in on_resuming("machine")}
    compared = [name for name in recorded if name in now and name not in on_resuming("model", "data")]
    return {name: f"{name}={now[name]} (it had {recorded[name]})" for name in compared if now[name] != recorded[name]}


def _check_other_settings(settings: Settings, given: dict[str, Any], checkpoint: Folder) -> None:
    """A setting may be changed on purpose, but not by being left out.

    A command whose `init_from` is the checkpoint itself reads as a new run, so there none may differ.
    """
    allowed = set(on_resuming("free", "machine"))
    if not _names_itself(settings, checkpoint):
        allowed |= {*given, *(name for pair in REPLACES.items() if given.keys() & pair for name in pair)}
    if others := [how for name, how in changed_settings(settings, given, checkpoint).items() if name not in allowed]:
        raise Refusal(
            f"{checkpoint.name} is another run than this command describes, which has {', '.join(others)}; {_WAY_OUT}"
        )


def check_finished(settings: Settings, given: dict[str, Any], checkpoint: Folder) -> None:
    """A run with no step left can only be the one that the command describes, or a sweep would report it as another."""
    harmless = {*on_resuming("free", "machine"), *_ABOUT_SAVING} - {"max_iters", "epochs", "dtype"}
    if others := [how for name, how in changed_settings(settings, given, checkpoint).items() if name not in harmless]:
        raise Refusal(
            f"{checkpoint.name} has no step left to take with {', '.join(others)}; choose another out_dir, replace "
            "it with --overwrite=True, or train on with a higher max_iters"
        )
