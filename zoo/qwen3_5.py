"""Qwen3.5, dense or with experts: three layers in four have a gated delta net, and the fourth gated attention.

Its norms scale by 1 + w. B sequences, T positions, C width; the delta net has G key heads and H value heads.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from common.errors import Refusal
from layers import delta, fla, rotary
from layers.bounds import CHUNK, Bounds
from layers.notes import Notes
from layers.unit import Shapes, Weights
from model import GPT, attention_shapes, is_norm_scale, linear, swiglu, swiglu_shapes
from zoo import configs, experts

_DELTA_SIZES = {
    "key_heads": "linear_num_key_heads",
    "value_heads": "linear_num_value_heads",
    "key_size": "linear_key_head_dim",
    "value_size": "linear_value_head_dim",
    "taps": "linear_conv_kernel_dim",
}
_DELTA_OUT, _ATTENTION_OUT = "linear_attn.out_proj", "self_attn.o_proj"


@dataclass(frozen=True)
class Qwen35(GPT):
    attention_layers: tuple[int, ...] = ()
    rotary_size: int = 64  # the channels of an attention head that turn
    key_heads: int = 16
    value_heads: int = 32
    key_size: int = 128
    value_size: int = 128
    taps: int = 4  # of the convolution

    def attention(self, w: Weights, x: Tensor, notes: Notes) -> Tensor:
        if "linear_attn.A_log" not in w:
            return super().attention(w, x, notes)
        return linear(w, _DELTA_OUT, notes.across(_before_delta, partial(_delta_net, self), w, x))

    def qkv(self, w: Weights, x: Tensor, notes: Notes) -> tuple[Tensor, ...]:
        """Also returns a gate for attention's output."""
        q, gate = linear(w, "self_attn.q_proj", x).unflatten(-1, (-1, 2, self.head_dim)).unbind(-2)
        k, v = (linear(w, f"self_attn.{p}_proj", x).unflatten(-1, (-1, self.head_dim)) for p in "kv")
        q, k = self.norm(w, "self_attn.q_norm", q), self.norm(w, "self_attn.k_norm", k)
        cos, sin = rotary.table(
            notes.positions, self.rotary_size, self.rope_theta, self.rope_type, self.rope_scaling, x.dtype
        )
        return rotary.rotate(q, cos, sin), rotary.rotate(k, cos, sin), v, gate.sigmoid().flatten(2)

    def attend(self, w: Weights, qkv: tuple[Tensor, ...], notes: Notes) -> Tensor:
        return super().attend(w, qkv[:3], notes) * qkv[3]

    def shapes(self, layer: int) -> Shapes:
        if layer not in self.attention_layers:
            return _delta_shapes(self) | self.feed_forward_shapes()
        attention = attention_shapes(self)
        with_gate = {name: (2 * shape[0], *shape[1:]) for name, shape in attention.items() if ".q_proj." in name}
        return attention | with_gate | self.feed_forward_shapes()

    def feed_forward_shapes(self) -> Shapes:
        return swiglu_shapes(self, "mlp")

    def norm(self, w: Weights, name: str, x: Tensor) -> Tensor:  # in bfloat16, 1 + w would lose most of w
        return (F.rms_norm(x.float(), x.shape[-1:], eps=self.norm_eps) * (1 + w[f"{name}.weight"].float())).to(x.dtype)

    def init(self, name: str, n: int, generator: torch.Generator) -> Tensor:
        if name.endswith("A_log"):
            return torch.empty(n).uniform_(0.01, 16, generator=generator).log()
        if name.endswith(("dt_bias", "linear_attn.norm.weight")):
            return torch.ones(n)
        if is_norm_scale(self, name):
            return torch.zeros(n)
        return super().init(name.replace(_DELTA_OUT, _ATTENTION_OUT), n, generator)

    @property
    def widest(self) -> int:
        states = self.value_heads * self.key_size * self.value_size // CHUNK
        return max(super().widest, states, sum(self.channels), 2 * self.n_head * self.head_dim)

    @property
    def delta_head_sizes(self) -> tuple[int, int]:
        return self.key_size, self.value_size

    @property
    def channels(self) -> tuple[int, int, int]:
        """The widths of the delta net's queries, keys and values."""
        return self.key_heads * self.key_size, self.key_heads * self.key_size, self.value_heads * self.value_size


@dataclass(frozen=True)
class Qwen35Moe(Qwen35, experts.Mixture):
    """n_hidden is the width of the shared expert, which every token passes through."""

    def mlp(self, w: Weights, x: Tensor, notes: Notes) -> Tensor:
        logits = linear(w, "mlp.gate", x)
        indices = experts.route(self, logits, notes)
        shared = linear(w, "mlp.shared_expert_gate", x).sigmoid() * swiglu(w, "mlp.shared_expert", x)
        return shared + experts.swiglu(self, w, x, indices, logits.float().gather(2, indices).softmax(-1))

    def feed_forward_shapes(self) -> Shapes:
        shared = swiglu_shapes(self, "mlp.shared_expert")
        return experts.swiglu_shapes(self) | shared | {"mlp.shared_expert_gate.weight": (1, self.n_embd)}


def _before_delta(w: Weights, x: Tensor, notes: Notes) -> tuple[Tensor, ...]:
    qkv, z, a, b = (linear(w, f"linear_attn.in_proj_{p}", x) for p in ("qkv", "z", "a", "b"))
    g = -w["linear_attn.A_log"].float().exp() * F.softplus(a.float() + w["linear_attn.dt_bias"])
    return qkv, z, g, b.float().sigmoid()


