"""The gated delta rule, a chunk of tokens at a time. For each head and token it is:

    S = exp(g) S                    the state, (Dk, Dv), decays
    S = S + k (beta (v - k S))      and moves its answer to k towards v
    o = q S

Within a chunk, one triangular system gives all the tokens' corrections at once. Only the state goes from chunk to
chunk, in a loop that the compiler does not see, so compiling takes no longer for longer sequences. Matmuls take the
inputs' dtype; decays, the triangular system and the state that is carried are fp32 at least.

B sequences, T positions, G key heads, R value heads for each of those, N chunks in the batch, L tokens in a chunk.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layers.bounds import CHUNK, Bounds


def gated_delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, bounds: Bounds | None = None) -> Tensor:
    """q and k are (B, T, G, Dk), v and the result (B, T, G·R, Dv), and g and beta (B, T, G·R)."""
    B, T, G, _ = k.shape
    n_chunks = (T + CHUNK - 1) // CHUNK
    if torch.compiler.is_compiling():
        # A packed row that needs no padding would get a graph of its own, and so would a single chunk.
        n_chunks = T // CHUNK + 1 if bounds else n_chunks
        n_chunks = max(2, n_chunks)
    dtype = v.dtype
    q, k, v = (_chunks(t, G, n_chunks) for t in (q, k, v))  # (G, 1 or R, N, L, D)
    g, beta = (_chunks(t[..., None], G, n_chunks) for t in (g, beta))  # (G, R, N, L, 1)
    from_state, between = _decays(g, _chunks(bounds.positions[..., None, None], 1, n_chunks) if bounds else None)

    # What each token writes is `values - reads @ S`, for the state S that its chunk begins with.
    solved = _Inverse.apply((beta * (k @ k.mT) * between).tril(-1))
    values = (solved * beta.mT).to(dtype) @ v
    reads = (solved * (beta * from_state).mT).to(dtype) @ k
    keys = (k * between[..., -1, :, None]).to(dtype)
    states, written = _Scan.apply(values, reads, keys, from_state[..., -1:, :], n_chunks)

    y = (q * from_state).to(dtype) @ states + ((q @ k.mT) * between).to(dtype) @ written
    return y.permute(2, 3, 0, 1, 4).reshape(B, n_chunks * CHUNK, -1, y.size(-1)).narrow(1, 0, T)


def _chunks(t: Tensor, groups: int, n_chunks: int) -> Tensor:  # (B, T, G·R, D) -> (G, R, N, L, D)
    t = F.pad(t, (0, 0, 0, 0, 0, n_chunks * CHUNK - t.size(1)))  # padding on the right changes nothing before it
    return t.reshape(-1, CHUNK, groups, t.size(2) // groups, t.size(3)).permute(2, 3, 0, 1, 4).contiguous()


def _decays(g: Tensor, positions: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns how much is left at each token of its chunk's first state, and of what each earlier token wrote.

    Above the diagonal the exponential would overflow, and on it two equal gradients would cancel but for their
    rounding. In a packed row, nothing at all is left of another sequence.
    """
    if positions is None:
        logs = g.cumsum(-2)
        return logs.exp(), (logs - logs.mT).tril(-1).exp().tril()
    in_chunk = torch.arange(CHUNK, device=g.device)[:, None]
    distance = in_chunk - in_chunk.T
    seen = (distance >= 0) & (distance <= positions)
    logs = (g.mT * seen).sum(-1, keepdim=True)
    return logs.exp() * (positions > in_chunk), ((logs - logs.mT) * seen).tril(-1).exp() * seen


class _Inverse(torch.autograd.Function):
    """Inverts I + a, where a is zero from the diagonal up."""

    @staticmethod
    def forward(a: Tensor) -> Tensor:
        return _inverse(a)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:  # type: ignore[override]
        (inverse,) = ctx.saved_tensors
        return -(inverse.mT @ dy @ inverse.mT)


