"""Runs one template: forward, or forward again and backward, compiled or not, with the same random numbers."""

import hashlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from model import Unit, Weights

_Template = Callable[..., Tensor]


def seed_of(*key: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=7).digest(), "little")


def reseed(device: torch.device, *key: object) -> None:
    """Make the next random numbers on `device` a function of `key` alone."""
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    generator.manual_seed(seed_of(*key))


def _apply(template: _Template, w: Weights, *inputs: Tensor) -> Tensor:
    return template(w, *inputs)


def _pull_back(template: _Template, w: Weights, sums: Weights, dy: Tensor, x: Tensor, *rest: Tensor) -> Any:
    """Recompute and backward as one graph, from which the compiler drops what only the output needed."""
    y, pull = torch.func.vjp(lambda w, x: template(w, x, *rest), w, x)[:2]
    dw, dx = pull(dy)
    for name in w:
        sums[name].add_(dw[name])
    return dx, y if y.ndim == 0 else None


class _SkipProduct(TorchDispatchMode):
    """Leaves out the `skip`-th matrix product, and notes how many had run when autograd last saved a tensor."""

    def __init__(self, skip: int) -> None:
        super().__init__()
        self.skip, self.products, self.needed = skip, 0, 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            self.products += 1
            if self.products == self.skip:
                return args[-1].new_zeros(args[-2].size(0), args[-1].size(1))
        return op(*args, **(kwargs or {}))

    def save(self, tensor: Tensor) -> Tensor:
        self.needed = self.products
        return tensor.detach()


class Runner:
    """`ragged` says that the micro-batches differ in shape, so that one compiled graph must serve them all."""

    def __init__(self, compile: bool = False, ragged: bool = False) -> None:
        self._compile, self._ragged = compile, ragged
        self._spare: dict[tuple, int] = {}  # the product that backward did not need, for each kind of unit
        if compile:
            from engine import compiler  # Inductor takes seconds to import

            options = compiler.options(ragged)
            self._apply = torch.compile(_apply, fullgraph=True, dynamic=False, options=options)
            self._pull_back = torch.compile(_pull_back, fullgraph=True, dynamic=False, options=options)

    @torch.no_grad()
    def forward(self, unit: Unit, w: Weights, *inputs: Tensor) -> Tensor:
        if self._compile and unit.compilable:
            return self._apply(unit.template, w, *self._loosen(*inputs))
        return unit.template(w, *inputs)

    def backward(self, unit: Unit, w: Weights, sums: Weights, dy: Tensor, key: tuple, x: Tensor, *rest: Tensor) -> Any:
        """Add the weights' gradients to `sums`. Returns x's gradient, and the output if that is a loss."""
        reseed(x.device, *key)
        if self._compile and unit.compilable:
            with torch.no_grad():
                return self._pull_back(unit.template, w, sums, *self._loosen(dy, x, *rest))
        w = {name: t.detach().requires_grad_() for name, t in w.items()}  # each view is a leaf of its own
        x = x.detach().requires_grad_(x.is_floating_point())
        mode = _SkipProduct(self._spare.get(kind := (unit.template, *w), 0))
        with torch.enable_grad(), mode, torch.autograd.graph.saved_tensors_hooks(mode.save, lambda t: t):
            y = unit.template(w, x, *rest)
        self._spare[kind] = mode.products if mode.needed < mode.products and y.ndim else 0
        if 0 < mode.skip <= mode.needed:  # this call went another way than the last, and did need that product
            del self._spare[kind], y
            return self.backward(unit, w, sums, dy, key, x, *rest)

        def collect(total: Tensor, leaf: Tensor) -> None:  # at once, so that one weight's gradient exists at a time
            total += leaf.grad  # type: ignore[arg-type]
            leaf.grad = None

        for name, leaf in w.items():
            leaf.register_post_accumulate_grad_hook(partial(collect, sums[name]))
        with torch.autograd.set_multithreading_enabled(False):
            y.backward(dy)
        return x.grad, y.detach() if y.ndim == 0 else None

    def _loosen(self, *tensors: Tensor) -> list[Tensor]:
        """Tell the compiler which sizes will change: all but the width."""
        fresh = [t.detach() for t in tensors]  # not views, whose bases the compiler would specialise on
        for t in fresh if self._ragged else ():
            for dim in range(t.ndim - t.is_floating_point()):
                torch._dynamo.maybe_mark_dynamic(t, dim)
        return fresh
