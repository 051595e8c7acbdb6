"""Causal attention's forward and backward as two operators, on the fastest kernel that takes the case.

q, the output and their gradients are (B, T, H, D); k and v are (B, T, G, D); the log-sum-exp is (B, H, T).
If a row is packed, `starts` has where its sequences begin, and `on_host` has the same in host memory.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

aten = torch.ops.aten
_SCORES = 1 << 26  # the portable kernel holds at most this many scores at a time
WIDEST_FLASH_HEAD = 256

# cuDNN builds a graph for each new shape, which takes far longer than running it. So where shapes vary, it gets one
# sequence at a time, padded to one of a few lengths. In shorter ones the copies would cost more than it gains.
dynamic_shapes = False
CUDNN_FROM_LENGTH = 2048
_CUDNN_MULTIPLE = 256


def _kernel(q: Tensor, k: Tensor, v: Tensor, window: int) -> str:
    windowed = 0 < window < q.size(1)
    if not q.is_cuda:
        return "portable" if windowed else "cpu"
    if q.dtype == torch.float32 or q.size(3) > WIDEST_FLASH_HEAD:
        return "portable"
    if windowed or (dynamic_shapes and q.size(1) < CUDNN_FROM_LENGTH):
        return "flash"
    with torch.enable_grad():  # cuDNN's backward takes fewer head sizes than its forward
        q, k, v = (t.detach().requires_grad_() for t in _heads_first(q, k, v))
        choice = torch._fused_sdp_choice(q, k, v, is_causal=True, enable_gqa=True)
    return "cudnn" if choice == SDPBackend.CUDNN_ATTENTION.value else "flash"


def _cudnn(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    out, lse, *_ = aten._scaled_dot_product_cudnn_attention(*_heads_first(q, k, v), None, True, is_causal=True)
    return [out.transpose(1, 2), lse.flatten(2).mT]  # the log-sum-exp as (B, T, H)


def _cudnn_backward(dy: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor) -> list[Tensor]:
    T = q.size(1)
    seed = q.new_empty((), dtype=torch.int64)
    unused = (seed, seed, None, None, None)  # for dropout, a bias, and sequences of varied length
    inputs = (*_heads_first(dy, q, k, v, out), lse.mT.contiguous()[..., None])
    return _heads_first(*aten._scaled_dot_product_cudnn_attention_backward(*inputs, *unused, T, T, 0.0, True))


def _in_few_shapes(kernel: Callable[..., list[Tensor]], *inputs: Tensor) -> list[Tensor]:
    """Runs `kernel` on (B, T, ...) tensors. Causal attention keeps the padding from every real position."""
    if not dynamic_shapes:
        return kernel(*inputs)
    B, T = inputs[0].shape[:2]
    results: list[Tensor] = []
    for i in range(B):
        padded = [F.pad(t[i], (0, 0) * (t.ndim - 2) + (0, -T % _CUDNN_MULTIPLE))[None] for t in inputs]
        outputs = kernel(*padded)
        results = results or [output.new_empty(B, T, *output.shape[2:]) for output in outputs]
        for result, output in zip(results, outputs):
            result[i] = output[0, :T]
    return results


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    return [t.transpose(1, 2) for t in tensors]


def _flash_window(window: int) -> dict[str, int]:
    return {"window_size_left": window - 1, "window_size_right": 0} if window else {}


def _calls(
    q: Tensor, k: Tensor, v: Tensor, window: int, starts: Any, on_host: Any
) -> Iterator[tuple[slice, str, tuple]]:
    """Yields the positions that each call takes, its kernel, and flash's arguments for them.

    Flash takes many sequences at once. The longest come first, and those that suit another kernel go to it alone.
    """
    edges = [0, q.size(1)] if on_host is None else on_host.tolist()
    for i, (start, end) in enumerate(pairwise(edges)):
        kernel = _kernel(q[:, start:end], k[:, start:end], v[:, start:end], window)
        if kernel == "flash" and on_host is not None:
            rest = starts[i:] - start
            longest = max(2, *(b - a for a, b in pairwise(edges[i:])))  # at 1, flash takes a path for decoding
            yield slice(start, None), "packed flash", (rest, rest, longest, longest)
            return
        yield slice(start, end), kernel, (None, None, end - start, end - start)


def _joined(pieces: tuple[Tensor, ...], dim: int = 1) -> Tensor:
    return (torch.cat(pieces, dim) if len(pieces) > 1 else pieces[0]).contiguous()


@torch.library.custom_op("nanomega::attention", mutates_args=())
def attention(
    q: Tensor, k: Tensor, v: Tensor, window: int, starts: Tensor | None, on_host: Tensor | None
) -> tuple[Tensor, Tensor]:
    q, k, v = (t.contiguous() for t in (q, k, v))
    calls = _calls(q, k, v, window, starts, on_host)
    outs, lses = zip(*(_forward(q[:, cut], k[:, cut], v[:, cut], window, *call) for cut, *call in calls))
    return _joined(outs), _joined(lses, dim=2)


def _forward(q: Tensor, k: Tensor, v: Tensor, window: int, kernel: Any, lengths: Any) -> tuple[Tensor, Tensor]:
    flash = partial(aten._flash_attention_forward, **_flash_window(window))
    match kernel:
        case "cpu":
            out, lse = aten._scaled_dot_product_flash_attention_for_cpu(*_heads_first(q, k, v), is_causal=True)
            return out.transpose(1, 2), lse
        case "cudnn":
            out, lse = _in_few_shapes(_cudnn, q, k, v)
            return out, lse.mT
        case "flash":
            return flash(q, k, v, *lengths, 0.0, True, False)[:2]
        case "packed flash":
            out, lse, *_ = flash(q[0], k[0], v[0], *lengths, 0.0, True, False)
            return out[None], lse[None]
    return _portable(q, k, v, window)


@torch.library.custom_op("nanomega::attention_backward", mutates_args=())
def attention_backward(
    dy: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    window: int,
    starts: Tensor | None,
    on_host: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    dy, q, k, v, out = (t.contiguous() for t in (dy, q, k, v, out))
    gradients = [
        _backward([t[:, cut] for t in (dy, q, k, v, out)], lse[..., cut].contiguous(), window, kernel, lengths)
        for cut, kernel, lengths in _calls(q, k, v, window, starts, on_host)
    ]
    dq, dk, dv = map(_joined, zip(*gradients))
    return dq, dk, dv


def _backward(inputs: list[Tensor], lse: Tensor, window: int, kernel: str, lengths: tuple) -> list[Tensor]:
    dy, q, k, v, out = inputs
    seeds = (q.new_empty(2, dtype=torch.uint64), q.new_empty((), dtype=torch.uint64))  # for dropout
    flash = partial(aten._flash_attention_backward, **_flash_window(window))
    match kernel:
        case "cpu":
            backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
            return _heads_first(*backward(*_heads_first(*inputs), lse, 0.0, True))
        case "cudnn":
            return _in_few_shapes(_cudnn_backward, *inputs, lse.mT)
        case "flash":
            return flash(*inputs, lse, *lengths, 0.0, True, *seeds)
        case "packed flash":
            return [t[None] for t in flash(*(t[0] for t in inputs), lse[0], *lengths, 0.0, True, *seeds)]
    return _portable_backward(dy, q, k, v, out, lse, window)


@attention.register_fake
def _(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    B, T, H = q.shape[:3]
    return q.new_empty(q.shape), q.new_empty((B, H, T), dtype=_at_least_fp32(q))


@attention_backward.register_fake
def _(dy: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _at_least_fp32(t: Tensor) -> torch.dtype:
    return torch.promote_types(t.dtype, torch.float32)


def _grouped(t: Tensor, groups: int, cut: slice) -> Tensor:  # (B, T, H, D) -> (B, G, H/G, t, D)
    return t[:, cut].transpose(1, 2).unflatten(1, (groups, -1)).to(_at_least_fp32(t))


def _ungrouped(t: Tensor) -> Tensor:  # (B, G, H/G, t, D) -> (B, t, H, D)
    return t.flatten(1, 2).transpose(1, 2)


def _strips(q: Tensor, k: Tensor, window: int) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yields a few queries at a time, the keys that they see, and their masked scores (B, G, H/G, queries, keys)."""
    B, T, H, D = q.shape
    reach = min(window or T, T)
    height = max(1, min(128, _SCORES // (B * H * reach)))
    positions = torch.arange(T, device=q.device)
    for start in range(0, T, height):
        queries = slice(start, start + height)
        keys = slice(max(0, start - reach + 1), start + height)
        scores = _grouped(q, k.size(2), queries) @ _grouped(k, k.size(2), keys).mT * D**-0.5
        distance = positions[queries, None] - positions[keys]
        yield queries, keys, scores.masked_fill_((distance < 0) | (distance >= reach), -torch.inf)


def _portable(q: Tensor, k: Tensor, v: Tensor, window: int) -> tuple[Tensor, Tensor]:
    out, lses = torch.empty_like(q), []
    for queries, keys, scores in _strips(q, k, window):
        out[:, queries] = _ungrouped(scores.softmax(-1) @ _grouped(v, k.size(2), keys))
        lses.append(scores.logsumexp(-1).flatten(1, 2))
    return out, torch.cat(lses, dim=2)


def _portable_backward(
    dy: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, window: int
) -> list[Tensor]:
    G = k.size(2)
    dq, dk, dv = (torch.zeros_like(t, dtype=_at_least_fp32(t)) for t in (q, k, v))
    for queries, keys, scores in _strips(q, k, window):
        probs = (scores - lse[:, :, queries, None].unflatten(1, (G, -1))).exp()
        d_out = _grouped(dy, G, queries)
        mean = (d_out * _grouped(out, G, queries)).sum(-1, keepdim=True)
        d_scores = probs * (d_out @ _grouped(v, G, keys).mT - mean) * q.size(3) ** -0.5
        dq[:, queries] = _ungrouped(d_scores @ _grouped(k, G, keys))
        dk[:, keys] += (d_scores.mT @ _grouped(q, G, queries)).sum(2).transpose(1, 2)
        dv[:, keys] += (probs.mT @ d_out).sum(2).transpose(1, 2)
    return [t.to(q.dtype) for t in (dq, dk, dv)]
