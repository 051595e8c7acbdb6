"""Groups a step's sequences into micro-batches. Each is padded to its longest, so they come sorted, longest first."""

import math

import numpy as np

LEAST_REAL = 0.9  # at least this fraction of a step's tokens are not padding


def padded_length(length: int, multiple: int) -> int:
    """Rounds up. A large multiple is taken at least twice, as the compiler would make a graph for just one."""
    return max(math.ceil(length / multiple), 2 if multiple > 8 else 1) * multiple


def group_sizes(lengths: list[int], most_tokens: int, overhead: float | None = None) -> list[int]:
    """Returns how many sequences each micro-batch takes.

    `overhead` is what one more micro-batch costs on a GPU, in tokens. Without it, each is as large as it may be.
    """
    if overhead is None:
        return _largest(lengths, most_tokens)
    while True:
        sizes = _cheapest(lengths, most_tokens, overhead)
        if sum(lengths) >= LEAST_REAL * sum(size * length for size, length in shapes(lengths, sizes)):
            return sizes
        overhead *= 0.75


def shapes(lengths: list[int], sizes: list[int]) -> list[tuple[int, int]]:
    return [(size, lengths[end - size]) for size, end in zip(sizes, np.cumsum(sizes))]


def _largest(lengths: list[int], most_tokens: int) -> list[int]:
    sizes: list[int] = []
    longest = real = 0
    for length in lengths:
        real += length
        padded = (sizes[-1] + 1) * longest if sizes else np.inf
        if padded > most_tokens or real < LEAST_REAL * padded:
            sizes.append(0)
            longest = real = length
        sizes[-1] += 1
    return sizes


def _cheapest(lengths: list[int], most_tokens: int, overhead: float) -> list[int]:
    """Minimises padding plus overhead by dynamic programming, from the last sequence back."""
    n = len(lengths)
    cost_from = np.zeros(n + 1)
    size_at = [0] * n
    for first in reversed(range(n)):
        choices = np.arange(1, min(n - first, max(1, most_tokens // lengths[first])) + 1)
        costs = choices * lengths[first] + overhead + cost_from[first + choices]
        cost_from[first] = costs.min()
        size_at[first] = int(choices[costs.argmin()])
    sizes = []
    first = 0
    while first < n:
        sizes.append(size_at[first])
        first += size_at[first]
    return sizes
