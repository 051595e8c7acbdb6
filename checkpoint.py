"""Reads and writes model folders. A checkpoint is a Hugging Face folder with the optimizer in a subfolder:

    config.json, the tokenizer, model.safetensors.index.json
    model-UNIT.safetensors    the weight plane as it lies: bf16 (hi) or fp32
    optimizer/UNIT.state      NAME.m, NAME.v and, beside bf16, NAME.lo; safetensors too, but no hub client fetches it
    optimizer/state.json      the format version, the run's progress, each unit's step and clipping share

Bytes move straight between the files and the host state, a block at a time, and each rank moves its own share.
The safetensors library checks every file that is read, but has no way to write a tensor in pieces.
"""

import contextlib
import json
import math
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

import families
import hub
from disk import move_bytes, read_into
from ranks import Ranks
from refusal import Refusal
from state import HostState, Planes, States, each_block, raw

FORMAT = 1
STATE = "optimizer/state.json"
INDEX = "model.safetensors.index.json"
SIDE_FILES = (*hub.TOKENIZER_FILES, "generation_config.json")
_BYTES = {"F32": 4, "BF16": 2, "F16": 2, "I16": 2}
_CACHED = 1 << 18  # elements whose temporaries stay in the cache
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


class _Stored(NamedTuple):
    path: Path
    start: int
    dtype: str
    shape: tuple[int, ...]

    def read(self, offset: int, n: int, to: torch.Tensor | None = None) -> np.ndarray:
        """The bit patterns of n elements, in `to` if that is given."""
        bits = np.empty(n, f"u{_BYTES[self.dtype]}") if to is None else raw(to)
        return read_into(bits, self.path, self.start + offset * bits.itemsize)

    def write(self, offset: int, values: torch.Tensor) -> None:
        start = self.start + offset * values.itemsize
        with open(self.path, "r+b", buffering=0) as file:
            move_bytes(os.pwritev, file.fileno(), raw(values).data, start)
            os.posix_fadvise(file.fileno(), start, values.nbytes, os.POSIX_FADV_DONTNEED)  # starts writing back now


class Folder:
    """A model to start from, by folder or hub name. Only its small files are fetched until `load`."""

    def __init__(self, name: str) -> None:
        self.name, self.path = name, hub.fetch(name, ["config.json", INDEX, *SIDE_FILES])
        self.state = hub.read_json(self.path / STATE) if (self.path / STATE).exists() else None
        if self.state is not None and self.state.get("format") != FORMAT:
            found = self.state.get("format")
            raise Refusal(f"{name} has checkpoint format version {found}, and this nanomega reads {FORMAT}; upgrade it")
        self.config = hub.read_json(self.path / "config.json")
        self.shape = families.read_config(self.config, f"{name}/config.json")
        self.files = hub.read_files(self.path, SIDE_FILES)

    def load(self, states: States, optimizer: bool = False) -> None:
        """Fill the host state with the weights, and with the moments too if asked. The dtypes need not agree."""
        stored = self._weights(states)
        for name, state in states.items() if self.state and (self.path / "optimizer").is_dir() else ():
            stored |= _index(self.path / f"optimizer/{name}.state")
            for tensor, shape in _named(state).items():
                planes = ["lo"] * (stored[tensor].dtype == "BF16") + ["m", "v"] * optimizer
                for plane in planes:
                    self._expect(stored, f"{tensor}.{plane}", shape, ("I16",) if plane == "lo" else ("F32",))

        def fill(state: HostState, tensor: str, offset: int, to: Planes) -> None:
            name, n = state.unit.prefix + tensor, len(to.weight)
            weight, lo = stored[name], stored.get(f"{name}.lo")
            if weight.dtype == _dtype(to.weight):
                _finite(weight, name, weight.read(offset, n, to.weight))
                if lo and to.lo is not None:
                    lo.read(offset, n, to.lo)
            else:
                bits = _finite(weight, name, weight.read(offset, n))
                if weight.dtype == "BF16":
                    low = torch.from_numpy(lo.read(offset, n).view(np.int16)) if lo else None
                    to.write(Planes(torch.from_numpy(bits).view(torch.bfloat16), low).read())
                else:
                    to.write(torch.from_numpy(bits.view(f"f{bits.itemsize}").astype(np.float32, copy=False)))
            for plane in ("m", "v") if optimizer else ():
                moment = stored[f"{name}.{plane}"]
                _finite(moment, f"{name}.{plane}", moment.read(offset, n, getattr(to, plane)))

        each_block(states, fill, "loading", write=True, size=1 << 23)  # direct reads are fast when large

    def _weights(self, states: States) -> dict[str, _Stored]:
        files = ["model.safetensors"]
        if (self.path / INDEX).exists() and not (self.path / files[0]).exists():
            names = hub.read_json(self.path / INDEX).get("weight_map")
            if not isinstance(names, dict) or not all(isinstance(file, str) for file in names.values()):
                raise Refusal(f"{self.name}/{INDEX} has no weight_map of file names")
            files = sorted(set(names.values()))
        folder = self.path
        if not all((folder / file).exists() for file in files):
            folder = hub.fetch(self.name, files, commit=self.path.name)
        if files == ["model.safetensors"] and not (folder / files[0]).exists():
            raise Refusal(f"{self.name} has no model.safetensors; pickled weights (pytorch_model.bin) are never read")
        stored: dict[str, _Stored] = {}
        for file in files:
            for name, tensor in _index(folder / file).items():
                if stored.setdefault(name, tensor) is not tensor:
                    raise Refusal(f"{self.name} holds the tensor {name} twice")
        head = stored.pop(_HEAD, None) if self.shape.tie_embeddings else None
        if head and not _same(stored.setdefault(_EMBEDDING, head), head):
            raise Refusal(f"{self.name} says that its embeddings are tied, but {_HEAD} differs from {_EMBEDDING}")
        wanted = {name: shape for state in states.values() for name, shape in _named(state).items()}
        for name, shape in wanted.items():
            self._expect(stored, name, shape, ("F32", "BF16", "F16"))
        for name in sorted(stored.keys() - wanted.keys()):
            if not name.endswith("rotary_emb.inv_freq"):  # old files hold these, which are no weights
                raise Refusal(f"{self.name} has an extra tensor, {name}, that the model has no use for")
        return stored

    def _expect(self, stored: dict[str, _Stored], name: str, shape: tuple[int, ...], dtypes: tuple[str, ...]) -> None:
        if name not in stored:
            raise Refusal(f"{self.name} is missing the tensor {name}")
        if stored[name].dtype not in dtypes:
            raise Refusal(f"{self.name}: {name} is {stored[name].dtype}, not {'/'.join(dtypes)}; is it quantised?")
        if stored[name].shape != shape:
            raise Refusal(f"{self.name}: {name} has the shape {stored[name].shape}, and the config implies {shape}")


