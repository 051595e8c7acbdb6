"""Cuts a step's rows into micro-batches. Each is padded to its longest row, so the rows come sorted, longest first."""

import numpy as np

from engine.batch import LEAST_REAL


def group_sizes(lengths: list[int], most_tokens: int, overhead: float | None = None) -> list[int]:
    """How many rows each micro-batch takes. At least LEAST_REAL of all the tokens are real, as the plan assumes.

    `overhead` is what one more micro-batch costs on a GPU, in tokens. Without it, each is as large as it may be.
    """
    if overhead is None:
        return _largest(lengths, most_tokens)
    while True:
        sizes = _cheapest(lengths, most_tokens, overhead)
        if sum(lengths) >= LEAST_REAL * sum(rows * length for rows, length in shapes(lengths, sizes)):
            return sizes
        overhead *= 0.75


def shapes(lengths: list[int], sizes: list[int]) -> list[tuple[int, int]]:
    return [(rows, lengths[end - rows]) for rows, end in zip(sizes, np.cumsum(sizes))]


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
    """By dynamic programming, from the last row back."""
    n = len(lengths)
    cost_from, size_at = np.zeros(n + 1), [0] * n
    for first in reversed(range(n)):
        rows = np.arange(1, min(n - first, max(1, most_tokens // lengths[first])) + 1)
        costs = rows * lengths[first] + overhead + cost_from[first + rows]
        cost_from[first] = costs.min()
        size_at[first] = int(rows[costs.argmin()])
    sizes, first = [], 0
    while first < n:
        sizes.append(size_at[first])
        first += size_at[first]
    return sizes
