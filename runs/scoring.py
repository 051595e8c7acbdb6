"""A reference or a teacher scores the data before the first step, in one forward pass, and is then freed.

It scores each step in the micro-batches that training will have. So a row's scores do not depend on where a pass began,
or on how long the run was then meant to be.
"""

import contextlib
import gc
import hashlib
import itertools
import math
import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

import model
from checkpoint import adapter, checksums, tensors
from checkpoint import folder as checkpoint
from common import fingerprint, host
from common.errors import Refusal, _warn
from configure.settings import Settings, for_run
from data import loader, tokenizer
from data.scores import Scores
from engine.device import Device
from engine.ranks import Ranks
from layers import heads
from plan import work
from plan.fit import Plan, Planner, _duration, gb
from runs.run import _by_row, _evaluated_rows, _in_passes, micro_batches, rows_in_step
from runs.source import Origin

_PASS_ON_GPU, _PASS_ON_CPU = 1 << 18, 1 << 13  # tokens: enough to hide a large mixture's uploads, and little to lose
_CHECKED_FIRST = 1 << 28  # bytes of scores that are checked before training; later ones are checked as they are read


def _identity(folder: checkpoint.Folder) -> list[Any]:
    return [it.commit or _by_every_tensor(it.path) for it in dict.fromkeys((folder, folder.base))]


def _by_every_tensor(folder: Path) -> str:
    """Two fine-tunes of one model may differ in only a few of them."""
    digest = hashlib.sha256(repr(fingerprint.model_fingerprint(folder)).encode())
    if (folder / adapter.CONFIG).exists():
        tuning = adapter.read(folder, str(folder)).tuning
        digest.update(repr((tuning.rank, tuning.alpha)).encode())
    for path in sorted(folder.glob("*.safetensors")):
        with open(path, "rb") as file:
            for tensor in tensors.index(path).values():
                digest.update(os.pread(file.fileno(), 4096, tensor.start))
    return digest.hexdigest()[:16]


def scorer_of(s: Settings, origin: Origin) -> dict[str, Any] | None:
    """What scores the run's data, as its checkpoints record it. A run keeps its first."""
    if not work.needs_scores(s):
        return None
    state = (origin.folder and origin.folder.state) or {}
    if "scorer" in state and (origin.resumed or s.eval_only) and state["settings"].get("teacher") == s.teacher:
        return state["scorer"]
    if s.eval_only and not s.teacher:
        _warn(f"{s.init_from} records no reference, so it is its own, and every reward is 0")
    folder = checkpoint.Folder(s.teacher) if s.teacher else origin.folder
    scorer: dict[str, Any] = {"dtype": s.dtype, "shared": origin.shape.vocab_size}
    # A reference is loaded just as the student is, and adapters and freezing change how that rounds.
    scorer["loaded"] = None if s.teacher else [bool(origin.shape.tuning.rank), s.freeze]
    if not folder or (s.random_init and not s.teacher):
        shape = replace(origin.shape, tuning=model.Tuning(), tile=0, row_length=0, dropout=0.0)
        return scorer | {"model": [checksums.of_bytes(repr(shape).encode()), s.seed], "seed": s.seed}
    if s.teacher:
        _check_tokenizer(s, folder, origin)
    place = {"name": folder.name if folder.commit else str(folder.path), "commit": folder.commit}
    return scorer | place | {"model": _identity(folder), "shared": min(scorer["shared"], folder.shape.vocab_size)}


def _check_tokenizer(s: Settings, teacher: checkpoint.Folder, student: Origin) -> None:
    data = loader.Dataset(s.dataset).tokenizer if loader.find(s.dataset) else {}
    ours = next(filter(tokenizer.present, (student.folder.files if student.folder else {}, data)), None)
    if ours and tokenizer.present(teacher.files) and tokenizer.vocabulary(ours) != tokenizer.vocabulary(teacher.files):
        raise Refusal(f"the teacher {s.teacher} has another tokenizer than the student, so their ids mean other tokens")


