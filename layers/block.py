"""Runs a block's template: whole, or a tile of tokens at a time when the sequence is long.

Only attention needs the whole sequence. So each tile runs the block as far as `notes.across` and stops there, attention
runs once, and each tile then runs the block again, with `across` handing it its slice of the result:

    pass 1, by tile     [norm, qkv] [norm, qkv] [norm, qkv]
    whole sequence      [            attention            ]
    pass 2, by tile     [rest, MLP] [rest, MLP] [rest, MLP]
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from common.errors import Refusal
from layers.architecture import RunOptions
from layers.notes import Mix, Notes
from layers.tiles import Cuts, tiled
from layers.unit import Template, Unit, Weights, bound

_MASK = "padding mask"  # it is cut into tiles beside the side tensors, under this name


def for_sequences(unit: Unit, options: RunOptions) -> Unit:
    """Gives the block's template its positions, its window and its tiles."""
    window = 0 if 0 < options.max_length <= unit.window else unit.window  # a window that sees everything is no window
    template = bound(_run, unit.template, window, options.tile, options.fla)
    return replace(unit, template=template, compilable=unit.compilable and not options.tile)


def _run(template: Template, window: int, tile: int, fla: bool, w: Weights, x: Tensor, notes: Notes) -> Tensor:
    notes.window = window
    if notes.positions is None:
        notes.positions = notes.bounds.positions if notes.bounds else torch.arange(x.size(1), device=x.device)[None]
    notes.tiled = tile > 0
    notes.fla = fla
    return _in_tiles(template, tile, w, x, notes) if tile else template(w, x, notes)


class _ReachedAcross(Exception):
    """A tile has come to work across the tokens that has not been done yet. It carries that work and its inputs."""


class _TileNotes(Notes):
    """Holds back what one tile notes or gives, until the sequence is whole again."""

    def __init__(self, mixed: Sequence[Tensor], window: int, **known: Any) -> None:
        super().__init__(**known)
        self.window = window
        self.noted: dict[str, Tensor] = {}
        self._mixed = list(mixed)

    def note(self, name: str, values: Tensor) -> None:
        if self.mask is not None:
            self.noted[name] = self.without_padding(values)

    def across(self, prepare: Callable[..., tuple[Tensor, ...]], mix: Mix, w: Weights, x: Tensor) -> Tensor:
        if self._mixed:
            return self._mixed.pop(0)
        raise _ReachedAcross(mix, prepare(w, x, self))


def _in_tiles(template: Template, tile: int, w: Weights, x: Tensor, notes: Notes) -> Tensor:
    window, seed, takes = notes.window, notes.seed, notes.takes  # the graph must not hold on to the notes themselves
    weights = {name: tensor for name, tensor in w.items() if name not in takes}
    per_token = {name: w[name] for name in takes}
    if notes.mask is not None:
        per_token[_MASK] = notes.mask
    names = list(per_token)
    cuts = Cuts(range(0, x.size(1), max(1, tile // x.size(0))), notes.visit_tiles)

    # A pass over the tiles returns the noted tensors, the given ones, and then `mix`'s inputs or the block's output.
    noted: list[str] = []
    given: list[str] = []
    mix: Mix | None = None

    def one_tile(weights: Weights, x: Tensor, positions: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
        nonlocal noted, given, mix
        sides = dict(zip(names, rest))
        mask = sides.pop(_MASK, None)
        tile_notes = _TileNotes(rest[len(names) :], window, mask=mask, seed=seed, takes=takes, positions=positions)
        mix = None
        try:
            outputs = (template(weights | sides, x, tile_notes),)
        except _ReachedAcross as reached:
            mix, outputs = reached.args
        if tile_notes.statistics:
            raise Refusal(f"a block in tiles cannot add up {min(tile_notes.statistics)} itself; pass it to notes.note")
        noted = list(tile_notes.noted)
        given = list(tile_notes.given)
        return *tile_notes.noted.values(), *tile_notes.given.values(), *outputs

    mixed: list[Tensor] = []
    while True:
        results = list(tiled(one_tile, cuts, weights, x, notes.positions, *per_token.values(), *mixed))
        for name in noted:
            notes.statistics[name] = results.pop(0).sum((0, 1))
        for name in given:
            notes.give(name, results.pop(0))
        if not mix:
            return results[0]
        mixed.append(mix(w, tuple(results), notes))
        del results
