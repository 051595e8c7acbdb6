"""Counts the FLOP, the bytes and the launches of the operations that run on tensors without storage."""

import traceback
import weakref
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from common.errors import Refusal
from layers.attention import attend
from layers.bounds import CHUNK, bounds_of, most_sequences
from layers.costs import Load
from layers.fusion import Fusion, Usage

_MATMULS = {"mm", "bmm", "addmm", "baddbmm", "grouped_mm", "grouped_mm_dw"}
_LAUNCHES_A_CHUNK = 4  # each loop of layers/delta.py launches this many kernels for a chunk
_PASSES_A_LOOP = 7  # such a loop goes over the whole state about this many times
_FLASH_ROWS = 128  # flash's fp32 sum of dq has this many more rows for each packed sequence
_FLA_BYTES = {"fla": 52, "fla_backward": 170}  # of traffic for an element of v, going by others' timings on an H200
_layouts: dict[tuple, tuple] = {}


class FusedAttention(TorchFunctionMode):
    """Without a device, torch would choose attention that is quadratic in memory."""

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if function is F.scaled_dot_product_attention and (kwargs or {}).get("is_causal"):
            q, k, v = (t.transpose(1, 2) for t in args[:3])
            return attend(q, k, v, window=q.size(1)).view(q.shape).transpose(1, 2)
        return function(*args, **(kwargs or {}))


def template_line(frames: traceback.StackSummary) -> str:
    """Finds the innermost line that is neither torch's nor part of the measuring."""
    elsewhere = (str(Path(torch.__file__).parent), __file__, str(Path(__file__).with_name("measure.py")))
    own = [frame for frame in frames if not frame.filename.startswith(elsewhere)]
    return f"{Path(own[-1].filename).name}:{own[-1].lineno}: {own[-1].line}" if own else "its backward"


def layout_of(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [layout_of(item) for item in value]
    return (value.shape, value.stride(), value.dtype, value.is_meta) if isinstance(value, Tensor) else value


def cached_call(op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """torch is slow to work out a result's shape, and the same operations come again and again."""
    if op.is_view or op._schema.is_mutable:
        return op(*args, **kwargs)
    key = op, repr((layout_of(args), kwargs))
    if key in _layouts:
        shape, strides, dtype, _ = _layouts[key]
        return torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    result = op(*args, **kwargs)
    if isinstance(result, Tensor) and result.is_meta and "view" not in op.__name__:
        _layouts[key] = layout_of(result)
    return result


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []


class Meter(TorchDispatchMode):
    """Counts an eager run exactly, and passes each operation on to the estimate for a compiled one."""

    def __init__(self, inputs: dict[str, Tensor], load: Load) -> None:
        super().__init__()
        self.flop: defaultdict[str, float] = defaultdict(float)  # of matmul, expert, attention and repeated work
        self.launches = 0
        self.eager = Usage()
        self.fusion = Fusion(inputs.values())
        self.in_backward = False
        self._load = load
        self._sequences = most_sequences(load.tokens) if load.packed else 0
        self.bounds = bounds_of([load.tokens], torch.device("meta")) if load.packed else None
        self._inputs = {tensor.untyped_storage(): name for name, tensor in inputs.items()}
        self._seen = weakref.WeakSet(self._inputs)
        self._times = 1.0  # how many tiles the one at hand stands for

    @property
    def gemm_flop(self) -> float:
        return self.flop["matmul"] + self.flop["expert"]

    def two_tiles(self, starts: range) -> Iterator[int]:
        """Visits the first tile, and then the second, which stands for all that follow."""
        yield starts[0]
        self._times = starts.stop / starts.step - 1
        yield from starts[1:2]
        self._times = 1

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        written = _tensors(kwargs.get("out", args[0])) if op._schema.is_mutable else []
        for tensor in written:
            if changed := self._inputs.get(tensor.untyped_storage()):
                line = template_line(traceback.extract_stack())
                raise Refusal(f"a template changes {changed} in place, at {line}; backward needs it as it was")
        inputs = _tensors(args)
        self._seen.update(tensor.untyped_storage() for tensor in inputs)
        result = cached_call(op, args, kwargs)
        new = [tensor for tensor in _tensors(result) if tensor.untyped_storage() not in self._seen]
        moved = sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in (*inputs, *new))

        if name in _MATMULS or op.namespace != "aten":  # these are kernels of their own, which the compiler cannot fuse
            flop_before = self.gemm_flop
            self.fusion.materialise(inputs, self._times)
            self._count_kernel(name, args, moved)
            self.fusion.add_kernel(new, self.gemm_flop - flop_before)
        else:
            if (new or written) and "empty" not in name:
                self.eager.traffic += self._times * moved
            self.fusion.add_pointwise(name, inputs, new, self._times)
        for storage in (tensor.untyped_storage() for tensor in new):
            self._seen.add(storage)
            self.eager.hold(storage.nbytes(), owner=storage)
        return result

    def _count_kernel(self, name: str, args: tuple, moved: int) -> None:
        if name in _MATMULS:
            a, b = args[1:3] if "add" in name else args[:2]
            kind = "expert" if name.startswith("grouped") else "matmul"
            is_recompute = self.in_backward and torch.is_grad_enabled()
            self.flop["repeated" if is_recompute else kind] += self._times * 2 * a.numel() * b.size(-1)
        if name == "attention":  # it goes by the load's own length, which the sequences here only come near
            q, window = args[0], args[3]
            length = self._load.length
            reach = min(window, length) if 0 < window < q.size(1) else length
            pairs = self._load.tokens * reach * (1 - reach / length / 2)
            self.flop["attention"] += 4 * q.size(2) * q.size(3) * pairs
        elif name == "attention_backward":  # flash sums dq in fp32, and has a dk and a dv for every query head
            dy = args[0]
            more_rows = _FLASH_ROWS * self._sequences * dy.size(2) * dy.size(3)
            self._count_workspace((4 + 3 * dy.itemsize) * dy.numel() + 4 * more_rows)
        elif name in _FLA_BYTES:  # it holds each chunk's state and five tensors like v, and twice that in backward
            _, k, v, *_ = args if name == "fla" else args[0]
            chunks = v.size(0) * -(-v.size(1) // CHUNK) + self._sequences
            held = v.itemsize * (chunks * v.size(2) * k.size(3) * v.size(3) + 5 * v.numel())
            self._count_workspace(held if name == "fla" else 2 * held, _FLA_BYTES[name] * v.numel())
        elif name not in _MATMULS or "bmm" in name:  # these are too small to hide their memory traffic
            if name.startswith("delta_scan"):
                self.launches += _LAUNCHES_A_CHUNK * args[-1]
                moved *= _PASSES_A_LOOP
            self._count_workspace(0, moved)

    def _count_workspace(self, held: int, moved: int = 0) -> None:
        for usage in (self.eager, self.fusion.usage):
            usage.hold_briefly(held)
            usage.traffic += self._times * moved
