"""Before a bridged model's weights load, its templates are compared with transformers' own forward.

That runs on the CPU in float32, with plain attention, random weights, and one real layer of each kind.
"""

import inspect
import math
import re
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call

import model
from common.errors import Refusal
from layers.costs import Load
from zoo.bridge.model import Bridged

_TOLERANCE = 1e-3  # of a token's error, over what its layer adds
_LOGITS = 8  # tokens whose logits are compared
_STAGGER = 64  # elements between the starts of two matrices, which all lie in one array


def _reaches(c: Bridged) -> dict[str, int]:
    """The windows and chunks that the run's rows will cross."""
    sizes = {key: n for key, n in c.parts.settings.items() if re.search("window|chunk|topk|block_size", key)}
    return {key: n for key, n in sizes.items() if type(n) is int and 1 < n < c.row_length}


def row_length(c: Bridged) -> int:
    longest = max(_reaches(c).values(), default=16)
    return min(c.row_length or 32, longest + max(16, longest // 8))


def _units(c: Bridged) -> list[model.Unit]:
    """The embedding, the last block of each kind, and the head."""
    units = model.units(replace(c, tuning=model.Tuning()))
    return [units[0], *(units[1 + i] for i in sorted(c.parts.last_of_each_kind)), units[-1]]


def _array_size(units: list[model.Unit]) -> int:
    shapes = [shape for unit in units for shape in unit.shapes.values()]
    return max(math.prod(s[-2:]) + _STAGGER * (math.prod(s[:-2]) + len(shapes)) for s in shapes)


def host_bytes(c: Bridged) -> int:
    units, T = _units(c), row_length(c)
    working = max(unit.costs(Load(2 * T, T, 4)).forward_scratch for unit in units[1:-1])
    return 4 * (_array_size(units) + (3 * c.n_head + 2) * T**2 + 4 * T * c.n_embd * len(units)) + working


def _random_weights(c: Bridged, units: list[model.Unit]) -> dict[str, Tensor]:
    noise = torch.randn(1_000_003, generator=torch.Generator().manual_seed(0))
    array = (noise * c.n_embd**-0.5).repeat(_array_size(units) // len(noise) + 1)
    w = {}
    for i, (name, shape) in enumerate((name, shape) for unit in units for name, shape in unit.named.items()):
        if name in c.parts.vectors:
            w[name] = (c.parts.vectors[name] + 0.1 * noise[i:].repeat(2)[: math.prod(shape)]).view(shape)
        else:
            w[name] = array.as_strided(shape, (*[_STAGGER] * (len(shape) - 2), shape[-1], 1), _STAGGER * i)
    return w


def _reference(c: Bridged, w: dict[str, Tensor], tokens: Tensor) -> tuple[list[Tensor], Tensor]:
    """The first real layer's input and each one's output; and the last logits."""
    from zoo.bridge.build import build, stand_in

    theirs, stream = build(*c.parts.classes[0]), list[Tensor]()
    layers = theirs.get_submodule(c.parts.path)

    def passing(i: int, *args: Any, **kwargs: Any) -> Any:
        return c.parts.as_returned(i, args[0] if args else kwargs["hidden_states"])

    def note(_: Any, args: tuple, kwargs: dict[str, Any], y: Any) -> None:
        stream.extend([] if stream else [args[0] if args else kwargs["hidden_states"]])
        stream.append((y if isinstance(y, Tensor) else y[0]).clone())

    for i, layer in enumerate(layers):
        if i in c.parts.last_of_each_kind:
            layer.register_forward_hook(note, with_kwargs=True)
        else:
            layers[i] = stand_in(layer, lambda *args, i=i, **kwargs: passing(i, *args, **kwargs))
    few = {"logits_to_keep": _LOGITS} if "logits_to_keep" in inspect.signature(theirs.forward).parameters else {}
    return stream, functional_call(theirs, w, (), {"input_ids": tokens, "use_cache": False, **few}).logits


def _wrong(got: Tensor, wanted: Tensor, scale: Tensor) -> list[int]:
    """The tokens that differ. In a long row, rounding may route a few to other experts."""
    places = (~((got - wanted).norm(dim=-1) <= _TOLERANCE * scale.norm(dim=-1))).nonzero().flatten().tolist()
    return places if len(places) > len(got) // 256 else []


@torch.no_grad()
def run(c: Bridged) -> None:
    from zoo.bridge.build import refusing

    units, T = _units(c), row_length(c)
    w = _random_weights(c, units)
    tokens = torch.randint(min(c.vocab_size, 100), (1, T), generator=torch.Generator().manual_seed(0))
    with refusing("transformers' forward"):
        stream, logits = _reference(c, w, tokens)
    with refusing("the embedding"):
        if _wrong(c.parts.embed(w, tokens)[0], stream[0][0], stream[0][0]):
            raise Refusal("differs from transformers'")
    for unit, (x,), (y,) in zip(units[1:-1], stream, stream[1:]):
        with refusing(f"layer {unit.name.removeprefix('block')}"):
            other_end = torch.cat((x[: T // 2], x[: T - T // 2]))
            ours, other = unit.template(
                {name: w[unit.prefix + name] for name in unit.shapes}, torch.stack((x, other_end))
            )
            if wrong := _wrong(ours, y, y - x):
                causes = [f", where it crosses its {key}" for key, n in _reaches(c).items() if abs(n - wrong[0]) <= 1]
                cure = f"; block_size={wrong[0]} avoids that" * bool(causes)
                raise Refusal(f"differs from transformers' from token {wrong[0]} on{''.join(causes[:1])}{cure}")
            if _wrong(other[: T // 2], y[: T // 2], (y - x)[: T // 2]):
                raise Refusal("looks at later tokens, as an encoder does")
    with refusing("the head"):
        if _wrong(c.logits(w, stream[-1][0, -_LOGITS:]), logits[0, -_LOGITS:], logits[0, -_LOGITS:]):
            raise Refusal("differs from transformers'")
