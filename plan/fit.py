"""The plan: what a run will hold on the host and on the device, worked out before anything is allocated."""

import bisect
import math
import re
import textwrap
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

import model
from checkpoint import published as _published
from common import cards
from common import host as machine
from common.errors import Refusal
from configure.settings import Settings, for_run
from engine.ranks import Ranks
from plan import advice, speed
from plan.memory import Needs, checkpoint_bytes, checkpoint_room, older_weights, trained_parameters
from zoo.bridge import check as _bridge_check
from zoo.bridge.model import Bridged
from zoo.names import PLAIN

RESERVE = "reserve"  # the part that is no tensor: the runtime, the CUDA context and fragmentation
# Beside kept activations, this share of their size stays free. RAM has other users, and malloc gives little back.
_KEPT_MARGIN_ON_GPU, _KEPT_MARGIN_IN_RAM = 0.05, 1.0
_SAVING_RATE = 2e9  # bytes a second
_LEAST_CHUNK = 256  # tokens; with fewer, the head's products wait for its weights


@dataclass(frozen=True)
class Plan:
    host: dict[str, int]  # bytes by part, for all the ranks on this host
    device: dict[str, int]  # for one rank
    host_free: int
    device_free: int | None  # None: the device has no memory of its own, and its parts count among the host's
    spill: int  # blocks whose saved inputs wait on the host
    spill_size: int  # elements in one block's inputs
    chunk: int  # tokens that the head takes at a time
    scratch: int  # bytes in state_dir, for all the ranks on this host
    keep: int = 0  # blocks that keep their activations
    roomy: bool = False  # blocks remember what is large but slow to recompute
    on_disk: frozenset[str] = frozenset()  # the units whose optimizer state is in state_dir
    micro_batch: tuple[int, int] = (1, 1)  # the largest, as rows and their length
    stay: frozenset[str] = frozenset()  # the frozen states that stay on the device,
    in_place: bool = False  # or that it reads where they lie, as its memory is the host's

    @property
    def keep_bytes(self) -> int:
        return self.device.get("kept activations", 0)

    def for_engine(self) -> dict[str, Any]:
        names = ("chunk", "spill", "spill_size", "keep", "keep_bytes", "roomy", "stay", "in_place")
        return {name: getattr(self, name) for name in names}

    def lacks(self) -> dict[str, int]:
        short = {"host": sum(self.host.values()) - self.host_free}
        if self.device_free is not None:
            short["device"] = sum(self.device.values()) - self.device_free
        return {where: n for where, n in short.items() if n > 0}


def gb(n: float) -> str:
    return f"{n / 1e9:,.1f} GB" if n >= 1e9 else f"{n / 1e6:,.1f} MB"


def count(n: int) -> str:
    return f"{n / 1e9:.2f}B" if n >= 1e9 else f"{n / 1e6:.2f}M"


def _several(n: float, thing: str) -> str:
    return f"{n:,.10g} {thing}{'' if n == 1 else 's'}"


def _duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.1f} s"


