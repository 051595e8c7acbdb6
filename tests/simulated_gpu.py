"""A stand-in for the engine's few CUDA calls, which reports what would go wrong on a real GPU.

Operations still run at once on the CPU, but each is logged as the work of a stream (if it touches device memory) or
of a thread, with a vector clock. Only what orders work on a GPU joins clocks: issuing to a stream, synchronising
with an event, a blocking copy, submitting a job and waiting for it. Two accesses to the same bytes, one a write,
that no chain of these orders are a race, whichever way the timing fell this time.
"""

import contextlib
import random
import threading
import time
import weakref
from concurrent.futures import Future
from types import SimpleNamespace
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from tracing import tensors_in

import cpu_adam
from engine.device import Device
from engine.ranks import Ranks

aten = torch.ops.aten
FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.full, torch.arange, torch.rand, torch.randn)


class Actor:
    def __init__(self, name):
        self.name, self.clock = name, {}

    def join(self, clock):
        for actor, tick in list(clock.items()):
            self.clock[actor] = max(self.clock.get(actor, 0), tick)

    def tick(self):
        self.clock[self] = self.clock.get(self, 0) + 1


class Memory:
    def __init__(self, stream=None):
        self.stream, self.accesses = stream, {}  # the stream that allocated it; None for host memory


class TwoRanks(Ranks):
    """The first of two ranks, whose twin always holds the same numbers. The collectives touch what real ones do."""

    def __init__(self):
        super().__init__()
        self.size = 2

    def gather(self, flat):
        flat.chunk(2)[1].copy_(self.shard(flat))

    def reduce(self, flat):
        return self.shard(flat).add_(flat.chunk(2)[1])

    def add_up(self, values):
        values.mul_(2)


