"""A model's compiled bfloat16 blocks beside float64 on the CPU, for values.py:  blocks.py FIGURES.json [settings]

For each kind of block and each tensor it writes our error, and that of the same block run eagerly in bfloat16.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch

import model
from configure import settings
from engine.device import Device
from engine.runner import Runner
from layers import kernels
from layers.notes import Notes
from runs import selfcheck
from runs.start import find_origin

# Each error is the median of so many. A gradient of a number or two, such as A_log's, may nearly cancel in one draw,
# and its relative error then reaches 0.2 in the eager block too.
DRAWS = 3


def on_device(runner, unit, w, x, dy, seeds, keep, remembered=None):
    sums = {name: torch.zeros_like(w[name], dtype=torch.float32) for name in unit.trained}
    real = torch.ones_like(x[..., 0], dtype=torch.bool)
    y, tape = runner.record(unit, w, x, (), keep, real, remembered=remembered)
    return {"y": y, "dx": tape.backward(sums, dy, seeds), **sums}, tape.given["remembered"]


def in_float64(unit, w, x, dy, seeds, remembered):
    w = {name: t.cpu().double().requires_grad_() for name, t in w.items()}
    x = x.cpu().double().requires_grad_()
    notes = Notes(torch.ones(x.shape[:2]), {name: tuple(t.cpu() for t in ts) for name, ts in remembered.items()})
    y = unit.template(w, x, notes=notes)
    ((y * dy.cpu()).sum() + sum((notes.statistics[name] * seed.cpu()).sum() for name, seed in seeds.items())).backward()
    return {"y": y.detach(), "dx": x.grad} | {name: w[name].grad for name in unit.trained}


def errors_of_one_draw(s, c, units, unit, device, runner):
    w, seeds = selfcheck._random_weights(unit, device), selfcheck._seeds(units, unit, device)
    x, dy = (device.put(torch.randn(s.batch_size, s.block_size, c.n_embd).bfloat16()) for _ in range(2))
    for router in w.keys() & {"mlp.router.weight", "mlp.gate.weight"}:  # two experts get no token
        x[..., 0], w[router][:2, 0] = 8, -5
    ours, routing = on_device(runner, unit, w, x, dy, seeds, keep=s.recompute == "auto")
    eager, _ = on_device(Runner(), unit, w, x, dy, seeds, False, routing)
    exact = in_float64(unit, w, x, dy, seeds, routing)
    return {name: [selfcheck._error(got[name], exact[name]) for got in (ours, eager)] for name in exact}


def main(output, *words):
    s, given = settings.read([word for word in words if word != "--ragged"])
    c, device = find_origin(s, given).shape, Device("cuda", torch.bfloat16)
    kernels._shapes_vary = "--ragged" in words
    units, runner, figures = model.units(c), Runner(True, kernels._shapes_vary, c.length_multiple), {}
    for unit in {unit._kind: unit for unit in units[1:-1]}.values():
        draws = []
        for seed in range(DRAWS):
            torch.manual_seed(seed)
            draws.append(errors_of_one_draw(s, c, units, unit, device, runner))
        for name in draws[0]:
            figures[f"{unit.name} {name}"] = np.median([draw[name] for draw in draws], axis=0).tolist()
    Path(output).write_text(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
