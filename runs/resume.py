"""Continues a run as itself: with its own settings, on its own data, from its own place in that data."""

import itertools
import math
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from checkpoint import folder as checkpoint
from checkpoint.outdir import Progress
from common.errors import Refusal, _warn
from configure.settings import REPLACES, Settings
from data import loader
from runs.run import Run, rows_in_epochs
from stream import Engine

_OF_ONE_COMMAND = ("out_dir", "init_from", "overwrite", "dry_run", "eval_only", "machine")
_FIXED_FOR_A_RUN = (
    "random_init",
    "freeze",
    "lora_rank",
    "lora_alpha",
    "lora_targets",
    "objective",
    "teacher",
    "teacher_top_k",
)
_FOLLOW_THE_MACHINE = ("device", "dtype", "compile")
_MOST_COUNTED = 10**9


def own_settings(folder: checkpoint.Folder, given: dict[str, Any]) -> dict[str, Any]:
    """The settings that a checkpoint recorded, with the `given` ones on top."""
    folder.check_record()
    state = folder.state or {}
    if "settings" not in state:
        if folder.state:
            _warn(f"{folder.name} recorded no settings, so all that are not given again are the defaults")
        return given
    known = {field.name for field in fields(Settings)}
    recorded = {name: value for name, value in state["settings"].items() if name in known}
    data = state.get("data", {})
    if data.get("folder") and "dataset" not in given:  # its name may mean another folder from here
        recorded["dataset"] = _own_data(folder, data, recorded["dataset"])
    recorded |= {REPLACES[name]: None for name in given.keys() & REPLACES}
    return recorded | given


def _own_data(folder: checkpoint.Folder, data: dict[str, Any], name: str) -> str:
    if found := loader._find_again(data["folder"], data["train"], folder.path):
        return str(found)
    if data.get("out_dir", str(folder.path.parent)) != str(folder.path.parent):
        raise Refusal(
            f"{folder.name} has moved, and the data that it was trained on is neither beside it nor at "
            f"{data['folder']}; name that data, or other data to go on with, with --dataset"
        )
    return data["folder"] if loader.find(data["folder"]) else name


def record(s: Settings, given: dict[str, Any], train: loader.Split | None, val: loader.Split | None) -> dict[str, Any]:
    """What a checkpoint says about its run. Defaults that follow the machine stay open."""
    chosen = asdict(s) | {name: given.get(name) for name in _FOLLOW_THE_MACHINE}
    settings = {name: value for name, value in chosen.items() if name not in _OF_ONE_COMMAND}
    if train is None:
        return {"settings": settings}
    place = loader.find(s.dataset)
    data = {
        "folder": place and str(place.resolve()),
        "out_dir": str(Path(s.out_dir).expanduser().resolve()),
        "train": train.fingerprint(),
        "val": val and val.fingerprint(),
        "rows": len(train),
    }
    return {"settings": settings, "data": data}


def _differs(state: dict[str, Any], record: dict[str, Any], split: str, *names: str) -> bool:
    """Whether a checkpoint had other data in that split, or other values for those settings."""
    then, now = ([it.get("data", {}).get(split), *map(it.get("settings", {}).get, names)] for it in (state, record))
    return then != now


def _carried_on(state: dict[str, Any], record: dict[str, Any]) -> dict[str, Any]:
    """What a resumed run keeps of its record. Its health is judged on certain rows, if those still exist."""
    same_rows = not _differs(state, record, "train", "block_size")
    return {name: state[name] for name in ("source", *["health"] * same_rows) if name in state}


def _rejudge_best(run: Run, resumed: checkpoint.Folder) -> None:
    """Losses on other rows do not compare. So where evaluation has changed, the best checkpoint is evaluated again."""
    if not run.val or not _differs(resumed.state or {}, run.record, "val", "block_size", "batch_size", "eval_iters"):
        return
    run.progress.best_val_loss = None
    if best := run.out._best_of(run.progress.wandb_id):
        states, ranks = run.engine.states, run.engine.device.ranks
        checkpoint.Folder(str(best)).load(states, ranks=ranks)
        run.progress.best_val_loss = run.val_loss(run.val)
        resumed.load(states, optimizer=run.s.trains, ranks=ranks)


