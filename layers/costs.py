"""What a unit takes in work and memory. The plan, the predictor and the log know a model by these figures alone."""

from dataclasses import astuple, dataclass
from typing import NamedTuple


class Load(NamedTuple):
    """One call of a template."""

    tokens: int
    length: int  # of a row
    itemsize: int = 2  # of the dtype that it computes in
    compiled: bool = False


@dataclass(frozen=True)
class Costs:
    """For one `Load`. The parts of a block add up to the block."""

    # FLOP of forward
    products: float = 0  # in matrix products with weights
    attention: float = 0
    # FLOP of matrix products that backward does over again
    recomputed: float = 0
    # bytes held at once
    working: int = 0  # the most in backward, recompute included
    # bytes read and written outside the products and attention
    forward_traffic: int = 0
    backward_traffic: int = 0

    def __add__(self, other: "Costs") -> "Costs":
        return Costs(*(ours + theirs for ours, theirs in zip(astuple(self), astuple(other))))

    @property
    def model_flop(self) -> float:
        """Of forward and backward. Recompute does not count."""
        return 3 * (self.products + self.attention)
