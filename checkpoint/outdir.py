"""A run's `out_dir`: its lock, its checkpoints, and the links `latest`, `best` and `diverged`.

Each checkpoint is a folder of its own, with a manifest that lists the files that nanomega wrote there. The manifest
is written first, as `unfinished.json`, and takes its real name once all else is on the disk. Only then does a link
move, and only after that is anything older removed. The links are a convenience: the manifests can restore them.
What is being read, and the weights that other runs need, stay: see holds.py.
"""

import contextlib
import os
import re
import secrets
import shutil
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from checkpoint import holds, save
from checkpoint.folder import FORMAT, INDEX, SIDE_FILES, STATE, holds_a_model
from checkpoint.save import SaveAs
from common import host, hub, locks
from common.errors import Refusal
from common.formatting import gb
from engine.disk import sync
from engine.ranks import Ranks
from engine.state import States

_LINKS = ("best", "diverged", "latest")
_NAME = re.compile(r"step-\d+-[0-9a-f]{8}")
_MANIFEST, _UNFINISHED = "nanomega.json", "unfinished.json"


@dataclass
class Progress:
    """Says how far a run has come. With the host state, this is all that resuming needs."""

    init_from: str
    wandb_id: str  # it names the run, with wandb or without
    iter: int = 0  # steps taken
    rows: int = 0  # training examples used
    evaluated: int = -1  # the last step to be evaluated
    best_val_loss: float | None = None
    bad_steps: int = 0  # non-finite steps in a row
    tokens: int = 0  # in all the steps taken


class Manifest(NamedTuple):
    files: list[str]
    links: list[str]  # those that moved to it
    run: str = ""
    init_from: str = ""
    step: int = 0
    number: int = 0  # it rises with every save into one out_dir


def manifest_of(folder: Path) -> Manifest | None:
    """Returns None if nothing proves that nanomega wrote the folder. The first release left only its own index."""
    with contextlib.suppress(Refusal, OSError, KeyError, TypeError, AttributeError):
        for name in (_MANIFEST, _UNFINISHED):
            if (folder / name).exists():
                return Manifest(**hub.read_json(folder / name))
        weights = set(hub.read_json(folder / INDEX)["weight_map"].values())
        if "model-embedding.safetensors" in weights:
            moments = [f"optimizer/{Path(file).stem.removeprefix('model-')}.state" for file in weights]
            small = [STATE, "config.json", *SIDE_FILES, INDEX]
            return Manifest([*moments, *weights, *small], links=[])
    return None


