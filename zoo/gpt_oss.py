"""gpt-oss (20b, 120b): attention with sinks, a window in every second layer, and experts with biases and a clamp."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from layers.grouped import Groups
from layers.notes import Notes
from layers.unit import Shapes, Unit, Weights
from model import attention_shapes, linear
from zoo import configs, experts


@dataclass(frozen=True)
class GptOss(experts.Mixture):
    swiglu_alpha: float = 1.702
    swiglu_limit: float = 7.0

    def mlp(self, w: Weights, x: Tensor, notes: Notes) -> Tensor:
        logits = linear(w, "mlp.router", x)
        indices = experts.route(self, logits, notes)
        routing_weights = logits.gather(2, indices).softmax(-1)  # (B, T, k)
        groups = Groups(indices, self.n_experts)
        project = partial(groups.project, w, transposed=True)
        both = project("mlp.experts.gate_up_proj", groups.spread(x), w["mlp.experts.gate_up_proj_bias"])
        gate, up = both.unflatten(-1, (-1, 2)).unbind(-1)  # they alternate
        gate = gate.clamp(max=self.swiglu_limit)
        up = up.clamp(-self.swiglu_limit, self.swiglu_limit)
        hidden = (up + 1) * (gate * torch.sigmoid(self.swiglu_alpha * gate))
        # The routing weights apply before the last matmul, and to its bias apart, so backward does not need its output.
        bias = torch.zeros_like(logits).scatter(2, indices, routing_weights) @ w["mlp.experts.down_proj_bias"]
        weighted = hidden * groups.sorted(routing_weights[..., None])
        return bias + groups.summed(project("mlp.experts.down_proj", weighted))

    def shapes(self, layer: int) -> Shapes:
        E, C, width = self.n_experts, self.n_embd, self.expert_width
        return attention_shapes(self) | {
            "self_attn.sinks": (self.n_head,),
            "mlp.router.weight": (E, C),
            "mlp.router.bias": (E,),
            "mlp.experts.gate_up_proj": (E, C, 2 * width),  # (in, out), unlike the other matrices
            "mlp.experts.gate_up_proj_bias": (E, 2 * width),
            "mlp.experts.down_proj": (E, width, C),
            "mlp.experts.down_proj_bias": (E, C),
        }

    def block(self, layer: int) -> Unit:
        return replace(super().block(layer), transposed=True)


def read(config: configs.Config) -> GptOss:
    config = configs.with_defaults(config, "head_dim", "attention_bias")
    if not (config.get("rope_parameters") or config.get("rope_scaling")):
        config["rope_scaling"] = configs.transformers_class(config)().rope_parameters | {"rope_theta": None}
    fields = configs.common(config)
    return GptOss(
        **fields,
        **experts.read_sizes(config, "intermediate_size"),
        biases=configs.ATTENTION if config["attention_bias"] else (),
        windows=configs.windows(config, [layer % 2 == 0 for layer in range(fields["n_layer"])]),
        swiglu_alpha=float(config.get("swiglu_alpha", GptOss.swiglu_alpha)),
        swiglu_limit=float(config.get("swiglu_limit", GptOss.swiglu_limit)),
    )