class Planner:
    """Plans for one machine. `ragged` says that the rows differ in length; `lengths` are theirs, if known."""

    def __init__(self, s: Settings, ranks: Ranks, ragged: bool = False, lengths: np.ndarray | None = None) -> None:
        self._ranks, self._ragged, self._lengths = ranks, ragged, lengths
        self._host_free = machine.free_memory() if s.host_memory_gb is None else int(s.host_memory_gb * 1e9)
        self._device_free = None if s.gpu_memory_gb is None else int(s.gpu_memory_gb * 1e9)
        self._card: cards.Card | None = None
        self._one_pool = not s.on_gpu  # the device's memory is the host's
        if s.on_gpu and s.dry_run and s.machine:
            self._plan_for(s, cards.named(s.machine))
        elif s.on_gpu and s.dry_run and s.gpu_memory_gb is not None:
            self._card = cards.with_memory(s.gpu_memory_gb)
        elif s.on_gpu and (s.gpu_memory_gb is None or torch.cuda.is_available()):
            self._look_at_the_gpu(s)

    def _plan_for(self, s: Settings, card: cards.Card) -> None:
        self._card, self._one_pool = card, card.one_pool
        memory = int(card.rates.memory_gb * 1e9)
        if card.one_pool and s.host_memory_gb is None:
            self._host_free = memory
        elif not card.one_pool and s.gpu_memory_gb is None:
            self._device_free = memory

    def _look_at_the_gpu(self, s: Settings) -> None:
        ranks = self._ranks
        if s.device != "cuda" and ranks.local_size > 1:
            raise Refusal(f"device={s.device} would put {ranks.local_size} ranks on one GPU; use --device=cuda")
        index = int(str(s.device).partition(":")[2] or ranks.local_rank)
        if index >= (present := torch.cuda.device_count()):
            raise Refusal(f"{ranks.local_size} ranks on this host, but only {present} CUDA devices")
        properties = torch.cuda.get_device_properties(index)
        self._card, self._one_pool = cards.called(properties.name), bool(properties.is_integrated)
        if self._device_free is None and not self._one_pool:
            self._device_free = torch.cuda.mem_get_info(index)[0]

    def needs(self, s: Settings, c: model.GPT) -> Needs:
        return Needs(s, for_run(c, s), self._ranks, self._ragged, self._lengths)

    def plan(self, s: Settings, c: model.GPT) -> Plan:
        """The fastest that fits, or else the leanest."""
        return self._fit(self.needs(s, c))

    def check(self, s: Settings, c: model.GPT) -> Plan:
        """The plan, if it fits."""
        p = self.plan(s, c)
        if not p.lacks():
            return p
        lacks = " and ".join(f"{gb(n)} of {where} memory" for where, n in p.lacks().items())
        ways = advice.ways_to_fit(s, c, self._speed, lambda s: self._spare_ram(self.plan(s, c)))
        packed = self._packed_releases(s, c)
        raise Refusal(f"this run does not fit: it lacks {lacks}. It would fit with {', or with '.join(ways)}{packed}")

    def _packed_releases(self, s: Settings, c: model.GPT) -> str:
        """What a quantised release of the same model would change."""
        if c.tuning.published or s.init_from == "scratch":
            return ""
        adapters = {} if s.lora_rank or s.eval_only else {"lora_rank": 16}
        s, verdicts = replace(s, **adapters), []  # type: ignore[arg-type]
        if not self._fit(self.needs(s, c), stays=False).lacks():
            return ""
        for config in ({"quant_method": "fp8", "weight_block_size": [128, 128]}, {"quant_method": "mxfp4"}):
            if published := _published.packings(model.units(c), config, PLAIN):
                p = self._fit(self.needs(s, replace(c, tuning=replace(c.tuning, published=published))), stays=False)
                verdicts.append(f"in {str(config['quant_method']).upper()} would {'not ' * bool(p.lacks())}fit")
        return f". {'With adapters, a' if adapters else 'A'} release {', and one '.join(verdicts)}"

    def most_tokens(self, s: Settings, c: model.GPT) -> int:
        """The largest step that fits, of whole micro-batches."""

        def too_many(micro_batches: int) -> bool:
            larger = replace(s, gradient_accumulation_steps=micro_batches, step_tokens=None, recompute="all")
            return bool(self._fit(self.needs(larger, c), stays=False).lacks())

        return bisect.bisect(range(1, 2**20), False, key=too_many) * s.batch_size * s.block_size

    def _fit(self, needs: Needs, stays: bool = True) -> Plan:
        """`stays` puts spare memory to use for frozen weights too, which never decides whether a run fits."""
        plan = self._fit_activations(needs)
        if plan.lacks():
            needs, plan = self._with_a_smaller_chunk(needs) or (needs, plan)
        if plan.lacks() or self._one_pool or not (stays and needs._frozen):
            return plan
        if not needs.s.trains:
            return self._staying(needs, False, 0, 0)
        keeps = {plan.keep * quarters // 4 for quarters in range(5)}
        choices = [self._staying(needs, plan.roomy, plan.spill, keep) for keep in sorted(keeps, reverse=True)]
        return min(choices, key=partial(self._seconds, needs))

    def _with_a_smaller_chunk(self, needs: Needs) -> tuple[Needs, Plan] | None:
        """The largest that fits, if any does."""
        found = None
        for halvings in range((needs.chunk // _LEAST_CHUNK).bit_length() - 1, 0, -1):
            smaller = needs._with_chunk(needs.chunk >> halvings)
            plan = self._fit_activations(smaller)
            if plan.lacks():
                break
            found = smaller, plan
        return found

    def _staying(self, needs: Needs, roomy: bool, spill: int, keep: int) -> Plan:
        """With as many frozen states on the device as it safely holds: the first, whose uploads nothing hides."""

        def with_first(n: int) -> Plan:
            return self._with(needs, roomy, spill, keep, frozenset(list(needs._frozen)[:n]))

        counts = range(1, len(needs._frozen) + 1)
        return with_first(bisect.bisect(counts, False, key=lambda n: self._is_crowded(needs, with_first(n))))

    def _fit_activations(self, needs: Needs) -> Plan:
        if not needs.s.trains:
            return self._with(needs)
        if needs.s.recompute == "auto":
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
        counts = range(1, 1 if plan.spill else len(needs.blocks) + 1)
        keep = bisect.bisect(
            counts, False, key=lambda n: self._is_crowded(needs, self._with(needs, plan.roomy, keep=n))
        )
        return self._with(needs, plan.roomy, keep=keep) if keep else plan

    def _is_crowded(self, needs: Needs, plan: Plan) -> bool:
        margin = int((_KEPT_MARGIN_ON_GPU if needs.s.on_gpu else _KEPT_MARGIN_IN_RAM) * plan.keep_bytes)
        if self._one_pool:
            plan = replace(plan, host_free=plan.host_free - margin * self._ranks.local_size)
        if needs.s.on_gpu and plan.device_free:
            plan = replace(plan, device_free=plan.device_free - margin)
        return bool(plan.lacks())

    def _with(
        self, needs: Needs, roomy: bool = False, spill: int = 0, keep: int = 0, stay: frozenset[str] = frozenset()
    ) -> Plan:
        s, local = needs.s, self._ranks.local_size
        waiting = needs.waiting(roomy)
        in_place = self._one_pool and self._ranks.size == 1  # with more, each holds only its share
        stay = frozenset(needs._frozen) if in_place else stay
        device = needs.fixed_on_device(roomy, keep > 0, stay)
        device["frozen weights"] = 0 if in_place else sum(needs._frozen[name] for name in stay)
        if s.trains:
            # The head's inputs become the gradients. With any spilled, one more block's are on their way.
            on_device = waiting[min(spill, len(waiting) - 2) if spill else 0 : len(waiting) - keep]
            device["saved inputs"] = (1 + keep) * needs.inputs + sum(on_device)
            device["kept activations"] = needs.kept(keep)
        else:
            device["inputs"] = needs.evaluated_inputs
        context = 10**9 * (1 + (self._ranks.size > 1))  # NCCL has buffers of its own
        device[RESERVE] = context + sum(device.values()) // 20 if s.on_gpu else 0

        host = needs.fixed_on_host()
        spill_size = -(-max(waiting, default=0) // s.torch_dtype.itemsize)
        host["spilled inputs"] = local * spill * spill_size * s.torch_dtype.itemsize
        if self._one_pool:
            host["compute"] = local * sum(device.values())
        host["more for the bridge's check"] = max(0, needs._checking - sum(host.values()))
        host[RESERVE] = local * (4 * 10**9 if s.on_gpu else 5 * 10**8 + sum(device.values()) // 4)
        choices: dict[str, Any] = dict(spill=spill, spill_size=spill_size, chunk=needs.chunk, keep=keep, roomy=roomy)
        choices |= dict(scratch=needs.scratch, on_disk=needs.on_disk, micro_batch=needs.largest_shape)
        return Plan(host, device, self._host_free, self._device_free, stay=stay, in_place=in_place, **choices)

    def _spare_ram(self, p: Plan) -> int:
        return p.host_free - sum(p.host.values())

    def _speed(self, s: Settings, c: model.GPT) -> float | None:
        """Tokens a second, for comparing settings; None if they do not fit."""
        needs = self.needs(s, c)
        p = self._fit(needs)
        if p.lacks():
            return None
        return needs.typical_tokens / self._seconds(needs, p)

    def _forward_speed(self, s: Settings, c: model.GPT) -> float | None:
        """Tokens a second in a pass over a step's tokens, on a card that is known."""
        needs = self.needs(s, c)
        return self._card and needs.typical_tokens / speed.forward_pass(needs, self._fit(needs), self._card)

    def _seconds(self, needs: Needs, p: Plan) -> float:
        """For comparisons. An unknown card is taken for an H100."""
        card = self._card or cards.named("H100")
        return speed.step(needs, p, card)[0] if needs.s.trains else speed.forward_pass(needs, p, card)

    def _tokens_that_keep_all(self, s: Settings, c: model.GPT, blocks: int) -> int:
        """The largest step at which every block would keep its activations."""

        def with_rows(rows: int) -> Settings:
            batch_size = min(rows, s.batch_size)
            step = {"batch_size": batch_size, "gradient_accumulation_steps": rows // batch_size}
            return replace(s, **step, step_tokens=None, recompute="auto")  # type: ignore[arg-type]

        def too_many(rows: int) -> bool:
            return self._fit_activations(self.needs(with_rows(rows), c)).keep < blocks

        rows = bisect.bisect(range(1, 2**20), False, key=too_many)
        return rows and with_rows(rows).rows * s.block_size

    def describe(self, s: Settings, c: model.GPT, carried: int = 0, outlook: Any = None, **more: str) -> str:
        """Each checkpoint holds `carried` bytes beside the model's own. `more` are further rows."""
        needs = self.needs(s, c)
        p = self._fit(needs)
        rows = {
            "model": self._model_row(s, c),
            "host": _parts(p.host, p.host_free),
            "device": _parts(p.device, p.device_free),
        }
        if isinstance(c, Bridged):
            rows["bridge"] = _bridge_row(needs, for_run(c, s))
        if frozen := self._frozen_row(needs, p, c):
            rows["frozen"] = frozen
        if s.trains:
            rows |= self._training_rows(needs, p, c) | self._run_rows(s, c, needs, p, outlook, carried)
        rows |= more
        if s.save and not s.eval_only:
            room, one = gb(checkpoint_room(s, c, carried)), gb(checkpoint_bytes(s, c) + carried)
            rows["disk"] = f"{room} in {s.out_dir}: a checkpoint is {one}, and saving needs two"
            if older_weights(s):
                rows["disk"] += f"; the weights of {older_weights(s)} more stay"
        if p.scratch:
            rows["scratch"] = self._scratch_row(s, p)
        return "\n".join(_wrapped(name, text) for name, text in rows.items())

    def _model_row(self, s: Settings, c: model.GPT) -> str:
        n, trained = model.parameters(c), trained_parameters(c)
        text = f"{count(n)} parameters: {c.n_layer} layers of width {c.n_embd}, {s.dtype} on {s.device}"
        if self._ranks.size > 1:
            text += f", over {self._ranks.size} ranks"
        if c.tuning.rank or c.tuning.frozen:
            where = " in adapters" if c.tuning.rank else ""
            text += f"; {count(trained)}{where} train, and the rest are frozen"
        return text

    def _frozen_row(self, needs: Needs, p: Plan, c: model.GPT) -> str:
        tuning, told = for_run(c, needs.s).tuning, []
        if tuning.packed:
            n = sum(math.prod(packing.matrices) for _, packing in tuning.packed)
            told.append(f"{count(n)} parameters stay in {min(tuning.packed)[1].method.upper()}, as published")
        elif any(name in tuning.frozen for name, _ in tuning.published):
            told.append("quantised tensors are decoded, as checkpoints hold them so; with adapters they stay packed")
        if p.stay and needs.s.on_gpu:
            staying = gb(sum(needs._frozen[name] for name in p.stay))
            where = "are used where they lie" if p.in_place else "stay on the device"
            told.append(f"{staying} of {gb(sum(needs._frozen.values()))} {where}")
        return "; ".join(told)

    def _training_rows(self, needs: Needs, p: Plan, c: model.GPT) -> dict[str, str]:
        s, blocks = needs.s, len(needs.blocks)
        shape = f"{s.micro_batches} x {s.batch_size} x {s.block_size}"
        if self._lengths is not None:
            shape = f"conversations of {self._lengths.mean():,.0f} tokens on average"
        rows = {"step": f"{needs.typical_tokens:,} tokens ({shape}); at most {self.most_tokens(s, c):,} would fit"}
        enough = self._tokens_that_keep_all(s, c, blocks)
        rows["keep"] = f"{p.keep} of {blocks} blocks keep their activations; "
        if p.keep < blocks and enough >= needs.typical_tokens and p.stay and not p.in_place:
            rows["keep"] += "frozen weights gain more from the rest of the memory"
        else:
            rows["keep"] += (
                f"all would at up to {enough:,} tokens a step" if enough else "no step is small enough for all"
            )
        if p.chunk < needs.chunk:
            rows["head"] = f"takes {p.chunk:,} tokens at a time, and not {needs.chunk:,}, so that the run fits"
        if p.spill:
            rows["spill"] = f"the inputs of the first {p.spill} of {blocks} blocks wait for backward on the host"
        return rows

    def _run_rows(self, s: Settings, c: model.GPT, needs: Needs, p: Plan, outlook: Any, carried: int) -> dict[str, str]:
        """`outlook` is what the run will go through, if its data is there."""
        steps = outlook.steps if outlook else s.max_iters if s.epochs is None else None
        length = _several(s.epochs or 0, "epoch") if steps is None else _several(steps, "step")
        rows = {"run": f"{length} on {s.dataset}, at a learning rate of {s.learning_rate:g}"}
        if outlook:
            rows["run"] += f": {outlook.epochs:,.2f} epochs, {outlook.tokens:,} tokens" + " to go" * bool(outlook.done)
            rows |= {"cut": outlook.truncation} if outlook.truncation else {}
        if self._card and s.dtype == "bfloat16" and not p.lacks():
            step = speed.step(needs, p, self._card)[0]
            rows["time"] = f"{_duration(step)} a step"
            if steps is not None:
                steps -= outlook.done if outlook else 0
                evaluations = bool(s.eval_iters) * (math.ceil(steps / s.eval_interval) + 1)
                evaluated = s.eval_iters * s.batch_size / s.rows  # steps' worth of rows
                evaluation = speed.forward_pass(needs, p, self._card, min(2, evaluated)) * max(1, evaluated / 2)
                timed = steps * step / (60 * s.save_minutes) if s.save_minutes else 0
                saves = s.save * max(1, evaluations - 1, timed)
                pauses = evaluations * evaluation + saves * (checkpoint_bytes(s, c) + carried) / _SAVING_RATE
                rows["time"] += f", and with {_duration(pauses)} of evaluations and saves"
                rows["time"] += f", {_duration(steps * step + pauses)} in all"
            rows["time"] += f" (predicted for the {self._card.name}, {cards.caveats(self._card)})"
        return rows

    def _scratch_row(self, s: Settings, p: Plan) -> str:
        text = (
            f"{gb(p.scratch)} in {s.state_dir}, read and written every step: about {2 * p.scratch / 5e9:,.0f} s a "
            f"step at 5 GB/s (predicted), and {1000 * p.scratch / 1e12:,.1f} TB of drive wear in 1,000 steps"
        )
        idle = min(p.scratch, 0.95 * self._spare_ram(p))
        if idle > max(1e9, p.scratch / 20):
            text += f"; --state_ram_gb={int(s.state_ram_gb + idle / 1e9)} would keep more of it in RAM"
        return text


def _bridge_row(needs: Needs, c: Any) -> str:
    text = f"transformers' own layers, as {c.parts.settings['model_type']} is no hand-written family"
    text += f"; they are checked first on {_bridge_check.row_length(c):,} tokens, in {gb(needs._checking)} of RAM"
    if dropouts := [
        key for key, p in c.parts.settings.items() if re.search("drop|jitter", key) and p and type(p) is float
    ]:
        text += f"; the config's dropout is off ({', '.join(dropouts)})"
    return text + "; attention is its own too, and quadratic in memory" * (not c.parts.has_our_attention)


def _parts(by_part: dict[str, int], free: int | None) -> str:
    listed = ", ".join(f"{name} {gb(size)}" for name, size in by_part.items() if size)
    return f"{gb(sum(by_part.values()))}{', within host' if free is None else f' of {gb(free)}'}: {listed}"


def _wrapped(name: str, text: str) -> str:
    """At 80 columns, and never between a number and its unit."""
    tied = re.sub(r"(?<=\d) (?=[MGT]B|s\b|tokens)", "\0", text)
    lines = textwrap.wrap(tied, 80, initial_indent=f"{name:8}", subsequent_indent=" " * 8, break_on_hyphens=False)
    return "\n".join(lines).replace("\0", " ")
