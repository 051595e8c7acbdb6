"""A unit's costs, measured by running its template forward and backward on tensors without storage.

FLOP and eager memory are counted. For a compiled run the same pass gives estimates: element-wise results are taken to
exist only once a product needs them, and to be worked out again in backward, as the compiler would have it.
"""

import inspect
import traceback
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from common.errors import Refusal
from layers import tiles
from layers.attention import attend
from layers.costs import Costs, Load, pairs
from layers.notes import Notes
from layers.unit import Unit

# Each product's kind and FLOP. These and our own operators are kernels to themselves, and all else is taken to fuse.
_PRODUCTS: dict[str, Callable[..., tuple[str, int]]] = {
    **dict.fromkeys(("mm", "bmm"), lambda a, b: ("products", 2 * a.numel() * b.size(-1))),
    **dict.fromkeys(("addmm", "baddbmm"), lambda _, a, b: ("products", 2 * a.numel() * b.size(-1))),
    **dict.fromkeys(("product_by_rows", "product_by_groups"), lambda a, b, _: ("experts", 2 * a.numel() * b.size(-1))),
}
_MARGIN = 1.03  # for what the engine holds beside a template, such as its statistics' gradients
_FUSED_MARGIN, _LEAST_OF_EAGER = 1.5, 0.4  # for a compiled run's peak, as the compiler fuses less than it could
_SHARED_READS = 0.7  # of its traffic, what is left as neighbouring kernels merge
_measured: dict[tuple, Costs] = {}  # never on disk, where a fork would make them stale
_results: dict[tuple, tuple] = {}


@dataclass(frozen=True, eq=False)
class Measured:
    """Stands for `Unit.costs`."""

    unit: Unit
    role: str  # embedding, block or head
    width: int

    def __call__(self, load: Load) -> Costs:
        key = self.unit._kind, self.role, load
        if key not in _measured:
            try:
                with sdpa_kernel(SDPBackend.MATH), _FusedAttention(), torch.autograd.set_multithreading_enabled(False):
                    _measured[key] = _measure(self, load)
            except (RuntimeError, NotImplementedError) as error:
                line = _innermost(traceback.extract_tb(error.__traceback__))
                raise Refusal(
                    f"the costs of {self.unit.name} cannot be measured, at {line} ({str(error).splitlines()[0][:99]}). "
                    "A template that needs values, for .item() or a boolean mask, must state its own: "
                    "replace(unit, costs=lambda load: Costs(products=FLOP, saved=BYTES, scratch=BYTES))"
                ) from None
        return _measured[key]


def _innermost(frames: traceback.StackSummary) -> str:
    """The line that is neither torch's nor this file's."""
    ours = [f for f in frames if not f.filename.startswith((str(Path(torch.__file__).parent), __file__))]
    return f"{Path(ours[-1].filename).name}:{ours[-1].lineno}: {ours[-1].line}" if ours else "its backward"


class _FusedAttention(TorchFunctionMode):
    """Without a device, torch would choose attention that is quadratic in memory."""

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if function is F.scaled_dot_product_attention and (kwargs or {}).get("is_causal"):
            q, k, v = (t.transpose(1, 2) for t in args[:3])
            return attend(q, k, v, window=q.size(1)).view(q.shape).transpose(1, 2)
        return function(*args, **(kwargs or {}))


class _Value:
    """What one storage would be in a compiled run: a kernel's result, or something element-wise of such `roots`."""

    def __init__(self, nbytes: int, made_from: set["_Value"] | None = None, flop: float = 0) -> None:
        self.nbytes, self.flop = nbytes, flop
        self.exists = made_from is None  # in memory; until then, its `sources` are what would be read for it
        self.sources: set[_Value] = {it for one in made_from or () for it in ({one} if one.exists else one.sources)}
        self.roots: set[_Value] = {it for one in made_from or () for it in one.roots or {one}}


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, (list, tuple)):
        return [t for part in value for t in _tensors(part)]
    return [value] if isinstance(value, Tensor) else []


