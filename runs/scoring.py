"""A reference or a teacher scores the data before the first step, in one forward pass, and is then freed.

Each step is scored in the micro-batches that training will have. So a sequence's scores do not depend on where a pass
began, or on how long the run was then meant to be.
"""

import contextlib
import gc
import itertools
import math
import shutil
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from checkpoint.folder import Folder
from checkpoint.outdir import Progress
from common import host
from common.errors import Refusal, say
from common.formatting import duration, gb
from configure.settings import Settings
from data.loader import Sequences, Split
from data.scores import Scores, descriptions
from layers import heads
from plan import speed
from plan.describe import RunLength
from plan.fit import fit
from plan.machine import Machine
from plan.memory import Plan
from runs.build import fill_weights, open_engine
from runs.datasets import Data
from runs.health import YARDSTICKS
from runs.length import examples_in_step
from runs.run import by_sequence, in_passes, micro_batches, validation_examples
from runs.scorer import checksum_of, find, gone, open_again
from runs.source import Source
from zoo import mathematics

_PASS_ON_GPU, _PASS_ON_CPU = 1 << 18, 1 << 13  # tokens: enough to hide a large MoE's uploads, and little to lose
_CHECKED_FIRST = 1 << 28  # bytes of scores that are checked before training; later ones are checked as they are read


