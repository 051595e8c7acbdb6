"""Turns token files into micro-batches. They are read as needed, so memory does not grow with the files."""

import contextlib
import hashlib
import itertools
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from common import fingerprint, host
from common.errors import Refusal
from common.fingerprint import seed_of
from data import prepare, store, tokenizer
from engine.batch import Batch, Batching
from model import IGNORE

_SCANNED = 1 << 26  # ids that are checked before training; later ones are checked as they are read
_SAMPLE_BYTES, _SAMPLES = 1 << 20, 256  # a fingerprint covers these
_AHEAD = 1024  # examples whose lengths are looked up at a time
_FINEWEB = """. To make it (28 GB to download):
  hf download HuggingFaceFW/fineweb-edu --repo-type dataset --include "sample/10BT/*" --local-dir data/fineweb-edu-raw
  python data/prepare.py data/fineweb-edu-raw/sample/10BT --out=data/fineweb-edu --tokenizer={} --val_fraction=0.001"""


def find(name: str) -> Path | None:
    places = [Path(name).expanduser(), Path("data") / name, Path(__file__).parent / name]
    return next((p for p in places if (p / "train.bin").exists() or (p / store.READY).exists()), None)


def find_again(recorded: str, wanted: str, near: Path) -> Path | None:
    """Finds the data set that a checkpoint at `near` was trained on, by its content."""
    for folder in fingerprint.candidates(recorded, near):
        if not (folder / "train.bin").exists():
            continue
        with contextlib.suppress(Refusal, OSError), contextlib.ExitStack() as stack:
            names = ["train.bin", "train.mask"] if store.read_meta(folder)[0].conversations else ["train.bin"]
            files = [stack.enter_context(open(folder / name, "rb")) for name in names]
            if fingerprint.of_files(files, _SAMPLE_BYTES, _SAMPLES) == wanted:
                return folder
    return None


def describe(name: str) -> store.Meta:
    """Returns what the plan needs to know of a data set, which need not exist yet."""
    if folder := find(name):
        return store.read_meta(folder)[0]
    return store.Meta(256 if name == "stdlib" else None)


def _index(name: str, split: str) -> np.ndarray | None:
    """Returns the index of a data set of conversations, if that exists. `Split` names what is wrong with one."""
    folder = find(name)
    if not (folder and describe(name).conversations and (folder / f"{split}.idx").exists()):
        return None
    index = np.fromfile(folder / f"{split}.idx", np.int64)
    return index if len(index) and len(index) % (4 if describe(name).pairs else 2) == 0 else None


def sequence_lengths(name: str, block_size: int) -> np.ndarray | None:
    """Returns the tokens in each sequence of a data set of conversations."""
    index = _index(name, "train")
    return None if index is None else (_spans(index, block_size)[:, 1] - 1).clip(1, block_size)


def length_of_nearly_all(name: str) -> int:
    """Returns a block_size that holds 99% of each split's conversations or pairs whole, or 0 if there are none."""
    needed = 0
    for index in (_index(name, split) for split in ("train", "val")):
        if index is not None and index[1::2].any():
            lengths = np.diff(index[0::2], prepend=0)[index[1::2] > 0] - 1  # documents are cut up anyway
            lengths = lengths.reshape(-1, 2).max(1) if describe(name).pairs else lengths
            needed = max(needed, int(np.quantile(lengths, 0.99, method="higher")))
    return needed


def target_share(name: str) -> float:
    """Estimates the fraction of a data set's tokens that are targets, from its first few million."""
    folder = find(name)
    if not (folder and describe(name).conversations and (folder / "train.mask").exists()):
        return 1.0
    mask = np.fromfile(folder / "train.mask", np.uint8, count=1 << 22)
    return np.count_nonzero(mask) / max(1, len(mask))


