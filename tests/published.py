"""Stand-ins for published models: their config.json from benchmarks/shapes/, with random weights and no download."""

import json
from pathlib import Path

SHAPES = Path(__file__).parent.parent / "benchmarks/shapes"
TINY_EXPERTS = 8


def _configs(*names):
    return {name: json.loads((SHAPES / name.split("/")[1].lower() / "config.json").read_text()) for name in names}


CONFIGS = _configs(
    "openai/gpt-oss-120b",
    "Qwen/Qwen3-30B-A3B",
    "meta-llama/Llama-3.1-70B",
    "Qwen/Qwen3.5-27B",
    "Qwen/Qwen3.5-122B-A10B",
    "openai/gpt-oss-20b",
    "Qwen/Qwen3-30B-A3B-FP8",
)
BRIDGED = _configs("google/gemma-4-31B", "zai-org/GLM-4.5-Air", "nvidia/Nemotron-3-Super-120B-A12B")


def stand_in(name, folder, **changes):
    """Write the model's config into `folder`, and return the flags that start it from random weights."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps((CONFIGS | BRIDGED)[name] | changes))
    return [f"--init_from={folder}", "--random_init=True"]


def tiny(name, width):
    """Changes that make a model small, and leave it every kind of layer."""
    small = {"hidden_size": width, "intermediate_size": width, "moe_intermediate_size": width // 2, "vocab_size": 512}
    small |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    small |= {"num_experts": TINY_EXPERTS, "num_local_experts": TINY_EXPERTS, "num_experts_per_tok": 2}
    small |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "full_attention_interval": 2}
    small |= {"shared_expert_intermediate_size": width}
    # In a tiny random delta net, a small epsilon amplifies rounding.
    always = {"sliding_window": 24, "rms_norm_eps": 1e-2}
    return {key: value for key, value in small.items() if key in CONFIGS[name]} | always
