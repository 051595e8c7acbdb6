"""Reads and writes model folders. A checkpoint is a Hugging Face folder with the optimizer in a subfolder:

    config.json, the tokenizer, model.safetensors.index.json
    model-UNIT.safetensors    the weight plane as it lies: bf16 (hi) or fp32
    optimizer/UNIT.state      NAME.m, NAME.v and, beside bf16, NAME.lo; safetensors too, but no hub client fetches it
    optimizer/state.json      the format version, what the run records about itself, and the checksums

Bytes move straight between the files and the host state, a block at a time, and each rank moves its own share.
"""

import contextlib
import math
import os
import sys
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

import families
import hub
from formats import carried, checksums, tensors
from formats.arrangement import PLAIN, Arrangement
from formats.tensors import Stored
from ranks import Ranks
from refusal import Refusal
from state import HostState, Planes, States, each_block, raw
from zoo import quantised

FORMAT = 1
STATE = "optimizer/state.json"
INDEX = "model.safetensors.index.json"
PROCESSOR_FILES = (  # of a model that also sees; they are carried along unread
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    *("chat_template.json", "tekken.json"),
)
SIDE_FILES = (*hub.TOKENIZER_FILES, "generation_config.json", *PROCESSOR_FILES)


class NotFinite(Refusal):
    """A state that could not be loaded again."""


