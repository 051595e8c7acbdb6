"""Token-wise work on a long context, a tile of positions at a time, so that only one tile's activations exist."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import get_device_states, set_device_states

_TokenWise = Callable[..., tuple[Tensor, ...]]
_each: Callable[[range], Iterator[int]] = iter  # of a row's tiles; measuring costs needs only two


def tiled(f: _TokenWise, tile: int, w: dict[str, Tensor], *xs: Tensor) -> tuple[Tensor, ...]:
    """`f(w, *xs)`, for an f that treats each position (dimension 1) on its own. With `tile=0`, just that call."""
    if not tile:
        return f(w, *xs)
    tensors = (*w.values(), *xs)
    return _Tiled.apply(f, tile, list(w), _Saved.apply(*tensors), *tensors)


def _cuts(x: Tensor, tile: int) -> Iterator[tuple[slice, slice]]:
    length = max(1, tile // x.size(0))
    return ((slice(None), slice(start, start + length)) for start in _each(range(0, x.size(1), length)))


class _Saved(torch.autograd.Function):
    """Saves the inputs ahead of the work. So a recompute that wants nothing later can stop here, and skip that work."""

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
    def forward(
        ctx: Any, f: _TokenWise, tile: int, names: list[str], saved: Tensor, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        w, xs = dict(zip(names, tensors)), tensors[len(names) :]
        ctx.call, ctx.random = (f, tile, names), (torch.get_rng_state(), get_device_states(xs[0]))
        ctx.saver = saved.grad_fn
        ctx.set_materialize_grads(False)
        outputs: list[Tensor] = []
        for cut in _cuts(xs[0], tile):
            ys = f(w, *(x[cut] for x in xs))
            outputs = outputs or [y.new_empty(*xs[0].shape[:2], *y.shape[2:]) for y in ys]
            for output, y in zip(outputs, ys):
                output[cut] = y
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *dys: Tensor) -> tuple[Tensor | None, ...]:
        (f, tile, names), (cpu_random, (devices, device_random)) = ctx.call, ctx.random
        tensors, n = ctx.saver.saved_tensors, len(names)
        sums: dict[int, Tensor] = {}
        with torch.random.fork_rng(devices), torch.enable_grad():
            torch.set_rng_state(cpu_random)  # the same tiles in the same order draw the same dropout masks
            set_device_states(devices, device_random)
            for cut in _cuts(tensors[n], tile):
                leaves = [(t if i < n else t[cut]).detach() for i, t in enumerate(tensors)]
                for leaf, needed in zip(leaves, ctx.needs_input_grad[4:]):
                    leaf.requires_grad_(needed)
                pairs = zip(f(dict(zip(names, leaves)), *leaves[n:]), dys)
                sloped = [(y, dy[cut]) for y, dy in pairs if y.requires_grad and dy is not None]
                torch.autograd.backward([y for y, _ in sloped], [dy for _, dy in sloped])
                del pairs, sloped
                for i, leaf in enumerate(leaves):
                    if leaf.grad is not None:
                        if i not in sums:
                            sums[i] = torch.zeros_like(tensors[i], dtype=torch.float32 if i < n else None)
                        (sums[i] if i < n else sums[i][cut]).add_(leaf.grad)
        return None, None, None, None, *(sums.get(i) for i in range(len(tensors)))
