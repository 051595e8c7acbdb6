"""The mixture-of-experts (MoE) layer that the families share: routing, the balance loss, and SwiGLU experts.

B sequences, T positions, C width, E experts, k chosen for each token.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from common.errors import Refusal
from layers.grouped import Groups
from layers.notes import Notes, Statistics
from layers.unit import Shapes, Unit, Weights, bound
from model import GPT
from zoo import configs


@dataclass(frozen=True)
class Mixture(GPT):
    n_experts: int = 0
    n_active: int = 0  # for each token
    expert_width: int = 0
    router_loss: float = 0.0  # the balance loss's coefficient
    balance_each_layer: bool = False

    def block(self, layer: int) -> Unit:
        unit = super().block(layer)
        if not any(".experts." in name for name in unit.shapes):
            return unit
        statistics: Shapes = {"expert_counts": (self.n_experts,), "router_probs": (self.n_experts,)}
        return unit.with_penalty(statistics, bound(_balance_loss, self))

    @property
    def widest(self) -> int:
        return max(super().widest, self.n_active * max(2 * self.expert_width, self.n_embd))


def route(model: Mixture, logits: Tensor, notes: Notes) -> Tensor:  # (B, T, E) -> the top-k indices (B, T, k)
    # A compiled recompute may round a near tie the other way, so backward is told what forward chose.
    (indices,) = notes.remember("routing", lambda: (logits.detach().topk(model.n_active).indices,))
    if notes.mask is not None:
        notes.note("expert_counts", torch.zeros_like(logits, dtype=torch.float32).scatter(2, indices, 1.0))
        notes.note("router_probs", logits.float().softmax(-1))
    return indices


def _balance_loss(model: Mixture, totals: Statistics) -> tuple[Tensor | None, Statistics]:
    """This is transformers' loss, which is k at perfect balance. The totals are (layers, E)."""
    counts = totals["expert_counts"].detach()
    probs = totals["router_probs"]
    load = counts / counts.mean(1, keepdim=True)  # 1 is an even share of a layer's tokens
    if not model.balance_each_layer:  # transformers pools the layers, as if they were one
        counts, probs = counts.sum(0, keepdim=True), probs.sum(0, keepdim=True)
    tokens = counts.sum(1, keepdim=True) / model.n_active
    loss = model.n_experts * (counts / tokens * probs / tokens).sum(1).mean()
    figures = {"router_loss": loss, "expert_load_max": load.max(), "expert_load_min": load.min()}
    return model.router_loss * loss if model.router_loss else None, figures


def swiglu(model: Mixture, w: Weights, x: Tensor, indices: Tensor, routing_weights: Tensor) -> Tensor:
    """Adds up the chosen experts' outputs, by their routing weights (B, T, k)."""
    groups = Groups(indices, model.n_experts)
    gate, up = groups.project(w, "mlp.experts.gate_up_proj", groups.spread(x)).chunk(2, dim=-1)
    # The weights apply before the last matmul, so that backward does not need its output.
    hidden = F.silu(gate) * up * groups.sorted(routing_weights.to(x.dtype)[..., None])
    return groups.summed(groups.project(w, "mlp.experts.down_proj", hidden))


def swiglu_shapes(model: Mixture) -> Shapes:
    E, C, width = model.n_experts, model.n_embd, model.expert_width
    return {
        "mlp.gate.weight": (E, C),
        "mlp.experts.gate_up_proj": (E, 2 * width, C),
        "mlp.experts.down_proj": (E, C, width),
    }


def read_sizes(config: configs.Config, width_key: str) -> dict[str, Any]:
    n_experts = configs.size(config, "num_experts", "num_local_experts")
    n_active = configs.size(config, "num_experts_per_tok", "experts_per_token")
    if n_active > n_experts:
        raise Refusal(f"num_experts_per_tok={n_active} is more than the {n_experts} experts")
    return {"n_experts": n_experts, "n_active": n_active, "expert_width": configs.size(config, width_key)}
