"""The same templates under DeepSpeed's ZeRO-3 with CPU offload, behind the engine's `step`."""

import os
import tempfile
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from benchmarks.options import Options
from common import host
from common.errors import Refusal
from cpu_adam import AdamW
from engine.batch import Batch, Step
from engine.device import Device
from layers.notes import Notes
from layers.unit import Unit, count_parameters
from plan.work import Work


class _Layer(torch.nn.Module):
    """ZeRO-3 gathers a module's own parameters when the module is called."""

    def __init__(self, unit: Unit, shared: dict[str, torch.nn.Parameter], dtype: torch.dtype) -> None:
        super().__init__()
        self._unit = unit
        for name, shape in unit.shapes.items():
            if unit.prefix + name not in shared:
                values = unit.init(name, torch.Size(shape).numel(), torch.default_generator)
                shared[unit.prefix + name] = torch.nn.Parameter(values.view(shape).to(dtype))
            self.register_parameter(name.replace(".", "_"), shared[unit.prefix + name])

    def forward(self, *inputs: Tensor) -> Tensor:
        return self._unit.template(
            {name: getattr(self, name.replace(".", "_")) for name in self._unit.shapes}, *inputs, Notes()
        )


class _Model(torch.nn.Module):
    def __init__(self, units: list[Unit], dtype: torch.dtype, checkpointing: bool) -> None:
        super().__init__()
        shared: dict[str, torch.nn.Parameter] = {}
        self.layers = torch.nn.ModuleList(_Layer(unit, shared, dtype) for unit in units)
        self._checkpointing = checkpointing

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        *body, head = self.layers
        for i, layer in enumerate(body):
            x = checkpoint(layer, x, use_reentrant=False) if self._checkpointing and i else layer(x)
        return head(x.flatten(0, 1), y.flatten())


def offloads_weights(work: Work) -> bool:
    """In DeepSpeed's fastest form, the weights stay on the device whenever they fit there with room to spare."""
    return work.on_gpu and count_parameters(work.units) * work.dtype.itemsize > torch.cuda.mem_get_info()[1] / 2


class Zero3:
    def __init__(self, options: Options, work: Work, units: list[Unit], device: Device, checkpointing: bool) -> None:
        os.environ |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "DS_ACCELERATOR": device.where.type}
        os.environ["OMP_NUM_THREADS"] = str(options.threads or host.cores())
        warnings.simplefilter("ignore", FutureWarning)  # DeepSpeed draws this warning from torch at every step.
        import deepspeed

        self.figures: dict[str, float] = {}
        self.device = device
        self._store = tempfile.TemporaryDirectory()
        backend = "nccl" if work.on_gpu else "gloo"
        torch.distributed.init_process_group(backend, f"file://{self._store.name}/store", rank=0, world_size=1)
        offload = {"device": "cpu", "pin_memory": work.on_gpu}
        n = count_parameters(units)
        crowded = offloads_weights(work)
        zero = {"stage": 3, "offload_optimizer": offload, "offload_param": offload if crowded else {"device": "none"}}
        if not crowded:
            zero |= {f"stage3_{key}": n for key in ("param_persistence_threshold", "max_live_parameters")}
        adamw = {"lr": options.learning_rate, "weight_decay": options.weight_decay}
        config = {
            "train_micro_batch_size_per_gpu": options.batch_size,
            "gradient_accumulation_steps": work.micro_batches,
            "gradient_clipping": options.grad_clip,
            "optimizer": {"type": "AdamW", "params": adamw},
            "bf16": {"enabled": options.dtype == "bfloat16"},
            "zero_optimization": zero | {"overlap_comm": work.on_gpu, "reduce_bucket_size": min(n // 8, 5 * 10**8)},
            "steps_per_print": 10**9,
        }
        module = _Model(units, device.dtype, checkpointing)
        self._engine: Any = deepspeed.initialize(model=module, model_parameters=module.parameters(), config=config)[0]

    def step(
        self, batches: Sequence[Batch], n_targets: int, adamw: AdamW, key: object = 0, objective: None = None
    ) -> Step:
        if len(batches) != self._engine.gradient_accumulation_steps():
            raise Refusal("DeepSpeed needs a fixed number of micro-batches, which conversations do not make")
        for group in self._engine.optimizer.param_groups:
            group["lr"] = adamw.lr
        total = torch.zeros((), device=self.device.where)
        for batch in batches:
            loss = self._engine(batch.x.to(self.device.where), batch.y.to(self.device.where)) / n_targets
            self._engine.backward(loss * len(batches))  # DeepSpeed divides by the number of micro-batches.
            self._engine.step()
            total += loss.detach()
        return Step(total.item(), float(self._engine.get_global_grad_norm() or 0))
