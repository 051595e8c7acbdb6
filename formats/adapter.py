"""An adapter's folder as peft has it: adapter_config.json names the base model, and one file holds the tensors."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import hub
from formats import _places, tensors
from formats.tensors import Stored
from layers.tuning import A, B, Tuning
from layers.unit import Unit
from refusal import Refusal
from zoo.quantised import Decoded, as_float32

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
BASE = "adapter_base.json"  # nanomega's own: a checksum of the base, which a folder has no revision to vouch for
_NAME = re.compile(r"base_model\.model\.(?:model\.|language_model\.)+(layers\..*)")
_READ = ("peft_type", "base_model_name_or_path", "revision", "r", "lora_alpha", "use_rslora", "lora_dropout")
_WITHOUT_EFFECT = (  # here, where the tensors' names say what is adapted
    *("task_type", "inference_mode", "auto_mapping", "peft_version", "megatron_core", "qalora_group_size"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "runtime_config"),
)
_USUAL = {"bias": ("none",), "init_lora_weights": (True, "gaussian"), "peft_type": ("LORA",)}


@dataclass(frozen=True)
class Adapter:
    base: str
    revision: str | None
    base_checksum: str | None
    tuning: Tuning
    dropout: float
    stored: dict[str, Stored]  # under the units' names
    fields: dict[str, Any]  # a fork's own, of the model's shape
    base_fingerprint: str | None = None


def read(folder: Path, name: str) -> Adapter:
    config = hub.read_json(folder / CONFIG)
    for key, value in config.items():
        harmless = value in _USUAL[key] if key in _USUAL else key in (*_READ, *_WITHOUT_EFFECT)
        if value and not harmless:
            raise Refusal(f"{name}/{CONFIG}: {key}={value!r} is not implemented")
    rank, alpha, base = config.get("r"), config.get("lora_alpha"), config.get("base_model_name_or_path")
    if not (type(rank) is int and rank > 0 and isinstance(alpha, (int, float)) and base and isinstance(base, str)):
        raise Refusal(f"{name}/{CONFIG} must give r, lora_alpha and base_model_name_or_path")
    stored = {}
    for theirs, tensor in tensors.index(folder / WEIGHTS).items():
        found = _NAME.fullmatch(theirs)
        if not found or not theirs.endswith((A, B)):
            raise Refusal(f"{name} has the tensor {theirs}; only adapters on the blocks' matrices are implemented")
        stored[f"model.{found[1]}"] = tensor
    if config.get("use_rslora"):  # which scales by alpha over the rank's root
        alpha *= math.sqrt(rank)
    targets = tuple(sorted({tensor.removesuffix(A).removesuffix(B) for tensor in stored}))
    ours = hub.read_json(folder / BASE) if (folder / BASE).exists() else {}
    tuning = Tuning(rank=rank, alpha=float(alpha), targets=targets)
    return Adapter(
        base,
        config.get("revision"),
        ours.get("checksum"),
        tuning,
        config.get("lora_dropout") or 0,
        stored,
        ours.get("fields", {}),
        ours.get("fingerprint"),
    )


def _find_base(adapter: Adapter, folder: Path) -> str:
    """A base in a folder may have moved with its adapter, or been renamed by its own run. Its content tells."""
    if adapter.revision or not adapter.base_checksum:
        return adapter.base
    named = Path(adapter.base).expanduser()
    wanted = adapter.base_fingerprint or _places.model_fingerprint(named)
    for place in _places.candidates(adapter.base, folder):
        for candidate in (place, *(place.parent.glob("step-*") if wanted else ())):
            found = _places.model_fingerprint(candidate)
            if found and (found == wanted or not wanted):  # loading has the last word, with the checksum
                return str(candidate)
    return adapter.base


def files(
    tuning: Tuning, units: list[Unit], body: str, base: str, revision: str | None, checksum: str, fields: dict[str, Any]
) -> hub.Files:
    """`body` is what the text model's modules are called in transformers, in place of "model."."""
    modules = [unit.prefix + name.removesuffix(A) for unit in units for name in unit.shapes if name.endswith(A)]
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision,
        "r": tuning.rank,
        "lora_alpha": tuning.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": [body + module.removeprefix("model.") for module in modules],
    }
    fingerprint = None if revision else _places.model_fingerprint(Path(base))
    ours = {"checksum": checksum, "fingerprint": fingerprint, "fields": fields}
    return {CONFIG: hub.to_json(config), BASE: hub.to_json(ours)}


def difference(a: Stored, b: Stored, scale: float) -> Decoded:
    """Reads as what an adapter adds to its matrix."""
    rank, width = a.shape

    def rows(_: int, first: int, end: int) -> np.ndarray:
        left = as_float32(b.read(first * rank, (end - first) * rank), b.dtype).reshape(-1, rank)
        return (np.float32(scale) * left) @ as_float32(a.read(0, rank * width), a.dtype).reshape(rank, width)

    return Decoded(a.path, (b.shape[0], width), rows)
