"""The GPT: RMSNorm, rotary positions, grouped-query attention and SwiGLU, as pure functions of the weights.

The model owns no tensor. Each method takes `w`, one layer's weights under their Hugging Face names, so that the engine
can stream the layers through it. `notes` holds what else a method may want to know or to pass on (layers/notes.py).

A fork edits a method, or overrides it in a subclass, as the families in zoo/ do. A field that it adds becomes a
setting, which checkpoints keep. `python bench.py gradcheck --your_setting=...` then checks the fork against autograd.

B sequences, T positions, C width, H heads, D head size, V vocabulary.
"""

import math
from dataclasses import dataclass, replace
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from layers import rotary
from layers.architecture import AttentionKind, Model, RunOptions
from layers.attention import attend
from layers.block import for_sequences
from layers.lora import linear
from layers.notes import Notes
from layers.unit import Shapes, Unit, Weights, bound

IGNORE = -100  # a target that carries no loss


@dataclass(frozen=True)
class GPT(Model):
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
    rope_type: str = "llama3"
    rope_scaling: tuple[float, ...] = ()  # layers/rotary.py says what each rope_type takes
    pad_id: int | None = None  # this token's embedding gets no gradient from its look-ups
    dropout: float = 0.0  # on the embedding and on both branches of each block
    windows: tuple[int, ...] = ()  # for each layer, how many keys a query sees; 0 for all

    # The mathematics.

    def embed(self, w: Weights, tokens: Tensor, notes: Notes) -> Tensor:  # (B, T) -> (B, T, C)
        table = w["model.embed_tokens.weight"]
        wide = table.float() if table.requires_grad else table  # a repeated token's gradients add up in fp32
        return self.drop(F.embedding(tokens, wide, self.pad_id).to(table.dtype))

    def forward(self, w: Weights, x: Tensor, notes: Notes) -> Tensor:  # one block: (B, T, C) -> (B, T, C)
        x = x + self.drop(self.attention(w, self.norm(w, "input_layernorm", x), notes))
        x = x + self.drop(self.mlp(w, self.norm(w, "post_attention_layernorm", x), notes))
        return x

    def attention(self, w: Weights, x: Tensor, notes: Notes) -> Tensor:
        # This is attend(qkv(x)), the one place where tokens meet. Work on each token alone may come before or after it.
        # In a long sequence such work runs in tiles, and what comes before runs twice (layers/block.py).
        attended = notes.across(self.qkv, self.attend, w, x)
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
        return attend(q, k, v, notes.window, w.get("self_attn.sinks"), notes)

    def mlp(self, w: Weights, x: Tensor, notes: Notes) -> Tensor:
        return swiglu(w, "mlp", x)

    def logits(self, w: Weights, x: Tensor) -> Tensor:  # (..., C) -> (..., V)
        x = self.norm(w, "model.norm", x)
        return linear(w, "model.embed_tokens" if self.tie_embeddings else "lm_head", x).float()

    def loss(self, w: Weights, x: Tensor, targets: Tensor, notes: Notes) -> Tensor:  # (N, C), (N,) -> their sum
        return F.cross_entropy(self.logits(w, x), targets, ignore_index=IGNORE, reduction="sum")

    def norm(self, w: Weights, name: str, x: Tensor) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], eps=self.norm_eps) * w[f"{name}.weight"]

    def drop(self, x: Tensor) -> Tensor:  # F.dropout cannot be compiled under vjp for dynamic shapes
        return torch.native_dropout(x, self.dropout, True)[0] if self.dropout else x

    # What the weights are, and how they start.

    def shapes(self, layer: int) -> Shapes:
        """Lists a block's weights. Their names also decide `init`, `biases`, weight decay and which get adapters."""
        return attention_shapes(self) | swiglu_shapes(self, "mlp")

    def init(self, name: str, n: int, generator: torch.Generator) -> Tensor:
        """Returns n initial values for the named tensor, which is filled a flat piece at a time."""
        if is_norm_scale(self, name):
            return torch.ones(n)
        if name.endswith("bias"):
            return torch.zeros(n)
        std = min(0.02, self.n_embd**-0.5)  # GPT-2's 0.02, until that would make a wide layer amplify its input
        if name.removesuffix(".weight").endswith(("o_proj", "down_proj")):  # these add into the residual stream
            std /= math.sqrt(2 * self.n_layer)
        return torch.empty(n).normal_(0, std, generator=generator)

    # The units that stream.py sends through the device. Each has a table of shapes, and one of the methods above.

    def block(self, layer: int) -> Unit:
        forward = bound(type(self).forward, self)
        unit = Unit(f"block{layer}", self.shapes(layer), forward, self.init, prefix=f"model.layers.{layer}.")
        return replace(unit, window=self.windows[layer]) if self.windows else unit

    def wired(self, units: list[Unit]) -> list[Unit]:
        """A fork says here which units give or take side tensors, or have a penalty."""
        return units

    def plain_units(self, options: RunOptions) -> list[Unit]:
        first: Shapes = {"model.embed_tokens.weight": (self.vocab_size, self.n_embd)}
        last: Shapes = {"model.norm.weight": (self.n_embd,)}
        if self.tie_embeddings:  # one table of weights is visited at both ends
            first = last = first | last
        else:
            last["lm_head.weight"] = (self.vocab_size, self.n_embd)
        embedding = Unit("embedding", first, bound(type(self).embed, self), self.init, compilable=False)
        head = Unit("embedding" if self.tie_embeddings else "head", last, bound(type(self).loss, self), self.init)
        embedding, *blocks, head = self.wired([embedding, *map(self.block, range(self.n_layer)), head])
        return [embedding, *(for_sequences(block, options) for block in blocks), head]

    # What the plan and the self-check need to know (see layers/architecture.py).

    @property
    def widest(self) -> int:
        return max(self.n_hidden, self.n_embd, self.n_head * self.head_dim)

    def attention_kinds(self) -> set[AttentionKind]:
        return {AttentionKind(self.n_head, self.n_kv_head, self.head_dim, window > 0) for window in self.windows or [0]}


