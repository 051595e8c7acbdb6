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


@dataclass(frozen=True)
class Costs:
    """For one `Load`. The halves of a block add up to the block."""

    # FLOP
    products: float = 0  # forward's, in matrix products with weights
    attention: float = 0  # forward's
    recomputed: float = 0  # of the products, what backward does again for want of a kept graph
    repeated: float = 0  # and what it does again in any case, as tiles do

    # bytes held
    kept: int = 0  # by its graph, from forward to backward, the input aside; compiled, if the load is
    remembered: int = 0  # by its notes, in place of a graph
    remembered_if_roomy: int = 0  # more of that, which spares backward its attention
    working: int = 0  # the most at once in backward, recompute included
    forward_working: int = 0  # the most at once in a forward that no backward follows

    # bytes read and written outside the products and attention
    forward_traffic: int = 0
    backward_traffic: int = 0

    def __add__(self, other: "Costs") -> "Costs":
        return Costs(**{name: value + getattr(other, name) for name, value in vars(self).items()})

    @property
    def model_flop(self) -> float:
        """Of forward and backward. Recompute does not count."""
        return 3 * (self.products + self.attention)
