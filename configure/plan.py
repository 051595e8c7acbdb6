"""The memory plan: what a run will hold on the host and on the device, worked out before anything is allocated."""

import bisect
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

import model
from configure import machine
from configure.needs import Needs
from configure.settings import Settings, for_run
from ranks import Ranks
from refusal import Refusal

RESERVE = "reserve"  # the part that is no tensor: the runtime, the CUDA context and fragmentation
# Beside kept activations, this share of their size stays free. RAM has other users, and malloc gives little back.
_KEPT_MARGIN_ON_GPU, _KEPT_MARGIN_IN_RAM = 0.05, 1.0


@dataclass(frozen=True)
class Plan:
    host: dict[str, int]  # bytes by part, for all the ranks on this host
    device: dict[str, int]  # for one rank
    host_free: int
    device_free: int | None  # None: the device is the CPU, and its parts count among the host's
    spill: int  # blocks whose saved inputs wait on the host
    spill_size: int  # elements in one block's inputs
    chunk: int  # tokens that the head takes at a time
    scratch: int  # bytes in state_dir, for all the ranks on this host
    keep: int = 0  # blocks that keep their activations
    roomy: bool = False  # blocks remember what is large but slow to recompute

    @property
    def keep_bytes(self) -> int:
        return self.device.get("kept activations", 0)

    def for_engine(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("chunk", "spill", "spill_size", "keep", "keep_bytes", "roomy")}

    def lacks(self) -> dict[str, int]:
        short = {"host": sum(self.host.values()) - self.host_free}
        if self.device_free is not None:
            short["device"] = sum(self.device.values()) - self.device_free
        return {where: n for where, n in short.items() if n > 0}


def gb(n: float) -> str:
    return f"{n / 1e9:,.1f} GB" if n >= 1e9 else f"{n / 1e6:,.1f} MB"


def count(n: int) -> str:
    return f"{n / 1e9:.2f}B" if n >= 1e9 else f"{n / 1e6:.2f}M"