def check_same_kind_of_run(s: Settings, folder: checkpoint.Folder, way_out: str) -> None:
    """Settings that decide what the checkpoint holds cannot change in the middle of a run."""
    recorded = (folder.state or {}).get("settings", {})
    for name in _FIXED_FOR_A_RUN:
        began_with = recorded.get(name, getattr(Settings, name))
        if began_with != getattr(s, name):
            raise Refusal(
                f"{folder.name} is a run that began with {name}={began_with}, not {getattr(s, name)}; {way_out}"
            )
    if folder.adapter and folder.adapter.tuning.alpha != (folder.state or {}).get("adapter_alpha"):
        raise Refusal(f"{folder.path / 'adapter_config.json'} is damaged: lora_alpha has changed since it was saved")


def progress_of(folder: checkpoint.Folder) -> Progress:
    try:
        return Progress(**(folder.state or {})["progress"])
    except (KeyError, TypeError) as error:
        raise Refusal(f"{folder.name}/{checkpoint.STATE} is malformed: {error!r}") from None


def follow_data(s: Settings, folder: checkpoint.Folder, now: dict[str, Any], progress: Progress) -> None:
    """Move `progress` to its place in the data as that is `now`, or refuse."""
    then = (folder.state or {}).get("data", now)
    if then["train"] == now["train"]:
        progress.rows = progress.rows * now["rows"] // then["rows"]  # another block_size cuts other rows
        seed = (folder.state or {}).get("settings", {}).get("seed", s.seed)
        if progress.rows % now["rows"] and (then["rows"] != now["rows"] or seed != s.seed):
            _warn(
                f"another {'block_size' if seed == s.seed else 'seed'} shuffles the data anew, so the rest of this "
                "epoch will repeat some of what has been trained on, and skip as much"
            )
        return
    changed = f"the data set {s.dataset} is not the data that {folder.name} was trained on"
    more_steps = f" and a max_iters above {progress.iter}" if s.epochs is None and s.max_iters <= progress.iter else ""
    if s.init_from != "resume" or more_steps:
        raise Refusal(
            f"{changed}. Start anew, with another out_dir or --overwrite=True; or go on with the new data from its "
            f"start, with --init_from=resume{more_steps}"
        )
    _warn(f"{changed}; the run goes on with the new data from its start")
    progress.rows = 0


def steps_for_epochs(s: Settings, epochs: float, train: loader.Split, progress: Progress) -> int:
    """The run's length. The steps so far may have had another size, so it goes by rows."""
    rows_left = max(0, rows_in_epochs(epochs, train) - progress.rows)
    if not (s.step_tokens and train.ragged):
        return progress.iter + math.ceil(rows_left / s.rows)
    if rows_left > _MOST_COUNTED:
        raise Refusal(f"epochs={epochs:g} is {rows_left:,} conversations, too many to count into steps; give max_iters")
    taken = itertools.accumulate(train.step_sizes(progress.rows, s.step_tokens, s.seed), initial=0)
    return progress.iter + next(steps for steps, rows in enumerate(taken) if rows >= rows_left)


def restore(folder: checkpoint.Folder, engine: Engine) -> Progress:
    """The counterpart of `OutDir.save`, but for the tensors."""
    try:
        saved = folder.state or {}
        for name, state in engine.states.items():
            state.step = int(saved["steps"][name]) if state.train else 0
        engine.shares = {name: float(saved["shares"][name]) for name in engine.shares}
    except (KeyError, TypeError, ValueError) as error:
        raise Refusal(f"{folder.name}/{checkpoint.STATE} is malformed: {error!r}") from None
    return progress_of(folder)
