"""A model whose templates are transformers' own layers. Its tensors have the names of transformers' modules.

parts.py takes transformers' model apart, kernels.py has what runs inside its layers in place of their own code, and
check.py compares the result with transformers' forward.
"""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from common.errors import Refusal
from common.formatting import gb
from layers.architecture import AttentionKind, Model, RunOptions
from layers.notes import Notes
from layers.unit import Unit, Weights, bound
from model import GPT
from zoo.bridge import check, names
from zoo.configs import Config
from zoo.names import TensorNames

if TYPE_CHECKING:
    from zoo.bridge.parts import Parts


@dataclass(frozen=True)
class Bridged(Model):
    config: str  # as JSON
    n_layer: int
    n_embd: int
    vocab_size: int
    tie_embeddings: bool
    has_tiles: ClassVar[bool] = False

    @property
    def parts(self) -> "Parts":
        return _parts(self.config)

    def logits(self, w: Weights, x: Tensor) -> Tensor:
        return self.parts.logits(w, x)

    def plain_units(self, options: RunOptions) -> list[Unit]:
        if 0 < self.parts.positions < options.max_length:
            raise Refusal(
                f"block_size={options.max_length}, but the model has learnt only {self.parts.positions} positions"
            )
        first, last = self.parts.ends
        embedding = Unit("embedding", template=bound(_embed, self.parts), init=self._init, compilable=False, **first)
        head_name = "embedding" if self.tie_embeddings else "head"
        head = Unit(head_name, template=bound(_loss, self.parts), init=self._init, **last)
        blocks = [replace(block, init=partial(_with_prefix, self._init, block.prefix)) for block in self.parts.blocks]
        return [embedding, *blocks, head]

    def _init(self, name: str, n: int, generator: torch.Generator) -> Tensor:
        if name in self.parts.vectors:
            return self.parts.vectors[name]
        return torch.empty(n).normal_(0, min(0.02, self.n_embd**-0.5), generator=generator)

    @property
    def widest(self) -> int:
        return max(n for block in self.parts.blocks for shape in block.shapes.values() for n in shape)

    def attention_kinds(self) -> set[AttentionKind]:
        return {AttentionKind(heads, keys, size, window > 0) for heads, keys, size, window in self.parts.attentions}

    @property
    def token_tables(self) -> tuple[str, ...]:
        return self.parts.tables

    def verify(self, max_length: int) -> None:
        check.run(self.parts, self.units(), max_length)

    def verification_bytes(self, max_length: int) -> int:
        return check.host_bytes(self.parts, self.units(), max_length)

    def plan_rows(self, max_length: int) -> dict[str, str]:
        config = self.parts.settings
        length = check.sequence_length(self.parts, max_length)
        facts = [
            f"transformers' own layers, as {config['model_type']} is no hand-written family",
            f"they are checked first on {length:,} tokens, in {gb(self.verification_bytes(max_length))} of RAM",
        ]
        if dropouts := [key for key, p in config.items() if re.search("drop|jitter", key) and p and type(p) is float]:
            facts.append(f"the config's dropout is off ({', '.join(dropouts)})")
        if not self.parts.has_our_attention:
            facts.append("attention is its own too, and quadratic in memory")
        return {"bridge": "; ".join(facts)}


def _with_prefix(init: Any, prefix: str, name: str, n: int, generator: torch.Generator) -> Tensor:
    return init(prefix + name, n, generator)


def _embed(parts: "Parts", w: Weights, tokens: Tensor, notes: Notes) -> Tensor:
    return parts.embed(w, tokens)


def _loss(parts: Any, w: Weights, x: Tensor, targets: Tensor, notes: Notes) -> Tensor:
    """A fork's edit of `GPT.loss` reaches a bridged model too, if it needs no more of `self` than `logits`."""
    try:
        return GPT.loss(parts, w, x, targets, notes)
    except AttributeError as error:
        if error.obj is not parts:
            raise
        raise Refusal(f"GPT.loss uses self.{error.name}, which a model that goes through the bridge lacks") from None


@lru_cache(16)
def _parts(config: str) -> "Parts":
    try:
        from zoo.bridge.parts import Parts  # transformers takes seconds to import
    except ImportError as error:
        raise Refusal(f"this model needs transformers 5 ({error}): pip install --upgrade transformers") from None
    return Parts(config)


def read(config: Config) -> Bridged:
    without_effect = ("dtype", "torch_dtype", "quantization_config", "auto_map")
    text = json.dumps({key: value for key, value in config.items() if key not in without_effect}, sort_keys=True)
    parts = _parts(text)
    return Bridged(
        text, len(parts.blocks), parts.width, parts.vocab_size, tie_embeddings=parts.ends[0] == parts.ends[1]
    )


def write(model: Bridged, original: Config, dtype: str, context: int) -> Config:
    dropped = ("auto_map", "quantization_config", "torch_dtype")
    return {key: value for key, value in original.items() if key not in dropped} | {"dtype": dtype}


def tensor_names(model: Bridged, config: Config, stored: Collection[str]) -> TensorNames:
    return names.find(model.parts.whole, model.units(), stored)
