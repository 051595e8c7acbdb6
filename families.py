"""Translates between a Hugging Face config.json and a model's shape. The dense families are here, more in zoo/."""

from collections.abc import Callable
from typing import Any, NamedTuple

from model import GPT
from refusal import Refusal
from zoo import configs, gpt_oss, quantised, qwen3_moe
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


_FAMILIES = {
    "llama": _Family("Llama", _llama),
    "mistral": _Family("Mistral", _mistral),
    "qwen2": _Family("Qwen2", _qwen2),
    "qwen3": _Family("Qwen3", _qwen3),
    "qwen3_moe": _Family("Qwen3Moe", qwen3_moe.read, in_pieces=True),
    "gpt_oss": _Family("GptOss", gpt_oss.read),
}


def read_config(config: dict[str, Any], name: object) -> GPT:
    """The model in a config from transformers 4.x or 5.x. What is not implemented is refused."""
    try:
        return _read(config)
    except (Refusal, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise Refusal(f"{name}: {error}") from None
    except KeyError as error:
        raise Refusal(f"{name} lacks {error}") from None


def _read(config: Config) -> GPT:
    kind = config.get("model_type")
    if kind not in _FAMILIES:
        raise Refusal(f"the architecture {kind!r} is not implemented; these are: {', '.join(_FAMILIES)}")
    family = _FAMILIES[kind]
    if any(not a.lower().endswith(f"{family.name}ForCausalLM".lower()) for a in config.get("architectures") or ()):
        raise Refusal(f"the architecture {config['architectures']} is not implemented, only causal language models")
    if config.get("quantization_config"):
        quantised.check(config["quantization_config"])
    return family.read(config)


def in_pieces(config: Config) -> bool:
    return _FAMILIES[config["model_type"]].in_pieces


def check_trainable(config: Config, name: object) -> None:
    """What changes the mathematics of training alone."""
    if config.get("attention_dropout"):
        raise Refusal(
            f"{name}/config.json: attention_dropout={config['attention_dropout']} is not implemented; set it to 0 in "
            "a copy of the model's folder, and see the setting dropout"
        )


def sliding_window(config: dict[str, Any]) -> int | None:
    """The longest context for which the model's attention is plain causal attention, if there is a limit."""
    sliding = config["model_type"] in ("mistral", "gpt_oss")
    if config["model_type"].startswith("qwen") and config.get("use_sliding_window"):
        kinds, full_layers = config.get("layer_types"), config.get("max_window_layers", 28)
        sliding = "sliding_attention" in kinds if kinds else full_layers < config["num_hidden_layers"]
    return config.get("sliding_window", 4096) if sliding else None


def write_config(c: GPT, original: dict[str, Any], dtype: str, context: int) -> dict[str, Any]:
    """In the form of transformers 4.x, which 5.x reads too; 4.x would silently misread the rotary part of 5.x's."""
    kind = original.get("model_type") or ("qwen3" if c.qk_norm else "qwen2" if c.biases else "llama")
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
        "max_position_embeddings": max(context, original.get("max_position_embeddings") or 0),
        "torch_dtype": dtype,
    }


def _rope_scaling(c: GPT, original: Config) -> Config | None:
    if c.rope_scaling and c.rope_type == "llama3":
        return dict(zip(LLAMA3, c.rope_scaling)) | {"rope_type": "llama3", LLAMA3[-1]: int(c.rope_scaling[-1])}
    scaling = {key: value for key, value in configs.rope_of(original).items() if key != "rope_theta"}
    if c.rope_type == "yarn" and scaling:  # neither may follow a max_position_embeddings that has grown
        scaling.setdefault("original_max_position_embeddings", original.get("max_position_embeddings"))
        scaling["factor"] = c.rope_scaling[0]
    unscaled_by_default = type(c) is GPT  # other families may take a null for their own usual scaling
    return None if unscaled_by_default and not c.rope_scaling else scaling or None
