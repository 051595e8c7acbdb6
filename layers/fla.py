"""The gated delta rule on fla-core's fused kernels, with the arguments of layers/delta.py.

The package's public function can be neither compiled nor put under `vjp`, so its two halves are operators here.
"""

from functools import cache
from importlib import metadata
from typing import Any

import torch
from torch import Tensor

from layers.bounds import CHUNK, Bounds

_WIDEST_KEY = 256


@cache
def obstacle(key_size: int, dtype: torch.dtype) -> str | None:
    """Says why fla-core cannot run on the GPU. A machine without one plans for another, which is taken to have it."""
    if dtype != torch.bfloat16 or key_size > _WIDEST_KEY:
        return f"fla-core needs bfloat16, and keys of at most {_WIDEST_KEY}"
    if not torch.cuda.is_available():
        return None
    if _version("fla-core")[:2] != ("0", "6") or not _version("triton"):
        return "fla-core 0.6 or Triton is not installed"
    if torch.cuda.get_device_capability()[0] == 9 and tuple(map(int, _version("triton"))) < (3, 7, 1):
        return "fla-core needs Triton 3.7.1 on this GPU, which comes with torch 2.13"
    return None


def _version(package: str) -> tuple[str, ...]:
    installed = next(iter(metadata.distributions(name=package)), None)
    return tuple(installed.version.partition("+")[0].split(".")[:3]) if installed else ()


def gated_delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, bounds: Bounds | None = None) -> Tensor:
    return _Fused.apply(q, k, v, g, beta, *((bounds.starts, bounds.chunks) if bounds else (None, None)))[0]


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, starts: Any, chunks: Any) -> tuple:
        return _forward(q, k, v, g, beta, starts, chunks)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: tuple) -> None:
        q, k, v, _, beta, starts, chunks = inputs
        _, summed_g, solved = output
        ctx.mark_non_differentiable(summed_g, solved)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(q, k, v, summed_g, beta, solved, starts, chunks)

    @staticmethod
    def backward(ctx: Any, dy: Tensor, *_: Any) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        *saved, starts, chunks = ctx.saved_tensors
        return *_backward([t.detach() for t in (*saved, dy)], starts, chunks), None, None


def _packing(starts: Tensor | None, chunks: Tensor | None) -> dict[str, Tensor | None]:
    return {} if chunks is None else {"cu_seqlens": starts, "chunk_indices": chunks.view(-1, 2)}


@torch.library.custom_op("nanomega::fla", mutates_args=())
def _forward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, starts: Tensor | None, chunks: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the output, g summed within each chunk, and the chunks' solved triangular systems."""
    from fla.ops.gated_delta_rule.chunk_fwd import chunk_gated_delta_rule_fwd

    inputs = [t.contiguous() for t in (q, k, v, g, beta)]
    summed_g, y, solved, *_ = chunk_gated_delta_rule_fwd(*inputs, 1.0, None, False, **_packing(starts, chunks))
    return y.contiguous(), summed_g.contiguous(), solved.contiguous()


@torch.library.custom_op("nanomega::fla_backward", mutates_args=())
def _backward(tensors: list[Tensor], starts: Tensor | None, chunks: Tensor | None) -> list[Tensor]:
    from fla.ops.gated_delta_rule.chunk_bwd import chunk_gated_delta_rule_bwd

    *saved, dy = (t.contiguous() for t in tensors)
    dq, dk, dv, d_beta, dg, *_ = chunk_gated_delta_rule_bwd(*saved, 1.0, None, dy, None, **_packing(starts, chunks))
    return [gradient.to(like.dtype).contiguous() for gradient, like in zip((dq, dk, dv, dg, d_beta), saved)]


@_forward.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, g: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return v.new_empty(v.shape), g.new_empty(g.shape), k.new_empty(*g.shape, CHUNK)


_backward.register_fake(lambda tensors, *_: [t.new_empty(t.shape) for t in tensors[:5]])
