"""What to tell the user about settings: ways for a run to fit, and settings that are without effect or unwise."""

import bisect
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from configure.settings import SHAPE, Settings
from model import GPT

Change = dict[str, Any]
Speed = Callable[[Settings, GPT], float | None]  # predicted tokens a second; None if the run does not fit
_TILES = (8192, 4096, 2048, 1024)
_SHORTEST_ROW = 128
_ONLY_SPEED, _STEP_SIZE, _ROW_LENGTH, _FULL_TRAINING = range(4)  # what a way gives up, the least first


class _Way(NamedTuple):
    sacrifice: int
    speed: float
    change: Change
    cost: str


def ways_to_fit(s: Settings, c: GPT, speed: Speed, spare_ram: Callable[[Settings], int]) -> list[str]:
    """Flags with which the run fits, each with its cost, the cheapest first."""
    running = {"clip_mode": "running"} if s.keeps_gradients else {}
    starts: list[tuple[int, Change, str]] = [(_ONLY_SPEED, {}, "")]
    if s.trains and running:
        starts.append((_ONLY_SPEED, running, "an estimated clip"))
    if s.trains and not s.state_dir and not s.lora_rank:
        starts.append((_ONLY_SPEED, running | {"state_dir": "scratch"}, "optimizer state on disk, which is slow"))
    if s.trains and s.state_dir and s.state_ram_gb:
        starts.append((_ONLY_SPEED, {"state_ram_gb": 0}, "more state on disk"))
    if s.trains and s.init_from not in ("scratch", "resume") and not s.lora_rank and not s.random_init:
        starts.append((_FULL_TRAINING, {"lora_rank": 16}, "adapters, not full training"))

    ways: list[_Way] = []
    for sacrifice, start, cost in starts:
        way = _mildest(replace(s, **start), c, speed)
        if not way or (start and speed(replace(s, **way.change), c)):  # it would fit without that start too
            continue
        change = start | way.change
        if {"state_dir", "state_ram_gb"} & start.keys():
            change = _with_ram_put_to_use(s, c, change, speed, spare_ram)
        way = _Way(
            max(sacrifice, way.sacrifice),
            speed(replace(s, **change), c) or 0,
            change,
            "; ".join(filter(None, (cost, way.cost))),
        )
        # A way that changes all that another does, and gives up no less, is that other one again.
        if not any(other.change.items() <= change.items() and other.sacrifice <= way.sacrifice for other in ways):
            ways.append(way)
    texts = [f"{_flags(way.change)} ({way.cost})" for way in sorted(ways, key=lambda way: (way.sacrifice, -way.speed))]
    return [*texts, _smaller_model(s, c, speed)]


def _flags(change: Change) -> str:
    return " ".join(f"--{name}={value}" for name, value in change.items())


def _mildest(s: Settings, c: GPT, speed: Speed) -> _Way | None:
    """The fastest way to cut up the largest step that can fit."""
    if speed(s, c):
        return _Way(_ONLY_SPEED, 0, {}, "")
    for rows, block_size in _smaller_steps(s):
        changes = list(_cuts(s, rows, block_size))
        if not speed(replace(s, **changes[-1]), c):  # the leanest
            continue
        speeds = [speed(replace(s, **change), c) or 0 for change in changes]
        # Of those that are about as fast, the one that changes least.
        change = min((change for change, it in zip(changes, speeds) if it >= 0.98 * max(speeds)), key=len)
        if block_size < s.block_size:
            return _Way(_ROW_LENGTH, 0, change, "shorter rows")
        if rows < s.rows:
            return _Way(_STEP_SIZE, 0, change, "fewer tokens a step")
        return _Way(_ONLY_SPEED, 0, change, "the same step in smaller pieces")
    return None


