"""A model's compiled bfloat16 blocks beside float64 on the CPU, for values.py:  blocks.py FIGURES.json [settings]

For each kind of block and each tensor it writes our error, and that of the same block run eagerly in bfloat16.
"""

import json
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from common.numerics import relative_error
from configure import settings
from engine.device import Device
from engine.runner import Runner
from layers import delta, fla, kernels
from layers.bounds import bounds_of
from layers.notes import Notes
from runs import selfcheck
from runs.source import find_source

# Each error is the median of so many. A gradient of a number or two, such as A_log's, may nearly cancel in one draw,
# and its relative error then reaches 0.2 in the eager block too.
DRAWS = 3


def bounds_for(x):
    """Where shapes are dynamic, the one row is packed."""
    return bounds_of([x.size(1) - 100, 70, 1, 29], x.device) if kernels.dynamic_shapes else None


def on_device(runner, unit, w, x, dy, d_noted, keep, remembered=None):
    sums = {name: torch.zeros_like(w[name], dtype=torch.float32) for name in unit.trained}
    mask = torch.ones_like(x[..., 0], dtype=torch.bool)
    y, tape = runner.forward(unit, w, x, (), keep, mask, remembered=remembered, bounds=bounds_for(x))
    return {"y": y, "dx": tape.backward(sums, dy, d_noted), **sums}, tape.arguments["remembered"]


def in_float64(unit, w, x, dy, d_noted, remembered):
    w = {name: t.cpu().double().requires_grad_() for name, t in w.items()}
    x = x.cpu().double().requires_grad_()
    notes = Notes(torch.ones(x.shape[:2]), {name: tuple(t.cpu() for t in ts) for name, ts in remembered.items()})
    notes.bounds = bounds_for(x)
    with mock.patch.object(fla, "gated_delta_rule", delta.gated_delta_rule):
        y = unit.template(w, x, notes)
    penalty = sum((notes.statistics[name] * gradient.cpu()).sum() for name, gradient in d_noted.items())
    ((y * dy.cpu()).sum() + penalty).backward()
    return {"y": y.detach(), "dx": x.grad} | {name: w[name].grad for name in unit.trained}


def errors_of_one_draw(work, unit, device, runner):
    w, d_noted = selfcheck._random_weights(unit, device), selfcheck._statistics_gradients(work.units, unit, device)
    shape = (1, work.batch_size * work.block_size) if kernels.dynamic_shapes else (work.batch_size, work.block_size)
    x, dy = (device.put(torch.randn(*shape, unit.width).bfloat16()) for _ in range(2))
    for router in w.keys() & {"mlp.router.weight", "mlp.gate.weight"}:  # two experts get no token
        x[..., 0], w[router][:2, 0] = 8, -5
    ours, routing = on_device(runner, unit, w, x, dy, d_noted, keep=work.keeps_activations)
    eager, _ = on_device(Runner(), unit, w, x, dy, d_noted, False, routing)
    exact = in_float64(unit, w, x, dy, d_noted, routing)
    return {name: [float(relative_error(got[name].cpu(), exact[name])) for got in (ours, eager)] for name in exact}


def main(output, *words):
    work = find_source(*settings.read([word for word in words if word != "--dynamic-shapes"])).work
    device = Device("cuda", torch.bfloat16)
    kernels.dynamic_shapes = "--dynamic-shapes" in words
    runner = Runner(True, kernels.dynamic_shapes)
    figures = {}
    for unit in {unit.kind: unit for unit in work.units[1:-1]}.values():
        draws = []
        for seed in range(DRAWS):
            torch.manual_seed(seed)
            draws.append(errors_of_one_draw(work, unit, device, runner))
        for name in draws[0]:
            figures[f"{unit.name} {name}"] = np.median([draw[name] for draw in draws], axis=0).tolist()
    Path(output).write_text(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
