"""What a unit takes in work and memory. The plan, the predictor and the log know a model by these figures alone.

Memory is counted as an eager run holds it unless a figure says otherwise. A compiled run holds less, and the
difference is the margin for the workspaces of cuDNN and cuBLAS.
"""

from dataclasses import dataclass
from typing import NamedTuple


class Load(NamedTuple):
    """One call of a template."""

    tokens: int
    length: int  # of a row
    itemsize: int = 2  # of the dtype that it computes in
    compiled: bool = False

    def size(self, elements: float) -> int:
        """The bytes of that many elements for each token."""
        return int(self.tokens * self.itemsize * elements)


@dataclass(frozen=True)
class Costs:
    """For one `Load`. The parts of a block add up to the block."""

    # FLOP of forward
    products: float = 0  # in matrix products with weights
    experts: float = 0  # in grouped products, with the chosen experts alone
    attention: float = 0
    # FLOP of the products, of either kind, that backward does not or does again
    last_product: float = 0  # a recompute leaves it out, as only the output needs it
    repeated: float = 0  # even with a kept graph, as in tiles
    spared: float = 0  # of backward's usual two times forward, as weights are frozen

    # bytes held from forward to backward, the input aside
    saved: int = 0  # by an eager graph
    saved_compiled: int = 0  # by a compiled one
    remembered: int = 0  # by the notes, in place of a graph
    remembered_if_roomy: int = 0  # more of that, which spares backward its attention
    weight_gradients: int = 0  # bytes held in backward, on their way to the sums
    # bytes held for a moment; of several parts, the largest counts
    scratch: int = 0  # in backward, beside what is saved
    forward_scratch: int = 0  # in a forward that no backward follows

    # bytes read and written outside the products and attention
    forward_traffic: int = 0
    backward_traffic: int = 0  # recompute included
    # small kernels that run one after another, as a loop over a row's chunks has
    forward_launches: int = 0
    backward_launches: int = 0

    def __add__(self, other: "Costs") -> "Costs":
        def both(name: str) -> float:
            values = getattr(self, name), getattr(other, name)
            return max(values) if name.endswith("scratch") else sum(values)

        return Costs(**{name: both(name) for name in vars(self)})  # type: ignore[arg-type]

    @property
    def model_flop(self) -> float:
        """Of forward and backward. Recompute does not count."""
        return 3 * (self.products + self.experts + self.attention) - self.spared

    @property
    def working(self) -> int:
        """The most bytes at once in backward."""
        return self.saved + self.scratch + self.weight_gradients

    def kept(self, load: Load) -> int:
        return self.saved_compiled if load.compiled else self.saved


def pairs(load: Load, window: int = 0) -> float:
    """How many (query, key) pairs causal attention works on."""
    reach = min(window or load.length, load.length)
    return load.tokens * reach * (1 - reach / load.length / 2)
