"""The GPT: RMSNorm, rotary positions, grouped-query attention and SwiGLU, as pure functions.

A model is a list of units: the embedding, the blocks, the head. A unit is a table of named shapes and a
template, a function of (weights, x) that owns no tensor. Tensors carry their Hugging Face names.
Beside each part of a template stands what it costs. Other architectures are in zoo/, each a fork of the block.

B rows, T positions, C width, H heads, D head size, V vocabulary.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from layers import costs, rotary
from layers.attention import attend, attention_costs
from layers.costs import Costs, Load
from layers.notes import Notes
from layers.tuning import A, B, Tuning
from layers.unit import Shapes, Unit, Weights
from tiles import tiled

IGNORE = -100  # a target that carries no loss


@dataclass(frozen=True)
class GPT:
    n_layer: int
    n_embd: int
    n_head: int
    n_kv_head: int
    head_dim: int
    n_hidden: int
    vocab_size: int
    tie_embeddings: bool = False
    qk_norm: bool = False
    biases: tuple[str, ...] = ()  # the projections that have one, such as "q_proj"
    norm_eps: float = 1e-5
    rope_theta: float = 10000.0
    rope_scaling: tuple[float, ...] = ()  # as layers/rotary.py has it for the rope_type
    pad_id: int | None = None  # this token's embedding gets no gradient from its look-ups
    dropout: float = 0.0  # on the embedding and on both branches of each block
    tile: int = 0  # tokens in a tile of a block's token-wise work; 0 does it in one piece
    rope_type: str = "llama3"
    windows: tuple[int, ...] = ()  # for each layer, how many keys a query sees; 0 for all
    tuning: Tuning = Tuning()  # what is frozen, and what has adapters

    length_multiple: ClassVar[int] = 8  # compiled rows are padded to it, or Inductor would compile for both kinds

    def block(self, layer: int) -> Unit:
        window, shapes = self.window_of(layer), _block_shapes(self, layer)
        template = bound(_block, self, window)
        return block_unit(
            self, layer, shapes, template, before_costs, partial(across_costs, window=window), after_costs
        )

    def window_of(self, layer: int) -> int:
        return self.windows[layer] if self.windows else 0

    def norm(self, w: Weights, name: str, x: Tensor) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], eps=self.norm_eps) * w[f"{name}.weight"]

    def init(self, name: str, n: int, generator: torch.Generator) -> Tensor:
        if name.endswith("norm.weight"):
            return torch.ones(n)
        if name.endswith("bias"):
            return torch.zeros(n)
        std = min(0.02, self.n_embd**-0.5)  # GPT-2's 0.02, until that would make a wide layer amplify its input
        if name.removesuffix(".weight").endswith(("o_proj", "down_proj")):  # these add into the residual stream
            std /= math.sqrt(2 * self.n_layer)
        return torch.empty(n).normal_(0, std, generator=generator)

    @property
    def widest(self) -> int:
        """The most elements that one token has in any array of a block."""
        return max(self.n_hidden, self.n_embd, self.n_head * self.head_dim)


@lru_cache(256)
def bound(function: Callable[..., Any], *arguments: object) -> Callable[..., Any]:
    """`partial`, but equal arguments give the very same function, which is then compiled once for all its layers."""
    return partial(function, *arguments)


def linear(w: Weights, name: str, x: Tensor) -> Tensor:
    y = F.linear(x, w[f"{name}.weight"])  # given the bias too, this would be compiled again for every shape
    if name + A in w:
        y = y + F.linear(F.linear(x, w[name + A]), w[name + B])
    return y + w[f"{name}.bias"] if f"{name}.bias" in w else y


def dropout(c: GPT, x: Tensor) -> Tensor:  # F.dropout cannot be compiled under vjp for rows of varied length
    return torch.native_dropout(x, c.dropout, True)[0] if c.dropout else x


def positions_of(x: Tensor) -> Tensor:  # (B, T, C) -> (1, T)
    return torch.arange(x.size(1), device=x.device)[None]


def before_attention(c: GPT, w: Weights, x: Tensor, positions: Tensor) -> tuple[Tensor, ...]:
    x = c.norm(w, "input_layernorm", x)
    q, k, v = (linear(w, f"self_attn.{p}_proj", x).unflatten(-1, (-1, c.head_dim)) for p in "qkv")  # (B, T, H, D)
    if c.qk_norm:
        q, k = c.norm(w, "self_attn.q_norm", q), c.norm(w, "self_attn.k_norm", k)
    cos, sin = rotary.table(positions, c.head_dim, c.rope_theta, c.rope_type, c.rope_scaling, x.dtype)
    return rotary.rotate(q, cos, sin), rotary.rotate(k, cos, sin), v


def mlp(w: Weights, x: Tensor, name: str = "mlp") -> Tensor:
    hidden = F.silu(linear(w, f"{name}.gate_proj", x)) * linear(w, f"{name}.up_proj", x)
    return linear(w, f"{name}.down_proj", hidden)


def after_attention(
    c: GPT, w: Weights, x: Tensor, attended: Tensor, out_proj: str = "self_attn.o_proj"
) -> tuple[Tensor]:
    x = x + dropout(c, linear(w, out_proj, attended))
    x = x + dropout(c, mlp(w, c.norm(w, "post_attention_layernorm", x)))
    return (x,)


def _block(c: GPT, window: int, w: Weights, x: Tensor, notes: Notes | None = None) -> Tensor:  # (B, T, C) twice
    q, k, v = tiled(partial(before_attention, c), c.tile, w, x, positions_of(x))
    attended = attend(q, k, v, window, long=c.tile > 0, notes=notes)
    return tiled(partial(after_attention, c), c.tile, w, x, attended)[0]


def before_costs(c: GPT, load: Load) -> Costs:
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


def across_costs(c: GPT, load: Load, window: int) -> Costs:
    return attention_costs(load, c.n_embd, c.n_head, c.n_kv_head, c.head_dim, window, long=c.tile > 0)


def residual_costs(c: GPT, load: Load, n_in: int) -> Costs:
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


def after_costs(c: GPT, load: Load) -> Costs:
    return residual_costs(c, load, c.n_head * c.head_dim) + mlp_costs(load, c.n_embd, c.n_hidden)


def attention_shapes(c: GPT) -> Shapes:
    """With both of a block's norms."""
    C, Q, KV = c.n_embd, c.n_head * c.head_dim, c.n_kv_head * c.head_dim
    matrices = {"q_proj": (Q, C), "k_proj": (KV, C), "v_proj": (KV, C), "o_proj": (C, Q)}
    norms = {"input_layernorm": C, "post_attention_layernorm": C}
    if c.qk_norm:
        norms |= {"self_attn.q_norm": c.head_dim, "self_attn.k_norm": c.head_dim}
    return _linear_shapes(c, "self_attn", matrices) | {f"{name}.weight": (size,) for name, size in norms.items()}


