"""What a template may pass on beside its output. One that has a parameter named `notes` is given these."""

from collections.abc import Callable

from torch import Tensor

Remembered = dict[str, tuple[Tensor, ...]]
Statistics = dict[str, Tensor]
# A step's totals, with a row for each unit that notes them -> a loss to add, if any, and figures for the log
Penalty = Callable[[Statistics], tuple[Tensor | None, Statistics]]


class Notes:
    def __init__(self, real: Tensor | None = None, remembered: Remembered | None = None, roomy: bool = False) -> None:
        self.real = real  # (B, T): 1 for a token and 0 for padding; None when no statistics are wanted
        self.roomy = roomy  # there is memory for large results that are merely slow to work out again
        self.remembered = dict(remembered or {})
        self.statistics: Statistics = {}  # sums over the real tokens, which the engine totals

    def remember(self, name: str, compute: Callable[[], tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
        """`compute()` in forward, and those same tensors when backward recomputes. No gradient flows through them."""
        if name not in self.remembered:
            self.remembered[name] = tuple(t.detach() for t in compute())
        return self.remembered[name]
