import contextlib
import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

import train
from benchmarks.reference import tensors
from checkpoint.folder import open_folder
from checkpoint.load import load
from cpu_adam import AdamW
from engine import state
from engine.batch import Batch
from engine.device import Device
from engine.gradients import Clip
from engine.placement import Placement
from engine.ranks import Ranks
from engine.runner import Runner
from layers.architecture import RunOptions
from model import GPT, IGNORE
from stream import Engine

ROOT = Path(__file__).parent.parent
TEXT = "".join(f"The keeper of lighthouse {i} counted {i * i} ships before the fog came in.\n" for i in range(28))
TINY = GPT(n_layer=3, n_embd=16, n_head=4, n_kv_head=2, head_dim=4, n_hidden=24, vocab_size=37)
# At a rate of 1e-2 this model is chaotic. With an epsilon of 1e-8, a gradient near zero amplifies its own rounding:
# moving the oracle's weights by one ulp then moves its result by up to 1e-4, and differently on each CPU.
ADAMW = AdamW(2e-3, eps=1e-5, weight_decay=0.1)
SMALL = dict(n_layer=2, n_embd=16, n_head=2, vocab_size=256, block_size=16, batch_size=2, max_iters=6, device="cpu")
SMALL |= dict(eval_interval=3, eval_iters=2, warmup_iters=2, lr_decay_iters=6, threads=1)


@contextlib.contextmanager
def engine_of(
    model=TINY, device=None, scratch=None, kind=Engine, runner=None, grad_clip=0.0, clip_mode="global", **more
):
    """`model` may be a list of units. `more` has fields of RunOptions and of Placement."""
    options = RunOptions(**{name: more.pop(name) for name in RunOptions._fields if name in more})
    units = model if isinstance(model, list) else model.units(options)
    device = device or Device()
    states = state.allocate(units, device, scratch=scratch)
    state.initialise(states, seed=0)
    engine = kind(units, states, device, runner or Runner(), Placement(**more), Clip(grad_clip, clip_mode))
    with contextlib.closing(engine):
        yield engine


def batches_of(seed, shapes=((2, 9), (3, 5), (1, 7))):
    """Uneven micro-batches with uneven masks, the last with no target at all; and how many targets there are."""
    generator, batches = torch.Generator().manual_seed(seed), []
    for i, shape in enumerate(shapes):
        x, y = torch.randint(TINY.vocab_size, (2, *shape), generator=generator)
        y[torch.rand(shape, generator=generator) < (0.0, 0.4, 1.0)[i]] = IGNORE
        batches.append(Batch(x, y, i))
    return batches, sum(int((b.y != IGNORE).sum()) for b in batches)


def everything(states):
    return {f"{name} {plane}": t for plane in ("weight", "m", "v") for name, t in tensors(states, plane).items()}


def saved(folder, dtype=torch.float32):
    """Returns a checkpoint's weights and moments."""
    folder = open_folder(str(folder))
    states = state.allocate(folder.model.units(), Device(dtype=dtype))
    load(folder, states, Ranks(), optimizer=True)
    return everything(states)


def assert_same(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def assert_near(got, wanted, tolerance):
    """Each tensor's error, relative to its own norm."""
    assert got.keys() == wanted.keys()
    for name, t in wanted.items():
        assert (got[name] - t).norm() <= tolerance * t.norm(), (name, (got[name] - t).norm() / t.norm())


def flags(**settings):
    if settings.get("init_from", "scratch") not in ("scratch", "resume"):  # such a model has a shape of its own
        shape = ("n_layer", "n_embd", "n_head", "vocab_size")
        settings = {name: value for name, value in settings.items() if name not in shape or value != SMALL[name]}
    return [f"--{name}={value}" for name, value in settings.items()]


def run(dataset, out_dir="out", **settings):
    """train.py, in this process. Returns the log."""
    train.main(flags(**SMALL | dict(dataset=dataset, out_dir=out_dir) | settings))
    return log(out_dir)


def log(out_dir="out", key=None):
    rows = [json.loads(line) for line in Path(out_dir, "log.jsonl").read_text().splitlines()]
    return [row[key] for row in rows if key in row] if key else [row | {"seconds": 0} for row in rows]


def heed_ctrl_c():
    """A process inherits it if the tests run in the background, where Ctrl-C is ignored, and under nohup a hang-up."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


def start(script, *words, launcher=(), **options):
    command = [sys.executable, *launcher, str(ROOT / script), *map(str, words)]
    options.setdefault("preexec_fn", heed_ctrl_c)
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def finish(process, seconds=300):
    try:
        out, err = process.communicate(timeout=seconds)
    finally:
        process.kill()
    return process.returncode, out, err


def wait_for_steps(process, n, out_dir="out"):
    path, deadline = Path(out_dir, "log.jsonl"), time.monotonic() + 120
    while not (path.exists() and path.read_text().count('"loss"') >= n):
        assert process.poll() is None and time.monotonic() < deadline, finish(process)
        time.sleep(0.01)
