"""What the engine will be asked to do. Training, scoring and sampling each describe their work in this one record."""

import math
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch

from common.errors import Refusal
from configure.settings import Settings, listed
from data import loader
from engine.gradients import Clip
from layers import heads
from layers.architecture import Model, RunOptions
from layers.costs import Load
from layers.heads import Distillation
from layers.lora import LoRA
from layers.measure import costs_of
from layers.objectives import OBJECTIVES
from layers.quantised import Packings
from layers.unit import Unit, count_parameters

_MOST_ELEMENTS = 2**31 - 1  # kernels overflow on larger tensors
# One more micro-batch costs a block this much on a GPU: its weights and fp32 sums are read again, and kernels launched.
_FLOP_A_PARAMETER, _FLOP_OF_LAUNCHING = 1200, 2e11


@dataclass(frozen=True, eq=False)
class Work:
    model: Model
    lora: LoRA | None = None
    frozen: frozenset[str] = frozenset()
    published: Packings = frozenset()  # the tensors that the model's files hold in MXFP4 or FP8
    packed: Packings = frozenset()  # those of them that stay so

    device: str = "cpu"
    dtype: torch.dtype = torch.float32
    compile: bool = False
    tile_size: int = Settings.tile_size

    block_size: int = 1
    batch_size: int = 1  # sequences in a micro-batch, so twice the pairs
    accumulation: int = 1
    step_tokens: int | None = None  # this stands in place of `accumulation`
    eval_batches: int = 1
    pairs: bool = False
    variable_length: bool = False  # the data holds conversations
    lengths: np.ndarray | None = None  # of the conversations, if the data exists yet

    trains: bool = False
    clip: Clip = Clip()
    keeps_activations: bool = True
    state_dir: str | None = None
    state_ram_gb: float = 0
    weighted_loss: bool = False  # the objective is a function of all the step's token losses
    distillation: Distillation | None = None

    def under(self, settings: Settings) -> "Work":
        """Returns the work that those settings make of the same model."""
        # Quantised tensors stay packed, unless they train or go into checkpoints, from which they come back decoded.
        packed = self.published
        if not (settings.lora_rank or settings.eval_only):
            packed = frozenset(item for item in packed if item[0] in self.frozen and not settings.save)
        data_sets = (settings.dataset, *listed(settings.more_val))
        shared_ids = self.distillation.shared_ids if self.distillation else self.model.vocab_size
        distillation = Distillation(shared_ids, min(settings.teacher_top_k, shared_ids))
        return replace(
            self,
            lora=self.lora or settings.lora,
            packed=packed,
            device=str(settings.device),
            dtype=getattr(torch, str(settings.dtype)),
            compile=bool(settings.compile),
            tile_size=settings.tile_size,
            block_size=settings.block_size,
            batch_size=settings.batch_size * (2 if settings.pairs else 1),
            accumulation=settings.gradient_accumulation_steps,
            step_tokens=settings.step_tokens,
            eval_batches=settings.eval_iters,
            pairs=settings.pairs,
            variable_length=settings.pairs or any(loader.describe(name).conversations for name in data_sets),
            lengths=loader.sequence_lengths(settings.dataset, settings.block_size),
            trains=settings.trains,
            clip=Clip(settings.grad_clip, settings.clip_mode),
            keeps_activations=settings.recompute == "auto",
            state_dir=settings.state_dir,
            state_ram_gb=settings.state_ram_gb,
            weighted_loss=bool(OBJECTIVES[settings.objective].function),
            distillation=distillation if settings.teacher else None,
        )

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu"

    @property
    def sequences(self) -> int:
        """How many sequences a step takes, if they are of full length."""
        return max(1, self.step_tokens // self.block_size) if self.step_tokens else self.batch_size * self.accumulation

    @property
    def micro_batches(self) -> int:
        return math.ceil(self.sequences / self.batch_size)

    @property
    def typical_tokens(self) -> int:
        """How many tokens a step has, without padding."""
        if self.lengths is None:
            return self.sequences * self.block_size
        return self.step_tokens or int(self.sequences * self.lengths.mean())

    @property
    def head_chunk(self) -> int:
        return min(self.tile_size // 4, _MOST_ELEMENTS // self.model.vocab_size)

    @cached_property
    def options(self) -> RunOptions:
        for kind in self.model.attention_kinds() if self.on_gpu else ():
            if kind.head_size % 8:
                raise Refusal(f"the GPU's attention needs a head size that is a multiple of 8, not {kind.head_size}")
        too_wide = self.batch_size * self.block_size * self.model.widest > _MOST_ELEMENTS
        if too_wide and not self.model.has_tiles:
            raise Refusal(
                "a micro-batch this large needs tiles, which the bridge lacks; lower batch_size or block_size"
            )
        tiled = self.model.has_tiles and (too_wide or self.block_size > self.tile_size)
        return RunOptions(self.block_size, self.tile_size if tiled else 0, self.lora, self.frozen, self.packed)

    @cached_property
    def units(self) -> list[Unit]:
        """The model's units, with the head that the objective needs."""
        *body, head = self.model.units(self.options)
        if self.distillation:
            head = heads.student(head, self.model, self.distillation)
        elif self.weighted_loss:
            head = heads.weighted(head, self.model)
        return [*body, head]

    def without_dropout(self) -> "Work":
        model: Any = self.model
        return replace(self, model=replace(model, dropout=0.0)) if getattr(model, "dropout", 0) else self

    @cached_property
    def padding(self) -> tuple[int, float | None]:
        """What sequences are padded to a multiple of, and what one more micro-batch costs in tokens."""
        if not (self.variable_length and self.compile):
            return 1, None
        units = self.model.units(self.options._replace(tile=0))
        length = 64
        flop = sum(costs.model_flop - 3 * costs.attention_flop for costs in costs_of(units, Load(length, length)))
        overhead = max(_FLOP_A_PARAMETER * count_parameters(units), _FLOP_OF_LAUNCHING * self.model.n_layer)
        return self.model.length_multiple, overhead / round(flop / length)

    def sequence_flop(self, length: int) -> float:
        """Returns the model FLOP of forward and backward, for a sequence of that many tokens."""
        return _sequence_flop(self.model, self.options, length)


@cache
def _sequence_flop(model: Model, options: RunOptions, length: int) -> float:
    """Measuring takes time, so the FLOP a token of a shorter sequence are interpolated between two lengths."""
    long = options.max_length
    short = max(1, long // 4)
    if length >= long or length == short:
        return sum(costs.model_flop for costs in costs_of(model.units(options), Load(length, length)))
    at_short = _sequence_flop(model, options, short) / short
    at_long = _sequence_flop(model, options, long) / long
    return length * (at_short + (at_long - at_short) * (length - short) / (long - short))
