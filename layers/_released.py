"""Functions that model.py has released, for forks that copy the block and state its costs. Nothing here is used.

model.py exports them. `c` is a GPT, whose own parts they call.
"""

from typing import Any

import torch
from torch import Tensor

from layers import costs
from layers.attention import attention_costs
from layers.costs import Costs, Load
from layers.notes import Notes
from layers.tuning import A, B, linear  # noqa: F401
from layers.unit import Weights
from tiles import tiled  # noqa: F401


def dropout(c: Any, x: Tensor) -> Tensor:
    return c.drop(x)


def positions_of(x: Tensor) -> Tensor:  # (B, T, C) -> (1, T)
    return torch.arange(x.size(1), device=x.device)[None]


def after_attention(
    c: Any, w: Weights, x: Tensor, attended: Tensor, out_proj: str = "self_attn.o_proj"
) -> tuple[Tensor]:
    x = x + c.drop(linear(w, out_proj, attended))
    return (x + c.drop(c.mlp(w, c.norm(w, "post_attention_layernorm", x), Notes())),)


def before_attention(c: Any, w: Weights, x: Tensor, positions: Tensor) -> tuple[Tensor, ...]:
    return c.qkv(w, c.norm(w, "input_layernorm", x), Notes(positions=positions))


def logits(c: Any, w: Weights, x: Tensor) -> Tensor:
    return c.logits(w, x)


def before_costs(c: Any, load: Load) -> Costs:
    C, Q, KV = c.n_embd, c.n_head * c.head_dim, c.n_kv_head * c.head_dim
    rest = Costs(
        saved=load.size(c.head_dim),  # the cosines and sines
        saved_compiled=load.size(c.head_dim + (Q + KV) * c.qk_norm),
        forward_scratch=load.size(6 * C + Q + KV),
        forward_traffic=load.traffic(2 * C + 2 * Q + 2 * KV),
        backward_traffic=load.traffic(13 * C + 5 * Q + 6 * KV),
    )
    qk_norms = Costs(saved=(4 + load.itemsize) * load.tokens * (Q + KV) * c.qk_norm)
    return costs.norm(load, C) + costs.product(load, C, Q + 2 * KV) + qk_norms + rest


def across_costs(c: Any, load: Load, window: int) -> Costs:
    return attention_costs(load, c.n_embd, c.n_head, c.n_kv_head, c.head_dim, window, long=c.tile > 0)


def residual_costs(c: Any, load: Load, n_in: int) -> Costs:
    """The output projection, the second norm, and both additions to the stream."""
    C = c.n_embd
    stream_and_masks = load.size(C) + 2 * load.tokens * C * (c.dropout > 0)
    rest = Costs(
        saved=stream_and_masks,
        saved_compiled=stream_and_masks,
        forward_traffic=load.traffic(7 * C),
        backward_traffic=load.traffic(11 * C),
    )
    return costs.product(load, n_in, C) + costs.norm(load, C) + rest


def mlp_costs(load: Load, C: int, hidden: int) -> Costs:
    swiglu = Costs(
        saved=load.size(4 * hidden),  # gate, up, the activation and the product
        saved_compiled=load.size(2 * hidden),
        scratch=load.size(2 * hidden + 2 * C),
        forward_scratch=load.size(3 * hidden + 3 * C),
        forward_traffic=load.traffic(3 * hidden),
        backward_traffic=load.traffic(6 * hidden),
    )
    return costs.product(load, C, 2 * hidden) + swiglu + costs.product(load, hidden, C, last=True)


def after_costs(c: Any, load: Load) -> Costs:
    return residual_costs(c, load, c.n_head * c.head_dim) + mlp_costs(load, c.n_embd, c.n_hidden)
