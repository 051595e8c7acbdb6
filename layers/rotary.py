"""Rotary positions: each pair of a head's channels turns by the position times a frequency of its own."""

import math

import torch
from torch import Tensor


def frequencies(size: int, theta: float, scaling: tuple[float, ...], device: torch.device) -> Tensor:  # (size/2,)
    frequency = 1.0 / theta ** (torch.arange(0, size, 2, device=device).float() / size)
    if scaling:  # slow the long wavelengths down, keep the short ones, and blend in between
        factor, low, high, context = scaling
        kept = ((context * frequency / (2 * math.pi) - low) / (high - low)).clamp(0, 1)
        frequency = kept * frequency + (1 - kept) * frequency / factor
    return frequency


@torch.library.custom_op("nanomega::cos_and_sin", mutates_args=())
def cos_and_sin(angles: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """An operator of its own, which the compiler cannot look into. It would work both out anew for every head."""
    return angles.cos().to(dtype), angles.sin().to(dtype)


@cos_and_sin.register_fake
def _(angles: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return torch.empty_like(angles, dtype=dtype), torch.empty_like(angles, dtype=dtype)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, dim=-1)
    return torch.cat((a * cos - b * sin, b * cos + a * sin), dim=-1)
