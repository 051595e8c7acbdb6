"""Translates between a Hugging Face config.json and a model's shape.

The dense families are here, and more in zoo/. Any other model goes through the bridge, zoo/_bridge.py.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, NamedTuple

from checkpoint import decoding as quantised
from common.errors import Refusal, _warn
from model import GPT
from zoo import configs, forks, gpt_oss, mistral3, qwen3_5, qwen3_moe
from zoo.bridge import model as _bridge
from zoo.configs import ATTENTION, LLAMA3, SIZES, Config


def _llama(config: Config) -> GPT:
    biases: tuple[str, ...] = ATTENTION if config.get("attention_bias") else ()
    biases += ("gate_proj", "up_proj", "down_proj") if config.get("mlp_bias") else ()
    fields = configs.common(config)
    configs.layer_types(config, ["full_attention"])
    return GPT(**fields, biases=biases)


def _mistral(config: Config) -> GPT:
    fields = configs.common(config)
    return GPT(**fields, windows=configs.windows(config, [True] * fields["n_layer"]))


def _qwen_windows(config: Config) -> tuple[int, ...]:
    first = config.get("max_window_layers", 28)
    windows = configs.windows(config, [layer >= first for layer in range(config["num_hidden_layers"])])
    return windows if config.get("use_sliding_window") else ()


def _qwen2(config: Config) -> GPT:
    return GPT(**configs.common(config), biases=ATTENTION[:3], windows=_qwen_windows(config))  # no key says so


def _qwen3(config: Config) -> GPT:
    fields = configs.common(config | {"head_dim": config.get("head_dim") or 128})
    biases = ATTENTION if config.get("attention_bias") else ()
    return GPT(**fields, qk_norm=True, biases=biases, windows=_qwen_windows(config))


class _Family(NamedTuple):
    name: str  # of its classes in transformers
    read: Callable[[Config], GPT]
    in_pieces: bool = False  # it is published with a set of tensors for each expert
    carries: bool = False  # and with tensors that are not trained here, such as prediction heads
    in_4x: bool = True  # transformers 4.x knows it


_FAMILIES = {
    "llama": _Family("Llama", _llama),
    "mistral": _Family("Mistral", _mistral),
    "qwen2": _Family("Qwen2", _qwen2),
    "qwen3": _Family("Qwen3", _qwen3),
    "qwen3_moe": _Family("Qwen3Moe", qwen3_moe.read, in_pieces=True),
    "gpt_oss": _Family("GptOss", gpt_oss.read),
    "qwen3_5_text": _Family("Qwen3_5", qwen3_5.read, carries=True, in_4x=False),
    "qwen3_5_moe_text": _Family("Qwen3_5Moe", qwen3_5.read_moe, carries=True, in_4x=False),
    "ministral3": _Family("Ministral3", mistral3.read, in_4x=False),
}
_WRAPPERS = {  # models that also see: their class in transformers, and the family inside unless that says otherwise
    "qwen3_5": ("Qwen3_5", "qwen3_5_text"),
    "qwen3_5_moe": ("Qwen3_5Moe", "qwen3_5_moe_text"),
    "mistral3": ("Mistral3", "mistral"),
}


def read_config(config: dict[str, Any], name: object, tensor_names: Collection[str] | None = None) -> GPT:
    """The model in a config from transformers 4.x or 5.x. What is not implemented is refused."""
    try:
        return _read(config, tensor_names)
    except (Refusal, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise Refusal(f"{name}: {error}") from None
    except KeyError as error:
        raise Refusal(f"{name} lacks {error}") from None


def _is_bridged(config: Config) -> bool:
    return config.get("model_type") not in _FAMILIES | _WRAPPERS


def text_of(config: Config) -> Config:
    """The text model's config: the one inside a model that also sees, or else `config` itself."""
    if config.get("model_type") not in _WRAPPERS:
        return (config.get("text_config") or {}) | config if _is_bridged(config) else config
    inner = config.get("text_config") or config | {"model_type": None}
    outer = {key: config[key] for key in ("quantization_config", "tie_word_embeddings") if key in config}
    kind = inner.get("model_type") or _WRAPPERS[config["model_type"]][1]
    return inner | outer | {"model_type": kind, "architectures": None}


def _read(config: Config, tensor_names: Collection[str] | None) -> GPT:
    text = text_of(config)
    kind = text.get("model_type")
    if text.get("quantization_config"):
        quantised.check(text["quantization_config"])
    if _is_bridged(config):
        return _bridge.read(config)
    if kind not in _FAMILIES:
        raise Refusal(f"the architecture {kind!r} is not implemented; these are: {', '.join(_FAMILIES | _WRAPPERS)}")
    classes = [f"{_FAMILIES[kind].name}ForCausalLM".lower()]
    if text is not config:
        classes.append(f"{_WRAPPERS[config['model_type']][0]}ForConditionalGeneration".lower())
    if any(not a.lower().endswith(tuple(classes)) for a in config.get("architectures") or ()):
        raise Refusal(f"the architecture {config['architectures']} is not implemented, only causal language models")
    if text is not config and tensor_names:  # both configs have the key, and published ones disagree
        text["tie_word_embeddings"] = not any(name.endswith("lm_head.weight") for name in tensor_names) and (
            config.get("tie_word_embeddings", True) or config.get("text_config", {}).get("tie_word_embeddings")
        )
    return forks.restored(_FAMILIES[kind].read(text), config.get(forks.KEY, {}))


