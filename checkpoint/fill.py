"""Fills the host state from stored tensors, a block at a time. Each rank reads its own shard."""

import os
from collections.abc import Collection, Container

import numpy as np
import torch
from tqdm import tqdm

from checkpoint import checksums, merge, tensors
from checkpoint.tensors import Tensors, as_float32, dtype_of
from common import host
from common.errors import Refusal
from engine.state import HostState, Planes, States, each_block, raw, thread_pool
from layers.quantised import CODES

_MAY_OVERFLOW = 253  # from this scale on, some of MXFP4's values are beyond fp32


def fill(states: States, stored: Tensors, moments: bool, trusted: Container[str]) -> checksums.Tally:
    """`stored` has the units' tensors, and NAME.lo, NAME.m and NAME.v for those that have them. Dtypes need not agree.

    A packed tensor has NAME.codes and NAME.scales too. NAME.difference is added to its tensor.
    A value that is not finite is refused, but in `trusted` tensors. Returns the checksums of what was read.
    """
    tally = checksums.Tally()

    def read(name: str, offset: int, n: int, to: torch.Tensor | None = None) -> np.ndarray:
        bits = stored[name].read(offset, n, to)
        tally.add(name, bits, offset)
        if name not in trusted and not tensors.finite(bits, stored[name].dtype):
            raise Refusal(f"{stored[name].path}: {name} holds a non-finite value")
        return bits

    def copy_packed(name: str, offset: int, to: torch.Tensor) -> None:
        tensor, kind = os.path.splitext(name)
        is_fp8 = stored[tensor + CODES].dtype == "F8_E4M3"
        if is_fp8 and kind != CODES:  # its scales are held in fp32
            offset //= 4
            scales = to.view(torch.float32).numpy()
            bits = stored[name].read(offset, len(scales))
            scales[:] = as_float32(bits, stored[name].dtype)
            may_not_be_finite = not np.abs(scales).max() < 1e35
        else:
            bits = stored[name].read(offset, len(to), to)
            if is_fp8:
                may_not_be_finite = bits.max() == 0xFF or bits.view(np.int8).max() == 0x7F
            else:
                may_not_be_finite = kind != CODES and bits.max() >= _MAY_OVERFLOW
        tally.add(name, bits, offset)
        if may_not_be_finite:
            checksums_of(stored, [tensor])

    def fill_block(state: HostState, tensor: str, offset: int, to: Planes) -> None:
        name = state.unit.prefix + tensor
        n = len(to.weight)
        if state.unit.packed:
            return copy_packed(name, offset, to.weight)
        if name not in stored:  # it is new
            return
        dtype = stored[name].dtype
        has_low_half = f"{name}.lo" in stored
        if name + merge.DIFFERENCE in stored:
            difference = read(name + merge.DIFFERENCE, offset, n).view(np.float32)
            values = as_float32(read(name, offset, n), dtype)
            to.write(torch.from_numpy(merge.add(values, difference, dtype_of(to.weight), name, offset)))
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
        elif state.unit.frozen:  # with no low half to make up for it, a tie goes to even, as in torch
            to.weight.copy_(torch.from_numpy(as_float32(read(name, offset, n), dtype)))
        else:
            to.write(torch.from_numpy(as_float32(read(name, offset, n), dtype)))
        if moments and state.train:
            read(f"{name}.m", offset, n, to.m)
            read(f"{name}.v", offset, n, to.v)

    each_block(states, fill_block, "loading", write=True, size=tensors.AT_ONCE)
    return tally


def checksums_of(stored: Tensors, names: Collection[str], finite: bool = True) -> dict[str, str]:
    """Reads tensors that no state holds in that form. With `finite`, a decoded value that is not is refused."""
    tally = checksums.Tally()

    def add(name: str, offset: int, n: int) -> None:
        bits = stored[name].read(offset, n)
        tally.add(name, bits, offset)
        if stored[name].dtype == "F32" and finite and not tensors.finite(bits, "F32"):
            raise Refusal(f"{stored[name].path}: {name} holds a non-finite value")

    blocks = [(name, *block) for name in names for block in tensors.blocks(stored[name])]
    with thread_pool(min(16, host.cores())) as pool:
        done = pool.map(lambda block: add(*block), blocks)
        list(tqdm(done, "checking", len(blocks), delay=1, leave=False, disable=None))
    return tally.totals()
