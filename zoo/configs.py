"""Reads the keys of a config.json that the families share. What is not implemented is refused by its key."""

import inspect
import math
from collections.abc import Sequence
from typing import Any

from common.errors import Refusal

Config = dict[str, Any]
ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
SIZES = {
    "n_layer": "num_hidden_layers",
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_kv_head": "num_key_value_heads",
    "head_dim": "head_dim",
    "n_hidden": "intermediate_size",
    "vocab_size": "vocab_size",
}
LLAMA3 = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
_NOT_IMPLEMENTED = (  # keys of related architectures, which change the mathematics where they are set
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "attention_chunk_size",
    "clip_qkv",
    "rope_interleaved",
    "use_bidirectional_attention",
    "router_jitter_noise",
    "n_shared_experts",
    "first_k_dense_replace",
    "topk_group",
    "routed_scaling_factor",
    "scoring_func",
)
_ANY_ROPE = ("rope_type", "type", "rope_theta", "partial_rotary_factor", "max_position_embeddings")
_ROPE_KEYS = {
    "default": ("factor", "original_max_position_embeddings"),  # left over, and without effect
    "linear": ("factor", "original_max_position_embeddings"),
    "llama3": LLAMA3,
    "yarn": (
        *("factor", "original_max_position_embeddings", "beta_fast", "beta_slow", "truncate"),
        *("attention_factor", "mscale", "mscale_all_dim", "attn_factor"),
    ),
}


def transformers_class(config: Config) -> Any:
    import transformers  # it takes seconds, so it is asked only about a key that is absent

    if config["model_type"] not in transformers.CONFIG_MAPPING:
        raise Refusal(f"a key is absent, and transformers {transformers.__version__} has no defaults for this family")
    return transformers.CONFIG_MAPPING[config["model_type"]]


def with_defaults(config: Config, *keys: str) -> Config:
    """Fills in those of the keys that are absent, with what transformers takes for this family."""
    absent = [key for key in keys if key not in config or (key == "head_dim" and not config[key])]
    return config | {key: inspect.signature(transformers_class(config)).parameters[key].default for key in absent}


def size(config: Config, key: str, alias: str | None = None) -> int:
    value = config.get(key, config.get(alias or key))
    if type(value) is not int or value < 1:
        raise Refusal(f"{key} must be a positive whole number, not {value!r}")
    if config.get(alias or key, value) != value:
        raise Refusal(f"{key} and {alias} disagree")
    return value


def refuse(config: Config, *keys: str) -> None:
    for key in keys:
        if config.get(key):
            raise Refusal(f"{key}={config[key]!r} is not implemented")


def rope_of(config: Config) -> Config:
    """transformers 5.x has it all in rope_parameters, and 4.x in rope_scaling and keys beside that."""
    beside = {key: config[key] for key in ("rope_theta", "partial_rotary_factor") if config.get(key)}
    inside = (config.get("rope_parameters") or {}) | (config.get("rope_scaling") or {})
    return beside | {key: value for key, value in inside.items() if value is not None}


def common(config: Config, own_rope_keys: Sequence[str] = ()) -> dict[str, Any]:
    """Reads the fields of a GPT that every family reads alike. `own_rope_keys` are those that the family deals with."""
    refuse(config, *_NOT_IMPLEMENTED)
    if config.get("is_causal") is False:
        raise Refusal("is_causal=False is not implemented")
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise Refusal(f"the activation {config['hidden_act']!r} (hidden_act) is not implemented, only silu")
    present = {key: value for key, value in config.items() if value is not None}
    heads = size(present, "num_attention_heads")
    usual = {"num_key_value_heads": heads, "head_dim": size(present, "hidden_size") // heads}
    sizes = {field: size(usual | present, key) for field, key in SIZES.items()}
    if heads % sizes["n_kv_head"] or sizes["head_dim"] % 2:
        raise Refusal("num_key_value_heads must divide num_attention_heads, and head_dim must be even")
    pad = config.get("pad_token_id")
    return {
        **sizes,
        **_rotary(config, sizes["head_dim"], own_rope_keys),
        "tie_embeddings": bool(config.get("tie_word_embeddings")),
        "norm_eps": float(with_defaults(config, "rms_norm_eps")["rms_norm_eps"]),
        "pad_id": pad if isinstance(pad, int) and -sizes["vocab_size"] <= pad < sizes["vocab_size"] else None,
    }


def _rotary(config: Config, head_dim: int, own_keys: Sequence[str]) -> dict[str, Any]:
    rope = rope_of(config)
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if any(isinstance(value, dict) for value in rope.values()):
        raise Refusal("rotary parameters that differ by layer are not implemented")
    if kind not in _ROPE_KEYS:
        raise Refusal(f"the rotary type {kind!r} is not implemented, only {', '.join(_ROPE_KEYS)}")
    if unknown := sorted(rope.keys() - {*_ANY_ROPE, *_ROPE_KEYS[kind], *own_keys}):
        raise Refusal(f"the rotary parameter {unknown[0]} is not implemented")
    fraction = rope.get("partial_rotary_factor", 1)
    if fraction != 1 and "partial_rotary_factor" not in own_keys:
        raise Refusal("partial_rotary_factor is not implemented for this family")
    theta = float(rope.get("rope_theta") or transformers_class(config).default_theta)
    if kind == "default":
        return {"rope_theta": theta}
    if kind == "yarn":
        scaling = _yarn(rope, config, int(head_dim * fraction), theta)
    else:
        scaling = tuple(float(rope[key]) for key in (LLAMA3 if kind == "llama3" else ["factor"]))
    if not scaling[0] > 0:
        raise Refusal(f"the rotary factor must be positive, not {scaling[0]}")
    return {"rope_theta": theta, "rope_type": kind, "rope_scaling": scaling}


def _yarn(rope: Config, config: Config, channels: int, theta: float) -> tuple[float, ...]:
    original = rope.get("original_max_position_embeddings") or config["max_position_embeddings"]
    factor = float(rope.get("factor") or config["max_position_embeddings"] / original)

    def pair_that_turns(times: float) -> float:  # over the original context
        return channels * math.log(original / (2 * math.pi * times)) / (2 * math.log(theta))

    def amplitude(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    first = pair_that_turns(rope.get("beta_fast") or 32)
    last = pair_that_turns(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, channels - 1)
    both = rope.get("mscale") and rope.get("mscale_all_dim")
    usual = amplitude(rope["mscale"]) / amplitude(rope["mscale_all_dim"]) if both else amplitude(1)
    return factor, first, last + 0.001 * (first == last), float(rope.get("attention_factor", usual))


def layer_types(config: Config, known: Sequence[str]) -> list[str] | None:
    kinds = config.get("layer_types")
    for kind in kinds or ():
        if kind not in known:
            only = ", ".join(known)
            raise Refusal(f"layer_types has {kind!r}, which is not implemented for this family, only {only}")
    if kinds and len(kinds) != config["num_hidden_layers"]:
        raise Refusal(f"layer_types has {len(kinds)} entries for {config['num_hidden_layers']} layers")
    return kinds or None


def windows(config: Config, usually_sliding: list[bool]) -> tuple[int, ...]:
    """Returns each layer's window, or () if none has one. layer_types, where there is that key, says which do."""
    kinds = layer_types(config, ("full_attention", "sliding_attention"))
    sliding = [kind == "sliding_attention" for kind in kinds] if kinds else usually_sliding
    config = with_defaults(config, "sliding_window") if any(sliding) else config
    if not any(sliding) or config["sliding_window"] is None:
        return ()
    return tuple(size(config, "sliding_window") if slides else 0 for slides in sliding)
