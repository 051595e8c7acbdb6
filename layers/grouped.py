"""Sorts tokens by expert, and runs grouped GEMMs on them. No token is dropped, and no shape depends on a value.

In bfloat16 on sm_90 and sm_100 (H100, H200, B200) a grouped GEMM is one kernel, and the host never waits for the
groups' sizes. Elsewhere it is a loop over the experts. N tokens, k experts for each, E experts in all.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layers.lora import A, B
from layers.unit import Weights


class Groups:
    """Holds the N·k (token, expert) pairs of the top-k `indices` (B, T, k), in the order of their experts."""

    def __init__(self, indices: Tensor, n_experts: int) -> None:
        self._shape = indices.shape
        self._experts, self._order, self._inverse = _sorted(indices.flatten())
        all_experts = torch.arange(n_experts, device=indices.device)
        self._ends = torch.searchsorted(self._experts, all_experts, right=True, out_int32=True)

    def spread(self, x: Tensor) -> Tensor:
        """Makes a row for each pair: (B, T, C) -> (N·k, C)."""
        return self.sorted(x[:, :, None].expand(*self._shape, -1))

    def sorted(self, x: Tensor) -> Tensor:  # (B, T, k, C) -> (N·k, C)
        return _Permuted.apply(x.flatten(0, 2), self._order, self._inverse)

    def summed(self, rows: Tensor) -> Tensor:
        """Sums over each token's experts: (N·k, C) -> (B, T, C)."""
        return _Permuted.apply(rows, self._inverse, self._order).view(*self._shape, -1).sum(2)

    def linear(self, rows: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
        """Multiplies each row by its expert's matrix: (N·k, in), (E, in, out) -> (N·k, out)."""
        y = _GroupedMatmul.apply(rows, weights, self._ends)
        return y if bias is None else y + _RowsOf.apply(bias, self._experts)

    def project(
        self, w: Weights, name: str, rows: Tensor, bias: Tensor | None = None, transposed: bool = False
    ) -> Tensor:
        """Applies the stack of that name and any adapter on it. The stack is (E, out, in) unless it is `transposed`."""
        y = self.linear(rows, w[name] if transposed else w[name].mT, bias)
        if name + A not in w:
            return y
        n_experts = w[name].size(0)
        down = w[name + A].unflatten(0, (n_experts, -1)).mT  # (E, in, rank)
        up = w[name + B].unflatten(1, (-1, n_experts)).permute(2, 1, 0).contiguous()  # (E, rank, out)
        return y + self.linear(self.linear(rows, down), up)


class _Permuted(torch.autograd.Function):
    """Its gradient is a gather too. Autograd would scatter with atomic additions, slowly and in no fixed order."""

    @staticmethod
    def forward(x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        return x.index_select(0, order)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        ctx.save_for_backward(inputs[2])

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return dy.index_select(0, *ctx.saved_tensors), None, None


class _RowsOf(torch.autograd.Function):
    """Looks rows up in a small table. The gradient is a matmul, which sums in fp32."""

    @staticmethod
    def forward(table: Tensor, rows: Tensor) -> Tensor:
        return table.index_select(0, rows)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        table, rows = ctx.saved_tensors
        belongs = rows[:, None] == torch.arange(table.size(0), device=rows.device)
        return belongs.to(dy.dtype).T @ dy, None


class _GroupedMatmul(torch.autograd.Function):
    @staticmethod
    def forward(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        return _grouped_mm(rows, weights, ends)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        dy, rows, weights, ends = (t.detach() for t in (dy, *ctx.saved_tensors))
        d_rows = _grouped_mm(dy, weights.mT, ends)
        if not ctx.needs_input_grad[1]:
            return d_rows, None, None
        # The gradient lies in memory as the weights do.
        d_weights = _grouped_mm_dw(rows, dy, ends) if weights.is_contiguous() else _grouped_mm_dw(dy, rows, ends).mT
        if dy.is_cuda:  # The kernel may leave an empty group unwritten. Out here, the compiler fuses this into the sum.
            empty = ends.diff(prepend=ends.new_zeros(1)) == 0
            d_weights.masked_fill_(empty[:, None, None], 0)
        return d_rows, d_weights, None


def _has_kernel(rows: Tensor, *widths: int) -> bool:
    """torch's own function loops where it must, but takes no float64, and only widths of whole 16 bytes."""
    return rows.itemsize <= 4 and all(width * rows.itemsize % 16 == 0 for width in widths)


def _cut(rows: Tensor, ends: Tensor) -> list[Tensor]:
    return list(rows.tensor_split(ends[:-1].tolist()))


@torch.library.custom_op("nanomega::grouped_mm", mutates_args=())
def _grouped_mm(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:  # (N·k, in), (E, in, out) -> (N·k, out)
    if _has_kernel(rows, *weights.shape[1:]):
        return F.grouped_mm(rows.contiguous(), weights, offs=ends).contiguous()
    return torch.cat([group @ matrix for group, matrix in zip(_cut(rows, ends), weights)])


@torch.library.custom_op("nanomega::grouped_mm_dw", mutates_args=())
def _grouped_mm_dw(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:  # (N·k, in), (N·k, out) -> (E, in, out)
    if not _has_kernel(a, a.size(1), b.size(1)):
        return torch.stack([left.T @ right for left, right in zip(_cut(a, ends), _cut(b, ends))])
    return F.grouped_mm(a.contiguous().T, b.contiguous(), offs=ends).contiguous()


@torch.library.custom_op("nanomega::sorted", mutates_args=())
def _sorted(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """This is an operator, or the compiler would make one graph for fewer than 32,767 values and one for more."""
    ordered, order = values.sort(stable=True)
    return ordered, order, torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))


# These tell the compiler the shapes of the results.
_sorted.register_fake(lambda values: tuple(torch.empty_like(values) for _ in range(3)))
_grouped_mm.register_fake(lambda rows, weights, ends: rows.new_empty(rows.size(0), weights.size(2)))
_grouped_mm_dw.register_fake(lambda a, b, ends: a.new_empty(ends.size(0), a.size(1), b.size(1)))
