"""Runs one template, forward and later backward, compiled or not, with the same random numbers both times.

`Runner.record` goes forward and returns a tape, which goes backward in one of three ways:

    kept         autograd has kept the activations
    recomputed   eagerly, torch's activation checkpointing works them out again, and stops when it has them all
    replayed     compiled, one graph holds recompute and backward, and the compiler drops what only the output needed
"""

import hashlib
import inspect
from collections.abc import Callable, Container
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from layers import quantised
from layers.notes import Notes, Remembered, Statistics
from model import Unit, Weights, bound

_Template = Callable[..., Tensor]
_Given = dict[str, Any] | None  # what a template's notes start from; None if it takes none


def seed_of(*key: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=7).digest(), "little")


def reseed(device: torch.device, *key: object) -> None:
    """Make the next random numbers on `device` a function of `key` alone."""
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    generator.manual_seed(seed_of(*key))


@lru_cache(256)
def takes_notes(template: _Template) -> bool:
    return "notes" in inspect.signature(template).parameters


def _apply(template: _Template, w: Weights, given: _Given, *inputs: Tensor) -> tuple[Tensor, Statistics, Remembered]:
    if given is None:
        return template(w, *inputs), {}, {}
    given = dict(given)
    if "chunks" in given:  # T as a product compiles far faster than T that is merely divisible
        torch._check(inputs[0].size(1) == given.pop("chunks").numel())
    notes = Notes(**given)
    y = template(w, *inputs, notes=notes)
    return y, notes.statistics | notes.given, notes.remembered


def _apply_and_keep(template: _Template, w: Weights, given: _Given, x: Tensor) -> tuple[Tensor, Statistics, Remembered]:
    """Compiled apart from `_apply`, with a backward of its own."""
    return _apply(template, w, given, x)


def _pull_back(
    template: _Template,
    w: Weights,
    given: _Given,
    sums: Weights,
    dy: Tensor,
    seeds: Statistics,
    x: Tensor,
    *rest: Tensor,
) -> tuple[Tensor, Tensor | None]:
    def outputs(trained: Weights, x: Tensor) -> Any:
        # Without these views, Dynamo tells a custom Function that vjp's own arguments need no gradient.
        views = {name: t.view_as(t) for name, t in trained.items()}
        y, statistics, _ = _apply(template, {**w, **views}, given, x.view_as(x), *rest)
        return y, {name: statistics[name] for name in seeds}

    (y, _), pull = torch.func.vjp(outputs, {name: w[name] for name in sums}, x)[:2]
    dw, dx = pull((dy, seeds))
    for name in sums:
        sums[name].add_(dw[name])
    is_loss = y.ndim == 0
    return dx, y if is_loss else None


class Tape:
    """One micro-batch's way back through one unit."""

    def __init__(self, x: Tensor, given: _Given) -> None:
        self.x, self.given = x, given
        self.kept_bytes = 0
        self.statistics: Statistics = {}
        # (sums, dy, the statistics' gradients) -> dx. It adds the weights' gradients to the sums.
        self.backward: Callable[[Weights, Tensor, Statistics], Tensor]

    @property
    def tensors(self) -> list[Tensor]:
        """What a recompute starts from. Until then, their `data` may be taken away."""
        remembered = (self.given or {}).get("remembered", {})
        return [self.x, *(tensor for tensors in remembered.values() for tensor in tensors)]


