"""Puts a plan into words, as a row for each topic."""

import math
import re
import textwrap
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from common import host
from common.formatting import count, duration, gb
from configure.settings import Settings
from layers import fla
from layers.architecture import Model
from layers.unit import count_parameters
from model import GPT
from plan import pauses, speed
from plan.disk import Disk
from plan.fit import fit, most_tokens
from plan.memory import DeviceMemory, HostMemory, Plan
from plan.work import Work
from zoo import forks

_SAVING_SPEED = 2e9  # bytes a second
_DISK_SPEED = 5e9  # bytes a second, of one NVMe drive
_WORTH_DOUBLING, _MUCH_FASTER = 1.1, 1.3  # factors of speed


class RunLength(NamedTuple):
    steps: int  # of the whole run
    done: int
    tokens: int  # in the steps that are still to come
    epochs: float
    distinct_tokens: int  # in the examples that it will visit, those of an evaluation too
    truncation: str  # says what block_size cuts off


def describe(settings: Settings, plan: Plan, disk: Disk, length: RunLength | None, scoring: str | None) -> str:
    """`length` is known only if the data exists."""
    rows: dict[str, str | None] = {
        "model": _model(settings, plan),
        "host": _memory(plan.host, plan.machine.host_free),
        "device": _memory(plan.device, plan.machine.device_free),
        "block": _block(plan.work.model),
        "fork": ", ".join(f"{name}={value}" for name, value in forks.values_in(plan.work.model).items()),
        **plan.work.model.plan_rows(plan.work.block_size),
        "delta": _delta_rule(plan.work),
        "frozen": _frozen(plan),
    }
    if plan.work.trains:
        rows |= _step_rows(plan)
        rows["run"] = _run(settings, length)
        rows["cut"] = length.truncation if length else None
        rows["time"] = _time(settings, plan, disk, length)
    rows["scoring"] = scoring
    if settings.save and not settings.eval_only:
        older = f"; the weights of {disk.older} more stay" if disk.older else ""
        one = f"a checkpoint is {gb(disk.checkpoint)}, and saving needs room for {disk.whole + 1}"
        rows["disk"] = f"{gb(disk.total)} in {settings.out_dir}: {one}{older}"
        if host.file_system(Path(settings.out_dir).expanduser()) in host.RAM_BACKED:
            rows["disk"] = f"{rows['disk']}. That folder is in RAM, which leaves the host that much less"
    rows["scratch"] = _scratch(plan)
    return "\n".join(_wrapped(name, text) for name, text in rows.items() if text)


def _model(settings: Settings, plan: Plan) -> str:
    work = plan.work
    text = f"{count(count_parameters(work.units))} parameters: {work.model.n_layer} layers of width {work.model.n_embd}"
    text += f", {settings.dtype} on {work.device}"
    if plan.machine.ranks.size > 1:
        text += f", over {plan.machine.ranks.size} ranks"
    if work.lora or work.frozen:
        trained = count(count_parameters(work.units, trained_only=True))
        text += f"; {trained}{' in adapters' if work.lora else ''} train, and the rest are frozen"
    return text


def _block(model: Model) -> str:
    if not isinstance(model, GPT):
        return "transformers' own, which no edit to model.py reaches"
    replaced = ", ".join(forks.replaced_methods(model))
    return f"model.py's, but {type(model).__name__} has its own {replaced}" if replaced else "model.py's"


def _memory(memory: HostMemory | DeviceMemory, free: int | None) -> str:
    items = [f"{name.replace('_', ' ')} {gb(nbytes)}" for name, nbytes in memory._asdict().items() if nbytes]
    room = ", within host" if free is None else f" of {gb(free)}"
    return f"{gb(sum(memory))}{room}: {', '.join(items)}"


def _delta_rule(work: Work) -> str | None:
    if not (work.on_gpu and (sizes := work.model.delta_head_sizes)):
        return None
    obstacle = fla.obstacle(sizes[0], work.dtype)
    return (
        f"nanomega's own, slower kernels run the delta rule, as {obstacle}"
        if obstacle
        else "fla-core runs the delta rule"
    )


def _frozen(plan: Plan) -> str:
    work, frozen = plan.work, plan.sizes.frozen
    facts = []
    if work.packed:
        n = sum(math.prod(packing.matrices) for _, packing in work.packed)
        facts.append(f"{count(n)} parameters stay in {min(work.packed)[1].method.upper()}, as published")
    elif any(name in work.frozen for name, _ in work.published):
        facts.append("quantised tensors are decoded, as checkpoints hold them so; with adapters they stay packed")
    if plan.placement.resident and work.on_gpu:
        resident = sum(frozen[name] for name in plan.placement.resident)
        where = "are used where they lie" if plan.placement.in_place else "stay on the device"
        facts.append(f"{gb(resident)} of {gb(sum(frozen.values()))} {where}")
    return "; ".join(facts)


