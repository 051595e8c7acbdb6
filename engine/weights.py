"""Where a unit's weights lie on the device while it runs.

    passing    in one of two slots, which the upload lane fills in turn
    staying    frozen, in a home of their own that is filled once; or in the host's memory, if that is the device's too

Either way, what is packed is then decoded into one more slot. Compute does that itself, so the slot needs no wait.
"""

from collections.abc import Collection

from torch import Tensor

from engine.device import Device
from engine.runner import Runner
from engine.state import HostState, Layout, States
from layers import quantised
from layers.unit import Unit, Weights


class Slots:
    def __init__(
        self, units: list[Unit], states: States, device: Device, runner: Runner, stay: Collection[str], in_place: bool
    ) -> None:
        self._runner = runner
        self._parts = {unit.name: {part.name: states[part.name] for part in unit.parts()} for unit in units}
        self._homes = {name: _home(states[name], device, in_place) for name in stay}
        self._unfilled = set() if in_place else set(stay)

        passing = [[s for name, s in parts.items() if name not in stay] for parts in self._parts.values()]
        largest = max(sum(map(_nbytes, parts)) for parts in passing)
        self._slots = [device.empty(largest // device.dtype.itemsize, device.dtype) for _ in range(2)]

        self._layouts = {name: Layout(state.unit.shapes) for name, state in states.items() if state.unit.packed}
        self._decoded = device.empty(max((it.size for it in self._layouts.values()), default=0), device.dtype)
        self._tables = {name: device.put(table) for name, table in quantised.TABLES.items() if self._layouts}

    def to_fill(self, unit: Unit, slot: int) -> list[tuple[HostState, Tensor]]:
        """The parts that must go up for this visit, each with its place."""
        places = self._places(unit, slot)
        wanted = [name for name in places if name not in self._homes or name in self._unfilled]
        self._unfilled -= places.keys()
        return [(self._parts[unit.name][name], places[name]) for name in wanted]

    def weights(self, unit: Unit, slot: int) -> Weights:
        """Once the places are filled. Each visit finds each tensor at the same address."""
        w: Weights = {}
        for name, place in self._places(unit, slot).items():
            state = self._parts[unit.name][name]
            held = state.layout.bind(place)
            w |= self._decode(state.unit, held) if state.unit.packed else held
        return w

    def _places(self, unit: Unit, slot: int) -> dict[str, Tensor]:
        free, places = self._slots[slot], {}
        for name, state in self._parts[unit.name].items():
            if name in self._homes:
                places[name] = self._homes[name]
            else:
                n = _nbytes(state) // free.itemsize
                places[name], free = free[:n].view(state.weight.dtype), free[n:]
        return places

    def _decode(self, part: Unit, held: Weights) -> Weights:
        w = self._layouts[part.name].bind(self._decoded)
        for name, packing in part.packed.items():
            out, w[name] = packing.arranged(w[name])
            operands = packing.operands(held[name + quantised.CODES], held[name + quantised.SCALES], out)
            self._runner._decode(packing, operands | self._tables)
        return w


def _nbytes(state: HostState) -> int:
    return state.layout.size * state.weight.itemsize


def _home(state: HostState, device: Device, in_place: bool) -> Tensor:
    return device._view_of(state.weight) if in_place else device.empty(state.layout.size, state.weight.dtype)
