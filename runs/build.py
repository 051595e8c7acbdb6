"""Builds the engine for a plan, and fills in its weights."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import torch

import cpu_adam
from checkpoint.folder import Folder
from checkpoint.load import Loaded, load
from common import gpu, host
from engine import state
from engine.device import Device
from engine.disk import Scratch
from engine.runner import Runner
from layers import kernels
from plan.memory import Plan
from runs import selfcheck
from stream import Engine


@contextlib.contextmanager
def open_engine(plan: Plan, threads: int | None = None) -> Iterator[Engine]:
    """Checks the model and its kernels, and then allocates the host state and the device's buffers."""
    work, ranks = plan.work, plan.machine.ranks
    device = Device(work.device, work.dtype, ranks)
    placements = ranks.agree((plan.machine.device_free or 0, plan.placement))
    if len({placement.resident for _, placement in placements}) > 1:  # all ranks must gather the same segments
        plan = plan._replace(placement=min(placements, key=lambda pair: pair[0])[1])
    threads = threads or max(1, host.cores() // ranks.local_size)
    if not work.on_gpu:
        torch.set_num_threads(threads)
    if work.compile:
        gpu.refuse_without_compiler()
    kernels.dynamic_shapes = work.variable_length
    runner = Runner(work.compile, work.variable_length)

    trained = {unit.prefix + name: shape for unit in work.units for name, shape in unit.trained.items() if work.trains}
    for name, shape in trained.items():
        cpu_adam.checked_rule_for(name, shape, cpu_adam.AdamW(1e-3, weight_decay=0.1))
    work.model.verify(work.block_size)
    if work.on_gpu:
        selfcheck.run(plan, device, runner)

    with contextlib.ExitStack() as stack:
        scratch = None
        if work.state_dir and plan.sizes.on_disk:
            scratch = Scratch(Path(work.state_dir).expanduser(), plan.sizes.optimizer_on_disk // ranks.local_size)
            stack.callback(scratch.close)
        if work.trains and not cpu_adam.kernel() and (scratch or ranks.size > 1):
            cpu_adam.check_elementwise(trained)
        stack.callback(device.close)
        states = state.allocate(work.units, device, work.trains, scratch, plan.sizes.on_disk)
        adam_threads = max(1, threads - 1) if work.on_gpu else threads  # a core stays free to feed the GPU
        engine = Engine(work.units, states, device, runner, plan.placement, work.clip, adam_threads)
        stack.callback(engine.close)
        yield engine


def fill_weights(engine: Engine, folder: Folder | None, seed: int = 0, optimizer: bool = False) -> Loaded | None:
    """Loads the folder's weights. Without a folder they start at random, and so do new adapters and a fork's own."""
    if not folder:
        state.initialise(engine.states, seed)
        return None
    loaded = load(folder, engine.states, engine.device.ranks, optimizer)
    new = {name: s for name, s in engine.states.items() if s.unit.full_shapes.keys() - loaded.stored.keys()}
    state.initialise(new, seed, loaded.stored)
    return loaded
