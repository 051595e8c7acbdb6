"""Loads a folder into the host state: finds each unit's tensors in its files, and checks what was read."""

import math
from collections.abc import Container
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from checkpoint import carried, fill, merge, quantised, tensors
from checkpoint.folder import INDEX, SINGLE_FILE, Folder, with_files
from checkpoint.outdir import manifest_of
from checkpoint.save import SaveAs
from checkpoint.tensors import Joined, Readable, Stored, Tensors, dtype_of
from common import fingerprint, hub
from common.errors import Refusal, warn
from engine.ranks import Ranks
from engine.state import States
from layers.lora import A
from layers.quantised import CODES, SCALES
from layers.unit import Unit
from zoo.names import TensorNames

_OF_PACKED = "packed-"  # begins a base's checksum that is over codes and scales, and not over decoded values


class Loaded(NamedTuple):
    stored: Tensors  # under the units' full names
    save_as: SaveAs  # how a checkpoint keeps the layout of these files
    base_checksum: str  # of the full weights, for adapters to record

    def row(self, name: str, i: int) -> np.ndarray:
        """Reads a row of a matrix as the files have it, in fp32."""
        matrix = self.stored[name]
        return tensors.as_float32(matrix.read(i * matrix.shape[1], matrix.shape[1]), matrix.dtype)


def load(folder: Folder, states: States, ranks: Ranks, optimizer: bool = False) -> Loaded:
    """Fills the host state with the weights, and with Adam's moments too if asked. All ranks must call this.

    The dtypes need not agree. An adapter is merged into its base, unless `states` have its tensors. A wrong checksum
    is refused, unless only low halves have it.
    """
    # An adapter belongs to its base's weights as peft reads them, and so without their low halves.
    loaded, changed = _load(folder, states, ranks, optimizer, low_halves=not (folder.adapter or _has_adapters(states)))
    for path in changed:
        if optimizer or path.suffix != ".state":
            raise folder.damaged(path)
        warn(f"{path} has changed since it was saved; the weights are taken without it, in bfloat16")
    if changed:  # a low half makes sense only beside the high half that it was saved with
        loaded, _ = _load(folder, states, ranks, optimizer, low_halves=False)
    return loaded


def _has_adapters(states: States) -> bool:
    return any(name.endswith(A) for state in states.values() for name in state.unit.shapes)


def _load(folder: Folder, states: States, ranks: Ranks, optimizer: bool, low_halves: bool) -> tuple[Loaded, list[Path]]:
    """Also returns the files whose checksums are wrong."""
    expected = (folder.state or {}).get("checksums", {})

    def read() -> Any:
        rounded = [state.unit for state in states.values() if dtype_of(state.weight) == "BF16" and not state.train]
        base, save_as = base_weights(folder, {name for unit in rounded for name in unit.full_shapes})
        stored = dict(base)
        for state in states.values():
            for name, packing in state.unit.packed.items():
                if math.prod(packing.tiles) != math.prod(base[state.unit.prefix + name + SCALES].shape):
                    raise Refusal(f"the scales in {folder.base.name} contradict its config; run again to plan by them")
        if folder.adapter and _has_adapters(states):
            stored |= folder.adapter.stored
        elif folder.adapter:
            stored |= merge.changes(folder.adapter, folder.model.units())
            merged = [name for name in base if name + merge.DIFFERENCE in stored]  # even if they are frozen
            pieces = {piece for name in merged for piece in save_as.names.in_files.get(name, [name])}
            save_as = save_as._replace(carried={name: t for name, t in save_as.carried.items() if name not in pieces})
        if optimizer:
            stored |= _optimizer_state(folder, states, stored)
        elif low_halves and folder.state:
            stored |= _low_halves(folder, stored)
        # What has a checksum was finite when it was saved.
        return base, stored, save_as, fill.fill(states, stored, optimizer, trusted=expected if optimizer else ())

    base, stored, save_as, tally = ranks.together(read)
    found = tally.totals(ranks)
    if optimizer and carried.FILE in expected:
        found[carried.FILE] = carried.checksum(folder.path / carried.FILE)
    of_base = {name: found[name] for name in found.keys() & base.keys() if stored[name] is base[name]}
    check_base(folder, base, of_base)
    checksum = _base_checksum(folder, base, of_base, packed=any(state.unit.packed for state in states.values()))
    wrong = [name for name in found.keys() & expected.keys() if found[name] != expected[name]]
    changed = {stored[name].path if name in stored else folder.path / name for name in wrong}
    return Loaded(stored, save_as, checksum), sorted(changed)


