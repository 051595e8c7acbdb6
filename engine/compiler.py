"""How Inductor is set up, and one rewrite of its graphs: a weight's gradient goes straight into its fp32 sum.

Left alone, the matmul writes the gradient in bfloat16, and a second kernel reads it back to add it. cuBLAS can add
as it multiplies, which saves 4 bytes a parameter in every micro-batch and hides the other 8 behind the matmul.
"""

import warnings
from typing import Any

import torch
from torch import Tensor
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch.fx import Graph, Node

aten = torch.ops.aten


def options() -> dict[str, Any]:
    """Sets torch up, and returns the options for `torch.compile`."""
    config.fallback_random = True  # or two graphs of one template would draw different dropout masks
    torch._dynamo.config.recompile_limit = 64  # every template counts against one limit
    # A kept graph then leaves out what is cheap to work out again, such as SwiGLU's output: a third of its memory.
    torch._functorch.config.ban_recompute_materialized_backward = False
    warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")  # what is fp32 here is meant to be
    warnings.filterwarnings("ignore", r"\s*Online softmax is disabled")  # for a router's softmax, where it is no loss
    return {
        "triton.autotune_pointwise": False,  # tuning would copy the fp32 sums, for which there is no room
        "triton.mix_order_reduction": False,  # it has given wrong gradients in silence (pytorch/pytorch#193061)
        "post_grad_custom_post_pass": _FuseSums(),
    }


@torch.library.custom_op("nanomega::add_matmul", mutates_args=["total"], tags=[torch.Tag.flexible_layout])
def _add_matmul(total: Tensor, a: Tensor, b: Tensor) -> None:
    if a.dtype == total.dtype:
        total.addmm_(a, b)
    elif total.is_cuda:
        torch.addmm(total, a, b, out_dtype=total.dtype, out=total)
    else:  # the CPU has no matmul with a wider result
        total += a @ b


def _only_use_of(node: Any, *operators: Any) -> bool:
    return isinstance(node, Node) and node.target in operators and len(node.users) == 1 and not node.kwargs


class _FuseSums(CustomGraphPass):
    """`total.copy_(total + a @ b)` becomes `add_matmul(total, a, b)`, where nothing else reads the total."""

    def __call__(self, graph: Graph) -> None:
        for store in graph.find_nodes(op="call_function", target=aten.copy_.default):
            total, addition = store.args[:2]
            if not _only_use_of(addition, aten.add.Tensor) or total.users.keys() != {addition, store}:
                continue
            first, matmul = addition.args
            if first is total and _only_use_of(matmul, aten.mm.default):
                with graph.inserting_before(matmul):
                    fused = graph.call_function(torch.ops.nanomega.add_matmul.default, (total, *matmul.args))
                fused.meta["val"] = None
                for node in (store, addition, matmul):
                    graph.erase_node(node)

    def uuid(self) -> bytes:
        """Cached graphs are good for as long as this file stays as it is."""
        return get_hash_for_files((__file__,))
