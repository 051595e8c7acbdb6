"""Qwen3.5, dense or with experts: three layers in four have a gated delta net, and the fourth gated attention.

Its norms scale by 1 + w. B rows, T positions, C width; the delta net has G key heads and H value heads.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import model
from layers import costs, rotary
from layers.attention import attend
from layers.costs import Costs, Load
from layers.notes import Notes
from model import GPT, Shapes, Unit, Weights, linear
from refusal import Refusal
from tiles import tiled
from zoo import configs, experts
from zoo.delta import CHUNK, gated_delta_rule

_DELTA_SIZES = {  # each field's key, and what transformers takes if that is absent
    "key_heads": ("linear_num_key_heads", 16),
    "value_heads": ("linear_num_value_heads", 32),
    "key_size": ("linear_key_head_dim", 128),
    "value_size": ("linear_value_head_dim", 128),
    "taps": ("linear_conv_kernel_dim", 4),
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

    length_multiple: ClassVar[int] = CHUNK

    def block(self, layer: int) -> Unit:
        attends = layer in self.attention_layers
        shapes = (_attention_shapes if attends else _delta_shapes)(self) | self.feed_forward_shapes()
        parts = (_before_attention_costs, _attention_costs) if attends else (_before_delta_costs, _delta_costs)
        mixed = self.n_head * self.head_dim if attends else self.value_heads * self.value_size
        after = partial(type(self).second_half_costs, mixed=mixed)
        return model.block_unit(self, layer, shapes, model.bound(_block, self, attends), *parts, after)

    def second_half(self, w: Weights, x: Tensor, mixed: Tensor, out_proj: str, notes: Notes | None) -> Tensor:
        return tiled(partial(model.after_attention, self, out_proj=out_proj), self.tile, w, x, mixed)[0]

    def feed_forward_shapes(self) -> Shapes:
        return model.mlp_shapes(self, self.n_hidden)

    def second_half_costs(self, load: Load, mixed: int) -> Costs:
        return model.residual_costs(self, load, mixed) + model.mlp_costs(load, self.n_embd, self.n_hidden)

    def norm(self, w: Weights, name: str, x: Tensor) -> Tensor:  # in bfloat16, 1 + w would lose most of w
        return (F.rms_norm(x.float(), x.shape[-1:], eps=self.norm_eps) * (1 + w[f"{name}.weight"].float())).to(x.dtype)

    def init(self, name: str, n: int, generator: torch.Generator) -> Tensor:
        if name.endswith("A_log"):
            return torch.empty(n).uniform_(0.01, 16, generator=generator).log()
        if name.endswith(("dt_bias", "linear_attn.norm.weight")):
            return torch.ones(n)
        if name.endswith("norm.weight"):
            return torch.zeros(n)
        return super().init(name.replace(_DELTA_OUT, _ATTENTION_OUT), n, generator)

    @property
    def widest(self) -> int:
        states = self.value_heads * self.key_size * self.value_size // CHUNK
        return max(super().widest, states, sum(self.channels), 2 * self.n_head * self.head_dim)

    @property
    def channels(self) -> tuple[int, int, int]:
        """Of the delta net's queries, keys and values."""
        return self.key_heads * self.key_size, self.key_heads * self.key_size, self.value_heads * self.value_size


@dataclass(frozen=True)
class Qwen35Moe(Qwen35, experts.Mixture):
    """n_hidden is the width of the shared expert, which every token passes through."""

    def block(self, layer: int) -> Unit:
        return replace(experts.with_routing(self, super().block(layer)), pieces=experts.SWIGLU_PIECES)

    def second_half(self, w: Weights, x: Tensor, mixed: Tensor, out_proj: str, notes: Notes | None) -> Tensor:
        return experts.second_half(self, w, x, mixed, notes, out_proj, "mlp.gate", partial(_experts, self))

    def feed_forward_shapes(self) -> Shapes:
        shared = model.mlp_shapes(self, self.n_hidden, "mlp.shared_expert")
        return experts.swiglu_shapes(self) | shared | {"mlp.shared_expert_gate.weight": (1, self.n_embd)}

    def second_half_costs(self, load: Load, mixed: int) -> Costs:
        shared = replace(super().second_half_costs(load, mixed), last_product=0)  # its gate's gradient needs it
        output = Costs(saved=load.size(self.n_embd), saved_compiled=load.size(self.n_embd))
        return shared + output + experts.layer_costs(self, load)


def _experts(c: Qwen35Moe, w: Weights, x: Tensor, logits: Tensor, picks: Tensor) -> Tensor:
    shared = linear(w, "mlp.shared_expert_gate", x).sigmoid() * model.mlp(w, x, "mlp.shared_expert")
    return shared + experts.swiglu(c, w, x, picks, logits.float().gather(2, picks).softmax(-1))


def _block(c: Qwen35, attends: bool, w: Weights, x: Tensor, notes: Notes | None = None) -> Tensor:
    if attends:
        q, k, v, gate = tiled(partial(_before_attention, c), c.tile, w, x, model.positions_of(x))
        return c.second_half(w, x, attend(q, k, v, long=c.tile > 0, notes=notes) * gate, _ATTENTION_OUT, notes)
    return c.second_half(w, x, _delta_net(c, w, x), _DELTA_OUT, notes)


