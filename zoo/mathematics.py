"""A fingerprint of what a model computes, whatever its weights: the outputs of a narrow copy on made-up weights.

Each unit runs on a fixed input of its own, on the CPU in float32, so rounding does not add up over the layers and an
edit to a late layer shows as well as one to the first. Dropout and the training loss are no part of it.
Checkpoints and scores store fingerprints, so the inputs here, and layers/probe.py's made-up weights, must not change.
"""

from dataclasses import replace
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from layers.architecture import Model
from layers.notes import Notes
from layers.probe import made_up_weights, noise
from layers.unit import Unit, Weights
from model import GPT
from zoo.experts import Mixture

Fingerprint = list[list[float]]  # a few numbers for each unit
POSITIONS = 37 * torch.arange(23)[None]  # far apart, so that slow rotations show
TOKENS = torch.arange(23)[None]
_TOLERANCE = 3e-4  # rounding gives under 1e-6, and another way to compute the rotation's angles up to 1e-4
_LOUD_HEAD = 8  # large logits show a cap on them


class _Notes(Notes):
    def keys_seen(self, window: int) -> int:
        return shortened(window)


def shortened(window: int) -> int:
    return window and 2 + window % 13


def narrow(model: GPT) -> GPT:
    """Keeps the depth, the size of a head, and the ratio of the heads to the width."""
    n_head = min(model.n_head, 4)
    n_embd = min(model.n_embd * n_head // model.n_head, 1024)
    n_kv_head = n_head if model.n_kv_head == model.n_head else 2 - n_head % 2
    sizes = {"n_hidden": min(model.n_hidden, 64), "vocab_size": 64, "pad_id": None}
    return replace(model, n_head=n_head, n_kv_head=n_kv_head, n_embd=n_embd, **sizes)  # type: ignore[arg-type]


def weights_of(unit: Unit) -> Weights:
    w = {name: t.contiguous() if t.ndim > 2 else t for name, t in made_up_weights(unit).items()}
    return w | {name: _LOUD_HEAD * w[name] for name in w.keys() & {"model.norm.weight"}}


def input_of(width: int) -> Tensor:
    """Every third token is so small that a norm's epsilon matters."""
    return noise("x", 1, TOKENS.size(1), width) * torch.where(TOKENS % 3 == 1, 1e-3, 1.0)[..., None]


def summary(output: Tensor) -> list[float]:
    directions = noise("directions", 6, output.numel()).double()
    return [float(f"{value:.7g}") for value in (directions @ output.flatten().double()).tolist()]


@torch.no_grad()
def _outputs(model: GPT) -> Fingerprint:
    *body, head = model.units()
    x = input_of(model.n_embd)
    sides: Weights = {}
    known: dict[tuple, list[float]] = {}
    for unit in (unit for unit in body if unit.kind not in known):
        notes = _Notes(takes=tuple(unit.takes), positions=POSITIONS)
        made_up = {
            name: noise(name, *TOKENS.shape, *side.shape).abs().to(side.dtype) for name, side in unit.takes.items()
        }
        w = weights_of(unit) | {name: sides.get(name, made_up[name]) for name in unit.takes}
        known[unit.kind] = summary(unit.template(w, TOKENS if unit.role == "embedding" else x, notes))
        sides |= {name: side.flip(1) for name, side in notes.given.items()}  # or a taker would get just its own values
    return [*(known[unit.kind] for unit in body), summary(model.logits(weights_of(head), x[0]))]


@lru_cache(16)
def probed(model: GPT) -> tuple[GPT, Fingerprint]:
    """Returns the copy that was run too. That keeps the model's width if a fork's code needs its real sizes."""
    model = replace(model, dropout=0.0)
    if isinstance(model, Mixture):
        model = replace(model, expert_width=min(model.expert_width, 16))
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        try:
            return narrow(model), _outputs(narrow(model))
        except Exception:  # a mistake shows again below
            pass
        return model, _outputs(model)


def fingerprint(model: Model) -> Fingerprint:
    """It is empty for a bridged model, whose mathematics is transformers' own."""
    return probed(model)[1] if isinstance(model, GPT) else []


def difference(then: Fingerprint, now: Fingerprint) -> str | None:
    """Names the first unit that computes something else, beyond rounding."""
    if len(then) != len(now):
        return "the model"
    for i, (a, b) in enumerate(zip(then, now)):
        if (
            np.linalg.norm(np.subtract(a, b)) > _TOLERANCE * np.linalg.norm(a)
            or np.isfinite(a).all() != np.isfinite(b).all()
        ):
            return "the embedding" if i == 0 else "the head" if i == len(now) - 1 else f"block {i - 1}"
    return None