def swiglu(w: Weights, name: str, x: Tensor) -> Tensor:
    hidden = F.silu(linear(w, f"{name}.gate_proj", x)) * linear(w, f"{name}.up_proj", x)
    return linear(w, f"{name}.down_proj", hidden)


def swiglu_shapes(model: GPT, name: str) -> Shapes:
    C, hidden = model.n_embd, model.n_hidden
    return _linear_shapes(model, name, {"down_proj": (C, hidden), "gate_proj": (hidden, C), "up_proj": (hidden, C)})


def attention_shapes(model: GPT) -> Shapes:
    """Returns the shapes of attention's weights, and of both of a block's norms."""
    C = model.n_embd
    Q = model.n_head * model.head_dim
    KV = model.n_kv_head * model.head_dim
    matrices = {"q_proj": (Q, C), "k_proj": (KV, C), "v_proj": (KV, C), "o_proj": (C, Q)}
    norms = {"input_layernorm": C, "post_attention_layernorm": C}
    if model.qk_norm:
        norms |= {"self_attn.q_norm": model.head_dim, "self_attn.k_norm": model.head_dim}
    return _linear_shapes(model, "self_attn", matrices) | {f"{name}.weight": (size,) for name, size in norms.items()}


def _linear_shapes(model: GPT, module: str, matrices: dict[str, tuple[int, int]]) -> Shapes:
    shapes: Shapes = {f"{module}.{name}.weight": shape for name, shape in matrices.items()}
    return shapes | {f"{module}.{name}.bias": shape[:1] for name, shape in matrices.items() if name in model.biases}


@lru_cache(256)
def is_norm_scale(model: GPT, name: str) -> bool:
    """Whether the tensor is a vector that multiplies, as a norm's weight does."""
    is_vector = any(len(unit.shapes.get(name, ())) == 1 for unit in model.units())
    return name.endswith("norm.weight") or (is_vector and name.endswith(("weight", "scale", "gain", "gamma")))
