"""These replace transformers' own code inside its layers: attention, experts, projections and routing."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface
from transformers.integrations.moe import ExpertsInterface
from transformers.pytorch_utils import Conv1D

from common.errors import Refusal
from layers.attention import attend
from layers.grouped import Groups
from layers.lora import A, B, is_expert_stack, linear
from layers.notes import Notes
from layers.unit import Weights

IMPLEMENTATION = "nanomega"  # transformers knows the attention and the experts below by this name


def _attention(module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **kwargs: Any) -> tuple[Tensor, None]:
    """(B, H, T, D) -> (B, T, H, D). Heads are padded to one size that the kernels take."""
    if kwargs.get("softcap"):
        raise Refusal("caps its attention scores")
    if attention_mask is not None:
        raise Refusal("gives attention a mask of its own")
    if kwargs.get("is_causal") is False or not getattr(module, "is_causal", True):
        raise Refusal("looks at later tokens, as an encoder does")
    size, value_size = q.size(3), v.size(3)
    padded = -(-max(size, value_size) // 8) * 8
    scale = (kwargs.get("scaling") or size**-0.5) * padded**0.5
    q = q if abs(scale - 1) < 1e-9 else q * scale
    q, k, v = (F.pad(t, (0, padded - t.size(3))) if t.size(3) < padded else t for t in (q, k, v))
    q, k, v = (t.transpose(1, 2).to(v.dtype) for t in (q, k, v))
    y = attend(q, k, v, kwargs.get("sliding_window") or 0, kwargs.get("s_aux"), Notes(bounds=kwargs.get("bounds")))
    return y.unflatten(2, (-1, padded))[..., :value_size], None


def _experts(module: Any, x: Tensor, indices: Tensor, weights: Tensor) -> Tensor:  # (N, C), (N, k) twice -> (N, C)
    groups = Groups(indices[None], module.down_proj.size(0))

    def project(name: str, rows: Tensor) -> Tensor:
        w = {name: getattr(module, name)} | _adapters(module, f"{name}_", name)
        return groups.project(w, name, rows, getattr(module, f"{name}_bias", None), module.is_transposed)

    hidden = project("gate_up_proj" if module.has_gate else "up_proj", groups.spread(x[None]))
    hidden = module._apply_gate(hidden) if module.has_gate else module.act_fn(hidden)
    weights = groups.sorted(weights.to(x.dtype)[None, ..., None])
    rows = project("down_proj", hidden) * weights if module.has_bias else project("down_proj", hidden * weights)
    return groups.summed(rows)[0]


AttentionInterface.register(IMPLEMENTATION, _attention)
ExpertsInterface.register(IMPLEMENTATION, _experts)


def as_attributes(w: Weights, projections: frozenset[str]) -> Weights:
    """An adapter becomes an attribute of its module. On a module that would not apply it, it is added to the weight."""
    found = {name: t for name, t in w.items() if ".lora_" not in name}
    for module in [name.removesuffix(A) for name in w if name.endswith(A)]:
        if is_expert_stack(module) or module in projections:
            prefix = f"{module}_" if is_expert_stack(module) else f"{module}."
            found |= {f"{prefix}lora_A": w[module + A], f"{prefix}lora_B": w[module + B]}
        else:
            found[f"{module}.weight"] = w[f"{module}.weight"] + w[module + B] @ w[module + A]
    return found


def _adapters(module: nn.Module, prefix: str, name: str) -> dict[str, Tensor]:
    a, b = getattr(module, f"{prefix}lora_A", None), getattr(module, f"{prefix}lora_B", None)
    return {} if a is None or b is None else {name + A: a, name + B: b}


class Projection(nn.Module):
    transposed: bool
    weight: Tensor
    bias: Tensor | None

    def forward(self, x: Tensor) -> Tensor:
        w = {".weight": self.weight.T if self.transposed else self.weight} | _adapters(self, "", "")
        return linear(w if self.bias is None else w | {".bias": self.bias}, "", x)


def take_over_projections(layer: nn.Module) -> dict[str, bool]:
    """Makes the layer's projections apply adapters. Returns, for all but routers, whether the matrix is (in, out)."""
    found = {}
    for name, module in layer.named_modules():
        if type(module) in (nn.Linear, Conv1D) or type(module).__name__ == "FalconLinear":  # this one is no different
            module.transposed = type(module) is Conv1D
            module.__class__ = Projection
            if not {"gate", "router"} & {*name.split(".")}:
                found[name] = module.transposed
    return found


class RememberedRouting(TorchFunctionMode):
    """A compiled recompute may round a near tie the other way, so backward is told what forward chose."""

    def __init__(self, notes: Notes, x: Tensor) -> None:
        super().__init__()
        self._notes = notes
        self._x = x
        self._choices = 0

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        function = torch.unflatten if function is Tensor.unflatten else function  # the compiler loses the method here
        if function not in (torch.topk, Tensor.topk) or kwargs.get("dim", -1) not in (-1, args[0].ndim - 1):
            return function(*args, **kwargs)
        scores = args[0]
        self._choices += 1
        batch, length = self._x.shape[:2]
        name = f"choice {self._choices}"
        (indices,) = self._notes.remember(name, lambda: (function(*args, **kwargs)[1].view(batch, length, -1),))
        indices = indices.view(*scores.shape[:-1], -1)
        return torch.return_types.topk((scores.gather(-1, indices), indices))


class Fp32Lookups(TorchFunctionMode):
    """A repeated token's gradients add up in fp32."""

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if function is F.embedding and args[1].requires_grad:
            return function(args[0], args[1].float(), *args[2:], **(kwargs or {})).to(args[1].dtype)
        return function(*args, **(kwargs or {}))