def _plan(source: Source, folder: Folder | None, machine: Machine) -> tuple[Plan, int]:
    """Returns the plan for a pass, and how many training steps' data that takes at a time."""
    work = replace(source.work.without_dropout(), trains=False, dtype=getattr(torch, source.scorer["dtype"]))
    if folder and source.settings.teacher:
        packed = folder.packings(guess=source.settings.dry_run)
        work = replace(
            work,
            model=folder.model,
            lora=folder.adapter.config if folder.adapter else None,
            frozen=frozenset(),
            packed=packed,
        )
    steps = max(1, (_PASS_ON_GPU if work.on_gpu else _PASS_ON_CPU) // work.typical_tokens)
    while True:
        step_tokens = work.step_tokens and steps * work.step_tokens
        several = replace(work, accumulation=steps * work.accumulation, step_tokens=step_tokens)
        plan = fit(replace(several, eval_batches=2 * several.micro_batches), machine)
        if not plan.lacks():
            return plan, steps
        if steps == 1:
            name = source.scorer.get("name", "the reference")
            raise Refusal(f"scoring with {name} does not fit: it lacks {plan.shortfall()}")
        steps //= 2


def _width(source: Source) -> int:
    """Returns how many values each target gets."""
    return source.work.distillation.width if source.work.distillation else 1


def describe(source: Source, machine: Machine, length: RunLength | None) -> str | None:
    """Returns the plan's row about scoring."""
    settings = source.settings
    if not source.scorer or source.checkpoint:
        return None
    plan, _ = _plan(source, find(source), machine)
    tokens = 0 if settings.epochs else settings.max_iters * settings.examples * settings.block_size
    tokens = length.distinct_tokens if length else tokens
    how_many = f"up to {tokens:,}" if tokens else "each million"
    tokens = tokens or 10**6
    text = (
        f"{settings.teacher or 'the reference'} first scores {how_many} tokens, in {gb(sum(plan.host))} of RAM and "
        f"{gb(sum(plan.device))} on the device, onto {gb(4 * _width(source) * tokens)} of disk"
    )
    if machine.card:
        text += f", in {duration(speed.seconds(plan) * tokens / plan.work.typical_tokens)} (predicted)"
    return text


def score(source: Source, machine: Machine, data: Data, progress: Progress, health: dict[str, Any]) -> Source:
    """Scores whatever the rest of the run will visit and has no scores yet, and gives the splits their scores.

    Returns the source, with the checksum of a new scoring model.
    """

    @cache
    def checksum() -> str | None:
        folder = open_again(source)
        return machine.ranks.agree(machine.ranks.together(lambda: folder and checksum_of(folder), everyone=False))[0]

    if source.scorer.get("weights", "") is None:
        source = replace(source, scorer=source.scorer | {"weights": checksum()})
    scorer, width = source.scorer, _width(source)
    vals = [split for split in (data.val, *data.more_val.values()) if split and split.pairs == source.work.pairs]
    splits = [data.train, *vals] if data.train else vals
    about: dict[str, Any] = {
        key: scorer[key] for key in ("model", "weights", "dtype", "shared", "loaded") if key in scorer
    }
    about |= {"width": width, "data": splits[0].fingerprint()}
    if now := scorer.get("mathematics"):  # the folder's name is a hash, so a fingerprint must keep its very digits
        stored = (other.get("mathematics", []) for other in descriptions(data.folder))
        about["mathematics"] = next((then for then in stored if not mathematics.difference(then, now)), now)
    scores = Scores(data.folder, about, width)
    visits = partial(_visits, source.settings, data.train, vals, progress, health)

    def unscored() -> Iterator[Sequences]:
        return (step for step in visits() if not all(sequence in scores for sequence in step.items))

    with contextlib.ExitStack() as stack:
        machine.ranks.together(lambda: stack.enter_context(scores.locked()), everyone=False)
        scores.refresh()
        _check_the_first(scores, visits())
        if missing := [(step.tokens, step.targets) for step in unscored()]:
            if "weights" in scorer and scorer["weights"] != checksum():
                raise gone(source)
            tokens, targets = map(sum, zip(*missing))
            free = shutil.disk_usage(host.existing(scores.folder)).free
            if 4 * width * targets > free:
                raise Refusal(f"the scores need {gb(4 * width * targets)} in {scores.folder}, where {gb(free)} is free")
            say(f"scoring {tokens:,} tokens with {scorer.get('name', 'the new model')}, into {scores.folder}")
            _run_passes(source, machine, splits[0], scores, unscored(), tokens)
            gc.collect()  # the scoring model's memory is free before the student's is taken
            torch.cuda.empty_cache()
    scores.refresh()
    for split in splits:
        split.scores = scores
    return source


def _visits(
    settings: Settings, train: Split | None, vals: list[Split], progress: Progress, health: dict[str, Any]
) -> Iterator[Sequences]:
    """Yields the sequences of each evaluation and each step, until they repeat."""
    for val in vals:
        yield from in_passes(val, *validation_examples(settings, val), settings.examples)
    if settings.eval_only or not train:
        return
    for key in sorted(health.keys() & YARDSTICKS.values()):  # a resumed run's health is judged on these examples
        yield train.take(*health[key][1:])
    first = progress.rows
    end = (math.ceil(first / len(train)) + 1) * len(train)
    for _ in range(progress.iter, settings.max_iters):
        if first >= end:
            return
        n = examples_in_step(settings, train, first)
        yield train.take(first, n, settings.seed)
        first += n


def _check_the_first(scores: Scores, visits: Iterator[Sequences]) -> None:
    left = _CHECKED_FIRST
    for sequence in (sequence for step in visits for sequence in step.items):
        left -= scores[sequence].nbytes if sequence in scores else sequence[0].nbytes
        if left < 0:
            return


def _run_passes(
    source: Source, machine: Machine, data: Split, scores: Scores, steps: Iterator[Sequences], tokens: int
) -> None:
    scorer, ranks = source.scorer, machine.ranks
    with contextlib.ExitStack() as stack:
        folder = open_again(source, stack)
        plan, at_once = _plan(source, folder, machine)
        at_once = min(ranks.agree(at_once))
        work = plan.work
        engine = stack.enter_context(open_engine(plan, source.settings.threads))
        fill_weights(engine, folder, scorer.get("seed", source.settings.seed))
        *body, head = work.model.units(work.options)
        if work.distillation:
            head = heads.teacher(head, work.model, work.distillation)
        else:
            head = heads.token_losses(head, work.model)
        bar = stack.enter_context(tqdm(None, "scoring", tokens, unit=" tokens", disable=ranks.rank > 0, mininterval=5))
        while several := list(itertools.islice(steps, at_once)):
            batches = [micro_batches(work, ranks, data, step) for step in several]
            values = iter(engine.token_values(list(itertools.chain(*batches)), [*body, head]))
            scored: list = []
            for step, step_batches in zip(several, batches):
                scored += zip(step.items, by_sequence(ranks, step, step_batches, [next(values) for _ in step_batches]))
            if not all(np.isfinite(result).all() for _, result in scored):
                raise Refusal(f"{scorer.get('name', 'the reference')} gives scores that are not finite")
            ranks.together(partial(scores.add, scored), everyone=False)
            bar.update(sum(step.tokens for step in several))
