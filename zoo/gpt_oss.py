"""gpt-oss (20b, 120b): attention with sinks, a window in every second layer, and experts with biases and a clamp."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import model
from layers.attention import attend
from layers.notes import Notes
from model import Shapes, Unit, Weights
from tiles import tiled
from zoo import configs, experts
from zoo.grouped import Groups

_DEFAULTS = {  # what transformers takes for a key that is absent
    "head_dim": 64,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000,
    "attention_bias": True,
    "sliding_window": 128,
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7.0,
}
_YARN = {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096}


@dataclass(frozen=True)
class GptOss(experts.Mixture):
    swiglu_alpha: float = 1.702
    swiglu_limit: float = 7.0

    def block(self, layer: int) -> Unit:
        window = self.window_of(layer)
        after_costs = partial(experts.after_costs, hidden_arrays=8)
        costs = model.before_costs, partial(experts.across_costs, window=window), after_costs
        unit = model.block_unit(self, layer, _shapes(self), model.bound(_block, self, window), *costs)
        return experts.with_routing(self, unit)


def _experts(c: GptOss, w: Weights, x: Tensor, logits: Tensor, picks: Tensor) -> Tensor:
    shares = logits.gather(2, picks).softmax(-1)  # (B, T, k)
    groups = Groups(picks, c.n_experts)
    both = groups.linear(groups.spread(x), w["mlp.experts.gate_up_proj"], w["mlp.experts.gate_up_proj_bias"])
    gate, up = both.unflatten(-1, (-1, 2)).unbind(-1)  # they alternate
    gate = gate.clamp(max=c.swiglu_limit)
    up = up.clamp(-c.swiglu_limit, c.swiglu_limit)
    hidden = (up + 1) * (gate * torch.sigmoid(c.swiglu_alpha * gate))
    # The shares apply before the last product, and to its bias apart, so backward has no need of its output.
    bias = torch.zeros_like(logits).scatter(2, picks, shares) @ w["mlp.experts.down_proj_bias"]
    return bias + groups.summed(groups.linear(hidden * groups.sorted(shares[..., None]), w["mlp.experts.down_proj"]))


def _block(c: GptOss, window: int, w: Weights, x: Tensor, notes: Notes | None = None) -> Tensor:
    q, k, v = tiled(partial(model.before_attention, c), c.tile, w, x, model.positions_of(x))
    attended = attend(q, k, v, window, w["self_attn.sinks"], long=c.tile > 0, notes=notes)
    return experts.second_half(c, w, x, attended, notes, "self_attn.o_proj", "mlp.router", partial(_experts, c))


def _shapes(c: GptOss) -> Shapes:
    E, C, width = c.n_experts, c.n_embd, c.expert_width
    return model.attention_shapes(c) | {
        "self_attn.sinks": (c.n_head,),
        "mlp.router.weight": (E, C),
        "mlp.router.bias": (E,),
        "mlp.experts.gate_up_proj": (E, C, 2 * width),  # (in, out), unlike the other matrices
        "mlp.experts.gate_up_proj_bias": (E, 2 * width),
        "mlp.experts.down_proj": (E, width, C),
        "mlp.experts.down_proj_bias": (E, C),
    }


def read(config: dict[str, Any]) -> GptOss:
    config = _DEFAULTS | config
    if not (config.get("rope_parameters") or config.get("rope_scaling")):
        config["rope_scaling"] = _YARN
    fields = configs.common(config)
    return GptOss(
        **fields,
        **experts.read_sizes(config, "intermediate_size"),
        biases=configs.ATTENTION if config["attention_bias"] else (),
        windows=configs.windows(config, [layer % 2 == 0 for layer in range(fields["n_layer"])]),
        swiglu_alpha=float(config["swiglu_alpha"]),
        swiglu_limit=float(config["swiglu_limit"]),
    )
