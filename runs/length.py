"""Counts a run's steps, examples and tokens. An example is a sequence, or a pair of them."""

import itertools
import math

import numpy as np

from checkpoint.outdir import Progress
from common.errors import Refusal
from configure.settings import Settings
from data.loader import Split
from plan.describe import RunLength

_MOST_EXAMPLES, _MOST_EPOCHS = 10**7, 1000  # the plan counts this many, and estimates the rest of a longer run
_MOST_FOR_EPOCHS = 10**9


def _examples_in_epochs(epochs: float, data: Split) -> int:
    return math.ceil(round(epochs * len(data), 9))


def examples_in_step(settings: Settings, data: Split, first: int) -> int:
    if not settings.step_tokens:
        return settings.examples
    fitting = next(data.step_sizes(first, settings.step_tokens, settings.seed))
    left = _examples_in_epochs(settings.epochs, data) - first if settings.epochs else 0
    return min(fitting, left) if left > 0 else fitting  # the last step ends with the last epoch


def all_steps(settings: Settings, train: Split | None, progress: Progress) -> int:
    """Returns the run's length. The steps so far may have had another size, so epochs are counted in examples."""
    if settings.epochs is None:
        return settings.max_iters
    if train is None:
        return 0
    left = max(0, _examples_in_epochs(settings.epochs, train) - progress.rows)
    if not (settings.step_tokens and train.variable_length):
        return progress.iter + math.ceil(left / settings.examples)
    if left > _MOST_FOR_EPOCHS:
        raise Refusal(f"epochs={settings.epochs:g} is {left:,} conversations, too many to count; give max_iters")
    taken = itertools.accumulate(train.step_sizes(progress.rows, settings.step_tokens, settings.seed), initial=0)
    return progress.iter + next(steps for steps, examples in enumerate(taken) if examples >= left)


def count(settings: Settings, train: Split, progress: Progress) -> RunLength:
    total = all_steps(settings, train, progress)
    steps = max(0, total - progress.iter)
    most = min(_MOST_EXAMPLES, _MOST_EPOCHS * len(train))
    examples = steps * settings.examples
    if settings.step_tokens and settings.epochs is not None:
        examples = max(0, _examples_in_epochs(settings.epochs, train) - progress.rows)
    elif settings.step_tokens and train.variable_length:
        sizes = itertools.islice(train.step_sizes(progress.rows, settings.step_tokens, settings.seed), steps)
        for counted_steps, taken in enumerate(itertools.accumulate(sizes), 1):
            examples = taken * steps // counted_steps
            if taken > most:
                break
    lengths = np.array([settings.block_size]) if train.lengths is None else train.lengths
    counted = min(examples, most) if train.variable_length else 0
    tokens = lengths[train.order(progress.rows, counted, settings.seed)].sum() + (examples - counted) * lengths.mean()
    evaluated = min(settings.eval_examples, len(train))
    distinct = min(tokens, len(train) * lengths.mean()) + evaluated * lengths.mean()
    epochs = (progress.rows + examples) / len(train)
    return RunLength(total, progress.iter, int(tokens), epochs, int(distinct), train.truncation())
