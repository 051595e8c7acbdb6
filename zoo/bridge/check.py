"""Before a bridged model's weights load, its templates are compared with transformers' own forward.

The check runs on the CPU in float32, with plain attention, random weights, and one real layer of each kind.
"""

import inspect
import math
import re
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.func import functional_call

from common.errors import Refusal
from common.numerics import relative_error
from layers.costs import Load
from layers.measure import unit_costs
from layers.notes import Notes
from layers.unit import Unit, Weights

if TYPE_CHECKING:
    from zoo.bridge.model import Bridged

_TOLERANCE = 1e-3  # bounds a token's error, relative to what the layer adds
_LOGITS = 8  # the logits of this many last tokens are compared
_STAGGER = 64  # all matrices are views of one array, and start this many elements apart


class Check:
    def __init__(self, model: "Bridged", max_length: int) -> None:
        self.model = model
        self.decoder = model.decoder
        config = self.decoder.text_config
        sizes = {key: n for key, n in config.items() if re.search("window|chunk|topk|block_size", key)}
        self.spans = {key: n for key, n in sizes.items() if type(n) is int and 1 < n < max_length}
        longest = max(self.spans.values(), default=16)  # the check must cross each window that the run will
        self.length = min(max_length or 32, longest + max(16, longest // 8))
        embedding, *blocks, head = model.units()
        self.layers = sorted({block.template: i for i, block in enumerate(blocks)}.values())  # the last of each kind
        self.units = [embedding, *(blocks[i] for i in self.layers), head]
        shapes = [shape for unit in self.units for shape in unit.shapes.values()]
        self.array_size = max(math.prod(s[-2:]) + _STAGGER * (math.prod(s[:-2]) + len(shapes)) for s in shapes)

    def host_bytes(self) -> int:
        T = self.length
        heads = max((kind.heads for kind in self.decoder.attention_kinds), default=1)
        scratch = max(unit_costs(unit, Load(2 * T, T, 4)).forward_scratch for unit in self.units[1:-1])
        return 4 * (self.array_size + (3 * heads + 2) * T**2 + 4 * T * self.model.n_embd * len(self.units)) + scratch

    @torch.no_grad()
    def run(self) -> None:
        from zoo.bridge.build import refusing  # transformers takes seconds to import

        w = self._random_weights()
        generator = torch.Generator().manual_seed(0)
        tokens = torch.randint(min(self.model.vocab_size, 100), (1, self.length), generator=generator)
        with refusing("transformers' forward"):
            stream, logits = self._reference(w, tokens)
        with refusing("the embedding"):
            if _wrong_tokens(self.decoder.embed(w, tokens, Notes())[0], stream[0][0], stream[0][0]):
                raise Refusal("differs from transformers'")
        for i, unit, (x,), (y,) in zip(self.layers, self.units[1:-1], stream, stream[1:]):
            with refusing(f"layer {i}"):
                self._check_block(unit, w, x, y)
        with refusing("the head"):
            if _wrong_tokens(self.model.logits(w, stream[-1][0, -_LOGITS:]), logits, logits):
                raise Refusal("differs from transformers'")

    def _random_weights(self) -> Weights:
        noise = torch.randn(1_000_003, generator=torch.Generator().manual_seed(0))
        array = (noise * self.model.n_embd**-0.5).repeat(self.array_size // len(noise) + 1)
        w = {}
        for i, (name, shape) in enumerate(item for unit in self.units for item in unit.full_shapes.items()):
            if name in self.decoder.vectors:
                w[name] = (self.decoder.vectors[name] + 0.1 * noise[i:].repeat(2)[: math.prod(shape)]).view(shape)
            else:
                w[name] = array.as_strided(shape, (*[_STAGGER] * (len(shape) - 2), shape[-1], 1), _STAGGER * i)
        return w

    def _reference(self, w: Weights, tokens: Tensor) -> tuple[list[Tensor], Tensor]:
        """Returns the residual stream before the first real layer and after each, and the last logits."""
        stream: list[Tensor] = []

        def record_or_skip(i: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            x = args[0] if args else kwargs["hidden_states"]
            if i not in self.layers:
                return self.decoder.body.as_returned(i, x)
            if not stream:
                stream.append(x)
            y = forward(*args, **kwargs)
            stream.append((y if isinstance(y, Tensor) else y[0]).clone())
            return y

        whole = self.decoder.build_whole_model()
        for i, layer in enumerate(whole.get_submodule(self.decoder.layers_path)):
            layer.forward = partial(record_or_skip, i, layer.forward)
        few = {"logits_to_keep": _LOGITS} if "logits_to_keep" in inspect.signature(whole.forward).parameters else {}
        output = functional_call(whole, w, (), {"input_ids": tokens, "use_cache": False, **few})
        return stream, output.logits[0, -_LOGITS:]

    def _check_block(self, unit: Unit, w: Weights, x: Tensor, y: Tensor) -> None:
        half = len(x) // 2
        with_other_end = torch.cat((x[:half], x[: len(x) - half]))
        tensors = {name: w[unit.prefix + name] for name in unit.shapes}
        got, got_with_other_end = unit.template(tensors, torch.stack((x, with_other_end)), Notes())
        if wrong := _wrong_tokens(got, y, y - x):
            crossed = next((key for key, n in self.spans.items() if abs(n - wrong[0]) <= 1), None)
            cause = f", where it crosses its {crossed}; block_size={wrong[0]} avoids that" if crossed else ""
            raise Refusal(f"differs from transformers' from token {wrong[0]} on{cause}")
        if _wrong_tokens(got_with_other_end[:half], y[:half], (y - x)[:half]):
            raise Refusal("looks at later tokens, as an encoder does")


def _wrong_tokens(got: Tensor, wanted: Tensor, added: Tensor) -> list[int]:
    """In a long sequence, rounding may route a few tokens to other experts, so a few may differ."""
    errors = relative_error(got, wanted, added.norm(dim=-1).clamp(min=1e-30), dim=-1)
    wrong = (~(errors <= _TOLERANCE)).nonzero().flatten().tolist()
    return wrong if len(wrong) > len(got) // 256 else []