def _before_attention(c: Qwen35, w: Weights, x: Tensor, positions: Tensor) -> tuple[Tensor, ...]:
    x = c.norm(w, "input_layernorm", x)
    q, gate = linear(w, "self_attn.q_proj", x).unflatten(-1, (-1, 2, c.head_dim)).unbind(-2)
    k, v = (linear(w, f"self_attn.{p}_proj", x).unflatten(-1, (-1, c.head_dim)) for p in "kv")
    q, k = c.norm(w, "self_attn.q_norm", q), c.norm(w, "self_attn.k_norm", k)
    cos, sin = rotary.table(positions, c.rotary_size, c.rope_theta, c.rope_type, c.rope_scaling, x.dtype)
    return rotary.rotate(q, cos, sin), rotary.rotate(k, cos, sin), v, gate.sigmoid().flatten(2)


def _before_delta(c: Qwen35, w: Weights, x: Tensor) -> tuple[Tensor, ...]:
    x = c.norm(w, "input_layernorm", x)
    qkv, z, a, b = (linear(w, f"linear_attn.in_proj_{p}", x) for p in ("qkv", "z", "a", "b"))
    g = -w["linear_attn.A_log"].float().exp() * F.softplus(a.float() + w["linear_attn.dt_bias"])
    return qkv, z, g, b.float().sigmoid()


def _delta_net(c: Qwen35, w: Weights, x: Tensor) -> Tensor:  # (B, T, C) -> (B, T, H·Dv)
    qkv, *gates = tiled(partial(_before_delta, c), c.tile, w, x)
    taps = w["linear_attn.conv1d.weight"].flatten(1).T
    by_channel = (*qkv.split(c.channels, -1), *taps.split(c.channels, -1), *gates)
    heads = partial(_delta_heads, c, w["linear_attn.norm.weight"])
    if not c.tile:
        return heads(*by_channel)
    # In long rows, only one key head's activations exist at a time.
    by_head = zip(*(t.chunk(c.key_heads, -1) for t in by_channel))
    return torch.cat([checkpoint(heads, *parts, use_reentrant=False) for parts in by_head], dim=-1)


def _delta_heads(c: Qwen35, scale: Tensor, *by_channel: Tensor) -> Tensor:
    q, k, v, q_taps, k_taps, v_taps, z, g, beta = by_channel
    q = _unit_length(_convolve(q, q_taps).unflatten(-1, (-1, c.key_size))) * c.key_size**-0.5
    k = _unit_length(_convolve(k, k_taps).unflatten(-1, (-1, c.key_size)))
    v = _convolve(v, v_taps).unflatten(-1, (-1, c.value_size))
    y = gated_delta_rule(q.to(z.dtype), k.to(z.dtype), v.to(z.dtype), g, beta)
    return (F.rms_norm(y, y.shape[-1:], eps=c.norm_eps) * scale).flatten(2) * F.silu(z)


def _convolve(x: Tensor, taps: Tensor) -> Tensor:
    """Each channel over its own last few positions, in fp32, and then SiLU: (B, T, C), (taps, C) -> (B, T, C)."""
    padded, taps = F.pad(x, (0, 0, taps.size(0) - 1, 0)), taps.float()
    y = x * taps[-1]
    for i in range(taps.size(0) - 1):
        y = y.addcmul(padded.narrow(1, i, x.size(1)), taps[i])
    return F.silu(y)