class OutDir:
    def __init__(self, path: str, ranks: Ranks, overwrite: bool = False) -> None:
        self.path = Path(path).expanduser()
        self.keep = 1  # how many checkpoints' weights stay
        self.keep_optimizers = 1  # how many stay whole
        self._ranks = ranks
        self._overwrite = overwrite  # the first save replaces all that is here
        self._lock: os.stat_result | None = None
        self._held: contextlib.ExitStack | None = None

    @property
    def latest(self) -> Path:
        return self.path / "latest"

    def newest(self) -> Path | None:
        """Returns `latest`, or where that link has been lost, the checkpoint that it led to."""
        if holds_a_model(self.latest):
            return self.latest
        for folder, manifest in self._folders().items():
            if "latest" in manifest.links and _is_whole(folder):
                return folder
        for folder in self.path.glob("step-*"):
            if _NAME.fullmatch(folder.name) and (folder / STATE).exists() and not (folder / _UNFINISHED).exists():
                raise Refusal(
                    f"{self.latest} is missing, but {folder} is a checkpoint. If it is whole and the newest, "
                    f"`ln -sfn {folder.name} {self.latest}` lets the run continue; else choose another out_dir"
                )
        if self.latest.is_symlink():
            raise Refusal(f"{self.latest} leads to {self.latest.resolve()}, where there is no checkpoint")
        return None

    def has_checkpoints(self) -> bool:
        return holds_a_model(self.latest) or bool(self._folders())

    def has_a_run(self) -> bool:
        log = self.path / "log.jsonl"
        return self.has_checkpoints() or (log.exists() and b'"loss"' in log.read_bytes())

    def best_of(self, run: str) -> Path | None:
        """Returns the folder of that run's best weights, whether or not its link has been lost."""
        linked = manifest_of(self.path / "best")
        if linked and linked.run in (run, ""):  # the first release recorded no run
            return self.path / "best"
        for folder, manifest in self._folders().items():
            if manifest.run == run and "best" in manifest.links and _is_whole(folder):
                return folder
        return None

    def run_id(self) -> str | None:
        """Names the run whose checkpoint is here, if that can be continued."""
        with contextlib.suppress(Refusal, KeyError, TypeError):
            return hub.read_json(self.latest / STATE)["progress"]["wandb_id"]
        return None

    def lock(self, stack: contextlib.ExitStack) -> None:
        """Keeps other runs out until `stack` closes. The system drops the lock of a process that dies."""
        try:
            stack.enter_context(locks.locked(self.path / ".lock", f"another run is using out_dir {self.path}"))
        except OSError as error:
            raise Refusal(f"out_dir {self.path} cannot be written to: {error.strerror}") from None
        self._lock = (self.path / ".lock").stat()
        self._held = stack

    def vanished(self) -> bool:
        """Whether the folder that was locked has been removed, moved or unmounted."""
        try:
            return bool(self._lock and not os.path.samestat(self._lock, (self.path / ".lock").stat()))
        except OSError:
            return True

    def make_anew(self) -> None:
        """Makes a vanished folder again, or one beside it if another run has taken its place. All ranks call this."""

        def claim() -> None:
            if self.vanished() and (self.path / ".lock").exists():
                self.path = self.path.with_name(f"{self.path.name}-{secrets.token_hex(4)}")
            if self._held:
                self.lock(self._held)

        self._ranks.together(claim, everyone=False)
        self.path = self._ranks.agree(self.path)[0]

    def check_room(self, needed: int, in_place: bool = True) -> None:
        """Checks that checkpoints can be saved here. With `in_place`, those that are here count towards `needed`."""
        for link in (self.path / name for name in _LINKS):
            if link.exists() and not link.is_symlink() and not manifest_of(link):
                raise Refusal(f"{link} is in the way of the link to the checkpoint; move it, or choose another out_dir")
        try:
            self._spare_link("latest").unlink()
        except OSError as error:
            raise Refusal(
                f"out_dir {self.path} cannot hold symbolic links ({error.strerror}), which checkpoints need; "
                "choose one on another file system, or --save=False"
            ) from None
        free = shutil.disk_usage(host.existing(self.path)).free + (self.used() if in_place else 0)
        if free < needed:
            raise Refusal(
                f"too little disk in {self.path}: checkpoints need {gb(needed)}, and {gb(free)} is free; choose "
                "another out_dir, --save_optimizer=False (which cannot be resumed), or --save=False"
                + self._kept_bases()
            )

    def used(self) -> int:
        """Returns the bytes here that later checkpoints will replace."""
        return sum(_size(folder / "optimizer" if holds.notes(folder) else folder) for folder in self._folders())

    def tidy(self) -> None:
        """Restores lost links, and removes what a killed save has left."""
        for link in (self.path / name for name in _LINKS):
            if link.is_dir() and not link.is_symlink() and manifest_of(link):  # a copy has made a folder of it
                folder = link.rename(self.path / f"step-0-{secrets.token_hex(4)}")
                self._link(link.name, folder)
        newest_run = None  # only this one gets its links back, and not a base that an overwritten run has left behind
        for folder, manifest in self._folders().items():
            if (folder / _UNFINISHED).exists():
                _remove(folder, manifest)
                continue
            if manifest.run and "latest" in manifest.links:
                newest_run = newest_run or manifest.run
            for name in manifest.links if newest_run in (None, manifest.run) else ():
                if not (self.path / name).exists():
                    self._link(name, folder)

    def save(
        self,
        states: States,
        progress: Progress,
        files: hub.Files,
        save_as: SaveAs,
        record: dict[str, Any] | None,
        links: list[str],
    ) -> str:
        """Writes a checkpoint, moves `links` to it, and says how it went. If this raises, the last one is still whole.

        With a `record` for its state file, it holds the optimizer too. One that is linked as diverged replaces nothing.
        """
        ranks = self._ranks
        started = time.perf_counter()
        folder = self.path / f"step-{progress.iter}-{ranks.agree(secrets.token_hex(4))[0]}"
        optimizer = record is not None
        if record is not None:
            steps = {name: state.step for name, state in states.items()}
            state = {"format": FORMAT, "progress": asdict(progress), "steps": steps}
            files = files | {STATE: hub.to_json(state | record)}
        manifest = Manifest(
            files=save.file_names(states, files, optimizer, save_as),
            links=links,
            run=progress.wandb_id,
            init_from=progress.init_from,
            step=progress.iter,
            number=1 + max((other.number for other in self._folders().values()), default=0),
        )

        def begin() -> None:
            if self.vanished():
                raise OSError(f"out_dir {self.path} has vanished")
            folder.mkdir(parents=True)
            (folder / _UNFINISHED).write_bytes(hub.to_json(manifest._asdict()))
            sync(folder / _UNFINISHED)

        def finish() -> None:
            (folder / _UNFINISHED).rename(folder / _MANIFEST)
            sync(folder)
            for name in manifest.links:
                self._link(name, folder)
            sync(self.path)
            with contextlib.suppress(OSError):  # the save stands, and the next will try this again
                self._remove_replaced(manifest)

        try:
            ranks.together(begin, everyone=False)
            save.write(folder, states, files, ranks, optimizer, save_as)
            ranks.together(finish, everyone=False)
        finally:
            if ranks.rank == 0 and folder.exists() and not _is_whole(folder):
                _remove(folder, manifest)
        size = gb(_size(folder))
        seconds = time.perf_counter() - started
        kept = self._kept_bases() if ranks.rank == 0 else ""
        verb = "set aside the weights of" if links == ["diverged"] else "saved"
        return f"{verb} step {progress.iter} to {self.path / manifest.links[0]}: {size} in {seconds:.1f} s" + kept

    def _kept_bases(self) -> str:
        """Returns a line for each checkpoint that other runs need."""
        lines = ""
        for folder in self._folders():
            if notes := holds.notes(folder):
                lines += (
                    f"\n{folder} stays ({gb(_size(folder))}) as the base, reference or teacher of the runs in "
                    f"{', '.join(notes.values())}; once they no longer need it, remove {' '.join(map(str, notes))}"
                )
        return lines

    def _remove_replaced(self, new: Manifest) -> None:
        """Removes all but this run's last few checkpoints, and the weights of its best and of a few more."""
        folders = self._folders()
        if new.links == ["diverged"]:
            for folder, manifest in folders.items():
                if manifest.links == new.links and manifest.number < new.number:
                    _remove(folder, manifest)
            return
        own = [folder for folder, manifest in folders.items() if manifest.run == new.run and "latest" in manifest.links]
        steps = {folders[folder].step: folder for folder in reversed(own) if folders[folder].step <= new.step}
        whole = [steps[step] for step in sorted(steps)[-self.keep_optimizers :]]
        kept = [*whole, *(steps[step] for step in sorted(steps)[-self.keep :])]
        best = self._target("best")
        if best in own or not self._overwrite:
            kept.append(best)
        for name in ("best", "diverged"):
            if self._target(name) in folders.keys() - kept:
                (self.path / name).unlink()
        for folder, manifest in folders.items():
            if manifest.number != new.number and folder not in whole:
                _remove(folder, manifest, weights=folder not in kept)

    def _folders(self) -> dict[Path, Manifest]:
        """Lists the checkpoints that nanomega wrote, whole or not, the newest first."""
        named = [path for path in self.path.glob("step-*") if _NAME.fullmatch(path.name) and not path.is_symlink()]
        found = {folder: manifest for folder in named if (manifest := manifest_of(folder))}
        return dict(sorted(found.items(), key=lambda item: -item[1].number))

    def _target(self, link: str) -> Path:
        return self.path / (self.path / link).resolve().name

    def _spare_link(self, target: str) -> Path:
        spare = self.path / ".link"
        if spare.is_symlink():
            spare.unlink()
        spare.symlink_to(target)
        return spare

    def _link(self, name: str, folder: Path) -> None:
        os.replace(self._spare_link(folder.name), self.path / name)


def _is_whole(folder: Path) -> bool:
    return (folder / _MANIFEST).exists()


def _size(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def _remove(folder: Path, manifest: Manifest, weights: bool = True) -> None:
    """Removes the optimizer's files, and the others too if `weights`. What the user has put there stays."""
    with holds.readers_kept_out(folder) as alone:
        if not alone:  # what is being read waits for the next save
            return
        weights = weights and not holds.notes(folder)
        if weights and _is_whole(folder):
            (folder / _MANIFEST).rename(folder / _UNFINISHED)  # so that a kill leaves nothing that passes for whole
        names = sorted(manifest.files, key=lambda name: name != STATE)  # first, what vouches for the rest
        names = [*names, _UNFINISHED] if weights else [name for name in names if name.startswith("optimizer/")]
        for name in names:
            if (folder / name).parent in (folder, folder / "optimizer"):
                (folder / name).unlink(missing_ok=True)
        for emptied in (folder / "optimizer", folder):
            with contextlib.suppress(OSError):
                emptied.rmdir()