def check_base(folder: Folder, base: Tensors, found: dict[str, str]) -> None:
    """An adapter means nothing on other weights than it was trained with. `found` has the checksums known so far."""
    if folder.adapter and (wanted := folder.adapter.base_checksum):
        actual = _base_checksum(folder, base, found, packed=wanted.startswith(_OF_PACKED))
        if actual != wanted:
            raise Refusal(
                f"{folder.base.name}, the base of the adapter {folder.name}, has changed: its checksum is "
                f"{actual}, not {wanted}. {folder.adapter.way_to_base(folder.name)}"
            )


def _base_checksum(folder: Folder, stored: Tensors, found: dict[str, str], packed: bool) -> str:
    """Takes quantised tensors as `packed` or as decoded. What has not been read in that form is read now."""
    names = {name for unit in folder.model.units() for name in unit.full_shapes if name in stored}
    if packed:
        quantised_names = {name for name in names if name + CODES in stored}
        names = names - quantised_names | {name + suffix for name in quantised_names for suffix in (CODES, SCALES)}
    found |= fill.checksums_of(stored, names - found.keys())
    record = {name: found[name] for name in names} | {"config": folder.config}
    return (_OF_PACKED if packed else "") + fingerprint.of_record(record)


def _optimizer_state(folder: Folder, states: States, weights: Tensors) -> Tensors:
    """Finds the moments, and the low halves of bfloat16 weights."""
    stored: Tensors = {}
    for state in (state for state in states.values() if state.train):
        path = folder.path / f"optimizer/{state.unit.name}.state"
        stored |= tensors.index(path)
        for name, shape in state.unit.full_shapes.items():
            tensors.expect(stored, path, f"{name}.m", shape, ("F32",))
            tensors.expect(stored, path, f"{name}.v", shape, ("F32",))
            if weights[name].dtype == "BF16":
                tensors.expect(stored, path, f"{name}.lo", shape, ("I16",))
    return stored


def _low_halves(folder: Folder, weights: Tensors) -> Tensors:
    stored: Tensors = {}
    for path in sorted(folder.path.glob("optimizer/*.state")):
        try:
            stored |= tensors.index(path)
        except Refusal as error:
            warn(f"{error}; the weights are taken without it")
    wanted = {f"{name}.lo": tensor.shape for name, tensor in weights.items() if tensor.dtype == "BF16"}
    return {name: tensor for name, tensor in stored.items() if wanted.get(name) == tensor.shape}


