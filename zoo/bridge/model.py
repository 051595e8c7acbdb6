"""A bridged model's templates are transformers' layers. Its tensors have the names of transformers' modules."""

import json
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, ClassVar

from torch import Tensor

from common.errors import Refusal
from common.formatting import gb
from layers.architecture import AttentionKind, Model, RunOptions
from layers.unit import Unit, Weights
from zoo.bridge.check import Check
from zoo.bridge.names import tensor_names as tensor_names
from zoo.configs import Config

if TYPE_CHECKING:
    from zoo.bridge.parts import Decoder


@dataclass(frozen=True)
class Bridged(Model):
    config: str  # as JSON
    n_layer: int
    n_embd: int
    vocab_size: int
    tie_embeddings: bool
    has_tiles: ClassVar[bool] = False

    @property
    def decoder(self) -> "Decoder":
        return _decoder(self.config)

    def logits(self, w: Weights, x: Tensor) -> Tensor:
        return self.decoder.logits(w, x)

    def plain_units(self, options: RunOptions) -> list[Unit]:
        positions = self.decoder.learnt_positions
        if 0 < positions < options.max_length:
            raise Refusal(f"block_size={options.max_length}, but the model has learnt only {positions} positions")
        return [self.decoder.embedding, *self.decoder.blocks, self.decoder.head]

    @property
    def widest(self) -> int:
        return max(n for block in self.decoder.blocks for shape in block.shapes.values() for n in shape)

    def attention_kinds(self) -> set[AttentionKind]:
        return self.decoder.attention_kinds

    @property
    def may_pack(self) -> bool:  # a block that is not compiled has a scan, which would carry its state along
        return self.decoder.body.has_fused_attention and all(block.compilable for block in self.decoder.blocks)

    @property
    def token_tables(self) -> tuple[str, ...]:
        return self.decoder.token_tables

    def verify(self, max_length: int) -> None:
        Check(self, max_length).run()

    def verification_bytes(self, max_length: int) -> int:
        return Check(self, max_length).host_bytes()

    def plan_rows(self, max_length: int) -> dict[str, str]:
        config = self.decoder.text_config
        check = Check(self, max_length)
        facts = [
            f"{config['model_type']} is no hand-written family",
            f"its layers are checked first on {check.length:,} tokens, in {gb(check.host_bytes())} of RAM",
        ]
        if dropouts := [key for key, p in config.items() if re.search("drop|jitter", key) and p and type(p) is float]:
            facts.append(f"the config's dropout is off ({', '.join(dropouts)})")
        if not self.decoder.body.has_fused_attention:
            facts.append("attention is its own too, and quadratic in memory")
        return {"bridge": "; ".join(facts)}


@lru_cache(16)
def _decoder(config: str) -> "Decoder":
    try:
        from zoo.bridge.parts import Decoder  # transformers takes seconds to import
    except ImportError as error:
        raise Refusal(f"this model needs transformers 5 ({error}): pip install --upgrade transformers") from None
    return Decoder(config)


def read(config: Config) -> Bridged:
    without_effect = ("dtype", "torch_dtype", "quantization_config", "auto_map")
    text = json.dumps({key: value for key, value in config.items() if key not in without_effect}, sort_keys=True)
    decoder = _decoder(text)
    tied = decoder.head.name == decoder.embedding.name
    return Bridged(text, len(decoder.blocks), decoder.width, decoder.vocab_size, tied)


def write(model: Bridged, original: Config, dtype: str, context: int) -> Config:
    dropped = ("auto_map", "quantization_config", "torch_dtype")
    config = {key: value for key, value in original.items() if key not in dropped} | {"dtype": dtype}
    if inner := original.get("text_config"):
        config["text_config"] = write(model, inner, dtype, context)
    return config
