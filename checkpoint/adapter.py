"""Reads and writes an adapter's folder as peft has it: a config that names the base model, and one file of tensors."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from checkpoint import tensors
from checkpoint.tensors import Computed, Readable, Tensors, as_float32
from common import fingerprint, hub
from common.errors import Refusal
from layers.architecture import Model
from layers.lora import A, B, LoRA, is_expert_stack
from layers.unit import Unit
from zoo.names import TensorNames

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
BASE = "adapter_base.json"  # nanomega's own: a checksum of the base, which a folder has no revision to vouch for
_PEFT_PREFIX = "base_model.model."
_READ = ("base_model_name_or_path", "revision", "r", "lora_alpha", "use_rslora", "lora_dropout", "target_parameters")
_WITHOUT_EFFECT = (  # these keys change nothing here, where the tensors' names say what is adapted
    *("task_type", "inference_mode", "auto_mapping", "peft_version", "megatron_core", "qalora_group_size"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "runtime_config", "fan_in_fan_out"),
)
_USUAL = {"bias": ("none",), "init_lora_weights": (True, "gaussian"), "peft_type": ("LORA",)}


@dataclass(frozen=True)
class Adapter:
    base: str
    revision: str | None
    base_checksum: str | None
    base_fingerprint: str | None
    rank: int
    alpha: float
    dropout: float
    stored: Tensors  # under the units' full names, once it is fitted to its model
    fields: dict[str, Any]  # what a fork's model has beyond its base's

    @property
    def config(self) -> LoRA:
        modules = {name.removesuffix(A).removesuffix(B) for name in self.stored}
        return LoRA(self.rank, self.alpha, tuple(sorted(modules)))

    def fitted_to(self, model: Model) -> "Adapter":
        """In a model that also sees, peft's names have more before the layers than a hand-written family's units."""
        prefix = model.units()[1].prefix.rpartition("layers.")[0] or "model."
        wrapped = re.compile(r"^(?:model\.|language_model\.)+(?=layers\.)")
        return replace(self, stored={wrapped.sub(prefix, name): tensor for name, tensor in self.stored.items()})

    def way_to_base(self, name: str) -> str:
        return (
            f"It needs the model that was at {self.base} when it was trained: put that back, "
            f"or set base_model_name_or_path in {Path(name) / CONFIG} to where that is now"
        )


def read(folder: Path, name: str) -> Adapter:
    config = hub.read_json(folder / CONFIG)
    for key, value in config.items():
        harmless = value in _USUAL[key] if key in _USUAL else key in (*_READ, *_WITHOUT_EFFECT)
        if value and not harmless:
            raise Refusal(f"{name}/{CONFIG}: {key}={value!r} is not implemented")
    rank, alpha, base = (config.get(key) for key in ("r", "lora_alpha", "base_model_name_or_path"))
    if not (type(rank) is int and rank > 0 and isinstance(alpha, (int, float)) and base and isinstance(base, str)):
        raise Refusal(f"{name}/{CONFIG} must give r, lora_alpha and base_model_name_or_path")
    stored: Tensors = {}
    for in_file, tensor in tensors.index(folder / WEIGHTS).items():
        if not in_file.endswith((A, B)):
            raise Refusal(f"{name} has the tensor {in_file}; only adapters on the blocks' matrices are implemented")
        stored[_from_peft(in_file.removeprefix(_PEFT_PREFIX), config.get("target_parameters") or [], name)] = tensor
    own = hub.read_json(folder / BASE) if (folder / BASE).exists() else {}
    return Adapter(
        base=base,
        revision=config.get("revision"),
        base_checksum=own.get("checksum"),
        base_fingerprint=own.get("fingerprint"),
        rank=rank,
        alpha=alpha * math.sqrt(rank) if config.get("use_rslora") else float(alpha),  # rsLoRA divides by the root
        dropout=config.get("lora_dropout") or 0,
        stored=stored,
        fields=own.get("fields", {}),
    )


# peft wraps the experts' module once for each adapted stack, with down_proj outermost, and names no stack:
#   experts.gate_up_proj.lora_A.weight  is  experts.base_layer.lora_A.weight
#   experts.down_proj.lora_A.weight     is  experts.lora_A.weight


def _from_peft(tensor: str, target_parameters: list[str], where: str) -> str:
    wrapped, _, ending = tensor.partition(".lora_")
    module = wrapped.replace(".base_layer", "")
    if not module.endswith(".experts"):
        return tensor
    candidates = dict.fromkeys(f"{module}.{target.rpartition('.')[2]}" for target in target_parameters)
    endings = tuple("." + re.sub(r"^.*\b(?=layers\.)", "", target) for target in target_parameters)
    stacks = [stack for stack in candidates if stack.endswith(endings)]
    stacks.sort(key=lambda stack: not stack.endswith("down_proj"))
    depth = wrapped.count(".base_layer")
    if depth >= len(stacks):
        raise Refusal(f"{where} has the tensor {tensor}, for which target_parameters in {CONFIG} names no stack")
    return f"{stacks[depth]}.lora_{ending}"


def _to_peft(tensor: str, others: Collection[str]) -> str:
    stack, _, ending = tensor.partition(".lora_")
    if not is_expert_stack(stack):
        return tensor
    module, _, own = stack.rpartition(".")
    is_inner = own != "down_proj" and f"{module}.down_proj.lora_{ending}" in others
    return f"{module}.base_layer.lora_{ending}" if is_inner else f"{module}.lora_{ending}"


def _adapters(units: list[Unit], body: str) -> dict[str, str]:
    """Maps each adapter tensor's full name to that in transformers, where `body` stands in place of "model."."""
    names = [name for unit in units for name in unit.full_shapes if name.endswith((A, B))]
    return {name: re.sub(r"^model\.", body, name) for name in names}


