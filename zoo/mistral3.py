"""Mistral 3 (ministral3: Ministral 3, Devstral 2, Medium 3.5): Llama with YaRN, and queries that grow with position."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from common.errors import Refusal
from layers.notes import Notes
from model import GPT, Weights
from zoo import configs

_DEFAULTS = {"head_dim": 128, "rms_norm_eps": 1e-5, "pad_token_id": 11, "sliding_window": None}  # as in transformers


@dataclass(frozen=True)
class Mistral3(GPT):
    query_growth: float = 0.0
    original_context: int = 1

    def qkv(self, w: Weights, x: Tensor, notes: Notes) -> tuple[Tensor, ...]:
        q, k, v = super().qkv(w, x, notes)
        scale = 1 + self.query_growth * (notes.positions // self.original_context).log1p()  # (1, T)
        return q * scale[..., None, None].to(q.dtype), k, v


def read(config: dict[str, Any]) -> Mistral3:
    config = _DEFAULTS | config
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


def _for_vllm(config: dict[str, Any]) -> dict[str, Any]:
    """The queries' growth as vLLM reads it, which does not look for it among the rotary parameters."""
    rope, context = configs.rope_of(config), "original_max_position_embeddings"
    return {"beta": rope["llama_4_scaling_beta"], context: rope[context]}