class Runner:
    """`ragged` says that the micro-batches differ in shape, so that one compiled graph must serve them all.

    Their lengths are then best a `multiple` of what the model works in.
    """

    def __init__(self, compile: bool = False, ragged: bool = False, multiple: int = 8) -> None:
        self._compile, self._ragged, self._multiple = compile, ragged, multiple
        if compile:
            from engine import compiler  # Inductor takes seconds to import

            compiled = partial(torch.compile, fullgraph=True, dynamic=False, options=compiler.options())
            self._apply, self._apply_and_keep, self._pull_back = map(compiled, (_apply, _apply_and_keep, _pull_back))

    def forward(self, unit: Unit, w: Weights, *inputs: Tensor) -> Tensor:
        """For a forward that no backward follows."""
        return self._evaluate(unit, w, *inputs)[0]

    @torch.no_grad()
    def _evaluate(self, unit: Unit, w: Weights, *inputs: Tensor) -> tuple[Tensor, Statistics]:
        """With the side tensors that the unit gives."""
        w, given = self._with_loose_sides(unit, w, inputs[0]), self._given(unit, inputs[0])
        if self._compiles(unit):
            return self._apply(unit.template, w, given, *self._loosen(*inputs))[:2]
        return _apply(unit.template, w, given, *inputs)[:2]

    @torch.no_grad()
    def _decode(self, packing: quantised.Packing, operands: Weights) -> None:
        operands = {name: t.data for name, t in operands.items()}  # autograd must not take this for a change of weights
        if self._compile:
            self._apply(bound(quantised.decode, packing), operands, None)
        else:
            quantised.decode_in_bands(packing, operands)

    def backward(self, unit: Unit, w: Weights, sums: Weights, dy: Tensor, key: tuple, x: Tensor, *rest: Tensor) -> Any:
        """Forward and backward at once. Adds to `sums`, and returns x's gradient and the output if that is a loss."""
        w = self._with_loose_sides(unit, w, x)
        return self._replay(unit, w, self._given(unit, x, key), key, (x, *rest), sums, dy, {})

    def record(
        self,
        unit: Unit,
        w: Weights,
        x: Tensor,
        key: tuple,
        keep: bool,
        real: Tensor | None = None,
        roomy: bool = False,
        remembered: Remembered | None = None,
    ) -> tuple[Tensor, Tape]:
        """The output, and the way back, for which `w` must hold the same values again.

        `real`, `roomy` and `remembered` are what the template's notes start from.
        """
        compiled = self._compiles(unit)
        (x,) = self._loosen(x)
        w, given = self._with_loose_sides(unit, w, x), self._given(unit, x, key)
        if given is not None:
            given |= {"remembered": remembered or {}, "roomy": roomy and not keep}
            given["real"] = None if real is None else self._loosen(real)[0]
        tape = Tape(x, given)

        def run(apply: Callable[..., Any], w: Weights) -> tuple[Tensor, Statistics, Remembered]:
            reseed(x.device, *key)
            return apply(unit.template, w, given, x)

        if not x.is_floating_point() or (compiled and not keep):  # a look-up has no product to leave out
            with torch.no_grad():
                y, statistics, remembered = run(self._apply if compiled else _apply, w)
            tape.backward = lambda *gradients: self._replay(unit, w, given, key, (x,), *gradients)[0]
        else:
            leaves = self._with_loose_sides(unit, _leaves(w, ()), x)
            for name in (*unit.trained, *(name for name in unit.takes if w[name].is_floating_point())):
                leaves[name].requires_grad_()
            x.requires_grad_()
            with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
                if keep:
                    counting = _Counting(already_held=[x, *w.values()])
                    with counting:
                        y, statistics, remembered = run(self._apply_and_keep if compiled else _apply, leaves)
                    tape.kept_bytes = counting.total()
                else:
                    y, statistics, remembered = checkpoint(
                        partial(run, _apply, leaves), use_reentrant=False, preserve_rng_state=False
                    )
            tape.backward = _way_back(y, statistics, leaves, x)
        if given is not None:
            given["remembered"] = {name: tuple(self._loosen(*tensors)) for name, tensors in remembered.items()}
        tape.statistics = {name: value.detach() for name, value in statistics.items()}
        return y.detach(), tape

    def _given(self, unit: Unit, x: Tensor, key: tuple | None = None) -> _Given:
        """In training there is a `key`, which begins with the step and the unit."""
        if not takes_notes(unit.template):
            return None
        given: dict[str, Any] = {"takes": tuple(unit.takes), "seed": None}
        if key is not None:
            given["seed"] = torch.tensor(seed_of(*key[:2]))
        chunks, rest = divmod(x.size(1), self._multiple)
        if self._compiles(unit) and self._ragged and self._multiple > 8 and x.ndim == 3 and not rest:
            given["chunks"] = self._loosen(torch.empty(chunks, self._multiple, device=x.device))[0]
        return given

    def _with_loose_sides(self, unit: Unit, tensors: Weights, x: Tensor) -> Weights:
        """Those that are side tensors, or their gradients, change in shape as `x` does."""
        names = tensors.keys() & (unit.takes | unit.gives)
        return tensors | {name: self._loosen(tensors[name], leading=x.ndim - 1)[0] for name in names}

    def _compiles(self, unit: Unit) -> bool:
        return self._compile and unit.compilable

    def _replay(
        self,
        unit: Unit,
        w: Weights,
        given: _Given,
        key: tuple,
        inputs: tuple[Tensor, ...],
        sums: Weights,
        dy: Tensor,
        seeds: Statistics,
    ) -> tuple[Tensor, Tensor | None]:
        reseed(inputs[0].device, *key)
        dy, x, *rest = self._loosen(dy, *inputs)
        if self._compiles(unit):
            sums, seeds = self._with_loose_sides(unit, sums, x), self._with_loose_sides(unit, seeds, x)
            # Tracing backward on autograd's own thread would crash Dynamo, which finds no Python frame there.
            with torch.no_grad(), torch.autograd.set_multithreading_enabled(False):
                return self._pull_back(unit.template, w, given, sums, dy, seeds, x, *rest)
        leaves = _leaves(w, sums)
        with torch.enable_grad():
            y, statistics, _ = _apply(unit.template, leaves, given, x.requires_grad_(x.is_floating_point()), *rest)
        is_loss = y.ndim == 0
        return _way_back(y, statistics, leaves, x)(sums, dy, seeds), y.detach() if is_loss else None

    def _loosen(self, *tensors: Tensor, leading: int = 0) -> list[Tensor]:
        """Fresh tensors, as the compiler would specialise on a view's base. It is told that B and T will change."""
        fresh = [t.detach() for t in tensors]
        if self._compile and self._ragged:
            for t in fresh:
                before_the_width = t.ndim - 1 if t.is_floating_point() else t.ndim  # ids have no width
                for dim in range(min(2, leading or before_the_width)):
                    torch._dynamo.maybe_mark_dynamic(t, dim)
        return fresh


