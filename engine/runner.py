"""Runs one template forward, and later backward, compiled or not, with the same random numbers both times.

`Runner.forward` returns a tape, which goes backward in one of three ways:

    kept         autograd has kept the activations
    recomputed   eagerly, torch's activation checkpointing works them out again, and stops when it has them all
    replayed     compiled, one graph holds recompute and backward, and the compiler drops what only the output needed
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from common.fingerprint import seed_of
from layers import quantised
from layers.bounds import Bounds
from layers.notes import Notes, Remembered, Statistics
from layers.unit import Template, Unit, Weights, bound

_Outputs = tuple[Tensor, Statistics, Remembered]  # y, what the template has noted or given, and what it remembers
_NotesArguments = dict[str, Any]  # the notes are made inside the compiled graph, from these


def reseed(device: torch.device, *key: object) -> None:
    """Makes the next random numbers on `device` a function of `key` alone."""
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    generator.manual_seed(seed_of(*key))


def _apply(template: Template, w: Weights, arguments: _NotesArguments, *inputs: Tensor) -> _Outputs:
    notes = Notes(**arguments)
    y = template(w, *inputs, notes)
    return y, notes.statistics | notes.given, notes.remembered


def _apply_and_keep(template: Template, w: Weights, arguments: _NotesArguments, x: Tensor) -> _Outputs:
    """This is compiled apart from `_apply`, as it gets a backward graph of its own."""
    return _apply(template, w, arguments, x)


def _apply_and_pull_back(
    template: Template, w: Weights, arguments: _NotesArguments, sums: Weights, d_outputs: tuple, *inputs: Tensor
) -> tuple[Tensor, Tensor | None]:
    x, *targets = inputs
    dy, d_noted = d_outputs

    def outputs(trained: Weights, x: Tensor) -> Any:
        # Without these views, Dynamo tells a custom Function that vjp's own arguments need no gradient.
        views = {name: t.view_as(t) for name, t in trained.items()}
        y, noted, _ = _apply(template, {**w, **views}, arguments, x.view_as(x), *targets)
        return y, {name: noted[name] for name in d_noted}

    (y, _), pull_back = torch.func.vjp(outputs, {name: w[name] for name in sums}, x)[:2]
    dw, dx = pull_back((dy, d_noted))
    for name in sums:
        sums[name].add_(dw[name])
    return dx, y if targets else None  # only the head's output, the loss, is wanted


def _decode(decode: Callable[[Weights], Tensor], operands: Weights) -> None:
    decode(operands)


class Tape(NamedTuple):
    """Holds one micro-batch's way back through one unit. It is immutable, so its `backward` cannot hold on to it.

    `backward` comes from `_backward_through` if autograd has a graph, and is else `Runner._replay`.
    """

    unit: Unit
    w: Weights
    x: Tensor
    key: tuple
    arguments: _NotesArguments
    backward: Any = None  # takes the fp32 sums, dy and the gradients of what was noted; adds to the sums, returns dx
    noted: Statistics = {}
    kept_bytes: int = 0

    def run(self, apply: Callable[..., _Outputs], w: Weights) -> _Outputs:
        reseed(self.x.device, *self.key)
        return apply(self.unit.template, w, self.arguments, self.x)

    @property
    def tensors(self) -> list[Tensor]:
        """A recompute starts from these. Until then, their `data` may be taken away to the host."""
        return [self.x, *(tensor for tensors in self.arguments["remembered"].values() for tensor in tensors)]


class Runner:
    """With `dynamic_shapes`, one compiled graph serves micro-batches of any size."""

    def __init__(self, compile: bool = False, dynamic_shapes: bool = False) -> None:
        self.compile = compile
        self._dynamic = compile and dynamic_shapes
        if compile:
            from engine import compiler  # Inductor takes seconds to import

            compiled = partial(torch.compile, fullgraph=True, dynamic=False, options=compiler.options())
            self._compiled = {f: compiled(f) for f in (_apply, _apply_and_keep, _apply_and_pull_back, _decode)}

    def forward(
        self,
        unit: Unit,
        w: Weights,
        x: Tensor,
        key: tuple,
        keep: bool,
        mask: Tensor | None = None,
        cache_attention: bool = False,
        remembered: Remembered | None = None,
        bounds: Bounds | None = None,
    ) -> tuple[Tensor, Tape]:
        """Returns the output, and the way back, for which `w` must hold the same values again. `key` seeds dropout."""
        tape = self._blank_tape(unit, w, x, key, bounds)
        tape.arguments["mask"] = None if mask is None else self._fresh(mask)
        tape.arguments["cache_attention"] = cache_attention and not keep
        tape.arguments["remembered"] = remembered or {}

        if not x.is_floating_point():  # the embedding, whose look-up is all but free to repeat
            way = self._to_replay
        elif keep:
            way = self._to_keep
        else:
            way = self._to_replay if self._compiles(unit) else self._to_recompute
        (y, noted, remembered), tape = way(tape)

        tape.arguments["remembered"] = {name: tuple(map(self._fresh, tensors)) for name, tensors in remembered.items()}
        return y.detach(), tape._replace(noted={name: value.detach() for name, value in noted.items()})

    def _to_keep(self, tape: Tape) -> tuple[_Outputs, Tape]:
        leaves = self._leaves(tape, tape.unit.trained | tape.unit.takes)
        sizes = {t.untyped_storage()._cdata: 0 for t in (tape.x, *tape.w.values())}  # these are held in any case

        def count(saved: Tensor) -> Tensor:
            sizes.setdefault(saved.untyped_storage()._cdata, saved.untyped_storage().nbytes())
            return saved.detach()

        counting = saved_tensors_hooks(count, lambda saved: saved)
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False), counting:
            outputs = tape.run(self._pick(tape.unit, _apply_and_keep), leaves)
        backward = _backward_through(outputs, leaves, tape.x)
        return outputs, tape._replace(backward=backward, kept_bytes=sum(sizes.values()))

    def _to_recompute(self, tape: Tape) -> tuple[_Outputs, Tape]:
        leaves = self._leaves(tape, tape.unit.trained | tape.unit.takes)
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            outputs = checkpoint(partial(tape.run, _apply, leaves), use_reentrant=False, preserve_rng_state=False)
        return outputs, tape._replace(backward=_backward_through(outputs, leaves, tape.x))

    @torch.no_grad()
    def _to_replay(self, tape: Tape) -> tuple[_Outputs, Tape]:
        outputs = tape.run(self._pick(tape.unit, _apply), tape.w)
        return outputs, tape._replace(backward=lambda *gradients: self._replay(tape, *gradients)[0])

    def loss_and_backward(
        self, head: Unit, w: Weights, sums: Weights, dy: Tensor, key: tuple, x: Tensor, targets: Tensor
    ) -> Any:
        """Runs the head both ways at once. Adds to `sums`, and returns x's gradient and the loss."""
        return self._replay(self._blank_tape(head, w, x, key), sums, dy, {}, self._fresh(targets))

    def _replay(self, tape: Tape, sums: Weights, dy: Tensor, d_noted: Statistics, *targets: Tensor) -> tuple:
        unit = tape.unit
        x, dy = self._fresh(tape.x), self._fresh(dy)
        reseed(x.device, *tape.key)
        if self._compiles(unit):
            sums = self._with_fresh_sides(unit, sums, x)
            d_noted = self._with_fresh_sides(unit, d_noted, x)
            pull_back = self._compiled[_apply_and_pull_back]
            # Tracing backward on autograd's own thread would crash Dynamo, which finds no Python frame there.
            with torch.no_grad(), torch.autograd.set_multithreading_enabled(False):
                return pull_back(unit.template, tape.w, tape.arguments, sums, (dy, d_noted), x, *targets)
        leaves = self._leaves(tape._replace(x=x), trained=sums)
        with torch.enable_grad():
            outputs = _apply(unit.template, leaves, tape.arguments, x, *targets)
        return _backward_through(outputs, leaves, x)(sums, dy, d_noted), outputs[0].detach() if targets else None

    @torch.no_grad()
    def evaluate(
        self, unit: Unit, w: Weights, x: Tensor, *targets: Tensor, bounds: Bounds | None = None
    ) -> tuple[Tensor, Statistics]:
        """Runs a forward that no backward follows. Returns the output, and the side tensors that the unit gives."""
        tape = self._blank_tape(unit, w, x, (), bounds)
        apply = self._pick(unit, _apply)
        return apply(unit.template, tape.w, tape.arguments | {"seed": None}, tape.x, *map(self._fresh, targets))[:2]

    @torch.no_grad()
    def decode(self, packing: quantised.Packing, operands: Weights) -> None:
        operands = {name: t.data for name, t in operands.items()}  # autograd must not take this for a change of weights
        if self.compile:
            self._compiled[_decode](bound(quantised.decode, packing), operands)
        else:
            quantised.decode_in_bands(packing, operands)

    def _compiles(self, unit: Unit) -> bool:
        return self.compile and unit.compilable

    def _pick(self, unit: Unit, function: Callable[..., _Outputs]) -> Callable[..., _Outputs]:
        return self._compiled[function] if self._compiles(unit) else function

    def _blank_tape(self, unit: Unit, w: Weights, x: Tensor, key: tuple, bounds: Bounds | None = None) -> Tape:
        """Returns a tape with no `backward` yet. In training, the `key` begins with the step and the unit."""
        arguments: _NotesArguments = {"takes": tuple(unit.takes), "seed": torch.tensor(seed_of(*key[:2]))}
        arguments["bounds"] = bounds and Bounds(*map(self._fresh, bounds))
        return Tape(unit, self._with_fresh_sides(unit, w, x), self._fresh(x), key, arguments)

    def _leaves(self, tape: Tape, trained: Iterable[str]) -> Weights:
        """Makes each weight a leaf of its own, and marks the input and the `trained` ones as needing gradients."""
        # Through `data`, autograd does not mind that the slot is filled again.
        leaves = self._with_fresh_sides(tape.unit, {name: t.data for name, t in tape.w.items()}, tape.x)
        for leaf in (tape.x, *(leaves[name] for name in trained)):
            leaf.requires_grad_(leaf.is_floating_point())
        return leaves

    def _with_fresh_sides(self, unit: Unit, tensors: Weights, x: Tensor) -> Weights:
        """Side tensors, and their gradients, change in shape as `x` does."""
        names = tensors.keys() & (unit.takes | unit.gives)
        return tensors | {name: self._fresh(tensors[name], token_dims=x.ndim - 1) for name in names}

    def _fresh(self, tensor: Tensor, token_dims: int = 0) -> Tensor:
        """Detaches a tensor, as the compiler would specialise on a view's base. It may also mark B and T as dynamic."""
        tensor = tensor.detach()
        if self._dynamic:
            before_the_width = tensor.ndim - 1 if tensor.is_floating_point() else tensor.ndim  # ids have no width
            for dim in range(min(2, token_dims or before_the_width)):
                torch._dynamo.maybe_mark_dynamic(tensor, dim)
        return tensor


def _backward_through(outputs: _Outputs, leaves: Weights, x: Tensor) -> Callable[..., Any]:
    """Returns a tape's `backward`. That holds the graph that made the outputs, but not their memory."""
    y, noted, _ = outputs
    # A look-up in a frozen table has no gradient, but what the embedding gives may have one.
    edges = {name: get_gradient_edge(value) for name, value in {"": y, **noted}.items() if value.requires_grad}

    def add_to_sum(total: Tensor, leaf: Tensor) -> None:  # at once, so that one weight's gradient exists at a time
        if leaf.grad is not None:  # a tiled block has none for a weight that it does not use
            total += leaf.grad
        leaf.grad = None

    def backward(sums: Weights, dy: Tensor, d_noted: Statistics) -> Tensor | None:
        for name, total in sums.items():
            leaves[name].register_post_accumulate_grad_hook(partial(add_to_sum, total))
        gradients = {name: gradient for name, gradient in {"": dy, **d_noted}.items() if name in edges}
        with torch.autograd.set_multithreading_enabled(False):
            torch.autograd.backward([edges[name] for name in gradients], list(gradients.values()))
        return x.grad

    return backward
