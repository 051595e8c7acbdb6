"""The machine that a plan is for: this one, or one that a dry run describes."""

from typing import NamedTuple

import torch

from checkpoint.outdir import OutDir
from common import cards, host
from common.cards import Card
from common.errors import Refusal
from configure.settings import Settings
from engine.ranks import Ranks


class Machine(NamedTuple):
    ranks: Ranks
    host_free: int  # bytes, for all the ranks on this host
    device_free: int | None = None  # bytes, for one rank; None if the device has no memory of its own
    unified_memory: bool = True  # what the device holds takes host memory, as on the CPU and the DGX Spark
    card: Card | None = None  # the GPU's rates, for predictions


def this_machine(device: str, ranks: Ranks) -> Machine:
    if device == "cpu":
        return Machine(ranks, host.free_memory())
    if device != "cuda" and ranks.local_size > 1:
        raise Refusal(f"device={device} would put {ranks.local_size} ranks on one GPU; use --device=cuda")
    index = int(device.partition(":")[2] or ranks.local_rank)
    if index >= torch.cuda.device_count():
        raise Refusal(f"{ranks.local_size} ranks on this host, but only {torch.cuda.device_count()} CUDA devices")
    host_free = host.free_memory()  # this comes first, as the plan's reserve counts what CUDA's context takes
    gpu = torch.cuda.get_device_properties(index)
    device_free = None if gpu.is_integrated else torch.cuda.mem_get_info(index)[0]
    return Machine(ranks, host_free, device_free, bool(gpu.is_integrated), cards.recognise(gpu.name))


def with_card(card: Card, ranks: Ranks) -> Machine:
    memory = int(card.rates.memory_gb * 1e9)
    if card.unified_memory:
        return Machine(ranks, memory, card=card)
    return Machine(ranks, host.free_memory(), memory, False, card)


def machine_for(settings: Settings, ranks: Ranks, checkpoints: int = 0) -> Machine:
    """`checkpoints` is the bytes that the run needs in its out_dir, which may be in RAM."""
    gpu_gb, host_gb = settings.gpu_memory_gb, settings.host_memory_gb
    may_be_elsewhere = settings.dry_run and settings.device != "cpu"
    if may_be_elsewhere and settings.machine:
        machine = with_card(cards.named(settings.machine), ranks)
    elif may_be_elsewhere and gpu_gb is not None:
        alike = [card for card in cards.CARDS.values() if card.rates.memory_gb == gpu_gb and not card.unified_memory]
        machine = Machine(ranks, host.free_memory(), unified_memory=False, card=alike[0] if alike else None)
    else:
        machine = this_machine(str(settings.device), ranks)
        out = OutDir(settings.out_dir, ranks)
        if settings.save and not settings.eval_only and host.file_system(out.path) in host.RAM_BACKED:
            machine = machine._replace(host_free=machine.host_free - max(0, checkpoints - out.used()))
    if gpu_gb is not None:
        machine = machine._replace(device_free=int(gpu_gb * 1e9))
    return machine if host_gb is None else machine._replace(host_free=int(host_gb * 1e9))
