"""Causal attention, with what torch's own function has no place for: a window, sinks, packed rows, a cached output.

For those, the kernel's forward and backward are called apart, with the output and its log-sum-exp between them.
No mask or table of scores ever grows with the square of the length.

B sequences, T positions, H query heads, G key heads, D head size.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layers import kernels
from layers.bounds import Bounds
from layers.notes import Notes


def attend(
    q: Tensor, k: Tensor, v: Tensor, window: int = 0, sinks: Tensor | None = None, notes: Notes | None = None
) -> Tensor:
    """Takes q as (B, T, H, D), and k and v as (B, T, G, D). Returns (B, T, H·D).

    With a `window`, a query sees that many keys, its own included. A sink is one more logit for a head, with no value.
    The `notes` say where packed sequences begin.
    """
    window = notes.keys_seen(window) if notes else window
    if notes is not None and notes.tiled:
        return _attend_long(q, k, v, window, sinks, notes)
    has_flash = q.dtype == torch.bfloat16 and q.size(3) <= kernels.WIDEST_FLASH_HEAD
    bounds = notes.bounds if notes else None
    if window or bounds or sinks is not None or (kernels.dynamic_shapes and q.is_cuda and has_flash):
        reach = _reach(window, bounds)
        return _Attended.apply(q, k, v, sinks, *_forward(q, k, v, sinks, reach), *reach).flatten(2)
    group = q.size(2) // k.size(2)
    if group > 1 and q.is_cuda and not has_flash:  # CUDA's other fused kernel cannot share keys
        k, v = k.repeat_interleave(group, dim=2), v.repeat_interleave(group, dim=2)
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    y = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=q.size(1) != k.size(1))
    return y.transpose(1, 2).flatten(2)


def _attend_long(q: Tensor, k: Tensor, v: Tensor, window: int, sinks: Tensor | None, notes: Notes) -> Tensor:
    """One key head at a time keeps the kernel's operands under 2^31 elements.

    Attention is then nearly all the work, so its output is cached where there is room.
    """
    n = k.size(2)
    reach = _reach(window, notes.bounds)
    outputs = []
    for i, qkv in enumerate(zip(q.chunk(n, 2), k.chunk(n, 2), v.chunk(n, 2))):
        head_sinks = None if sinks is None else sinks.chunk(n)[i]
        forward = partial(_forward, *qkv, head_sinks, reach)
        result = notes.remember(f"attention {i}", forward) if notes.cache_attention and not window else forward()
        outputs.append(_Attended.apply(*qkv, head_sinks, *result, *reach))
    return torch.cat(outputs, dim=2).flatten(2)


def _reach(window: int, bounds: Bounds | None) -> tuple:
    """Returns the kernels' last arguments, which say what keys a query sees."""
    return (window, bounds.starts, bounds.starts_on_host) if bounds else (window, None, None)


def _forward(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, reach: tuple) -> tuple[Tensor, Tensor]:
    """Returns the output (B, T, H, D) and the log-sum-exp (B, H, T), with no gradient."""
    out, lse = kernels.attention(q.detach(), k.detach(), v.detach(), *reach)
    if sinks is None:
        return out, lse
    with_sink = torch.logaddexp(lse, sinks.detach().to(lse.dtype)[:, None])
    return (out * (lse - with_sink).exp().mT[..., None]).to(out.dtype), with_sink


class _Attended(torch.autograd.Function):
    """Gives an output that is already known its gradients.

    The kernel's backward is exact for sinks too, if its output and log-sum-exp include them. Scaling the kernel's
    output under autograd would not be, as the log-sum-exp has no gradient.
    """

    @staticmethod
    def forward(
        q: Tensor, k: Tensor, v: Tensor, sinks: Any, out: Tensor, lse: Tensor, window: int, starts: Any, on_host: Any
    ) -> Tensor:
        return out.view_as(out)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        ctx.window = inputs[6]
        ctx.save_for_backward(*inputs[:6], *inputs[7:])

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        q, k, v, sinks, out, lse, *starts = ctx.saved_tensors
        dq, dk, dv = kernels.attention_backward(*(t.detach() for t in (dy, q, k, v, out, lse)), ctx.window, *starts)
        d_sinks = None
        if sinks is not None:
            sink_probs = (sinks.to(lse.dtype)[:, None] - lse).exp()  # (B, H, T)
            d_sinks = -(sink_probs * (dy.to(lse.dtype) * out).sum(-1).mT).sum((0, 2)).to(sinks.dtype)
        return dq, dk, dv, d_sinks, None, None, None, None, None
