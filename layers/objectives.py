"""Objectives: plain functions from the losses of a step's tokens to the scalar that is minimised.

Add one here, and choose it with --objective=NAME. It gets the whole step, however that was cut into micro-batches and
ranks, and the run's settings. It returns the loss, and figures for the log.

cross_entropy and distill are sums over the tokens, so they need no function here, and no second pass of the head.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Tokens:
    """Each field is (sequences, positions), and 0 where there is no target. In pairs, chosen and rejected alternate."""

    losses: Tensor  # the cross-entropy of each target
    trained: Tensor  # 1 for a target
    reference: Tensor  # the losses of the model that the run began with, if the objective asks for them


@dataclass(frozen=True)
class Objective:
    function: Callable[[Tokens, Any], tuple[Tensor, dict[str, Tensor]]] | None = None
    pairs: bool = False  # its data is from prepare.py --pairs=True
    reference: bool = False


OBJECTIVES = {"cross_entropy": Objective(), "distill": Objective()}


def objective(pairs: bool = False, reference: bool = False) -> Callable:
    def register(function: Callable) -> Callable:
        OBJECTIVES[function.__name__] = Objective(function, pairs, reference)
        return function

    return register


@objective(pairs=True, reference=True)
def dpo(tokens: Tokens, settings: Any) -> tuple[Tensor, dict[str, Tensor]]:
    rewards = settings.dpo_beta * (tokens.reference - tokens.losses).sum(1)
    chosen, rejected = rewards[0::2], rewards[1::2]
    margin = chosen - rejected
    figures = {
        "reward_chosen": chosen,
        "reward_rejected": rejected,
        "reward_margin": margin,
        "ranked_rightly": margin > 0,
    }
    return -F.logsigmoid(margin).mean(), {name: values.float().mean() for name, values in figures.items()}
