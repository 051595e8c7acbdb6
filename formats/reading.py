"""Fills the host state from stored tensors, a block at a time. Each rank reads its own share."""

from collections.abc import Container

import numpy as np
import torch

from formats import checksums, tensors
from formats.tensors import Stored, dtype_of
from refusal import Refusal
from state import HostState, Planes, States, each_block, raw
from zoo.quantised import as_float32


def fill(states: States, stored: dict[str, Stored], moments: bool, trusted: Container[str]) -> checksums.Tally:
    """`stored` has the units' tensors, and NAME.lo, NAME.m and NAME.v for those that have them. Dtypes need not agree.

    NAME.difference is added to its tensor. Returns the checksums of what was read.
    A value that is not finite is refused, but in `trusted` tensors.
    """
    tally = checksums.Tally()

    def read(name: str, offset: int, n: int, to: torch.Tensor | None = None) -> np.ndarray:
        bits = stored[name].read(offset, n, to)
        tally.add(name, bits, offset)
        if name not in trusted and not tensors.finite(bits, stored[name].dtype):
            raise Refusal(f"{stored[name].path}: {name} holds a non-finite value")
        return bits

    def fill_block(state: HostState, tensor: str, offset: int, to: Planes) -> None:
        name, n = state.unit.prefix + tensor, len(to.weight)
        dtype, has_low_half = stored[name].dtype, f"{name}.lo" in stored
        if f"{name}.difference" in stored:
            difference = read(f"{name}.difference", offset, n).view(np.float32)
            to.write(torch.from_numpy(as_float32(read(name, offset, n), dtype) + difference))
        elif dtype == dtype_of(to.weight):
            read(name, offset, n, to.weight)
            if has_low_half and to.lo is not None:
                read(f"{name}.lo", offset, n, to.lo)
            elif to.lo is not None:
                raw(to.lo)[:] = 0
        elif has_low_half:
            high = torch.from_numpy(read(name, offset, n)).view(torch.bfloat16)
            low = torch.from_numpy(read(f"{name}.lo", offset, n).view(np.int16))
            to.write(Planes(high, low).read())
        else:
            to.write(torch.from_numpy(as_float32(read(name, offset, n), dtype)))
        if moments and state.train:
            read(f"{name}.m", offset, n, to.m)
            read(f"{name}.v", offset, n, to.v)

    each_block(states, fill_block, "loading", write=True, size=1 << 23)  # direct reads are fast when large
    return tally
