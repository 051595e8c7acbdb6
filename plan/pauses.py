"""Counts the evaluations and saves that a run will pause for. A test holds this and runs/saving.py together."""

import math

from configure.settings import Settings

_FIRST_SAVE = 300  # seconds: a disk that cannot take a checkpoint should show soon
_MOST_COUNTED = 10**5  # pauses; the rest of a longer run is taken to be alike


def seconds_between_saves(settings: Settings, has_a_checkpoint: bool) -> float:
    seconds = 60 * settings.save_minutes
    return (seconds if has_a_checkpoint else min(seconds, _FIRST_SAVE)) or math.inf


def count(settings: Settings, done: int, steps: int, step_seconds: float, evaluation_seconds: float) -> tuple[int, int]:
    """Returns the evaluations and the saves. Where only the best are saved, each is taken to be the best so far."""
    evaluations = int(settings.evaluates and not done)
    saves = int(evaluations and not settings.always_save_checkpoint)
    since_save = 0.0 if saves else evaluations * evaluation_seconds
    step = done
    while step < steps and evaluations + saves < _MOST_COUNTED:
        wait = seconds_between_saves(settings, has_a_checkpoint=bool(saves or (done and not settings.branch_from)))
        to_timed_save = max(1, math.ceil(min(steps, (wait - since_save) / step_seconds)))
        to_evaluation = settings.eval_interval - step % settings.eval_interval if settings.evaluates else steps
        taken = min(to_timed_save, to_evaluation, steps - step)
        step += taken
        evaluations += settings.evaluates and (taken == to_evaluation or step == steps)
        saves += 1
        since_save = 0.0
    scale = (steps - done) / (step - done) if step > done else 1
    return round(scale * evaluations), round(scale * saves) if settings.save else 0
