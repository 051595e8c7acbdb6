"""A prepared data set's files, and how a new set replaces an old one whole.

train.bin, val.bin      token ids, uint16 or uint32
meta.json, tokenizer/   the format version, the id width, and the tokenizer that made them
SPLIT.mask, SPLIT.idx   conversations only: a byte a token, 1 where it is trained on; and two int64 a
                        conversation: where it ends, and the position in it of its first trained token;
                        that is 0 for a document among them
"""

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
_PAIRS_FORMAT = 2  # a chosen row and its rejected row alternate, which a reader of format 1 must not train on alike
READY = ".ready"  # a finished data set, whose files are being moved into place
FILES = (*(f"{split}.{kind}" for split in ("train", "val") for kind in ("bin", "mask", "idx")), "meta.json")


_LLM_C = {20240520: np.uint16, 20240801: np.uint32}  # a shard's first word, and its ids
_LLM_C_HEADER = 1024
_SNIFFED = 1 << 20
_HIGH_HALF = 7  # the most that the upper 16 bits of an id come to, in any vocabulary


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
        return self.format == _PAIRS_FORMAT


def finish_replacing(folder: Path) -> None:
    """Move a finished data set over the old one. If a kill cuts this short, the next reader completes it."""
    ready = folder / READY
    if (ready / "meta.json").exists():
        for path in sorted(ready.iterdir(), key=lambda path: path.name == "meta.json"):
            if path.is_dir():
                shutil.rmtree(folder / path.name, ignore_errors=True)
            os.replace(path, folder / path.name)
    with contextlib.suppress(OSError):
        ready.rmdir()


def foreign_files(folder: Path) -> list[Path]:
    """What a new data set in `folder` would replace, and cannot be shown to belong to an earlier one."""
    present = [folder / name for name in ("meta.json", "tokenizer", *FILES) if os.path.lexists(folder / name)]
    try:
        ours = hub.read_json(folder / "meta.json").keys() >= Meta.__annotations__.keys()
    except Refusal:
        ours = False
    if not ours:
        return present
    return [path for path in folder.glob("tokenizer/*") if path.name not in hub.TOKENIZER_FILES or path.is_dir()]


class _NoClasses(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only plain data is read")


def read_meta(folder: Path) -> tuple[Meta, hub.Files]:
    """What the token files are, and their tokenizer: from meta.json, from nanoGPT's meta.pkl, or unknown."""
    finish_replacing(folder)
    if (path := folder / "meta.json").exists() and "format" in (fields := hub.read_json(path)):
        if (found := fields["format"]) not in (FORMAT, _PAIRS_FORMAT) or (found != FORMAT) != fields.get(
            "pairs", False
        ):
            raise Refusal(f"{path} has format version {found}, and this nanomega reads 1, and 2 for pairs; upgrade it")
        meta = Meta(**{name: value for name, value in fields.items() if name in Meta.__annotations__})
        if meta.dtype not in ("uint16", "uint32") or type(meta.vocab_size) is not int:
            raise Refusal(f"{path} is malformed: it needs a vocab_size, and a dtype of uint16 or uint32")
        return meta, hub.read_files(folder / "tokenizer")
    if (path := folder / "meta.pkl").exists():
        try:
            with open(path, "rb") as file:
                fields = _NoClasses(file).load()
            letters = fields.get("stoi") or {c: i for i, c in dict(fields.get("itos") or {}).items()}
            single = letters and all(isinstance(c, str) and len(c) == 1 for c in letters)
            return Meta(int(fields["vocab_size"])), tokenizer.of_characters(letters) if single else {}
        except Exception as error:  # a damaged pickle can raise nearly anything
            raise Refusal(f"{path} cannot be read: {error!r}") from None
    return Meta(), {}


def token_layout(path: Path, meta: Meta) -> tuple[np.dtype, int]:
    """The width of a token file's ids, and where they begin. Other tools' files do not say, so their bytes must."""
    if meta.tokenizer is not None or meta.dtype != "uint16":
        return np.dtype(meta.dtype), 0
    with open(path, "rb") as file:
        start = file.read(_SNIFFED)
    magic, _, count = np.frombuffer(start[:12].ljust(12, b"\0"), np.int32).tolist()
    if magic in _LLM_C:
        dtype = np.dtype(_LLM_C[magic])
        if path.stat().st_size != _LLM_C_HEADER + count * dtype.itemsize:
            raise Refusal(f"{path} is an llm.c shard whose header counts {count:,} tokens, which its size contradicts")
        return dtype, _LLM_C_HEADER
    if start.startswith((b"\x93NUMPY", b"PK\x03\x04")):
        raise Refusal(f"{path} is a NumPy or torch archive, not bare ids; write them with array.tofile, as uint32")
    halves = np.frombuffer(start[: len(start) // 8 * 8], np.uint16).reshape(-1, 4)
    if len(halves) >= 8 and halves[:, ::2].max() > _HIGH_HALF >= halves[:, 1::2].max():
        if not halves[:, 2:].any():
            raise Refusal(f"{path} holds 64-bit ids; write them as uint16 or uint32")
        return np.dtype(np.uint32), 0
    if (meta.vocab_size or 0) > 2**16:
        raise Refusal(f"{path} holds uint16 ids, too narrow for the {meta.vocab_size:,} that meta.pkl counts")
    return np.dtype(np.uint16), 0
