"""Continues a run as itself: on its own data, from its own place in that data, with its own optimizer."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from checkpoint.folder import STATE, Folder, open_folder
from checkpoint.load import load
from checkpoint.outdir import Progress
from common.errors import Refusal, warn
from configure.settings import Settings, on_resuming
from data import loader
from data.loader import Split
from runs import defaults
from runs.datasets import Data
from runs.length import all_steps
from runs.run import Run
from runs.same_run import absolute, recorded_settings, source_record
from runs.source import Source
from stream import Engine


def record(source: Source, data: Data | None) -> dict[str, Any]:
    """Returns what the run's checkpoints say about it. These keys are stored data."""
    settings, folder = source.settings, source.folder
    values = asdict(settings) | {name: source.chosen.get(name) for name in on_resuming("machine")}
    new: dict[str, Any] = {"settings": {name: values[name] for name in values if name not in on_resuming("command")}}
    left_open = (
        defaults.kept(source.checkpoint, source.given) if source.checkpoint else defaults.left_open(source.given)
    )
    new["defaults"] = left_open
    if data and data.train:
        place = loader.find(settings.dataset)
        new["data"] = {
            "folder": place and str(place.resolve()),
            "out_dir": str(Path(settings.out_dir).expanduser().resolve()),
            "train": data.train.fingerprint(),
            "val": data.val and data.val.fingerprint(),
            "rows": len(data.train),
        }
    if source.checkpoint and not settings.eval_only:
        old = source.checkpoint.state or {}
        # A run's health is judged on certain examples, so it carries on only if those still exist.
        kept = ["source"] if _differs(old, new, "train", "block_size", "dpo_beta") else ["source", "health"]
        new |= {key: old[key] for key in (*kept, "branch_from") if key in old}
        if source.branches:
            new["branch_from"] = str(absolute(str(settings.branch_from)))
    elif folder and not folder.commit:
        new["source"] = source_record(folder.path)
    if folder and source.work.lora:
        new["adapter_alpha"] = source.work.lora.alpha
    return new


def _differs(old: dict[str, Any], new: dict[str, Any], split: str, *names: str) -> bool:
    """Whether two records have other data in that split, or other values for those settings."""
    same_data = old.get("data", {}).get(split) == new.get("data", {}).get(split)
    return not same_data or any(old.get("settings", {}).get(name) != new["settings"][name] for name in names)


def progress_of(checkpoint: Folder, settings: Settings, train: Split | None, quietly: bool = False) -> Progress:
    """Returns how far the run has come, with its place in the data as that is now."""
    state = checkpoint.state or {}
    try:
        progress = Progress(**state["progress"])
    except (KeyError, TypeError) as error:
        raise Refusal(f"{checkpoint.name}/{STATE} is malformed: {error!r}") from None
    if train and not progress.tokens:  # older checkpoints did not count them
        length = state.get("settings", {}).get("block_size", settings.block_size)
        progress.tokens = round(progress.rows * (length if train.lengths is None else train.lengths.mean()))
    if train and "data" in state and (warning := _follow_data(settings, checkpoint, train, progress)) and not quietly:
        warn(warning)
    return progress


def _follow_data(settings: Settings, checkpoint: Folder, train: Split, progress: Progress) -> str | None:
    """Moves `progress` to its place in `train`, and returns any warning."""
    state = checkpoint.state or {}
    then = state["data"]
    if then["train"] == train.fingerprint():
        progress.rows = progress.rows * len(train) // then["rows"]  # another block_size cuts other sequences
        same_seed = state.get("settings", {}).get("seed", settings.seed) == settings.seed
        if not progress.rows % len(train) or (then["rows"] == len(train) and same_seed):
            return None
        return (
            f"another {'block_size' if same_seed else 'seed'} shuffles the data anew, so the rest of this "
            "epoch will repeat some of what has been trained on, and skip as much"
        )
    changed = f"the data set {settings.dataset} is not the data that {checkpoint.name} was trained on"
    is_over = settings.epochs is None and settings.max_iters <= progress.iter
    if settings.init_from != "resume" or is_over:
        raise Refusal(
            f"{changed}. Start anew, with another out_dir or --overwrite=True; or go on with the new data from its "
            f"start, with --init_from=resume{f' and a max_iters above {progress.iter}' if is_over else ''}"
        )
    progress.rows = 0
    return f"{changed}; the run goes on with the new data from its start"


def earlier_settings(checkpoint: Folder, train: Split, progress: Progress) -> Settings | None:
    """Returns the settings that the checkpoint's run would have gone on with."""
    recorded = recorded_settings(checkpoint)
    settings = Settings(**recorded)
    return replace(settings, max_iters=all_steps(settings, train, progress)) if recorded else None


def restore(checkpoint: Folder, engine: Engine) -> None:
    """Restores Adam's step counts, and what the running clip goes by."""
    saved = checkpoint.state or {}
    try:
        for name, state in engine.states.items():
            state.step = int(saved["steps"][name]) if state.train else 0
        engine.gradients.shares = {name: float(saved["shares"][name]) for name in engine.gradients.shares}
    except (KeyError, TypeError, ValueError) as error:
        raise Refusal(f"{checkpoint.name}/{STATE} is malformed: {error!r}") from None


def evaluate_best_again(run: Run, checkpoint: Folder) -> None:
    """Losses on other examples do not compare, so the best checkpoint is evaluated again if evaluation has changed."""
    changed = _differs(checkpoint.state or {}, run.record, "val", "block_size", "batch_size", "eval_iters", "dpo_beta")
    if not (run.val and changed):
        return
    run.progress.best_val_loss = None
    if best := run.out.best_of(run.progress.wandb_id):
        states, ranks = run.engine.states, run.engine.device.ranks
        load(open_folder(str(best)), states, ranks)
        run.progress.best_val_loss = run.validate(run.val)["loss"]
        load(checkpoint, states, ranks, optimizer=run.settings.trains)
