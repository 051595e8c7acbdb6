"""A reference or a teacher scores the data before the first step, in one forward pass, and is then freed.

Each step is scored in the micro-batches that training will have. So a sequence's scores do not depend on where a pass
began, or on how long the run was then meant to be. The `scorer` record, which names the model, is stored data.
"""

import contextlib
import gc
import hashlib
import itertools
import math
import os
import shutil
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from tqdm import tqdm

from checkpoint import adapter, fill, load, tensors
from checkpoint.folder import REFERENCE, Folder, open_folder
from checkpoint.outdir import Progress, manifest_of
from common import fingerprint, host, hub
from common.errors import Refusal, say
from common.formatting import duration, gb
from configure.settings import Settings
from data import tokenizer
from data.loader import Sequences, Split
from data.scores import Scores, descriptions
from layers import heads
from layers.objectives import OBJECTIVES
from model import GPT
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
from runs.source import Source
from zoo import families, mathematics, stock

_PASS_ON_GPU, _PASS_ON_CPU = 1 << 18, 1 << 13  # tokens: enough to hide a large MoE's uploads, and little to lose
_CHECKED_FIRST = 1 << 28  # bytes of scores that are checked before training; later ones are checked as they are read


def with_scorer(source: Source, reading: contextlib.ExitStack) -> Source:
    """Decides what scores the run's data, if its objective needs that."""
    settings, work = source.settings, source.work
    if not (settings.teacher or OBJECTIVES[settings.objective].reference):
        return source
    scorer = _recorded_scorer(source) or _new_scorer(source, reading)
    if not settings.teacher and (source.has_new_mathematics or "mathematics" in scorer):  # a reference is this model
        scorer = scorer | {"mathematics": mathematics.fingerprint(work.model)}
    if work.distillation:
        shared = scorer["shared"]
        work = replace(work, distillation=heads.Distillation(shared, min(settings.teacher_top_k, shared)))
    return replace(source, work=work, scorer=scorer)


def _recorded_scorer(source: Source) -> dict[str, Any] | None:
    """A run keeps its first reference, also when it is evaluated, or goes back to its own weights to start again."""
    settings, folder = source.settings, source.folder
    if not folder:
        return None
    goes_back = folder.path.parent == Path(settings.out_dir).expanduser().resolve() and not settings.teacher
    state = folder.state or {}
    if not (source.checkpoint or settings.eval_only or goes_back):
        return None
    if "scorer" in state and state["settings"].get("teacher") == settings.teacher:
        return state["scorer"]
    return (
        hub.read_json(folder.path / REFERENCE) if not settings.teacher and (folder.path / REFERENCE).exists() else None
    )


def _new_scorer(source: Source, reading: contextlib.ExitStack) -> dict[str, Any]:
    settings, student = source.settings, source.work.without_dropout().model
    if settings.eval_only and not settings.teacher:
        raise Refusal(
            f"{settings.init_from} records no reference, so every reward would be 0. Evaluate a checkpoint of a run "
            f"with this objective, or give --objective=cross_entropy and a data set of conversations"
        )
    folder = open_folder(settings.teacher, reading=reading) if settings.teacher else source.folder
    scorer: dict[str, Any] = {"dtype": settings.dtype, "shared": student.vocab_size}
    scorer["mathematics"] = mathematics.fingerprint(folder.model if folder else student)
    # A reference is loaded just as the student is, and adapters and freezing change how that rounds.
    scorer["loaded"] = None if settings.teacher else [bool(source.work.lora), settings.freeze]
    if not folder or (settings.random_init and not settings.teacher):
        return scorer | {"model": [fingerprint.of_bytes(repr(student).encode()), settings.seed], "seed": settings.seed}
    scorer |= {"name": folder.name if folder.commit else str(folder.path), "commit": folder.commit}
    scorer |= {"model": _identity(folder), "weights": None}  # their checksum comes later
    return scorer | {"shared": min(student.vocab_size, folder.model.vocab_size)}