class SimulatedGpu(Device):
    def __init__(self, dtype=torch.float32, ranks=None, delay_seed=None):
        super().__init__("cpu", dtype, ranks)
        self.faults, self.registered, self.values_fetched_by, self.watching = [], {}, set(), False
        self._memory, self._lock, self._local = weakref.WeakKeyDictionary(), threading.RLock(), threading.local()
        self._delay_seed, self._default, gpu = delay_seed, Actor("the default stream"), self

        class Event:
            def __init__(self, blocking=False, enable_timing=False):
                self.clock = {}  # never recorded: waiting does nothing

            def record(self):
                with gpu._lock:
                    self.clock, self.at = dict(gpu._issue().clock), time.perf_counter()

            def synchronize(self):
                gpu._here.thread.join(self.clock)

            def elapsed_time(self, later):
                return (later.at - self.at) * 1e3

        def register(address, size, flags):
            taken = any(a < address + size and address < a + n for a, n in self.registered.items())
            return 712 if taken else self.registered.__setitem__(address, size) or 0

        runtime = SimpleNamespace(cudaHostRegister=register)
        runtime.cudaHostUnregister = lambda address: 0 if self.registered.pop(address, None) else 713
        self.cuda = SimpleNamespace(Event=Event, cudart=lambda: runtime, set_device=lambda device: None)
        self.cuda.Stream = lambda priority: Actor(f"the stream of {self._here.thread.name}")
        self.cuda.set_stream = lambda stream: setattr(self._here, "stream", stream)
        self.cuda.synchronize = lambda: None  # only `close` calls it, after the watch

    @property
    def _here(self):
        if not hasattr(self._local, "thread"):
            name = threading.current_thread().name
            vars(self._local).update(thread=Actor(name), stream=self._default, on_host=False)
            self._local.random = random.Random(f"{self._delay_seed} {name}")
        return self._local

    def _issue(self):
        """The current stream, whose next work comes after all that this thread has seen finish."""
        self._here.stream.join(self._here.thread.clock)
        return self._here.stream

    def _dawdle(self, chance):
        if self._delay_seed is not None and self._here.random.random() < chance:
            time.sleep(self._here.random.random() * 0.004)

    def _of(self, tensor):
        return self._memory.setdefault(tensor.untyped_storage(), Memory())

    def access(self, actor, tensor, write, what):
        a = tensor.storage_offset() * tensor.itemsize
        b = a + (1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride()))) * tensor.itemsize
        with self._lock:
            accesses = self._of(tensor).accesses
            for (other, lo, hi, wrote), (tick, did) in list(accesses.items()):
                if (write or wrote) and lo < b and a < hi and actor.clock.get(other, 0) < tick:
                    self.faults.append(f"race: {what} on {actor.name} against {did} on {other.name}")
            actor.tick()
            accesses[actor, a, b, write] = actor.clock[actor], what

    def _freed(self, memory):
        """The allocator hands freed memory straight to the stream that allocated it."""
        with self._lock:
            for (other, *_), (tick, did) in list(memory.accesses.items()) if self.watching else ():
                if max(memory.stream.clock.get(other, 0), self._here.thread.clock.get(other, 0)) < tick:
                    self.faults.append(f"race: memory was freed during {did} on {other.name}")

    def _observe(self, op, args, kwargs, result):
        named = dict(zip((a.name for a in op._schema.arguments), args)) | kwargs
        written = [named.get(a.name) for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]
        inputs = [t for t in tensors_in(list(named.values())) if t.numel()]
        host = [t for t in inputs if not self._of(t).stream]
        on_device = len(host) < len(inputs) or not (inputs or self._here.on_host)
        blocks = op is aten._local_scalar_dense.default
        if on_device and blocks:
            self.values_fetched_by.add(self._here.thread.name)
        if on_device and host and op is aten.copy_.default:
            blocks, start = not named.get("non_blocking"), host[0].data_ptr()
            if not blocks and not any(a <= start <= a + n - host[0].nbytes for a, n in self.registered.items()):
                self.faults.append("an asynchronous copy from or to unpinned memory")
            if not blocks and (args[0].dtype != args[1].dtype or not all(t.is_contiguous() for t in args[:2])):
                self.faults.append("an asynchronous copy that converts or gathers")
        elif self.watching and on_device and any(t.ndim for t in host):
            self.faults.append(f"{op} mixes host and device tensors")
        actor = self._issue() if on_device else self._here.thread
        for t in inputs:
            self.access(actor, t, any(t is w for w in tensors_in(written)), str(op))
        for t in tensors_in(result):
            if on_device and t.untyped_storage() not in self._memory:
                self._memory[t.untyped_storage()] = memory = Memory(actor)
                weakref.finalize(t.untyped_storage(), self._freed, memory)
                self.access(actor, t, True, str(op))  # even `empty`: the memory's last owner may have work pending
        if on_device and blocks:
            self._here.thread.join(actor.clock)

    @contextlib.contextmanager
    def _observed(self):
        gpu = self

        class Operations(TorchDispatchMode):
            def __torch_dispatch__(self, op, types, args=(), kwargs=None):
                gpu._dawdle(0.5 if op is aten.copy_.default else 0.003)
                result = op(*args, **(kwargs or {}))
                if not op.is_view:
                    with gpu._lock:
                        gpu._observe(op, args, kwargs or {}, result)
                return result

        class Factories(TorchFunctionMode):  # below this level, a forgotten `device=` looks like any other
            def __torch_function__(self, function, types, args=(), kwargs=None):
                gpu._here.on_host = function in FACTORIES and "device" not in (kwargs or {})
                try:
                    return function(*args, **(kwargs or {}))
                finally:
                    gpu._here.on_host = False

        with Operations(), Factories():
            yield

    @contextlib.contextmanager
    def watch(self):
        real = cpu_adam.update

        def update(state, grad, *rest):  # the kernel goes past the dispatcher
            self.access(self._here.thread, grad, False, "Adam")
            self.access(self._here.thread, state.weight, True, "Adam")
            real(state, grad, *rest)

        with mock.patch.object(cpu_adam, "update", update), self._observed():
            self.watching = True
            try:
                yield
            finally:
                self.watching = False

    def lane(self, name):
        gpu, lane = self, super().lane(name)

        class Done(Future):
            def result(self, timeout=None):
                value, clock = self.job.result(timeout)
                gpu._here.thread.join(clock)
                return value

        def submit(job):
            submitted = dict(self._here.thread.clock)

            def run():
                self._here.thread.join(submitted)
                self._dawdle(0.5)
                with self._observed():
                    return job(), dict(self._here.thread.clock)

            (done := Done()).job = lane.submit(run)
            return done

        return SimpleNamespace(submit=submit, shutdown=lane.shutdown)