def _smaller_steps(s: Settings) -> Iterator[tuple[int, int]]:
    for halvings in range(s.rows.bit_length()):
        yield s.rows >> halvings, s.block_size
    for halvings in range(1, (s.block_size // _SHORTEST_ROW).bit_length()):
        yield 1, s.block_size >> halvings


def _cuts(s: Settings, rows: int, block_size: int) -> Iterator[Change]:
    """Micro-batches and tiles for a step of that size, down to the smallest."""
    sizes = [n for n in range(min(s.batch_size, rows), 0, -1) if rows % n == 0]
    for batch_size in dict.fromkeys([*sizes[:3], 1]):
        step = {"gradient_accumulation_steps": rows // batch_size}
        if s.step_tokens:
            step = {"step_tokens": rows * block_size}
        for tile_size in (s.tile_size, *(tile for tile in _TILES if tile < s.tile_size)):
            wanted = {"block_size": block_size, "batch_size": batch_size, **step, "tile_size": tile_size}
            yield {name: value for name, value in wanted.items() if value != getattr(s, name)}


def _with_ram_put_to_use(
    s: Settings, c: GPT, change: Change, speed: Speed, spare_ram: Callable[[Settings], int]
) -> Change:
    gb = int(0.95 * spare_ram(replace(s, **change, recompute="all")) / 1e9)
    better: Change = change | {"state_ram_gb": gb}
    return better if gb and speed(replace(s, **better), c) else change


def _smaller_model(s: Settings, c: GPT, speed: Speed) -> str:
    if s.init_from != "scratch":  # its depth is no setting
        return "a smaller model"
    layers = bisect.bisect(range(1, c.n_layer), False, key=lambda n: not speed(s, replace(c, n_layer=n)))
    return f"a smaller model (--n_layer={layers})" if layers else "a smaller model"


def warnings(s: Settings, given: dict[str, Any], c: GPT, resumed: bool) -> Iterator[str]:
    from_a_model = s.init_from not in ("scratch", "resume")
    own_shape = {name: getattr(c, name) for name in SHAPE} | {"qkv_bias": "q_proj" in c.biases}
    overruled = [name for name, value in own_shape.items() if given.get(name) not in (None, value)]
    if from_a_model and overruled:
        yield f"no effect: {', '.join(overruled)}, as {s.init_from} decides the model's shape"
    for condition, why, names in (
        (not s.decay_lr, "decay_lr=False", ("warmup_iters", "warmup_ratio", "schedule", "lr_decay_iters", "min_lr")),
        (not s.grad_clip, "grad_clip=0", ("clip_mode",)),
        (not s.eval_iters, "eval_iters=0", ("always_save_checkpoint", "more_val")),
        (s._sides == 1, "no objective over pairs", ("dpo_beta",)),
        (not s.teacher, "no teacher", ("teacher_top_k",)),
        (not s.save, "save=False", ("keep_checkpoints", "save_optimizer")),
        (not s.wandb_log, "wandb_log=False", ("wandb_project", "wandb_run_name")),
        (not s.state_dir, "no state_dir", ("state_ram_gb",)),
        (not s.router_loss, "router_loss=0", ("balance_each_layer",)),
        (not (s.dry_run and s.on_gpu), "no dry_run for a GPU", ("machine",)),
        (s.init_from == "scratch", "init_from=scratch", ("random_init",)),
    ):
        idle = [name for name in names if name in given and given[name] != getattr(Settings, name)]
        if condition and idle:
            yield f"no effect: {', '.join(idle)}, with {why}"
    fine_tuning = from_a_model and not s.random_init and not resumed and s.trains and (s.max_iters or s.epochs)
    if fine_tuning and "learning_rate" not in given:
        yield (
            f"learning_rate={s.learning_rate:g} is the default for a small model from scratch, and may ruin "
            f"{s.init_from}; fine-tunes usually take about {'2e-4' if s.lora_rank else '1e-5'}"
        )


def _defeating(s: Settings, epochs: float | None) -> Iterator[str]:
    """Settings that defeat one another. `max_iters` is the run's length, which takes so many `epochs`."""
    if not s.trains or not s.max_iters:
        return
    warmup, end = s._warmup_and_end()
    if s.decay_lr and warmup >= s.max_iters and s.warmup_ratio is None and end <= s.max_iters:
        yield (
            f"the warm-up of {warmup:,} steps outlasts the run's {s.max_iters:,}, so the rate never reaches "
            f"{s.learning_rate:g}; give --warmup_ratio=0.05"
        )
    elif s.decay_lr and warmup > end:
        yield f"lr_decay_iters={end} is within the warm-up of {warmup:,} steps, after which the rate drops at once"
    if s.decay_lr and s.min_lr is not None and s.min_lr > s.learning_rate:
        yield f"min_lr={s.min_lr:g} is above learning_rate={s.learning_rate:g}, so the rate rises as the run goes on"
    if s.epochs and epochs and epochs > s.max_iters:
        yield f"a step holds more than all the data, so the run has only {s.max_iters:,} of them; make steps smaller"
