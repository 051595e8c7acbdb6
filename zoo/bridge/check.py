"""Before a bridged model's weights load, its templates are compared with transformers' own forward.

That runs on the CPU in float32, with plain attention, random weights, and one real layer of each kind.
"""

import inspect
import math
import re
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
    from zoo.bridge.parts import Parts

_TOLERANCE = 1e-3  # of a token's error, over what its layer adds
_LOGITS = 8  # tokens whose logits are compared
_STAGGER = 64  # elements between the starts of two matrices, which all lie in one array


def _reaches(parts: "Parts", max_length: int) -> dict[str, int]:
    """Returns the windows and chunks that the run's sequences will cross."""
    sizes = {key: n for key, n in parts.settings.items() if re.search("window|chunk|topk|block_size", key)}
    return {key: n for key, n in sizes.items() if type(n) is int and 1 < n < max_length}


def sequence_length(parts: "Parts", max_length: int) -> int:
    longest = max(_reaches(parts, max_length).values(), default=16)
    return min(max_length or 32, longest + max(16, longest // 8))


def _one_of_each_kind(parts: "Parts", units: list[Unit]) -> list[Unit]:
    return [units[0], *(units[1 + i] for i in sorted(parts.last_of_each_kind)), units[-1]]


def _array_size(units: list[Unit]) -> int:
    shapes = [shape for unit in units for shape in unit.shapes.values()]
    return max(math.prod(shape[-2:]) + _STAGGER * (math.prod(shape[:-2]) + len(shapes)) for shape in shapes)


def host_bytes(parts: "Parts", units: list[Unit], max_length: int) -> int:
    units = _one_of_each_kind(parts, units)
    T = sequence_length(parts, max_length)
    heads = max((heads for heads, *_ in parts.attentions), default=1)
    working = max(unit_costs(unit, Load(2 * T, T, 4)).forward_scratch for unit in units[1:-1])
    return 4 * (_array_size(units) + (3 * heads + 2) * T**2 + 4 * T * parts.width * len(units)) + working


def _random_weights(parts: "Parts", units: list[Unit]) -> Weights:
    noise = torch.randn(1_000_003, generator=torch.Generator().manual_seed(0))
    array = (noise * parts.width**-0.5).repeat(_array_size(units) // len(noise) + 1)
    w = {}
    for i, (name, shape) in enumerate(item for unit in units for item in unit.full_shapes.items()):
        if name in parts.vectors:
            w[name] = (parts.vectors[name] + 0.1 * noise[i:].repeat(2)[: math.prod(shape)]).view(shape)
        else:
            w[name] = array.as_strided(shape, (*[_STAGGER] * (len(shape) - 2), shape[-1], 1), _STAGGER * i)
    return w


def _reference(parts: "Parts", w: Weights, tokens: Tensor) -> tuple[list[Tensor], Tensor]:
    """Returns the residual stream before the first real layer and after each, and the last logits."""
    from zoo.bridge.build import build, stand_in

    whole = build(*parts.classes[0])
    layers = whole.get_submodule(parts.path)
    stream: list[Tensor] = []

    def pass_through(i: int, *args: Any, **kwargs: Any) -> Any:
        return parts.as_returned(i, args[0] if args else kwargs["hidden_states"])

    def note(_: Any, args: tuple, kwargs: dict[str, Any], y: Any) -> None:
        if not stream:
            stream.append(args[0] if args else kwargs["hidden_states"])
        stream.append((y if isinstance(y, Tensor) else y[0]).clone())

    for i, layer in enumerate(layers):
        if i in parts.last_of_each_kind:
            layer.register_forward_hook(note, with_kwargs=True)
        else:
            layers[i] = stand_in(layer, partial(pass_through, i))
    few = {"logits_to_keep": _LOGITS} if "logits_to_keep" in inspect.signature(whole.forward).parameters else {}
    return stream, functional_call(whole, w, (), {"input_ids": tokens, "use_cache": False, **few}).logits


def _wrong_tokens(got: Tensor, wanted: Tensor, added: Tensor) -> list[int]:
    """In a long sequence, rounding may route a few tokens to other experts, so a few may differ."""
    errors = relative_error(got, wanted, added.norm(dim=-1).clamp(min=1e-30), dim=-1)
    wrong = (~(errors <= _TOLERANCE)).nonzero().flatten().tolist()
    return wrong if len(wrong) > len(got) // 256 else []


def _check_block(unit: Unit, w: Weights, x: Tensor, y: Tensor, reaches: dict[str, int]) -> None:
    half = len(x) // 2
    with_other_end = torch.cat((x[:half], x[: len(x) - half]))
    own = {name: w[unit.prefix + name] for name in unit.shapes}
    got, got_with_other_end = unit.template(own, torch.stack((x, with_other_end)), Notes())
    if wrong := _wrong_tokens(got, y, y - x):
        crossed = next((key for key, n in reaches.items() if abs(n - wrong[0]) <= 1), None)
        cause = f", where it crosses its {crossed}; block_size={wrong[0]} avoids that" if crossed else ""
        raise Refusal(f"differs from transformers' from token {wrong[0]} on{cause}")
    if _wrong_tokens(got_with_other_end[:half], y[:half], (y - x)[:half]):
        raise Refusal("looks at later tokens, as an encoder does")


@torch.no_grad()
def run(parts: "Parts", units: list[Unit], max_length: int) -> None:
    from zoo.bridge.build import refusing

    units = _one_of_each_kind(parts, units)
    w = _random_weights(parts, units)
    shape = (1, sequence_length(parts, max_length))
    tokens = torch.randint(min(parts.vocab_size, 100), shape, generator=torch.Generator().manual_seed(0))
    with refusing("transformers' forward"):
        stream, logits = _reference(parts, w, tokens)
    with refusing("the embedding"):
        if _wrong_tokens(parts.embed(w, tokens)[0], stream[0][0], stream[0][0]):
            raise Refusal("differs from transformers'")
    for unit, (x,), (y,) in zip(units[1:-1], stream, stream[1:]):
        with refusing(f"layer {unit.name.removeprefix('block')}"):
            _check_block(unit, w, x, y, _reaches(parts, max_length))
    with refusing("the head"):
        if _wrong_tokens(parts.logits(w, stream[-1][0, -_LOGITS:]), logits[0, -_LOGITS:], logits[0, -_LOGITS:]):
            raise Refusal("differs from transformers'")
