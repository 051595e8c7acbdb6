"""Mistral 3 (ministral3: Ministral 3, Devstral 2, Medium 3.5): Llama with YaRN, and queries that grow with position."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor

import model
from layers.attention import attend
from layers.notes import Notes
from model import GPT, Unit, Weights
from refusal import Refusal
from tiles import tiled
from zoo import configs

_DEFAULTS = {"head_dim": 128, "rms_norm_eps": 1e-5, "pad_token_id": 11, "sliding_window": None}  # as in transformers


@dataclass(frozen=True)
class Mistral3(GPT):
    query_growth: float = 0.0
    original_context: int = 1

    def block(self, layer: int) -> Unit:
        return replace(super().block(layer), template=model.bound(_block, self, self.window_of(layer)))


def _before_attention(c: Mistral3, w: Weights, x: Tensor, positions: Tensor) -> tuple[Tensor, ...]:
    q, k, v = model.before_attention(c, w, x, positions)
    scale = 1 + c.query_growth * (positions // c.original_context).log1p()  # (1, T)
    return q * scale[..., None, None].to(q.dtype), k, v


def _block(c: Mistral3, window: int, w: Weights, x: Tensor, notes: Notes | None = None) -> Tensor:
    q, k, v = tiled(partial(_before_attention, c), c.tile, w, x, model.positions_of(x))
    attended = attend(q, k, v, window, long=c.tile > 0, notes=notes)
    return tiled(partial(model.after_attention, c), c.tile, w, x, attended)[0]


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
