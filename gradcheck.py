"""Checks the model's streamed gradients against plain autograd. Run it after changing model.py.

python gradcheck.py [CONFIG.py ...] [--key=value ...]      train.py's settings; the model must fit twice over
"""

from refusal import quit_on_ctrl_c, run_command

if __name__ == "__main__":
    quit_on_ctrl_c()

import sys

import torch

import cpu_adam
from configure import settings
from device import Device
from resident import Resident, tensors
from startup import find_origin, open_engine, plan_run
from state import HostState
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


def main(argv: list[str]) -> None:
    s, given = settings.read(["--batch_size=2", "--gradient_accumulation_steps=2", "--block_size=32", *argv])
    origin, device = find_origin(s, given), Device(str(s.device), s.torch_dtype)
    shape = (s.micro_batches, s.batch_size, s.block_size + 1)
    tokens = torch.randint(origin.shape.vocab_size, shape, generator=torch.Generator().manual_seed(s.seed))
    batches = [Batch(t[:, :-1], t[:, 1:], i) for i, t in enumerate(tokens)]
    with open_engine(s, origin, plan_run(s, origin, device.ranks, show=False), device) as engine:
        resident = Resident(engine.units, tensors(engine.states), device)
        loss, grads = streamed_gradients(engine, batches, s.rows * s.block_size)
    expected = resident.backward(batches, s.rows * s.block_size)
    wanted = {name: p.grad.cpu() for name, p in resident.weights.items() if p.grad is not None}
    if not grads:
        sys.exit(f"FAILED: the streamed loss ({loss}) or a gradient is not finite")
    errors = _relative_errors(grads, wanted)
    errors["the loss"] = abs(loss / expected - 1)
    if wrong := [f"{name} (by {error:.1e})" for name, error in errors.items() if not error < _TOLERANCE[str(s.dtype)]]:
        sys.exit(f"FAILED: streaming and autograd differ in {', '.join(wrong)}")
    print(
        f"ok: the loss and {len(wanted)} gradients agree with autograd; the largest error is {max(errors.values()):.1e}"
    )


if __name__ == "__main__":
    run_command(main)
