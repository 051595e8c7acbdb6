"""Side tensors: named tensors (B, T, ...) that a batch carries, or that a unit leaves for later units.

A unit finds those that it takes among its weights, and their gradients add up as a weight's do.
They stay on the device for the whole step.
"""

import torch
from torch import Tensor

from common.errors import Refusal
from engine.device import Device
from layers.notes import Statistics
from layers.unit import Unit, Weights


class Sides:
    """Those of one micro-batch."""

    def __init__(self, carried: Weights, device: Device) -> None:
        self._tensors = {name: device.put(tensor) for name, tensor in carried.items()}
        self._wanted: set[str] = set()  # those whose giver takes part in backward
        self._gradients: Weights = {}

    def carry(self, name: str, tensor: Tensor) -> None:
        self._tensors[name] = tensor

    def taken_by(self, unit: Unit) -> Weights:
        if missing := sorted(unit.takes.keys() - self._tensors.keys()):
            raise Refusal(f"{unit.name} takes {missing[0]}, which no earlier unit gives and the batch does not carry")
        return {name: self._tensors[name] for name in unit.takes}

    def keep_from(self, unit: Unit, noted: Statistics, for_backward: bool = False) -> None:
        """Takes what the unit gives out of what it has noted."""
        for name in unit.gives:
            # A copy: it may be a view of a weight, whose slot will be filled again, and the head cuts it into views.
            self._tensors[name] = noted.pop(name).clone(memory_format=torch.contiguous_format)
            if for_backward and self._tensors[name].is_floating_point():
                self._wanted.add(name)

    def sums(self, unit: Unit) -> Weights:
        """Where the gradients of what the unit takes add up."""
        return {name: self._gradient(name) for name in unit.takes if name in self._wanted}

    def seeds(self, unit: Unit) -> Statistics:
        """The gradients of what the unit gives, which are complete by the time backward reaches it."""
        return {name: self._gradient(name).to(self._tensors[name].dtype) for name in unit.gives if name in self._wanted}

    def _gradient(self, name: str) -> Tensor:
        if name not in self._gradients:
            self._gradients[name] = torch.zeros_like(self._tensors[name], dtype=torch.float32)
        return self._gradients[name]