def _checksum(folder: Folder) -> str:
    """Covers every weight. A commit on the hub vouches for its own."""
    stored = dict(folder.adapter.stored) if folder.adapter else {}
    stored |= {} if folder.base.commit else {f"base {name}": t for name, t in load.all_tensors(folder.base).items()}
    return fingerprint.of_record(fill.checksums_of(stored, stored, finite=False))


def _identity(folder: Folder) -> list[str]:
    """Recognises a model in a moment, by samples of its weights."""
    return [one.commit or _fingerprint_of_every_tensor(one.path) for one in dict.fromkeys((folder, folder.base))]


def _fingerprint_of_every_tensor(folder: Path) -> str:
    """Two fine-tunes of one model may differ in only a few tensors."""
    digest = hashlib.sha256(repr(fingerprint.of_model(folder)).encode())
    if (folder / adapter.CONFIG).exists():
        lora = adapter.read(folder, str(folder))
        digest.update(repr((lora.rank, lora.alpha)).encode())
    for path in sorted(folder.glob("*.safetensors")):
        with open(path, "rb") as file:
            for tensor in tensors.index(path).values():
                digest.update(os.pread(file.fileno(), 4096, tensor.start))
    return digest.hexdigest()[:16]


def _is_misread(teacher: Folder) -> bool:
    """A published teacher must be the stock model. An older checkpoint has no fingerprint, and is taken as it is."""
    model = teacher.model
    if then := teacher.recorded_mathematics:
        return bool(mathematics.difference(then, mathematics.fingerprint(model)))
    is_published = isinstance(model, GPT) and not manifest_of(teacher.path)
    return is_published and not stock.computes(families.text_of(teacher.config), cast(GPT, model))


def check_teacher(source: Source, data: Data) -> None:
    teacher = find(source) if source.settings.teacher else None
    if not teacher:
        return
    if _is_misread(teacher):
        raise Refusal(
            f"an edit to the model's code would change what the teacher {source.settings.teacher} computes. Put the "
            "edit behind a field of GPT whose default is the stock model, and set that field for the student"
        )
    student = source.folder.files if source.folder and tokenizer.present(source.folder.files) else data.tokenizer
    both_have_one = tokenizer.present(student) and tokenizer.present(teacher.files)
    fault = tokenizer.misread_token(data.special_tokens(student), teacher.files, may_be_new=False)
    if both_have_one and tokenizer.vocabulary(student) != tokenizer.vocabulary(teacher.files):
        fault = "their ids mean other tokens"
    if fault:
        raise Refusal(
            f"the teacher {source.settings.teacher} has another tokenizer than the student: {fault}. Choose a "
            "--teacher that shares it"
        )


def find(source: Source, reading: contextlib.ExitStack | None = None) -> Folder | None:
    """Finds the scoring model again, if it has a folder and that is still there."""
    scorer = source.scorer
    if "seed" in scorer:
        return None
    moved = fingerprint.candidates(scorer["name"], source.folder.path) if source.folder and not scorer["commit"] else []
    for name in (*map(str, moved), scorer["name"]):
        with contextlib.suppress(Refusal):
            folder = open_folder(name, scorer["commit"], reading)
            if _identity(folder) == scorer["model"]:  # a reference has the run's own fields
                return folder if source.settings.teacher else replace(folder, model=source.work.without_dropout().model)
    return None


def _open(source: Source, reading: contextlib.ExitStack | None = None) -> Folder | None:
    """A scoring model with random weights has no folder."""
    folder = find(source, reading)
    if not folder and "seed" not in source.scorer:
        raise _gone(source)
    return folder


def _gone(source: Source) -> Refusal:
    name = source.scorer["name"]
    return Refusal(f"more data must be scored by {name}, as the rest was, but that model is gone or has changed")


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
        folder = _open(source)
        return machine.ranks.agree(machine.ranks.together(lambda: folder and _checksum(folder), everyone=False))[0]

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
                raise _gone(source)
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
        folder = _open(source, stack)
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
