"""Does token-wise work on a long sequence a tile of positions at a time, so that only one tile's activations exist."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import get_device_states, set_device_states

_TokenWise = Callable[..., tuple[Tensor, ...]]


class Cuts(NamedTuple):
    """Cuts (B, T, ...) tensors into tiles. Measuring a template's costs visits only some of them."""

    starts: range
    visit: Callable[[range], Iterable[int]] = iter

    def slices(self) -> Iterator[tuple[slice, slice]]:
        return ((slice(None), slice(start, start + self.starts.step)) for start in self.visit(self.starts))


def tiled(function: _TokenWise, cuts: Cuts, w: dict[str, Tensor], *xs: Tensor) -> tuple[Tensor, ...]:
    """Computes `function(w, *xs)`, for a function that treats each position on its own."""
    tensors = (*w.values(), *xs)
    return _Tiled.apply(function, cuts, list(w), _Saved.apply(*tensors), *tensors)


class _Saved(torch.autograd.Function):
    """Saves the inputs ahead of the work, so that a recompute that needs nothing later can stop here."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        return tensors[-1].new_empty(0, dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


class _Tiled(torch.autograd.Function):
    """Keeps only the inputs. Backward recomputes each tile, and sums the weights' gradients in fp32."""

    @staticmethod
    def forward(ctx: Any, function: _TokenWise, cuts: Cuts, names: list[str], saved: Tensor, *tensors: Tensor) -> Any:
        w = dict(zip(names, tensors))
        xs = tensors[len(names) :]
        ctx.call = function, cuts, names
        ctx.random_states = torch.get_rng_state(), get_device_states(xs[0])
        ctx.saver = saved.grad_fn
        ctx.set_materialize_grads(False)
        outputs: list[Tensor] = []
        for cut in cuts.slices():
            ys = function(w, *(x[cut] for x in xs))
            outputs = outputs or [y.new_empty(*xs[0].shape[:2], *y.shape[2:]) for y in ys]
            for output, y in zip(outputs, ys):
                output[cut] = y
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *dys: Tensor) -> tuple[Tensor | None, ...]:
        function, cuts, names = ctx.call
        cpu_state, (devices, device_states) = ctx.random_states
        tensors = ctx.saver.saved_tensors
        n = len(names)  # the first n tensors are weights, and the rest are cut into tiles
        sums: dict[int, Tensor] = {}
        with torch.random.fork_rng(devices), torch.enable_grad():
            torch.set_rng_state(cpu_state)  # the same tiles in the same order draw the same dropout masks
            set_device_states(devices, device_states)
            for cut in cuts.slices():
                leaves = [(t if i < n else t[cut]).detach() for i, t in enumerate(tensors)]
                for leaf, needed in zip(leaves, ctx.needs_input_grad[4:]):
                    leaf.requires_grad_(needed)
                ys = function(dict(zip(names, leaves)), *leaves[n:])
                used = [i for i, y in enumerate(ys) if y.requires_grad and dys[i] is not None]
                torch.autograd.backward([ys[i] for i in used], [dys[i][cut] for i in used])
                del ys
                for i, leaf in enumerate(leaves):
                    if leaf.grad is not None:
                        if i not in sums:
                            sums[i] = torch.zeros_like(tensors[i], dtype=torch.float32 if i < n else None)
                        (sums[i] if i < n else sums[i][cut]).add_(leaf.grad)
        return None, None, None, None, *(sums.get(i) for i in range(len(tensors)))
