"""train.py under observation, on the null GPU:  probe.py FIGURES.json [train.py's words]

The host state is never touched, so any size runs here: it is mapped without a reservation, and filling it and Adam
are left out. All that the device sees is real.
"""

import contextlib
import json
import mmap
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import torch
from null_gpu import counter
from torch._inductor import config
from torch.utils._python_dispatch import TorchDispatchMode

sys.path.insert(0, str(Path(__file__).parents[1]))
sys.path.insert(0, str(Path(__file__).parents[2]))

from tracing import tensor_bytes, tensors_in

import cpu_adam
import stream
import train
from engine import runner, state
from engine.activations import SavedActivations
from engine.device import Device
from engine.state import Layout
from layers import delta, fla
from layers.costs import Load
from layers.measure import unit_costs
from plan import speed
from runs import start
from runs.health import Health
from zoo.bridge import check as bridge_check

MAP_NORESERVE = 0x4000
SWITCHES = {"--count-bytes", "--dynamo-only", "--without-fla"} & set(sys.argv)  # the second leaves Inductor out
figures = {"steps": [], "kernels": [], "inlined_rotation": False, "masks_in_a_sum": 0}
inside = {"forward": {}, "backward": {}}
layer_syncs, graphs = Counter(), Counter()
at_first_layer = {}  # the counts when a step's first layer began, by which time its tokens are on the device
COUNTERS = ("launches", "matrix_flop", "attention_calls", "attention_graphs", "device_syncs")
COUNTERS += ("syncs", "pageable_here", "pageable_copies")


def graphs_so_far():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def counts():
    return {name: counter(name) for name in COUNTERS} | {"graphs": graphs_so_far()}


@contextlib.contextmanager
def span(self, lane, job, unit):
    """Counts the waits of the compute thread inside a layer. Compiling waits too, as it times its kernels."""
    if lane == "compute" and not at_first_layer:
        at_first_layer.update(counts())
    before = counter("syncs")
    yield
    if lane == "compute":
        layer_syncs[f"{job} {unit}"] += counter("syncs") - before


def noting_memory(when, method):
    """The most that the device holds as that method ends. No layer is at work then, so the plan has no slack."""

    def noted(*args, **options):
        result = method(*args, **options)
        figures[when] = max(figures.get(when, 0), torch.cuda.memory_allocated())
        return result

    return noted


def drained(step):
    def whole_step(engine, batches, *args, **options):
        if any(len(batch.x) == 1 and not batch.packed for batch in batches):
            figures.setdefault("first step with a lone sequence", len(figures["steps"]))
        result = step(engine, batches, *args, **options)
        engine.drain()
        return result

    return whole_step


def counting_graphs(compile):
    """torch.compile, counting the graphs of each template in each of the runner's functions."""

    def counted(function, **options):
        if "--dynamo-only" in SWITCHES:
            options |= {"backend": "eager", "options": None}
        compiled = compile(function, **options)

        def call(template, *args):
            before = graphs_so_far()
            result = compiled(template, *args)
            graphs[f"{function.__name__} {template.func.__name__} {id(template)}"] += graphs_so_far() - before
            return result

        return call

    return counted


def note_kernels(nodes):
    """The bytes that each of a graph's own kernels reads and writes. Small batched matmuls count as such."""
    own = [node for node in nodes if not node.is_extern()]
    batched = [node for node in nodes if node.is_extern() and "bmm" in str(node.node.python_kernel_name)]
    figures["kernels"].append([node.get_read_write_buffers_sizes() for node in own + batched])
    for node in own:
        operations = {str(origin.target) for part in node.get_nodes() for origin in part.node.get_origins()}
        figures["inlined_rotation"] |= "aten.cos.default" in operations
        figures["masks_in_a_sum"] += {"aten.where.self", "aten.copy_.default", "aten.cat.default"} <= operations
    return nodes