def _unit_length(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def _attention_shapes(c: Qwen35) -> Shapes:
    shapes = model.attention_shapes(c)
    with_gate = {name: (2 * shape[0], *shape[1:]) for name, shape in shapes.items() if ".q_proj." in name}
    return shapes | with_gate


def _delta_shapes(c: Qwen35) -> Shapes:
    C, H, V = c.n_embd, c.value_heads, c.channels[2]
    return {
        "input_layernorm.weight": (C,),
        "linear_attn.in_proj_qkv.weight": (sum(c.channels), C),
        "linear_attn.in_proj_z.weight": (V, C),
        "linear_attn.in_proj_a.weight": (H, C),
        "linear_attn.in_proj_b.weight": (H, C),
        "linear_attn.conv1d.weight": (sum(c.channels), 1, c.taps),
        "linear_attn.A_log": (H,),
        "linear_attn.dt_bias": (H,),
        "linear_attn.norm.weight": (c.value_size,),
        "linear_attn.out_proj.weight": (C, V),
        "post_attention_layernorm.weight": (C,),
    }


def _between_tiles(c: Qwen35, load: Load) -> Costs:
    return experts.between_tiles_costs(c, load) if isinstance(c, experts.Mixture) else Costs()


def _before_attention_costs(c: Qwen35, load: Load) -> Costs:
    return model.before_costs(c, load) + costs.product(load, c.n_embd, c.n_head * c.head_dim)


def _attention_costs(c: Qwen35, load: Load) -> Costs:
    Q = c.n_head * c.head_dim
    gate = Costs(
        saved=load.size(2 * Q),
        saved_compiled=load.size(Q),
        forward_traffic=load.traffic(3 * Q),
        backward_traffic=load.traffic(7 * Q),
    )
    return model.across_costs(c, load, window=0) + gate + _between_tiles(c, load)


def _before_delta_costs(c: Qwen35, load: Load) -> Costs:
    C, outputs = c.n_embd, sum(c.channels) + c.channels[2] + 2 * c.value_heads
    traffic = Costs(forward_traffic=load.traffic(2 * C), backward_traffic=load.traffic(13 * C))
    return costs.norm(load, C) + costs.product(load, C, outputs) + traffic


def _delta_costs(c: Qwen35, load: Load) -> Costs:
    """From the projections to the gated norm. Its own products are small, so they count as traffic and launches."""
    H, Dk, Dv = c.value_heads, c.key_size, c.value_size
    # Elements for each token: in the convolution, in one array of keys or values, in the chunks' squares and states.
    convolved, keys, values, squares, states = sum(c.channels), H * Dk, H * Dv, H * CHUNK, H * Dk * Dv // CHUNK
    in_fp32 = 4 / load.itemsize
    inputs = load.size(convolved + values)
    saved = inputs + load.size(
        (1 + 1.5 * in_fp32) * convolved + 4 * keys + 7 * values + (4 + 4.5 * in_fp32) * squares + states
    )
    saved_compiled = inputs + load.size(5 * keys + 3 * values + (3 + in_fp32) * squares + states)
    scratch = load.size((2 + 2 * in_fp32) * states + in_fp32 * squares)
    steps = math.ceil(load.length / CHUNK)
    forward_traffic = load.traffic(3 * convolved + 8 * keys + 13 * values + 17 * squares + 18 * states)
    result = Costs(
        forward_traffic=forward_traffic,
        backward_traffic=forward_traffic
        + load.traffic(15 * convolved + 22 * keys + 20 * values + 60 * squares + 28 * states),
        forward_launches=4 * steps,
        backward_launches=9 * steps,
    )
    if not c.tile:
        return result + Costs(
            saved=saved_compiled if load.compiled else saved,
            saved_compiled=saved_compiled,
            scratch=scratch,
            forward_scratch=scratch,
        )
    one_head = (saved + scratch) // c.key_heads
    launches = Costs(forward_launches=4 * steps * (c.key_heads - 1), backward_launches=13 * steps * c.key_heads)
    whole_rows = Costs(
        saved=inputs + load.size(values), scratch=one_head + 2 * inputs, forward_scratch=one_head + load.size(values)
    )
    return result + launches + whole_rows + _between_tiles(c, load)


def _fields(config: dict[str, Any]) -> dict[str, Any]:
    usual = {
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "full_attention_interval": 4,
        **dict(_DELTA_SIZES.values()),
    }
    config = usual | config
    configs.refuse(config, "mlp_only_layers", "use_sliding_window")
    if not config.get("attn_output_gate", True):
        raise Refusal("attn_output_gate=False is not implemented")
    if config.get("output_gate_type", "silu") not in ("silu", "swish"):
        raise Refusal(f"output_gate_type={config['output_gate_type']!r} is not implemented")
    # For text, the three kinds of position that mrope tells apart are all the same.
    fields = configs.common(config, own_rope_keys=("partial_rotary_factor", "mrope_section", "mrope_interleaved"))
    fields |= {name: configs.size(config, key) for name, (key, _) in _DELTA_SIZES.items()}
    if fields["value_heads"] % fields["key_heads"]:
        raise Refusal("linear_num_key_heads must divide linear_num_value_heads")
    rotary_size = int(fields["head_dim"] * configs.rope_of(config)["partial_rotary_factor"])
    if rotary_size % 2 or not 0 < rotary_size <= fields["head_dim"]:
        raise Refusal(f"partial_rotary_factor gives {rotary_size} channels, and must give an even share of a head")
    kinds = configs.layer_types(config, ("linear_attention", "full_attention"))
    every = configs.size(config, "full_attention_interval")
    if kinds:
        attention_layers = [layer for layer, kind in enumerate(kinds) if kind == "full_attention"]
    else:
        attention_layers = list(range(every - 1, fields["n_layer"], every))
    return fields | {
        "qk_norm": True,
        "biases": configs.ATTENTION if config.get("attention_bias") else (),
        "rotary_size": rotary_size,
        "attention_layers": tuple(attention_layers),
    }


def read(config: dict[str, Any]) -> Qwen35:
    return Qwen35(**_fields(config))


def read_moe(config: dict[str, Any]) -> Qwen35Moe:
    if config.get("norm_topk_prob") is False:
        raise Refusal("norm_topk_prob=False is not implemented for this family")
    shared = {"intermediate_size": configs.size(config, "shared_expert_intermediate_size")}
    return Qwen35Moe(**_fields(config | shared), **experts.read_sizes(config, "moe_intermediate_size"))
