"""The expert layer that the families share: routing, its statistics, the balance loss, and SwiGLU experts.

B rows, T positions, C width, E experts, k chosen for each token, I an expert's width.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import model
from common.errors import Refusal
from layers.grouped import Groups
from layers.notes import Notes, Statistics
from model import GPT, Shapes, Unit, Weights
from zoo import configs

SWIGLU_PIECES = {  # Qwen's files may hold these stacks as a set of tensors for each expert
    "mlp.experts.gate_up_proj": ("mlp.experts.{}.gate_proj.weight", "mlp.experts.{}.up_proj.weight"),
    "mlp.experts.down_proj": ("mlp.experts.{}.down_proj.weight",),
}


@dataclass(frozen=True)
class Mixture(GPT):
    n_experts: int = 0
    n_active: int = 0  # for each token
    expert_width: int = 0
    router_loss: float = 0.0  # the balance loss's coefficient, which belongs to the run
    balance_each_layer: bool = False  # and so does this

    def block(self, layer: int) -> Unit:
        unit = super().block(layer)
        routes = any(".experts." in name for name in unit.shapes)
        return with_routing(self, unit) if routes else unit

    @property
    def widest(self) -> int:
        return max(super().widest, self.n_active * max(2 * self.expert_width, self.n_embd))


def read_sizes(config: dict[str, Any], width_key: str) -> dict[str, Any]:
    n_experts = configs.size(config, "num_experts", "num_local_experts")
    n_active = configs.size(config, "num_experts_per_tok", "experts_per_token")
    if n_active > n_experts:
        raise Refusal(f"num_experts_per_tok={n_active} is more than the {n_experts} experts")
    return {"n_experts": n_experts, "n_active": n_active, "expert_width": configs.size(config, width_key)}


def _route(c: Mixture, logits: Tensor, notes: Notes) -> Tensor:  # (B, T, E) -> (B, T, k)
    # A compiled recompute may round a near tie the other way, so backward is told what forward chose.
    (picks,) = notes.remember("picks", lambda: (logits.detach().topk(c.n_active).indices,))
    if notes.real is not None:
        notes.note("picks", torch.zeros_like(logits, dtype=torch.float32).scatter(2, picks, 1.0))
        notes.note("chances", logits.float().softmax(-1))
    return picks


def _balance(c: Mixture, totals: Statistics) -> tuple[Tensor | None, Statistics]:
    """transformers' loss, which is k at perfect balance. The totals are (layers, E)."""
    picks, chances = totals["picks"].detach(), totals["chances"]
    load = picks / picks.mean(1, keepdim=True)  # 1 is an even share of a layer's tokens
    if not c.balance_each_layer:  # transformers pools them, as if they were one layer
        picks, chances = picks.sum(0, keepdim=True), chances.sum(0, keepdim=True)
    tokens = picks.sum(1, keepdim=True) / c.n_active
    loss = c.n_experts * (picks / tokens * chances / tokens).sum(1).mean()
    figures = {"router_loss": loss, "expert_load_max": load.max(), "expert_load_min": load.min()}
    return c.router_loss * loss if c.router_loss else None, figures


def with_routing(c: Mixture, unit: Unit) -> Unit:
    statistics: Shapes = {"picks": (c.n_experts,), "chances": (c.n_experts,)}
    return unit.with_penalty(statistics, model.bound(_balance, c))


def swiglu(c: Mixture, w: Weights, x: Tensor, picks: Tensor, shares: Tensor) -> Tensor:
    """The chosen experts' outputs, added up by their `shares` (B, T, k)."""
    groups = Groups(picks, c.n_experts)
    gate, up = groups.project(w, "mlp.experts.gate_up_proj", groups.spread(x)).chunk(2, dim=-1)
    # Weighed before the last product, whose output backward then has no need of.
    hidden = F.silu(gate) * up * groups.sorted(shares.to(x.dtype)[..., None])
    return groups.summed(groups.project(w, "mlp.experts.down_proj", hidden))


def swiglu_shapes(c: Mixture) -> Shapes:
    E, C, width = c.n_experts, c.n_embd, c.expert_width
    return {
        "mlp.gate.weight": (E, C),
        "mlp.experts.gate_up_proj": (E, 2 * width, C),
        "mlp.experts.down_proj": (E, C, width),
    }
