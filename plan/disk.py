"""The disk that a run's checkpoints take."""

from typing import NamedTuple

from checkpoint.folder import Folder
from configure.settings import Settings
from engine.state import cold_bytes
from layers.unit import count_parameters
from plan.work import Work


class Disk(NamedTuple):
    checkpoint: int  # bytes in one
    whole: int  # how many stay
    older: int  # how many more stay, as weights alone
    total: int  # bytes for those, and for the one being written


def disk_for(settings: Settings, work: Work, source: Folder | None) -> Disk:
    """`source` has the weights that the run starts from, and may have more tensors that checkpoints carry along."""
    trained = count_parameters(work.units, trained_only=True)
    if work.lora:  # adapters are saved in fp32, and without their base
        weights, optimizer = 4 * trained, 8 * trained
    else:
        carried = source.carried_bytes(work.frozen, work.dtype.itemsize) if source else 0
        weights = work.dtype.itemsize * count_parameters(work.units) + carried
        optimizer = cold_bytes(work.dtype) * trained
    checkpoint = weights + optimizer if settings.save_optimizer else weights
    whole = settings.keep_optimizers
    older = max(0, settings.keep_checkpoints - whole) + (not settings.always_save_checkpoint)
    return Disk(checkpoint, whole, older, (whole + 1) * checkpoint + older * weights)
