"""Model folders, to start from or to continue. A checkpoint is a Hugging Face folder with the optimizer in a subfolder:

    config.json, the tokenizer, model.safetensors.index.json
    model-UNIT.safetensors    the weights: fp32, or the nearest bf16
    optimizer/UNIT.state      NAME.m, NAME.v and, beside bf16, NAME.lo; safetensors too, but no hub client fetches it
    optimizer/state.json      the format version, what the run records about itself, and the checksums

With adapters, peft's two files stand in place of the config and the weights. formats/ has how the bytes move.
"""

import contextlib
import math
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import model
from checkpoint import adapter, carried, checksums, holds, published, reading, tensors
from checkpoint import decoding as quantised
from checkpoint.tensors import Stored, dtype_of
from checkpoint.writing import INDEX, STATE
from common import hub
from common.errors import Refusal, _warn
from engine.ranks import Ranks
from engine.state import States
from layers.lora import A, B
from layers.quantised import CODES, SCALES, Packing
from zoo import families, forks
from zoo.bridge.model import Bridged
from zoo.bridge.names import Renamed
from zoo.names import Arrangement

FORMAT = 1
PROCESSOR_FILES = (  # of a model that also sees; they are carried along unread
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    *("chat_template.json", "tekken.json"),
)
SIDE_FILES = (*hub.TOKENIZER_FILES, "generation_config.json", *PROCESSOR_FILES)
_SINGLE_FILE = "model.safetensors"
_OF_PACKED = "packed-"  # before a base's checksum that is over codes and scales, and not over decoded values


def holds_a_model(path: Path) -> bool:
    return (path / "config.json").exists() or (path / adapter.CONFIG).exists()


def _has_adapters(states: States) -> bool:
    return any(name.endswith(A) for state in states.values() for name in state.unit.shapes)


