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
from engine.batch import Batching
from engine.gradients import Clip
from layers import fla, heads, probe
from layers.architecture import Model, RunOptions
from layers.costs import Load
from layers.heads import Distillation
from layers.lora import LoRA
from layers.measure import costs_of
from layers.objectives import OBJECTIVES
from layers.quantised import Packings
from layers.unit import Unit

_MOST_ELEMENTS = 2**31 - 1  # kernels overflow on larger tensors
_ROW_MULTIPLE = 8  # compiled rows are padded to it, or Inductor would compile for both kinds of length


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
    variable_length: bool = False  # micro-batches differ in shape
    conversations: bool = False  # the training data holds them
    lengths: np.ndarray | None = None  # of the conversations, if the data exists yet
    target_share: float = 1.0  # the fraction of the tokens that the head runs on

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
            eval_batches=math.ceil(settings.eval_examples / settings.batch_size),
            pairs=settings.pairs,
            variable_length=settings.pairs or any(loader.describe(name).conversations for name in data_sets),
            conversations=settings.pairs or loader.describe(settings.dataset).conversations,
            lengths=loader.sequence_lengths(settings.dataset, settings.block_size),
            target_share=loader.target_share(settings.dataset),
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
        sizes = self.model.delta_head_sizes
        with_fla = bool(self.on_gpu and sizes and not fla.obstacle(sizes[0], self.dtype))
        return RunOptions(
            self.block_size, self.tile_size if tiled else 0, self.lora, self.frozen, self.packed, with_fla
        )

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
    def batching(self) -> Batching:
        """Conversations are packed, if the model keeps them apart."""
        multiple = _ROW_MULTIPLE if self.variable_length and self.compile else 1
        packed = self.conversations and probe.keeps_sequences_apart(self.without_dropout().model, self.block_size)
        return Batching(self.batch_size * math.ceil(self.block_size / multiple) * multiple, multiple, packed)

    def sequence_flop(self, length: int, targets: float) -> float:
        """Returns the model FLOP of forward and backward, for a sequence of that many tokens and targets."""
        body, head = _flop_a_token(self.model, self.options, length)
        return length * body + targets * head


@cache
def _flop_a_token(model: Model, options: RunOptions, length: int) -> tuple[float, float]:
    """Returns those below the head, and the head's. Measuring takes time, so most lengths are interpolated."""
    long = options.max_length
    short = max(1, long // 4)
    if length >= long or length == short:
        *body, head = (costs.model_flop / length for costs in costs_of(model.units(options), Load(length, length)))
        return sum(body), head
    at_short, head = _flop_a_token(model, options, short)
    at_long, _ = _flop_a_token(model, options, long)
    return at_short + (at_long - at_short) * (length - short) / (long - short), head
