"""The processes of a `torchrun` job. With one process, every call here is trivial.

Collectives issued from two threads pair up crosswise, with wrong sums and no error. So tensors go through the
engine's network lane alone, and `agree`, which the main thread calls, has a process group of its own.
"""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from common.errors import Refusal

_T = TypeVar("_T")
# torch 2.13 renamed these two.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class Ranks:
    def __init__(self) -> None:
        self.rank = int(os.environ.get("RANK", 0))
        self.size = int(os.environ.get("WORLD_SIZE", 1))
        self.local_rank = int(os.environ.get("LOCAL_RANK", 0))
        self.local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # ranks that share this host

    def connect(self, device: torch.device) -> None:
        if self.size > 1:
            backend, bound = ("nccl", device) if device.type == "cuda" else ("gloo", None)
            dist.init_process_group(backend, timeout=timedelta(minutes=30), device_id=bound)  # fails before the load
            self._control = dist.new_group(backend="gloo", timeout=timedelta(hours=4))  # outlasts a load or a save

    def close(self) -> None:
        if self.size > 1:
            dist.destroy_process_group()

    def shard(self, flat: Tensor) -> Tensor:
        return flat.chunk(self.size)[self.rank]

    def gather(self, flat: Tensor) -> None:
        """Fills the other ranks' shards of `flat`."""
        self._call(_all_gather, flat, self.shard(flat))

    def reduce(self, flat: Tensor) -> Tensor:
        """Returns this rank's shard of the sum of all ranks' `flat`, in place."""
        self._call(_reduce_scatter, self.shard(flat), flat)
        return self.shard(flat)

    def total(self, value: Tensor) -> float:
        """Sums a scalar over all ranks. It waits for the calling thread's stream."""
        self.add_up(value)
        return value.item()

    def add_up(self, values: Tensor) -> None:
        """Sums over all ranks, in place."""
        self._call(dist.all_reduce, values)

    def agree(self, value: _T) -> list[_T]:
        """Returns every rank's `value`, once all have got here."""
        values = [value] * self.size
        if self.size > 1:
            self._call(dist.all_gather_object, values, value, group=self._control)
        return values

    def together(self, job: Callable[[], Any], everyone: bool = True) -> Any:
        """Runs `job` on every rank, or on the first alone. A refusal or an I/O error anywhere is raised everywhere."""
        result = failure = None
        try:
            if everyone or self.rank == 0:
                result = job()
        except (Refusal, OSError) as error:
            failure = error
        for any_failure in filter(None, self.agree(failure)):
            raise any_failure
        return result

    def _call(self, collective: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        if self.size > 1:
            try:
                collective(*args, **kwargs)
            except RuntimeError as error:
                raise Refusal(f"rank {self.rank} lost touch with another rank: {str(error)[:300]}") from None