def _delta_net(model: Qwen35, w: Weights, projected: tuple[Tensor, ...], notes: Notes) -> Tensor:  # -> (B, T, H·Dv)
    qkv, *gates = projected
    taps = w["linear_attn.conv1d.weight"].flatten(1).T
    by_channel = (*qkv.split(model.channels, -1), *taps.split(model.channels, -1), *gates)
    rule = fla.gated_delta_rule if notes.fla else delta.gated_delta_rule
    heads = partial(_delta_heads, model, rule, notes.bounds, w["linear_attn.norm.weight"])
    if not notes.tiled:
        return heads(*by_channel)
    # In long sequences, only one key head's activations exist at a time.
    by_head = zip(*(t.chunk(model.key_heads, -1) for t in by_channel))
    return torch.cat([checkpoint(heads, *inputs, use_reentrant=False) for inputs in by_head], dim=-1)


def _delta_heads(
    model: Qwen35, rule: Callable[..., Tensor], bounds: Bounds | None, scale: Tensor, *by_channel: Tensor
) -> Tensor:
    q, k, v, q_taps, k_taps, v_taps, z, g, beta = by_channel
    q = _unit_length(_convolve(q, q_taps, bounds).unflatten(-1, (-1, model.key_size))) * model.key_size**-0.5
    k = _unit_length(_convolve(k, k_taps, bounds).unflatten(-1, (-1, model.key_size)))
    v = _convolve(v, v_taps, bounds).unflatten(-1, (-1, model.value_size))
    y = rule(q.to(z.dtype), k.to(z.dtype), v.to(z.dtype), g, beta, bounds)
    return (F.rms_norm(y, y.shape[-1:], eps=model.norm_eps) * scale).flatten(2) * F.silu(z)


def _convolve(x: Tensor, taps: Tensor, bounds: Bounds | None) -> Tensor:
    """Convolves each channel over its own last few positions, in fp32, and applies SiLU. `taps` is (taps, C)."""
    padded = F.pad(x, (0, 0, taps.size(0) - 1, 0))
    taps = taps.float()
    y = x * taps[-1]
    for i in range(taps.size(0) - 1):
        earlier = padded.narrow(1, i, x.size(1))
        if bounds:  # a tap sees nothing from before its sequence began
            earlier = earlier * (bounds.positions >= taps.size(0) - 1 - i)[..., None]
        y = y.addcmul(earlier, taps[i])
    return F.silu(y)


def _unit_length(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def _delta_shapes(model: Qwen35) -> Shapes:
    C, H, V = model.n_embd, model.value_heads, model.channels[2]
    return {
        "input_layernorm.weight": (C,),
        "linear_attn.in_proj_qkv.weight": (sum(model.channels), C),
        "linear_attn.in_proj_z.weight": (V, C),
        "linear_attn.in_proj_a.weight": (H, C),
        "linear_attn.in_proj_b.weight": (H, C),
        "linear_attn.conv1d.weight": (sum(model.channels), 1, model.taps),
        "linear_attn.A_log": (H,),
        "linear_attn.dt_bias": (H,),
        "linear_attn.norm.weight": (model.value_size,),
        "linear_attn.out_proj.weight": (C, V),
        "post_attention_layernorm.weight": (C,),
    }


def _fields(config: configs.Config) -> dict[str, Any]:
    config = configs.with_defaults(config, "head_dim", *_DELTA_SIZES.values())
    config = {"partial_rotary_factor": 0.25, "full_attention_interval": 4} | config  # transformers' class hides these
    configs.refuse(config, "mlp_only_layers", "use_sliding_window")
    if not config.get("attn_output_gate", True):
        raise Refusal("attn_output_gate=False is not implemented")
    if config.get("output_gate_type", "silu") not in ("silu", "swish"):
        raise Refusal(f"output_gate_type={config['output_gate_type']!r} is not implemented")
    # For text, the three kinds of position that mrope tells apart are all the same.
    fields = configs.common(config, own_rope_keys=("partial_rotary_factor", "mrope_section", "mrope_interleaved"))
    fields |= {name: configs.size(config, key) for name, key in _DELTA_SIZES.items()}
    if fields["value_heads"] % fields["key_heads"]:
        raise Refusal("linear_num_key_heads must divide linear_num_value_heads")
    rotary_size = int(fields["head_dim"] * configs.rope_of(config)["partial_rotary_factor"])
    if rotary_size % 2 or not 0 < rotary_size <= fields["head_dim"]:
        raise Refusal(f"partial_rotary_factor gives {rotary_size} channels, and must give an even number within a head")
    kinds = configs.layer_types(config, ("linear_attention", "full_attention"))
    every = configs.size(config, "full_attention_interval")
    kinds = kinds or ["linear_attention" if (i + 1) % every else "full_attention" for i in range(fields["n_layer"])]
    return fields | {
        "qk_norm": True,
        "biases": configs.ATTENTION if config.get("attention_bias") else (),
        "rotary_size": rotary_size,
        "attention_layers": tuple(layer for layer, kind in enumerate(kinds) if kind == "full_attention"),
    }


def read(config: configs.Config) -> Qwen35:
    return Qwen35(**_fields(config))


def read_moe(config: configs.Config) -> Qwen35Moe:
    if config.get("norm_topk_prob") is False:
        raise Refusal("norm_topk_prob=False is not implemented for this family")
    shared = {"intermediate_size": configs.size(config, "shared_expert_intermediate_size")}
    return Qwen35Moe(**_fields(config | shared), **experts.read_sizes(config, "moe_intermediate_size"))
