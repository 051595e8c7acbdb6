"""A run's `out_dir`: its lock, its checkpoints, and the links `latest` and `best`.

A checkpoint is written into a folder of its own, and a link moves to it only once it is whole and synced. So
a kill at any moment leaves the last one, and perhaps a folder that nothing points at, which the next run removes.
"""

import contextlib
import fcntl
import os
import re
import secrets
import shutil
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import checkpoint
import hub
from configure import machine
from configure.plan import gb
from ranks import Ranks
from refusal import Refusal
from stream import Engine

_LINKS = ("best", "latest")
_OURS = re.compile(r"step-\d+-[0-9a-f]{8}")
_OPTIMIZER = (checkpoint.STATE, "optimizer/*.state")
_WEIGHTS = ("config.json", checkpoint.INDEX, "model-*.safetensors", *checkpoint.SIDE_FILES)


@dataclass
class Progress:
    """How far a run has come. With the host state, this is all that resuming needs."""

    init_from: str
    wandb_id: str
    iter: int = 0  # steps taken
    rows: int = 0  # rows of training data used
    evaluated: int = -1  # the last step to be evaluated
    best_val_loss: float | None = None
    bad_steps: int = 0  # non-finite steps in a row


class OutDir:
    def __init__(self, path: str, ranks: Ranks) -> None:
        self.path, self._ranks = Path(path).expanduser(), ranks
        self.latest = self.path / "latest"

    def lock(self, stack: contextlib.ExitStack) -> None:
        """Keep other runs out until `stack` closes. The system drops the lock of a process that dies."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context(open(self.path / ".lock", "a")), fcntl.LOCK_EX | fcntl.LOCK_NB)  # noqa: SIM115
        except BlockingIOError:
            raise Refusal(f"another run is using out_dir {self.path}") from None
        except OSError as error:
            if not (self.path / ".lock").exists():  # otherwise it is a file system without locks
                raise Refusal(f"out_dir {self.path} cannot be written to: {error.strerror}") from None

    def check_room(self, needed: int) -> None:
        for link in (self.path / name for name in _LINKS):
            if link.exists() and not link.is_symlink() and not (link / checkpoint.INDEX).exists():
                raise Refusal(f"{link} is in the way of the link to the checkpoint; move it, or choose another out_dir")
        used = sum(file.stat().st_size for folder in self._folders() for file in folder.rglob("*") if file.is_file())
        free = shutil.disk_usage(machine.existing(self.path)).free + used
        if free < needed:
            raise Refusal(
                f"too little disk in {self.path}: checkpoints need {gb(needed)}, and {gb(free)} is free; "
                "choose another out_dir, or --save=False"
            )

    def tidy(self, overwrite: bool = False) -> None:
        """Remove what no link leads to. Only files that nanomega wrote are touched."""
        for link in (self.path / name for name in reversed(_LINKS)):
            if link.is_dir() and not link.is_symlink():  # a copy has turned the link into a folder
                link.rename(folder := self.path / f"step-0-{secrets.token_hex(4)}")
                link.symlink_to(folder.name)
            if overwrite and link.is_symlink():
                link.unlink()
        best, latest = ((self.path / name).resolve() for name in _LINKS)
        for folder in self._folders():
            if folder.resolve() != latest:
                for pattern in _OPTIMIZER if folder.resolve() == best else _OPTIMIZER + _WEIGHTS:
                    for file in folder.glob(pattern):
                        file.unlink()
                for emptied in (folder / "optimizer", folder):
                    with contextlib.suppress(OSError):
                        emptied.rmdir()

    def save(self, engine: Engine, progress: Progress, files: hub.Files, best: bool = False) -> str:
        """Write a checkpoint, and say how it went. If this raises, the last one is still whole."""
        engine.drain()
        ranks, started = self._ranks, time.perf_counter()
        folder = self.path / f"step-{progress.iter}-{ranks.agree(secrets.token_hex(4))[0]}"
        steps = {name: state.step for name, state in engine.states.items()}
        state = {"format": checkpoint.FORMAT, "progress": asdict(progress), "steps": steps, "shares": engine.shares}

        def link() -> None:
            for name in _LINKS if best else ["latest"]:
                (fresh := self.path / ".link").unlink(missing_ok=True)
                fresh.symlink_to(folder.name)
                os.replace(fresh, self.path / name)
            checkpoint.sync(self.path)

        try:
            checkpoint.write(folder, engine.states, files | {checkpoint.STATE: hub.to_json(state)}, ranks)
            ranks.together(link, everyone=False)
        finally:
            if ranks.rank == 0:
                self.tidy()
        size = 12 * sum(state.layout.size for state in engine.states.values())
        return f"saved step {progress.iter} to {self.latest}: {gb(size)} in {time.perf_counter() - started:.1f} s"

    def _folders(self) -> list[Path]:
        return [p for p in self.path.glob("step-*") if _OURS.fullmatch(p.name) and p.is_dir() and not p.is_symlink()]


def restore(folder: checkpoint.Folder, engine: Engine) -> Progress:
    """The counterpart of `save`, but for the tensors."""
    try:
        saved = folder.state or {}
        for name, state in engine.states.items():
            state.step = int(saved["steps"][name])
        engine.shares = {name: float(saved["shares"][name]) for name in engine.states}
        return Progress(**saved["progress"])
    except (KeyError, TypeError, ValueError) as error:
        raise Refusal(f"{folder.name}/{checkpoint.STATE} is malformed: {error!r}") from None
