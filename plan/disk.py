"""The disk that a run's checkpoints take."""

from typing import NamedTuple

from checkpoint.folder import Folder
from configure.settings import Settings
from engine.state import cold_bytes
from layers.unit import count_parameters
from plan.work import Work


class Disk(NamedTuple):
    checkpoint: int  # bytes in one
    older: int  # how many checkpoints stay beside the last, as weights alone
    total: int  # bytes for the last checkpoint, the one being written, and those older ones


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
    older = settings.keep_checkpoints - 1 if settings.always_save_checkpoint else settings.keep_checkpoints
    return Disk(checkpoint, older, 2 * checkpoint + older * weights)
