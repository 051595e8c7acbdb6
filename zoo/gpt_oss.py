"""gpt-oss (20b, 120b): attention with sinks, a window in every second layer, and experts with biases and a clamp."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import model
from layers.grouped import Groups
from layers.notes import Notes
from model import Shapes, Unit, Weights
from zoo import configs, experts

_DEFAULTS = {  # what transformers takes for a key that is absent
    "head_dim": 64,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000,
    "attention_bias": True,
    "sliding_window": 128,
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7.0,
}
_YARN = {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096}


@dataclass(frozen=True)
class GptOss(experts.Mixture):
    swiglu_alpha: float = 1.702
    swiglu_limit: float = 7.0

    def mlp(self, w: Weights, x: Tensor, notes: Notes) -> Tensor:
        logits = model.linear(w, "mlp.router", x)
        picks = experts._route(self, logits, notes)
        shares = logits.gather(2, picks).softmax(-1)  # (B, T, k)
        groups = Groups(picks, self.n_experts)
        project = partial(groups.project, w, transposed=True)
        both = project("mlp.experts.gate_up_proj", groups.spread(x), w["mlp.experts.gate_up_proj_bias"])
        gate, up = both.unflatten(-1, (-1, 2)).unbind(-1)  # they alternate
        gate = gate.clamp(max=self.swiglu_limit)
        up = up.clamp(-self.swiglu_limit, self.swiglu_limit)
        hidden = (up + 1) * (gate * torch.sigmoid(self.swiglu_alpha * gate))
        # The shares apply before the last product, and to its bias apart, so backward has no need of its output.
        bias = torch.zeros_like(logits).scatter(2, picks, shares) @ w["mlp.experts.down_proj_bias"]
        weighed = hidden * groups.sorted(shares[..., None])
        return bias + groups.summed(project("mlp.experts.down_proj", weighed))

    def shapes(self, layer: int) -> Shapes:
        E, C, width = self.n_experts, self.n_embd, self.expert_width
        return model.attention_shapes(self) | {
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


def read(config: dict[str, Any]) -> GptOss:
    config = _DEFAULTS | config
    if not (config.get("rope_parameters") or config.get("rope_scaling")):
        config["rope_scaling"] = _YARN
    fields = configs.common(config)
    return GptOss(
        **fields,
        **experts.read_sizes(config, "intermediate_size"),
        biases=configs.ATTENTION if config["attention_bias"] else (),
        windows=configs.windows(config, [layer % 2 == 0 for layer in range(fields["n_layer"])]),
        swiglu_alpha=float(config["swiglu_alpha"]),
        swiglu_limit=float(config["swiglu_limit"]),
    )
