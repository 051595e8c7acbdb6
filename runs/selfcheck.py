"""Before a run's weights load, the GPU kernels that it will use are compared with plain arithmetic on small inputs.

The limits lie far above rounding and far below a wrong kernel: their job is to stop a run that would learn nonsense.
A compiled block is checked in the shape that the run has, so the first step finds its graphs ready.
"""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from common.errors import Refusal, warn
from common.numerics import relative_error
from engine.device import Device
from engine.losses import differentiate
from engine.runner import Runner, reseed
from engine.state import Layout
from layers import delta, fla, kernels, quantised
from layers.architecture import AttentionKind
from layers.attention import attend
from layers.bounds import bounds_of
from layers.grouped import Groups
from layers.lora import expert_stacks
from layers.notes import Notes, Statistics
from layers.unit import Side, Unit, Weights, lowest_trained
from plan.memory import Plan, Sizes

_KERNEL_LIMIT = 0.03  # of a result's error over its norm; bfloat16's rounding gives 0.005
_BLOCK_LIMIT = 0.25  # compiled and eager blocks round in different places, which gives up to 0.05
_TOKENS = 256
_WINDOW = 16  # so short that one key more or less shows
_PACKED_AFTER = [70, 1, 33]  # in a run that packs, sequences of these lengths follow the first
_Errors = dict[str, Tensor]


def run(plan: Plan, device: Device, runner: Runner) -> None:
    """Raises a Refusal that names the first kernel that is wrong."""
    work, placement = plan.work, plan.placement
    units, load = work.units, plan.sizes.load
    more_lengths = _PACKED_AFTER if load.packed else []
    has_sinks = any(name.endswith("sinks") for unit in units for name in unit.shapes)
    for kind in sorted(work.model.attention_kinds()):
        kernel = f"attention{' in a window' if kind.windowed else ''}{' with sinks' if has_sinks else ''}"
        way_round = "--dtype=float32" if kind.windowed else "TORCH_CUDNN_SDPA_DEPRIORITIZED=1, --dtype=float32"
        _judge(kernel, way_round, _attention(kind, device, load.length, more_lengths, has_sinks, work.options.tile > 0))
    if work.options.fla and (sizes := work.model.delta_head_sizes):
        _judge("fla-core's delta rule", "pip uninstall fla-core", _fused_delta_rule(*sizes, device, more_lengths))
    if any(map(expert_stacks, units)):
        _judge("the experts' grouped GEMM", "--dtype=float32", _grouped_gemm(device))
    for packing in dict.fromkeys(packing for unit in units for packing in unit.packed.values()):
        _judge(f"decoding {packing.method}", "--compile=False", _decoding(packing, device, runner), 1e-9)
    if placement.resident and placement.in_place:
        _judge("reading the host's memory in place", "--device=cpu", _in_place(device), 1e-9)
    if not (work.trains and runner.compile):
        return
    _judge("the matmul that adds into an fp32 sum", "--compile=False", _fp32_sum(device), 1e-3)
    first_kept = len(units) - 1 - placement.keep
    blocks = range(max(1, lowest_trained(units)), len(units) - 1)
    first_of_each = {(units[i].kind, i >= first_kept): units[i] for i in reversed(blocks) if units[i].compilable}
    for (_, keep), unit in first_of_each.items():
        errors = _block(units, unit, device, runner, plan.sizes, keep, placement.cache_attention)
        _judge(f"the compiled {unit.name}", "--compile=False", errors, _BLOCK_LIMIT)


def _judge(kernel: str, way_round: str, errors: _Errors, limit: float = _KERNEL_LIMIT) -> None:
    if wrong := [name for name, error in errors.items() if not error < limit]:
        message = (
            f"the self-check found a wrong kernel, {kernel}: {wrong[0]} is off by {float(errors[wrong[0]]):.0%} with "
            f"torch {torch.__version__} on this GPU. Try {way_round}, or another torch (make TORCH=VERSION)"
        )
        if os.environ.get("NANOMEGA_SELF_CHECK") != "warn":
            raise Refusal(f"{message}; NANOMEGA_SELF_CHECK=warn goes on regardless")
        warn(message, every_rank=True)


def _against_float64(kernel: Callable, plain: Callable, device: Device, **shapes: tuple) -> _Errors:
    """Returns the errors of a function's output and gradients on the device. `plain` is its definition, for the CPU."""
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator).to(device.dtype) for shape in shapes.values()]
    exact = [t.double().requires_grad_() for t in inputs]
    on_device = [device.put(t).requires_grad_() for t in inputs]
    with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
        wanted, got = plain(*exact), kernel(*on_device)
        dy = torch.randn(wanted.shape, generator=generator).to(device.dtype)
        wanted.backward(dy.double())
        got.backward(device.put(dy))
    pairs: Any = zip(shapes, on_device, exact)
    gradients = {f"the gradient of {name}": relative_error(a.grad, b.grad) for name, a, b in pairs}
    return {"its output": relative_error(got, wanted), **gradients}


