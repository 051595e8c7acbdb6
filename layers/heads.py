"""The head's template for each use: giving the tokens' losses, weighing them, being a teacher, and learning from one.

A teacher's scores for a token are k + 1 log-probabilities, of its k likeliest ids and of all others together, and
then those ids. Two vocabularies may be padded differently, so both models' logits are cut to the `shared` ids.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layers.measure import Measured
from layers.unit import Side, Unit, Weights

_LEFT_OUT = -1e30  # as a logit; with -inf, a bucket that is empty would have no gradient but NaN


def token_losses(c: Any, w: Weights, x: Tensor, targets: Tensor) -> Tensor:  # (N, C), (N,) -> (N,)
    return F.cross_entropy(c.logits(w, x), targets, reduction="none")


def weighed(c: Any, w: Weights, x: Tensor, targets: Tensor) -> Tensor:
    return (token_losses(c, w, x, targets) * w["token_weights"]).sum()


def _in_buckets(logits: Tensor, ids: Tensor) -> Tensor:  # (N, V), (N, k) -> (N, k + 1)
    others = logits.scatter(1, ids, _LEFT_OUT).logsumexp(1, keepdim=True)
    return torch.cat((logits.gather(1, ids), others), dim=1).log_softmax(1)


def teach(c: Any, shared: int, k: int, w: Weights, x: Tensor, targets: Tensor) -> Tensor:  # -> (N, 2k + 1)
    logits = c.logits(w, x)[:, :shared]
    ids = logits.topk(k).indices
    return torch.cat((_in_buckets(logits, ids), ids.float()), dim=1)


def learn(c: Any, shared: int, k: int, w: Weights, x: Tensor, targets: Tensor) -> Tensor:
    """KL(teacher ‖ student), summed over the targets."""
    teacher, ids = w["teacher"][:, : k + 1], w["teacher"][:, k + 1 :].long()
    student = _in_buckets(c.logits(w, x)[:, :shared], ids)
    return ((teacher.exp() * (teacher - student)).sum(1) * (targets >= 0)).sum()


_bound = lru_cache(64)(partial)  # equal arguments give the same template, which is then compiled once


def head(usual: Unit, template: Callable[..., Tensor], c: Any, *arguments: int, **takes: tuple[int, ...]) -> Unit:
    """The model's head with one of those templates. `takes` has the shapes of its side tensors."""
    sides = {name: Side(shape, torch.float32) for name, shape in takes.items()}
    unit = replace(usual, template=_bound(template, c, *arguments), takes=usual.takes | sides)
    return replace(unit, costs=Measured(unit, "head", c.n_embd))
