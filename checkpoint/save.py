"""Writes the host state as a model's or an adapter's folder. Each rank writes its own shard, a block at a time."""

import contextlib
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from checkpoint import adapter, carried, checksums, tensors
from checkpoint.folder import INDEX, STATE
from checkpoint.tensors import Header, Stored, Tensors, dtype_of
from common import fingerprint, host, hub
from common.errors import Refusal
from engine.disk import Output, sync
from engine.ranks import Ranks
from engine.state import HostState, Planes, States, each_block, raw, thread_pool
from zoo.names import TensorNames


class SaveAs(NamedTuple):
    names: TensorNames = TensorNames()
    carried: Tensors = {}  # these are copied from the source, under its names
    open_files: object = None  # this keeps them readable
    adapter: bool = False  # the files hold the trained tensors alone, as peft has them
    sharded: bool = False  # the carried tensors are a whole model, and go into several files
    twins: dict[str, str] = {}  # peft wants a tied embedding a second time, under the head's name


class NotFinite(Refusal):
    """The state holds a value that could not be loaded again."""


def saved_states(states: States, save_as: SaveAs) -> States:
    """An adapter's folder leaves its base out."""
    return {name: state for name, state in states.items() if state.train or not save_as.adapter}


def _contents(states: States, optimizer: bool, save_as: SaveAs) -> dict[str, Header]:
    """Maps each file's name to the tensors in it."""
    files: dict[str, Header] = defaultdict(dict)
    for segment, state in saved_states(states, save_as).items():
        if state.unit.packed:
            raise ValueError(f"{segment} is packed, and a checkpoint holds decoded weights")
        dtype = "F32" if save_as.adapter else dtype_of(state.weight)
        file = adapter.WEIGHTS if save_as.adapter else f"model-{segment}.safetensors"
        for name in state.unit.shapes:
            for in_file, shape in save_as.names.of(state.unit, name).items():
                if in_file not in save_as.carried:
                    files[file][in_file] = dtype, shape
            if name in save_as.twins:
                files[file][save_as.twins[name]] = dtype, shape
        if optimizer and state.train:
            planes = {"m": "F32", "v": "F32"} | ({"lo": "I16"} if dtype == "BF16" else {})
            for plane, plane_dtype in planes.items():
                for name, shape in state.unit.full_shapes.items():
                    files[f"optimizer/{segment}.state"][f"{name}.{plane}"] = plane_dtype, shape
    contents = {file: tensors.whole_pages_first(header) for file, header in files.items()}
    for file, copied in carried.by_file(save_as.carried, save_as.sharded).items():
        contents[file] = {name: (tensor.dtype, tensor.shape) for name, tensor in copied.items()}
    return contents


def _size(header: Header) -> int:
    return sum(tensors.nbytes(dtype, shape) for dtype, shape in header.values())


def _index(contents: dict[str, Header]) -> hub.Files:
    weights = {file: header for file, header in contents.items() if file.startswith("model-")}
    weight_map = {name: file for file, header in weights.items() for name in header}
    index = {"metadata": {"total_size": sum(map(_size, weights.values()))}, "weight_map": weight_map}
    return {INDEX: hub.to_json(index)} if weights else {}


def file_names(states: States, files: hub.Files, optimizer: bool, save_as: SaveAs) -> list[str]:
    """Lists what `write` creates."""
    contents = _contents(states, optimizer, save_as)
    return [*files, *contents, *_index(contents)]


def write(folder: Path, states: States, files: hub.Files, ranks: Ranks, optimizer: bool, save_as: SaveAs) -> None:
    """Writes the state and the small `files` into a new folder. All of it is on the disk when this returns.

    The file STATE, if it is among them, gains the checksums. A value that is not finite raises `NotFinite`.
    """
    states = saved_states(states, save_as)
    contents = _contents(states, optimizer, save_as)
    headers = {file: tensors.header(header) for file, header in contents.items()}
    small_files = {name: data for name, data in (files | _index(contents)).items() if name != STATE}
    copies = carried.by_file(save_as.carried, save_as.sharded)
    stored: dict[str, Stored] = {}
    for file in headers.keys() - copies.keys():
        stored |= tensors.entries(folder / file, headers[file])
    for state in states.values():  # a stack's pieces follow each other, so all of it is written from the first
        for name in state.unit.shapes:
            first = next(iter(save_as.names.of(state.unit, name)))
            if first in stored:
                stored[state.unit.prefix + name] = stored[first]
    tally = checksums.Tally()
    outputs: dict[Path, Output] = {}

    def create() -> None:
        (folder / "optimizer" if optimizer else folder).mkdir(parents=True, exist_ok=True)
        for name, data in small_files.items():
            (folder / name).write_bytes(data)
            sync(folder / name)
        with thread_pool(min(4, host.cores())) as pool:
            list(pool.map(lambda file: carried.write(folder / file, headers[file], copies[file]), copies))

    def open_outputs(stack: contextlib.ExitStack, *names: str) -> None:
        for file in headers.keys() & names:
            output = Output(folder / file, len(headers[file]) + _size(contents[file]), ranks.size > ranks.local_size)
            outputs[folder / file] = stack.enter_context(contextlib.closing(output))
            if ranks.rank == 0:
                output.write(np.frombuffer(headers[file], np.uint8), 0)

    def write_block(state: HostState, tensor: str, offset: int, planes: Planes) -> None:
        if save_as.adapter:  # it is small enough to be stored in fp32
            planes = planes._replace(weight=planes.read())
        for suffix, plane in zip(("", ".lo", ".m", ".v"), planes):
            name = state.unit.prefix + tensor + suffix
            if plane is not None and name in stored:
                for place in {stored[name], stored[save_as.twins.get(name, name)]}:
                    outputs[place.path].write(raw(plane), place.start + offset * plane.itemsize)
                if not tensors.finite(raw(plane), stored[name].dtype):
                    raise NotFinite(f"{name} holds a non-finite value")
                tally.add(name, raw(plane), offset)

    def fill() -> None:
        with contextlib.ExitStack() as for_all_segments:
            open_outputs(for_all_segments, adapter.WEIGHTS)
            for segment, state in tqdm(states.items(), "saving", delay=1, leave=False, disable=None):
                with contextlib.ExitStack() as stack:
                    open_outputs(stack, f"model-{segment}.safetensors", f"optimizer/{segment}.state")
                    each_block({segment: state}, write_block, segment, write=False, size=tensors.AT_ONCE)

    def seal(sums: dict[str, str]) -> None:
        if STATE in files:
            sums |= {name: fingerprint.of_bytes(files[name]) for name in files.keys() - {STATE}}
            if save_as.carried:
                sums[carried.FILE] = carried.checksum(folder / carried.FILE)
            record = hub.parse_json(files[STATE], STATE) | {"checksums": sums}
            (folder / STATE).write_bytes(hub.to_json(record | {"checksum": fingerprint.of_record(record)}))
            sync(folder / STATE)
        if optimizer:
            sync(folder / "optimizer")
        sync(folder)
        sync(folder / "..")

    ranks.together(create, everyone=False)
    ranks.together(fill)
    totals = tally.totals(ranks)
    ranks.together(lambda: seal(totals), everyone=False)
