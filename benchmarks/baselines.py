"""The baselines get what nanomega gives itself: compiled templates, a head in chunks, and no needless matmul."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from benchmarks.options import Options
from benchmarks.reference import Resident
from benchmarks.zero3 import Zero3, offloads_weights
from checkpoint.folder import open_folder
from common import host
from common.errors import Refusal
from cpu_adam import AdamW
from engine.batch import Batch, Step
from engine.device import Device
from engine.runner import Runner
from layers.lora import expert_stacks
from layers.notes import Notes
from layers.unit import Unit, Weights, count_parameters
from plan.work import Work
from zoo import families

NAMES = ("resident", "checkpointed", "deepspeed", "deepspeed-checkpointed", "transformers", "recomputed")


class _ChunkedHead(torch.autograd.Function):
    """The loss, with its gradients worked out there and then, so that only one chunk's logits ever exist."""

    @staticmethod
    def forward(ctx: Any, runner: Runner, head: Unit, chunk: int, x: Tensor, y: Tensor, *weights: Tensor) -> Tensor:
        w = {name: t.detach() for name, t in zip(head.shapes, weights)}
        sums = {name: torch.zeros_like(t, dtype=torch.float32) for name, t in w.items()}
        one = torch.ones((), device=x.device)
        chunks = [
            runner.loss_and_backward(head, w, sums, one, (), *pair) for pair in zip(x.split(chunk), y.split(chunk))
        ]
        ctx.gradients = [torch.cat([dx for dx, _ in chunks]), *sums.values()]
        return torch.stack([loss for _, loss in chunks]).sum()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        dx, *dw = (gradient.mul_(dy) for gradient in vars(ctx).pop("gradients"))
        return None, None, None, dx, None, *dw


def tuned(units: list[Unit], compile: bool, checkpointing: bool, chunk: int) -> list[Unit]:
    """Builds compiling, checkpointing and the chunked head into the templates, and drops any balance loss."""
    embedding, *blocks, head = units
    runner = Runner(compile)
    whole_head = torch.compile(head.template) if compile else head.template

    def block_template(unit: Unit) -> Callable[..., Tensor]:
        # Inside the compiled graph, checkpointing leaves the last matmul out. Around it, all would be recomputed.
        template = partial(checkpoint, unit.template, use_reentrant=False) if checkpointing else unit.template
        return torch.compile(template) if compile and unit.compilable else template

    def head_template(w: Weights, x: Tensor, y: Tensor, notes: Notes) -> Tensor:
        if len(x) <= chunk:
            return whole_head(w, x, y, notes)
        return _ChunkedHead.apply(runner, head, chunk, x, y, *(w[name] for name in head.shapes))

    templates = {unit.template: block_template(unit) for unit in blocks}
    blocks = [replace(unit, template=templates[unit.template], statistics={}, penalties=()) for unit in blocks]
    return [embedding, *blocks, replace(head, template=head_template)]


class MixedPrecision(Resident):
    """A resident model that casts its weights once a step, and adds each gradient to its fp32 sum as it appears."""

    def __init__(self, units: list[Unit], device: Device, grad_clip: float) -> None:
        weights = {
            unit.prefix + name: unit.init(name, torch.Size(shape).numel(), torch.default_generator).view(shape)
            for unit in units
            for name, shape in unit.shapes.items()
        }
        super().__init__(units, weights, device, grad_clip)
        self._cast: Weights = {}

    def _weight(self, name: str) -> Tensor:
        return self._cast[name]

    def backward(self, batches: Sequence[Batch], n_targets: int, key: object = 0) -> float:
        def add(weight: Tensor, cast: Tensor) -> None:
            gradient: Any = cast.grad
            weight.grad = gradient.float() if weight.grad is None else weight.grad.add_(gradient)
            cast.grad = None

        for name, weight in self.weights.items():
            self._cast[name] = weight.detach().to(self.device.dtype).requires_grad_(weight.requires_grad)
            if weight.requires_grad:
                self._cast[name].register_post_accumulate_grad_hook(partial(add, weight))
        return super().backward(batches, n_targets, key)


class Transformers:
    """transformers' own model of the same config, resident, with fused AdamW, and with peft for adapters."""

    def __init__(self, options: Options, work: Work, device: Device) -> None:
        import transformers

        source = {} if options.init_from == "scratch" else families.text_of(open_folder(options.init_from).config)
        config = families.family_of(source).write(work.model, source, "float32", options.block_size)
        hf_config = transformers.AutoConfig.for_model(**config)
        experts = {"experts_implementation": options.experts} if any(map(expert_stacks, work.units)) else {}
        self._model = transformers.AutoModelForCausalLM.from_config(hf_config, **experts).to(device.where)
        if work.lora:
            import peft

            targets = sorted({name.split(".")[-3] for unit in work.model.units(work.options) for name in unit.trained})
            adapters = peft.LoraConfig(r=work.lora.rank, lora_alpha=work.lora.alpha, target_modules=targets)
            self._model = peft.get_peft_model(self._model, adapters)
        self._optimizer = torch.optim.AdamW([p for p in self._model.parameters() if p.requires_grad], fused=True)
        self._grad_clip = options.grad_clip or math.inf
        self.device = device
        self.figures: dict[str, float] = {}

    def step(
        self, batches: Sequence[Batch], n_targets: int, adamw: AdamW, key: object = 0, objective: None = None
    ) -> Step:
        where = self.device.where
        total = torch.zeros((), device=where)
        for batch in batches:
            with torch.autocast(where.type, torch.bfloat16, enabled=self.device.dtype == torch.bfloat16):
                logits = self._model(batch.x.to(where), use_cache=False).logits
            loss = F.cross_entropy(logits.float().flatten(0, 1), batch.y.to(where).flatten(), reduction="sum")
            (loss / n_targets).backward()
            total += loss.detach() / n_targets
        norm = torch.nn.utils.clip_grad_norm_(self._model.parameters(), self._grad_clip)
        self._optimizer.param_groups[0].update(lr=adamw.lr, weight_decay=adamw.weight_decay)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return Step(total.item(), norm.item())


def build(name: str, options: Options, work: Work, device: Device) -> MixedPrecision | Transformers | Zero3:
    """The baseline of that name. Each has the engine's `step`."""
    offloaded = name.startswith("deepspeed")
    free = torch.cuda.mem_get_info()[0] if work.on_gpu and not offloaded else host.free_memory()
    if 16 * count_parameters(work.units) > free:  # A weight, its gradient and both moments take 16 bytes.
        raise Refusal("out of memory")
    if name == "transformers":
        return Transformers(options, work, device)
    checkpointing = name.endswith("checkpointed")
    # ZeRO-3 can let go of a block's weights only if the checkpoint is around the block's module.
    around_modules = checkpointing and offloaded and offloads_weights(work)
    units = tuned(
        work.model.units(work.options), bool(options.compile), checkpointing and not around_modules, work.head_chunk
    )
    if offloaded:
        return Zero3(options, work, units, device, around_modules)
    return MixedPrecision(units, device, options.grad_clip)