def _layout(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [_layout(part) for part in value]
    return (value.shape, value.stride(), value.dtype, value.is_meta) if isinstance(value, Tensor) else value


def _call(op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """torch is slow to work out a result's shape, and the same operations come again and again."""
    if op.is_view or op._schema.is_mutable:
        return op(*args, **kwargs)
    key = op, repr((_layout(args), kwargs))
    if key in _results:
        return torch.empty_strided(*_results[key][:2], dtype=_results[key][2], device="meta")
    result = op(*args, **kwargs)
    if isinstance(result, Tensor) and result.is_meta and "view" not in op.__name__:
        _results[key] = _layout(result)
    return result


class _Meter(TorchDispatchMode):
    def __init__(self, inputs: dict[str, Tensor], load: Load) -> None:
        super().__init__()
        self.work: defaultdict[str, float] = defaultdict(float)  # FLOP by kind, launches, and both kinds of traffic
        self.held, self.peak = {"eager": 0, "fused": 0}, {"eager": 0, "fused": 0}  # bytes
        self.in_backward = False
        self._times = 1.0  # how many tiles the one at hand stands for
        self._load = load
        self._values: weakref.WeakKeyDictionary[Any, _Value] = weakref.WeakKeyDictionary()
        self.inputs = {self.value_of(tensor): name for name, tensor in inputs.items()}

    @property
    def flop(self) -> float:
        return self.work["products"] + self.work["experts"]

    def two_tiles(self, starts: range) -> Iterator[int]:
        """The second stands for all that follow."""
        yield starts[0]
        self._times = starts.stop / starts.step - 1
        yield from starts[1:2]
        self._times = 1

    def value_of(self, tensor: Tensor) -> _Value:
        return self._values.setdefault(tensor.untyped_storage(), _Value(tensor.nbytes))

    def write_out(self, value: _Value) -> None:
        if not value.exists:
            self.work["fused"] += self._times * _SHARED_READS * sum(it.nbytes for it in (value, *value.sources))
            value.exists, value.sources = True, set()
            self._hold("fused", value.nbytes, value)

    def _hold(self, kind: str, nbytes: int, owner: object = None) -> None:
        """Until `owner` is gone."""
        self.held[kind] += nbytes
        self.peak[kind] = max(self.peak[kind], self.held[kind])
        if owner is not None:
            weakref.finalize(owner, self._hold, kind, -nbytes)

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        name, inputs = op.overloadpacket.__name__, _tensors(args)
        sources = {self.value_of(tensor) for tensor in inputs}
        written = _tensors((kwargs or {}).get("out", args[0])) if op._schema.is_mutable else []
        if changed := [self.inputs[value] for value in map(self.value_of, written) if value in self.inputs]:
            line = _innermost(traceback.extract_stack())
            raise Refusal(f"a template changes {changed[0]} in place, at {line}; backward needs it as it was")
        result = _call(op, args, kwargs or {})
        new = [tensor for tensor in _tensors(result) if tensor.untyped_storage() not in self._values]
        moved = sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in (*inputs, *new))
        is_kernel, flop = name in _PRODUCTS or op.namespace != "aten", self.flop
        if is_kernel:
            for source in sources:
                self.write_out(source)
            self._count_kernel(name, args, moved)
        elif (new or written) and "empty" not in name:
            self.work["eager"] += self._times * moved
        for tensor in new:
            storage = tensor.untyped_storage()
            value = self._values[storage] = _Value(storage.nbytes(), None if is_kernel else sources, self.flop - flop)
            self._hold("eager", value.nbytes, storage)
            if is_kernel:
                self._hold("fused", value.nbytes, value)
            elif 16 * tensor.numel() < max((t.numel() for t in inputs), default=0) and "embedding" not in name:
                self.write_out(value)  # a reduction's small result is kept, and not worked out again
                value.roots = set()
        return result

    def _count_kernel(self, name: str, args: tuple, moved: int) -> None:
        if name in _PRODUCTS:
            kind, flop = _PRODUCTS[name](*args)
            self.work["repeated" if self.in_backward and torch.is_grad_enabled() else kind] += self._times * flop
        if name == "attention":  # by the load's own length, which the rows here only come near
            q, window = args[0], args[3] * (args[3] < args[0].size(1))
            self.work["attention"] += 4 * q.size(2) * q.size(3) * pairs(self._load, window)
        elif name == "attention_backward":  # flash sums dq in fp32, and has a dk and a dv for every query head
            for kind in self.held:
                workspace = (4 + 3 * args[0].itemsize) * args[0].numel()
                self._hold(kind, workspace)
                self._hold(kind, -workspace)
        elif name not in _PRODUCTS or "bmm" in name:  # too small to hide their traffic
            is_loop = name.startswith("delta_scan")  # four kernels for each chunk of a row, all over the whole state
            self.work["launches"] += 4 * args[-1] if is_loop else 0
            for kind in self.held:
                self.work[kind] += self._times * moved * (7 if is_loop else 1)


def _inputs(unit: Unit, role: str, width: int, load: Load) -> tuple[dict[str, Tensor], list[Tensor]]:
    dtype, rows = torch.bfloat16 if load.itemsize == 2 else torch.float32, max(1, load.tokens // load.length)
    tokens = (load.tokens,) if role == "head" else (rows, -(-load.tokens // rows))

    def empty(shape: tuple[int, ...], its_dtype: torch.dtype = dtype, trained: bool = True) -> Tensor:
        return torch.empty(shape, dtype=its_dtype, device="meta", requires_grad=trained and its_dtype.is_floating_point)

    w = {name: empty(shape, trained=name not in unit.frozen) for name, shape in unit.shapes.items()}
    w |= {name: w[name].float() for name in unit.buffers}
    w |= {name: empty((*tokens, *side.shape), side.dtype or dtype) for name, side in unit.takes.items()}
    x, ids = empty((*tokens, width)), empty(tokens, torch.long)
    return w, {"embedding": [ids], "block": [x], "head": [x, ids]}[role]


def _forward(unit: Unit, w: dict[str, Tensor], xs: list[Tensor], meter: _Meter, roomy: bool) -> tuple[Tensor, int]:
    """The output, and the bytes that the notes remember."""
    real = torch.empty(xs[-1].shape[:2], dtype=torch.bool, device="meta")
    notes = Notes(real, roomy=roomy, seed=torch.tensor(0), takes=tuple(unit.takes))
    y = unit.template(w, *xs, **{"notes": notes} if "notes" in inspect.signature(unit.template).parameters else {})
    unit._check_notes({*notes.statistics, *notes.given})
    meter.write_out(meter.value_of(y))
    return y, sum(tensor.nbytes for tensors in notes.remembered.values() for tensor in tensors)


def _measure(measured: Measured, load: Load) -> Costs:
    unit = measured.unit
    w, xs = _inputs(unit, measured.role, measured.width, load)
    inputs = w | dict(zip(("its input", "the targets"), xs))
    with torch.no_grad(), _Meter(inputs, load) as alone, mock.patch.object(tiles, "_each", alone.two_tiles):
        y, remembered_if_roomy = _forward(unit, w, xs, alone, roomy=True)
    dy, both = torch.empty_like(y), _Meter(inputs, load)
    both.value_of(dy)
    needed: set[_Value] = set()  # what a compiled graph would keep
    flop_at_last_save = 0.0

    def pack(tensor: Tensor) -> Tensor:
        nonlocal flop_at_last_save
        flop_at_last_save = both.flop
        needed.update(both.value_of(tensor).roots or [both.value_of(tensor)])
        return tensor.detach()

    unused = set(unit.trained)

    def into_the_sums(name: str, leaf: Tensor) -> None:
        leaf.grad = None
        unused.discard(name)

    for name in unit.trained:
        w[name].register_post_accumulate_grad_hook(partial(into_the_sums, name))
    with torch.enable_grad(), both, mock.patch.object(tiles, "_each", both.two_tiles):
        with saved_tensors_hooks(pack, lambda tensor: tensor):
            y, remembered = _forward(unit, w, xs, both, roomy=False)
        last_product = max(alone.flop - flop_at_last_save, sum(it.flop for it in both.value_of(y).roots - needed))
        saved_compiled = sum(value.nbytes for value in needed - both.inputs.keys())
        ends = [get_gradient_edge(y)] if y.requires_grad else []
        needed.clear()
        del y
        saved, both.in_backward = both.held["eager"], True
        torch.autograd.backward(ends, [dy] * len(ends))
    if idle := sorted(name for name in unused if ".lora_" in name):
        raise Refusal(f"{unit.name} never uses the adapter {idle[0]}; `linear` and `Groups.project` apply adapters")

    compiled = load.compiled and unit.compilable
    kind, working = "fused" if compiled else "eager", float(both.peak["eager"])
    sizes = [w[name].nbytes for name in unit.trained] if compiled and measured.role == "block" else []
    if compiled:
        working = min(working, max(_FUSED_MARGIN * both.peak["fused"], _LEAST_OF_EAGER * working))
    saved, working = int(_MARGIN * saved), int(_MARGIN * working)
    return Costs(
        products=alone.work["products"],
        experts=alone.work["experts"],
        attention=alone.work["attention"],
        last_product=last_product,
        repeated=both.work["repeated"],
        spared=3 * alone.flop - both.flop,
        saved=saved,
        saved_compiled=saved_compiled if unit.compilable else saved,
        remembered=remembered,
        remembered_if_roomy=remembered_if_roomy - remembered,
        weight_gradients=sum(sizes) - max(sizes, default=0),  # a compiled graph has them all at once
        scratch=int(working - saved),
        forward_scratch=int(min(_MARGIN * alone.peak["eager"], working)),
        forward_traffic=int(alone.work[kind]),
        backward_traffic=int(both.work[kind]),
        forward_launches=int(alone.work["launches"]),
        backward_launches=int(both.work["launches"]),
    )
