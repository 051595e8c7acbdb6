"""Gives the null GPU values:  python tests/cuda/null_gpu.py tests/cuda/values.py train.py ...

Its device memory is host memory that nobody touches. Here the kernels that Inductor writes for CUDA run over it in
Triton's interpreter. Each of torch's own operators runs as ever, for its checks and strides, and then the CPU works its
result out. cuBLAS, cuDNN, flash and CUTLASS are stand-ins, written from their definitions.
"""

import os

os.environ |= {"TRITON_INTERPRET": "1", "NULL_GPU_VALUES": "1"}
os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["TORCHINDUCTOR_CACHE_DIR"].removesuffix("-values") + "-values"
os.environ.pop("NANOMEGA_SELF_CHECK", None)

import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import interpreter  # noqa: F401
import torch
from torch._inductor.fx_passes.joint_graph import UniformValueConstantFolder
from torch._library.custom_ops import OPDEFS
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

sys.path.insert(0, str(Path(__file__).parents[2]))

from engine.device import Device
from layers import delta
from layers.bounds import bounds_of

aten = torch.ops.aten


def on_host(value):
    """A CPU tensor over a device tensor's own memory."""
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not (isinstance(value, torch.Tensor) and value.is_cuda):
        return value
    storage = value.untyped_storage()
    if not storage.nbytes():
        return torch.empty(value.shape, dtype=value.dtype)
    memory = torch.frombuffer((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr()), dtype=torch.uint8)
    view = torch.empty(0, dtype=value.dtype)
    return view.set_(memory.untyped_storage(), value.storage_offset(), value.shape, value.stride())