def _step_rows(plan: Plan) -> dict[str, str]:
    work, placement, sizes = plan.work, plan.placement, plan.sizes
    blocks = len(sizes.blocks)
    shape = f"{work.micro_batches} x {work.batch_size} x {work.block_size}"
    if work.lengths is not None:
        shape = f"conversations of {work.lengths.mean():,.0f} tokens on average"
        shape += ", packed" if work.batching.packed else ", one a row, as this model would not keep packed ones apart"
    most = most_tokens(work, plan.machine)
    rows = {
        "step": f"{work.typical_tokens:,} tokens ({shape})" + (f"; at most {most:,} would fit" if most else ""),
        "keep": f"{placement.keep} of {blocks} blocks keep their activations, and are not recomputed",
    }
    if placement.chunk < sizes.largest_chunk:
        rows["head"] = f"takes {placement.chunk:,} tokens at a time, and not {sizes.largest_chunk:,}, so that it fits"
    if placement.spill:
        rows["spill"] = f"the inputs of the first {placement.spill} of {blocks} blocks wait for backward on the host"
    return rows


def _some(n: float, noun: str) -> str:
    return f"{n:,.10g} {noun}{'' if n == 1 else 's'}"


def _run(settings: Settings, length: RunLength | None) -> str:
    n, unit = (settings.max_iters, "step") if settings.epochs is None else (settings.epochs, "epoch")
    if length:
        n, unit = length.steps, "step"
    text = f"{_some(n, unit)} on {settings.dataset}"
    text += "" if settings.objective == "cross_entropy" else f" with {settings.objective}"
    text += f", at a learning rate of {settings.learning_rate:g}"
    if length:
        text += f": {length.epochs:,.2f} epochs, {length.tokens:,} tokens{' to go' if length.done else ''}"
    return text


def _time(settings: Settings, plan: Plan, disk: Disk, length: RunLength | None) -> str | None:
    card = plan.machine.card
    if not card or settings.dtype != "bfloat16" or plan.lacks():
        return None
    step = speed.seconds(plan)
    text = f"{plan.work.typical_tokens / step:,.0f} tokens/s: {duration(step)} a step"
    if length or settings.epochs is None:
        done, steps = (length.done, length.steps) if length else (0, settings.max_iters)
        evaluated = settings.eval_examples / settings.examples  # in steps' worth of examples
        evaluation = speed.forward_pass(plan, min(2, evaluated)) * max(1, evaluated / 2)
        evaluations, saves = pauses.count(settings, done, steps, step, evaluation)
        paused = evaluations * evaluation + saves * disk.checkpoint / _SAVING_SPEED
        text += f", and with {duration(paused)} for {_some(evaluations, 'evaluation')} and {_some(saves, 'save')}"
        text += f", {duration(max(0, steps - done) * step + paused)} in all"
    return f"{text} (predicted for the {card.name}, {card.caveats}){_faster_step(plan)}"


def _faster_step(plan: Plan) -> str:
    """Doubles the step, as far as it fits, for as long as that pays."""
    work, machine = plan.work, plan.machine
    most = most_tokens(work, machine)
    tokens = work.typical_tokens
    best = rate = tokens / speed.seconds(plan)
    while tokens < most:
        larger = fit(replace(work, step_tokens=min(2 * tokens, most)), machine)
        larger_rate = larger.work.typical_tokens / speed.seconds(larger)
        if larger.lacks() or larger_rate < _WORTH_DOUBLING * best:
            break
        tokens, best = larger.work.typical_tokens, larger_rate
    return f"; --step_tokens={tokens} would give {best:,.0f} tokens/s" if best > _MUCH_FASTER * rate else ""


def _scratch(plan: Plan) -> str | None:
    nbytes = plan.sizes.optimizer_on_disk
    if not nbytes:
        return None
    text = (
        f"{gb(nbytes)} in {plan.work.state_dir}, read and written every step: about {2 * nbytes / _DISK_SPEED:,.0f} s "
        f"a step at 5 GB/s (predicted), and {1000 * nbytes / 1e12:,.1f} TB of drive wear in 1,000 steps"
    )
    idle_ram = min(nbytes, 0.95 * (plan.machine.host_free - sum(plan.host)))
    if idle_ram > max(1e9, nbytes / 20):
        text += f"; --state_ram_gb={int(plan.work.state_ram_gb + idle_ram / 1e9)} would keep more of it in RAM"
    return text


def _wrapped(name: str, text: str) -> str:
    """Wraps at 80 columns, and never between a number and its unit."""
    tied = re.sub(r"(?<=\d) (?=[MGT]B|s\b|tokens)", "\0", text)
    lines = textwrap.wrap(tied, 80, initial_indent=f"{name:8}", subsequent_indent=" " * 8, break_on_hyphens=False)
    return "\n".join(lines).replace("\0", " ")
