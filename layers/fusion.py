"""Estimates the memory and the traffic of a compiled template, from the operations of an eager run.

The compiler fuses pointwise operations. So their results are taken to exist only once a kernel such as a matmul needs
them, and to be worked out again in backward. The constants are fitted to Inductor's graphs on the null GPU, where
tests/cuda holds the estimates to what is counted.
"""

import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor

_PEAK_MARGIN = 1.5  # the compiler fuses less than it could
_LEAST_OF_EAGER = 0.4  # the compiled peak is never a smaller fraction of the eager one
_TRAFFIC_LEFT = 0.7  # neighbouring kernels merge, and share their reads
_REDUCTION = 16  # a result that is this many times smaller than its input is kept, and not worked out again


class Usage:
    """Counts the bytes that are held, and those that are read and written."""

    def __init__(self) -> None:
        self.held = self.peak = 0
        self.traffic = 0.0

    def hold(self, nbytes: int, owner: object) -> None:
        self.hold_briefly(nbytes)
        self.held += nbytes
        weakref.finalize(owner, self._release, nbytes)

    def hold_briefly(self, nbytes: int) -> None:
        self.peak = max(self.peak, self.held + nbytes)

    def _release(self, nbytes: int) -> None:
        self.held -= nbytes


class Value:
    """Stands for one storage in a compiled run: a kernel's result, or a pointwise function of such `roots`."""

    def __init__(self, nbytes: int, flop: float = 0) -> None:
        self.nbytes = nbytes
        self.flop = flop  # of the matmul that made it
        self.roots: set[Value] = set()
        self.reads: set[Value] | None = None  # what making it would read; None once it exists in memory


class Fusion:
    def __init__(self, inputs: Iterable[Tensor]) -> None:
        self.usage = Usage()
        self._values: weakref.WeakKeyDictionary[Any, Value] = weakref.WeakKeyDictionary()
        self.inputs = {self.value_of(tensor) for tensor in inputs}

    def value_of(self, tensor: Tensor) -> Value:
        return self._values.setdefault(tensor.untyped_storage(), Value(tensor.nbytes))

    def materialise(self, tensors: list[Tensor], times: float = 1) -> None:
        for value in map(self.value_of, tensors):
            if value.reads is not None:
                self.usage.traffic += times * _TRAFFIC_LEFT * sum(other.nbytes for other in (value, *value.reads))
                self.usage.hold(value.nbytes, owner=value)
                value.reads = None

    def add_kernel(self, results: list[Tensor], flop: float) -> None:
        for storage in (tensor.untyped_storage() for tensor in results):
            self._values[storage] = Value(storage.nbytes(), flop)
            self.usage.hold(storage.nbytes(), owner=self._values[storage])

    def add_pointwise(self, name: str, inputs: list[Tensor], results: list[Tensor], times: float) -> None:
        operands = [self.value_of(tensor) for tensor in inputs]
        largest = max((tensor.numel() for tensor in inputs), default=0)
        for tensor in results:
            value = self._values[tensor.untyped_storage()] = Value(tensor.untyped_storage().nbytes())
            value.reads = {
                read for operand in operands for read in ({operand} if operand.reads is None else operand.reads)
            }
            if _REDUCTION * tensor.numel() < largest and "embedding" not in name:
                self.materialise([tensor], times)
            else:
                value.roots = {root for operand in operands for root in operand.roots or {operand}}

    def peak(self, eager_peak: int) -> float:
        return min(eager_peak, max(_PEAK_MARGIN * self.usage.peak, _LEAST_OF_EAGER * eager_peak))