class Folder:
    """A model or an adapter, by folder or hub name. Only its small files are fetched until `load`.

    Until `reading` closes, a run that is saving into the same place leaves the folder whole.
    """

    def __init__(self, name: str, commit: str | None = None, reading: contextlib.ExitStack | None = None) -> None:
        self.name = name
        self.path = hub.fetch(name, ["config.json", INDEX, adapter.CONFIG, adapter.BASE, *SIDE_FILES], commit)
        if reading and not self.commit:
            self.path = holds.while_reading(Path(name).expanduser(), reading)
        if not holds_a_model(self.path) and holds_a_model(self.path / "latest"):
            raise Refusal(f"{name} is a run's folder, and its checkpoint is {Path(name) / 'latest'}")
        self.files = hub.read_files(self.path, SIDE_FILES)
        self.state: dict[str, Any] | None = None
        self._state_is_unreadable = False  # which is no obstacle to taking the weights
        self._read_state()
        self.adapter: adapter.Adapter | None = None
        self.base: Folder = self  # which holds the full weights
        self.base_checksum = ""  # of those, once they are loaded
        self._loaded: dict[str, Stored] = {}
        if (self.path / adapter.CONFIG).exists() and self._tensor_names() is None:
            self._open_adapter(reading)
        else:
            self.config = hub.read_json(self.path / "config.json")
            self.shape = families.read_config(self.config, f"{name}/config.json", self._tensor_names())
            self.arrangement = self._usual_arrangement().fitted_to(self._tensor_names() or (), model.units(self.shape))

    def _usual_arrangement(self) -> Arrangement:
        if isinstance(self.shape, Bridged):
            return Renamed(carries=True, parts=self.shape.parts)
        return Arrangement(**families.arrangement(self.config))

    @property
    def commit(self) -> str | None:
        """Of a model from the hub."""
        return None if Path(self.name).expanduser().exists() else self.path.name

    @property
    def tokenizer_path(self) -> Path:
        """An adapter from elsewhere may have no tokenizer of its own."""
        return self.path if hub.read_files(self.path) else self.base.path

    def _read_state(self) -> None:
        if (self.path / STATE).exists():
            try:
                self.state = hub.read_json(self.path / STATE)
            except Refusal:
                self._state_is_unreadable = True
        found = (self.state or {}).get("format", FORMAT)
        if found != FORMAT:
            raise Refusal(
                f"{self.name}/{STATE} has format version {found}, and this nanomega reads {FORMAT}; upgrade it"
            )

    def _open_adapter(self, reading: contextlib.ExitStack | None) -> None:
        self.adapter = adapter.read(self._with([adapter.WEIGHTS]), self.name)
        try:
            self.base = Folder(adapter._find_base(self.adapter, self.path), self.adapter.revision, reading)
        except Refusal as error:
            raise Refusal(
                f"the base of the adapter {self.name} cannot be opened: {error}. {self._pointing_at_the_base()}"
            ) from None
        if self.base.adapter:
            raise Refusal(f"the base of the adapter {self.name} is an adapter too; merge {self.base.name} first")
        if isinstance(self.base.shape, Bridged):
            self.adapter = adapter.read(self._with([adapter.WEIGHTS]), self.name, bridged=True)
        self.config = self.base.config
        self.shape = forks.restored(self.base.shape, self.adapter.fields)
        self.arrangement = self.base.arrangement
        inherited = {name: data for name, data in self.base.files.items() if name not in hub.TOKENIZER_FILES}
        self.files = inherited | hub.read_files(self.tokenizer_path) | self.files

    def _pointing_at_the_base(self) -> str:
        return (
            f"It needs the model that was at {self.adapter and self.adapter.base} when it was trained: put that back, "
            f"or set base_model_name_or_path in {Path(self.name) / adapter.CONFIG} to where that is now"
        )

    def _tensor_names(self) -> Collection[str] | None:
        """Where they are known before the weights are downloaded."""
        with contextlib.suppress(Refusal, KeyError):
            if (self.path / _SINGLE_FILE).exists():
                return tensors.index(self.path / _SINGLE_FILE).keys()
            return hub.read_json(self.path / INDEX)["weight_map"]
        return None

    def _packings(self, guess: bool = False) -> frozenset[tuple[str, Packing]]:
        """The tensors that are published in MXFP4 or FP8. Without their names, the config allows a `guess`."""
        config, names = families.text_of(self.config).get("quantization_config"), self.base._tensor_names()
        if not config or (names is None and not guess):
            return frozenset()
        return published.packings(model.units(self.shape), config, self.arrangement, names)

    def _with(self, files: list[str]) -> Path:
        """The folder, with those files too, from the same commit."""
        if all((self.path / file).exists() for file in files):
            return self.path
        return hub.fetch(self.name, files, commit=self.path.name)

    def row(self, name: str, i: int) -> np.ndarray:
        """Of a matrix as it was loaded, in fp32."""
        matrix = self._loaded[name]
        return quantised.as_float32(matrix.read(i * matrix.shape[1], matrix.shape[1]), matrix.dtype)

    def leave_out_all_but_text(self) -> None:
        """For a run that reads no weights, and so has no vision tower to carry."""
        if not isinstance(self.shape, Bridged):
            self.config = families.text_of(self.config) | {"tie_word_embeddings": self.shape.tie_embeddings}
        elif self.config.get("text_config"):
            packing = {key: value for key, value in self.config.items() if key == "quantization_config"}
            self.config = self.config["text_config"] | packing
            self.shape = families.read_config(self.config, f"{self.name}/config.json")
        self.files = {name: data for name, data in self.files.items() if name not in PROCESSOR_FILES}
        self.arrangement = self._usual_arrangement()

    def check_record(self) -> None:
        """Before a run continues: the small files are as they were written. The first release kept no checksums."""
        state = self.state or {}
        checked = {"checksum", "checksums"} & state.keys()
        if self._state_is_unreadable or (checked and state.get("checksum") != checksums.of_record(state)):
            raise self._damaged(self.path / STATE)
        for name, data in hub.read_files(self.path, ("config.json", adapter.BASE, *hub.TOKENIZER_FILES)).items():
            if state.get("checksums", {}).get(name) not in (None, checksums.of_bytes(data)):
                raise self._damaged(self.path / name)

    def _damaged(self, path: Path) -> Refusal:
        return Refusal(
            f"{path} is damaged: it has changed since it was saved. Put a good copy in its place, or take the "
            f"weights as they are into a new run, with --init_from={self.name} and another out_dir"
        )

    def load(self, states: States, optimizer: bool = False, ranks: Ranks | None = None) -> None:
        """Fill the host state with the weights, and with the moments too if asked. The dtypes need not agree.

        An adapter is merged into its base, unless `states` have its tensors. A wrong checksum is refused with the
        moments, and is a warning without them. With `ranks`, all must call this.
        """
        ranks = ranks or Ranks.alone()
        # An adapter belongs to its base's weights as peft reads them, and so without their low halves.
        changed = self._fill(states, optimizer, ranks, low_halves=not (self.adapter or _has_adapters(states)))
        for path in changed:
            if optimizer:
                raise self._damaged(path)
            _warn(f"{path} has changed since it was saved; the weights are taken as they are")
        if changed:  # a low half makes sense only beside the high half that it was saved with
            self._fill(states, optimizer, ranks, low_halves=False)

    def _fill(self, states: States, optimizer: bool, ranks: Ranks, low_halves: bool) -> list[Path]:
        """Returns the files whose checksums are wrong."""
        expected = (self.state or {}).get("checksums", {})
        stored: dict[str, Stored] = {}
        tallies = []

        def fill() -> None:
            stored.update(self._weights(states))
            if optimizer:
                stored.update(self._optimizer(states, stored))
            elif low_halves and self.state:
                stored.update(self._low_halves(stored))
            present = {name: state for name, state in states.items() if state.unit.named.keys() <= stored.keys()}
            # What has a checksum was finite when it was saved.
            tallies.append(reading.fill(present, stored, optimizer, trusted=expected if optimizer else ()))

        ranks.together(fill)
        self._loaded = stored
        if any(state.layout.share * ranks.size < state.layout.size for state in states.values()):
            return []  # one rank's share has no checksum of its own
        found = tallies[0].totals(ranks)
        if optimizer and carried.FILE in expected:
            found[carried.FILE] = carried.checksum(self.path / carried.FILE)
        self._check_base(found, packed=any(state.unit.packed for state in states.values()))
        wrong = [name for name in found.keys() & expected.keys() if found[name] != expected[name]]
        return sorted({stored[name].path if name in stored else self.path / name for name in wrong})

    def _check_base(self, found: dict[str, str], packed: bool) -> None:
        """An adapter means nothing on other weights than it was trained with."""
        self.base_checksum = self._checksum_of_base(found, packed)
        wanted = self.adapter and self.adapter.base_checksum
        if wanted and (has := self._checksum_of_base(found, wanted.startswith(_OF_PACKED))) != wanted:
            raise Refusal(
                f"{self.base.name}, the base of the adapter {self.name}, has changed: its checksum is "
                f"{has}, not {wanted}. {self._pointing_at_the_base()}"
            )

    def _checksum_of_base(self, found: dict[str, str], packed: bool) -> str:
        """What was loaded in the other form is read once more."""
        names = dict.fromkeys(name for unit in model.units(self.shape) for name in unit.named)
        quantised = [name for name in names if name + CODES in self._loaded]
        if packed:
            runs = [name + run for name in quantised for run in (CODES, SCALES)]
            names, quantised = dict.fromkeys(names.keys() - quantised | {*runs}), runs
        found = found | reading._checksums(self._loaded, [name for name in quantised if name not in found])
        sums = {name: found.get(name) for name in names}
        return _OF_PACKED * packed + checksums.of_record(sums | {"config": self.config})

    def _optimizer(self, states: States, weights: dict[str, Stored]) -> dict[str, Stored]:
        """The moments, and the low halves of bfloat16 weights."""
        stored: dict[str, Stored] = {}
        for state in (state for state in states.values() if state.train):
            path = self.path / f"optimizer/{state.unit.name}.state"
            stored |= tensors.index(path)
            for name, shape in state.unit.named.items():
                tensors.expect(stored, path, f"{name}.m", shape, ("F32",))
                tensors.expect(stored, path, f"{name}.v", shape, ("F32",))
                if weights[name].dtype == "BF16":
                    tensors.expect(stored, path, f"{name}.lo", shape, ("I16",))
        return stored

    def _low_halves(self, weights: dict[str, Stored]) -> dict[str, Stored]:
        stored: dict[str, Stored] = {}
        for path in sorted(self.path.glob("optimizer/*.state")):
            try:
                stored |= tensors.index(path)
            except Refusal as error:
                _warn(f"{error}; the weights are taken without it")
        wanted = {f"{name}.lo": tensor.shape for name, tensor in weights.items() if tensor.dtype == "BF16"}
        return {name: tensor for name, tensor in stored.items() if wanted.get(name) == tensor.shape}

    def _weights(self, states: States) -> dict[str, Stored]:
        """Under the units' names."""
        stored = self.base._full_weights(states)
        self.arrangement = self.base.arrangement
        if not self.adapter:
            return stored
        shapes = {name: shape for unit in model.units(self.adapted_shape) for name, shape in unit.named.items()}
        if strays := sorted(self.adapter.stored.keys() - shapes.keys()):
            raise Refusal(f"the adapter {self.name} has {strays[0]}, for which its base has no place")
        for name in (name for name in shapes if name.endswith((A, B))):
            tensors.expect(self.adapter.stored, self.name, name, shapes[name], ("F32", "BF16", "F16"))
        if _has_adapters(states):
            return stored | self.adapter.stored
        units = model.units(self.shape)
        differences = adapter._differences(self.adapter, units)
        stored |= {f"{name}.difference": difference for name, difference in differences.items()}
        changed = [(unit, name) for unit in units for name in unit.shapes if unit.prefix + name in differences]
        merged = {piece for unit, name in changed for piece in self.arrangement.names(unit, name)}  # even where frozen
        unchanged = {name: tensor for name, tensor in self.arrangement.carried.items() if name not in merged}
        self.arrangement = replace(self.arrangement, carried=unchanged)
        return stored

    @property
    def adapted_shape(self) -> model.GPT:
        """With an adapter's tensors beside the base's, where `shape` has them merged."""
        return replace(self.shape, tuning=self.adapter.tuning) if self.adapter else self.shape

    def _carried_bytes(self, frozen: Collection[str], itemsize: int) -> int:
        """What a checkpoint will hold beyond `itemsize` for each parameter. Before a download, the index tells."""
        base = self.base
        stored: dict[str, Stored] = {}
        with contextlib.suppress(Refusal):  # loading names a damaged file, if it is one of the model's
            for path in base.path.glob("model*.safetensors"):
                stored |= tensors.index(path)
        if not stored and base.arrangement.carries and (base.path / INDEX).exists():
            total = hub.read_json(base.path / INDEX).get("metadata", {}).get("total_size", 0)
            packed = families.text_of(base.config).get("quantization_config")
            return max(0, int(total) - (1 if packed else 2) * model.parameters(base.shape))
        extra = sum(
            tensors._nbytes(t.dtype, t.shape) for name, t in stored.items() if base.arrangement.is_carried(name)
        )
        for unit in model.units(base.shape):  # a frozen tensor keeps its own dtype
            for name in (name for name in unit.shapes if unit.prefix + name in frozen):
                pieces = [stored[piece] for piece in base.arrangement.names(unit, name) if piece in stored]
                extra += sum(max(0, tensors.BYTES[t.dtype] - itemsize) * math.prod(t.shape) for t in pieces)
        return extra

    def _full_weights(self, states: States) -> dict[str, Stored]:
        stored = self._all_tensors()
        units = [state.unit for state in states.values()]
        units = [replace(u, shapes={n: s for n, s in u.shapes.items() if not n.endswith((A, B))}) for u in units]
        found = self.arrangement.fitted_to(stored, units)
        # A frozen tensor keeps its bits in checkpoints, even where bfloat16 cannot hold them.
        rounded = [s.unit for s in states.values() if s.unit.frozen and dtype_of(s.weight) == "BF16" and not s.train]
        frozen = {piece for unit in rounded for name in unit.frozen for piece in found.names(unit, name)}
        wide = {name for name in frozen & stored.keys() if stored[name].dtype in ("F32", "F16")}
        buffers = {piece for unit in units for name in unit.buffers for piece in found.names(unit, name)}
        wide |= buffers & stored.keys()
        stored |= {name: found.sources.hold(t) for name, t in stored.items() if found.is_carried(name) or name in wide}
        as_published = stored
        if quantisation := families.text_of(self.config).get("quantization_config"):
            try:
                stored = quantised.decode(stored, quantisation)
            except Refusal as error:
                raise Refusal(f"{self.name}: {error}") from None
        others = {name: tensor for name, tensor in stored.items() if found.is_carried(name) or name in wide}
        self.arrangement = replace(found, carried=others)
        weights = found.find(stored, units, self.shape.tie_embeddings, self.name)
        return weights | (published.runs(as_published, units, quantisation, found) if quantisation else {})

    def _all_tensors(self) -> dict[str, Stored]:
        """Under the files' names."""
        files = [_SINGLE_FILE]
        if (self.path / INDEX).exists() and not (self.path / _SINGLE_FILE).exists():
            names = hub.read_json(self.path / INDEX).get("weight_map")
            if not isinstance(names, dict) or not all(isinstance(file, str) for file in names.values()):
                raise Refusal(f"{self.name}/{INDEX} has no weight_map of file names")
            files = sorted(set(names.values()))
        for file in files:
            if Path(file).is_absolute() or ".." in Path(file).parts:
                raise Refusal(f"{self.name}/{INDEX} names the file {file}, which is outside the model's folder")
        folder = self._with(files)
        if files == [_SINGLE_FILE] and not (folder / _SINGLE_FILE).exists():
            raise Refusal(f"{self.name} has no {_SINGLE_FILE}; pickled weights (pytorch_model.bin) are never read")
        stored: dict[str, Stored] = {}
        for file in files:
            for name, tensor in tensors.index(folder / file).items():
                if stored.setdefault(name, tensor) is not tensor:
                    raise Refusal(f"{self.name} holds the tensor {name} twice")
        return stored