def _attention(
    kind: AttentionKind, device: Device, length: int, more_lengths: list[int], has_sinks: bool, tiled: bool
) -> _Errors:
    """Two key heads are enough. The length ends as the run's does, so that a kernel's last tile is as partial."""
    T = min(length, _TOKENS + length % 128)
    group = kind.heads // kind.key_heads
    D = kind.head_size
    window = _WINDOW if kind.windowed else 0
    notes = Notes()
    notes.tiled = tiled
    if kernels.dynamic_shapes and length >= kernels.CUDNN_FROM_LENGTH and not window:  # cuDNN takes nothing shorter
        T = kernels.CUDNN_FROM_LENGTH + 8
        group = min(group, 2)
    lengths = [max(T, 2 * _WINDOW), *more_lengths]
    T = sum(lengths)
    notes.bounds = bounds_of(lengths, device.where) if more_lengths else None
    positions = bounds_of(lengths, torch.device("cpu")).positions.T

    def kernel(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Tensor:
        return attend(q, k, v, window, sinks, notes)

    def plain(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Tensor:
        k, v = k.repeat_interleave(group, 2), v.repeat_interleave(group, 2)
        distance = torch.arange(T)[:, None] - torch.arange(T)
        seen = (distance >= 0) & (distance < (window or T)) & (distance <= positions)
        weights = (torch.einsum("bqhd,bkhd->bhqk", q, k) / D**0.5).exp() * seen
        total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
        return torch.einsum("bhqk,bkhd->bqhd", weights / total, v).flatten(2)

    shapes = {"q": (1, T, 2 * group, D), "k": (1, T, 2, D), "v": (1, T, 2, D)}
    return _against_float64(kernel, plain, device, **shapes, **({"sinks": (2 * group,)} if has_sinks else {}))


def _fused_delta_rule(key_size: int, value_size: int, device: Device, more_lengths: list[int]) -> _Errors:
    lengths = [_TOKENS + 7, *more_lengths]
    T = sum(lengths)

    def run(rule: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        wide = torch.promote_types(v.dtype, torch.float32)
        q, k = (F.normalize(t.to(wide), dim=-1).to(v.dtype) for t in (q, k))
        bounds = bounds_of(lengths, v.device) if more_lengths else None
        return rule(q, k, v, -0.05 * g.to(wide).exp(), beta.to(wide).sigmoid(), bounds)

    keys, gates = (1, T, 2, key_size), (1, T, 4)
    rules = partial(run, fla.gated_delta_rule), partial(run, delta.gated_delta_rule)
    return _against_float64(*rules, device, q=keys, k=keys, v=(*gates, value_size), g=gates, beta=gates)


def _grouped_gemm(device: Device) -> _Errors:
    """Checks both layouts of a stack. The groups are uneven, and three are empty, the first and last among them."""
    indices = torch.tensor([1, 2, 2, 4, 4, 4, 4, 5, 6]).repeat(30).view(1, -1, 2)

    def kernel(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
        groups = Groups(device.put(indices), 8)
        return groups.summed(groups.linear(groups.linear(groups.spread(x), up), down.mT))

    def plain(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
        return torch.einsum("btc,btkch,btkoh->bto", x, up[indices], down[indices])

    return _against_float64(kernel, plain, device, x=(1, indices.size(1), 64), up=(8, 64, 32), down=(8, 64, 32))


def _fp32_sum(device: Device) -> _Errors:
    """The sum is so large that bfloat16 would lose all that is added to it."""
    a, b = torch.randn(2, 64, 64, generator=torch.Generator().manual_seed(0)).to(device.dtype)
    total = device.put(torch.full((64, 64), 4096.0))
    torch.ops.nanomega.add_matmul(total, device.put(a).T, device.put(b))
    return {"what it adds": relative_error(total - 4096, a.double().T @ b.double())}


def _decoding(packing: quantised.Packing, device: Device, runner: Runner) -> _Errors:
    """Decodes at the run's own size. The last matrix's first rows are compared with the CPU's."""
    codes, scales = (device.empty(shape, torch.uint8) for shape in packing.byte_shapes("").values())
    out = device.empty(packing.matrices, device.dtype)
    w = packing.operands(codes.random_(), scales, out)
    if packing.method == "mxfp4":
        scales.random_(110, 130)
    else:
        codes &= 0b11111110  # no NaN
        w["scales"].uniform_(0.5, 1)
    runner.decode(packing, w | {name: device.put(table) for name, table in quantised.TABLES.items()})
    band = {"codes": w["codes"][-1:, :_TOKENS].cpu(), "scales": w["scales"][-1:].cpu()}
    got = out[-1:, :_TOKENS]
    wanted = quantised.decode(packing, band | quantised.TABLES | {"out": torch.empty(got.shape, dtype=got.dtype)})
    return {"its output": relative_error(got, wanted.double())}


def _in_place(device: Device) -> _Errors:
    pinned = device.pinned(1 << 16, device.dtype).normal_(generator=torch.Generator().manual_seed(0))
    return {"what it reads": relative_error(-device.view_of(pinned), -pinned.double())}


def _random_weights(unit: Unit, device: Device) -> Weights:
    """The weights lie as in a slot. Matrices are drawn on the device, and keep the size of what they are given."""
    layouts = [Layout(segment.shapes, device.ranks.size) for segment in unit.segments()]
    w: Weights = {}
    slot = device.empty(sum(layout.size for layout in layouts), device.dtype)
    for layout, buffer in zip(layouts, slot.split([layout.size for layout in layouts])):
        w |= layout.bind(buffer)
    w |= {name: packing.views(w[name])[1] for name, packing in unit.packed.items()}
    w |= {name: w[name].float() for name in unit.buffers}
    for name, t in w.items():
        if t.ndim > 1:
            t.normal_(0, max(t.shape[-2:]) ** -0.5)
        else:
            t.copy_(unit.init(name, len(t), torch.Generator().manual_seed(0)))
    return w


def _block(
    units: list[Unit], unit: Unit, device: Device, runner: Runner, sizes: Sizes, keep: bool, cache: bool
) -> _Errors:
    """The compiled block runs a whole micro-batch. The eager one runs only the few tokens that get a gradient."""
    reseed(device.where, "self-check")
    w = _random_weights(unit, device)
    layout = Layout(unit.trained, device.ranks.size)
    sums = layout.bind(device.empty(layout.size, torch.float32).zero_())
    x = device.empty((*sizes.largest_shape, unit.width), device.dtype).normal_(0, 0.1)
    sides = {name: _random_side(x, side) for name, side in (unit.takes | unit.gives).items()}
    w |= {name: sides[name] for name in unit.takes}
    whole = bool(sides) or _draws_random_numbers(unit, w, x[:1, :8])
    cut = (slice(None), slice(None)) if whole else (slice(-1, None), slice(_TOKENS))
    bounds = None
    if sizes.load.packed:  # the few tokens are the last sequence, which the eager block runs alone
        n = min(_TOKENS, sizes.load.length, x.size(1) // 2 + 1)
        lengths = [len(piece) for piece in torch.arange(x.size(1) - n).split(sizes.load.length) if len(piece)]
        bounds = bounds_of([*lengths, n], x.device)
        cut = cut if whole else (slice(None), slice(-n, None))
    dy = torch.zeros_like(x)
    dy[cut].normal_()
    mask = torch.zeros_like(x[..., 0], dtype=torch.bool)
    mask[cut] = True
    d_noted = _statistics_gradients(units, unit, device)
    d_noted |= {name: sides[name] for name in unit.gives if sides[name].is_floating_point()}

    noting = any(other.statistics for other in units)
    y, tape = runner.forward(unit, w, x, ("self-check",), keep, mask if noting else None, cache, bounds=bounds)
    y = y[cut].clone()
    remembered = dict(tape.arguments["remembered"])
    dx = tape.backward(sums, dy, d_noted)[cut].clone()
    norms = {name: total.norm() for name, total in sums.items()}

    # The eager block is told the routing. Its gradients are taken off the sums, which leaves the difference there.
    for name, tensors in remembered.items():
        remembered[name] = tuple(t[cut] if t.shape[:2] == x.shape[:2] else t for t in tensors)
    eager_y, eager = Runner().forward(
        unit, w, x[cut], ("self-check",), False, mask[cut], remembered=remembered, bounds=bounds if whole else None
    )
    eager_dx = eager.backward(sums, -dy[cut], {name: -gradient for name, gradient in d_noted.items()})
    errors = {"its output": relative_error(eager_y, y), "its input's gradient": relative_error(-eager_dx, dx)}
    floor = 1e-2 * max(norms.values(), default=0)  # some gradients, such as a key bias's, are mostly rounding
    errors |= {f"the gradient of {name}": total.norm() / norms[name].clamp(min=floor) for name, total in sums.items()}
    return errors


def _random_side(x: Tensor, side: Side) -> Tensor:
    values = x.new_zeros(*x.shape[:2], *side.shape, dtype=side.dtype)
    return values.uniform_(0.5, 1) if values.is_floating_point() else values  # a template may take its root


def _draws_random_numbers(unit: Unit, w: Weights, x: Tensor) -> bool:
    """Random numbers depend on the input's shape, so both sides must then get the whole micro-batch."""
    state = torch.cuda.get_rng_state if x.is_cuda else torch.get_rng_state
    reseed(x.device, "self-check")
    before = state()
    Runner().forward(unit, w, x, ("self-check",), keep=False)
    return not torch.equal(before, state())


def _statistics_gradients(units: list[Unit], unit: Unit, device: Device) -> Statistics:
    """Draws a gradient for each of the unit's statistics that a penalty has a use for."""
    totals = {name: torch.ones(1, *shape) for other in units for name, shape in other.statistics.items()}
    used = [name for name in differentiate(units, totals)[0] if name in unit.statistics]
    return {name: device.empty(unit.statistics[name], torch.float32).normal_() for name in used}
