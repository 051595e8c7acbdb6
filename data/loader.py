"""Token files to micro-batches. Rows are read as they are needed, so memory does not grow with the files."""

import contextlib
import hashlib
import itertools
import os
import sys
import sysconfig
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from common import fingerprint as _places
from common import host, hub
from common.errors import Refusal
from data import prepare, store, tokenizer
from engine.batch import Batch, PaddedBatch, padded_length
from engine.grouping import group_sizes
from engine.runner import seed_of
from model import IGNORE

_SCANNED = 1 << 26  # ids that are checked before training; later ones are checked as they are read
_STRETCH, _STRETCHES = 1 << 20, 256  # the bytes that a fingerprint covers
_AHEAD = 1024  # rows whose lengths are looked up at a time
_FINEWEB = """. To make it (28 GB to download):
  hf download HuggingFaceFW/fineweb-edu --repo-type dataset --include "sample/10BT/*" --local-dir data/fineweb-edu-raw
  python data/prepare.py data/fineweb-edu-raw/sample/10BT --out=data/fineweb-edu --tokenizer={} --val_fraction=0.001"""


class _Model(Protocol):
    """The model that will read the data, such as a checkpoint.Folder."""

    name: str
    files: hub.Files

    @property
    def tokenizer_path(self) -> Path: ...


def find(name: str) -> Path | None:
    places = [Path(name).expanduser(), Path("data") / name, Path(__file__).parent / name]
    return next((p for p in places if (p / "train.bin").exists() or (p / store.READY).exists()), None)


def _find_again(recorded: str, fingerprint: str, near: Path) -> Path | None:
    """The data set that a checkpoint at `near` was trained on, by its content."""
    for folder in _places.candidates(recorded, near):
        if not (folder / "train.bin").exists():
            continue
        with contextlib.suppress(Refusal, OSError), contextlib.ExitStack() as stack:
            names = ["train.bin", "train.mask"] if store.read_meta(folder)[0].conversations else ["train.bin"]
            files = [stack.enter_context(open(folder / name, "rb")) for name in names]
            if _places.fingerprint(files, _STRETCH, _STRETCHES) == fingerprint:
                return folder
    return None


def describe(name: str) -> store.Meta:
    """What the plan needs to know of a data set, which need not exist yet."""
    if folder := find(name):
        return store.read_meta(folder)[0]
    return store.Meta(256 if name == "stdlib" else None)


def row_lengths(name: str, block_size: int) -> np.ndarray | None:
    """For the plan: the tokens in each row of a data set of conversations, if that exists."""
    folder = find(name)
    if not (folder and describe(name).conversations and (folder / "train.idx").exists()):
        return None
    index = np.fromfile(folder / "train.idx", np.int64)
    return (_spans(index, block_size)[:, 1] - 1).clip(1, block_size) if len(index) and len(index) % 2 == 0 else None


def _standard_library(model: _Model | None) -> Path:
    """The default data set, prepared on first use: as bytes, or with the tokenizer of the model that will read it."""
    own = model and tokenizer.present(model.files) and tokenizer.vocabulary(model.files)
    own = own if own != tokenizer.vocabulary(tokenizer.of_bytes()) else None
    key = hashlib.sha256(repr((sys.version, sorted(own.items()) if own else None)).encode()).hexdigest()[:12]
    folder = host.cache_dir() / f"stdlib-{key}"
    with prepare.locked(folder, wait=True):  # other ranks and runs may want it at the same moment
        store.finish_replacing(folder)
        if not (folder / "meta.json").exists():
            root, left_out = Path(sysconfig.get_path("stdlib")), {"test", "tests", "site-packages", "dist-packages"}
            left_out |= {"encodings", "idlelib", "lib2to3", "pydoc_data"}
            files = [str(p) for p in sorted(root.rglob("*.py")) if not left_out & set(p.relative_to(root).parts)]
            print(f"preparing Python's standard library ({len(files)} files) in {folder}")
            prepare.build(
                files, folder, prepare.Options(tokenizer=str(model.tokenizer_path) if model and own else "bytes")
            )
    return folder


