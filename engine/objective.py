"""Turns an objective over a whole step's tokens, such as DPO's, into a weight for each token's loss.

Forward ends before backward begins. So the head first gives each token's loss, the objective makes a scalar of them
all, and that scalar's gradient weights the head's usual pass. Every rank works on the whole step's losses.
"""

from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.device import Device
from engine.lanes import Lanes
from layers.objectives import Tokens
from layers.unit import Unit


class StepObjective(NamedTuple):
    function: Callable[[Tokens], tuple[Tensor, dict[str, Tensor]]]
    head: Unit  # it gives each token's loss
    trained: Tensor  # (sequences, T), as in `Tokens`
    reference: Tensor
    indices: list[Tensor]  # for each of this rank's micro-batches, which of the sequences it holds

    def on(self, device: Device) -> "StepObjective":
        indices = [device.put(tensor) for tensor in self.indices]
        return self._replace(trained=device.put(self.trained), reference=device.put(self.reference), indices=indices)

    def differentiate(self, losses: list[Tensor], lanes: Lanes) -> tuple[Tensor, list[Tensor], Future]:
        """Takes each micro-batch's (B, T) losses. Returns the objective, its gradients for them, and its figures."""
        table = torch.zeros_like(self.trained)
        longest = table.size(1)  # a micro-batch may be shorter, or be padded beyond it
        for indices, batch_losses in zip(self.indices, losses):
            table[:, : batch_losses.size(1)].index_copy_(0, indices, batch_losses[:, :longest])
        lanes.all_reduce([table])
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            loss, figures = self.function(Tokens(table.requires_grad_(), self.trained, self.reference))
            (gradient,) = torch.autograd.grad(loss, table)
        weights = [
            F.pad(gradient[indices], (0, batch_losses.size(1) - longest)).contiguous()
            for indices, batch_losses in zip(self.indices, losses)
        ]
        return loss.detach().double(), weights, lanes.fetch(figures)
