"""Qwen3-MoE (30B-A3B, 235B-A22B): Qwen3's attention, and SwiGLU experts in place of the MLP."""

from dataclasses import dataclass

from torch import Tensor

from layers.notes import Notes
from layers.unit import Shapes, Weights
from model import attention_shapes, linear
from zoo import configs, experts


@dataclass(frozen=True)
class Qwen3Moe(experts.Mixture):
    renormalise: bool = True  # the chosen experts' routing weights add up to 1
    dense_layers: tuple[int, ...] = ()

    def mlp(self, w: Weights, x: Tensor, notes: Notes) -> Tensor:
        if "mlp.gate.weight" not in w:
            return super().mlp(w, x, notes)
        logits = linear(w, "mlp.gate", x)
        indices = experts.route(self, logits, notes)
        logits = logits.float()
        weights = logits.gather(2, indices).softmax(-1) if self.renormalise else logits.softmax(-1).gather(2, indices)
        return experts.swiglu(self, w, x, indices, weights)

    def shapes(self, layer: int) -> Shapes:
        if layer in self.dense_layers:
            return super().shapes(layer)
        return attention_shapes(self) | experts.swiglu_shapes(self)


def read(config: configs.Config) -> Qwen3Moe:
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