def _leaves(w: Weights, trained: Container[str]) -> Weights:
    """Each weight as a leaf of its own. Through `data`, autograd does not mind that the slot is filled again."""
    return {name: t.data.requires_grad_(name in trained) for name, t in w.items()}


class _Counting(saved_tensors_hooks):
    """Adds up the memory that autograd keeps."""

    def __init__(self, already_held: list[Tensor]) -> None:
        sizes = self._sizes = {t.untyped_storage()._cdata: 0 for t in already_held}

        def pack(tensor: Tensor) -> Tensor:
            sizes.setdefault(tensor.untyped_storage()._cdata, tensor.untyped_storage().nbytes())
            return tensor.detach()

        super().__init__(pack, lambda tensor: tensor)

    def total(self) -> int:
        return sum(self._sizes.values())


def _way_back(y: Tensor, statistics: Statistics, leaves: Weights, x: Tensor) -> Callable[..., Any]:
    """Backward through the graph that made `y`. It holds that graph, but not the outputs' memory."""
    outputs = {"": y, **statistics}  # a look-up in a frozen table has no gradient, but what it gives may have one
    ends = {name: get_gradient_edge(value) for name, value in outputs.items() if value.requires_grad}

    def collect(total: Tensor, leaf: Tensor) -> None:  # at once, so that one weight's gradient exists at a time
        total += leaf.grad  # type: ignore[arg-type]
        leaf.grad = None

    def backward(sums: Weights, dy: Tensor, seeds: Statistics) -> Tensor | None:
        for name, total in sums.items():
            leaves[name].register_post_accumulate_grad_hook(partial(collect, total))
        slopes = {name: slope for name, slope in {"": dy, **seeds}.items() if name in ends}
        with torch.autograd.set_multithreading_enabled(False):
            torch.autograd.backward([ends[name] for name in slopes], list(slopes.values()))
        return x.grad

    return backward
