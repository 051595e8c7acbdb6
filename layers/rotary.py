"""Rotary positions: each pair of a head's channels turns by the position times a frequency of its own.

A scaling stretches a model's context by slowing frequencies down:

    linear   (factor,)                                       all of them
    llama3   (factor, low, high, original context)           the long wavelengths, with a blend in between
    yarn     (factor, first pair, last pair, amplitude)      those from the first pair on, and the last fully
"""

import math

import torch
from torch import Tensor


def table(
    positions: Tensor, size: int, theta: float, kind: str, scaling: tuple[float, ...], dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Returns the cosines and sines for `size` channels: (1, T) -> (1, T, 1, size/2) twice."""
    pairs = torch.arange(size // 2, device=positions.device).float()
    frequency = 1.0 / theta ** (2 * pairs / size)
    amplitude = 1.0
    if scaling and kind == "linear":
        frequency = frequency / scaling[0]
    elif scaling and kind == "llama3":
        factor, low, high, context = scaling
        kept = ((context * frequency / (2 * math.pi) - low) / (high - low)).clamp(0, 1)
        frequency = kept * frequency + (1 - kept) * frequency / factor
    elif scaling:
        factor, first, last, amplitude = scaling
        slowed = ((pairs - first) / (last - first)).clamp(0, 1)
        frequency = (1 - slowed) * frequency + slowed * frequency / factor
    return _cos_and_sin(positions[..., None, None] * frequency, amplitude, dtype)


@torch.library.custom_op("nanomega::cos_and_sin", mutates_args=())
def _cos_and_sin(angles: Tensor, amplitude: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """This is an operator, which the compiler cannot look into. It would work both out anew for every head."""
    return (amplitude * angles.cos()).to(dtype), (amplitude * angles.sin()).to(dtype)


@_cos_and_sin.register_fake
def _(angles: Tensor, amplitude: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return torch.empty_like(angles, dtype=dtype), torch.empty_like(angles, dtype=dtype)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Channel i pairs with channel i + size/2. Those beyond the table's size stay as they are."""
    size = 2 * cos.size(-1)
    if size < x.size(-1):
        turning, still = x.split((size, x.size(-1) - size), dim=-1)
        return torch.cat((rotate(turning, cos, sin), still), dim=-1)
    a, b = x.chunk(2, dim=-1)
    return torch.cat((a * cos - b * sin, b * cos + a * sin), dim=-1)
