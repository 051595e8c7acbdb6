"""Fits Triton's interpreter to Inductor's kernels: it lacks libdevice, rounds bfloat16 down, and reduces slowly."""

import ctypes
from pathlib import Path

import numpy as np
import triton.language as tl
from torch._inductor.runtime import triton_helpers, triton_heuristics
from triton.runtime import interpreter

np.seterr(all="ignore")  # masked lanes compute with whatever they hold
object.__setattr__(interpreter.interpreter_builder.options, "sanitize_overflow", False)
ELEMENTS = 2**16  # in a block, which takes the interpreter about as long as one of 16 would


def widened(bits):
    return (np.ascontiguousarray(bits).astype(np.uint32) << 16).view(np.float32)


def rounded(values):
    """To the nearest bfloat16, and to the even one on a tie."""
    bits = np.ascontiguousarray(values, np.float32).view(np.uint32).astype(np.uint64)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def cast(builder, source, kind):
    values = widened(source.data) if source.dtype.scalar == tl.bfloat16 else source.data
    if kind.scalar == tl.bfloat16:
        return interpreter.TensorHandle(rounded(values), tl.bfloat16)
    return interpreter.TensorHandle(values.astype(interpreter._get_np_dtype(kind)), kind.scalar)


def reduce_by_halves(reduction, tensors):
    tensors, axis = reduction.unravel(tensors, reduction.axis)
    kinds = [t.dtype for t in tensors]
    while tensors[0].handle.data.shape[axis] > 1:
        halves = [np.split(t.handle.data, 2, axis) for t in tensors]
        left, right = ([reduction.to_tensor(half[i], kind) for half, kind in zip(halves, kinds)] for i in (0, 1))
        combined = reduction.combine_fn.fn(*left, *right)
        tensors = combined if isinstance(combined, tuple) else (combined,)
    results = [t.handle.data if reduction.keep_dims else t.handle.data.squeeze(axis) for t in tensors]
    return [reduction.to_tensor(result, kind) for result, kind in zip(results, kinds)]


def atomic(builder, operation, pointers, values, mask, *order, usual=interpreter.InterpreterBuilder.create_atomic_rmw):
    """Inductor's only atomic operation on bfloat16 is addition."""
    if values.dtype.scalar != tl.bfloat16:
        return usual(builder, operation, pointers, values, mask, *order)
    for address, value in zip(pointers.data[mask.data], widened(values.data)[mask.data]):
        cell = ctypes.c_uint16.from_address(int(address))
        cell.value = rounded(widened([cell.value]) + value).item()
    return values


class LibDevice:
    """Its functions, from numpy."""

    OWN = {"rsqrt": lambda x: x**-0.5, "pow": np.power, "fma": lambda a, b, c: a * b + c}

    def __getattr__(self, name):
        function = self.OWN.get(name) or getattr(np, name)

        def call(*operands):
            like = max((x for x in operands if isinstance(x, tl.tensor)), key=lambda x: x.handle.data.size)
            plain = [x.handle.data if isinstance(x, tl.tensor) else getattr(x, "value", x) for x in operands]
            result = np.asarray(function(*plain))
            kind = tl.int1 if result.dtype == bool else like.dtype
            handle = interpreter.TensorHandle(result.astype(interpreter._get_np_dtype(kind)), kind)
            return tl.tensor(handle, tl.block_type(kind, list(result.shape)) if like.type.is_block() else kind)

        return call


prepared = set()  # the modules whose view of triton.language the running kernel has patched


def call_helper(helper, *args, **options):
    if helper.fn.__module__ not in prepared:
        prepared.add(helper.fn.__module__)
        interpreter._patch_lang(helper.fn)
    return helper.rewrite()(*args, **options)


def run_in_large_blocks(kernel, *args, usual=triton_heuristics.CachingAutotuner.run, **options):
    """Without a mask, a block may be only as large as Inductor has said."""
    prepared.clear()
    sizes = kernel.configs[0].kwargs
    if "XBLOCK" in sizes and "YBLOCK" not in sizes:
        masked = "xmask = xindex < xnumel" in Path(kernel.filename).read_text()
        most = min(kernel.size_hints["x"], ELEMENTS // kernel.size_hints.get("r0_", 1), ELEMENTS if masked else 4096)
        sizes["XBLOCK"] = max(sizes["XBLOCK"], most)
    return usual(kernel, *args, **options)


interpreter.InterpreterBuilder.cast_impl = cast
interpreter.InterpreterBuilder.create_atomic_rmw = atomic
interpreter.ReduceOps.generic_reduce = reduce_by_halves
interpreter.InterpretedFunction.__call__ = call_helper
interpreter.GridExecutor._init_args_hst = lambda _, args, options: (args, options)  # they are in host memory as it is
interpreter.GridExecutor._restore_args_dev = lambda *_: None
triton_heuristics.CachingAutotuner.run = run_in_large_blocks
triton_helpers.libdevice = LibDevice()