def _standard_library(model: Any) -> Path:
    """Prepares the default data set on first use: as bytes, or with the tokenizer of the `model` folder."""
    own = model and tokenizer.present(model.files) and tokenizer.vocabulary(model.files)
    own = own if own != tokenizer.vocabulary(tokenizer.of_bytes()) else None
    key = hashlib.sha256(repr((sys.version, sorted(own.items()) if own else None)).encode()).hexdigest()[:12]
    folder = host.cache_dir() / f"stdlib-{key}"
    with prepare.locked(folder, wait=True):  # other ranks and runs may want it at the same moment
        store.finish_replacing(folder)
        if not (folder / "meta.json").exists():
            root = Path(sysconfig.get_path("stdlib"))
            left_out = {"test", "tests", "site-packages", "dist-packages"}
            left_out |= {"encodings", "idlelib", "lib2to3", "pydoc_data"}
            files = [str(p) for p in sorted(root.rglob("*.py")) if not left_out & set(p.relative_to(root).parts)]
            print(f"preparing Python's standard library ({len(files)} files) in {folder}")
            prepare.build(
                files, folder, prepare.Options(tokenizer=str(model.tokenizer_path) if model and own else "bytes")
            )
    return folder


def _shuffled(places: np.ndarray, n: int, key: int) -> np.ndarray:
    """Sends `places` through a permutation of range(n). It is a Feistel network, so it needs no table of n entries."""
    half = np.uint64(max(2, ((n - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    values = places.astype(np.uint64)
    outside = np.ones(len(values), bool)
    while outside.any():  # it permutes a larger power of four; walk on until back inside range(n)
        left, right = values[outside] >> half, values[outside] & mask
        for turn in range(6):
            mixed = (right + np.uint64(seed_of(key, turn))) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
            left, right = right, left ^ ((mixed >> np.uint64(32)) & mask)
        values[outside] = (left << half) | right
        outside = values >= n
    return values.astype(np.int64)


class Sequences(NamedTuple):
    """Holds the sequences of one step, as (inputs, targets)."""

    items: list[tuple[np.ndarray, np.ndarray]]

    @property
    def tokens(self) -> int:
        return sum(len(x) for x, _ in self.items)

    @property
    def targets(self) -> int:
        return sum(int((y != IGNORE).sum()) for _, y in self.items)

    def batches(self, batching: Batching, rank: int = 0, ranks: int = 1) -> list[Batch]:
        """Returns this rank's micro-batches. Causal attention keeps their padding from every real token."""
        all_lengths = [len(x) for x, _ in self.items]
        batches = []
        tokens_of_rank = [0] * ranks
        for number, indices in enumerate(batching.groups(all_lengths)):
            lengths = [all_lengths[i] for i in indices]
            blank = torch.empty(batching.shape(lengths))
            idlest = tokens_of_rank.index(min(tokens_of_rank))
            tokens_of_rank[idlest] += blank.numel()
            if idlest == rank:
                batch = Batch(blank, blank, number, lengths, indices, packed=batching.packed)
                inputs, targets = zip(*(self.items[i] for i in indices))
                batches.append(replace(batch, x=batch.lay_out(inputs), y=batch.lay_out(targets, IGNORE)))
        return batches


def is_for_evaluation(folder: Path) -> bool:
    """Whether prepare.py made the set without training data. Among bare token files, an empty train.bin is a fault."""
    sizes = [path.stat().st_size if path.exists() else 0 for path in (folder / "train.bin", folder / "val.bin")]
    return not sizes[0] and sizes[1] > 0 and (folder / "meta.json").exists()


def _spans(index: np.ndarray, block_size: int) -> np.ndarray:
    """Returns each sequence's start, whole length and first trained token. A document among conversations is cut up."""
    ends, first_trained = index.reshape(-1, 2).T
    lengths = np.diff(ends, prepend=0)
    cuts = np.where(first_trained == 0, -(-(lengths - 1) // block_size), 1)
    spans = np.stack((ends - lengths, lengths, first_trained), axis=1).repeat(cuts, axis=0)
    skipped = block_size * (np.arange(len(spans)) - (cuts.cumsum() - cuts).repeat(cuts))
    spans[:, 0] += skipped
    spans[:, 1] = np.where(spans[:, 2] == 0, (spans[:, 1] - skipped).clip(max=block_size + 1), spans[:, 1])
    return spans


class Split:
    """Reads one token file. An example is a stretch of block_size + 1 tokens, a conversation, or a pair of those."""

    scores: Any = None  # a reference's or a teacher's, once they are made

    def __init__(self, path: Path, meta: store.Meta, block_size: int, vocab_size: int) -> None:
        hint = "; --eval_iters=0 trains without it" if path.stem == "val" else ""
        if not path.is_file():
            raise Refusal(f"{path} is missing{hint}")
        self._path, self._block, self._vocab = path, block_size, vocab_size
        self._dtype, header = store.token_layout(path, meta)
        self._first = header // self._dtype.itemsize
        self._files = {path: open(path, "rb")}  # noqa: SIM115  (held open: preparing the set anew cannot disturb a run)
        n, odd = divmod(path.stat().st_size - header, self._dtype.itemsize)
        if not (odd or n) and path.stem == "train" and is_for_evaluation(path.parent):
            raise Refusal(f"{path.parent} is a set for evaluation only (--val_fraction=1); name it in --more_val")
        if odd or not n:
            raise Refusal(f"{path} is {'not a whole number of ' + self._dtype.name + ' ids' if odd else 'empty'}{hint}")
        self.note = ""
        self._examples = (n - 1) // block_size
        self.variable_length = meta.conversations
        self.pairs = meta.pairs
        self._sides = 2 if meta.pairs else 1  # the sequences in an example
        self._spans: np.ndarray | None = None  # each conversation's start and length
        if meta.conversations:
            self._index_conversations(n)
        if not self._examples:
            need = f"more than its {n} tokens for"
            if meta.conversations:
                need = "a conversation with a trained token within"
            raise Refusal(f"{path} is too short: it needs {need} block_size={block_size}{hint}")
        self._seen = np.zeros(min(vocab_size, np.iinfo(self._dtype).max + 1), bool)
        for start in range(0, min(n, _SCANNED), 1 << 20):
            self._seen[self._ids(start, min(1 << 20, n - start))] = True

    def holds(self, ids: Iterable[int]) -> list[int]:
        """Returns those of the ids that are among the first many million tokens."""
        return [i for i in sorted(ids) if i < len(self._seen) and self._seen[i]]

    def _index_conversations(self, n: int) -> None:
        index = np.fromfile(self._path.with_suffix(".idx"), np.int64)
        mask = self._path.with_suffix(".mask")
        if len(index) % 2 or not len(index) or index[-2] != n or mask.stat().st_size != n:
            raise Refusal(f"{self._path} does not match its .idx and .mask files; prepare the data set again")
        self._files[mask] = open(mask, "rb")  # noqa: SIM115
        spans = _spans(index, self._block)
        usable: Any = (spans[:, 2] <= self._block).reshape(-1, self._sides).all(1)
        self._long = spans[spans[:, 1] > self._block + 1]
        self._spans = spans[usable.repeat(self._sides), :2].clip(max=(n, self._block + 1))
        self._examples = int(usable.sum())
        if len(self._long):
            left_out = "pairs are left out, as a side has no trained token left"
            left_out = left_out if self._sides == 2 else "of them are left out, as no trained token remains"
            self.note = (
                f"{self._path.stem}: {len(self._long):,} of {len(spans):,} conversations are longer than "
                f"block_size={self._block} and are truncated (the longest has {spans[:, 1].max():,} tokens); "
                f"{len(usable) - self._examples:,} {left_out}"
            )

    def truncation(self) -> str:
        """Returns `note` for the plan, with what that does to the replies."""
        lost = cut = 0
        for start, length, _ in self._long.tolist() if self.note else ():
            mask = self._read(
                self._path.with_suffix(".mask"), np.dtype(np.int8), start + self._block, length - self._block
            )
            lost += int((np.diff(mask) > 0).sum())
            cut += int(mask[0] and mask[1])
        return self.note and f"{self.note.partition(': ')[2]}; replies lost: {lost:,}, and cut short: {cut:,}"

    def __len__(self) -> int:
        return self._examples

    def fingerprint(self) -> str:
        """Tells this data from other data."""
        return fingerprint.of_files(self._files.values(), _SAMPLE_BYTES, _SAMPLES)

    def _read(self, path: Path, dtype: np.dtype, start: int, n: int) -> np.ndarray:
        return np.frombuffer(os.pread(self._files[path].fileno(), n * dtype.itemsize, start * dtype.itemsize), dtype)

    def _ids(self, start: int, n: int) -> np.ndarray:
        ids = self._read(self._path, self._dtype, self._first + start, n)
        if len(ids) < n:
            raise Refusal(f"{self._path} has shrunk since the run began")
        if ids.max() >= self._vocab:
            raise Refusal(
                f"{self._path} has the token id {ids.max()}, beyond the vocabulary (vocab_size={self._vocab})"
            )
        return ids

    @cached_property
    def lengths(self) -> np.ndarray | None:
        """The tokens in each example, where those differ."""
        return None if self._spans is None else (self._spans[:, 1] - 1).reshape(-1, self._sides).sum(1)

    def order(self, first: int, n: int, seed: int) -> np.ndarray:
        """Picks n examples from the endless run of epochs. Each epoch has its own order, which depends on the seed."""
        epochs, places = np.divmod(np.arange(first, first + n), self._examples)
        parts = [_shuffled(places[epochs == e], self._examples, seed_of(seed, e)) for e in np.unique(epochs).tolist()]
        return np.concatenate(parts) if parts else places

    def step_sizes(self, first: int, tokens: int, seed: int) -> Iterator[int]:
        """Yields how many examples each step takes from `first` on: the next whole ones that fit in `tokens`."""
        taken, room = 0, tokens
        for start in itertools.count(first, _AHEAD):
            order = self.order(start, _AHEAD, seed)
            lengths = [self._block] * _AHEAD if self.lengths is None else self.lengths[order].tolist()
            for length in lengths:
                if taken and length > room:
                    yield taken
                    taken, room = 0, tokens
                taken += 1
                room -= length

    def take(self, first: int, n: int, seed: int) -> Sequences:
        """Reads n examples, from place `first` in the shuffled order on."""
        items = []
        for i in (self._sides * self.order(first, n, seed)[:, None] + np.arange(self._sides)).flatten().tolist():
            start, length = (i * self._block, self._block + 1) if self._spans is None else self._spans[i].tolist()
            ids = self._ids(start, length).astype(np.int64)
            targets = ids[1:]
            if self._spans is not None:
                trained = self._read(self._path.with_suffix(".mask"), np.dtype(np.uint8), start, length)
                targets = np.where(trained[1:], targets, IGNORE)
            items.append((ids[:-1], targets))
        return Sequences(items)


def is_missing(name: str, tokenizer_name: str = "gpt2") -> str:
    """Says that a data set does not exist, and how to make it."""
    how = f". To make it: python data/prepare.py FILES --out=data/{Path(name).name} --tokenizer={tokenizer_name}"
    if name == "fineweb-edu":
        how = _FINEWEB.format(tokenizer_name)
    return f"no data set {name}: there is no train.bin in {name} or in data/{Path(name).name}{how}"


class Dataset:
    def __init__(self, name: str, model: Any = None) -> None:
        folder = find(name) or (_standard_library(model) if name == "stdlib" else None)
        if folder is None:
            raise Refusal(is_missing(name, model.name if model else "gpt2"))
        self.folder = folder
        self.meta, self.tokenizer = store.read_meta(folder)

    def split(self, name: str, block_size: int, vocab_size: int) -> Split:
        return Split(self.folder / f"{name}.bin", self.meta, block_size, vocab_size)