class Traffic(TorchDispatchMode):
    """The bytes that eager operations read and write."""

    total = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if not op.is_view and "empty" not in str(op):
            read = args[1:] if op is torch.ops.aten.copy_.default else args
            self.total += sum(t.nbytes for t in tensors_in([read, result]))
        return result


def count_inside(operator, function, direction):
    """The compiler does not see into the delta net's loops. Each is counted once."""

    def counted(*args):
        with Traffic() as traffic:
            result = function(*args)
        inside[direction][function] = traffic.total
        return result

    operator.register_kernel("cuda", counted)


def watched(train_step):
    def step(*args):
        layer_syncs.clear()
        at_first_layer.clear()
        before = counts()
        row = train_step(*args)
        after = counts()
        taken = {name: after[name] - before[name] for name in after}
        puts = at_first_layer["pageable_here"] - before["pageable_here"]  # each is a copy of tokens, and waits once
        taken["pageable_copies"] -= puts
        taken["other_syncs"] = taken["syncs"] - puts - layer_syncs.total()
        figures["steps"].append(taken | {"syncs": +layer_syncs})
        return row

    return step


def noting_the_plan(open_engine):
    def opened(plan, threads):
        torch.cuda.reset_peak_memory_stats()  # a scoring pass has a plan of its own
        graphs.clear()  # and graphs of its own, which have no backward
        work, device = plan.work, plan.device
        figures.update(planned=tensor_bytes(plan), budget=sum(device))
        on_its_way_down = max(Layout(unit.trained).size for unit in work.units) * work.dtype.itemsize
        slots = device.weight_slots + device.frozen_weights + max(0, device.gradient_sums - on_its_way_down)
        figures["planned between steps"] = slots
        figures["planned between passes"] = slots + device.saved_inputs + 1.05 * plan.placement.keep_bytes
        figures["charged for decoding"] = speed._decoding_bytes(work.units[1])
        block = unit_costs(work.units[1], Load(work.batch_size * work.block_size, work.block_size, compiled=True))
        figures["charged"] = [block.forward_traffic, block.backward_traffic]
        figures["charged_launches"] = block.forward_launches + block.backward_launches
        return open_engine(plan, threads)

    return opened


def main(output, *words):
    with contextlib.ExitStack() as stack:
        for owner, name, stand_in in [
            (mmap, "MAP_PRIVATE", mmap.MAP_PRIVATE | MAP_NORESERVE),
            (state, "initialise", lambda *_: None),
            (bridge_check.Check, "run", lambda *_: None),  # it is the CPU's work
            (cpu_adam, "update", lambda *_: None),
            (Device, "span", span),
            (Health, "fault", lambda *_, **__: None),
            (SavedActivations, "turn_around", noting_memory("between passes", SavedActivations.turn_around)),
            (stream.Engine, "step", noting_memory("between steps", drained(stream.Engine.step))),
            (runner.torch, "compile", counting_graphs(torch.compile)),
            (train, "train_step", watched(train.train_step)),
            (start, "open_engine", noting_the_plan(start.open_engine)),
        ]:
            stack.enter_context(mock.patch.object(owner, name, stand_in))
        if "--without-fla" in SWITCHES:
            stack.enter_context(mock.patch.object(fla, "obstacle", lambda *_: "it is left out"))
        if "--count-bytes" in SWITCHES:  # a cached graph is never scheduled
            stack.enter_context(config.patch(_post_fusion_custom_pass=note_kernels, force_disable_caches=True))
            count_inside(delta._inverse, delta._solve, "forward")
            count_inside(delta._scan, delta._loop, "forward")
            count_inside(delta._scan_back, delta._loop_back, "backward")
        train.main([word for word in words if word not in SWITCHES])
    figures["graphs"] = graphs
    figures["in_operators"] = {direction: sum(counts.values()) for direction, counts in inside.items()}
    figures["peak"] = torch.cuda.max_memory_allocated()
    figures["reserved"] = torch.cuda.max_memory_reserved()
    figures["widest_batched_product"] = counter("widest_batched_product")
    Path(output).write_text(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