class _Scan(torch.autograd.Function):
    """Gives the state that each chunk begins with, and what its tokens write. Only the loop's gradient is a loop."""

    @staticmethod
    def forward(values: Tensor, reads: Tensor, keys: Tensor, decay: Tensor, n_chunks: int) -> tuple[Tensor, Tensor]:
        return _scan(values, reads, keys, decay, n_chunks)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
        ctx.n_chunks = inputs[4]
        ctx.save_for_backward(*inputs[1:4], *output)

    @staticmethod
    def backward(ctx: Any, d_states: Tensor, d_written: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        reads, keys, decay, states, written = (t.detach() for t in ctx.saved_tensors)
        d_ends, d_written = _scan_back(d_states.detach(), d_written.detach(), reads, keys, decay, ctx.n_chunks)
        d_decay = (states.to(decay.dtype) * d_ends).sum((-2, -1), keepdim=True)
        return d_written, -d_written @ states.mT, written @ d_ends.mT, d_decay, None


def _by_chunk(n_chunks: int, *tensors: Tensor) -> list[tuple[Tensor, ...]]:
    """Lists the first chunk of every head and sequence, then the second, and so on: views of (G·R·B, ·, ·)."""
    return list(zip(*(t.view(-1, n_chunks, *t.shape[-2:]).unbind(1) for t in tensors)))


def _solve(a: Tensor) -> Tensor:
    identity = torch.eye(CHUNK, dtype=a.dtype, device=a.device).expand_as(a)
    # The system is transposed, as the solver's result lies column by column.
    return torch.linalg.solve_triangular(a.mT, identity, upper=True, unitriangular=True).mT.contiguous()


def _loop(values: Tensor, reads: Tensor, keys: Tensor, decay: Tensor, n_chunks: int) -> tuple[Tensor, Tensor]:
    states = values.new_empty(*keys.shape[:3], keys.size(4), values.size(4))
    written = values.clone(memory_format=torch.contiguous_format)
    steps = _by_chunk(n_chunks, states, written, reads.contiguous(), keys.contiguous(), decay.contiguous())
    state = torch.zeros_like(steps[0][0], dtype=decay.dtype)
    for start, writes, chunk_reads, chunk_keys, chunk_decay in steps:
        start.copy_(state)
        writes.baddbmm_(chunk_reads, start, alpha=-1)
        torch.addcmul(chunk_keys.mT @ writes, state, chunk_decay, out=state)
    return states, written


def _loop_back(
    d_states: Tensor, d_written: Tensor, reads: Tensor, keys: Tensor, decay: Tensor, n_chunks: int
) -> tuple[Tensor, Tensor]:
    """Returns the gradients of the state that each chunk ends with, and of what it writes."""
    d_ends = d_states.new_empty(d_states.shape)
    d_written = d_written.clone(memory_format=torch.contiguous_format)
    steps = _by_chunk(n_chunks, d_ends, d_written, *(t.contiguous() for t in (d_states, reads, keys, decay)))
    d_state = torch.zeros_like(steps[0][0], dtype=decay.dtype)
    for d_end, d_writes, d_start, chunk_reads, chunk_keys, chunk_decay in reversed(steps):
        d_end.copy_(d_state)
        d_writes.baddbmm_(chunk_keys, d_end)
        torch.addcmul(d_start.baddbmm(chunk_reads.mT, d_writes, alpha=-1), d_state, chunk_decay, out=d_state)
    return d_ends, d_written


_inverse = torch.library.custom_op("nanomega::delta_inverse", _solve, mutates_args=())
_scan = torch.library.custom_op("nanomega::delta_scan", _loop, mutates_args=())
_scan_back = torch.library.custom_op("nanomega::delta_scan_back", _loop_back, mutates_args=())


@_inverse.register_fake
def _(a: Tensor) -> Tensor:
    return a.new_empty(a.shape)


@_scan.register_fake
def _(values: Tensor, reads: Tensor, keys: Tensor, decay: Tensor, n_chunks: int) -> tuple[Tensor, Tensor]:
    return values.new_empty(*keys.shape[:3], keys.size(4), values.size(4)), values.new_empty(values.shape)


@_scan_back.register_fake
def _(d_states: Tensor, d_written: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return d_states.new_empty(d_states.shape), d_written.new_empty(d_written.shape)
