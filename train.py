"""Trains a GPT whose weights and optimizer live in host memory.

python train.py                                 a small model on Python's own source, in two minutes
python train.py configure/gpt120b.py            120B parameters on one H200
torchrun --nproc_per_node=4 train.py ...        several GPUs
"""

import contextlib
import math
import os
import signal
import sys
import time
from collections.abc import Iterator
from dataclasses import replace

import model
from configure import settings
from configure.settings import Settings
from cpu_adam import AdamW
from data.loader import Rows, Split
from refusal import Refusal, run_command
from report import Report
from startup import Run, open_run
from stream import Batch, Engine

_PATIENCE = 10  # non-finite steps in a row that end a run


def learning_rate(s: Settings, done: int) -> float:
    """Linear warm-up, then a cosine down to min_lr."""
    if not s.decay_lr:
        return s.learning_rate
    if done < s.warmup_iters:
        return s.learning_rate * (done + 1) / (s.warmup_iters + 1)
    end = s.max_iters if s.lr_decay_iters is None else s.lr_decay_iters
    low = s.learning_rate / 10 if s.min_lr is None else s.min_lr
    along = 1.0 if done >= end else (done - s.warmup_iters) / (end - s.warmup_iters)
    return low + (s.learning_rate - low) * (1 + math.cos(math.pi * along)) / 2


def _micro_batches(s: Settings, engine: Engine, data: Split, rows: Rows) -> list[Batch]:
    ranks = engine.device.ranks
    return rows.batches(s.batch_size, ranks.rank, ranks.size, s.length_multiple if data.ragged else 1)


def train_step(s: Settings, shape: model.GPT, engine: Engine, data: Split, done: int, first_row: int) -> dict:
    """One optimizer step, after `done` others. Returns its line of the log."""
    lr = learning_rate(s, done)
    rows = data.take(first_row, s.rows, s.seed)
    adamw = AdamW(lr, s.beta1, s.beta2, weight_decay=s.weight_decay)
    step = engine.step(_micro_batches(s, engine, data, rows), rows.targets, adamw, key=(s.seed, done))
    per_token, per_pair = model.flops(shape)
    flops = per_token * rows.tokens + per_pair * rows.pairs
    return {"iter": done + 1, **step._asdict(), "lr": lr, "tokens": rows.tokens, "flops": flops}


def _evaluate(run: Run, units: list[model.Unit], data: Split) -> float:
    s, loss, targets = run.s, 0.0, 0
    wanted = min(len(data), s.eval_iters * s.batch_size)
    at_once = s.rows * min(2, run.shape.n_layer)  # a pass keeps no inputs, so it has room for more than a step
    for first in range(0, wanted, at_once):
        rows = data.take(first, min(at_once, wanted - first), seed=0)
        loss += run.engine.loss(_micro_batches(s, run.engine, data, rows), units)
        targets += rows.targets
    return loss / targets


@contextlib.contextmanager
def _stop_requests(saving: bool) -> Iterator[list[int]]:
    """Signals that ask for a checkpoint and an exit once this step is over. A second Ctrl-C quits at once."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if not saving or number == signal.SIGINT and number in received:
            os.write(2, b"\ninterrupted\n")
            os._exit(128 + number)
        received.append(number)
        os.write(2, b"\nsaving after this step, then stopping; Ctrl-C again quits at once\n")

    before = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _loop(run: Run, report: Report, signals: list[int]) -> int:
    """Evaluate, save and step until the run is over. Returns the signal that ended it early, or 0."""
    s, engine, progress = run.s, run.engine, run.progress
    without_dropout = model.units(replace(run.shape, dropout=0.0)) if s.dropout else engine.units
    saved_iter, saved_at = progress.iter if run.resumed or s.max_iters else -1, time.monotonic()
    if run.resumed:
        report.say(f"resuming from {run.out.latest} at step {progress.iter}")
    step_ended = time.perf_counter()
    while True:
        overdue = 0 < s.save_minutes * 60 <= time.monotonic() - saved_at
        stop, overdue = map(max, zip(*engine.device.ranks.agree((max(signals, default=0), overdue))))
        finished, paused = progress.iter >= s.max_iters, time.perf_counter()

        due, best = progress.evaluated != progress.iter and (finished or progress.iter % s.eval_interval == 0), False
        if evaluating := run.val is not None and (due or s.eval_only) and not stop:
            val_loss = _evaluate(run, without_dropout, run.val)
            report.record(iter=progress.iter, val_loss=val_loss)
            report.say(f"step {progress.iter}: validation loss {val_loss:.4f}")
            if s.eval_only:
                return 0
            progress.evaluated = progress.iter
            if val_loss < (math.inf if progress.best_val_loss is None else progress.best_val_loss):
                progress.best_val_loss, best = val_loss, not s.always_save_checkpoint

        wanted = finished or stop or overdue or (evaluating and s.always_save_checkpoint)
        if s.save and (best or (wanted and progress.iter != saved_iter)):
            try:
                report.sync()
                report.say(run.out.save(engine, progress, run.files, best))
                saved_iter = progress.iter
            except OSError as error:
                failure = f"step {progress.iter} could not be saved ({error}); any earlier checkpoint is whole"
                if finished or stop:
                    raise Refusal(failure) from None
                report.say(failure, warning=True)
            saved_at = time.monotonic()
        if finished or stop:
            return 0 if finished else stop

        step_ended += time.perf_counter() - paused
        row = train_step(s, run.shape, engine, run.train, progress.iter, progress.rows)
        progress.iter, progress.rows = progress.iter + 1, progress.rows + s.rows
        started, step_ended = step_ended, time.perf_counter()
        report.step(**row, seconds=step_ended - started)
        progress.bad_steps = 0 if math.isfinite(row["grad_norm"]) else progress.bad_steps + 1
        if progress.bad_steps >= _PATIENCE:
            raise Refusal(f"the loss or gradient was non-finite {_PATIENCE} steps in a row; try a lower learning_rate")


def main(argv: list[str]) -> None:
    with open_run(*settings.read(argv)) as run:
        if run is None:
            return
        with contextlib.closing(Report(run)) as report, _stop_requests(run.s.save and not run.s.eval_only) as signals:
            stopped_by = _loop(run, report, signals)
    if stopped_by:
        print("stopped early; run the same command to continue")
        sys.exit(128 + stopped_by)


if __name__ == "__main__":
    run_command(main)
