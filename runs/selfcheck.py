"""Before a run's weights load, the GPU kernels that it will use are compared with plain arithmetic on small inputs.

The limits lie far above rounding and far below a wrong kernel: they are to stop a run that would learn nonsense.
A compiled block is checked in the shape that the run has, so the first step finds its graphs ready.
"""

import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import model
from common.errors import Refusal
from engine.device import Device
from engine.losses import _penalised
from engine.runner import Runner, reseed
from engine.state import Layout
from layers import kernels, quantised
from layers.attention import attend
from layers.grouped import Groups
from layers.lora import _stacks
from layers.notes import Statistics
from layers.unit import Side, Unit, Weights, lowest_trained
from plan.fit import Plan
from zoo.bridge.model import Bridged
from zoo.experts import Mixture

_KERNEL_LIMIT = 0.03  # of a result's error over its norm; bfloat16's rounding gives 0.005
_BLOCK_LIMIT = 0.25  # compiled and eager blocks round in different places, which gives up to 0.05
_TOKENS = 256
_WINDOW = 16  # so short that one key more or less shows
_OTHER_TORCH = "or another torch (make TORCH=VERSION)"


class _Check(NamedTuple):
    kernel: str
    way_round: str
    errors: Callable[[], dict[str, float]]
    limit: float = _KERNEL_LIMIT


def run(c: model.GPT, device: Device, runner: Runner, plan: Plan, trains: bool) -> None:
    """Raises a Refusal that names the first kernel that is wrong."""
    for check in _checks(c, device, runner, plan, trains):
        wrong = {name: error for name, error in check.errors().items() if not error < check.limit}
        if not wrong:
            continue
        name, error = next(iter(wrong.items()))
        message = (
            f"the self-check found a wrong kernel, {check.kernel}: {name} is off by {error:.0%} with torch "
            f"{torch.__version__} on this GPU. Try {check.way_round}, {_OTHER_TORCH}"
        )
        if os.environ.get("NANOMEGA_SELF_CHECK") != "warn":
            raise Refusal(f"{message}; NANOMEGA_SELF_CHECK=warn goes on regardless")
        print(f"warning: {message}", file=sys.stderr)


def _checks(c: model.GPT, device: Device, runner: Runner, plan: Plan, trains: bool) -> Iterator[_Check]:
    units = model.units(c)
    has_sinks = any(name.endswith("sinks") for unit in units for name in unit.shapes)
    kinds = {(c.n_head, c.n_kv_head, c.head_dim, c.window_of(layer)) for layer in range(c.n_layer)}
    for *heads, windowed in sorted(
        {(*it[:3], bool(it[3])) for it in (c.parts.attentions if isinstance(c, Bridged) else kinds)}
    ):
        its = replace(c, **dict(zip(("n_head", "n_kv_head", "head_dim"), heads)))  # type: ignore[arg-type]
        kernel = "attention" + " in a window" * windowed + " with sinks" * has_sinks
        way_round = "--dtype=float32" if windowed else "TORCH_CUDNN_SDPA_DEPRIORITIZED=1, --dtype=float32"
        window = _WINDOW * windowed
        yield _Check(kernel, way_round, partial(_attention, its, device, plan.micro_batch[1], window, has_sinks))
    if any(map(_stacks, units)) or isinstance(c, Mixture):
        yield _Check("the experts' grouped product", "--dtype=float32", partial(_grouped_product, device))
    for packing in dict.fromkeys(packing for unit in units for packing in unit.packed.values()):
        yield _Check(f"decoding {packing.method}", "--compile=False", partial(_decoding, packing, device, runner), 1e-9)
    if plan.stay and plan.in_place:
        yield _Check("reading the host's memory in place", "--device=cpu", partial(_in_place, device), 1e-9)
    if not (trains and runner._compile):
        return
    yield _Check("the product that adds into an fp32 sum", "--compile=False", partial(_fp32_sum, device), 1e-3)
    first_kept = len(units) - 1 - plan.keep
    blocks = range(max(1, lowest_trained(units)), len(units) - 1)
    firsts = {(units[i]._kind, i >= first_kept): i for i in reversed(blocks) if units[i].compilable}
    for (_, keep), i in firsts.items():
        errors = partial(_block, c.n_embd, units, units[i], device, runner, plan, keep)
        yield _Check(f"the compiled {units[i].name}", "--compile=False", errors, _BLOCK_LIMIT)


