"""Qwen3-MoE (30B-A3B, 235B-A22B): Qwen3's attention, and SwiGLU experts in place of the MLP."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor

import model
from layers.attention import attend
from layers.notes import Notes
from model import Unit, Weights
from tiles import tiled
from zoo import configs, experts


@dataclass(frozen=True)
class Qwen3Moe(experts.Mixture):
    renormalise: bool = True  # the chosen experts' shares add up to 1
    dense_layers: tuple[int, ...] = ()

    def block(self, layer: int) -> Unit:
        if layer in self.dense_layers:
            return super().block(layer)
        window, shapes = self.window_of(layer), model.attention_shapes(self) | experts.swiglu_shapes(self)
        costs = model.before_costs, partial(experts.across_costs, window=window), experts.after_costs
        unit = model.block_unit(self, layer, shapes, model.bound(_block, self, window), *costs)
        return replace(experts.with_routing(self, unit), pieces=experts.SWIGLU_PIECES)


def _experts(c: Qwen3Moe, w: Weights, x: Tensor, logits: Tensor, picks: Tensor) -> Tensor:
    logits = logits.float()
    shares = logits.gather(2, picks).softmax(-1) if c.renormalise else logits.softmax(-1).gather(2, picks)
    return experts.swiglu(c, w, x, picks, shares)


def _block(c: Qwen3Moe, window: int, w: Weights, x: Tensor, notes: Notes | None = None) -> Tensor:
    q, k, v = tiled(partial(model.before_attention, c), c.tile, w, x, model.positions_of(x))
    attended = attend(q, k, v, window, long=c.tile > 0, notes=notes)
    return experts.second_half(c, w, x, attended, notes, "self_attn.o_proj", "mlp.gate", partial(_experts, c))


def read(config: dict[str, Any]) -> Qwen3Moe:
    configs.refuse(config, "shared_expert_intermediate_size")
    fields = configs.common(config)
    layers = range(fields["n_layer"])
    every = configs.size({"decoder_sparse_step": 1} | config, "decoder_sparse_step")
    dense = config.get("mlp_only_layers") or ()
    return Qwen3Moe(
        **fields,
        **experts.read_sizes(config, "moe_intermediate_size"),
        qk_norm=True,
        biases=configs.ATTENTION if config.get("attention_bias") else (),
        windows=configs.windows(config, [bool(config.get("use_sliding_window"))] * len(layers)),
        renormalise=bool(config.get("norm_topk_prob")),
        dense_layers=tuple(layer for layer in layers if layer in dense or (layer + 1) % every),
    )
