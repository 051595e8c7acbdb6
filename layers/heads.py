"""The head's other templates: for the tokens' losses, for a weighted sum of them, and for distillation.

A teacher's scores for a token are k + 1 log-probabilities, of its k likeliest ids and of all others together, and
then those k ids.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from layers.architecture import Model
from layers.notes import Notes
from layers.unit import Side, Unit, Weights, bound

_MASKED_LOGIT = -1e30  # with -inf, an empty bucket's gradient would be NaN


class Distillation(NamedTuple):
    shared_ids: int  # two vocabularies may be padded differently, so both models' logits are cut to this many
    top_k: int

    @property
    def width(self) -> int:
        return 2 * self.top_k + 1


def token_losses(head: Unit, model: Model) -> Unit:
    """Returns a head that gives each token's cross-entropy."""
    return replace(head, template=bound(_token_losses, model))


def weighted(head: Unit, model: Model) -> Unit:
    """Returns a head that sums the tokens' losses, times the side tensor `token_weights`."""
    takes = head.takes | {"token_weights": Side((), torch.float32)}
    return replace(head, template=bound(_weighted_loss, model), takes=takes)


def teacher(head: Unit, model: Model, distillation: Distillation) -> Unit:
    """Returns a head that gives each token's scores."""
    return replace(head, template=bound(_teacher_scores, model, *distillation))


def student(head: Unit, model: Model, distillation: Distillation) -> Unit:
    """Returns a head that sums KL(teacher ‖ student) over the targets, given the side tensor `teacher`."""
    takes = head.takes | {"teacher": Side((distillation.width,), torch.float32)}
    return replace(head, template=bound(_student_loss, model, *distillation), takes=takes)


def _token_losses(model: Model, w: Weights, x: Tensor, targets: Tensor, notes: Notes) -> Tensor:  # -> (N,)
    return F.cross_entropy(model.logits(w, x), targets, reduction="none")


def _weighted_loss(model: Model, w: Weights, x: Tensor, targets: Tensor, notes: Notes) -> Tensor:
    return (_token_losses(model, w, x, targets, notes) * w["token_weights"]).sum()


def _bucket_log_probs(logits: Tensor, ids: Tensor) -> Tensor:  # (N, V), (N, k) -> (N, k + 1)
    others = logits.scatter(1, ids, _MASKED_LOGIT).logsumexp(1, keepdim=True)
    return torch.cat((logits.gather(1, ids), others), dim=1).log_softmax(1)


def _teacher_scores(model: Model, shared: int, k: int, w: Weights, x: Tensor, targets: Tensor, notes: Notes) -> Tensor:
    logits = model.logits(w, x)[:, :shared]
    ids = logits.topk(k).indices
    return torch.cat((_bucket_log_probs(logits, ids), ids.float()), dim=1)  # (N, 2k + 1)


def _student_loss(model: Model, shared: int, k: int, w: Weights, x: Tensor, targets: Tensor, notes: Notes) -> Tensor:
    wanted = w["teacher"][:, : k + 1]
    ids = w["teacher"][:, k + 1 :].long()
    log_probs = _bucket_log_probs(model.logits(w, x)[:, :shared], ids)
    return ((wanted.exp() * (wanted - log_probs)).sum(1) * (targets >= 0)).sum()
