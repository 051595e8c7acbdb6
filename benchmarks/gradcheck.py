"""Checks the model's streamed gradients against plain autograd. Run it after changing model.py.

python bench.py gradcheck --n_layer=2 --qk_norm=True       it takes train.py's settings

The blocks are kept, then recomputed, then run in tiles, and each time the reference runs them whole.
"""

import math
import sys
from dataclasses import replace

import torch
from torch import Tensor

from benchmarks.options import plan_for
from benchmarks.reference import Resident, tensors
from common.numerics import relative_error
from configure.settings import Settings, read
from cpu_adam import AdamW
from engine.batch import Batch
from engine.state import HostState
from runs.build import fill_weights, open_engine
from stream import Engine

_TOLERANCE = {"float32": 1e-4, "bfloat16": 3e-2}  # of a tensor's error, relative to its norm


def streamed_gradients(engine: Engine, batches: list[Batch], n_targets: int) -> tuple[float, dict[str, Tensor]]:
    """Returns the loss, and the gradients as they reach the optimizer, which is not run."""
    grads = {}

    def keep(state: HostState, grad: Tensor, *_: object) -> None:
        grads.update({state.unit.prefix + name: g.float().clone() for name, g in state.layout.bind(grad).items()})

    loss = engine.step(batches, n_targets, AdamW(0.0), update=keep).loss
    engine.drain()
    return loss, grads


def _errors(settings: Settings, keep: bool) -> dict[str, float]:
    folder, plan = plan_for(settings)
    work = plan.work
    shape = (work.micro_batches, work.batch_size, work.block_size + 1)
    tokens = torch.randint(work.model.vocab_size, shape, generator=torch.Generator().manual_seed(settings.seed))
    batches = [Batch(ids[:, :-1], ids[:, 1:], number) for number, ids in enumerate(tokens)]
    n = tokens[..., 1:].numel()
    whole = work.model.units(work.options._replace(tile=0))
    placement = plan.placement._replace(keep=work.model.n_layer if keep else 0, keep_bytes=math.inf, spill=0)
    errors = {}
    with open_engine(plan._replace(placement=placement), settings.threads) as engine:
        fill_weights(engine, folder, settings.seed)
        reference = Resident(whole, tensors(engine.states), engine.device)
        loss, grads = streamed_gradients(engine, batches, n)
        if work.options.tile:
            errors["the validation loss"] = abs(engine.loss(batches) / engine.loss(batches, whole) - 1)
    if not grads:
        sys.exit(f"FAILED: the streamed loss ({loss}) or a gradient is not finite")
    if work.options.tile and reference.backward(batches, n, key=1) != reference.backward(batches, n):
        reference = Resident(engine.units, reference.weights, engine.device)  # a template's noise follows the tiles
    errors["the loss"] = abs(loss / reference.backward(batches, n) - 1)
    wanted = {name: weight.grad.cpu() for name, weight in reference.weights.items() if weight.grad is not None}
    floor = 1e-3 * max(grad.norm() for grad in wanted.values())  # some, such as a key bias's, are mostly rounding
    for name, grad in wanted.items():
        errors[name] = float(relative_error(grads.get(name, grad * math.nan), grad, grad.norm().clamp(min=floor)))
    return errors


def main(argv: list[str]) -> None:
    settings, _ = read(["--batch_size=2", "--gradient_accumulation_steps=2", "--block_size=32", *argv])
    settings = replace(settings, objective="cross_entropy", teacher=None)  # it is the blocks that are checked
    whole = replace(settings, tile_size=max(settings.tile_size, settings.block_size))
    tiled = replace(settings, tile_size=min(settings.tile_size, max(4, settings.block_size * 2 // 3)), dropout=0.0)
    largest = 0.0
    for way, variant in (("kept", whole), ("recomputed", whole), ("tiled", tiled)):
        errors = _errors(variant, keep=way == "kept")
        wrong = {name: error for name, error in errors.items() if not error < _TOLERANCE[str(settings.dtype)]}
        if wrong:
            listed = ", ".join(f"{name} (by {error:.1e})" for name, error in wrong.items())
            hint = "; tokens may meet only inside notes.across" if way == "tiled" else ""
            sys.exit(f"FAILED: {way} blocks differ from autograd in {listed}{hint}")
        largest = max(largest, *errors.values())
    model = settings.init_from if settings.pretrained else f"one of {settings.n_layer} layers from scratch"
    print(
        f"ok: the loss and {len(errors) - 2} gradients agree with autograd when kept, recomputed and tiled; the "
        f"largest error is {largest:.1e}. The model was {model}, with cross-entropy"
    )