def tensor_names(units: list[Unit], body: str) -> TensorNames:
    adapters = _adapters(units, body)
    everything = set(adapters.values())
    return TensorNames({name: [_PEFT_PREFIX + _to_peft(renamed, everything)] for name, renamed in adapters.items()})


def files(
    lora: LoRA, units: list[Unit], body: str, base: str, revision: str | None, checksum: str, fields: dict[str, Any]
) -> hub.Files:
    modules = [name.removesuffix(A) for name in _adapters(units, body).values() if name.endswith(A)]
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": [module for module in modules if not is_expert_stack(module)],
    }
    if stacks := [module for module in modules if is_expert_stack(module)]:
        config["target_parameters"] = stacks
    own = {
        "checksum": checksum,
        "fingerprint": None if revision else fingerprint.of_model(Path(base)),
        "fields": fields,
    }
    return {CONFIG: hub.to_json(config), BASE: hub.to_json(own)}


def find_base(adapter: Adapter, folder: Path) -> str:
    """A base in a folder may have moved with its adapter, or been renamed by its own run. Its content tells."""
    if adapter.revision or not adapter.base_checksum:
        return adapter.base
    wanted = adapter.base_fingerprint or fingerprint.of_model(Path(adapter.base).expanduser())
    for place in fingerprint.candidates(adapter.base, folder):
        for candidate in (place, *(place.parent.glob("step-*") if wanted else ())):
            found = fingerprint.of_model(candidate)
            if found and (found == wanted or not wanted):  # loading has the last word, with the checksum
                return str(candidate)
    return adapter.base


def differences(adapter: Adapter, units: list[Unit]) -> Tensors:
    """Returns what the adapter adds to each matrix or stack of experts, by that tensor's full name."""
    found: Tensors = {}
    for unit in units:
        for name, shape in unit.shapes.items():
            module = unit.prefix + name.removesuffix(".weight")
            if module + A in adapter.stored:
                a, b = adapter.stored[module + A], adapter.stored[module + B]
                scale = adapter.alpha / adapter.rank
                found[unit.prefix + name] = _difference(a, b, scale, shape, unit.is_transposed(name))
    return found


def _difference(a: Readable, b: Readable, scale: float, shape: tuple[int, ...], transposed: bool) -> Computed:
    n_experts = shape[0] if len(shape) == 3 else 1

    @cache
    def whole(tensor: Any) -> np.ndarray:
        return as_float32(tensor.read(0, math.prod(tensor.shape)), tensor.dtype)

    def rows(expert: int, first: int, end: int) -> np.ndarray:
        up = whole(b).reshape(b.shape[0], -1, n_experts)[:, :, expert] * np.float32(scale)  # (out, rank)
        down = whole(a).reshape(n_experts, -1, a.shape[1])[expert]  # (rank, in)
        return down.T[first:end] @ up.T if transposed else up[first:end] @ down

    return Computed(a.path, shape, rows)
