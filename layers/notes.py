"""Every template is given `notes`: what it may know beside its weights and input, and pass on beside its output."""

import zlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from layers.bounds import Bounds

Remembered = dict[str, tuple[Tensor, ...]]
Statistics = dict[str, Tensor]
Mix = Callable[..., Tensor]  # (w, tensors, notes) -> the result of work across the tokens, such as attention
# A penalty takes a step's totals, with a row for each unit. It returns a loss to add, if any, and figures for the log.
Penalty = Callable[[Statistics], tuple[Tensor | None, Statistics]]


class Notes:
    def __init__(
        self,
        mask: Tensor | None = None,
        remembered: Remembered | None = None,
        cache_attention: bool = False,
        seed: Tensor | None = None,
        takes: tuple[str, ...] = (),
        positions: Any = None,
        bounds: Bounds | None = None,
    ) -> None:
        self.mask = mask  # (B, T): True for a token and False for padding; None when no statistics are wanted
        self.cache_attention = cache_attention  # there is memory to keep attention's output for backward
        self.seed = seed  # a scalar on the host, one for each step and unit; None in evaluation
        self.training = seed is not None
        self.takes = takes  # the names of the side tensors among the weights
        self.positions: Tensor = positions  # (1, T), in a block
        self.bounds = bounds  # of the sequences, if several are packed into the one row
        self.window = 0  # how many keys a query of this block sees; 0 for all
        self.tiled = False  # the sequence is so long that the block runs in tiles
        self.fla = False  # fla-core's kernels run the delta rule
        self.visit_tiles: Callable[[range], Iterable[int]] = iter  # measuring costs visits only some
        self.remembered = dict(remembered or {})
        self.statistics: Statistics = {}
        self.given: dict[str, Tensor] = {}

    def remember(self, name: str, compute: Callable[[], tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
        """Returns `compute()` in forward, and those same tensors when backward recomputes. They have no gradient."""
        if name not in self.remembered:
            with torch.no_grad():  # or forward would save tensors that the recompute does not
                self.remembered[name] = tuple(t.detach() for t in compute())
        return self.remembered[name]

    def note(self, name: str, values: Tensor) -> None:
        """Notes a statistic for a penalty: the sum of `values` (B, T, ...) over the tokens that are not padding."""
        if self.mask is not None:
            self.statistics[name] = self.without_padding(values).sum((0, 1))

    def without_padding(self, values: Tensor) -> Tensor:
        mask: Any = self.mask
        return values * mask.float().view(*mask.shape, *[1] * (values.ndim - 2))

    def give(self, name: str, values: Tensor) -> None:
        """Gives a side tensor (B, T, ...), which the later units that take it find among their weights."""
        self.given[name] = values

    def across(self, prepare: Callable[..., tuple[Tensor, ...]], mix: Mix, w: Any, x: Tensor) -> Tensor:
        """Runs `prepare` on each token alone, and then `mix` across the tokens. Only `mix` is never cut into tiles."""
        return mix(w, prepare(w, x, self), self)

    def keys_seen(self, window: int) -> int:
        """A fingerprint is taken on a few tokens, and shortens each window here so that it shows."""
        return window

    def randn_like(self, name: str, like: Tensor) -> Tensor:
        """Draws noise for a weight. Under one name, it is the same in every tile and micro-batch of a step."""
        return _noise(self.seed, name, like.detach())


@torch.library.custom_op("nanomega::noise", mutates_args=())
def _noise(seed: Tensor, name: str, like: Tensor) -> Tensor:
    generator = torch.Generator(like.device).manual_seed(int(seed) + zlib.crc32(name.encode()))
    return torch.randn(like.shape, generator=generator, dtype=like.dtype, device=like.device)


_noise.register_fake(lambda seed, name, like: like.new_empty(like.shape))
