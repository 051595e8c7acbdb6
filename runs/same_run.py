"""Whether the checkpoint in `out_dir` is of the run that a command describes. Every difference is named."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from checkpoint.folder import Folder
from checkpoint.outdir import manifest_of
from common import fingerprint as _places
from common.errors import Refusal, _warn
from configure.settings import REPLACES, SHAPE, Settings
from zoo import forks

WAY_OUT = "choose another out_dir, continue it with --init_from=resume, or replace it with --overwrite=True"
# These are compared in other ways: the data by its content, and the model by its shape.
_ELSEWHERE = ("dataset", *SHAPE, "qkv_bias", *(field.name for field in forks.ADDED))
# A command that leaves these out still describes the same run. They give its length, its reports and its machine.
_INCIDENTAL = (
    *("max_iters", "epochs", "log_interval", "eval_interval", "eval_iters", "save", "save_minutes"),
    *("always_save_checkpoint", "wandb_log", "wandb_project", "wandb_run_name", "threads", "tile_size", "recompute"),
    *("state_dir", "state_ram_gb", "gpu_memory_gb", "host_memory_gb", "device", "dtype", "compile", "more_val"),
)


def identity(init_from: str) -> str:
    """As a checkpoint records it, so that it means the same from any folder."""
    return str(_absolute(init_from)) if init_from != "scratch" and Path(init_from).expanduser().exists() else init_from


def _absolute(name: str) -> Path:
    path = Path(name).expanduser().absolute()
    return path.parent.resolve() / path.name  # a link such as `latest` stays a link


def source_of(folder: Path) -> dict[str, Any] | None:
    """What a run records of the model that it begins with."""
    fingerprint, manifest = _places.model_fingerprint(folder), manifest_of(folder)
    return {"fingerprint": fingerprint, "run": manifest and manifest.run} if fingerprint else None


def _names_itself(s: Settings, checkpoint: Folder) -> bool:
    return Path(s.init_from).expanduser().resolve() == checkpoint.path


def check_source(s: Settings, checkpoint: Folder) -> None:
    if s.init_from == "resume" or _names_itself(s, checkpoint):
        return
    state, manifest = checkpoint.state or {}, manifest_of(checkpoint.path)
    began = state.get("progress", {}).get("init_from") or (manifest and manifest.init_from) or ""
    then = state.get("source")
    now = None if s.init_from == "scratch" else source_of(Path(s.init_from).expanduser())
    if then and now and then["fingerprint"] == now["fingerprint"]:
        return
    moved_along = began.startswith("/") and _absolute(s.init_from) in _places.candidates(began, checkpoint.path)
    if identity(s.init_from) != began and not moved_along:
        raise Refusal(f"{checkpoint.name} is a run that began with init_from={began}, not {s.init_from}; {WAY_OUT}")
    if not (then and now) or (manifest and now["run"] == manifest.run):  # it may have moved its own link, such as best
        return
    changed = f"{s.init_from} has changed since the run in {s.out_dir} began with it"
    if not then["run"] or (then["run"] != now["run"] and not checkpoint.adapter):  # adapters keep their own base
        raise Refusal(f"{changed}; {WAY_OUT}")
    _warn(f"{changed}, as another run saves there. This run continues from its own checkpoint")


def changed_settings(s: Settings, given: dict[str, Any], checkpoint: Folder) -> dict[str, str]:
    """For each that differs from the checkpoint's record, words that say how."""
    recorded = (checkpoint.state or {}).get("settings", {})
    now = asdict(s) | {name: given.get(name, recorded.get(name)) for name in ("device", "dtype", "compile")}
    names = [name for name in recorded if name in now and name not in _ELSEWHERE and now[name] != recorded[name]]
    return {name: f"{name}={now[name]} (it had {recorded[name]})" for name in names}


def check_settings(s: Settings, given: dict[str, Any], checkpoint: Folder) -> None:
    """A setting may be changed on purpose, but not by being left out.

    A command whose `init_from` is the checkpoint itself reads as a new run, so there none may differ.
    """
    meant = {*given, *(name for pair in REPLACES.items() if given.keys() & pair for name in pair)}
    allowed = {*_INCIDENTAL, *(() if _names_itself(s, checkpoint) else meant)}
    if others := [how for name, how in changed_settings(s, given, checkpoint).items() if name not in allowed]:
        raise Refusal(
            f"{checkpoint.name} is another run than this command describes, which has {', '.join(others)}; {WAY_OUT}"
        )
