"""Trains a GPT whose weights and optimizer live in host memory.

python train.py                                 a small model on Python's own source, in two minutes
python train.py configure/gpt120b.py            120B parameters on one H200
torchrun --nproc_per_node=4 train.py ...        several GPUs
"""

from common.errors import Refusal, quit_on_ctrl_c, run_command
from common.host import _spin_briefly

if __name__ == "__main__":
    quit_on_ctrl_c()
    _spin_briefly()

import contextlib
import math
import sys

import model
from common.terminal import forgiving_output
from configure import settings
from configure.settings import Settings
from cpu_adam import AdamW
from data.loader import Split
from runs.report import Report
from runs.run import Run, _step_objective, micro_batches, row_flop, rows_in_step
from runs.saving import Saver
from runs.start import open_run
from stream import Engine


def learning_rate(s: Settings, done: int) -> float:
    """Linear warm-up, then the schedule down to min_lr."""
    if not s.decay_lr:
        return s.learning_rate
    warmup, end = s._warmup_and_end()
    if done < warmup:
        return s.learning_rate * (done + 1) / (warmup + 1)
    start = max(warmup, end - math.ceil(end / 5)) if s.schedule == "wsd" else warmup
    along = 1.0 if done >= end else max(0, done - start) / (end - start)
    left = (1 + math.cos(math.pi * along)) / 2 if s.schedule == "cosine" else 1 - along
    low = s.learning_rate / 10 if s.min_lr is None else s.min_lr
    return low + (s.learning_rate - low) * left


def train_step(s: Settings, shape: model.GPT, engine: Engine, data: Split, done: int, first_row: int) -> dict:
    """One optimizer step, after `done` others. Returns its line of the log."""
    lr = learning_rate(s, done)
    rows = data.take(first_row, rows_in_step(s, data, first_row), s.seed)
    adamw = AdamW(lr, s.beta1, s.beta2, weight_decay=s.weight_decay)
    batches = micro_batches(s, shape, engine, data, rows)
    objective = _step_objective(s, shape, data, rows, batches)  # empty for cross-entropy
    step = engine.step(batches, rows.targets, adamw, key=(s.seed, done), **objective)
    row = {"iter": done + 1, **step._asdict(), "lr": lr, "tokens": rows.tokens, **engine.figures}
    return row | {"flops": sum(row_flop(shape, len(x)) for x, _ in rows.rows)}


def _loop(run: Run, report: Report, saver: Saver) -> None:
    s, progress = run.s, run.progress
    while True:
        # evaluate: before the first step, every eval_interval steps, and after the last
        due = run.finished or progress.iter % s.eval_interval == 0
        if run.val and due and progress.evaluated != progress.iter and not saver.stopping():
            with report.paused():
                figures = run.validation(run.val)
            report.evaluation(**figures)
            saver.evaluated(figures["val_loss"])

        # save, and stop at the end or when asked to
        with report.paused():
            if saver.save_if_due():
                return

        # step
        first_row = progress.rows
        row = train_step(s, run.shape, run.engine, run.train, progress.iter, first_row)
        progress.iter += 1
        progress.rows += rows_in_step(s, run.train, first_row)

        # log
        report.step(**row)
        saver.stepped(row, first_row)


def main(argv: list[str]) -> None:
    with forgiving_output():
        with open_run(*settings.read(argv)) as run, contextlib.ExitStack() as stack:
            if run is None:  # a dry run
                return
            report = stack.enter_context(contextlib.closing(Report(run)))
            if run.s.eval_only and run.val:
                report.evaluation(**run.validation(run.val))
                return
            saver = Saver(run, report)
            with saver.catching_signals():
                _loop(run, report, saver)
        if not run.finished:
            print("stopped early; --init_from=resume continues the run, as does the same command without --overwrite")
            sys.exit(128 + saver.stopped_by)
        if saver.diverged:
            raise Refusal("the run has ended diverged, so it has no final model")


if __name__ == "__main__":
    run_command(main)