def _against_float64(ours: Callable[..., Tensor], plain: Callable[..., Tensor], device: Device, **shapes: tuple) -> Any:
    """The errors of a function's output and gradients on the device. `plain` is its definition, for the CPU."""
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator).to(device.dtype) for shape in shapes.values()]
    exact = [t.double().requires_grad_() for t in inputs]
    on_device = [device.put(t).requires_grad_() for t in inputs]
    with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
        wanted, got = plain(*exact), ours(*on_device)
        dy = torch.randn(wanted.shape, generator=generator).to(device.dtype)
        wanted.backward(dy.double())
        got.backward(device.put(dy))
    gradients = {f"the gradient of {name}": _error(a.grad, b.grad) for name, a, b in zip(shapes, on_device, exact)}
    return {"its output": _error(got, wanted), **gradients}


def _error(got: Any, wanted: Any) -> float:
    return float((got.detach().cpu().double() - wanted.detach()).norm() / wanted.detach().norm())


def _attention(c: model.GPT, device: Device, length: int, window: int, has_sinks: bool) -> dict[str, float]:
    """Over two key heads. The length ends as the run's does, where a kernel's last tile is ragged."""
    T, group, D = min(length, _TOKENS + length % 128), c.n_head // c.n_kv_head, c.head_dim
    if kernels._shapes_vary and length >= kernels._CUDNN_FROM and not window:  # cuDNN takes no shorter row
        T, group = kernels._CUDNN_FROM + 8, min(group, 2)
    T = max(T, 2 * _WINDOW)

    def ours(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Tensor:
        return attend(q, k, v, window, sinks, long=c.tile > 0)

    def plain(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Tensor:
        k, v = k.repeat_interleave(group, 2), v.repeat_interleave(group, 2)
        back = torch.arange(T)[:, None] - torch.arange(T)
        seen = (back >= 0) & (back < (window or T))
        weights = (torch.einsum("bqhd,bkhd->bhqk", q, k) / D**0.5).exp() * seen
        total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
        return torch.einsum("bhqk,bkhd->bqhd", weights / total, v).flatten(2)

    shapes = {"q": (1, T, 2 * group, D), "k": (1, T, 2, D), "v": (1, T, 2, D)}
    return _against_float64(ours, plain, device, **shapes, **({"sinks": (2 * group,)} if has_sinks else {}))


def _grouped_product(device: Device) -> dict[str, float]:
    """Both layouts of a stack. The groups are uneven, and the first, the last and one between them are empty."""
    picks = torch.tensor([1, 2, 2, 4, 4, 4, 4, 5, 6]).repeat(30).view(1, -1, 2)

    def ours(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
        groups = Groups(device.put(picks), 8)
        return groups.summed(groups.linear(groups.linear(groups.spread(x), up), down.mT))

    def plain(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
        return torch.einsum("btc,btkch,btkoh->bto", x, up[picks], down[picks])

    return _against_float64(ours, plain, device, x=(1, picks.size(1), 64), up=(8, 64, 32), down=(8, 64, 32))


def _fp32_sum(device: Device) -> dict[str, float]:
    """The sum is so large that bfloat16 would lose all that is added to it."""
    a, b = torch.randn(2, 64, 64, generator=torch.Generator().manual_seed(0)).to(device.dtype)
    total = device.put(torch.full((64, 64), 4096.0))
    torch.ops.nanomega.add_product(total, device.put(a).T, device.put(b))
    return {"what it adds": _error(total - 4096, a.double().T @ b.double())}


def _decoding(packing: quantised.Packing, device: Device, runner: Runner) -> dict[str, float]:
    """At the run's own size. The last matrix's first rows are compared, with the same function on the CPU."""
    codes, scales = (device.empty(shape, torch.uint8) for shape in packing.byte_shapes("").values())
    out = device.empty(packing.matrices, device.dtype)
    w = packing.operands(codes.random_(), scales, out)
    if packing.method == "mxfp4":
        scales.random_(110, 130)
    else:
        codes &= 0b11111110  # no NaN
        w["scales"].uniform_(0.5, 1)
    runner._decode(packing, w | {name: device.put(table) for name, table in quantised.TABLES.items()})
    band = {"codes": w["codes"][-1:, :_TOKENS].cpu(), "scales": w["scales"][-1:].cpu()}
    got = out[-1:, :_TOKENS]
    wanted = quantised.decode(packing, band | quantised.TABLES | {"out": torch.empty(got.shape, dtype=got.dtype)})
    return {"its output": _error(got, wanted.double())}


def _in_place(device: Device) -> dict[str, float]:
    pinned = device.pinned(1 << 16, device.dtype).normal_(generator=torch.Generator().manual_seed(0))
    return {"what it reads": _error(-device._view_of(pinned), -pinned.double())}


def _random_weights(unit: Unit, device: Device) -> Weights:
    """As they lie in a slot. Matrices are drawn on the device, and keep the size of what they are given."""
    layouts = [Layout(part.shapes, device.ranks.size) for part in unit.parts()]
    w: Weights = {}
    slot = device.empty(sum(layout.size for layout in layouts), device.dtype)
    for layout, place in zip(layouts, slot.split([layout.size for layout in layouts])):
        w |= layout.bind(place)
    w |= {name: packing.arranged(w[name])[1] for name, packing in unit.packed.items()}
    w |= {name: w[name].float() for name in unit.buffers}
    for name, t in w.items():
        if t.ndim > 1:
            t.normal_(0, max(t.shape[-2:]) ** -0.5)
        else:
            t.copy_(unit.init(name, len(t), torch.Generator().manual_seed(0)))
    return w


def _block(
    width: int, units: list[Unit], unit: Unit, device: Device, runner: Runner, plan: Plan, keep: bool
) -> dict[str, float]:
    """Compiled on a whole micro-batch, against eager on the start of its last row, where alone the loss has a slope."""
    reseed(device.where, "self-check")
    w, layout = _random_weights(unit, device), Layout(unit.trained, device.ranks.size)
    sums = layout.bind(device.empty(layout.size, torch.float32).zero_())
    x = device.empty((*plan.micro_batch, width), device.dtype).normal_(0, 0.1)
    sides = {name: _random_side(x, side) for name, side in (unit.takes | unit.gives).items()}
    w |= {name: sides[name] for name in unit.takes}
    whole = bool(sides) or _draws_random_numbers(unit, w, x[:1, :8])
    cut = (slice(None), slice(None)) if whole else (slice(-1, None), slice(_TOKENS))
    dy, real = torch.zeros_like(x), torch.zeros_like(x[..., 0], dtype=torch.bool)
    dy[cut].normal_()
    real[cut] = True
    seeds = _seeds(units, unit, device) | {name: sides[name] for name in unit.gives if sides[name].is_floating_point()}

    noting = any(other.statistics for other in units)
    y, tape = runner.record(unit, w, x, ("self-check",), keep, real if noting else None, plan.roomy)
    y, remembered = y[cut].clone(), dict((tape.given or {}).get("remembered", {}))
    dx = tape.backward(sums, dy, seeds)[cut].clone()
    sizes = {name: total.norm() for name, total in sums.items()}

    # The eager block is told the routing. Its gradients are taken off the sums, which leaves the difference there.
    for name, tensors in remembered.items():
        remembered[name] = tuple(t[cut] if t.shape[:2] == x.shape[:2] else t for t in tensors)
    eager_y, eager = Runner().record(unit, w, x[cut], ("self-check",), False, real[cut], remembered=remembered)
    eager_dx = eager.backward(sums, -dy[cut], {name: -seed for name, seed in seeds.items()})
    errors = {"its output": (y - eager_y).norm() / y.norm(), "its input's gradient": (dx + eager_dx).norm() / dx.norm()}
    floor = 1e-2 * max(sizes.values(), default=0)  # some gradients, such as a key bias's, are mostly rounding
    errors |= {f"the gradient of {name}": total.norm() / sizes[name].clamp(min=floor) for name, total in sums.items()}
    return {name: float(error) for name, error in errors.items()}


def _random_side(x: Tensor, side: Side) -> Tensor:
    values = x.new_zeros(*x.shape[:2], *side.shape, dtype=side.dtype)
    return values.uniform_(0.5, 1) if values.is_floating_point() else values  # a template may take its root


def _draws_random_numbers(unit: Unit, w: Weights, x: Tensor) -> bool:
    """Those depend on the input's shape, so both sides must then get the whole micro-batch."""
    state = torch.cuda.get_rng_state if x.is_cuda else torch.get_rng_state
    reseed(x.device, "self-check")
    before = state()
    Runner().record(unit, w, x, ("self-check",), keep=False)
    return not torch.equal(before, state())


def _seeds(units: list[Unit], unit: Unit, device: Device) -> Statistics:
    """A random gradient for each of its statistics that a penalty has a use for."""
    totals = {name: torch.ones(1, *shape) for other in units for name, shape in other.statistics.items()}
    used = [name for name in _penalised(units, totals)[0] if name in unit.statistics]
    return {name: device.empty(unit.statistics[name], torch.float32).normal_() for name in used}