def write(folder: Path, states: States, files: hub.Files, ranks: Ranks) -> None:
    """Write the state and the small `files` into a new folder. All of it is on the disk when this returns."""
    stored: dict[str, _Stored] = {}
    headers: hub.Files = {}
    index: dict[str, Any] = {"metadata": {"total_size": 0}, "weight_map": {}}
    for unit, state in states.items():
        shapes, dtype = _named(state), _dtype(state.weight)
        planes = {"m": "F32", "v": "F32"} | ({"lo": "I16"} if dtype == "BF16" else {})
        weights = {name: (dtype, shape) for name, shape in shapes.items()}
        rest = {f"{name}.{plane}": (kind, shape) for plane, kind in planes.items() for name, shape in shapes.items()}
        for file, tensors in ((f"model-{unit}.safetensors", weights), (f"optimizer/{unit}.state", rest)):
            headers[file] = _header(tensors)
            stored |= _entries(folder / file, headers[file][8:])
        index["weight_map"] |= dict.fromkeys(shapes, f"model-{unit}.safetensors")
        index["metadata"]["total_size"] += _BYTES[dtype] * sum(map(math.prod, shapes.values()))
    starts = files | headers | {INDEX: hub.to_json(index)}

    def create() -> None:
        (folder / "optimizer").mkdir(parents=True)
        for name, data in starts.items():
            (folder / name).write_bytes(data)

    def put(state: HostState, tensor: str, offset: int, planes: Planes) -> None:
        for suffix, plane in zip(("", ".lo", ".m", ".v"), planes):
            if plane is not None:
                stored[state.unit.prefix + tensor + suffix].write(offset, plane)

    def fill() -> None:
        each_block(states, put, "saving", write=False)
        for name in (*starts, "optimizer", ".", ".."):
            sync(folder / name)

    ranks.together(create, everyone=False)
    ranks.together(fill)


def sync(path: Path) -> None:
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, fd := os.open(path, os.O_RDONLY))
        os.fsync(fd)


def _named(state: HostState) -> dict[str, tuple[int, ...]]:
    return {state.unit.prefix + name: shape for name, shape in state.unit.shapes.items()}


def _dtype(plane: torch.Tensor) -> str:
    return "F32" if plane.dtype == torch.float32 else "BF16"


def _header(tensors: dict[str, tuple[str, tuple[int, ...]]]) -> bytes:
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, (dtype, shape) in tensors.items():
        start, end = end, end + _BYTES[dtype] * math.prod(shape)
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(entries).encode()
    text += b" " * (-(len(text) + 8) % 4096)  # the data starts on a page
    return len(text).to_bytes(8, "little") + text


def _entries(path: Path, header: bytes) -> dict[str, _Stored]:
    return {
        name: _Stored(path, 8 + len(header) + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"]))
        for name, entry in json.loads(header).items()
        if name != "__metadata__"
    }


def _index(path: Path) -> dict[str, _Stored]:
    if not path.is_file():
        raise Refusal(f"{path} is missing")
    try:
        with safe_open(path, "np"), open(path, "rb") as file:
            return _entries(path, file.read(int.from_bytes(file.read(8), "little")))
    except SafetensorError as error:
        raise Refusal(f"{path} is truncated or malformed: {error}") from None


def _finite(tensor: _Stored, name: str, bits: np.ndarray) -> np.ndarray:
    exponent = {"F32": 0x7F800000, "BF16": 0x7F80, "F16": 0x7C00}[tensor.dtype]  # all ones in infinities and NaNs
    if any((bits[i : i + _CACHED] & exponent).max() == exponent for i in range(0, len(bits), _CACHED)):
        raise Refusal(f"{tensor.path}: {name} holds a non-finite value")
    return bits


def _same(a: _Stored, b: _Stored) -> bool:
    n, step = math.prod(a.shape), 1 << 22
    if (a.dtype, a.shape) != (b.dtype, b.shape) or a.dtype not in _BYTES:
        return False
    return all(np.array_equal(a.read(i, size := min(step, n - i)), b.read(i, size)) for i in range(0, n, step))
