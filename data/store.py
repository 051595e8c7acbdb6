"""A prepared data set's files, and how a new set replaces an old one whole.

train.bin, val.bin      token ids, uint16 or uint32
meta.json, tokenizer/   the format version, the id width, and the tokenizer that made them
SPLIT.mask, SPLIT.idx   conversations only: a byte a token, 1 where it is trained on; and two int64 a
                        conversation: where it ends, and the position in it of its first trained token
"""

import contextlib
import os
import pickle
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import hub
from data import tokenizer
from refusal import Refusal

FORMAT = 1
READY = ".ready"  # a finished data set, whose files are being moved into place
FILES = (*(f"{split}.{kind}" for split in ("train", "val") for kind in ("bin", "mask", "idx")), "meta.json")


@dataclass
class Meta:
    vocab_size: int | None = None
    dtype: str = "uint16"
    tokenizer: str | None = None
    conversations: bool = False
    stop_ids: list[int] = field(default_factory=list)  # the tokens that end a document or a turn
    format: int = FORMAT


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
        if fields["format"] != FORMAT:
            raise Refusal(f"{path} has format version {fields['format']}, and this nanomega reads {FORMAT}; upgrade it")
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
