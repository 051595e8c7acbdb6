"""Brings each unit's weights to the device just before it runs.

There are two slots, and the upload lane fills one while compute reads the other. A resident segment, which is frozen,
has a buffer of its own instead and is uploaded once. What is packed in MXFP4 or FP8 is then decoded into one more
slot. Compute does that itself, so that slot needs no wait.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future

from torch import Tensor

from engine.device import Device, wait
from engine.lanes import Lanes
from engine.placement import Placement
from engine.runner import Runner
from engine.state import HostState, Layout, States
from layers import quantised
from layers.unit import Unit, Weights


class WeightSlots:
    def __init__(
        self, units: list[Unit], states: States, device: Device, lanes: Lanes, runner: Runner, placement: Placement
    ) -> None:
        self._device = device
        self._lanes = lanes
        self._runner = runner
        self._segments = {unit.name: [states[segment.name] for segment in unit.segments()] for unit in units}
        self._resident = {name: _own_buffer(states[name], device, placement.in_place) for name in placement.resident}
        self._uploaded = set(placement.resident) if placement.in_place else set()

        largest = max(
            sum(state.nbytes for state in segments if state.unit.name not in self._resident)
            for segments in self._segments.values()
        )
        self._slots = [device.empty(largest // device.dtype.itemsize, device.dtype) for _ in range(2)]

        self._decoded_layouts = {name: Layout(state.unit.shapes) for name, state in states.items() if state.unit.packed}
        most_decoded = max((layout.size for layout in self._decoded_layouts.values()), default=0)
        self._decoded = device.empty(most_decoded, device.dtype)
        self._tables = {name: device.put(table) for name, table in quantised.TABLES.items() if most_decoded}

    def stream(self, units: list[Unit], order: Sequence[int], updates: dict[str, Future]) -> Iterator[Weights]:
        """Yields the units' weights in that order. While the caller computes with one, the next is being uploaded.

        Unit i always lands in slot i % 2, so the tensors that forward has seen are valid again in backward.
        """

        def upload(i: int) -> Future:
            return self._upload(units[i], i % 2, after=updates.get(units[i].name))

        arriving = upload(order[0])
        for i, following in zip(order, [*order[1:], None]):
            filled = arriving
            if following is not None:
                arriving = upload(following)
            wait(filled)  # a unit is computed only after its upload
            yield self._bind(units[i], i % 2)

    def _upload(self, unit: Unit, slot: int, after: Future | None) -> Future:
        device = self._device
        missing = {
            state: buffer for state, buffer in self._buffers(unit, slot) if state.unit.name not in self._uploaded
        }
        self._uploaded |= {state.unit.name for state in missing} & self._resident.keys()
        shards = [device.ranks.shard(buffer) for buffer in missing.values()]
        uploaded = self._lanes.move("upload", "weights", unit.name, shards, [state.weight for state in missing], after)

        def gather() -> None:
            wait(uploaded)  # this rank's shard is in the slot before the other ranks get it
            with device.span("network", "gather", unit.name):
                for buffer in missing.values():
                    device.ranks.gather(buffer)
                wait(device.mark())  # the others' shards are in it before this job counts as done

        return self._lanes.on_the_network(gather) if device.ranks.size > 1 else uploaded

    def _buffers(self, unit: Unit, slot: int) -> Iterator[tuple[HostState, Tensor]]:
        """Yields where each of the unit's segments lies on the device."""
        free = self._slots[slot]
        for state in self._segments[unit.name]:
            if state.unit.name in self._resident:
                yield state, self._resident[state.unit.name]
            else:
                n = state.nbytes // free.itemsize
                yield state, free[:n].view(state.weight.dtype)
                free = free[n:]

    def _bind(self, unit: Unit, slot: int) -> Weights:
        w: Weights = {}
        for state, buffer in self._buffers(unit, slot):
            stored = state.layout.bind(buffer)
            w |= self._decode(state.unit, stored) if state.unit.packed else stored
        return w

    def _decode(self, segment: Unit, stored: Weights) -> Weights:
        w = self._decoded_layouts[segment.name].bind(self._decoded)
        for name, packing in segment.packed.items():
            out, w[name] = packing.views(w[name])
            operands = packing.operands(stored[name + quantised.CODES], stored[name + quantised.SCALES], out)
            self._runner.decode(packing, operands | self._tables)
        return w


def _own_buffer(state: HostState, device: Device, in_place: bool) -> Tensor:
    return device.view_of(state.weight) if in_place else device.empty(state.layout.size, state.weight.dtype)