def mlp_shapes(c: GPT, hidden: int, name: str = "mlp") -> Shapes:
    C = c.n_embd
    return _linear_shapes(c, name, {"down_proj": (C, hidden), "gate_proj": (hidden, C), "up_proj": (hidden, C)})


def _linear_shapes(c: GPT, module: str, matrices: dict[str, tuple[int, int]]) -> Shapes:
    shapes: Shapes = {f"{module}.{name}.weight": shape for name, shape in matrices.items()}
    return shapes | {f"{module}.{name}.bias": shape[:1] for name, shape in matrices.items() if name in c.biases}


def _block_shapes(c: GPT, layer: int) -> Shapes:
    return attention_shapes(c) | mlp_shapes(c, c.n_hidden)


def block_unit(
    c: GPT, layer: int, shapes: Shapes, template: Callable[..., Tensor], *parts: Callable[..., Costs]
) -> Unit:
    """`parts` are the costs before, across and after the work that mixes tokens. Each takes (c, load)."""
    its_costs = partial(costs.block, [partial(part, c) for part in parts], c.tile, shapes)
    return Unit(f"block{layer}", shapes, template, c.init, f"model.layers.{layer}.", not c.tile, its_costs)


def _embedding(c: GPT, w: Weights, tokens: Tensor) -> Tensor:  # (B, T) -> (B, T, C)
    table = w["model.embed_tokens.weight"]
    wide = table.float() if table.requires_grad else table  # a repeated token's gradients add up in fp32
    return dropout(c, F.embedding(tokens, wide, c.pad_id).to(table.dtype))


def _embedding_costs(c: GPT, load: Load) -> Costs:
    table_gradient = (4 + load.itemsize) * c.vocab_size * c.n_embd  # in fp32, then in the weights' dtype
    scratch = Costs(scratch=12 * load.tokens * c.n_embd, forward_scratch=load.size(c.n_embd))
    return scratch + Costs(weight_gradients=table_gradient, backward_traffic=3 * table_gradient)


def logits(c: GPT, w: Weights, x: Tensor) -> Tensor:  # (..., C) -> (..., V)
    return linear(w, "model.embed_tokens" if c.tie_embeddings else "lm_head", c.norm(w, "model.norm", x)).float()


def _head(c: GPT, w: Weights, x: Tensor, targets: Tensor) -> Tensor:  # (N, C), (N,) -> the sum of the tokens' losses
    return F.cross_entropy(logits(c, w, x), targets, ignore_index=IGNORE, reduction="sum")


def _head_costs(c: GPT, load: Load) -> Costs:
    n, C, V = load.tokens, c.n_embd, c.vocab_size
    return costs.product(load, C, V) + Costs(
        scratch=n * ((6 if load.compiled and load.itemsize == 2 else 12) * V + 24 * C),  # eagerly, three arrays in fp32
        weight_gradients=load.itemsize * V * C,
        forward_scratch=n * (8 * V + 12 * C),
        backward_traffic=load.size(2 * V) if load.compiled else 36 * n * V,
    )


def units(c: GPT) -> list[Unit]:
    first: Shapes = {"model.embed_tokens.weight": (c.vocab_size, c.n_embd)}
    last: Shapes = {"model.norm.weight": (c.n_embd,)}
    if c.tie_embeddings:  # one table of weights, visited at both ends
        first = last = first | last
    else:
        last["lm_head.weight"] = (c.vocab_size, c.n_embd)
    head = "embedding" if c.tie_embeddings else "head"
    every_unit = [
        Unit("embedding", first, bound(_embedding, c), c.init, compilable=False, costs=partial(_embedding_costs, c)),
        *(c.block(layer) for layer in range(c.n_layer)),
        Unit(head, last, bound(_head, c), c.init, costs=partial(_head_costs, c)),
    ]
    return c.tuning.applied_to(every_unit)


def parameters(c: GPT) -> int:
    return sum(math.prod(shape) for unit in {u.name: u for u in units(c)}.values() for shape in unit.shapes.values())


def flops(c: GPT) -> tuple[int, int]:
    """Model FLOP of forward and backward: for each token, and for each (query, earlier key) pair with no window."""
    one_token = sum((unit.costs(Load(tokens=1, length=1)) for unit in units(c)), Costs())  # it makes half a pair
    return int(one_token.model_flop - 3 * one_token.attention), int(6 * one_token.attention)
