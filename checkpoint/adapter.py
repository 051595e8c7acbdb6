"""Reads and writes an adapter's folder as peft has it: a config that names the base model, and one file of tensors."""

import contextlib
import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from checkpoint import tensors
from checkpoint.tensors import Tensors
from common import fingerprint, hub
from common.errors import Refusal
from layers.lora import A, B, LoRA, is_expert_stack
from layers.unit import Unit
from zoo.names import TensorNames

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
BASE = "adapter_base.json"  # nanomega's own: a checksum of the base, which a folder has no revision to vouch for
_PEFT_PREFIX = "base_model.model."
_OF_A_FORK = "NANOMEGA_LORA"  # a peft_type that peft fails on
_READ = (
    *("base_model_name_or_path", "revision", "r", "lora_alpha", "use_rslora", "lora_dropout", "target_parameters"),
    *("rank_pattern", "alpha_pattern", "ensure_weight_tying", "peft_version"),
)
_WITHOUT_EFFECT = (  # these keys change nothing here, where the tensors' names say what is adapted
    *("task_type", "inference_mode", "auto_mapping", "megatron_core", "qalora_group_size", "modules_to_save"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "runtime_config", "fan_in_fan_out"),
)
_USUAL = {"bias": ("none",), "init_lora_weights": (True, "gaussian"), "peft_type": ("LORA", _OF_A_FORK)}


@dataclass(frozen=True)
class Adapter:
    base: str
    revision: str | None
    base_checksum: str | None
    base_fingerprint: str | None
    rank: int
    alpha: float
    stored: Tensors  # under the units' full names, once checkpoint/fitting.py has fitted it to its model
    sizes: dict[str, tuple[int, float]]  # each adapted module's rank and alpha
    peft: dict[str, Any]  # all that CONFIG holds
    fields: dict[str, Any]  # what a fork's model has beyond its base's

    @property
    def config(self) -> LoRA:
        saved = sorted(name for name in self.stored if not name.endswith((A, B)))
        others = [(module, *sizes) for module, sizes in self.sizes.items() if sizes != (self.rank, self.alpha)]
        return LoRA(self.rank, self.alpha, tuple(sorted(self.sizes)), tuple(saved), tuple(others))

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
    base = config.get("base_model_name_or_path")
    if not (base and isinstance(base, str)):
        raise Refusal(f"{name}/{CONFIG} must give base_model_name_or_path")
    stored: Tensors = {}
    for in_file, tensor in tensors.index(folder / WEIGHTS).items():
        stored[_from_peft(in_file.removeprefix(_PEFT_PREFIX), config.get("target_parameters") or [], name)] = tensor
    modules = sorted({tensor.removesuffix(A).removesuffix(B) for tensor in stored if tensor.endswith((A, B))})
    own = hub.read_json(folder / BASE) if (folder / BASE).exists() else {}
    rank, alpha = _sizes(config, "", name)
    return Adapter(
        base=base,
        revision=config.get("revision"),
        base_checksum=own.get("checksum"),
        base_fingerprint=own.get("fingerprint"),
        rank=rank,
        alpha=alpha,
        stored=stored,
        sizes={module: _sizes(config, module, name) for module in modules},
        peft=config,
        fields=own.get("fields", {}),
    )


def _sizes(config: dict[str, Any], module: str, name: str) -> tuple[int, float]:
    """Returns a module's rank and alpha. The first pattern counts that matches the end of its name."""

    def value(key: str, patterns_key: str) -> Any:
        patterns = (config.get(patterns_key) or {}).items() if module else ()
        names = (module, f"{module}.weight")
        matching = (n for pattern, n in patterns for each in names if re.fullmatch(rf"(.*\.)?({pattern})", each))
        return next(matching, config.get(key))

    with contextlib.suppress(AttributeError, re.error):
        rank, alpha = value("r", "rank_pattern"), value("lora_alpha", "alpha_pattern")
        if type(rank) is int and rank > 0 and isinstance(alpha, (int, float)):
            return rank, alpha * math.sqrt(rank) if config.get("use_rslora") else float(alpha)  # it divides by the root
    raise Refusal(f"{name}/{CONFIG} must give numbers for r and lora_alpha, and in any rank_pattern and alpha_pattern")


# peft wraps the experts' module once for each adapted stack, with down_proj outermost, and names no stack:
#   experts.gate_up_proj.lora_A.weight  is  experts.base_layer.lora_A.weight
#   experts.down_proj.lora_A.weight     is  experts.lora_A.weight


def _from_peft(tensor: str, target_parameters: list[str], where: str) -> str:
    wrapped, _, ending = tensor.partition(".lora_")
    module = wrapped.replace(".base_layer", "")
    if not (ending and module.endswith(".experts")):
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


def _in_transformers(name: str, body: str) -> str:
    return re.sub(r"^model\.", body, name)


def tensor_names(units: list[Unit], body: str) -> TensorNames:
    """In transformers' names, `body` stands in place of "model."."""
    trained = [unit.prefix + name for unit in units for name in unit.trained]
    renamed = {name: _in_transformers(name, body) for name in trained}
    everything = set(renamed.values())
    return TensorNames({name: [_PEFT_PREFIX + _to_peft(renamed[name], everything)] for name in trained})


def twins(units: list[Unit]) -> dict[str, str]:
    """Maps a tied embedding that trains to the head's name in the file."""
    tables = [name for name, shape in units[0].trained.items() if len(shape) == 2 and units[0].name == units[-1].name]
    return {name: f"{_PEFT_PREFIX}lm_head.weight" for name in tables[:1]}


def files(
    lora: LoRA, units: list[Unit], body: str, base: str, revision: str | None, checksum: str, fields: dict[str, Any]
) -> hub.Files:
    trained = [_in_transformers(unit.prefix + name, body) for unit in units for name in unit.trained]
    modules = [name.removesuffix(A) for name in trained if name.endswith(A)]
    # Stacks and routers are no linear modules in transformers, so peft adapts their parameters.
    parameters = {module: module for module in modules if is_expert_stack(module)}
    parameters |= {module: f"{module}.weight" for module in modules if module.endswith((".gate", ".router"))}
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": [module for module in modules if module not in parameters],
    }
    if parameters:
        config["target_parameters"] = list(parameters.values())
    for module, rank, alpha in lora.other_sizes:
        pattern = re.escape(_in_transformers(module, body)) + r"(\.weight)?"
        config.setdefault("rank_pattern", {})[pattern] = rank
        config.setdefault("alpha_pattern", {})[pattern] = alpha
    if saved := sorted({name.rpartition(".")[0] for name in trained if not name.endswith((A, B))}):
        config["modules_to_save"] = saved
    if twins(units):
        config |= {"modules_to_save": [*saved, "lm_head"], "ensure_weight_tying": True}
    own = {
        "checksum": checksum,
        "fingerprint": None if revision else fingerprint.of_model(Path(base)),
        "fields": fields,
    }
    return {CONFIG: hub.to_json(config), BASE: hub.to_json(own)}


def marked(config: dict[str, Any]) -> dict[str, Any]:
    return config | {"peft_type": _OF_A_FORK}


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
