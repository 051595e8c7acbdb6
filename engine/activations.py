"""What waits between the forward pass and the backward pass. For each unit it is one of three things:

    an input on the host      the first `spill` blocks, when the device cannot hold them all
    an input on the device    from which backward recomputes the unit
    a kept graph              the last `keep` blocks, when there is memory to spare

Which of them it is changes no result.
"""

from concurrent.futures import Future

import torch
from torch import Tensor

from engine.device import Device, wait
from engine.lanes import Lanes
from engine.runner import Tape
from layers.unit import Unit, lowest_trained

_MARGIN = 0.05  # of the kept graphs' size, which the plan leaves free beside them


class Waiting:
    def __init__(
        self, units: list[Unit], device: Device, lanes: Lanes, spill: int, spill_size: int, keep: int, keep_bytes: float
    ) -> None:
        self._units, self._device, self._lanes, self._keep_bytes = units, device, lanes, keep_bytes
        self._lowest = lowest_trained(units)  # nothing waits below it
        first = max(1, self._lowest)
        self._buffers = {i: device.pinned(spill_size, device.dtype) for i in range(first, first + spill)}
        self._first_kept = max(first + spill, len(units) - 1 - keep)
        self._tapes: dict[int, list[Tape]] = {}
        self._on_host: dict[int, list[Tensor]] = {}
        self._leaving: tuple[list[Tensor], Future] | None = None
        self._returning: Future | None = None
        self._kept_bytes = self._last_kept = 0

    def keeps_graph(self, i: int) -> bool:
        """For unit i's next micro-batch. The plan has only estimated what a graph holds, so the bytes are counted."""
        return i >= self._first_kept and self._kept_bytes + self._last_kept < (1 + _MARGIN) * self._keep_bytes

    def add(self, i: int, tape: Tape) -> None:
        if i >= self._lowest:
            self._tapes.setdefault(i, []).append(tape)
            self._kept_bytes += tape.kept_bytes
            self._last_kept = tape.kept_bytes or self._last_kept

    def forward_ended(self, i: int) -> None:
        """Unit i's inputs leave for the host while the next unit runs."""
        self._free_what_has_left()
        if i in self._buffers:
            tensors = self._tensors(i)
            needed = sum(tensor.nbytes for tensor in tensors)
            if needed > self._buffers[i].nbytes:  # a step of conversations may have more padding than was planned for
                self._device.unpin(self._buffers.pop(i))  # the last step has fetched all that was in it
                self._buffers[i] = self._device.pinned(needed + needed // 10, torch.uint8)
            self._on_host[i] = _carve(self._buffers[i], tensors)
            sources = [tensor.detach() for tensor in tensors]
            left = self._lanes.move("download", "inputs", self._units[i].name, self._on_host[i], sources)
            self._leaving = tensors, left

    def turn_around(self) -> None:
        """Between the passes."""
        self._last_kept = 0
        self._free_what_has_left()
        self._fetch(len(self._units) - 2)

    def take(self, i: int) -> list[Tape]:
        """Unit i's tapes, ready for backward. The inputs of the unit before start on their way back."""
        wait(self._returning)  # spilled inputs are read only once they are back
        self._fetch(i - 1)
        tapes = self._tapes.pop(i, [])
        self._kept_bytes -= sum(tape.kept_bytes for tape in tapes)
        return tapes

    def _free_what_has_left(self) -> None:
        if self._leaving:
            tensors, left = self._leaving
            wait(left)  # they are whole on the host before their memory is used again, and before they are fetched
            for tensor in tensors:
                tensor.data = self._device.empty(0, tensor.dtype)
            self._leaving = None

    def _fetch(self, i: int) -> None:
        if i in self._on_host:
            copies = self._on_host.pop(i)
            places = [self._device.empty(copy.shape, copy.dtype) for copy in copies]
            for tensor, place in zip(self._tensors(i), places):
                tensor.data = place
            self._returning = self._lanes.move("upload", "inputs", self._units[i].name, places, copies)

    def _tensors(self, i: int) -> list[Tensor]:
        return [tensor for tape in self._tapes.get(i, []) for tensor in tape.tensors]


def _carve(buffer: Tensor, like: list[Tensor]) -> list[Tensor]:
    """Tensors of those shapes and dtypes in `buffer`. The widest come first, so that all are aligned."""
    free, parts = buffer.view(torch.uint8), {}
    for i, tensor in sorted(enumerate(like), key=lambda pair: -pair[1].itemsize):
        parts[i] = free[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        free = free[tensor.nbytes :]
    return [parts[i] for i in range(len(like))]
