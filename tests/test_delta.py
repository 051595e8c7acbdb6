"""The chunked delta rule against its definition, token by token."""

import pytest
import torch
import torch.nn.functional as F
from tracing import Peak

from layers.delta import gated_delta_rule


def token_by_token(q, k, v, g, beta):
    q, k = (t.repeat_interleave(v.size(2) // t.size(2), dim=2) for t in (q, k))
    state, outputs = v.new_zeros(v.size(0), v.size(2), k.size(3), v.size(3)), []
    for t in range(v.size(1)):
        state = state * g[:, t, :, None, None].exp()
        answer = torch.einsum("bhk,bhkv->bhv", k[:, t], state)
        state = state + torch.einsum("bhk,bhv->bhkv", k[:, t], beta[:, t, :, None] * (v[:, t] - answer))
        outputs.append(torch.einsum("bhk,bhkv->bhv", q[:, t], state))
    return torch.stack(outputs, dim=1)


def inputs(length, decay, dtype=torch.float64):
    torch.manual_seed(0)
    q, k = F.normalize(torch.randn(2, 2, length, 2, 8, dtype=dtype), dim=-1)
    g, beta = torch.rand(2, 2, length, 6, dtype=dtype)
    return [t.requires_grad_() for t in (q, k, torch.randn(2, length, 6, 5, dtype=dtype), -decay * g, beta)]


def with_gradients(rule, tensors):
    y = rule(*tensors)
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y.dtype)
    return [t.double() for t in (y, *torch.autograd.grad(y, tensors, dy))]


@pytest.mark.parametrize("length", [1, 64, 150])
@pytest.mark.parametrize("decay", [0, 0.05, 2000])
def test_chunks_equal_the_recurrence(length, decay):
    tensors = inputs(length, decay)
    torch.testing.assert_close(
        *(with_gradients(f, tensors) for f in (gated_delta_rule, token_by_token)), rtol=0, atol=1e-10
    )


@pytest.mark.parametrize("keys", ["random", "all the same"])
def test_in_bfloat16_the_error_is_rounding(keys):
    """With one key, each token overwrites the state, so the decay's gradient is what little is left of large terms."""
    exact = inputs(200, 0.02)
    if keys != "random":
        exact[1] = exact[1][:, :1].expand_as(exact[1]).detach().bfloat16().double().requires_grad_()
    low = [t.detach().to(torch.bfloat16 if t.ndim == 4 else torch.float32).requires_grad_() for t in exact]
    results = zip(
        ["y", "q", "k", "v", "g", "beta"], with_gradients(gated_delta_rule, low), with_gradients(token_by_token, exact)
    )
    for name, ours, expected in results:
        assert (ours - expected).norm() < 0.03 * expected.norm() or (name, keys) == ("g", "all the same")


def test_memory_grows_linearly_with_the_sequence():
    peaks = []
    for length in (256, 1024):
        tensors = inputs(length, 0.05, torch.float32)
        with Peak() as traced:
            gated_delta_rule(*tensors).sum().backward()
        peaks.append(traced.peak)
    assert peaks[1] == pytest.approx(4 * peaks[0], rel=0.02)
