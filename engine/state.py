"""A unit's host state: true fp32 weights and both Adam moments, in flat planes of 12 bytes a parameter.

In bfloat16 a weight is two 16-bit planes. For its bit pattern b, hi = (b + 0x8000) >> 16 is the nearest bf16
and lo is the low half read as signed, so b = (hi << 16) + lo exactly. hi goes to the device as it lies.
"""

import contextlib
import math
import os
from collections.abc import Callable, Container, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from common import host
from common.fingerprint import seed_of
from engine.device import Device, host_empty
from engine.disk import WINDOW, Scratch
from layers import quantised
from layers.unit import Shapes, Unit, Weights

ALIGN = 128  # elements: every tensor starts on a 256-byte boundary, as compiled code wants
_BLOCK = 1 << 20  # elements that are initialised from one seed
_AT_ONCE = 1 << 27  # the most elements that all threads have in hand, which bounds their temporaries


def decays(name: str, shape: tuple[int, ...]) -> bool:
    """Whether weight decay applies. A stack of experts' biases has two dimensions."""
    return len(shape) > 1 and not name.endswith("bias")


class Layout:
    """Says where each tensor lies in a plane. Those that decay come first, and the size divides among the ranks."""

    def __init__(self, shapes: Shapes, ranks: int = 1) -> None:
        self.shapes = shapes
        self.offsets: dict[str, int] = {}
        end = 0
        for name in sorted(shapes, key=lambda name: not decays(name, shapes[name])):
            self.offsets[name] = end
            end += math.ceil(math.prod(shapes[name]) / ALIGN) * ALIGN
        self.shard = math.ceil(end / ALIGN / ranks) * ALIGN
        self.size = self.shard * ranks

    def bind(self, flat: Tensor) -> Weights:
        return {name: flat[self.offsets[name] :][: math.prod(s)].view(s) for name, s in self.shapes.items()}

    def tensors_in(self, start: int, n: int) -> Iterator[tuple[str, int, slice]]:
        """Yields each tensor within n elements from `start`: its name, how far into it they begin, and their slice."""
        for name, offset in self.offsets.items():
            a, b = max(start, offset), min(start + n, offset + math.prod(self.shapes[name]))
            if a < b:
                yield name, a - offset, slice(a - start, b - start)


def raw(t: Tensor) -> np.ndarray:
    """Views a tensor's bit patterns."""
    return t.view({1: torch.uint8, 2: torch.uint16, 4: torch.uint32}[t.itemsize]).numpy()


class Planes(NamedTuple):
    """Holds the same stretch of each plane. lo is None in float32, and all but the weight when nothing is trained."""

    weight: Tensor
    lo: Tensor | None = None
    m: Tensor | None = None
    v: Tensor | None = None

    def cut(self, cut: slice) -> "Planes":
        return Planes(self.weight[cut], *(t if t is None else t[cut] for t in self[1:]))

    def read(self) -> Tensor:
        """Returns the weights in fp32."""
        if self.weight.dtype == torch.float32:
            return self.weight
        bits = np.left_shift(raw(self.weight), 16, dtype=np.uint32).view(np.int32)
        if self.lo is not None:
            bits += self.lo.numpy()
        return torch.from_numpy(bits.view(np.float32))

    def write(self, values: Tensor) -> None:
        """Sets the weights from fp32."""
        bits = raw(values)
        raw(self.weight)[:] = bits if self.weight.dtype == torch.float32 else (bits + 0x8000) >> 16
        if self.lo is not None:
            raw(self.lo)[:] = bits