class Folder:
    """A model to start from, by folder or hub name. Only its small files are fetched until `load`."""

    def __init__(self, name: str) -> None:
        self.name, self.path = name, hub.fetch(name, ["config.json", INDEX, *SIDE_FILES])
        self.state: dict[str, Any] | None = None
        self._unreadable: Refusal | None = None  # which is no obstacle to taking the weights
        try:
            self.state = hub.read_json(self.path / STATE) if (self.path / STATE).exists() else None
        except Refusal as error:
            self._unreadable = error
        if self.state is not None and self.state.get("format", FORMAT) != FORMAT:
            found = self.state["format"]
            raise Refusal(f"{name}/{STATE} has format version {found}, and this nanomega reads {FORMAT}; upgrade it")
        self.config = hub.read_json(self.path / "config.json")
        self.shape = families.read_config(self.config, f"{name}/config.json", self._tensor_names())
        self.files = hub.read_files(self.path, SIDE_FILES)
        self.arrangement = Arrangement(**families.arrangement(self.config))  # the usual, until `load` sees the files

    def check_record(self) -> None:
        """Before a run continues: the small files are as they were written. The first release kept no checksums."""
        if self._unreadable:
            raise self._damaged(self.path / STATE)
        state = self.state or {}
        if {"checksum", "checksums"} & state.keys():
            if state.get("checksum") != checksums.of_record(state):
                raise self._damaged(self.path / STATE)
            for name, data in hub.read_files(self.path, ("config.json", *hub.TOKENIZER_FILES)).items():
                if state["checksums"].get(name) not in (None, checksums.of_bytes(data)):
                    raise self._damaged(self.path / name)

    def _damaged(self, path: Path) -> Refusal:
        return Refusal(
            f"{path} is damaged: it has changed since it was saved. Put a good copy in its place, or take the "
            f"weights as they are into a new run, with --init_from={self.name} and another out_dir"
        )

    def load(self, states: States, optimizer: bool = False, ranks: Ranks | None = None) -> None:
        """Fill the host state with the weights, and with the moments too if asked. The dtypes need not agree.

        A wrong checksum is refused with the moments, and is a warning without them. With `ranks`, all must call this.
        """
        ranks = ranks or Ranks.alone()
        changed = self._fill(states, optimizer, ranks, low_halves=True)
        for path in changed:
            if optimizer:
                raise self._damaged(path)
            if ranks.rank == 0:
                print(
                    f"warning: {path} has changed since it was saved; the weights are taken as they are",
                    file=sys.stderr,
                )
        if changed:  # a low half makes sense only beside the high half that it was saved with
            self._fill(states, optimizer, ranks, low_halves=False)

    def _fill(self, states: States, optimizer: bool, ranks: Ranks, low_halves: bool) -> list[Path]:
        """Returns the files whose checksums are wrong."""
        stored: dict[str, Stored] = {}
        expected = (self.state or {}).get("checksums", {})
        tally = checksums.Tally()

        def read(name: str, offset: int, n: int, to: torch.Tensor | None = None) -> np.ndarray:
            bits = stored[name].read(offset, n, to)
            if name in expected:
                tally.add(name, bits, offset)
            vouched_for = optimizer and name in expected  # it was finite when it was saved
            if not vouched_for and not tensors.finite(bits, stored[name].dtype):
                raise Refusal(f"{stored[name].path}: {name} holds a non-finite value")
            return bits

        def fill(state: HostState, tensor: str, offset: int, to: Planes) -> None:
            name, n = state.unit.prefix + tensor, len(to.weight)
            has_lo = f"{name}.lo" in stored
            if stored[name].dtype == _dtype(to.weight):
                read(name, offset, n, to.weight)
                if has_lo and to.lo is not None:
                    read(f"{name}.lo", offset, n, to.lo)
                elif to.lo is not None:
                    raw(to.lo)[:] = 0
            elif stored[name].dtype == "BF16":
                high = torch.from_numpy(read(name, offset, n)).view(torch.bfloat16)
                low = torch.from_numpy(read(f"{name}.lo", offset, n).view(np.int16)) if has_lo else None
                to.write(Planes(high, low).read())
            else:
                bits = read(name, offset, n)
                to.write(torch.from_numpy(bits.view(f"f{bits.itemsize}").astype(np.float32, copy=False)))
            for plane in ("m", "v") if optimizer else ():
                read(f"{name}.{plane}", offset, n, getattr(to, plane))

        def fill_all() -> None:
            stored.update(self._weights(states))
            others = self.path / carried.FILE
            if optimizer and carried.FILE in expected and carried.checksum(others) != expected[carried.FILE]:
                raise self._damaged(others)
            if optimizer or (low_halves and self.state and (self.path / "optimizer").is_dir()):
                for state in states.values():
                    stored.update(self._optimizer(state, stored, needed=optimizer))
            each_block(states, fill, "loading", write=True, size=1 << 23)  # direct reads are fast when large

        ranks.together(fill_all)
        if any(state.layout.share * ranks.size < state.layout.size for state in states.values()):
            return []  # one rank's share has no checksum of its own
        return sorted({stored[name].path for name, found in tally.totals(ranks).items() if found != expected[name]})

    def _optimizer(self, state: HostState, weights: dict[str, Stored], needed: bool) -> dict[str, Stored]:
        """A unit's moments, and the low halves of its bfloat16 weights."""
        path = self.path / f"optimizer/{state.unit.name}.state"
        try:
            stored = tensors.index(path)
            for name, shape in _named(state).items():
                for plane in ["lo"] * (weights[name].dtype == "BF16") + ["m", "v"] * needed:
                    tensors.expect(stored, path, f"{name}.{plane}", shape, ("I16",) if plane == "lo" else ("F32",))
            return stored
        except Refusal as error:
            if needed:
                raise
            print(f"warning: {error}; these weights are taken without it", file=sys.stderr)
            return {}

    def _weights(self, states: States) -> dict[str, Stored]:
        files = ["model.safetensors"]
        if (self.path / INDEX).exists() and not (self.path / files[0]).exists():
            names = hub.read_json(self.path / INDEX).get("weight_map")
            if not isinstance(names, dict) or not all(isinstance(file, str) for file in names.values()):
                raise Refusal(f"{self.name}/{INDEX} has no weight_map of file names")
            files = sorted(set(names.values()))
        for file in files:
            if Path(file).is_absolute() or ".." in Path(file).parts:
                raise Refusal(f"{self.name}/{INDEX} names the file {file}, which is outside the model's folder")
        folder = self.path
        if not all((folder / file).exists() for file in files):
            folder = hub.fetch(self.name, files, commit=self.path.name)
        if files == ["model.safetensors"] and not (folder / files[0]).exists():
            raise Refusal(f"{self.name} has no model.safetensors; pickled weights (pytorch_model.bin) are never read")
        stored: dict[str, Stored] = {}
        for file in files:
            for name, tensor in tensors.index(folder / file).items():
                if stored.setdefault(name, tensor) is not tensor:
                    raise Refusal(f"{self.name} holds the tensor {name} twice")
        units = [state.unit for state in states.values()]
        found = self.arrangement.fitted_to(stored, units)
        stored |= {name: found.sources.hold(tensor) for name, tensor in stored.items() if found.is_carried(name)}
        if quantisation := families.text_of(self.config).get("quantization_config"):
            try:
                stored = quantised.decode(stored, quantisation)
            except Refusal as error:
                raise Refusal(f"{self.name}: {error}") from None
        self.arrangement = replace(found, carried={name: t for name, t in stored.items() if found.is_carried(name)})
        return found.find(stored, units, self.shape.tie_embeddings, self.name)

    def _tensor_names(self) -> Collection[str] | None:
        """Where they are known before the weights are downloaded."""
        with contextlib.suppress(Refusal, KeyError):
            if (self.path / "model.safetensors").exists():
                return tensors.index(self.path / "model.safetensors").keys()
            return hub.read_json(self.path / INDEX)["weight_map"]
        return None

    def leave_out_all_but_text(self) -> None:
        """For a run that reads no weights, and so has no vision tower to carry."""
        self.config = families.text_of(self.config) | {"tie_word_embeddings": self.shape.tie_embeddings}
        self.files = {name: data for name, data in self.files.items() if name not in PROCESSOR_FILES}


