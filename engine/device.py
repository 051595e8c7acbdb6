"""CUDA's streams, events and pinned memory, and the threads that the engine's lanes run on."""

import contextlib
import ctypes
import gc
import mmap
import os
import platform
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from common import host
from common.errors import Refusal
from engine.ranks import Ranks

# A forked child does not inherit the mappings of `host_empty`, and puts its own memory at their addresses. If it
# collected one that the parent had left as garbage, it would unmap that memory. So it collects only what it makes.
os.register_at_fork(after_in_child=gc.freeze)


class Span(NamedTuple):
    lane: str
    job: str
    unit: str
    start: float
    end: float


def wait(done: Any) -> None:
    """Blocks until a lane's future, or a mark on a stream, is done. A failed job's exception is raised here."""
    if isinstance(done, Future):
        done.result()
    elif done is not None:
        done.synchronize()


def host_empty(n: int, dtype: torch.dtype) -> Tensor:
    """Maps zeros, with no rounding up, on huge pages, and spread over the NUMA nodes of this process's cores."""
    memory = mmap.mmap(-1, n * dtype.itemsize, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    for advice in (mmap.MADV_DONTFORK, mmap.MADV_HUGEPAGE):
        with contextlib.suppress(OSError):  # a kernel may lack either
            memory.madvise(advice)
    tensor = torch.frombuffer(memory, dtype=dtype)
    mbind = {"x86_64": 237, "aarch64": 235}.get(platform.machine())  # the system call's number
    nodes = host.numa_nodes()
    if mbind and nodes:  # mode 3 interleaves; where a container forbids the call, pages go where first touched
        mask = (ctypes.c_ulong * 16)(*(sum(1 << node % 64 for node in nodes if node // 64 == i) for i in range(16)))
        address, size, mode, bits, flags = map(ctypes.c_ulong, (tensor.data_ptr(), len(memory), 3, 1024, 0))
        ctypes.CDLL(None).syscall(ctypes.c_long(mbind), address, size, mode, mask, bits, flags)
    return tensor


class Device:
    """The templates run here. On the CPU a mark is None, as work is done by the time it has been issued."""

    def __init__(self, name: str = "cpu", dtype: torch.dtype = torch.float32, ranks: Ranks | None = None) -> None:
        self.where = torch.device(name)
        self.dtype = dtype
        self.ranks = ranks or Ranks()
        self.cuda: Any = None
        self.spans: list[Span] | None = None  # set it to a list to have every job timed
        self._pinned: list[Tensor] = []
        self._timed: list[tuple[str, str, Any, Any]] = []
        if self.where.type == "cuda":
            index = self.ranks.local_rank if self.where.index is None else self.where.index
            self.where = torch.device("cuda", index)
            self.cuda = torch.cuda
            self.cuda.set_device(index)
            torch.backends.cuda.enable_math_sdp(False)  # fused attention or an error, never the quadratic kernel
            if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
                # Saved inputs outlive the activations around them, and would fragment segments of a fixed size.
                torch._C._accelerator_setAllocatorSettings("expandable_segments:True")

    def empty(self, shape: Any, dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.where)

    def put(self, tensor: Tensor) -> Tensor:
        """Copies a small host tensor to the device, by the time this returns."""
        return self.empty(tensor.shape, tensor.dtype).copy_(tensor)

    def pinned(self, n: int, dtype: torch.dtype) -> Tensor:
        """Allocates host memory for asynchronous copies. torch's own pinning would round up to a power of two."""
        tensor = host_empty(n, dtype)
        if self.cuda:
            size = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
            if code := int(self.cuda.cudart().cudaHostRegister(tensor.data_ptr(), size, 1)):
                raise Refusal(f"CUDA error {code} when pinning {size / 1e9:.2f} GB more host memory; is RAM short?")
            self._pinned.append(tensor)  # the mapping must outlive its registration
        return tensor

    def view_of(self, pinned: Tensor) -> Tensor:
        """Views pinned memory as a tensor of the device, for a device that shares the host's memory."""
        if not self.cuda:
            return pinned
        memory = {"shape": (pinned.nbytes,), "typestr": "|u1", "data": (pinned.data_ptr(), False), "version": 2}
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=memory)).view(pinned.dtype)

    def mark(self, timed: bool = False) -> Any:
        """Returns something to `wait` on for all the work that this thread has issued so far."""
        if not self.cuda:
            return None
        event = self.cuda.Event(blocking=True, enable_timing=timed)  # a waiter sleeps, and leaves its core to Adam
        event.record()
        return event

    def lane(self, name: str) -> Any:
        """Starts one worker thread, with a stream of its own."""

        def enter() -> None:
            torch.get_num_threads()  # torch sets a thread up at its first use, which would undo the next line
            if name != "adam":
                torch.set_num_threads(1)  # a second OpenMP team would make compute's sleep between operations
            if self.cuda:
                self.cuda.set_device(self.where)
                self.cuda.set_stream(self.cuda.Stream(priority=-1))  # its small kernels go ahead of the big ones

        threads = torch.get_num_threads()
        lane = ThreadPoolExecutor(1, name)
        lane.submit(enter).result()
        torch.set_num_threads(threads)  # the lane's call has changed the default for new threads too
        return lane

    @contextlib.contextmanager
    def span(self, lane: str, job: str, unit: str) -> Iterator[None]:
        """Times a job. Compute on CUDA is only issued here, so it is timed by events, which `timeline` reads."""
        spans = self.spans
        on_stream = self.cuda and lane == "compute"
        clock: Callable[[], Any] = partial(self.mark, timed=True) if on_stream else time.perf_counter
        start = clock() if spans is not None else None
        yield
        if spans is not None and on_stream:
            self._timed.append((job, unit, start, clock()))
        elif spans is not None:
            spans.append(Span(lane, job, unit, start, clock()))  # type: ignore[arg-type]

    def timeline(self) -> list[Span]:
        """Stops timing, and returns the spans."""
        spans = list(self.spans or ())
        self.spans = None
        if self._timed:
            last = self.mark(timed=True)
            last.synchronize()
            now = time.perf_counter()
            for job, unit, *events in self._timed:
                spans.append(Span("compute", job, unit, *(now - e.elapsed_time(last) / 1e3 for e in events)))
            self._timed.clear()
        return spans

    def unpin(self, tensor: Tensor) -> None:
        """Releases a tensor from `pinned`, which no copy may be using."""
        if self.cuda:
            if code := int(self.cuda.cudart().cudaHostUnregister(tensor.data_ptr())):
                raise RuntimeError(f"CUDA error {code} when unpinning host memory")
            self._pinned = [other for other in self._pinned if other is not tensor]

    def close(self) -> None:
        if self.cuda and self._pinned:
            self.cuda.synchronize()
            for tensor in self._pinned:
                self.unpin(tensor)
