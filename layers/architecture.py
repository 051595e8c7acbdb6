"""What the rest of the code knows of a model, be it model.py's GPT or transformers' layers behind the bridge.

A model is an architecture alone. What a run chooses, such as adapters or tiles, is handed to `units`.
"""

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import lru_cache
from typing import ClassVar, NamedTuple

from torch import Tensor

from common.errors import Refusal
from layers.lora import LoRA, with_adapters
from layers.quantised import Packings
from layers.unit import Unit, Weights


class RunOptions(NamedTuple):
    max_length: int = 0  # tokens in the run's longest sequence; 0 if that is not known
    tile: int = 0  # tokens in a tile of a block's token-wise work; 0 does it in one piece
    lora: LoRA | None = None  # with adapters, all else is frozen
    frozen: frozenset[str] = frozenset()  # full names of tensors that never change, and that get no adapter
    packed: Packings = frozenset()  # frozen tensors that stay in MXFP4 or FP8
    fla: bool = False  # fla-core's kernels run the delta rule


class AttentionKind(NamedTuple):
    heads: int
    key_heads: int
    head_size: int
    windowed: bool


class Model(ABC):
    n_layer: int
    n_embd: int
    vocab_size: int
    tie_embeddings: bool
    has_tiles: ClassVar[bool] = True  # its blocks can run a tile of tokens at a time

    def units(self, options: RunOptions = RunOptions()) -> list[Unit]:  # noqa: B008
        """Returns the model as the engine sees it: the embedding, the blocks and the head."""
        return list(_units(self, options))

    @abstractmethod
    def plain_units(self, options: RunOptions) -> list[Unit]:
        """Returns the units before anything is frozen or gets an adapter."""

    @abstractmethod
    def logits(self, w: Weights, x: Tensor) -> Tensor: ...

    @property
    @abstractmethod
    def widest(self) -> int:
        """The most elements that one token has in any activation of a block."""

    @abstractmethod
    def attention_kinds(self) -> set[AttentionKind]:
        """The self-check tests a GPU's kernels for each of these."""

    @property
    def delta_head_sizes(self) -> tuple[int, int] | None:
        """The sizes of a key and a value, if the model has a delta net."""
        return None

    @property
    def may_pack(self) -> bool:
        """Whether it is worth finding out if packed sequences stay apart (see layers/probe.py)."""
        return True

    @property
    def token_tables(self) -> tuple[str, ...]:
        """The names of the head's matrix and of the embedding's."""
        return "lm_head.weight", "model.embed_tokens.weight"

    def verify(self, max_length: int) -> None:  # noqa: B027
        """Before the weights load, a model that is assembled at run time proves that it computes the right thing."""

    def verification_bytes(self, max_length: int) -> int:
        return 0

    def plan_rows(self, max_length: int) -> dict[str, str]:
        """Returns what the printed plan should say of this kind of model."""
        return {}


@lru_cache(32)
def _units(model: Model, options: RunOptions) -> list[Unit]:
    units = [replace(_for_run(unit, options), width=model.n_embd) for unit in model.plain_units(options)]
    _check_wiring(units)
    embedding, *blocks, head = units
    return [replace(embedding, role="embedding"), *blocks, replace(head, role="head")]


def _for_run(unit: Unit, options: RunOptions) -> Unit:
    frozen = {name for name in unit.shapes if unit.prefix + name in options.frozen}
    unit = replace(unit, frozen=unit.frozen | frozen)
    if options.lora:
        unit = with_adapters(unit, options.lora)
    packings = dict(options.packed)
    packed = {name: packings[unit.prefix + name] for name in unit.shapes if unit.prefix + name in packings}
    return replace(unit, packed=packed, frozen=unit.frozen | {*packed})


def _check_wiring(units: list[Unit]) -> None:
    if units[-1].statistics or units[-1].penalties or units[-1].gives:
        raise Refusal("the head cannot have statistics, a penalty or tensors to give; add the term to `loss` itself")
    side_names: set[str] = set()
    for unit in units:
        if unit.penalties and not any(other.statistics for other in units):
            raise Refusal(f"{unit.name} has a penalty, but no unit declares statistics for it")
        if clashes := (unit.gives.keys() & side_names) | ((unit.gives | unit.takes).keys() & unit.shapes):
            raise Refusal(f"the name of {unit.name}'s side tensor {min(clashes)} is taken")
        side_names |= unit.gives.keys()
