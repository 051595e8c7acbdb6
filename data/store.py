"""Reads a prepared data set's metadata, and replaces an old set by a new one whole. docs/data.md has the format."""

import contextlib
import os
import pickle
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from common import hub
from common.errors import Refusal
from data import tokenizer

FORMAT = 1
PAIRS_FORMAT = 2  # chosen and rejected sequences alternate, so a reader of format 1 must refuse the files
READY = ".ready"  # a finished data set, whose files are being moved into place
FILES = (*(f"{split}.{kind}" for split in ("train", "val") for kind in ("bin", "mask", "idx")), "meta.json")
_LLM_C_DTYPES = {20240520: np.uint16, 20240801: np.uint32}  # by a shard's magic number
_LLM_C_HEADER = 1024
_SNIFF_BYTES = 1 << 20
_MAX_HIGH_HALF = 7  # the upper 16 bits of an id are at most this, in any vocabulary


@dataclass
class Meta:
    vocab_size: int | None = None
    dtype: str = "uint16"
    tokenizer: str | None = None
    conversations: bool = False
    stop_ids: list[int] = field(default_factory=list)  # the tokens that end a document or a turn
    format: int = FORMAT

    @property
    def pairs(self) -> bool:
        return self.format == PAIRS_FORMAT


def finish_replacing(folder: Path) -> None:
    """Moves a finished data set over the old one. If a kill cuts this short, the next reader completes it."""
    ready = folder / READY
    if (ready / "meta.json").exists():
        for path in sorted(ready.iterdir(), key=lambda path: path.name == "meta.json"):
            if path.is_dir():
                shutil.rmtree(folder / path.name, ignore_errors=True)
            os.replace(path, folder / path.name)
    with contextlib.suppress(OSError):
        ready.rmdir()


def foreign_files(folder: Path) -> list[Path]:
    """Returns the files that a new data set would replace, and that may not belong to an earlier one."""
    with contextlib.suppress(Refusal):
        if hub.read_json(folder / "meta.json").keys() >= Meta.__annotations__.keys():
            paths = folder.glob("tokenizer/*")
            return [path for path in paths if path.name not in hub.TOKENIZER_FILES or path.is_dir()]
    return [folder / name for name in ("meta.json", "tokenizer", *FILES) if os.path.lexists(folder / name)]


class _NoClasses(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only plain data is read")


def read_meta(folder: Path) -> tuple[Meta, hub.Files]:
    """Returns the metadata and the tokenizer's files, from meta.json or from nanoGPT's meta.pkl if there is one."""
    finish_replacing(folder)
    path = folder / "meta.json"
    fields = hub.read_json(path) if path.exists() else {}
    if "format" in fields:
        version = fields["format"]
        if (version, fields.get("pairs", False)) not in ((FORMAT, False), (PAIRS_FORMAT, True)):
            raise Refusal(f"{path} has format version {version}, and this nanomega reads 1 (2 for pairs); upgrade it")
        meta = Meta(**{name: value for name, value in fields.items() if name in Meta.__annotations__})
        if meta.dtype not in ("uint16", "uint32") or type(meta.vocab_size) is not int:
            raise Refusal(f"{path} is malformed: it needs a vocab_size, and a dtype of uint16 or uint32")
        return meta, hub.read_files(folder / "tokenizer")
    if (path := folder / "meta.pkl").exists():
        try:
            with open(path, "rb") as file:
                fields = _NoClasses(file).load()
            letters = fields.get("stoi") or {letter: i for i, letter in dict(fields.get("itos") or {}).items()}
            by_character = letters and all(isinstance(letter, str) and len(letter) == 1 for letter in letters)
            return Meta(int(fields["vocab_size"])), tokenizer.of_characters(letters) if by_character else {}
        except Exception as error:  # a damaged pickle can raise nearly anything
            raise Refusal(f"{path} cannot be read: {error!r}") from None
    return Meta(), {}


def token_layout(path: Path, meta: Meta) -> tuple[np.dtype, int]:
    """Returns the ids' dtype and the size of the header. For other tools' files, both are inferred from the bytes."""
    if meta.tokenizer is not None or meta.dtype != "uint16":
        return np.dtype(meta.dtype), 0
    with open(path, "rb") as file:
        start = file.read(_SNIFF_BYTES)
    magic, _, count = np.frombuffer(start[:12].ljust(12, b"\0"), np.int32).tolist()
    if magic in _LLM_C_DTYPES:
        dtype = np.dtype(_LLM_C_DTYPES[magic])
        if path.stat().st_size != _LLM_C_HEADER + count * dtype.itemsize:
            raise Refusal(f"{path} is an llm.c shard whose header counts {count:,} tokens, which its size contradicts")
        return dtype, _LLM_C_HEADER
    if start.startswith((b"\x93NUMPY", b"PK\x03\x04")):
        raise Refusal(f"{path} is a NumPy or torch archive, not bare ids; write them with array.tofile, as uint32")
    halves = np.frombuffer(start[: len(start) // 8 * 8], np.uint16).reshape(-1, 4)
    if len(halves) >= 8 and halves[:, ::2].max() > _MAX_HIGH_HALF >= halves[:, 1::2].max():
        if not halves[:, 2:].any():
            raise Refusal(f"{path} holds 64-bit ids; write them as uint16 or uint32")
        return np.dtype(np.uint32), 0
    if (meta.vocab_size or 0) > 2**16:
        raise Refusal(f"{path} holds uint16 ids, too narrow for the {meta.vocab_size:,} that meta.pkl counts")
    return np.dtype(np.uint16), 0
