"""Translates between a Hugging Face config.json and a GPT, for Llama, Mistral, Qwen2 and Qwen3."""

from typing import Any

from model import GPT
from refusal import Refusal

_CLASSES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3"}
_SIZES = {
    "n_layer": "num_hidden_layers",
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_kv_head": "num_key_value_heads",
    "head_dim": "head_dim",
    "n_hidden": "intermediate_size",
    "vocab_size": "vocab_size",
}
_LLAMA3 = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
_QKV = ("q_proj", "k_proj", "v_proj")


def read_config(config: dict[str, Any], name: object) -> GPT:
    """The model in a config from transformers 4.x or 5.x. What model.py does not implement is refused."""
    try:
        return _read(config)
    except (Refusal, TypeError, ValueError, AttributeError) as error:
        raise Refusal(f"{name}: {error}") from None
    except KeyError as error:
        raise Refusal(f"{name} lacks {error}") from None


def _read(config: dict[str, Any]) -> GPT:
    family = config.get("model_type")
    if family not in _CLASSES:
        raise Refusal(f"the architecture {family!r} is not implemented; these are: {', '.join(_CLASSES)}")
    if any(not a.lower().endswith(f"{family}forcausallm") for a in config.get("architectures") or ()):
        raise Refusal(f"the architecture {config['architectures']} is not implemented, only causal language models")
    if config.get("quantization_config"):
        raise Refusal("the weights are quantised (quantization_config); use the model's full-precision release")
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise Refusal(f"the activation {config['hidden_act']!r} is not implemented, only silu")
    rope = {**(config.get("rope_parameters") or {}), **(config.get("rope_scaling") or {})}
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind not in ("default", "llama3"):
        raise Refusal(f"the rotary type {kind!r} is not implemented, only default and llama3")
    if any(isinstance(value, dict) for value in rope.values()):
        raise Refusal("rotary parameters that differ by layer are not implemented")
    if (rope.get("partial_rotary_factor") or config.get("partial_rotary_factor") or 1) != 1:
        raise Refusal("partial_rotary_factor is not implemented")

    sizes: dict[str, Any] = {}
    for ours, theirs in _SIZES.items():
        sizes[ours] = config.get(theirs)
        if sizes[ours] is None and ours == "n_kv_head":
            sizes[ours] = sizes["n_head"]
        if sizes[ours] is None and ours == "head_dim":
            sizes[ours] = 128 if family == "qwen3" else sizes["n_embd"] // sizes["n_head"]
        if type(sizes[ours]) is not int or sizes[ours] < 1:
            raise Refusal(f"{theirs} must be a positive whole number, not {sizes[ours]!r}")
    if sizes["n_head"] % sizes["n_kv_head"] or sizes["head_dim"] % 2:
        raise Refusal("num_key_value_heads must divide num_attention_heads, and head_dim must be even")
    biases: tuple[str, ...] = _QKV if family == "qwen2" else ()  # no key says so
    if family in ("llama", "qwen3") and config.get("attention_bias"):
        biases = (*_QKV, "o_proj")
    if family == "llama" and config.get("mlp_bias"):
        biases += ("gate_proj", "up_proj", "down_proj")
    pad = config.get("pad_token_id")
    return GPT(
        **sizes,
        tie_embeddings=bool(config.get("tie_word_embeddings")),
        qk_norm=family == "qwen3",
        biases=biases,
        norm_eps=float(config.get("rms_norm_eps", 1e-6)),
        rope_theta=float(rope.get("rope_theta") or config.get("rope_theta") or 10000),
        rope_scaling=tuple(float(rope[key]) for key in _LLAMA3) if kind == "llama3" else (),
        pad_id=pad if isinstance(pad, int) and -sizes["vocab_size"] <= pad < sizes["vocab_size"] else None,
    )


def sliding_window(config: dict[str, Any]) -> int | None:
    """The longest context for which the model's attention is plain causal attention, if there is a limit."""
    sliding = config["model_type"] == "mistral"
    if config["model_type"].startswith("qwen") and config.get("use_sliding_window"):
        kinds, full_layers = config.get("layer_types"), config.get("max_window_layers", 28)
        sliding = "sliding_attention" in kinds if kinds else full_layers < config["num_hidden_layers"]
    return config.get("sliding_window", 4096) if sliding else None


def write_config(c: GPT, original: dict[str, Any], dtype: str, context: int) -> dict[str, Any]:
    """In the form of transformers 4.x, which 5.x reads too; 4.x would silently misread the rotary part of 5.x's."""
    family = original.get("model_type") or ("qwen3" if c.qk_norm else "qwen2" if c.biases else "llama")
    dropped = ("rope_parameters", "dtype", "transformers_version", "auto_map")
    kept = {key: value for key, value in original.items() if key not in dropped}
    scaling: dict[str, Any] = dict(zip(_LLAMA3, c.rope_scaling))
    if scaling:
        scaling |= {"rope_type": "llama3", _LLAMA3[-1]: int(c.rope_scaling[-1])}
    new = {"bos_token_id": None, "eos_token_id": None, "attention_bias": "o_proj" in c.biases, "hidden_act": "silu"}
    return (kept or new) | {
        "model_type": family,
        "architectures": [f"{_CLASSES[family]}ForCausalLM"],
        **{theirs: getattr(c, ours) for ours, theirs in _SIZES.items()},
        "tie_word_embeddings": c.tie_embeddings,
        "rms_norm_eps": c.norm_eps,
        "rope_theta": c.rope_theta,
        "rope_scaling": scaling or None,
        "max_position_embeddings": max(context, original.get("max_position_embeddings") or 0),
        "torch_dtype": dtype,
    }
