"""Decides which model scores a run's data, and finds it again. The `scorer` record, which names it, is stored data."""

import contextlib
import hashlib
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from checkpoint import adapter, fill, load, tensors
from checkpoint.folder import REFERENCE, Folder, open_folder
from checkpoint.outdir import manifest_of
from common import fingerprint, hub
from common.errors import Refusal
from data import tokenizer
from layers import heads
from layers.objectives import OBJECTIVES
from model import GPT
from runs.datasets import Data
from runs.source import Source
from zoo import families, mathematics, stock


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
    if not settings.teacher and (folder.path / REFERENCE).exists():
        return hub.read_json(folder.path / REFERENCE)
    if goes_back and _has_lost_its_reference(folder):
        raise Refusal(
            f"{folder.name} was trained against a reference that it does not record. Start again from that model with "
            "--init_from, or choose another --out_dir for a new round, in which these weights are the reference"
        )
    return None


def _has_lost_its_reference(folder: Folder) -> bool:
    """An older checkpoint without its optimizer records no objective, so only the log beside it can tell."""
    log = folder.path.with_name("log.jsonl")
    is_older = not (folder.state or folder.recorded_mathematics)
    return is_older and log.exists() and b'"reward_margin"' in log.read_bytes()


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


def checksum_of(folder: Folder) -> str:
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


def open_again(source: Source, reading: contextlib.ExitStack | None = None) -> Folder | None:
    """A scoring model with random weights has no folder."""
    folder = find(source, reading)
    if not folder and "seed" not in source.scorer:
        raise gone(source)
    return folder


def gone(source: Source) -> Refusal:
    name = source.scorer["name"]
    return Refusal(f"more data must be scored by {name}, as the rest was, but that model is gone or has changed")