class HostState:
    """Holds this rank's shard of one segment. With a `scratch`, the planes that the device never reads are on disk."""

    def __init__(self, unit: Unit, device: Device, train: bool = True, scratch: Scratch | None = None) -> None:
        shapes, dtype = unit.stored_as(device.dtype)
        self.unit = unit
        self.layout = Layout(shapes, device.ranks.size)
        self.nbytes = self.layout.size * dtype.itemsize  # of all ranks' weights
        self.train = train
        self.step = 0  # updates so far: a non-finite gradient can skip one unit and not another
        n = self.layout.shard
        self.start = device.ranks.rank * n
        self.weight = device.pinned(n, dtype)
        width = cold_bytes(device.dtype) if train else 0
        self._scratch = scratch
        if scratch and train:
            self._place = scratch.reserve(n, width)
        elif train:
            self._cold = host_empty(n * width, torch.uint8)

    def windows(self, write: bool) -> Iterator[tuple[int, Planes]]:
        """Yields the shard as (offset in the segment, planes): all at once from RAM, and in windows from disk."""
        if not self.train:
            yield self.start, Planes(self.weight)
        elif self._scratch:
            for i, cold in enumerate(self._scratch.visit(self._place, write)):
                yield self.start + i * WINDOW, self._planes(self.weight[i * WINDOW :][:WINDOW], cold)
        else:
            yield self.start, self._planes(self.weight, self._cold)

    def _planes(self, weight: Tensor, cold: Tensor) -> Planes:
        n = len(weight)
        m, v = cold[: 8 * n].view(torch.float32).chunk(2)
        return Planes(weight, cold[8 * n : 10 * n].view(torch.int16) if weight.itemsize == 2 else None, m, v)


States = dict[str, HostState]


def cold_bytes(dtype: torch.dtype) -> int:
    """Returns the bytes per parameter that only the optimizer reads."""
    return 12 - dtype.itemsize


def allocate(
    units: list[Unit],
    device: Device,
    train: bool = True,
    scratch: Scratch | None = None,
    on_disk: Container[str] | None = None,
) -> States:
    """Makes a state for each segment of each unit. `scratch` takes those that `on_disk` names, or else all."""
    segments = {segment.name: segment for unit in units for segment in unit.segments()}
    states = {}
    for name, segment in segments.items():
        goes_to_disk = on_disk is None or name in on_disk
        states[name] = HostState(segment, device, train and bool(segment.trained), scratch if goes_to_disk else None)
    return states


@contextlib.contextmanager
def thread_pool(size: int) -> Iterator[ThreadPoolExecutor]:
    """Its workers run torch on one thread each, as they are parallel already."""

    def enter() -> None:
        torch.get_num_threads()  # torch sets a thread up at its first use, which would undo the next line
        torch.set_num_threads(1)

    threads = torch.get_num_threads()
    try:
        with ThreadPoolExecutor(size, initializer=enter) as pool:
            yield pool
    finally:
        torch.set_num_threads(threads)  # the workers have changed the default for new threads too


def each_block(
    states: States, job: Callable[[HostState, str, int, Planes], None], label: str, write: bool, size: int = _BLOCK
) -> None:
    """Calls `job(state, tensor's name, offset in the tensor, planes)` on every block of `size`, in parallel."""
    total = sum(state.layout.shard for state in states.values())
    bar = tqdm(desc=label, total=total, unit=" parameters", unit_scale=True, delay=1, leave=False, disable=None)
    threads = max(4, min(host.cores(), _AT_ONCE // size))
    with thread_pool(threads) as pool, bar:
        for state in states.values():
            for start, window in state.windows(write):
                blocks = []
                for name, offset, cut in state.layout.tensors_in(start, len(window.weight)):
                    planes = window.cut(cut)
                    end = offset + len(planes.weight)
                    edges = [offset, *range(offset - offset % size + size, end, size), end]
                    blocks += [(name, a, planes.cut(slice(a - offset, b - offset))) for a, b in zip(edges, edges[1:])]
                for _, block in zip(pool.map(partial(job, state), *zip(*blocks)), blocks):
                    bar.update(len(block[2].weight))


def initialise(states: States, seed: int, loaded: Container[str] = ()) -> None:
    """Each block has a seed of its own, so the weights depend on neither threads, ranks, dtype nor `state_dir`."""

    def fill(state: HostState, name: str, offset: int, planes: Planes) -> None:
        if state.unit.prefix + name in loaded:
            return
        block, skip = divmod(offset, _BLOCK)
        generator = torch.Generator().manual_seed(seed_of(seed, state.unit.prefix + name, block))
        n = min(_BLOCK, math.prod(state.layout.shapes[name]) - block * _BLOCK)
        wanted = slice(skip, skip + len(planes.weight))
        if state.unit.packed:
            tensor, kind = os.path.splitext(name)
            planes.weight.copy_(quantised.random_bytes(state.unit.packed[tensor], kind, n, generator)[wanted])
        else:
            planes.write(state.unit.init(name, n, generator)[wanted])

    each_block(states, fill, "initialising", write=True)
