"""Training less than all of a model: frozen tensors, and low-rank adapters (LoRA) beside frozen matrices.

An adapter is two small trained tensors, A (rank, in) and B (out, rank). `linear` adds x·Aᵀ·Bᵀ where they exist.
Beside a stack of E experts they are (E·rank, in) and (out, rank·E), as peft has them, and zoo/grouped.py applies them.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import lru_cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from layers.costs import Costs, Load
from layers.measure import Measured
from layers.notes import Notes
from layers.quantised import Packing
from layers.unit import Shapes, Unit, Weights, lowest_trained

A, B = ".lora_A.weight", ".lora_B.weight"


def linear(w: Weights, name: str, x: Tensor) -> Tensor:
    y = F.linear(x, w[f"{name}.weight"])  # given the bias too, this would be compiled again for every shape
    if name + A in w:
        y = y + F.linear(F.linear(x, w[name + A]), w[name + B])
    return y + w[f"{name}.bias"] if f"{name}.bias" in w else y


@dataclass(frozen=True)
class Tuning:
    frozen: frozenset[str] = frozenset()  # tensors, by their full names; they get no adapter either
    rank: int = 0  # with adapters, all else is frozen
    alpha: float = 0.0
    targets: tuple[str, ...] = ("*",)  # patterns for the ends of the adapted matrices' names
    published: frozenset[tuple[str, Packing]] = frozenset()  # the tensors that the files hold in MXFP4 or FP8
    packed: frozenset[tuple[str, Packing]] = frozenset()  # those of them that stay so in this run

    def applied_to(self, units: list[Unit]) -> list[Unit]:
        if not (self.frozen or self.rank or self.packed):
            return units
        packed = dict(self.packed)
        units = [_with_packed(self._tuned(unit), packed) for unit in units]
        lowest = lowest_trained(units)
        return [replace(unit, costs=partial(_costs, unit, i < lowest)) for i, unit in enumerate(units)]

    def _tuned(self, unit: Unit) -> Unit:
        frozen = frozenset(name for name in unit.shapes if unit.prefix + name in self.frozen) | unit.buffers
        if not self.rank:
            return replace(unit, frozen=frozen)
        adapters: Shapes = {}
        for matrix in adaptable(unit):
            if f"{matrix}.weight" not in frozen and any(matches(unit.prefix + matrix, t) for t in self.targets):
                n_out, n_in = unit.shapes[f"{matrix}.weight"][:: -1 if unit._is_in_out(f"{matrix}.weight") else 1]
                adapters |= {matrix + A: (self.rank, n_in), matrix + B: (n_out, self.rank)}
        for stack in _stacks(unit):
            if stack not in frozen and any(matches(unit.prefix + stack, t) for t in self.targets):
                E, n_out, n_in = unit.shapes[stack]
                n_out, n_in = (n_in, n_out) if unit.transposed else (n_out, n_in)
                adapters |= {stack + A: (E * self.rank, n_in), stack + B: (n_out, self.rank * E)}
        template = _adapted(unit.template, self.alpha / self.rank) if adapters else unit.template
        init = partial(_init, unit.init, adapters)
        return replace(unit, shapes=unit.shapes | adapters, template=template, init=init, frozen=frozenset(unit.shapes))


def _with_packed(unit: Unit, packed: dict[str, Packing]) -> Unit:
    its = {name: packed[unit.prefix + name] for name in unit.shapes if unit.prefix + name in packed}
    return replace(unit, packed=its, frozen=unit.frozen | {*its})


def adaptable(unit: Unit) -> list[str]:
    """A block's projections. Routers are none, and nor are stacks of experts."""
    if unit.projections is not None:
        return list(unit.projections)
    matrices = [name.removesuffix(".weight") for name, shape in unit.shapes.items() if len(shape) == 2]
    return [name for name in matrices if f"{name}.weight" in unit.shapes and "proj" in name.rpartition(".")[2]]


def _stacks(unit: Unit) -> list[str]:
    return [name for name, shape in unit.shapes.items() if len(shape) == 3 and _is_stack(name)]


def _is_stack(name: str) -> bool:
    return name.split(".")[-2:-1] == ["experts"]


def matches(name: str, target: str) -> bool:
    """A stack of experts is matched only by a target that has the word in it."""
    if _is_stack(name) and "experts" not in target:
        return False
    target = {"all-linear": "*", "experts": "experts.*"}.get(target, target)
    return fnmatchcase(name, target) or fnmatchcase(name, f"*.{target}")


@lru_cache(256)
def _adapted(template: Callable[..., Tensor], scale: float) -> Callable[..., Tensor]:
    """One function for all the layers that share a template, so that it is compiled once."""
    return partial(_with_scaled_adapters, template, scale, "notes" in inspect.signature(template).parameters)


def _with_scaled_adapters(
    template: Callable[..., Tensor], scale: float, takes_notes: bool, w: Weights, x: Tensor, notes: Notes | None = None
) -> Tensor:
    w = {name: scale * t if name.endswith(B) else t for name, t in w.items()}
    return template(w, x, notes=notes) if takes_notes else template(w, x)


def _init(others: Callable[..., Tensor], adapters: Shapes, name: str, n: int, generator: torch.Generator) -> Tensor:
    """As in peft. B is zero, so training starts from the base model."""
    if name not in adapters:
        return others(name, n, generator)
    bound = adapters[name][1] ** -0.5
    return torch.zeros(n) if name.endswith(B) else torch.empty(n).uniform_(-bound, bound, generator=generator)


def _costs(unit: Unit, forward_only: bool, load: Load) -> Costs:
    """The unit's own costs, with its adapters, and without the gradients of what is frozen."""
    own = replace(unit.costs, unit=unit)(load) if isinstance(unit.costs, Measured) else unit.costs(load)
    if forward_only:
        forward = ("products", "experts", "attention", "forward_scratch", "forward_traffic", "forward_launches")
        without_backward = 2 * (own.products + own.experts + own.attention)
        return Costs(**{name: getattr(own, name) for name in forward}, spared=without_backward)
    return own