def _shuffled(places: np.ndarray, n: int, key: int) -> np.ndarray:
    """Where a permutation of range(n) sends `places`: a Feistel network, so that no table of n entries is needed."""
    half = np.uint64(max(2, ((n - 1).bit_length() + 1) // 2))
    mask, values = (np.uint64(1) << half) - np.uint64(1), places.astype(np.uint64)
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


class Rows(NamedTuple):
    """The rows of one step, as (inputs, targets)."""

    rows: list[tuple[np.ndarray, np.ndarray]]
    block_size: int

    @property
    def tokens(self) -> int:
        return sum(len(x) for x, _ in self.rows)

    @property
    def targets(self) -> int:
        return sum(int((y != IGNORE).sum()) for _, y in self.rows)

    def batches(
        self, batch_size: int, rank: int = 0, ranks: int = 1, multiple: int = 1, overhead: float | None = None
    ) -> list[Batch]:
        """This rank's micro-batches: rectangles of rows of about one length, of at most batch_size full rows' tokens.

        Lengths are rounded up to a `multiple`. Padding is on the right, where causal attention keeps it from every
        real token, so no mask is needed. `overhead` is as `group_sizes` has it.
        """

        def rounded(length: int) -> int:
            return padded_length(length, multiple)

        order = sorted(range(len(self.rows)), key=lambda i: -len(self.rows[i][0]))
        rows = [self.rows[i] for i in order]
        lengths = [rounded(len(x)) for x, _ in rows]
        sizes = group_sizes(lengths, batch_size * rounded(self.block_size), overhead)
        cuts = [slice(end - size, end) for size, end in zip(sizes, itertools.accumulate(sizes))]
        ours: list[Batch] = []
        loads = [0] * ranks
        for number, cut in enumerate(cuts):
            group = rows[cut]
            shape = (len(group), rounded(len(group[0][0])))
            taker = loads.index(min(loads))
            loads[taker] += shape[0] * shape[1]
            if taker == rank:
                x, y = np.zeros(shape, np.int64), np.full(shape, IGNORE, np.int64)
                for i, (inputs, targets) in enumerate(group):
                    x[i, : len(inputs)], y[i, : len(inputs)] = inputs, targets
                batch = PaddedBatch(torch.from_numpy(x), torch.from_numpy(y), number)
                batch.real = torch.arange(shape[1]) < torch.tensor([len(inputs) for inputs, _ in group])[:, None]
                batch.rows = order[cut]
                ours.append(batch)
        return ours


def _is_for_evaluation(folder: Path) -> bool:
    """prepare.py made it so. Among bare token files, an empty train.bin is a fault."""
    sizes = [path.stat().st_size if path.exists() else 0 for path in (folder / "train.bin", folder / "val.bin")]
    return not sizes[0] and sizes[1] > 0 and (folder / "meta.json").exists()


def _spans(index: np.ndarray, block_size: int) -> np.ndarray:
    """Each row's start, whole length and first trained token. A document among conversations is cut into rows."""
    ends, first_trained = index.reshape(-1, 2).T
    lengths = np.diff(ends, prepend=0)
    cuts = np.where(first_trained == 0, -(-(lengths - 1) // block_size), 1)
    spans = np.stack((ends - lengths, lengths, first_trained), axis=1).repeat(cuts, axis=0)
    skipped = block_size * (np.arange(len(spans)) - (cuts.cumsum() - cuts).repeat(cuts))
    spans[:, 0] += skipped
    spans[:, 1] = np.where(spans[:, 2] == 0, (spans[:, 1] - skipped).clip(max=block_size + 1), spans[:, 1])
    return spans


class Split:
    """The rows of one token file: stretches of block_size + 1 tokens, whole conversations, or pairs of those."""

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
        if not (odd or n) and path.stem == "train" and _is_for_evaluation(path.parent):
            raise Refusal(f"{path.parent} is a set for evaluation only (--val_fraction=1); name it in --more_val")
        if odd or not n:
            raise Refusal(f"{path} is {'not a whole number of ' + self._dtype.name + ' ids' if odd else 'empty'}{hint}")
        self.note, self._rows = "", (n - 1) // block_size
        self.ragged = meta.conversations  # its rows differ in length
        self._sides = 2 if meta.pairs else 1  # the spans that count as one row
        self._spans: np.ndarray | None = None  # each conversation's start and length
        if meta.conversations:
            self._index_conversations(n)
        if not self._rows:
            need = f"more than its {n} tokens for"
            if meta.conversations:
                need = "a conversation with a trained token within"
            raise Refusal(f"{path} is too short: it needs {need} block_size={block_size}{hint}")
        for start in range(0, min(n, _SCANNED), 1 << 20):
            self._ids(start, min(1 << 20, n - start))

    def _index_conversations(self, n: int) -> None:
        index, mask = np.fromfile(self._path.with_suffix(".idx"), np.int64), self._path.with_suffix(".mask")
        if len(index) % 2 or not len(index) or index[-2] != n or mask.stat().st_size != n:
            raise Refusal(f"{self._path} does not match its .idx and .mask files; prepare the data set again")
        self._files[mask] = open(mask, "rb")  # noqa: SIM115
        spans = _spans(index, self._block)
        usable: Any = (spans[:, 2] <= self._block).reshape(-1, self._sides).all(1)
        self._long = spans[spans[:, 1] > self._block + 1]
        self._spans = spans[usable.repeat(self._sides), :2].clip(max=(n, self._block + 1))
        self._rows = int(usable.sum())
        if len(self._long):
            left_out = "pairs are left out, as a side has no trained token left"
            left_out = left_out if self._sides == 2 else "of them are left out, as no trained token remains"
            self.note = (
                f"{self._path.stem}: {len(self._long):,} of {len(spans):,} conversations are longer than "
                f"block_size={self._block} and are truncated (the longest has {spans[:, 1].max():,} tokens); "
                f"{len(usable) - self._rows:,} {left_out}"
            )

    def _truncation(self) -> str:
        """For the plan: `note`, and what that does to the replies."""
        lost = cut = 0
        for start, length, _ in self._long.tolist() if self.note else ():
            mask = self._read(
                self._path.with_suffix(".mask"), np.dtype(np.int8), start + self._block, length - self._block
            )
            lost += int((np.diff(mask) > 0).sum())
            cut += int(mask[0] and mask[1])
        return self.note and f"{self.note.partition(': ')[2]}; replies lost: {lost:,}, and cut short: {cut:,}"

    def __len__(self) -> int:
        return self._rows

    def fingerprint(self) -> str:
        """Tells this data from other data."""
        return _places.fingerprint(self._files.values(), _STRETCH, _STRETCHES)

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
        """The tokens in each row, where those differ."""
        return None if self._spans is None else (self._spans[:, 1] - 1).reshape(-1, self._sides).sum(1)

    def _order(self, first: int, n: int, seed: int) -> np.ndarray:
        """n rows from the endless run of epochs, each of which has an order that depends on the seed and itself."""
        epochs, places = np.divmod(np.arange(first, first + n), self._rows)
        parts = [_shuffled(places[epochs == e], self._rows, seed_of(seed, e)) for e in np.unique(epochs).tolist()]
        return np.concatenate(parts) if parts else places

    def step_sizes(self, first: int, tokens: int, seed: int) -> Iterator[int]:
        """From row `first` on, how many rows each step takes: the next whole ones that fit in `tokens`."""
        rows, room, all_lengths = 0, tokens, self.lengths
        for start in itertools.count(first, _AHEAD):
            order = self._order(start, _AHEAD, seed)
            lengths = [self._block] * _AHEAD if all_lengths is None else all_lengths[order].tolist()
            for length in lengths:
                if rows and length > room:
                    yield rows
                    rows, room = 0, tokens
                rows += 1
                room -= length

    def take(self, first: int, n: int, seed: int) -> Rows:
        rows = []
        for row in (self._sides * self._order(first, n, seed)[:, None] + np.arange(self._sides)).flatten().tolist():
            start, length = (row * self._block, self._block + 1) if self._spans is None else self._spans[row].tolist()
            ids = self._ids(start, length).astype(np.int64)
            targets = ids[1:]
            if self._spans is not None:
                trained = self._read(self._path.with_suffix(".mask"), np.dtype(np.uint8), start, length)
                targets = np.where(trained[1:], targets, IGNORE)
            rows.append((ids[:-1], targets))
        return Rows(rows, self._block)


class Dataset:
    def __init__(self, name: str, model: _Model | None = None) -> None:
        folder = find(name) or (_standard_library(model) if name == "stdlib" else None)
        if folder is None:
            how = "; data/prepare.py makes one"
            if name == "fineweb-edu":
                how = _FINEWEB.format(model.name if model else "gpt2")
            raise Refusal(f"no data set {name}: there is no train.bin in {name} or in data/{Path(name).name}{how}")
        self._folder, (self.meta, self.tokenizer) = folder, store.read_meta(folder)

    def split(self, name: str, block_size: int, vocab_size: int) -> Split:
        return Split(self._folder / f"{name}.bin", self.meta, block_size, vocab_size)
