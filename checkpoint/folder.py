"""Describes a model folder without reading its weights. A checkpoint is a Hugging Face folder with one more subfolder:

    config.json, the tokenizer, model.safetensors.index.json
    model-UNIT.safetensors    the weights: fp32, or the nearest bf16
    optimizer/UNIT.state      NAME.m, NAME.v and, beside bf16, NAME.lo; safetensors too, but no hub client fetches it
    optimizer/state.json      the format version, what the run records about itself, and the checksums
    mathematics.json          the fingerprint of what the model computes (see zoo/mathematics.py)
    reference.json            which model the objective compares with, if it has a reference

With adapters, peft's two files stand in place of the config and the weights.
"""

import contextlib
import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from checkpoint import adapter, fitting, holds, quantised, tensors
from checkpoint.adapter import Adapter
from common import fingerprint, hub
from common.errors import Refusal
from layers.architecture import Model
from layers.quantised import Packings
from layers.unit import count_parameters
from zoo import families, forks, mathematics, stock
from zoo.configs import Config
from zoo.names import TensorNames

FORMAT = 1
STATE = "optimizer/state.json"
REFERENCE, MATHEMATICS = "reference.json", "mathematics.json"
INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
PROCESSOR_FILES = (  # of a model that also sees; they are carried along unread
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    *("chat_template.json", "tekken.json"),
)
SIDE_FILES = (*hub.TOKENIZER_FILES, "generation_config.json", *PROCESSOR_FILES)


@dataclass(frozen=True, eq=False)
class Folder:
    name: str  # as the user gave it: a path, or a name on the hub
    path: Path
    commit: str | None  # of a model from the hub
    files: hub.Files  # the tokenizer and the other small files
    config: Config
    model: Model
    state: dict[str, Any] | None  # what STATE holds; None if there is none, or if it cannot be read
    stored_names: Collection[str]  # of the full weights; empty if they are not known before the download
    adapter: Adapter | None = None
    adapters_base: "Folder | None" = None

    @property
    def base(self) -> "Folder":
        """The folder that holds the full weights."""
        return self.adapters_base or self

    @property
    def tokenizer_path(self) -> Path:
        """An adapter from elsewhere may have no tokenizer of its own."""
        return self.path if hub.read_files(self.path) else self.base.path

    @property
    def quantisation(self) -> Config | None:
        return families.text_of(self.config).get("quantization_config")

    @cached_property
    def names(self) -> TensorNames:
        return families.family_of(self.config).tensor_names(self.model, self.config, self.stored_names)

    @cached_property
    def local_tensors(self) -> dict[str, tensors.Stored]:
        """Those of the full weights that need no download."""
        stored: dict[str, tensors.Stored] = {}
        with contextlib.suppress(Refusal):  # loading names a damaged file, if it is one of the model's
            for path in self.path.glob("model*.safetensors"):
                stored |= tensors.index(path)
        return stored

    @cached_property
    def new_tensors(self) -> frozenset[str]:
        """Those that a fork's model has, and that neither the stock model nor the full weights' files have."""
        if not families.is_hand_written(self.config):
            return frozenset()
        in_files = {name.removesuffix("_blocks") for name in self.stored_names}
        absent = {name for name, pieces in self.names.in_files.items() if pieces[0] not in in_files}
        return frozenset(absent and stock.lacks(families.text_of(self.config), absent))

    @property
    def recorded_mathematics(self) -> mathematics.Fingerprint | None:
        """The fingerprint that was recorded, if any."""
        path = self.path / MATHEMATICS
        return hub.read_json(path).get("units") if path.exists() else None

    def check_mathematics(self, allowed: bool) -> bool:
        """Returns whether this code computes something else than was saved, which is refused unless `allowed`."""
        then = self.recorded_mathematics
        where = mathematics.difference(then, mathematics.fingerprint(self.model)) if then else None
        if where and not allowed:
            raise Refusal(
                f"{self.name} was saved with other mathematics than this code has, first in {where}. Use the code "
                "that saved it, put the edit behind a field, or go on all the same with --allow_new_mathematics=True"
            )
        return bool(where)

    def packings(self, guess: bool = False) -> Packings:
        """Returns the tensors that are published in MXFP4 or FP8. Without their names, the config allows a `guess`."""
        if not self.quantisation or not (self.stored_names or guess):
            return frozenset()
        stored = dict.fromkeys(self.stored_names) | self.base.local_tensors if self.stored_names else {}
        return quantised.packings(self.model.units(), self.quantisation, self.names, stored)

    def text_only(self) -> "Folder":
        """A run that reads no weights has no vision tower to carry."""
        config, model = families.text_only(self.config, self.model, f"{self.name}/config.json")
        files = {name: data for name, data in self.files.items() if name not in PROCESSOR_FILES}
        return replace(self, config=config, model=model, files=files, stored_names=())

    def check_record(self) -> None:
        """Checks that the small files are as they were saved. The first release kept no checksums."""
        state = self.state or {}
        is_unreadable = self.state is None and (self.path / STATE).exists()
        has_checksums = {"checksum", "checksums"} & state.keys()
        if is_unreadable or (has_checksums and state.get("checksum") != fingerprint.of_record(state)):
            raise self.damaged(self.path / STATE)
        for name, data in hub.read_files(self.path, ("config.json", adapter.BASE, *hub.TOKENIZER_FILES)).items():
            if state.get("checksums", {}).get(name) not in (None, fingerprint.of_bytes(data)):
                raise self.damaged(self.path / name)

    def damaged(self, path: Path) -> Refusal:
        return Refusal(
            f"{path} is damaged: it has changed since it was saved. Put a good copy in its place. Or move "
            f"{self.name}/optimizer away, and take the weights as they are into a new run, with "
            f"--init_from={self.name} and another out_dir"
        )

    def carried_bytes(self, frozen: Collection[str], itemsize: int) -> int:
        """Returns what a checkpoint will hold beyond `itemsize` for each parameter."""
        base = self.base
        stored = base.local_tensors
        if not stored and base.names.own_prefixes != ("",) and (base.path / INDEX).exists():  # it is not downloaded yet
            total = hub.read_json(base.path / INDEX).get("metadata", {}).get("total_size", 0)
            return max(0, int(total) - (1 if base.quantisation else 2) * count_parameters(base.model.units()))
        extra = sum(tensors.nbytes(t.dtype, t.shape) for name, t in stored.items() if base.names.is_carried(name))
        for unit in base.model.units():  # a frozen tensor keeps its own dtype
            for name in (name for name in unit.shapes if unit.prefix + name in frozen):
                pieces = [stored[piece] for piece in base.names.of(unit, name) if piece in stored]
                extra += sum(max(0, tensors.BYTES[t.dtype] - itemsize) * math.prod(t.shape) for t in pieces)
        return extra


