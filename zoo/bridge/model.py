"""Any decoder that transformers has, with transformers' own layers as its templates.

_bridge_parts.py takes the model apart, _bridge_kernels.py has our kernels inside its layers, and _bridge_check.py
compares the result with transformers' own forward. Tensors have the names of transformers' modules.
"""

import json
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

import model
from common.errors import Refusal
from layers.notes import Notes
from model import GPT, Unit, Weights


@dataclass(frozen=True)
class Bridged(GPT):
    config: str = "{}"  # as JSON. GPT's own fields only describe it, and `tile` has no effect

    @property
    def parts(self) -> Any:
        return _parts(self.config)

    def embed(self, w: Weights, tokens: Tensor, notes: Notes) -> Tensor:
        return self.parts.embed(w, tokens)

    def logits(self, w: Weights, x: Tensor) -> Tensor:
        return self.parts.logits(w, x)

    def block(self, layer: int) -> Unit:
        return replace(self.parts.blocks[layer], init=model.bound(_init, self, self.parts.blocks[layer].prefix))

    def wired(self, units: list[Unit]) -> list[Unit]:
        first, last = self.parts.ends
        init, loss = model.bound(_init, self, ""), model.bound(_loss, self.parts)
        return [
            replace(units[0], **first, init=init),
            *units[1:-1],
            replace(units[-1], **last, init=init, template=loss),
        ]


def _init(c: Bridged, prefix: str, name: str, n: int, generator: torch.Generator) -> Tensor:
    vector = c.parts.vectors.get(prefix + name)
    return torch.empty(n).normal_(0, min(0.02, c.n_embd**-0.5), generator=generator) if vector is None else vector


def _loss(parts: Any, w: Weights, x: Tensor, targets: Tensor, notes: Notes | None = None) -> Tensor:
    return GPT.loss(parts, w, x, targets, notes or Notes())


@lru_cache(16)
def _parts(config: str) -> Any:
    try:
        from zoo.bridge.parts import Parts
    except ImportError as error:
        raise Refusal(f"this model needs transformers 5 ({error}): pip install --upgrade transformers") from None
    return Parts(config)


def read(config: dict[str, Any]) -> Bridged:
    without_effect = ("dtype", "torch_dtype", "quantization_config", "auto_map")
    text = json.dumps({key: value for key, value in config.items() if key not in without_effect}, sort_keys=True)
    parts = _parts(text)
    heads, key_heads, size, _ = max(parts.attentions, default=(1, 1, 8, 0))
    widest = max(n for block in parts.blocks for shape in block.shapes.values() for n in shape)
    sizes = (len(parts.blocks), parts.width, heads, key_heads, size, widest, parts.vocab_size)
    return Bridged(*sizes, tie_embeddings=parts.ends[0] == parts.ends[1], config=text)
