"""`out_dir/log.jsonl`: a line for each step and each evaluation, which agrees with the checkpoint beside it."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from checkpoint.outdir import Progress, manifest_of
from runs.run import Run

_LINE_START = b'{"iter"'


class Log:
    def __init__(self, run: Run) -> None:
        is_a_visit = run.settings.eval_only and run.out.has_a_run()  # a run's log holds only the run
        self._path = run.out.path / ("evaluations.jsonl" if is_a_visit else "log.jsonl")
        self._file = open(self._path, "a+b", buffering=0)  # noqa: SIM115
        if run.settings.eval_only:
            return
        if not run.resumed or run.branches:
            self._begin(replaced_run=run.out.run_id())
        if run.resumed and run.branches:
            trunk = run.resumed.resolve()
            manifest = manifest_of(trunk)
            self._rewind(trunk.with_name(self._path.name), manifest.run if manifest else "", run.progress)
        elif run.resumed:
            self._rewind(self._path, run.progress.wandb_id, run.progress)

    def _begin(self, replaced_run: str | None) -> None:
        """The log of a run that is being overwritten stays for as long as its checkpoint does."""
        aside = self._aside(replaced_run)
        if replaced_run and not aside.exists():
            self._path.rename(aside)
        self._replace(b"")

    def _rewind(self, log: Path, run: str, progress: Progress) -> None:
        """Takes that run's lines up to the checkpoint, since this run will write the rest again."""
        aside = log.with_name(self._aside(run).name)
        log = aside if aside.exists() else log
        kept = []
        for line in log.read_bytes().splitlines() if log.exists() else ():
            line = line[max(0, line.rfind(_LINE_START)) :]  # a full disk may have left half a line before it
            with contextlib.suppress(ValueError, KeyError, TypeError):
                row = json.loads(line)
                if row["iter"] <= (progress.evaluated if "val_loss" in row else progress.iter):
                    kept.append(line + b"\n")
        self._replace(b"".join(kept))
        self._aside(progress.wandb_id).unlink(missing_ok=True)

    def move(self, folder: Path) -> None:
        """Moves the log into a new folder, when the old one has vanished. The open file still holds the lines."""
        self._path = folder / self._path.name
        self._file.seek(0)
        self._replace(self._file.read())

    def write(self, row: dict[str, Any]) -> None:
        line = json.dumps(row, default=lambda array: array.tolist())
        line = json.dumps(json.loads(line, parse_constant=lambda _: None))  # NaN is no JSON
        data = line.encode() + b"\n"
        end = self._file.seek(0, os.SEEK_END)
        if self._file.write(data) != len(data):
            self._file.truncate(end)
            raise OSError("the disk is full")

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def forget_replaced(self) -> None:
        for aside in self._path.parent.glob(self._aside("*").name):
            aside.unlink()

    def close(self) -> None:
        self._file.close()

    def _aside(self, run: str | None) -> Path:
        return self._path.with_name(f".log-of-run-{run}.jsonl")

    def _replace(self, content: bytes) -> None:
        fresh = self._path.with_name(".log.jsonl.new")
        fresh.write_bytes(content)
        fresh.rename(self._path)
        self._file.close()
        self._file = open(self._path, "a+b", buffering=0)  # noqa: SIM115
