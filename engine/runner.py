"""Runs one template forward, and later backward, compiled or not, with the same random numbers both times.

`Runner.forward` returns a tape, which goes backward in one of three ways:

    kept         autograd has kept the activations
    recomputed   eagerly, torch's activation checkpointing works them out again, and stops when it has them all
    replayed     compiled, one graph holds recompute and backward, and the compiler drops what only the output needed
"""

from collections.abc import Callable, Container
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from common.fingerprint import seed_of
from layers import quantised
from layers.notes import Notes, Remembered, Statistics
from layers.unit import Template, Unit, Weights, bound

_Outputs = tuple[Tensor, Statistics, Remembered]  # y, what the template has noted or given, and what it remembers
_NotesArguments = dict[str, Any]  # the notes are made inside the compiled graph, from these


def reseed(device: torch.device, *key: object) -> None:
    """Makes the next random numbers on `device` a function of `key` alone."""
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    generator.manual_seed(seed_of(*key))


def _apply(template: Template, w: Weights, arguments: _NotesArguments, *inputs: Tensor) -> _Outputs:
    arguments = dict(arguments)
    if "chunks" in arguments:  # T as a multiple of a symbol compiles far faster than a T that is merely divisible
        torch._check(inputs[0].size(1) == arguments.pop("chunks").numel())
    notes = Notes(**arguments)
    y = template(w, *inputs, notes)
    return y, notes.statistics | notes.given, notes.remembered


def _apply_and_keep(template: Template, w: Weights, arguments: _NotesArguments, x: Tensor) -> _Outputs:
    """This is compiled apart from `_apply`, as it gets a backward graph of its own."""
    return _apply(template, w, arguments, x)


def _apply_and_pull_back(
    template: Template,
    w: Weights,
    arguments: _NotesArguments,
    sums: Weights,
    dy: Tensor,
    d_noted: Statistics,
    x: Tensor,
    *targets: Tensor,
) -> tuple[Tensor, Tensor | None]:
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


class Tape:
    """Holds one micro-batch's way back through one unit."""

    def __init__(self, unit: Unit, x: Tensor, key: tuple, arguments: _NotesArguments) -> None:
        self.unit, self.x, self.key, self.arguments = unit, x, key, arguments
        self.kept_bytes = 0
        self.noted: Statistics = {}
        # It takes the fp32 sums, dy and the gradients of what was noted. It adds to the sums, and returns dx.
        self.backward: Callable[[Weights, Tensor, Statistics], Tensor]

    @property
    def tensors(self) -> list[Tensor]:
        """A recompute starts from these. Until then, their `data` may be taken away to the host."""
        return [self.x, *(tensor for tensors in self.arguments["remembered"].values() for tensor in tensors)]