class Planner:
    """Plans for one machine. `ragged` says that the rows differ in length."""

    def __init__(self, s: Settings, ranks: Ranks, ragged: bool = False, lengths: np.ndarray | None = None) -> None:
        self._ranks, self._ragged, self._lengths = ranks, ragged, lengths
        self._host_free = machine.free_memory() if s.host_memory_gb is None else int(s.host_memory_gb * 1e9)
        self._device_free = None if s.gpu_memory_gb is None else int(s.gpu_memory_gb * 1e9)
        if s.on_gpu and self._device_free is None:
            if s.device != "cuda" and ranks.local_size > 1:
                raise Refusal(f"device={s.device} would put {ranks.local_size} ranks on one GPU; use --device=cuda")
            index = int(str(s.device).partition(":")[2] or ranks.local_rank)
            if index >= (present := torch.cuda.device_count()):
                raise Refusal(f"{ranks.local_size} ranks on this host, but only {present} CUDA devices")
            self._device_free = torch.cuda.mem_get_info(index)[0]

    def plan(self, s: Settings, c: model.GPT) -> Plan:
        """The fastest that fits, or else the leanest."""
        needs = Needs(s, for_run(c, s), self._ranks, self._ragged, self._lengths)
        if not s.trains:
            return self._with(needs)
        if s.recompute == "auto":
            for roomy in (True, False):
                plan = self._spilling(needs, roomy)
                if not plan.lacks():
                    return self._keeping(needs, plan)
        return self._spilling(needs, roomy=False)

    def _spilling(self, needs: Needs, roomy: bool) -> Plan:
        """With as few blocks' inputs on the host as the device allows."""
        most = max(0, len(needs.blocks) - 2)
        spill = bisect.bisect(range(most), False, key=lambda n: "device" not in self._with(needs, roomy, n).lacks())
        return self._with(needs, roomy, spill)

    def _keeping(self, needs: Needs, plan: Plan) -> Plan:
        """With as many graphs kept as the spare memory safely holds."""

        def too_many(keep: int) -> bool:
            trial = self._with(needs, plan.roomy, keep=keep)
            margin = trial.keep_bytes * (_KEPT_MARGIN_ON_GPU if needs.s.on_gpu else _KEPT_MARGIN_IN_RAM)
            host_free = trial.host_free - (0 if needs.s.on_gpu else margin)
            device_free = trial.device_free and int(trial.device_free - margin)
            return bool(replace(trial, host_free=int(host_free), device_free=device_free).lacks())

        keep = 0 if plan.spill else bisect.bisect(range(1, len(needs.blocks) + 1), False, key=too_many)
        return self._with(needs, plan.roomy, keep=keep) if keep else plan

    def _with(self, needs: Needs, roomy: bool = False, spill: int = 0, keep: int = 0) -> Plan:
        s, local = needs.s, self._ranks.local_size
        waiting = needs.waiting(roomy)
        device = needs.fixed_on_device(roomy, keeping=keep > 0)
        if not s.trains:
            device["inputs"] = needs.evaluated_inputs
        else:
            # The head's inputs become the gradients. With any spilled, one more block's are on their way.
            on_device = waiting[min(spill, len(waiting) - 2) if spill else 0 : len(waiting) - keep]
            device["saved inputs"] = (1 + keep) * needs.inputs + sum(on_device)
            device["kept activations"] = needs.kept(keep)
        context = 10**9 * (1 + (self._ranks.size > 1))  # NCCL has buffers of its own
        device[RESERVE] = context + sum(device.values()) // 20 if s.on_gpu else 0

        host = needs.fixed_on_host()
        spill_size = -(-max(waiting, default=0) // s.torch_dtype.itemsize)
        host["spilled inputs"] = local * spill * spill_size * s.torch_dtype.itemsize
        if not s.on_gpu:
            host["compute"] = local * sum(device.values())
        host[RESERVE] = local * (4 * 10**9 if s.on_gpu else 5 * 10**8 + sum(device.values()) // 4)
        scratch = needs.optimizer if s.state_dir else 0
        return Plan(
            host, device, self._host_free, self._device_free, spill, spill_size, needs.chunk, scratch, keep, roomy
        )

    def _tokens_that_keep_all(self, s: Settings, c: model.GPT, blocks: int) -> int:
        """The largest step at which every block would keep its activations."""

        def with_rows(rows: int) -> Settings:
            batch_size = min(rows, s.batch_size)
            return replace(s, batch_size=batch_size, gradient_accumulation_steps=rows // batch_size, recompute="auto")

        rows = bisect.bisect(range(1, 2**20), False, key=lambda rows: self.plan(with_rows(rows), c).keep < blocks)
        return rows and with_rows(rows).rows * s.block_size

    def describe(self, s: Settings, c: model.GPT) -> str:
        p, n, micro = self.plan(s, c), model.parameters(c), s.batch_size * s.block_size

        def too_many(steps: int) -> bool:
            return bool(self.plan(replace(s, gradient_accumulation_steps=steps, recompute="all"), c).lacks())

        def parts(by_part: dict[str, int], free: int | None) -> str:
            listed = ", ".join(f"{name} {gb(size)}" for name, size in by_part.items() if size)
            return f"{gb(sum(by_part.values()))}{', within host' if free is None else f' of {gb(free)}'}: {listed}"

        most = bisect.bisect(range(1, 2**20), False, key=too_many) * micro
        rows = {
            "model": f"{count(n)} parameters: {c.n_layer} layers of width {c.n_embd}, {s.dtype} on {s.device}"
            + (f", over {self._ranks.size} ranks" if self._ranks.size > 1 else ""),
            "host": parts(p.host, p.host_free),
            "device": parts(p.device, p.device_free),
            "step": f"{s.rows * s.block_size:,} tokens ({s.gradient_accumulation_steps} x {s.batch_size} x "
            f"{s.block_size}); at most {most:,} would fit",
        }
        blocks = len(Needs(s, c, self._ranks, self._ragged).blocks)
        if s.trains:
            enough = self._tokens_that_keep_all(s, c, blocks)
            rows["keep"] = f"{p.keep} of {blocks} blocks keep their activations, and backward recomputes the others; "
            rows["keep"] += (
                f"all would at up to {enough:,} tokens a step" if enough else "no step is small enough for all"
            )
        if (trained := trained_parameters(c)) < n:
            rows["trained"] = f"{count(trained)} parameters{' in adapters' * bool(c.tuning.rank)}; the rest are frozen"
        if p.spill:
            rows["spill"] = f"the inputs of the first {p.spill} of {blocks} blocks wait for backward on the host"
        if s.save and not s.eval_only:
            room = gb(checkpoint_room(s, c))
            rows["disk"] = f"{room} in {s.out_dir}: a checkpoint is {gb(_checkpoint_bytes(s, c))}, and saving needs two"
            if _older_weights(s):
                rows["disk"] += f"; the weights of {_older_weights(s)} more stay, at {gb(_weight_bytes(s, c))}"
        if p.scratch:
            rows["scratch"] = (
                f"{gb(p.scratch)} in {s.state_dir}, read and written every step: about {2 * p.scratch / 5e9:,.0f} s a "
                f"step at 5 GB/s (predicted), and {1000 * p.scratch / 1e12:,.1f} TB of drive wear in 1,000 steps"
            )
        return "\n".join(f"{name:8}{text}" for name, text in rows.items())

    def check(self, s: Settings, c: model.GPT) -> Plan:
        """The plan, if it fits."""
        p = self.plan(s, c)
        if not p.lacks():
            return p
        lacks = " and ".join(f"{gb(n)} of {where} memory" for where, n in p.lacks().items())
        fits = [
            " ".join(f"--{name}={value}" for name, value in change.items())
            for change in self._remedies(s, c)
            if not self.plan(replace(s, **change), c).lacks()
        ]
        depths = range(1, c.n_layer)
        layers = bisect.bisect(depths, False, key=lambda n: bool(self.plan(s, replace(c, n_layer=n)).lacks()))
        adapters = replace(s, lora_rank=16)
        if s.init_from != "scratch" and s.trains and not s.lora_rank and not self.plan(adapters, c).lacks():
            fits.insert(1, "--lora_rank=16")
        ways = [*fits[:3], f"a smaller model{f' (--n_layer={layers})' if layers else ''}"]
        raise Refusal(f"this run does not fit: it lacks {lacks}. It would fit with {', or with '.join(ways)}")

    def _remedies(self, s: Settings, c: model.GPT) -> Iterator[dict[str, Any]]:
        """Changes to try, the mildest first."""
        running = {"clip_mode": "running"} if s.keeps_gradients else {}
        for state in ({}, running, running | {"state_dir": "FOLDER"}):
            for halvings in range((s.rows * s.block_size).bit_length()):
                smaller: dict[str, Any] = {}
                left = halvings
                for name, least in (("gradient_accumulation_steps", 1), ("batch_size", 1), ("block_size", 128)):
                    taken = min(left, max(1, getattr(s, name) // least).bit_length() - 1)
                    smaller, left = smaller | ({name: getattr(s, name) >> taken} if taken else {}), left - taken
                if not self.plan(replace(s, **state, **smaller), c).lacks():  # type: ignore[arg-type]
                    yield state | smaller
                    if not smaller:
                        return
                    break


def _checkpoint_bytes(s: Settings, c: model.GPT) -> int:
    """With the optimizer or without, as the settings say."""
    trained = trained_parameters(c)
    return _weight_bytes(s, c) + trained * (8 if c.tuning.rank else 12 - s.torch_dtype.itemsize) * s.save_optimizer


def _weight_bytes(s: Settings, c: model.GPT) -> int:
    return 4 * trained_parameters(c) if c.tuning.rank else s.torch_dtype.itemsize * model.parameters(c)


def trained_parameters(c: model.GPT) -> int:
    units = {unit.name: unit for unit in model.units(c)}.values()
    return sum(math.prod(shape) for unit in units for shape in unit.trained.values())


def _older_weights(s: Settings) -> int:
    """How many checkpoints stay beside the last, as weights alone."""
    return s.keep_checkpoints - 1 + (not s.always_save_checkpoint)


def checkpoint_room(s: Settings, c: model.GPT) -> int:
    """Disk for the last checkpoint, the one being written, and the older weights that stay."""
    return 2 * _checkpoint_bytes(s, c) + _older_weights(s) * _weight_bytes(s, c)