def holds_a_model(path: Path) -> bool:
    return (path / "config.json").exists() or (path / adapter.CONFIG).exists()


def with_files(name: str, path: Path, files: list[str]) -> Path:
    """Returns the folder with those files too, which are downloaded from the same commit if need be."""
    return path if all((path / file).exists() for file in files) else hub.fetch(name, files, commit=path.name)


def open_folder(name: str, commit: str | None = None, reading: contextlib.ExitStack | None = None) -> Folder:
    """Fetches only the small files. Until `reading` closes, a run that saves into the same place leaves it whole."""
    path = hub.fetch(name, ["config.json", INDEX, adapter.CONFIG, adapter.BASE, MATHEMATICS, *SIDE_FILES], commit)
    commit = None if Path(name).expanduser().exists() else path.name
    if reading and not commit:
        path = holds.while_reading(Path(name).expanduser(), reading)
    if not holds_a_model(path) and holds_a_model(path / "latest"):
        raise Refusal(f"{name} is a run's folder, and its checkpoint is {Path(name) / 'latest'}")
    files = hub.read_files(path, SIDE_FILES)
    state = _read_state(name, path)
    stored_names = _stored_names(path)
    if stored_names and (path / adapter.CONFIG).exists():
        raise Refusal(
            f"{name} holds both full weights and an adapter, which may be merged into them already. Make a folder of "
            f"just the weights, or of just {adapter.CONFIG} and {adapter.WEIGHTS}"
        )
    if not (path / adapter.CONFIG).exists():
        config = forks.unmarked(hub.read_json(path / "config.json"))
        model = families.read_config(config, f"{name}/config.json", stored_names)
        return Folder(name, path, commit, files, config, model, state, stored_names)

    lora = adapter.read(with_files(name, path, [adapter.WEIGHTS]), name)
    try:
        base = open_folder(adapter.find_base(lora, path), lora.revision, reading)
    except Refusal as error:
        raise Refusal(f"the base of the adapter {name} cannot be opened: {error}. {lora.way_to_base(name)}") from None
    if base.adapter:
        raise Refusal(f"the base of the adapter {name} is an adapter too; merge {base.name} first")
    model = forks.restore(base.model, lora.fields)
    inherited = {file: data for file, data in base.files.items() if file not in hub.TOKENIZER_FILES}
    files = inherited | (hub.read_files(path) or hub.read_files(base.path)) | files
    lora = fitting.fitted(lora, model, base.config, name)
    return Folder(name, path, commit, files, base.config, model, state, base.stored_names, lora, base)


def _read_state(name: str, path: Path) -> dict[str, Any] | None:
    try:
        state = hub.read_json(path / STATE)
    except Refusal:  # this is no obstacle to taking the weights
        return None
    if (found := state.get("format", FORMAT)) != FORMAT:
        raise Refusal(f"{name}/{STATE} has format version {found}, and this nanomega reads {FORMAT}; upgrade it")
    return state


def _stored_names(path: Path) -> Collection[str]:
    with contextlib.suppress(Refusal, KeyError):
        if (path / SINGLE_FILE).exists():
            return tensors.index(path / SINGLE_FILE).keys()
        return hub.read_json(path / INDEX)["weight_map"]
    return ()