def base_weights(opened: Folder, rounded: Container[str] = ()) -> tuple[Tensors, SaveAs]:
    """Finds the full weights, without any adapter. `rounded` names the frozen tensors that are held in bfloat16."""
    folder = opened.base
    in_files = all_tensors(folder)
    folder = replace(folder, model=opened.model, stored_names=in_files)  # the files have the last word over their index
    names = folder.names
    listed = {piece for name in folder.new_tensors for piece in names.in_files[name]} & {*opened.stored_names}
    if listed:
        raise Refusal(f"{folder.name} is missing the tensor {min(listed)}")
    units = list({unit.name: unit for unit in opened.model.units()}.values())

    # Checkpoints copy these from the source: what is no part of the model, and what bfloat16 would round though frozen.
    copied = {name for name in in_files if names.is_carried(name)}
    for unit in units:
        for name in (name for name in unit.shapes if name in unit.buffers or unit.prefix + name in rounded):
            pieces = names.of(unit, name).keys() & in_files.keys()
            copied |= {piece for piece in pieces if name in unit.buffers or in_files[piece].dtype in ("F32", "F16")}
    open_files = carried.OpenFiles()
    published: Tensors = {name: open_files.hold(t) if name in copied else t for name, t in in_files.items()}

    try:
        decoded = quantised.decoded(published, folder.quantisation) if folder.quantisation else published
    except Refusal as error:
        raise Refusal(f"{folder.name}: {error}") from None
    kept = {name: tensor for name, tensor in decoded.items() if name in copied or names.is_carried(name)}
    is_ours = (
        (folder.path / carried.FILE).exists()
        or manifest_of(folder.path)
        or (opened.adapter and opened.adapter.base_checksum)
    )
    if (unused := sorted(names.unused & kept.keys())) and not is_ours:  # what was trained here has gone without it
        raise Refusal(f"{folder.name} has the tensor {unused[0]}, which its layer has no use for; is its config right?")
    weights = _take_all(folder, {name: t for name, t in decoded.items() if not names.is_carried(name)}, units, names)
    if folder.quantisation:
        weights |= quantised.codes_and_scales(published, units, folder.quantisation, names)
    return weights, SaveAs(names, kept, open_files)


def _take_all(folder: Folder, left: Tensors, units: list[Unit], names: TensorNames) -> Tensors:
    """Returns the units' tensors under their full names. Any that is missing, misshapen or left over is refused."""
    if folder.model.tie_embeddings and names.head in left:
        table = folder.model.token_tables[1]
        embedding = names.in_files.get(table, [table])[0]
        if not tensors.same(left.setdefault(embedding, left[names.head]), left.pop(names.head)):
            raise Refusal(f"{folder.name} says that its embeddings are tied, but {names.head} differs from {embedding}")
    found: Tensors = {}
    for unit in units:
        for name, shape in unit.shapes.items():
            if unit.prefix + name in folder.new_tensors:
                continue
            pieces: list[Readable] = []
            for piece, piece_shape in names.of(unit, name).items():
                tensors.expect(left, folder.name, piece, piece_shape, (pieces[0].dtype,) if pieces else tensors.FLOATS)
                pieces.append(left.pop(piece))
            found[unit.prefix + name] = pieces[0] if pieces[0].shape == shape else Joined(pieces, shape)
    for name in sorted(left):
        if not name.endswith("rotary_emb.inv_freq"):  # old files hold these, which are no weights
            raise Refusal(f"{folder.name} has an extra tensor, {name}, that the model has no use for")
    return found


def all_tensors(folder: Folder) -> dict[str, Stored]:
    """Downloads the weights if need be, and lists them under the files' names."""
    files = [SINGLE_FILE]
    if (folder.path / INDEX).exists() and not (folder.path / SINGLE_FILE).exists():
        weight_map = hub.read_json(folder.path / INDEX).get("weight_map")
        if not isinstance(weight_map, dict) or not all(isinstance(file, str) for file in weight_map.values()):
            raise Refusal(f"{folder.name}/{INDEX} has no weight_map of file names")
        files = sorted(set(weight_map.values()))
    for file in files:
        if Path(file).is_absolute() or ".." in Path(file).parts:
            raise Refusal(f"{folder.name}/{INDEX} names the file {file}, which is outside the model's folder")
    path = with_files(folder.name, folder.path, files)
    if files == [SINGLE_FILE] and not (path / SINGLE_FILE).exists():
        raise Refusal(f"{folder.name} has no {SINGLE_FILE}; pickled weights (pytorch_model.bin) are never read")
    stored: dict[str, Stored] = {}
    for file in files:
        for name, tensor in tensors.index(path / file).items():
            if stored.setdefault(name, tensor) is not tensor:
                raise Refusal(f"{folder.name} holds the tensor {name} twice")
    return stored
