"""Checks the model's streamed gradients against plain autograd. Run it after changing model.py.

The blocks are kept, then recomputed, then run in tiles, and each time the oracle runs them whole.

python gradcheck.py [CONFIG.py ...] [--key=value ...]      train.py's settings; the model must fit twice over
"""

import sys
from dataclasses import replace

import torch

import cpu_adam
import model
from benchmarks.reference import Resident, tensors
from configure import settings
from configure.settings import Settings
from engine.device import Device
from engine.state import HostState
from runs.start import Origin, find_origin, open_engine, plan_run
from stream import Batch, Engine

_TOLERANCE = {"float32": 1e-4, "bfloat16": 3e-2}  # of a tensor's error, relative to its norm


def streamed_gradients(engine: Engine, batches: list[Batch], n_targets: int) -> tuple[float, dict[str, torch.Tensor]]:
    """The loss, and the gradients as they reach the optimizer, which is not run."""
    grads = {}

    def keep(state: HostState, grad: torch.Tensor, *_: object) -> None:
        grads.update({state.unit.prefix + name: g.float().clone() for name, g in state.layout.bind(grad).items()})

    loss = engine.step(batches, n_targets, cpu_adam.AdamW(0.0), update=keep).loss
    engine.drain()
    return loss, grads


def _relative_errors(got: dict[str, torch.Tensor], wanted: dict[str, torch.Tensor]) -> dict[str, float]:
    """Each over its own tensor's norm, or over a floor: some gradients, such as a key bias's, are mostly rounding."""
    floor = 1e-3 * max(g.norm() for g in wanted.values())
    return {name: float((got.get(name, torch.nan) - g).norm() / max(g.norm(), floor)) for name, g in wanted.items()}


def _errors(s: Settings, origin: Origin, batches: list[Batch], keep: int) -> dict[str, float]:
    device, n = Device(str(s.device), s.torch_dtype), s.rows * s.block_size
    plan = replace(plan_run(s, origin, device.ranks, show=False), keep=keep, spill=0)
    whole = model.units(replace(origin.shape, tile=0))
    with open_engine(s, origin, replace(plan, device=plan.device | {"kept activations": 2**62}), device) as engine:
        resident = Resident(whole, tensors(engine.states), device)
        loss, grads = streamed_gradients(engine, batches, n)
        errors = (
            {"the validation loss": abs(engine.loss(batches) / engine.loss(batches, whole) - 1)}
            if origin.shape.tile
            else {}
        )
    if not grads:
        sys.exit(f"FAILED: the streamed loss ({loss}) or a gradient is not finite")
    if origin.shape.tile and resident.backward(batches, n, key=1) != resident.backward(batches, n):
        resident = Resident(engine.units, resident.weights, device)  # a template's own noise falls otherwise in tiles
    errors["the loss"] = abs(loss / resident.backward(batches, n) - 1)
    wanted = {name: p.grad.cpu() for name, p in resident.weights.items() if p.grad is not None}
    return errors | _relative_errors(grads, wanted)


def main(argv: list[str]) -> None:
    s, given = settings.read(["--batch_size=2", "--gradient_accumulation_steps=2", "--block_size=32", *argv])
    s = replace(s, objective="cross_entropy", teacher=None)  # it is the blocks that are checked
    origin = find_origin(s, given)
    shape = (s.micro_batches, s.batch_size, s.block_size + 1)
    tokens = torch.randint(origin.shape.vocab_size, shape, generator=torch.Generator().manual_seed(s.seed))
    batches = [Batch(t[:, :-1], t[:, 1:], i) for i, t in enumerate(tokens)]
    whole = replace(s, tile_size=max(s.tile_size, s.block_size))
    in_tiles = replace(s, tile_size=min(s.tile_size, max(4, s.block_size * 2 // 3)), dropout=0.0)  # masks follow tiles
    largest = 0.0
    for way, its_s, keep in (("kept", whole, origin.shape.n_layer), ("recomputed", whole, 0), ("tiled", in_tiles, 0)):
        errors = _errors(its_s, replace(origin, shape=settings.for_run(origin.shape, its_s)), batches, keep)
        if wrong := [
            f"{name} (by {error:.1e})" for name, error in errors.items() if not error < _TOLERANCE[str(s.dtype)]
        ]:
            hint = "; tokens may meet only inside notes.across" * (way == "tiled")
            sys.exit(f"FAILED: {way} blocks differ from autograd in {', '.join(wrong)}{hint}")
        largest = max(largest, *errors.values())
    print(
        f"ok: the loss and {len(errors) - 2} gradients agree with autograd when kept, recomputed and tiled; the "
        f"largest error is {largest:.1e}"
    )