def _open(s: Settings, scorer: dict[str, Any], student: Origin, reading: contextlib.ExitStack | None) -> Origin:
    tuning = replace(student.shape.tuning, published=student.shape.tuning.packed)
    if "seed" in scorer:
        return Origin(replace(student.shape, tuning=tuning), ragged=student.ragged)
    near = student.folder.path if student.folder and not scorer["commit"] else None
    for name in (*map(str, fingerprint.candidates(scorer["name"], near) if near else ()), scorer["name"]):
        with contextlib.suppress(Refusal):
            folder = checkpoint.Folder(name, scorer["commit"], reading)
            if _identity(folder) == scorer["model"]:
                if s.teacher:
                    tuning = replace(folder.adapted_shape.tuning, published=folder._packings(guess=s.dry_run))
                return Origin(replace(folder.adapted_shape, tuning=tuning), folder, ragged=student.ragged)
    raise Refusal(
        f"more rows must be scored by {scorer['name']}, as the run's others were, but that model is gone or has changed"
    )


def _planned(s: Settings, scorer: dict[str, Any], origin: Origin, ranks: Ranks) -> tuple[Settings, Planner, Plan, int]:
    """The pass's settings, planner and plan, and how many steps it takes at a time."""
    untrained = dict(lora_rank=0, lora_alpha=None, lora_targets=None, state_dir=None, dropout=0.0, router_loss=0.0)
    s = replace(s, **untrained, eval_only=True, random_init=False, seed=scorer.get("seed", 0))  # type: ignore[arg-type]
    s = replace(s, dtype=scorer["dtype"])
    planner = Planner(s, ranks, origin.ragged, loader.row_lengths(s.dataset, s.block_size))
    steps = max(1, (_PASS_ON_GPU if s.on_gpu else _PASS_ON_CPU) // planner.needs(s, origin.shape).typical_tokens)
    while True:
        several = replace(s, gradient_accumulation_steps=steps * s.gradient_accumulation_steps)
        several = replace(several, step_tokens=s.step_tokens and steps * s.step_tokens)
        several = replace(several, eval_iters=2 * several.micro_batches)
        plan = planner.plan(several, origin.shape)
        if not plan.lacks():
            return several, planner, plan, steps
        if steps == 1:
            lacks = " and ".join(f"{gb(n)} of {where} memory" for where, n in plan.lacks().items())
            raise Refusal(f"scoring with {scorer.get('name', 'the reference')} does not fit: it lacks {lacks}")
        steps //= 2


def describe(s: Settings, scorer: dict[str, Any], student: Origin, ranks: Ranks, tokens: int | None) -> str:
    """For the plan. `tokens` is how many the run will visit, if that is known."""
    origin = _open(s, scorer, student, None)
    its, planner, plan, _ = _planned(s, scorer, origin, ranks)
    text = (
        f"{s.teacher or 'the reference'} first scores {f'up to {tokens:,}' if tokens else 'each million'} tokens, in "
    )
    text += f"{gb(sum(plan.host.values()))} of RAM and {gb(sum(plan.device.values()))} on the device, onto "
    text += f"{gb(4 * work.score_width(s, scorer['shared']) * (tokens or 10**6))} of disk"
    rate = planner._forward_speed(its, origin.shape)
    return text + (f", in {_duration((tokens or 10**6) / rate)} (predicted)" if rate else "")


def _visits(s: Settings, train: Any, vals: list, done: int, first_row: int, more: list[tuple]) -> Iterator[loader.Rows]:
    """The rows of each evaluation and each step, until they repeat."""
    for val in vals:
        yield from _in_passes(val, *_evaluated_rows(s, val), s.rows)
    if s.eval_only:
        return
    yield from (train.take(*place) for place in more)
    end = (math.ceil(first_row / len(train)) + 1) * len(train)
    for _ in range(done, s.max_iters):
        if first_row >= end:
            return
        n = rows_in_step(s, train, first_row)
        yield train.take(first_row, n, s.seed)
        first_row += n


class Scoring:
    """`open_engine` is startup.py's."""

    def __init__(
        self, s: Settings, scorer: dict[str, Any], student: Origin, ranks: Ranks, open_engine: Callable
    ) -> None:
        self._s, self._scorer, self._student, self._ranks, self._open_engine = s, scorer, student, ranks, open_engine

    def complete(self, folder: Path, train: Any, vals: list, done: int, first_row: int, more: list[tuple]) -> Scores:
        """With all rows from step `done` on, and those at `more`, as (first, n, seed)."""
        s, ranks, width = self._s, self._ranks, work.score_width(self._s, self._scorer["shared"])
        about = {key: self._scorer[key] for key in ("model", "dtype", "shared", "loaded")} | {"width": width}
        scores = Scores(folder, about | {"data": (train or vals[0]).fingerprint()}, width)

        def unscored() -> Iterator[loader.Rows]:
            visits = _visits(s, train, vals, done, first_row, more)
            return (rows for rows in visits if not all(row in scores for row in rows.rows))

        with contextlib.ExitStack() as stack:
            ranks.together(lambda: stack.enter_context(scores.locked()), everyone=False)
            scores.refresh()
            _check_the_first(scores, _visits(s, train, vals, done, first_row, more))
            if missing := [(rows.tokens, rows.targets) for rows in unscored()]:
                tokens, targets = map(sum, zip(*missing))
                if (size := 4 * width * targets) > (free := shutil.disk_usage(host.existing(scores.folder)).free):
                    raise Refusal(f"the scores need {gb(size)} in {scores.folder}, where {gb(free)} is free")
                self._score(scores, unscored(), tokens, train or vals[0])
                gc.collect()  # the scorer's memory is free before the student's is taken
                torch.cuda.empty_cache()
        scores.refresh()
        return scores

    def _score(self, scores: Scores, steps: Iterator[loader.Rows], tokens: int, data: loader.Split) -> None:
        s, ranks, scorer = self._s, self._ranks, self._scorer
        if ranks.rank == 0:
            print(f"scoring {tokens:,} tokens with {scorer.get('name', 'the new model')}, into {scores.folder}")
        with contextlib.ExitStack() as stack:
            origin = _open(s, scorer, self._student, stack)
            its, _, plan, at_once = _planned(s, scorer, origin, ranks)
            at_once = min(ranks.agree(at_once))
            c = for_run(origin.shape, its)
            device = Device(str(its.device), its.torch_dtype, ranks)
            engine = stack.enter_context(self._open_engine(its, replace(origin, shape=c), plan, device))
            how = (heads.teach, c, scorer["shared"], work.top_k(s, scorer["shared"]))
            head = heads.head(model.units(c)[-1], *how if s.teacher else (heads.token_losses, c))
            bar = stack.enter_context(
                tqdm(desc="scoring", total=tokens, unit=" tokens", disable=ranks.rank > 0, mininterval=5)
            )
            while several := list(itertools.islice(steps, at_once)):
                batches = [micro_batches(s, c, engine, data, rows) for rows in several]
                values = iter(engine._per_token([batch for step in batches for batch in step], head))
                results = [_by_row(ranks, rows, step, values) for rows, step in zip(several, batches)]
                scored = [pair for rows, result in zip(several, results) for pair in zip(rows.rows, result)]
                if not all(np.isfinite(result).all() for _, result in scored):
                    raise Refusal(f"{scorer.get('name', 'the reference')} gives scores that are not finite")
                ranks.together(lambda new=scored: scores.add(new), everyone=False)  # type: ignore[misc]
                bar.update(sum(rows.tokens for rows in several))


def _check_the_first(scores: Scores, visits: Iterator[loader.Rows]) -> None:
    left = _CHECKED_FIRST
    for row in (row for rows in visits for row in rows.rows):
        left -= scores[row].nbytes if row in scores else row[0].nbytes
        if left < 0:
            return
