"""What a unit takes in work and memory. The plan, the predictor and the log know a model by these figures alone.

Memory is counted as an eager run holds it, unless a field says otherwise. A compiled run holds less, and the
difference is the margin for the workspaces of cuDNN and cuBLAS.
"""

from dataclasses import dataclass
from typing import NamedTuple


class Load(NamedTuple):
    """Describes one call of a template."""

    tokens: int
    length: int  # of a sequence
    itemsize: int = 2  # of the dtype that it computes in
    compiled: bool = False
    packed: bool = False  # the tokens are one row, of as many sequences as that may hold

    def size(self, elements: float) -> int:
        """Returns the bytes of that many elements for each token."""
        return int(self.tokens * self.itemsize * elements)


@dataclass(frozen=True)
class Costs:
    # Forward takes these FLOP.
    matmul_flop: float = 0
    expert_flop: float = 0  # in grouped GEMMs
    attention_flop: float = 0

    # Backward usually takes twice forward's FLOP, and a recompute as many as forward. These are the exceptions.
    last_matmul_flop: float = 0  # a recompute leaves it out, as only the output needs it
    repeated_flop: float = 0  # is recomputed even with kept activations, as in tiles
    skipped_flop: float = 0  # is left out, as weights are frozen

    # These bytes are held from forward to backward, beside the input.
    saved: int = 0  # by an eager graph
    saved_compiled: int = 0  # by a compiled graph
    remembered: int = 0  # by the notes, when there is no graph
    cached_attention: int = 0  # by the notes too, where the plan has room

    # These bytes are held for a moment.
    weight_gradients: int = 0  # in backward, on their way to the fp32 sums
    scratch: int = 0  # in backward, beside what is saved
    forward_scratch: int = 0  # in a forward that no backward follows

    # Kernels other than matmuls and attention read and write these bytes, and loops launch this many small kernels.
    forward_traffic: int = 0
    backward_traffic: int = 0  # recompute included
    forward_launches: int = 0
    backward_launches: int = 0

    @property
    def forward_flop(self) -> float:
        return self.matmul_flop + self.expert_flop + self.attention_flop

    @property
    def model_flop(self) -> float:
        """The FLOP of forward and backward, without any recompute."""
        return 3 * self.forward_flop - self.skipped_flop

    @property
    def working(self) -> int:
        """The most bytes that backward holds at once."""
        return self.saved + self.scratch + self.weight_gradients

    def kept(self, load: Load) -> int:
        return self.saved_compiled if load.compiled else self.saved