class Runner:
    """With `dynamic_shapes`, one compiled graph serves micro-batches of any size, padded to a `length_multiple`."""

    def __init__(self, compile: bool = False, dynamic_shapes: bool = False, length_multiple: int = 8) -> None:
        self.compile = compile
        self._dynamic = compile and dynamic_shapes
        self._length_multiple = length_multiple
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
    ) -> tuple[Tensor, Tape]:
        """Returns the output, and the way back, for which `w` must hold the same values again. `key` seeds dropout."""
        x = self._fresh(x)
        w = self._with_fresh_sides(unit, w, x)
        arguments = self._notes_arguments(unit, x, key)
        arguments["mask"] = None if mask is None else self._fresh(mask)
        arguments["cache_attention"] = cache_attention and not keep
        arguments["remembered"] = remembered or {}
        tape = Tape(unit, x, key, arguments)

        if not x.is_floating_point():  # the embedding, whose look-up is all but free to repeat
            y, noted, remembered = self._to_replay(tape, w)
        elif keep:
            y, noted, remembered = self._to_keep(tape, w)
        elif self._compiles(unit):
            y, noted, remembered = self._to_replay(tape, w)
        else:
            y, noted, remembered = self._to_recompute(tape, w)

        arguments["remembered"] = {name: tuple(map(self._fresh, tensors)) for name, tensors in remembered.items()}
        tape.noted = {name: value.detach() for name, value in noted.items()}
        return y.detach(), tape

    def _to_keep(self, tape: Tape, w: Weights) -> _Outputs:
        leaves = self._trainable(tape, w)
        counter = _SavedBytes(already_held=[tape.x, *w.values()])
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False), counter:
            reseed(tape.x.device, *tape.key)
            outputs = self._pick(tape.unit, _apply_and_keep)(tape.unit.template, leaves, tape.arguments, tape.x)
        tape.kept_bytes = counter.total()
        tape.backward = _backward_through(outputs, leaves, tape.x)
        return outputs

    def _to_recompute(self, tape: Tape, w: Weights) -> _Outputs:
        unit, x, key, arguments = tape.unit, tape.x, tape.key, tape.arguments  # the graph must not hold on to the tape
        leaves = self._trainable(tape, w)

        def run() -> _Outputs:
            reseed(x.device, *key)
            return _apply(unit.template, leaves, arguments, x)

        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            outputs = checkpoint(run, use_reentrant=False, preserve_rng_state=False)
        tape.backward = _backward_through(outputs, leaves, x)
        return outputs

    @torch.no_grad()
    def _to_replay(self, tape: Tape, w: Weights) -> _Outputs:
        unit, x, key, arguments = tape.unit, tape.x, tape.key, tape.arguments  # a tape must not hold on to itself
        tape.backward = lambda *gradients: self._replay(unit, w, arguments, key, (x,), *gradients)[0]
        reseed(x.device, *key)
        return self._pick(unit, _apply)(unit.template, w, arguments, x)

    def loss_and_backward(
        self, head: Unit, w: Weights, sums: Weights, dy: Tensor, key: tuple, x: Tensor, targets: Tensor
    ) -> Any:
        """Runs the head both ways at once. Adds to `sums`, and returns x's gradient and the loss."""
        w = self._with_fresh_sides(head, w, x)
        return self._replay(head, w, self._notes_arguments(head, x, key), key, (x, targets), sums, dy, {})

    def _replay(
        self,
        unit: Unit,
        w: Weights,
        arguments: _NotesArguments,
        key: tuple,
        inputs: tuple[Tensor, ...],
        sums: Weights,
        dy: Tensor,
        d_noted: Statistics,
    ) -> tuple[Tensor, Tensor | None]:
        dy, x, *targets = map(self._fresh, (dy, *inputs))
        reseed(x.device, *key)
        if self._compiles(unit):
            sums = self._with_fresh_sides(unit, sums, x)
            d_noted = self._with_fresh_sides(unit, d_noted, x)
            # Tracing backward on autograd's own thread would crash Dynamo, which finds no Python frame there.
            with torch.no_grad(), torch.autograd.set_multithreading_enabled(False):
                return self._compiled[_apply_and_pull_back](unit.template, w, arguments, sums, dy, d_noted, x, *targets)
        leaves = _leaves(w, trained=sums)
        with torch.enable_grad():
            outputs = _apply(unit.template, leaves, arguments, x.requires_grad_(x.is_floating_point()), *targets)
        return _backward_through(outputs, leaves, x)(sums, dy, d_noted), outputs[0].detach() if targets else None

    @torch.no_grad()
    def evaluate(self, unit: Unit, w: Weights, *inputs: Tensor) -> tuple[Tensor, Statistics]:
        """Runs a forward that no backward follows. Returns the output, and the side tensors that the unit gives."""
        w = self._with_fresh_sides(unit, w, inputs[0])
        arguments = self._notes_arguments(unit, inputs[0])
        return self._pick(unit, _apply)(unit.template, w, arguments, *map(self._fresh, inputs))[:2]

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

    def _notes_arguments(self, unit: Unit, x: Tensor, key: tuple | None = None) -> _NotesArguments:
        """In training there is a `key`, which begins with the step and the unit."""
        arguments: _NotesArguments = {"takes": tuple(unit.takes)}
        arguments["seed"] = None if key is None else torch.tensor(seed_of(*key[:2]))
        chunks, rest = divmod(x.size(1), self._length_multiple)
        if self._dynamic and unit.compilable and self._length_multiple > 8 and x.ndim == 3 and not rest:
            arguments["chunks"] = self._fresh(torch.empty(chunks, self._length_multiple, device=x.device))
        return arguments

    def _trainable(self, tape: Tape, w: Weights) -> Weights:
        """Marks the input, the trained weights and the side tensors as needing gradients."""
        unit = tape.unit
        leaves = self._with_fresh_sides(unit, _leaves(w, trained=()), tape.x)
        for name in (*unit.trained, *unit.takes):
            leaves[name].requires_grad_(leaves[name].is_floating_point())
        tape.x.requires_grad_()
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


def _leaves(w: Weights, trained: Container[str]) -> Weights:
    """Makes each weight a leaf of its own. Through `data`, autograd does not mind that the slot is filled again."""
    return {name: t.data.requires_grad_(name in trained) for name, t in w.items()}


class _SavedBytes(saved_tensors_hooks):
    """Adds up the memory that autograd keeps."""

    def __init__(self, already_held: list[Tensor]) -> None:
        sizes = self._sizes = {t.untyped_storage()._cdata: 0 for t in already_held}

        def pack(tensor: Tensor) -> Tensor:
            sizes.setdefault(tensor.untyped_storage()._cdata, tensor.untyped_storage().nbytes())
            return tensor.detach()

        super().__init__(pack, lambda tensor: tensor)

    def total(self) -> int:
        return sum(self._sizes.values())


def _backward_through(outputs: _Outputs, leaves: Weights, x: Tensor) -> Callable[..., Any]:
    """Returns a tape's `backward`. That holds the graph that made the outputs, but not their memory."""
    y, noted, _ = outputs
    # A look-up in a frozen table has no gradient, but what the embedding gives may have one.
    edges = {name: get_gradient_edge(value) for name, value in {"": y, **noted}.items() if value.requires_grad}

    def add_to_sum(total: Tensor, leaf: Tensor) -> None:  # at once, so that one weight's gradient exists at a time
        total += leaf.grad  # type: ignore[arg-type]
        leaf.grad = None

    def backward(sums: Weights, dy: Tensor, d_noted: Statistics) -> Tensor | None:
        for name, total in sums.items():
            leaves[name].register_post_accumulate_grad_hook(partial(add_to_sum, total))
        gradients = {name: gradient for name, gradient in {"": dy, **d_noted}.items() if name in edges}
        with torch.autograd.set_multithreading_enabled(False):
            torch.autograd.backward([edges[name] for name in gradients], list(gradients.values()))
        return x.grad

    return backward