def _headers(states: States, optimizer: bool, arrangement: Arrangement) -> hub.Files:
    """The start of each file of tensors, and the index."""
    files: hub.Files = {}
    index: dict[str, Any] = {"metadata": {"total_size": 0}, "weight_map": {}}
    for unit, state in states.items():
        shapes, dtype = _named(state), _dtype(state.weight)
        weights = {
            stored: (dtype, shape)
            for name in state.unit.shapes
            for stored, shape in arrangement.names(state.unit, name).items()
        }
        files[f"model-{unit}.safetensors"] = tensors.header(weights)
        index["weight_map"] |= dict.fromkeys(weights, f"model-{unit}.safetensors")
        index["metadata"]["total_size"] += tensors.BYTES[dtype] * sum(map(math.prod, shapes.values()))
        if optimizer:
            planes = {"m": "F32", "v": "F32"} | ({"lo": "I16"} if dtype == "BF16" else {})
            rest = {f"{name}.{plane}": (planes[plane], shapes[name]) for plane in planes for name in shapes}
            files[f"optimizer/{unit}.state"] = tensors.header(rest)
    if arrangement.carried:
        files[carried.FILE] = carried.header(arrangement.carried)
        index["weight_map"] |= dict.fromkeys(arrangement.carried, carried.FILE)
        sizes = (tensors.BYTES[t.dtype] * math.prod(t.shape) for t in arrangement.carried.values())
        index["metadata"]["total_size"] += sum(sizes)
    return files | {INDEX: hub.to_json(index)}


def file_names(states: States, files: hub.Files, optimizer: bool, arrangement: Arrangement) -> list[str]:
    """What `write` creates."""
    return [*files, *_headers(states, optimizer, arrangement)]


def write(
    folder: Path,
    states: States,
    files: hub.Files,
    ranks: Ranks,
    optimizer: bool = True,
    arrangement: Arrangement = PLAIN,
) -> None:
    """Write the state and the small `files` into a new folder. All of it is on the disk when this returns.

    The file `STATE`, if it is among them, gains the checksums. A value that is not finite raises `NotFinite`.
    """
    headers = _headers(states, optimizer, arrangement)
    starts = {name: data for name, data in (files | headers).items() if name != STATE}
    stored: dict[str, Stored] = {}
    for name in headers.keys() - {INDEX}:
        stored |= tensors.entries(folder / name, headers[name])
    for state in states.values():  # a stack's pieces follow each other, so all of it is written from the first
        for name in state.unit.shapes:
            stored[state.unit.prefix + name] = stored[next(iter(arrangement.names(state.unit, name)))]
    tally = checksums.Tally()

    def create() -> None:
        for name, data in starts.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
        if arrangement.carried:
            carried.append(arrangement.carried, folder / carried.FILE)

    def put(state: HostState, tensor: str, offset: int, planes: Planes) -> None:
        for suffix, plane in zip(("", ".lo", ".m", ".v"), planes):
            name = state.unit.prefix + tensor + suffix
            if plane is not None and name in stored:
                stored[name].write(offset, plane)
                if not tensors.finite(raw(plane), stored[name].dtype):
                    raise NotFinite(f"{name} holds a non-finite value")
                tally.add(name, raw(plane), offset)

    def fill() -> None:
        each_block(states, put, "saving", write=False)
        for name in starts:
            sync(folder / name)

    def seal(sums: dict[str, str]) -> None:
        if STATE in files:
            record = hub.parse_json(files[STATE], STATE)
            record["checksums"] = sums | {name: checksums.of_bytes(files[name]) for name in files.keys() - {STATE}}
            if arrangement.carried:
                record["checksums"][carried.FILE] = carried.checksum(folder / carried.FILE)
            (folder / STATE).write_bytes(hub.to_json(record | {"checksum": checksums.of_record(record)}))
            sync(folder / STATE)
        for name in ("optimizer", ".", "..") if optimizer else (".", ".."):
            sync(folder / name)

    ranks.together(create, everyone=False)
    ranks.together(fill)
    totals = tally.totals(ranks)
    ranks.together(lambda: seal(totals), everyone=False)


def sync(path: Path) -> None:
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, fd := os.open(path, os.O_RDONLY))
        os.fsync(fd)


def _named(state: HostState) -> dict[str, tuple[int, ...]]:
    return {state.unit.prefix + name: shape for name, shape in state.unit.shapes.items()}


def _dtype(plane: torch.Tensor) -> str:
    return "F32" if plane.dtype == torch.float32 else "BF16"
