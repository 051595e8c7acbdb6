"""Low-rank adapters (LoRA) beside frozen matrices.

An adapter is two small trained tensors, A (rank, in) and B (out, rank). `linear` adds x·Aᵀ·Bᵀ where they exist.
Beside a stack of E experts they are (E·rank, in) and (out, rank·E), as in peft, and layers/grouped.py applies them.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from layers.notes import Notes
from layers.unit import Shapes, Template, Unit, Weights, bound

A, B = ".lora_A.weight", ".lora_B.weight"
# peft refuses adapters on these modules of these model types, or loses them as it loads.
NOT_IN_PEFT = dict.fromkeys(("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"), "out_proj")
NOT_IN_PEFT["laguna"] = "shared_experts"
_IN_STACK = {"gate_up_proj": ("gate_proj", "up_proj"), "up_proj": ("up_proj",), "down_proj": ("down_proj",)}


class LoRA(NamedTuple):
    rank: int
    alpha: float
    targets: tuple[str, ...] = ("*",)  # patterns for the ends of the adapted matrices' names
    saved: tuple[str, ...] = ()  # full names of the tensors that train in full beside the adapters
    other_sizes: tuple[tuple[str, int, float], ...] = ()  # modules that have a rank and an alpha of their own

    def sizes_of(self, module: str) -> tuple[int, float]:
        others = {name: (rank, alpha) for name, rank, alpha in self.other_sizes}
        return others.get(module, (self.rank, self.alpha))


def linear(w: Weights, name: str, x: Tensor) -> Tensor:
    y = F.linear(x, w[f"{name}.weight"])  # given the bias too, this would be compiled again for every shape
    if name + A in w:
        y = y + F.linear(F.linear(x, w[name + A]), w[name + B])
    return y + w[f"{name}.bias"] if f"{name}.bias" in w else y


def with_adapters(unit: Unit, lora: LoRA) -> Unit:
    """Freezes the unit, and gives an adapter to each targeted matrix that was not frozen already."""
    saved = {name for name in unit.trained if unit.prefix + name in lora.saved}
    usual = [f"{module}.weight" for module in projections(unit)] + expert_stacks(unit)
    # An adapter from elsewhere may be on a matrix that no pattern would reach, such as a router.
    matrices = [name for name, shape in unit.shapes.items() if unit.prefix and len(shape) == 2]
    named = [name for name in matrices if unit.prefix + name.removesuffix(".weight") in lora.targets]
    adapters: Shapes = {}
    scales = []
    for name in dict.fromkeys(usual + named):
        module = name.removesuffix(".weight")
        if name not in unit.frozen | saved and any(matches(unit.prefix + module, target) for target in lora.targets):
            *experts, n_out, n_in = unit.shapes[name]
            if unit.is_transposed(name):
                n_out, n_in = n_in, n_out
            rank, alpha = lora.sizes_of(unit.prefix + module)
            all_ranks = rank * math.prod(experts)
            adapters |= {module + A: (all_ranks, n_in), module + B: (n_out, all_ranks)}
            scales.append((module + B, alpha / rank))
    template = bound(_with_scaled_adapters, unit.template, tuple(scales)) if adapters else unit.template
    init = partial(_init, unit.init, adapters)
    frozen = frozenset(unit.shapes.keys() - saved)
    return replace(unit, shapes=unit.shapes | adapters, template=template, init=init, frozen=frozen)


def projections(unit: Unit) -> list[str]:
    """Lists a block's linear modules, which leaves out routers and stacks of experts."""
    if unit.projections is not None:
        return list(unit.projections)
    matrices = [name.removesuffix(".weight") for name, shape in unit.shapes.items() if len(shape) == 2]
    return [name for name in matrices if f"{name}.weight" in unit.shapes and "proj" in name.rpartition(".")[2]]


def expert_stacks(unit: Unit) -> list[str]:
    return [name for name, shape in unit.shapes.items() if len(shape) == 3 and is_expert_stack(name)]


def is_expert_stack(name: str) -> bool:
    return name.split(".")[-2:-1] == ["experts"]


def matches(name: str, target: str) -> bool:
    """A stack of experts is matched by a target that has the word "experts" in it, or by a plain projection's name."""
    if is_expert_stack(name) and "experts" not in target:
        return target in _IN_STACK.get(name.rpartition(".")[2], ())
    target = {"all-linear": "*", "experts": "experts.*"}.get(target, target)
    return fnmatchcase(name, target) or fnmatchcase(name, f"*.{target}")


def _with_scaled_adapters(template: Template, scales: tuple, w: Weights, x: Tensor, notes: Notes) -> Tensor:
    return template(w | {name: scale * w[name] for name, scale in scales}, x, notes)


def _init(base_init: Callable[..., Tensor], adapters: Shapes, name: str, n: int, generator: torch.Generator) -> Tensor:
    """As in peft, B starts at zero, so training starts from the base model."""
    if name not in adapters:
        return base_init(name, n, generator)
    limit = adapters[name][1] ** -0.5
    return torch.zeros(n) if name.endswith(B) else torch.empty(n).uniform_(-limit, limit, generator=generator)
