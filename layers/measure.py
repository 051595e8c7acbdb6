"""Measures a unit's costs, by running its template forward and backward on tensors without storage."""

import os
import traceback
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks
from torch.nn.attention import SDPBackend, sdpa_kernel

from common.errors import Refusal, end_at_the_caller_of
from layers.costs import Costs, Load
from layers.fusion import Value
from layers.meter import FusedAttention, Meter, template_line
from layers.notes import Notes
from layers.unit import Unit, Weights, lowest_trained

_MARGIN = 1.03  # covers what the engine holds beside a template, such as its statistics' gradients
_measured: dict[tuple, Costs] = {}  # this is never kept on disk, where a fork's edit would make it stale


def costs_of(units: list[Unit], load: Load) -> list[Costs]:
    lowest = lowest_trained(units)
    costs = [unit_costs(unit, load) for unit in units]
    return [*map(_forward_only, costs[:lowest]), *costs[lowest:]]


def _forward_only(costs: Costs) -> Costs:
    """Backward never reaches the units below the lowest one that trains."""
    flop = Costs(costs.matmul_flop, costs.expert_flop, costs.attention_flop, skipped_flop=2 * costs.forward_flop)
    return replace(flop, **{name: value for name, value in vars(costs).items() if name.startswith("forward_")})


def unit_costs(unit: Unit, load: Load) -> Costs:
    if unit.costs:
        return unit.costs(load)
    key = unit.kind, unit.role, load
    if key not in _measured:
        try:
            with sdpa_kernel(SDPBackend.MATH), FusedAttention(), torch.autograd.set_multithreading_enabled(False):
                _measured[key] = _measure(unit, load)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            if any(f"{os.sep}transformers{os.sep}" in frame.filename for frame in frames):  # no fork is at fault
                why = " ".join(str(error).split())[:99]
                raise Refusal(
                    f"the costs of {unit.name} cannot be measured, at {template_line(frames)} ({why})"
                ) from None
            if "meta" in str(error).lower():
                error.add_note(
                    "The plan runs templates on tensors without storage. One that needs values, for .item() or a "
                    "boolean mask, must state its own costs: "
                    "replace(unit, costs=lambda load: Costs(matmul_flop=FLOP, saved=BYTES, scratch=BYTES))"
                )
            end_at_the_caller_of(error, "__torch_dispatch__", "__torch_function__", "linear")
            raise
    return _measured[key]


def _inputs(unit: Unit, load: Load) -> tuple[Weights, list[Tensor]]:
    dtype = torch.bfloat16 if load.itemsize == 2 else torch.float32
    sequences = 1 if load.packed else max(1, load.tokens // load.length)
    tokens = (load.tokens,) if unit.role == "head" else (sequences, -(-load.tokens // sequences))

    def empty(shape: tuple[int, ...], dtype: torch.dtype = dtype, trained: bool = True) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="meta", requires_grad=trained and dtype.is_floating_point)

    w = {name: empty(shape, trained=name not in unit.frozen) for name, shape in unit.shapes.items()}
    w |= {name: w[name].float() for name in unit.buffers}
    w |= {name: empty((*tokens, *side.shape), side.dtype or dtype) for name, side in unit.takes.items()}
    x, ids = empty((*tokens, unit.width)), empty(tokens, torch.long)
    return w, {"embedding": [ids], "block": [x], "head": [x, ids]}[unit.role]


def _forward(unit: Unit, w: Weights, xs: list[Tensor], meter: Meter, cache_attention: bool) -> tuple[Tensor, int]:
    """Returns the output, and the bytes that the notes remember."""
    mask = torch.empty(xs[-1].shape[:2], dtype=torch.bool, device="meta")
    notes = Notes(mask, cache_attention=cache_attention, seed=torch.tensor(0), takes=tuple(unit.takes))
    notes.bounds = meter.bounds
    notes.visit_tiles = meter.two_tiles
    y = unit.template(w, *xs, notes)
    unit.check_notes({*notes.statistics, *notes.given})
    meter.fusion.materialise([y])
    return y, sum(tensor.nbytes for tensors in notes.remembered.values() for tensor in tensors)


def _measure(unit: Unit, load: Load) -> Costs:
    w, xs = _inputs(unit, load)
    inputs = w | dict(zip(("its input", "the targets"), xs))

    # The first run is a forward that no backward follows.
    with torch.no_grad(), Meter(inputs, load) as forward:
        y, remembered_with_attention = _forward(unit, w, xs, forward, cache_attention=True)
    dy = torch.empty_like(y)

    # The second is forward and backward, and it watches what autograd saves.
    both = Meter(inputs, load)
    both.fusion.value_of(dy)
    saved_values: set[Value] = set()  # what a compiled graph would keep
    flop_at_last_save = 0.0
    unused = set(unit.trained)

    def save(tensor: Tensor) -> Tensor:
        nonlocal flop_at_last_save
        flop_at_last_save = both.gemm_flop
        value = both.fusion.value_of(tensor)
        saved_values.update(value.roots or [value])
        return tensor.detach()

    def drop_gradient(name: str, leaf: Tensor) -> None:  # as the engine does, once it has added it to its sum
        leaf.grad = None
        unused.discard(name)

    for name in unit.trained:
        w[name].register_post_accumulate_grad_hook(partial(drop_gradient, name))
    with torch.enable_grad(), both:
        with saved_tensors_hooks(save, lambda tensor: tensor):
            y, remembered = _forward(unit, w, xs, both, cache_attention=False)
        only_for_output = sum(value.flop for value in both.fusion.value_of(y).roots - saved_values)
        saved_compiled = sum(value.nbytes for value in saved_values - both.fusion.inputs)
        edges = [get_gradient_edge(y)] if y.requires_grad else []
        saved_values.clear()
        del y
        saved = int(_MARGIN * both.eager.held)
        both.in_backward = True
        torch.autograd.backward(edges, [dy] * len(edges))
    if idle := sorted(name for name in unused if ".lora_" in name):
        raise Refusal(f"{unit.name} never uses the adapter {idle[0]}; `linear` and `Groups.project` apply adapters")

    compiled = load.compiled and unit.compilable
    peak = int(_MARGIN * (both.fusion.peak(both.eager.peak) if compiled else both.eager.peak))
    # A compiled block has all its weights' gradients at once, where the peak has counted one at a time.
    gradients = [w[name].nbytes for name in unit.trained] if compiled and unit.role == "block" else [0]
    return Costs(
        matmul_flop=forward.flop["matmul"],
        expert_flop=forward.flop["expert"],
        attention_flop=forward.flop["attention"],
        last_matmul_flop=max(forward.gemm_flop - flop_at_last_save, only_for_output),
        repeated_flop=both.flop["repeated"],
        skipped_flop=3 * forward.gemm_flop - both.gemm_flop,
        saved=saved,
        saved_compiled=saved_compiled if unit.compilable else saved,
        remembered=remembered,
        cached_attention=remembered_with_attention - remembered,
        weight_gradients=sum(gradients) - max(gradients, default=0),
        scratch=peak - saved,
        forward_scratch=int(min(_MARGIN * forward.eager.peak, peak)),
        forward_traffic=int((forward.fusion.usage if compiled else forward.eager).traffic),
        backward_traffic=int((both.fusion.usage if compiled else both.eager).traffic),
        forward_launches=forward.launches,
        backward_launches=both.launches,
    )
