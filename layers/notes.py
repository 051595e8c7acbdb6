"""What a template may know beside its weights and its input, and pass on beside its output.

A template that has a parameter named `notes` is given these.
"""

import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Remembered = dict[str, tuple[Tensor, ...]]
Statistics = dict[str, Tensor]
# A step's totals, with a row for each unit that notes them -> a loss to add, if any, and figures for the log
Penalty = Callable[[Statistics], tuple[Tensor | None, Statistics]]


class Notes:
    def __init__(
        self,
        real: Tensor | None = None,
        remembered: Remembered | None = None,
        roomy: bool = False,
        seed: Tensor | None = None,
        takes: tuple[str, ...] = (),
        positions: Any = None,
    ) -> None:
        self.real = real  # (B, T): 1 for a token and 0 for padding; None when no statistics are wanted
        self.roomy = roomy  # there is memory for large results that are merely slow to work out again
        self.seed = seed  # a scalar on the host, one for each step and unit; None in evaluation
        self.training = seed is not None
        self.takes = takes  # the side tensors among the weights
        self.positions: Tensor = positions  # (1, T), in a block
        self.window = 0  # how many keys a query of this block sees; 0 for all
        self.remembered = dict(remembered or {})
        self.statistics: Statistics = {}  # sums over the real tokens, which the engine totals
        self.given: dict[str, Tensor] = {}

    def remember(self, name: str, compute: Callable[[], tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
        """`compute()` in forward, and those same tensors when backward recomputes. No gradient flows through them."""
        if name not in self.remembered:
            with torch.no_grad():  # or forward would save tensors that the recompute does not
                self.remembered[name] = tuple(t.detach() for t in compute())
        return self.remembered[name]

    def note(self, name: str, values: Tensor) -> None:
        """A statistic: the sum of `values` (B, T, ...) over the real tokens."""
        if self.real is not None:
            self.statistics[name] = self._masked(values).sum((0, 1))

    def _masked(self, values: Tensor) -> Tensor:
        real: Any = self.real
        return values * real.float().view(*real.shape, *[1] * (values.ndim - 2))

    def give(self, name: str, values: Tensor) -> None:
        """A side tensor (B, T, ...), which the later units that take it find among their weights."""
        self.given[name] = values

    def across(
        self, prepare: Callable[..., tuple[Tensor, ...]], mix: Callable[..., Tensor], w: Any, x: Tensor
    ) -> Tensor:
        """Work across the tokens, after work on each alone. A long row runs in tiles everywhere but in `mix`."""
        return mix(w, prepare(w, x, self), self)

    def randn_like(self, name: str, like: Tensor) -> Tensor:
        """Noise for a weight: under one name, it is the same in every tile and micro-batch of a training step."""
        return _noise(self.seed, name, like.detach())


@torch.library.custom_op("nanomega::noise", mutates_args=())
def _noise(seed: Tensor, name: str, like: Tensor) -> Tensor:
    generator = torch.Generator(like.device).manual_seed(int(seed) + zlib.crc32(name.encode()))
    return torch.randn(like.shape, generator=generator, dtype=like.dtype, device=like.device)


@_noise.register_fake
def _(seed: Tensor, name: str, like: Tensor) -> Tensor:
    return like.new_empty(like.shape)
