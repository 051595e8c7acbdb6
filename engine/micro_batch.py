"""One micro-batch on the device, on its way through a step.

It also holds the side tensors: named tensors (B, T, ...) that the batch carries, or that a unit gives to later units.
A unit finds those that it takes among its weights, and their gradients add up as a weight's do.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from common.errors import Refusal
from engine.batch import Batch
from engine.device import Device
from layers.notes import Statistics
from layers.unit import Unit, Weights

Chunk = slice | Tensor  # picks some of a micro-batch's B·T tokens


class MicroBatch:
    def __init__(self, batch: Batch, device: Device, with_mask: bool = False) -> None:
        for name, tensor in batch.side.items():
            if tensor.shape[:2] != batch.x.shape:
                raise Refusal(f"the side tensor {name} is {tuple(tensor.shape)}, in a batch of {tuple(batch.x.shape)}")
        self.number = batch.number
        self.x = device.put(batch.x)  # token ids, then each unit's output, and in backward that output's gradient
        self.targets = device.put(batch.y)
        self.mask = device.put(batch.mask) if with_mask else None
        self.bounds = batch.bounds(device.where)
        places = _places_for_the_head(batch.y.flatten())
        self._places = None if len(places) == batch.y.numel() else device.put(places)
        self.side = {name: device.put(tensor) for name, tensor in batch.side.items()}
        self._differentiated: set[str] = set()  # the side tensors whose giver takes part in backward
        self._side_gradients: Weights = {}

    def taken_by(self, unit: Unit) -> Weights:
        if missing := sorted(unit.takes.keys() - self.side.keys()):
            raise Refusal(f"{unit.name} takes {missing[0]}, which no earlier unit gives and the batch does not carry")
        return {name: self.side[name] for name in unit.takes}

    def receive(self, unit: Unit, noted: Statistics, for_backward: bool = False) -> None:
        """Moves what the unit gives out of what it has noted."""
        for name in unit.gives:
            # It is copied, as it may be a view of a weight, whose slot will be filled again.
            self.side[name] = noted.pop(name).clone(memory_format=torch.contiguous_format)
            if for_backward and self.side[name].is_floating_point():
                self._differentiated.add(name)

    def side_sums(self, unit: Unit) -> Weights:
        """Returns where the gradients of what the unit takes add up."""
        return {name: self._gradient(name) for name in unit.takes if name in self._differentiated}

    def side_gradients(self, unit: Unit) -> Statistics:
        """Returns the gradients of what the unit gives, which are complete by the time backward reaches it."""
        names = [name for name in unit.gives if name in self._differentiated]
        return {name: self._gradient(name).to(self.side[name].dtype) for name in names}

    def _gradient(self, name: str) -> Tensor:
        if name not in self._side_gradients:
            self._side_gradients[name] = torch.zeros_like(self.side[name], dtype=torch.float32)
        return self._side_gradients[name]

    def chunks(self, size: int) -> Sequence[Chunk]:
        """The head takes only the targets, and a chunk at a time, so that their logits never exist all at once."""
        if self._places is not None:
            return self._places.split(size)
        return [slice(start, start + size) for start in range(0, self.targets.numel(), size)]


def _places_for_the_head(targets: Tensor) -> Tensor:
    """Tokens without a target fill the places up to a multiple of 8, which one compiled graph can serve."""
    ignored = targets < 0
    n = 8 * max(1, math.ceil(int((~ignored).sum()) / 8))
    return ignored.argsort(stable=True)[:n]


def cut(tensors: Weights, chunk: Chunk) -> Weights:
    """Takes a chunk of tokens from each (B, T, ...) tensor."""
    return {name: tensor.flatten(0, 1)[chunk] for name, tensor in tensors.items()}
