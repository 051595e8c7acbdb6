"""Trains a GPT whose weights and optimizer state live in host memory.

python train.py configure/gpt120b.py            120B parameters on one H200
python train.py                                 a small model on Python's own source, in two minutes
torchrun --nproc_per_node=4 train.py ...        several GPUs

configure/settings.py has the settings, runs/start.py all that comes before the loop, and stream.py the step itself.
"""

from common.errors import Refusal, forgiving_output, quit_on_ctrl_c, run_command, say
from common.host import limit_openmp_spinning

if __name__ == "__main__":  # these must come before torch is imported
    quit_on_ctrl_c()
    limit_openmp_spinning()

import math
import sys

from configure.settings import Settings, read
from cpu_adam import AdamW
from data.loader import Split
from plan.work import Work
from runs.length import examples_in_step
from runs.report import Report
from runs.run import Run, micro_batches, step_objective
from runs.saving import Saver
from runs.start import open_run
from stream import Engine


def learning_rate(settings: Settings, done: int) -> float:
    """Warms up linearly, and then follows the schedule down to min_lr."""
    peak = settings.learning_rate
    if not settings.decay_lr:
        return peak
    if done < settings.warmup_end:
        return peak * (done + 1) / (settings.warmup_end + 1)
    start, end = settings.warmup_end, settings.decay_end
    if settings.schedule == "wsd":  # it stays at the peak until the cooldown
        start = max(start, end - (settings.cooldown_iters or math.ceil(end / 5)))
    along = 1.0 if done >= end else max(0, done - start) / (end - start)
    left = (1 + math.cos(math.pi * along)) / 2 if settings.schedule == "cosine" else 1 - along
    low = peak / 10 if settings.min_lr is None else settings.min_lr
    return low + (peak - low) * left


def train_step(settings: Settings, work: Work, engine: Engine, data: Split, done: int, first: int) -> dict:
    """Takes one optimizer step after `done` others, on the examples from `first` on. Returns its row of the log."""
    lr = learning_rate(settings, done)
    adamw = AdamW(lr, settings.beta1, settings.beta2, weight_decay=settings.weight_decay)
    sequences = data.take(first, examples_in_step(settings, data, first), settings.seed)
    batches = micro_batches(work, engine.device.ranks, data, sequences)
    objective = step_objective(settings, work, data, sequences, batches)  # None for cross-entropy
    step = engine.step(batches, sequences.targets, adamw, (settings.seed, done), objective)
    row = {"iter": done + 1, **step._asdict(), "lr": lr, "tokens": sequences.tokens, **engine.figures}
    return row | {"flops": sum(work.sequence_flop(len(x), int((y >= 0).sum())) for x, y in sequences.items)}


def evaluate(run: Run) -> dict:
    """Returns an evaluation's figures for the log."""
    return run.validation()


def loop(run: Run, report: Report, saver: Saver) -> None:
    settings, progress = run.settings, run.progress
    while True:
        # evaluate: before the first step, every eval_interval steps, and after the last
        due = run.finished or progress.iter % settings.eval_interval == 0
        if run.val and due and progress.evaluated != progress.iter and not saver.stopping():
            with report.paused():
                figures = evaluate(run)
            report.evaluation(**figures)
            saver.evaluated(figures)

        # save, and stop at the end or when asked to
        with report.paused():
            if saver.save_if_due():
                return

        # step
        first = progress.rows
        row = train_step(settings, run.work, run.engine, run.train, progress.iter, first)
        progress.iter += 1
        progress.rows += examples_in_step(settings, run.train, first)
        progress.tokens += row["tokens"]

        # log
        report.step(**row)
        saver.stepped(row, first)


def main(argv: list[str]) -> None:
    with forgiving_output():
        with open_run(*read(argv)) as run:
            if run is None:  # a dry run, or a merge
                return
            with Report(run, learning_rate) as report:
                if run.settings.eval_only:
                    report.evaluation(**evaluate(run))
                    return
                saver = Saver(run, report)
                with saver.catching_signals():
                    loop(run, report, saver)
                report.failed = saver.diverged
        if not run.finished:
            say("stopped early; --init_from=resume continues the run, as does the same command without --overwrite")
            sys.exit(128 + saver.stopped_by)
        if saver.diverged:
            raise Refusal("the run has ended diverged, so it has no final model")


if __name__ == "__main__":
    run_command(main)
