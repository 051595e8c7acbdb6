"""Mistral 3 (ministral3: Ministral 3, Devstral 2, Medium 3.5): Llama with YaRN, and queries that grow with position."""

from dataclasses import dataclass

from torch import Tensor

from common.errors import Refusal
from layers.notes import Notes
from layers.unit import Weights
from model import GPT
from zoo import configs


@dataclass(frozen=True)
class Mistral3(GPT):
    query_growth: float = 0.0
    original_context: int = 1

    def qkv(self, w: Weights, x: Tensor, notes: Notes) -> tuple[Tensor, ...]:
        q, k, v = super().qkv(w, x, notes)
        scale = 1 + self.query_growth * (notes.positions // self.original_context).log1p()  # (1, T)
        return q * scale[..., None, None].to(q.dtype), k, v


def read(config: configs.Config) -> Mistral3:
    config = configs.with_defaults(config, "head_dim", "pad_token_id", "sliding_window")
    rope = configs.rope_of(config)
    if "llama_4_scaling_beta" not in rope:
        raise Refusal("rope_parameters must give llama_4_scaling_beta")
    fields = configs.common(config, own_rope_keys=["llama_4_scaling_beta"])
    configs.layer_types(config, ["sliding_attention" if config["sliding_window"] else "full_attention"])
    return Mistral3(
        **fields,
        windows=configs.windows(config, [True] * fields["n_layer"]),
        query_growth=float(rope["llama_4_scaling_beta"]),
        original_context=configs.size(rope, "original_max_position_embeddings"),
    )


def scaling_for_vllm(config: configs.Config) -> configs.Config:
    """vLLM does not look for the queries' growth among the rotary parameters, so checkpoints have it twice."""
    rope = configs.rope_of(config)
    context = "original_max_position_embeddings"
    return {"beta": rope["llama_4_scaling_beta"], context: rope[context]}
