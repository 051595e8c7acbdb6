"""Packed rows beside single sequences, and fla-core's delta rule beside ours: their values, and then their times."""

import time

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from machine import DEVICE, ON_GPU, tensor_errors

from layers import delta, fla, kernels
from layers.attention import attend
from layers.bounds import bounds_of
from layers.notes import Notes

DTYPE = torch.bfloat16 if ON_GPU else torch.float32
LIMIT = 0.03 if ON_GPU else 1e-4  # both sides round to bfloat16 on a GPU
SIZE = 128 if ON_GPU else 8
_DRAWN = np.random.default_rng(0).lognormal(6 if ON_GPU else 3, 0.9, 20).astype(int).clip(1, 4096)
LENGTHS = sorted([2500 if ON_GPU else 100, *_DRAWN.tolist(), 1], reverse=True)


def random(*shape):
    return torch.randn(1, sum(LENGTHS), *shape, device=DEVICE, dtype=DTYPE)


def compare(inputs, **ways):
    """Runs two functions forward and backward. The first call of each, which tunes its kernels, is not timed."""
    inputs = [t.requires_grad_() for t in inputs]
    results = []
    for name, function in ways.items():
        for _ in range(2):
            started = time.perf_counter()
            y = function(*inputs)
            gradients = torch.autograd.grad(y, inputs, y.detach().sin())
            gradients[0].sum().item()
        print(f"\n{name}: {1e3 * (time.perf_counter() - started):.1f} ms for {sum(LENGTHS):,} tokens", end="")
        results.append({i: t.detach().float() for i, t in enumerate((y, *gradients))})
    assert max(tensor_errors(*results).values()) < LIMIT


def one_at_a_time(function):
    return lambda *inputs: torch.cat([function(*one) for one in zip(*(t.split(LENGTHS, 1) for t in inputs))], 1)


def delta_inputs():
    torch.manual_seed(0)
    q, k = (F.normalize(random(16, SIZE), dim=-1) for _ in range(2))
    return [q, k, random(48, SIZE), -0.05 * random(48).float().exp(), random(48).float().sigmoid()]


@pytest.mark.parametrize("window", [0, 17])
def test_packed_attention(window, monkeypatch):
    monkeypatch.setattr(kernels, "dynamic_shapes", True)
    torch.manual_seed(0)
    notes = Notes(bounds=bounds_of(LENGTHS, DEVICE))
    compare(
        [random(28, SIZE), random(4, SIZE), random(4, SIZE)],
        packed=lambda *qkv: attend(*qkv, window, None, notes),
        unpacked=one_at_a_time(lambda *qkv: attend(*qkv, window)),
    )


def test_the_packed_delta_rule():
    bounds = bounds_of(LENGTHS, DEVICE)
    compare(
        delta_inputs(),
        packed=lambda *inputs: delta.gated_delta_rule(*inputs, bounds),
        unpacked=one_at_a_time(delta.gated_delta_rule),
    )


@pytest.mark.parametrize("packed", [True, False])
def test_fla_beside_ours(packed):
    if obstacle := fla.obstacle(SIZE, DTYPE) if ON_GPU else "fla-core needs a GPU":
        pytest.skip(obstacle)
    bounds = bounds_of(LENGTHS, DEVICE) if packed else None
    compare(
        delta_inputs(),
        fla=lambda *inputs: fla.gated_delta_rule(*inputs, bounds),
        ours=lambda *inputs: delta.gated_delta_rule(*inputs, bounds),
    )
