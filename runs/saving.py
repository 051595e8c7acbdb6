"""When a run saves, and when it stops: after evaluations, by the clock, at the end, and on signals.

A run that has gone bad does not replace its checkpoint. checkpoint/outdir.py has how a checkpoint is written.
"""

import contextlib
import math
import os
import shlex
import signal
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from checkpoint.folder import STATE
from checkpoint.outdir import manifest_of
from checkpoint.save import NotFinite
from common.errors import Refusal, reader_left, say, warn
from plan.pauses import seconds_between_saves
from runs.health import Health
from runs.report import Report
from runs.run import Run

_PATIENCE = 10  # non-finite steps in a row that end a run
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)


class Saver:
    """The loop tells the saver of every step and evaluation. All ranks come to the same decisions."""

    def __init__(self, run: Run, report: Report) -> None:
        self.stopped_by = 0  # the signal that ends the run early
        self.diverged = False  # the run has ended in that state
        self._run = run
        self._report = report
        self._health = Health(run)
        self._signals: list[int] = []
        self._first_step = run.progress.iter
        self._saved_step = run.progress.iter if run.resumed or run.settings.max_iters else -1
        self._has_a_checkpoint = bool(run.resumed) and not run.branches
        self._saved_at = time.monotonic()
        self._due = False
        self._best = False

    @contextlib.contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Each signal asks for a checkpoint and an exit once this step is over. A second Ctrl-C quits at once."""

        def note(number: int, _: object) -> None:
            at_once = not self._run.settings.save or (number == signal.SIGINT and number in self._signals)
            self._signals.append(number)
            text = "interrupted" if at_once else "saving after this step, then stopping; Ctrl-C again quits at once"
            with contextlib.suppress(OSError):
                os.write(2, f"\n{text}\n".encode())
            if at_once:
                os._exit(128 + number)

        under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        before = {n: signal.signal(n, note) for n in _SIGNALS if not (under_nohup and n == signal.SIGHUP)}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def stepped(self, row: dict, first_example: int) -> None:
        progress = self._run.progress
        self._health.stepped(row, first_example)
        progress.bad_steps = 0 if math.isfinite(row["grad_norm"]) else progress.bad_steps + 1
        if progress.bad_steps >= _PATIENCE:
            raise Refusal(f"the loss or gradient was non-finite {_PATIENCE} steps in a row. {self._way_back()}")

    def evaluated(self, figures: dict[str, Any]) -> None:
        val_loss = figures["val_loss"]
        progress = self._run.progress
        always = self._run.settings.always_save_checkpoint
        self._health.evaluated(figures)
        self._due |= always
        progress.evaluated = progress.iter
        replacing = self._run.settings.overwrite and self._run.out.has_checkpoints()
        if progress.iter == 0 and replacing and not self._run.finished:
            return  # an untrained model replaces no trained one, so it cannot be the best
        if val_loss < (math.inf if progress.best_val_loss is None else progress.best_val_loss):
            progress.best_val_loss = val_loss
            self._best = not always

    def stopping(self) -> bool:
        """Whether any rank has been asked to stop."""
        unread = reader_left() and self._run.progress.iter > self._first_step
        asked = max(self._signals, default=signal.SIGPIPE if unread else 0)
        self.stopped_by = max(self._run.machine.ranks.agree(int(asked)))
        return bool(self.stopped_by)

    def save_if_due(self) -> bool:
        """Returns whether the run ends here."""
        run = self._run
        ending = run.finished or self.stopping()
        overdue = time.monotonic() - self._saved_at >= seconds_between_saves(run.settings, self._has_a_checkpoint)
        overdue, vanished = run.machine.ranks.agree((overdue, run.out.vanished()))[0]
        if vanished:
            self._make_out_dir_anew()
        unsaved = run.progress.iter != self._saved_step
        if run.settings.save and (self._best or (unsaved and (ending or overdue or vanished or self._due))):
            self._save(ending)
            self._saved_at = time.monotonic()
            if not ending and self.stopping():  # the signal came during the save
                return self.save_if_due()
        elif run.finished and not run.settings.save:
            self._is_healthy(ending)
        self._due = self._best = False
        return ending

    def _save(self, ending: bool) -> None:
        run = self._run
        failure = None
        try:
            self._save_if_healthy(ending)
        except NotFinite as error:
            failure = self._diverged(str(error))
        except OSError as error:
            if run.machine.ranks.agree(run.out.vanished())[0] and self._make_out_dir_anew():
                return self._save(ending)
            failure = f"step {run.progress.iter} could not be saved ({error}); any earlier checkpoint is whole"
            if not self._has_a_checkpoint:
                raise Refusal(f"{failure}. This run has none, so it stops; choose another --out_dir") from None
        if failure and ending:
            raise Refusal(failure)
        if failure:
            warn(failure)
        self._best = False

    def _is_healthy(self, ending: bool) -> bool:
        """A run that is being stopped may have skipped an evaluation that would have raised a doubt."""
        fault = self._health.fault(doubt=bool(self.stopped_by))
        if fault:
            warn(self._diverged(fault))
            self.diverged = ending
        return not fault

    def _save_if_healthy(self, ending: bool) -> None:
        run = self._run
        save = partial(run.out.save, run.engine.states, run.progress, run.files_to_save, run.save_as)
        self._report.sync()
        run.engine.drain()
        if not self._is_healthy(ending):
            if ending:  # the judgement may be wrong, or the user may want to see what happened
                say(save(record=None, links=["diverged"]))
            return
        record = run.record | {"health": self._health.record(), "shares": run.engine.gradients.shares}
        say(save(record if run.settings.save_optimizer else None, ["latest", "best"] if self._best else ["latest"]))
        self._saved_step = run.progress.iter
        self._has_a_checkpoint = True
        self._health.saved()
        self._report.saved()

    def _diverged(self, fault: str) -> str:
        return f"the run has diverged, so step {self._run.progress.iter} is no checkpoint: {fault}. {self._way_back()}"

    def _way_back(self) -> str:
        out = self._run.out
        manifest = manifest_of(out.latest)
        if not manifest or (self._run.settings.overwrite and manifest.run != self._run.progress.wandb_id):
            return "It has no healthy checkpoint; start it again with a lower learning_rate"
        folder = shlex.quote(str(out.path))
        command = f"python train.py --init_from=resume --out_dir={folder}"
        if not (out.latest / STATE).exists():
            command = f"the same command with --init_from={folder}/latest --overwrite=True"
        return f"The last healthy checkpoint is {out.latest}. To go back to it, add a lower learning_rate to: {command}"

    def _make_out_dir_anew(self) -> bool:
        out = self._run.out
        was = out.path
        try:
            out.make_anew()
            self._run.machine.ranks.together(self._report.move_log)
        except (Refusal, OSError) as error:
            warn(f"out_dir {was} has vanished, and cannot be made anew: {error}")
            return False
        self._saved_step = -1
        self._has_a_checkpoint = False
        warn(f"out_dir {was} has vanished; the run goes on in a new {out.path}")
        return True
