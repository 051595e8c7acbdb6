"""Where the engine keeps things during a step. plan/fit.py chooses this, and results change by rounding at most."""

import math
from typing import NamedTuple


class Placement(NamedTuple):
    chunk: int = 4096  # tokens that the head takes at a time
    spill: int = 0  # the inputs of this many of the first blocks wait for backward in host memory
    spill_size: int = 0  # elements in each of those blocks' host buffers
    keep: int = 0  # this many of the last blocks keep their activations, and are not recomputed
    keep_bytes: float = math.inf  # blocks stop keeping activations once those take this much
    cache_attention: bool = False  # in long sequences, attention's output waits for backward too
    resident: frozenset[str] = frozenset()  # these frozen segments are uploaded once, and stay on the device
    in_place: bool = False  # the device reads the resident segments where they lie, as its memory is the host's

    def spilled(self, lowest_trained: int) -> range:
        """Returns the indices of the units whose inputs wait on the host."""
        first = max(1, lowest_trained)
        return range(first, first + self.spill)
