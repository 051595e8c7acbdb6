"""The GPT: RMSNorm, rotary positions, grouped-query attention and SwiGLU, as pure functions of the weights.

The model owns no tensor. Each part takes `w`, one layer's weights under their Hugging Face names, so that the engine
can stream the layers through it. `notes` holds what else a part may want to know or to pass on (layers/notes.py).
A fork edits a part, or overrides it in a subclass, as the families in zoo/ do.

B rows, T positions, C width, H heads, D head size, V vocabulary.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from layers import block as _assembly
from layers import rotary
from layers.attention import attend
from layers.lora import Tuning, linear
from layers.notes import Notes
from layers.unit import Shapes, Unit, Weights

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
    row_length: int = field(default=0, kw_only=True)  # of the run's longest row; 0 if that is not known

    length_multiple: ClassVar[int] = 8  # compiled rows are padded to it, or Inductor would compile for both kinds

    def embed(self, w: Weights, tokens: Tensor, notes: Notes) -> Tensor:  # (B, T) -> (B, T, C)
        table = w["model.embed_tokens.weight"]
        wide = table.float() if table.requires_grad else table  # a repeated token's gradients add up in fp32
        return self.drop(F.embedding(tokens, wide, self.pad_id).to(table.dtype))

    def forward(self, w: Weights, x: Tensor, notes: Notes) -> Tensor:  # one block: (B, T, C) -> (B, T, C)
        x = x + self.drop(self.attention(w, self.norm(w, "input_layernorm", x), notes))
        x = x + self.drop(self.mlp(w, self.norm(w, "post_attention_layernorm", x), notes))
        return x

    def attention(self, w: Weights, x: Tensor, notes: Notes) -> Tensor:
        attended = notes.across(self.qkv, self.attend, w, x)  # attend(qkv(x)): the one place where tokens meet
        return linear(w, "self_attn.o_proj", attended)

    def qkv(self, w: Weights, x: Tensor, notes: Notes) -> tuple[Tensor, ...]:  # (B, T, C) -> (B, T, H, D) each
        q, k, v = (linear(w, f"self_attn.{p}_proj", x).unflatten(-1, (-1, self.head_dim)) for p in "qkv")
        if self.qk_norm:
            q, k = self.norm(w, "self_attn.q_norm", q), self.norm(w, "self_attn.k_norm", k)
        cos, sin = rotary.table(
            notes.positions, self.head_dim, self.rope_theta, self.rope_type, self.rope_scaling, x.dtype
        )
        return rotary.rotate(q, cos, sin), rotary.rotate(k, cos, sin), v

    def attend(self, w: Weights, qkv: tuple[Tensor, ...], notes: Notes) -> Tensor:  # -> (B, T, H·D)
        q, k, v = qkv
        return attend(q, k, v, notes.window, w.get("self_attn.sinks"), long=self.tile > 0, notes=notes)

    def mlp(self, w: Weights, x: Tensor, notes: Notes) -> Tensor:
        return mlp(w, x)

    def logits(self, w: Weights, x: Tensor) -> Tensor:  # (..., C) -> (..., V)
        x = self.norm(w, "model.norm", x)
        return linear(w, "model.embed_tokens" if self.tie_embeddings else "lm_head", x).float()

    def loss(self, w: Weights, x: Tensor, targets: Tensor, notes: Notes) -> Tensor:  # (N, C), (N,) -> their sum
        return F.cross_entropy(self.logits(w, x), targets, ignore_index=IGNORE, reduction="sum")

    def norm(self, w: Weights, name: str, x: Tensor) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], eps=self.norm_eps) * w[f"{name}.weight"]

    def drop(self, x: Tensor) -> Tensor:  # F.dropout cannot be compiled under vjp for rows of varied length
        return torch.native_dropout(x, self.dropout, True)[0] if self.dropout else x

    # What the weights are, and how they start.

    def shapes(self, layer: int) -> Shapes:
        return attention_shapes(self) | mlp_shapes(self, self.n_hidden)

    def block(self, layer: int) -> Unit:
        """What the engine streams for that layer: its shapes, and `forward` as a function of (w, x)."""
        shapes = self.shapes(layer)
        return block_unit(self, layer, shapes, bound(_assembly.block, self, self.window_of(layer), tuple(shapes)))

    def wired(self, units: list[Unit]) -> list[Unit]:
        """The place for a fork to say which units give or take side tensors, or add a penalty."""
        return units

    def window_of(self, layer: int) -> int:
        window = self.windows[layer] if self.windows else 0
        return 0 if 0 < self.row_length <= window else window  # one that sees all is none

    def init(self, name: str, n: int, generator: torch.Generator) -> Tensor:
        if name.endswith("norm.weight") or name in _scales(self):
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


def mlp(w: Weights, x: Tensor, name: str = "mlp") -> Tensor:
    hidden = F.silu(linear(w, f"{name}.gate_proj", x)) * linear(w, f"{name}.up_proj", x)
    return linear(w, f"{name}.down_proj", hidden)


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


@lru_cache(16)
def _scales(c: GPT) -> set[str]:
    """The vectors that multiply, as a norm's weight does."""
    vectors = (name for unit in units(c) for name, shape in unit.shapes.items() if len(shape) == 1)
    return {name for name in vectors if name.endswith(("weight", "scale", "gain", "gamma"))}


@lru_cache(256)
def bound(function: Callable[..., Any], *arguments: object) -> Callable[..., Any]:
    """`partial`, but equal arguments give the very same function, which is then compiled once for all its layers."""
    return partial(function, *arguments)


def block_unit(c: GPT, layer: int, shapes: Shapes, template: Callable[..., Tensor]) -> Unit:
    return Unit(f"block{layer}", shapes, template, c.init, f"model.layers.{layer}.", compilable=not c.tile)


def units(c: GPT) -> list[Unit]:
    """The model as the engine sees it: the embedding, the blocks and the head."""
    first: Shapes = {"model.embed_tokens.weight": (c.vocab_size, c.n_embd)}
    last: Shapes = {"model.norm.weight": (c.n_embd,)}
    if c.tie_embeddings:  # one table of weights, visited at both ends
        first = last = first | last
    else:
        last["lm_head.weight"] = (c.vocab_size, c.n_embd)
    embedding = Unit("embedding", first, bound(_assembly.embedding, c), c.init, compilable=False)
    head = Unit("embedding" if c.tie_embeddings else "head", last, bound(_assembly.head, c), c.init)
    every_unit = c.wired([embedding, *(c.block(layer) for layer in range(c.n_layer)), head])
    return c.tuning.applied_to(_assembly.checked(every_unit, c.n_embd))


def parameters(c: GPT) -> int:
    return sum(math.prod(shape) for unit in {u.name: u for u in units(c)}.values() for shape in unit.shapes.values())


def flops(c: GPT) -> tuple[int, int]:
    """Model FLOP of forward and backward: for each token, and for each (query, earlier key) pair with no window."""
    return _assembly.flops(units(replace(c, windows=(), tile=0)))
