"""Makes a GPT's parts into the templates that the engine runs. In a long row, a block runs a tile at a time."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from common.errors import Refusal
from layers import costs
from layers.measure import Measured
from layers.notes import Notes
from layers.tiles import tiled
from layers.unit import Side, Unit, Weights, costs_of


def embedding(c: Any, w: Weights, tokens: Tensor, notes: Notes | None = None) -> Tensor:
    return c.embed(w, tokens, notes or Notes())


def head(c: Any, w: Weights, x: Tensor, targets: Tensor, notes: Notes | None = None) -> Tensor:
    return c.loss(w, x, targets, notes or Notes())


def block(c: Any, window: int, kind: object, w: Weights, x: Tensor, notes: Notes | None = None) -> Tensor:
    """Blocks of one `kind` share a compiled graph."""
    notes = notes or Notes()
    notes.window, notes.positions = window, torch.arange(x.size(1), device=x.device)[None]
    return _in_tiles(c, w, x, notes) if c.tile else c.forward(w, x, notes)


class _Reached(Exception):
    """A tile has come to work across the tokens that has not been done yet."""


class _TileNotes(Notes):
    """For one tile. What it notes or gives is put aside, until the row is whole again."""

    def __init__(self, mixed: Sequence[Tensor], window: int, **known: Any) -> None:
        super().__init__(**known)
        self.window, self._mixed = window, list(mixed)
        self.aside: dict[tuple[str, str], Tensor] = {}

    def note(self, name: str, values: Tensor) -> None:
        if self.real is not None:
            self.aside["note", name] = self._masked(values)

    def give(self, name: str, values: Tensor) -> None:
        self.aside["give", name] = values

    def across(
        self, prepare: Callable[..., tuple[Tensor, ...]], mix: Callable[..., Tensor], w: Any, x: Tensor
    ) -> Tensor:
        if self._mixed:
            return self._mixed.pop(0)
        raise _Reached(mix, prepare(w, x, self))


def _in_tiles(c: Any, w: Weights, x: Tensor, notes: Notes) -> Tensor:
    """Each tile runs the block as far as `notes.across`, whose work is then done on the whole row.

    Then each tile runs the block again, and this time `across` gives it its part of that result.
    """
    window, seed, takes = notes.window, notes.seed, notes.takes  # the graph must not hold on to the notes themselves
    weights = {name: t for name, t in w.items() if name not in takes}
    by_token = {name: w[name] for name in takes} | ({} if notes.real is None else {"real tokens": notes.real})
    names, mixed = list(by_token), list[Tensor]()
    found: dict[str, Any] = {}

    def one_tile(weights: Weights, x: Tensor, positions: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
        ours = dict(zip(names, rest))
        real = ours.pop("real tokens", None)
        tile = _TileNotes(rest[len(names) :], window, real=real, seed=seed, takes=takes, positions=positions)
        try:
            found["mix"], outputs = None, (c.forward(weights | ours, x, tile),)
        except _Reached as reached:
            found["mix"], outputs = reached.args
        if tile.statistics:
            raise Refusal(f"a block in tiles cannot add up {min(tile.statistics)} itself; pass it to notes.note")
        found["aside"] = list(tile.aside)
        return *tile.aside.values(), *outputs

    while True:
        results = tiled(one_tile, c.tile, weights, x, notes.positions, *by_token.values(), *mixed)
        for (verb, name), values in zip(found["aside"], results):
            if verb == "note":
                notes.statistics[name] = values.sum((0, 1))
            else:
                notes.give(name, values)
        if not found["mix"]:
            return results[-1]
        mixed.append(found["mix"](w, results[len(found["aside"]) :], notes))
        del results


def checked(units: list[Unit], width: int) -> list[Unit]:
    """A model's units, with their costs measured unless they state them."""
    if units[-1].statistics or units[-1].penalties or units[-1].gives:
        raise Refusal("the head cannot have statistics, a penalty or tensors to give; add the term to `loss` itself")
    given: dict[str, Side] = {}
    for unit in units:
        if unit.penalties and not any(other.statistics for other in units):
            raise Refusal(f"{unit.name} has a penalty, but no unit declares statistics for it")
        if twice := unit.gives.keys() & (given | unit.shapes) or unit.takes.keys() & unit.shapes:
            raise Refusal(f"the name of {unit.name}'s side tensor {min(twice)} is taken")
        given |= unit.gives
    roles = ["embedding", *["block"] * (len(units) - 2), "head"]
    unstated = [isinstance(unit.costs, Measured) or unit.costs is Unit.costs for unit in units]
    return [replace(u, costs=Measured(u, role, width)) if it else u for u, role, it in zip(units, roles, unstated)]


def flops(units: list[Unit], length: int = 64) -> tuple[int, int]:
    row = sum(costs_of(units, costs.Load(length, length)), costs.Costs())
    return round((row.model_flop - 3 * row.attention) / length), round(6 * row.attention / length**2)
