"""The sizes of published models, as their config.json files give them, for measurements that may download nothing."""

import json
from pathlib import Path
from typing import Any

CONFIGS: dict[str, dict[str, Any]] = {
    "openai/gpt-oss-120b": {
        "model_type": "gpt_oss",
        "num_hidden_layers": 36,
        "hidden_size": 2880,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "intermediate_size": 2880,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "vocab_size": 201088,
    },
    "Qwen/Qwen3-30B-A3B": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 48,
        "hidden_size": 2048,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "vocab_size": 151936,
        "rope_theta": 1e6,
    },
    "meta-llama/Llama-3.1-70B": {
        "model_type": "llama",
        "num_hidden_layers": 80,
        "hidden_size": 8192,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "intermediate_size": 28672,
        "vocab_size": 128256,
    },
    "Qwen/Qwen3.5-27B": {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 64,
        "hidden_size": 5120,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 48,
        "intermediate_size": 17408,
        "vocab_size": 248320,
        "rope_theta": 1e7,
        "full_attention_interval": 4,
    },
    "Qwen/Qwen3.5-122B-A10B": {
        "model_type": "qwen3_5_moe_text",
        "num_hidden_layers": 48,
        "hidden_size": 3072,
        "num_attention_heads": 32,
        "num_key_value_heads": 2,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 64,
        "moe_intermediate_size": 1024,
        "shared_expert_intermediate_size": 1024,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "vocab_size": 248320,
        "rope_theta": 1e7,
        "full_attention_interval": 4,
    },
}
_BRIDGED: dict[str, dict[str, Any]] = {
    "google/gemma-4-31B": {
        "model_type": "gemma4_text",
        "num_hidden_layers": 60,
        "hidden_size": 5376,
        "hidden_size_per_layer_input": 0,
        "num_attention_heads": 32,
        "num_key_value_heads": 16,
        "num_global_key_value_heads": 4,
        "attention_k_eq_v": True,
        "intermediate_size": 21504,
        "sliding_window": 1024,
        "final_logit_softcapping": 30.0,
    },
    "zai-org/GLM-4.5-Air": {
        "model_type": "glm4_moe",
        "num_hidden_layers": 46,
        "hidden_size": 4096,
        "num_attention_heads": 96,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "attention_bias": True,
        "n_routed_experts": 128,
        "moe_intermediate_size": 1408,
    },
    "nvidia/Nemotron-3-Super-120B-A12B": {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": "MEMEMEM*E" + "MEMEMEM*E" * 2 + "MEMEMEMEM*E" * 4 + "MEMEMEM*E" + "MEMEMEME",
        "hidden_size": 4096,
        "num_key_value_heads": 2,
        "n_routed_experts": 512,
        "num_experts_per_tok": 22,
        "moe_intermediate_size": 2688,
        "moe_latent_size": 1024,
        "moe_shared_expert_intermediate_size": 5376,
    },
}
CONFIGS["openai/gpt-oss-20b"] = CONFIGS["openai/gpt-oss-120b"] | {"num_hidden_layers": 24, "num_local_experts": 32}
_MXFP4, _FP8 = {"quant_method": "mxfp4"}, {"quant_method": "fp8", "weight_block_size": [128, 128]}
CONFIGS["Qwen/Qwen3-30B-A3B-FP8"] = CONFIGS["Qwen/Qwen3-30B-A3B"] | {"quantization_config": _FP8}
for _size in ("20b", "120b"):
    CONFIGS[f"openai/gpt-oss-{_size}"]["quantization_config"] = _MXFP4


def stand_in(name: str, folder: Path, **changes: Any) -> list[str]:
    """Settings for a model of that shape with random weights, whose config is written into `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps((CONFIGS | _BRIDGED)[name] | changes))
    return [f"--init_from={folder}", "--random_init=True"]


TINY_EXPERTS = 8


def tiny(name: str, width: int) -> dict[str, Any]:
    """Changes that make a model small, and leave it every kind of layer."""
    small = {"hidden_size": width, "intermediate_size": width, "moe_intermediate_size": width // 2, "vocab_size": 512}
    small |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    small |= {"num_experts": TINY_EXPERTS, "num_local_experts": TINY_EXPERTS, "num_experts_per_tok": 2}
    small |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "full_attention_interval": 2}
    small |= {"shared_expert_intermediate_size": width}
    always = {
        "sliding_window": 24,
        "rms_norm_eps": 1e-2,
    }  # in a tiny random delta net, a small epsilon amplifies rounding
    return {key: value for key, value in small.items() if key in CONFIGS[name]} | always
