"""The optimizer: builds and calls the fused AdamW kernel, and has the same update in torch."""

import contextlib
import ctypes
import functools
import hashlib
import itertools
import math
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from common import host
from common.errors import Refusal, warn
from engine.state import HostState, decays
from layers.unit import Shapes

USE_KERNEL = True  # False runs `torch_update`, which is the place to try another optimizer
_SOURCE = Path(__file__).with_name("cpu_adam.cpp")
# No fused multiply-add: a loop's vector body and its scalar tail must round alike.
_FLAGS = ["-O3", "-std=c++17", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=off", "-pthread"]


class AdamW(NamedTuple):
    lr: float
    beta1: float = 0.9
    beta2: float = 0.95
    eps: float = 1e-8
    weight_decay: float = 0.0


def rule_for(name: str, shape: tuple[int, ...], adamw: AdamW) -> AdamW:
    """Returns one tensor's own learning rate and weight decay, given the step's. `name` is as in a checkpoint."""
    return adamw if decays(name, shape) else adamw._replace(weight_decay=0.0)


def checked_rule_for(name: str, shape: tuple[int, ...], adamw: AdamW) -> AdamW:
    rule = rule_for(name, shape, adamw)
    if not (0 <= rule.lr < math.inf and 0 <= rule.weight_decay < math.inf):
        raise Refusal(f"rule_for gives {name} {rule}; a learning rate and a decay must be finite, and not negative")
    return rule


def torch_update(name: str, w: Tensor, g: Tensor, m: Tensor, v: Tensor, step: int, o: AdamW) -> None:
    """Updates one fp32 tensor in place. Ranks and `state_dir` cut it into flat pieces, if the rule is element-wise."""
    m.lerp_(g, 1 - o.beta1)
    v.mul_(o.beta2).addcmul_(g, g, value=1 - o.beta2)
    w.mul_(1 - o.lr * o.weight_decay)
    w.addcdiv_(m, (v / (1 - o.beta2**step)).sqrt_().add_(o.eps), value=-o.lr / (1 - o.beta1**step))


def update(state: HostState, grad: Tensor, scale: float, adamw: AdamW, threads: int) -> None:
    """Takes one optimizer step on a unit, with the gradient `scale * grad`. This runs on the Adam lane."""
    adamw_step = kernel()  # it is in cpu_adam.cpp
    unit = state.unit
    rules = {name: checked_rule_for(unit.prefix + name, shape, adamw) for name, shape in unit.shapes.items()}
    state.step += 1
    for start, planes in state.windows(write=True):
        g = grad[start - state.start :]
        cuts = {name: cut for name, _, cut in state.layout.tensors_in(start, len(planes.weight))}
        if adamw_step:
            for rule, neighbours in itertools.groupby(cuts, rules.__getitem__):  # one call takes all that share a rule
                names = list(neighbours)
                cut = slice(cuts[names[0]].start, cuts[names[-1]].stop)
                piece = planes.cut(cut)
                pointers = [
                    t if t is None else t.data_ptr() for t in (piece.weight, piece.lo, g[cut], piece.m, piece.v)
                ]
                adamw_step(*pointers, len(piece.weight), state.step, threads, scale, *rule)
            continue
        for name, cut in cuts.items():
            shape = unit.shapes[name]
            piece = planes.cut(cut)
            flat: list[Any] = [piece.read(), g[cut].float() * scale, piece.m, piece.v]
            w, gradient, m, v = (t.view(shape if t.numel() == math.prod(shape) else -1) for t in flat)
            with _NoSharedRandomNumbers():
                torch_update(unit.prefix + name, w, gradient, m, v, state.step, rules[name])
            piece.write(w.view(-1))


def check_elementwise(shapes: Shapes) -> None:
    """If a run cuts its tensors up, `torch_update` must do to the pieces what it does to the whole."""
    generator = torch.Generator().manual_seed(0)
    rule = AdamW(0.1, weight_decay=0.1)
    for name, shape in shapes.items():
        whole = torch.rand(4, *(min(size, 16) for size in shape), generator=generator)  # a weight, g, m and v
        pieces = whole.clone().flatten(1)
        torch_update(name, *whole, 1, rule)  # type: ignore[call-arg]
        with contextlib.suppress(RuntimeError, IndexError, ValueError, AssertionError):
            for piece in pieces.tensor_split(2, dim=1):
                torch_update(name, *piece, 1, rule)  # type: ignore[call-arg]
        if not torch.allclose(whole[0].flatten(), pieces[0], rtol=1e-3, atol=1e-5):
            raise Refusal(f"the optimizer needs all of {name} at once, but state_dir and several ranks cut it up")


class _NoSharedRandomNumbers(TorchDispatchMode):
    """The optimizer runs beside compute. Were it to draw from torch's own generator, dropout could not be replayed."""

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in op.tags and not (kwargs or {}).get("generator"):
            raise Refusal(
                f"the optimizer draws random numbers ({op.overloadpacket.__name__}) from the generator that dropout "
                "uses; pass it generator=torch.Generator().manual_seed(common.fingerprint.seed_of(name, step))"
            )
        return op(*args, **(kwargs or {}))


@functools.cache
def kernel() -> Callable[..., None] | None:
    """Returns the compiled kernel, which is built on first use, or None if it is turned off or cannot be built."""
    if not USE_KERNEL:
        return None
    try:
        fused = _build().adamw_step
    except (OSError, subprocess.CalledProcessError) as error:
        why = getattr(error, "stderr", "").strip()[-300:] or error
        warn(
            f"the Adam kernel cannot be built ({why}), so the slower torch update is used. Install a C++ "
            "compiler (apt install g++, dnf install gcc-c++) or point CXX at one.",
            every_rank=True,
        )
        return None
    fused.argtypes = [ctypes.c_void_p] * 5 + [ctypes.c_int64] * 3 + [ctypes.c_double] * 6
    fused.restype = None
    return fused


def _build() -> ctypes.CDLL:
    found = next(filter(shutil.which, ("g++", "c++", "clang++")), "g++")
    compiler = shlex.split(os.environ.get("CXX") or found)
    native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    command = [*compiler, *_FLAGS, native, "-shared", "-fPIC"]
    run = functools.partial(subprocess.run, check=True, capture_output=True, text=True, errors="replace")
    # A home folder may be shared by unlike machines, so the name covers all that the binary depends on.
    key = repr((_SOURCE.read_bytes(), command, run([*compiler, "--version"]).stdout, host.cpu_features()))
    library = host.cache_dir() / f"cpu_adam-{hashlib.sha256(key.encode()).hexdigest()[:16]}.so"
    try:
        return ctypes.CDLL(str(library))
    except OSError:  # not built yet, or damaged. Build aside and rename: there is no lock to leave behind.
        with tempfile.TemporaryDirectory(dir=library.parent) as aside:
            run([*command, str(_SOURCE), "-o", f"{aside}/kernel.so"])
            os.replace(f"{aside}/kernel.so", library)
        return ctypes.CDLL(str(library))
