"""Writes the host state as a model's or an adapter's folder. Each rank writes its own share, a block at a time."""

import contextlib
import os
from collections import defaultdict
from pathlib import Path

from checkpoint import adapter, carried, checksums, tensors
from checkpoint.tensors import Header, Stored, dtype_of
from common import hub
from common.errors import Refusal
from engine.ranks import Ranks
from engine.state import HostState, Planes, States, each_block, raw
from zoo.names import PLAIN, Arrangement

STATE = "optimizer/state.json"
INDEX = "model.safetensors.index.json"


class NotFinite(Refusal):
    """A state that could not be loaded again."""


def saved_states(states: States, arrangement: Arrangement) -> States:
    """An adapter's folder leaves its base out."""
    return {name: state for name, state in states.items() if state.train or not arrangement.adapter}


def _contents(states: States, optimizer: bool, arrangement: Arrangement) -> dict[str, Header]:
    """The tensors in each file."""
    files: dict[str, Header] = defaultdict(dict)
    for unit, state in saved_states(states, arrangement).items():
        if state.unit.packed:
            raise ValueError(f"{unit} is packed, and a checkpoint holds decoded weights")
        dtype = "F32" if arrangement.adapter else dtype_of(state.weight)
        file = adapter.WEIGHTS if arrangement.adapter else f"model-{unit}.safetensors"
        for name in state.unit.shapes:
            for stored, shape in arrangement.names(state.unit, name).items():
                if stored not in arrangement.carried:
                    files[file][stored] = dtype, shape
        if not (optimizer and state.train):
            continue
        planes = {"m": "F32", "v": "F32"} | ({"lo": "I16"} if dtype == "BF16" else {})
        for plane, kind in planes.items():
            for name, shape in state.unit.shapes.items():
                files[f"optimizer/{unit}.state"][f"{state.unit.prefix}{name}.{plane}"] = kind, shape
    for name, tensor in arrangement.carried.items():
        files[carried.FILE][name] = tensor.dtype, tensor.shape
    return {
        file: header if file == carried.FILE else tensors._whole_pages_first(header) for file, header in files.items()
    }


def _index(contents: dict[str, Header]) -> hub.Files:
    weights = {file: header for file, header in contents.items() if file.startswith("model-")}
    places = {name: file for file, header in weights.items() for name in header}
    size = sum(tensors._nbytes(*tensor) for header in weights.values() for tensor in header.values())
    return {INDEX: hub.to_json({"metadata": {"total_size": size}, "weight_map": places})} if weights else {}


def file_names(states: States, files: hub.Files, optimizer: bool, arrangement: Arrangement) -> list[str]:
    """What `write` creates."""
    contents = _contents(states, optimizer, arrangement)
    return [*files, *contents, *_index(contents)]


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
    contents = _contents(states, optimizer, arrangement)
    headers = {file: tensors.header(header) for file, header in contents.items()}
    starts = {name: data for name, data in (files | headers | _index(contents)).items() if name != STATE}
    stored: dict[str, Stored] = {}
    for file in headers.keys() - {carried.FILE}:
        stored |= tensors.entries(folder / file, headers[file])
    for state in states.values():  # a stack's pieces follow each other, so all of it is written from the first
        for name in state.unit.shapes:
            first = next(iter(arrangement.names(state.unit, name)))
            if first in stored:
                stored[state.unit.prefix + name] = stored[first]
    tally = checksums.Tally()

    def create() -> None:
        for name, data in starts.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
        for file in headers.keys() - {carried.FILE}:  # a write that lengthens a file would keep all others waiting
            os.truncate(folder / file, len(headers[file]) + sum(tensors._nbytes(*t) for t in contents[file].values()))
        if arrangement.carried:
            carried.append(arrangement.carried, folder / carried.FILE)

    def put(state: HostState, tensor: str, offset: int, planes: Planes) -> None:
        if arrangement.adapter:  # small enough to be stored in fp32
            planes = planes._replace(weight=planes.read())
        for suffix, plane in zip(("", ".lo", ".m", ".v"), planes):
            name = state.unit.prefix + tensor + suffix
            if plane is not None and name in stored:
                stored[name].write(offset, plane)
                if not tensors.finite(raw(plane), stored[name].dtype):
                    raise NotFinite(f"{name} holds a non-finite value")
                tally.add(name, raw(plane), offset)

    def fill() -> None:
        each_block(saved_states(states, arrangement), put, "saving", write=False, size=1 << 23)
        for name in starts:
            sync(folder / name)

    def seal(sums: dict[str, str]) -> None:
        if STATE in files:
            sums |= {name: checksums.of_bytes(files[name]) for name in files.keys() - {STATE}}
            if arrangement.carried:
                sums[carried.FILE] = carried.checksum(folder / carried.FILE)
            record = hub.parse_json(files[STATE], STATE) | {"checksums": sums}
            (folder / STATE).write_bytes(hub.to_json(record | {"checksum": checksums.of_record(record)}))
            sync(folder / STATE)
        if optimizer:
            sync(folder / "optimizer")
        sync(folder)
        sync(folder / "..")

    ranks.together(create, everyone=False)
    ranks.together(fill)
    totals = tally.totals(ranks)
    ranks.together(lambda: seal(totals), everyone=False)


def sync(path: Path) -> None:
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, fd := os.open(path, os.O_RDONLY))
        os.fsync(fd)
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)  # the state leaves the page cache no room
