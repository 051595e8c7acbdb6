"""The memory plan: what a run will hold on the host and on the device, worked out before anything is allocated."""

import bisect
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

import model
from configure import machine
from configure.settings import Settings, for_run
from disk import BUFFER_BYTES
from layers.costs import Load
from ranks import Ranks
from refusal import Refusal
from state import Layout, cold_bytes
from stream import RING

RESERVE = "reserve"  # the part that is no tensor: the runtime, the CUDA context and fragmentation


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

    def __init__(self, s: Settings, ranks: Ranks, ragged: bool = False) -> None:
        self._ranks, self._ragged = ranks, ragged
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
        c, ranks, train, e = for_run(c, s), self._ranks, not s.eval_only, s.torch_dtype.itemsize
        layouts = {unit.name: Layout(unit.shapes, ranks.size) for unit in model.units(c)}
        ours = ranks.local_size * sum(layout.share for layout in layouts.values())  # parameters on this host
        largest = max(layout.size for layout in layouts.values())
        multiple = s.length_multiple if self._ragged else 1
        micro = s.batch_size * math.ceil(s.block_size / multiple) * multiple
        # Conversations make uneven micro-batches, so a rank may get up to one more than its share.
        tokens = micro * (math.ceil(s.gradient_accumulation_steps / ranks.size) + (self._ragged and ranks.size > 1))
        chunk = min(micro, head_chunk(s, c))
        inputs = tokens * c.n_embd * e

        fixed = {"weight slots": 2 * e * largest, "working": _working(model.units(c), s, micro, chunk) + 16 * tokens}
        if train:
            tied = layouts["embedding"].size if c.tie_embeddings else 0
            fixed["gradient sums"] = 4 * (2 * largest + tied) + (e * largest // ranks.size if e == 2 else 0)

        def on_device(spill: int) -> dict[str, int]:  # with any spilled: one arriving, one in use, and its gradient
            parts = fixed | {"saved inputs": inputs * max(c.n_layer + 1 - spill, 3 if spill else 0)}
            context = 10**9 * (1 + (ranks.size > 1))  # NCCL has buffers of its own
            return parts | {RESERVE: context + sum(parts.values()) // 20 if s.on_gpu else 0}

        spill = 0
        while train and spill < c.n_layer - 2 and sum(on_device(spill).values()) > (self._device_free or math.inf):
            spill += 1
        cold = ours * cold_bytes(s.torch_dtype) if train else 0
        host = {"weights": ours * e}
        if s.state_dir and train:
            host["disk buffers"] = ranks.local_size * BUFFER_BYTES
        else:
            host["optimizer"] = cold
        if train:
            host["gradients"] = e * (ours if s.keeps_gradients else ranks.local_size * RING * largest // ranks.size)
        host["spilled inputs"] = ranks.local_size * spill * inputs
        if not s.on_gpu:
            host["compute"] = ranks.local_size * sum(on_device(spill).values())
        host[RESERVE] = ranks.local_size * (4 * 10**9 if s.on_gpu else 5 * 10**8 + sum(on_device(spill).values()) // 4)
        scratch = cold if s.state_dir else 0
        return Plan(host, on_device(spill), self._host_free, self._device_free, spill, inputs // e, chunk, scratch)

    def describe(self, s: Settings, c: model.GPT) -> str:
        p, n, micro = self.plan(s, c), model.parameters(c), s.batch_size * s.block_size

        def too_many(steps: int) -> bool:
            return bool(self.plan(replace(s, gradient_accumulation_steps=steps), c).lacks())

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
        if p.spill:
            rows["spill"] = f"the inputs of the first {p.spill} of {c.n_layer} blocks wait for backward on the host"
        if s.save and not s.eval_only:
            room = gb(checkpoint_room(s, c))
            rows["disk"] = f"{room} in {s.out_dir}: a checkpoint is {gb(_checkpoint_bytes(s, c))}, and saving needs two"
            if _older_weights(s):
                rows["disk"] += f"; the weights of {_older_weights(s)} more stay, at {gb(n * s.torch_dtype.itemsize)}"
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
        ways = [*fits[:2], f"a smaller model{f' (--n_layer={layers})' if layers else ''}"]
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


def head_chunk(s: Settings, c: model.GPT) -> int:
    """The most tokens that the head takes at a time. Kernels overflow from 2^31 logits."""
    return min(s.tile_size // 4, (2**31 - 1) // c.vocab_size)


def _checkpoint_bytes(s: Settings, c: model.GPT) -> int:
    return model.parameters(c) * (12 if s.save_optimizer else s.torch_dtype.itemsize)


def _older_weights(s: Settings) -> int:
    """How many checkpoints stay beside the last, as weights alone."""
    return s.keep_checkpoints - 1 + (not s.always_save_checkpoint)


def checkpoint_room(s: Settings, c: model.GPT) -> int:
    """Disk for the last checkpoint, the one being written, and the older weights that stay."""
    return 2 * _checkpoint_bytes(s, c) + _older_weights(s) * model.parameters(c) * s.torch_dtype.itemsize


def _working(units: list[model.Unit], s: Settings, micro: int, chunk: int) -> int:
    """The most that one template holds. The last takes a chunk of a micro-batch at a time."""
    load = Load(micro, s.block_size, s.torch_dtype.itemsize, bool(s.compile))
    *body, head = units
    return max(head.costs(load._replace(tokens=chunk)).working, *(unit.costs(load).working for unit in body))
