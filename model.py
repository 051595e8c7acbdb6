"""The GPT: RMSNorm, rotary positions, grouped-query attention and SwiGLU, as pure functions.

A model is a list of units: the embedding, the blocks, the head. A unit is a table of named shapes and a
template, a function of (weights, x) that owns no tensor. Tensors carry their Hugging Face names.

B rows, T positions, C width, H heads, D head size, V vocabulary.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from layers import rotary
from layers.attention import attend, attend_long
from layers.costs import Costs, Load
from layers.notes import Notes
from tiles import tiled

Weights = dict[str, Tensor]
Shapes = dict[str, tuple[int, ...]]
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
    rope_scaling: tuple[float, ...] = ()  # Llama 3's (factor, low, high, original context)
    pad_id: int | None = None  # this token's embedding gets no gradient from its look-ups
    dropout: float = 0.0  # on the embedding and on both branches of each block
    tile: int = 0  # tokens in a tile of a block's token-wise work; 0 does it in one piece


@dataclass(frozen=True)
class Unit:
    name: str  # units with one name share their weights
    shapes: Shapes
    template: Callable[..., Tensor]
    init: Callable[[str, int, torch.Generator], Tensor]  # n initial values for the named tensor
    prefix: str = ""  # what a checkpoint puts before the names in `shapes`
    compilable: bool = True
    costs: Callable[[Load], Costs] = lambda load: Costs()


def _linear(w: Weights, name: str, x: Tensor) -> Tensor:
    y = F.linear(x, w[f"{name}.weight"])  # given the bias too, this would be compiled again for every shape
    return y + w[f"{name}.bias"] if f"{name}.bias" in w else y


def _norm(c: GPT, w: Weights, name: str, x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=c.norm_eps) * w[f"{name}.weight"]


def _dropout(c: GPT, x: Tensor) -> Tensor:  # F.dropout cannot be compiled under vjp for rows of varied length
    return torch.native_dropout(x, c.dropout, True)[0] if c.dropout else x


def _before_attention(c: GPT, w: Weights, x: Tensor, positions: Tensor) -> tuple[Tensor, ...]:
    x = _norm(c, w, "input_layernorm", x)
    q, k, v = (_linear(w, f"self_attn.{p}_proj", x).unflatten(-1, (-1, c.head_dim)) for p in "qkv")  # (B, T, H, D)
    if c.qk_norm:
        q, k = _norm(c, w, "self_attn.q_norm", q), _norm(c, w, "self_attn.k_norm", k)
    angles = positions[..., None, None] * rotary.frequencies(c.head_dim, c.rope_theta, c.rope_scaling, x.device)
    cos, sin = rotary.cos_and_sin(angles, x.dtype)  # (1, T, 1, D/2)
    return rotary.rotate(q, cos, sin), rotary.rotate(k, cos, sin), v


def _mlp(w: Weights, x: Tensor) -> Tensor:
    return _linear(w, "mlp.down_proj", F.silu(_linear(w, "mlp.gate_proj", x)) * _linear(w, "mlp.up_proj", x))


def _after_attention(c: GPT, w: Weights, x: Tensor, attended: Tensor) -> tuple[Tensor]:
    x = x + _dropout(c, _linear(w, "self_attn.o_proj", attended))
    x = x + _dropout(c, _mlp(w, _norm(c, w, "post_attention_layernorm", x)))
    return (x,)


def _block(c: GPT, w: Weights, x: Tensor, notes: Notes | None = None) -> Tensor:  # (B, T, C) -> (B, T, C)
    positions = torch.arange(x.size(1), device=x.device)[None]
    q, k, v = tiled(partial(_before_attention, c), c.tile, w, x, positions)
    attended = attend_long(q, k, v, notes or Notes()) if c.tile else attend(q, k, v)
    return tiled(partial(_after_attention, c), c.tile, w, x, attended)[0]


def _block_costs(c: GPT, shapes: Shapes, load: Load) -> Costs:
    C, Q, KV, M = c.n_embd, c.n_head * c.head_dim, c.n_kv_head * c.head_dim, c.n_hidden
    n, e = load.tokens, load.itemsize
    weights = sum(math.prod(shape) for shape in shapes.values() if len(shape) > 1)
    fused = load.compiled and not c.tile
    flop = Costs(products=2 * n * weights, attention=2 * n * load.length * Q)

    # bytes a token
    around_attention = e * (2 * Q + 2 * KV)  # q, k, v and its output
    masks = 2 * C * (c.dropout > 0)
    norms = 5 * e * C + 6 * C * (e == 2) + (4 + e) * (Q + KV) * c.qk_norm  # with fp32 copies beside bfloat16
    kept = around_attention + masks + (e * (C + 2 * M + (Q + KV) * c.qk_norm) if fused else norms + 4 * e * M)
    working = around_attention + masks + norms + 2 * e * C + max(6 * e * M, 20 * C)  # backward of the MLP, or of a norm
    forward_working = around_attention + e * (3 * C + 3 * M) + 8 * C
    traffic = Costs(
        forward_traffic=(1 if fused else 2) * n * e * (9 * C + 2 * Q + 2 * KV + 3 * M),
        backward_traffic=(1 if fused else 2) * n * e * (20 * C + 5 * Q + 6 * KV + 6 * M),
    )
    if not c.tile:
        weight_gradients = e * (weights if fused else C * max(M, Q))  # eagerly, one at a time
        return (
            flop
            + traffic
            + Costs(
                recomputed=2 * n * (weights - C * M),
                kept=n * kept,
                working=n * working + weight_gradients,
                forward_working=n * forward_working,
            )
        )
    whole_rows = around_attention + e * Q
    gradients = e * (C + Q + 2 * KV) + 4 * Q // c.n_kv_head
    return (
        flop
        + traffic
        + Costs(
            recomputed=2 * n * C * (Q + 2 * KV),
            repeated=2 * n * weights,
            kept=n * (whole_rows + 4 * c.n_head),
            remembered_if_roomy=n * (e * Q + 4 * c.n_head),
            working=n * (whole_rows + gradients)
            + min(n, c.tile) * (working - around_attention - norms // 2)
            + (4 + e) * weights,
            forward_working=n * (whole_rows + e * C) + min(n, c.tile) * forward_working,
        )
    )


def _embedding(c: GPT, w: Weights, tokens: Tensor) -> Tensor:  # (B, T) -> (B, T, C)
    table = w["model.embed_tokens.weight"]
    wide = table.float() if table.requires_grad else table  # a repeated token's gradients add up in fp32
    return _dropout(c, F.embedding(tokens, wide, c.pad_id).to(table.dtype))


def _embedding_costs(c: GPT, load: Load) -> Costs:
    table_gradient = (4 + load.itemsize) * c.vocab_size * c.n_embd  # in fp32, then in the weights' dtype
    return Costs(
        working=table_gradient + 12 * load.tokens * c.n_embd,
        forward_working=load.tokens * c.n_embd * load.itemsize,
        backward_traffic=3 * table_gradient,
    )


def logits(c: GPT, w: Weights, x: Tensor) -> Tensor:  # (..., C) -> (..., V)
    return _linear(w, "model.embed_tokens" if c.tie_embeddings else "lm_head", _norm(c, w, "model.norm", x)).float()


def _head(c: GPT, w: Weights, x: Tensor, targets: Tensor) -> Tensor:  # (N, C), (N,) -> the sum of the tokens' losses
    return F.cross_entropy(logits(c, w, x), targets, ignore_index=IGNORE, reduction="sum")


def _head_costs(c: GPT, load: Load) -> Costs:
    n, e, table = load.tokens, load.itemsize, c.vocab_size * c.n_embd
    return Costs(
        products=2 * n * table,
        working=n * (12 * c.vocab_size + 24 * c.n_embd) + e * table,  # log-softmax and two gradients, in fp32
        forward_working=n * (8 * c.vocab_size + 12 * c.n_embd),
        backward_traffic=n * c.vocab_size * (2 * e if load.compiled else 36),
    )


def _block_shapes(c: GPT, layer: int) -> Shapes:
    C, Q, KV = c.n_embd, c.n_head * c.head_dim, c.n_kv_head * c.head_dim
    matrices = {"self_attn.q_proj": (Q, C), "self_attn.k_proj": (KV, C), "self_attn.v_proj": (KV, C)}
    matrices |= {"self_attn.o_proj": (C, Q), "mlp.down_proj": (C, c.n_hidden)}
    matrices |= {"mlp.gate_proj": (c.n_hidden, C), "mlp.up_proj": (c.n_hidden, C)}
    norms = {"input_layernorm": C, "post_attention_layernorm": C}
    if c.qk_norm:
        norms |= {"self_attn.q_norm": c.head_dim, "self_attn.k_norm": c.head_dim}
    shapes: Shapes = {f"{name}.weight": shape for name, shape in matrices.items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in matrices.items() if name.endswith(c.biases)}
    return shapes | {f"{name}.weight": (size,) for name, size in norms.items()}


def _init(c: GPT, name: str, n: int, generator: torch.Generator) -> Tensor:
    if name.endswith("norm.weight"):
        return torch.ones(n)
    if name.endswith("bias"):
        return torch.zeros(n)
    std = min(0.02, c.n_embd**-0.5)  # GPT-2's 0.02, until that would make a wide layer amplify its input
    if name.endswith(("o_proj.weight", "down_proj.weight")):  # 2·n_layer of these add into the residual stream
        std /= math.sqrt(2 * c.n_layer)
    return torch.empty(n).normal_(0, std, generator=generator)


def units(c: GPT) -> list[Unit]:
    init, block = partial(_init, c), partial(_block, c)
    first: Shapes = {"model.embed_tokens.weight": (c.vocab_size, c.n_embd)}
    last: Shapes = {"model.norm.weight": (c.n_embd,)}
    if c.tie_embeddings:  # one table of weights, visited at both ends
        first = last = first | last
    else:
        last["lm_head.weight"] = (c.vocab_size, c.n_embd)
    embedding = Unit("embedding", first, partial(_embedding, c), init, "", False, partial(_embedding_costs, c))
    blocks = []
    for i in range(c.n_layer):
        shapes = _block_shapes(c, i)
        blocks.append(
            Unit(f"block{i}", shapes, block, init, f"model.layers.{i}.", not c.tile, partial(_block_costs, c, shapes))
        )
    head = Unit(
        "embedding" if c.tie_embeddings else "head", last, partial(_head, c), init, costs=partial(_head_costs, c)
    )
    return [embedding, *blocks, head]


def parameters(c: GPT) -> int:
    return sum(math.prod(shape) for unit in {u.name: u for u in units(c)}.values() for shape in unit.shapes.values())


def flops(c: GPT) -> tuple[int, int]:
    """Model FLOP of forward and backward: for each token, and for each (query, earlier key) pair."""
    one_token = sum((unit.costs(Load(tokens=1, length=1)) for unit in units(c)), Costs())  # it makes half a pair
    return int(one_token.model_flop - 3 * one_token.attention), int(6 * one_token.attention)