# Attention, with the heads before the positions. `left` is how many earlier keys a query sees.
def for_each_query_head(t, q):
    return t.float().repeat_interleave(q.size(1) // t.size(1), 1)


def scores(q, k, left):
    back = torch.arange(q.size(2))[:, None] - torch.arange(q.size(2))
    hidden = (back < 0) | (back > (q.size(2) if left is None else left))
    return (q.float() @ for_each_query_head(k, q).mT / q.size(3) ** 0.5).masked_fill(hidden, -torch.inf)


def attention(q, k, v, *_, window_size_left=None, **__):
    logits = scores(q, k, window_size_left)
    return logits.softmax(-1) @ for_each_query_head(v, q), logits.logsumexp(-1)


def attention_backward(dy, q, k, v, out, lse, *_, window_size_left=None, **__):
    """From the output and the log-sum-exp that it is given, as the kernels go."""
    dy, shares = dy.float(), (scores(q, k, window_size_left) - lse.reshape(*q.shape[:3], 1)).exp()
    d_scores = shares * (dy @ for_each_query_head(v, q).mT - (dy * out).sum(-1, keepdim=True)) / q.size(3) ** 0.5
    dk, dv = (t.unflatten(1, (k.size(1), -1)).sum(2) for t in (d_scores.mT @ q.float(), shares.mT @ dy))
    return d_scores @ for_each_query_head(k, q), dk, dv


def swapped(tensors):
    return [t.transpose(1, 2) for t in tensors]


def flash(q, k, v, starts, *args, **options):
    if starts is not None:  # packed rows are (T, H, D), and their log-sum-exp is (H, T)
        cuts = sequences(starts, *args[:3], len(q))
        outs, lses = zip(*(flash(q[None, cut], k[None, cut], v[None, cut], None, **options) for cut in cuts))
        return torch.cat(outs, 1)[0], torch.cat(lses, 2)[0]
    out, lse = attention(*swapped([q, k, v]), **options)
    return out.transpose(1, 2), lse


def flash_backward(*args, **options):
    if args[6] is not None:
        cuts = sequences(*args[6:10], len(args[0]))
        parts = [flash_backward(*(t[None, cut] for t in args[:5]), args[5][:, cut], None, **options) for cut in cuts]
        return [torch.cat(gradients, 1)[0] for gradients in zip(*parts)]
    return swapped(attention_backward(*swapped(args[:5]), args[5], **options))


def sequences(starts, key_starts, longest, longest_keys, total):
    assert starts.equal(key_starts) and (starts[0], starts[-1]) == (0, total)
    assert starts.diff().max() <= longest == longest_keys
    return [slice(start, end) for start, end in pairwise(starts.tolist())]


# Triton's interpreter cannot tune fla-core's kernels, so our own rule stands in for its two functions.
def own_rule(tensors, cu_seqlens=None, chunk_indices=None):
    bounds = None if cu_seqlens is None else bounds_of(on_host(cu_seqlens).diff().tolist(), "cpu")
    assert bounds is None or on_host(chunk_indices).equal(bounds.chunks.view(-1, 2))
    return torch.func.vjp(partial(delta.gated_delta_rule, bounds=bounds), *(on_host(t).float() for t in tensors))


def elsewhere(function):
    """Inside an operator, autograd is off for the thread."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def fla_forward(q, k, v, g, beta, *_, **packing):
    y = elsewhere(lambda: own_rule((q, k, v, g, beta), **packing)[0])
    return g.clone(), y.to(v), k.new_zeros(*g.shape, 64)


def fla_backward(q, k, v, g, beta, solved, scale, state, dy, _, **packing):
    gradients = elsewhere(lambda: own_rule((q, k, v, g, beta), **packing)[1](on_host(dy).float()))
    dq, dk, dv, dg, d_beta = (t.to(q.device) for t in gradients)
    return dq, dk, dv, d_beta, dg


sys.modules["fla.ops.gated_delta_rule.chunk_fwd"] = SimpleNamespace(chunk_gated_delta_rule_fwd=fla_forward)
sys.modules["fla.ops.gated_delta_rule.chunk_bwd"] = SimpleNamespace(chunk_gated_delta_rule_bwd=fla_backward)


def grouped_gemm(a, b, ends, *_):
    """An empty group's result is left unwritten, as on some cards."""
    cuts = [slice(start, end) for start, end in zip([0, *ends.tolist()], ends.tolist())]
    a, b = a.float(), b.float()
    if b.ndim == 3:
        return torch.cat([a[cut] @ matrix for cut, matrix in zip(cuts, b)])
    return torch.stack([a[:, cut] @ b[cut] + (0 if cut.start < cut.stop else torch.nan) for cut in cuts])


def matmul(a, b, out=None):  # the CPU's own is very slow in bfloat16
    result = a @ b if a.itemsize > 2 else a.float() @ b.float()
    return result if out is None else out.copy_(result)


def rms_norm(x, shape, weight, eps):
    scale = (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    return x * scale * (1 if weight is None else weight), scale


def rms_norm_backward(dy, x, shape, scale, weight, _):
    assert weight is None
    normed = x * scale
    return scale * (dy - normed * (dy * normed).mean(-1, keepdim=True)), None


STAND_INS = {
    aten._scaled_dot_product_cudnn_attention: attention,
    aten._scaled_dot_product_cudnn_attention_backward: attention_backward,
    aten._scaled_dot_product_flash_attention: attention,
    aten._scaled_dot_product_flash_attention_backward: attention_backward,
    aten._scaled_dot_product_efficient_attention: lambda *args, **_: attention(*args)[:1],
    aten._scaled_dot_product_efficient_attention_backward: (
        lambda dy, q, k, v, bias, out, *_, **__: attention_backward(dy, q, k, v, out, attention(q, k, v)[1])
    ),
    aten._flash_attention_forward: flash,
    aten._flash_attention_backward: flash_backward,
    aten._grouped_mm: grouped_gemm,
    aten._fused_rms_norm: rms_norm,
    aten._fused_rms_norm_backward: rms_norm_backward,
    aten.mm: matmul,
    aten.bmm: matmul,
    aten.addmm.dtype_out: lambda total, a, b, _, out: out.copy_(total + matmul(a, b)),
}
WITHOUT_VALUES = {aten._fused_sdp_choice, aten._unsafe_view, aten.set_, aten.resize_, aten.record_stream}


class Values(TorchDispatchMode):
    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.namespace == "nanomega":  # our own operators are made of torch's
            with self:
                return OPDEFS[op._schema.name]._init_fn(*args, **kwargs)
        is_random = torch.Tag.nondeterministic_seeded in op.tags and any(getattr(t, "is_cuda", 0) for t in args)
        if is_random:  # the CPU's numbers are to follow from the device's generator
            generator = torch.cuda.default_generators[0]
            torch.default_generator.manual_seed(generator.initial_seed() + generator.get_offset())
        result = op(*args, **kwargs)
        on_device = any(isinstance(t, torch.Tensor) and t.is_cuda for t in tree_leaves([args, result]))
        is_view = op.is_view and torch._C._is_alias_of(tree_leaves(result)[0], args[0])  # `to` may be one or not
        if not on_device or op.namespace != "aten" or is_view or op.overloadpacket in WITHOUT_VALUES:
            return result
        if "empty" in op.__name__:  # what reads it before it is written must show
            on_host(result).fill_(torch.nan if result.is_floating_point() else 1)
            return result
        on_cpu = STAND_INS.get(op) or STAND_INS.get(op.overloadpacket, op)
        values = on_cpu(*tree_map(on_host, args), **tree_map(on_host, kwargs))
        if not isinstance(result, (torch.Tensor, tuple, list)):
            return values
        if not op._schema.is_mutable:
            for place, value in zip(tree_leaves(result), tree_leaves(values)):
                if place is not None and value is not None:
                    on_host(place).copy_(value.reshape(place.shape))
        return result


def lane_with_values(device, name, usual=Device.lane):
    lane = usual(device, name)
    lane.submit(Values().__enter__).result()  # a mode belongs to one thread
    return lane


def fold_with_values(folder, usual=UniformValueConstantFolder.run):
    with Values():  # Inductor works constants out on the device
        return usual(folder)


Device.lane = lane_with_values
UniformValueConstantFolder.run = fold_with_values

if __name__ == "__main__":
    sys.argv.pop(0)
    with Values():
        exec(
            compile(Path(sys.argv[0]).read_text(), sys.argv[0], "exec"),
            {"__name__": "__main__", "__file__": sys.argv[0]},
        )
elif __name__ == "__mp_main__":  # a process that the script has spawned
    Values().__enter__()
