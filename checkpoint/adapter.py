"""An adapter's folder as peft has it: adapter_config.json names the base model, and one file holds the tensors."""

import math
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, cast

import numpy as np

from checkpoint import tensors
from checkpoint.decoding import Decoded, as_float32
from checkpoint.tensors import Stored
from common import fingerprint as _places
from common import hub
from common.errors import Refusal
from layers.lora import A, B, Tuning, _is_stack
from layers.unit import Unit

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
BASE = "adapter_base.json"  # nanomega's own: a checksum of the base, which a folder has no revision to vouch for
_NAME = re.compile(r"base_model\.model\.(?:model\.|language_model\.)+(layers\..*)")
_READ = ("base_model_name_or_path", "revision", "r", "lora_alpha", "use_rslora", "lora_dropout", "target_parameters")
_WITHOUT_EFFECT = (  # here, where the tensors' names say what is adapted
    *("task_type", "inference_mode", "auto_mapping", "peft_version", "megatron_core", "qalora_group_size"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "runtime_config", "fan_in_fan_out"),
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


def read(folder: Path, name: str, bridged: bool = False) -> Adapter:
    """A `bridged` model's units have the names of transformers' modules."""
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
        if not theirs.endswith((A, B)):
            raise Refusal(f"{name} has the tensor {theirs}; only adapters on the blocks' matrices are implemented")
        ours = f"model.{found[1]}" if found and not bridged else theirs.removeprefix("base_model.model.")
        stored[_our_name(ours, config.get("target_parameters") or [], name)] = tensor
    if config.get("use_rslora"):  # which scales by alpha over the rank's root
        alpha *= math.sqrt(rank)
    targets = tuple(sorted({tensor.removesuffix(A).removesuffix(B) for tensor in stored}))
    own = hub.read_json(folder / BASE) if (folder / BASE).exists() else {}
    tuning = Tuning(rank=rank, alpha=float(alpha), targets=targets)
    return Adapter(
        base,
        config.get("revision"),
        own.get("checksum"),
        tuning,
        config.get("lora_dropout") or 0,
        stored,
        own.get("fields", {}),
        own.get("fingerprint"),
    )


def _our_name(tensor: str, target_parameters: list[str], where: str) -> str:
    """An adapter on experts is named after their module alone. The config says which stacks those are."""
    wrapped, _, ending = tensor.partition(".lora_")
    module = wrapped.replace(".base_layer", "")
    if not module.endswith(".experts"):
        return tensor
    named = {f"{module}.{target.rpartition('.')[2]}": None for target in target_parameters}
    endings = tuple("." + re.sub(r"^.*\b(?=layers\.)", "", target) for target in target_parameters)
    outermost_first = sorted((it for it in named if it.endswith(endings)), key=lambda it: not it.endswith("down_proj"))
    depth = wrapped.count(".base_layer")
    if depth >= len(outermost_first):
        raise Refusal(f"{where} has the tensor {tensor}, for which target_parameters in {CONFIG} names no stack")
    return f"{outermost_first[depth]}.lora_{ending}"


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
    modules = [re.sub(r"^model\.", body, module) for module in modules]
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision,
        "r": tuning.rank,
        "lora_alpha": tuning.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": [module for module in modules if not _is_stack(module)],
    }
    if stacks := [module for module in modules if _is_stack(module)]:
        config["target_parameters"] = stacks
    fingerprint = None if revision else _places.model_fingerprint(Path(base))
    ours = {"checksum": checksum, "fingerprint": fingerprint, "fields": fields}
    return {CONFIG: hub.to_json(config), BASE: hub.to_json(ours)}


def difference(a: Stored, b: Stored, scale: float, n_experts: int = 1, transposed: bool = False) -> Decoded:
    """Reads as what an adapter adds to its matrix, or to its stack of experts."""
    rank, n_in, n_out = a.shape[0] // n_experts, a.shape[1], b.shape[0]

    @cache
    def whole(tensor: Stored) -> np.ndarray:
        return as_float32(tensor.read(0, math.prod(tensor.shape)), tensor.dtype)

    def rows(expert: int, first: int, end: int) -> np.ndarray:
        up = whole(b).reshape(n_out, rank, n_experts)[:, :, expert] * np.float32(scale)
        down = whole(a).reshape(n_experts, rank, n_in)[expert]
        return down.T[first:end] @ up.T if transposed else up[first:end] @ down

    matrix = (n_in, n_out) if transposed else (n_out, n_in)
    return Decoded(a.path, matrix if n_experts == 1 else (n_experts, *matrix), rows)


def _differences(adapter: Adapter, units: list[Unit]) -> dict[str, Stored]:
    """By the full names of the tensors that they are added to."""
    found, scale = {}, adapter.tuning.alpha / adapter.tuning.rank
    for unit in units:
        for name, shape in unit.named.items():
            matrix = name.removesuffix(".weight")
            if matrix + A in adapter.stored:
                stack = shape[0] if len(shape) == 3 else 1, unit._is_in_out(name.removeprefix(unit.prefix))
                found[name] = difference(adapter.stored[matrix + A], adapter.stored[matrix + B], scale, *stack)
    return cast(dict[str, Stored], found)
