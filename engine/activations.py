"""Holds what forward saves for backward. For each unit that is one of three things:

    its input on the host     the first `spill` blocks, when the device cannot hold them all
    its input on the device   from which backward recomputes the unit
    its activations           the last `keep` blocks, when there is memory to spare

Which of them it is changes no result.
"""

from concurrent.futures import Future

import torch
from torch import Tensor

from engine.device import Device, wait
from engine.lanes import Lanes
from engine.placement import Placement
from engine.runner import Tape
from layers.unit import Unit, lowest_trained

KEPT_MARGIN = 0.05  # the plan leaves this fraction of the kept activations' size free beside them


class SavedActivations:
    def __init__(self, units: list[Unit], device: Device, lanes: Lanes, placement: Placement) -> None:
        self._units = units
        self._device = device
        self._lanes = lanes
        self._most_kept = (1 + KEPT_MARGIN) * placement.keep_bytes
        self._lowest = lowest_trained(units)  # nothing waits below it
        spilled = placement.spilled(self._lowest)
        self._buffers = {i: device.pinned(placement.spill_size, device.dtype) for i in spilled}
        self._first_kept = max(spilled.stop, len(units) - 1 - placement.keep)
        self._tapes: dict[int, list[Tape]] = {}
        self._on_host: dict[int, list[Tensor]] = {}
        self._leaving: tuple[list[Tensor], Future] | None = None
        self._returning: Future | None = None
        self._kept_bytes = self._last_kept = 0

    def keeps_activations(self, i: int) -> bool:
        """Decides for unit i's next micro-batch. The plan has only estimated their size, so the bytes are counted."""
        return i >= self._first_kept and self._kept_bytes + self._last_kept < self._most_kept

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
        """Comes between forward and backward."""
        self._kept_bytes = self._last_kept = 0  # the next forward counts anew
        self._free_what_has_left()
        self._fetch(len(self._units) - 2)

    def take(self, i: int) -> list[Tape]:
        """Returns unit i's tapes, ready for backward. The inputs of the unit before start on their way back."""
        wait(self._returning)  # spilled inputs are read only once they are back
        self._fetch(i - 1)
        return self._tapes.pop(i, [])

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
            buffers = [self._device.empty(copy.shape, copy.dtype) for copy in copies]
            for tensor, buffer in zip(self._tensors(i), buffers):
                tensor.data = buffer
            self._returning = self._lanes.move("upload", "inputs", self._units[i].name, buffers, copies)

    def _tensors(self, i: int) -> list[Tensor]:
        return [tensor for tape in self._tapes.get(i, []) for tensor in tape.tensors]


def _carve(buffer: Tensor, like: list[Tensor]) -> list[Tensor]:
    """Views tensors of those shapes and dtypes in `buffer`. The widest come first, so that all are aligned."""
    free = buffer.view(torch.uint8)
    views = {}
    for i, tensor in sorted(enumerate(like), key=lambda pair: -pair[1].itemsize):
        views[i] = free[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        free = free[tensor.nbytes :]
    return [views[i] for i in range(len(like))]