def arrangement(config: Config) -> dict[str, Any]:
    """How the family's files are usually arranged."""
    family = _FAMILIES[text_of(config)["model_type"]]
    return {"in_pieces": family.in_pieces, "carries": family.carries or config["model_type"] in _WRAPPERS}


def text_modules(config: Config) -> str:
    """What the names of the text model's modules begin with in transformers, however its files name the tensors."""
    return "model.language_model." if "text_config" in config and not _is_bridged(config) else "model."


def check_trainable(config: Config, name: object, block_size: int) -> None:
    """What is not implemented, and matters only to training or to long rows."""
    config = {} if _is_bridged(config) else text_of(config)
    if "attn_factor" in configs.rope_of(config):
        _warn(f"{name}/config.json: attn_factor is ignored, as transformers ignores it; attention_factor is not")
    chunks = config.get("dual_chunk_attention_config")
    if chunks and block_size > (plain := chunks.get("chunk_size", 0) - chunks.get("local_size", 0)):
        raise Refusal(
            f"{name}/config.json: dual_chunk_attention_config is not implemented; keep block_size within {plain}"
        )
    if config.get("attention_dropout"):
        raise Refusal(
            f"{name}/config.json: attention_dropout={config['attention_dropout']} is not implemented; set it to 0 in "
            "a copy of the model's folder, and see the setting dropout"
        )


def write_config(c: GPT, original: dict[str, Any], dtype: str, context: int) -> dict[str, Any]:
    """All of `c`: in the usual keys, and under one more key whatever those cannot say."""
    if isinstance(c, _bridge.Bridged):
        dropped = ("auto_map", "quantization_config", "torch_dtype")
        return {key: value for key, value in original.items() if key not in dropped} | {"dtype": dtype}
    config = _usual_keys(c, {key: value for key, value in original.items() if key != forks.KEY}, dtype, context)
    as_read_back = replace(read_config(config, "the checkpoint's config"), tie_embeddings=c.tie_embeddings)
    more = forks.beyond(c, as_read_back)
    return config | {forks.KEY: more} if more else config


def _usual_keys(c: GPT, original: Config, dtype: str, context: int) -> Config:
    """In the form of transformers 4.x, which 5.x reads too; 4.x would silently misread the rotary part of 5.x's."""
    kind = original.get("model_type") or ("qwen3" if c.qk_norm else "qwen2" if c.biases else "llama")
    if kind in _WRAPPERS or not _FAMILIES[kind].in_4x:
        return _as_it_was_read(original, dtype, context)
    dropped = ("rope_parameters", "dtype", "transformers_version", "auto_map", "quantization_config")
    kept = {key: value for key, value in original.items() if key not in dropped}
    new = {"bos_token_id": None, "eos_token_id": None, "attention_bias": "o_proj" in c.biases, "hidden_act": "silu"}
    return (kept or new) | {
        "model_type": kind,
        "architectures": [f"{_FAMILIES[kind].name}ForCausalLM"],
        **{theirs: getattr(c, ours) for ours, theirs in SIZES.items()},
        "tie_word_embeddings": c.tie_embeddings,
        "rms_norm_eps": c.norm_eps,
        "rope_theta": c.rope_theta,
        "rope_scaling": _rope_scaling(c, original),
        **({"max_position_embeddings": context} if context > (original.get("max_position_embeddings") or 0) else {}),
        "torch_dtype": dtype,
    }


def _as_it_was_read(original: Config, dtype: str, context: int) -> Config:
    config = {key: value for key, value in original.items() if key not in ("quantization_config", "torch_dtype")}
    if "text_config" in config:
        return config | {"dtype": dtype, "text_config": _as_it_was_read(config["text_config"], dtype, context)}
    if config.get("architectures", "absent") is None:  # it was taken out of a model that also sees
        config["architectures"] = [f"{_FAMILIES[config['model_type']].name}ForCausalLM"]
    if context > config.get("max_position_embeddings", context) and "factor" not in configs.rope_of(config):
        config["max_position_embeddings"] = context
    if config.get("model_type") == "ministral3":
        config["llama_4_scaling"] = mistral3._for_vllm(config)
    return config | {"dtype": dtype}


def _rope_scaling(c: GPT, original: Config) -> Config | None:
    if c.rope_scaling and c.rope_type == "llama3":
        return dict(zip(LLAMA3, c.rope_scaling)) | {"rope_type": "llama3", LLAMA3[-1]: int(c.rope_scaling[-1])}
    scaling = {key: value for key, value in configs.rope_of(original).items() if key != "rope_theta"}
    if c.rope_type == "yarn" and scaling:  # neither may follow a max_position_embeddings that has grown
        scaling.setdefault("original_max_position_embeddings", original.get("max_position_embeddings"))
        scaling["factor"] = c.rope_scaling[0]
    unscaled_by_default = type(c) is GPT  # other families may take a null for their own usual scaling
    return None if unscaled_by_default and not c.rope_scaling else scaling or None
