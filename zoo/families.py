"""Translates between a Hugging Face config.json and a model.

The dense families are here, and the others have files of their own. A model that no family claims goes through
zoo/bridge/.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, NamedTuple

from common.errors import Refusal, warn
from layers import quantised
from layers.architecture import Model
from model import GPT
from zoo import configs, forks, gpt_oss, mistral3, names, qwen3_5, qwen3_moe, stock
from zoo.bridge import model as bridge
from zoo.configs import ATTENTION, LLAMA3, SIZES, Config
from zoo.names import TensorNames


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
    if not config.get("use_sliding_window"):
        configs.layer_types(config, ("full_attention", "sliding_attention"))
        return ()
    first = configs.with_defaults(config, "max_window_layers")["max_window_layers"]
    return configs.windows(config, [layer >= first for layer in range(config["num_hidden_layers"])])


def _qwen2(config: Config) -> GPT:
    return GPT(**configs.common(config), biases=ATTENTION[:3], windows=_qwen_windows(config))  # no key has the biases


def _qwen3(config: Config) -> GPT:
    fields = configs.common(configs.with_defaults(config, "head_dim"))
    biases = ATTENTION if config.get("attention_bias") else ()
    return GPT(**fields, qk_norm=True, biases=biases, windows=_qwen_windows(config))


def _write(model: GPT, original: Config, dtype: str, context: int) -> Config:
    """Writes all of the model: in the usual keys, and under one more key whatever those cannot say."""
    original = {key: value for key, value in original.items() if key != forks.KEY}
    kind = original.get("model_type") or ("qwen3" if model.qk_norm else "qwen2" if model.biases else "llama")
    if kind in _WRAPPERS or not FAMILIES[kind].in_4x:
        config = _as_it_was_read(original, dtype, context)
    else:
        config = _for_4x_and_5x(model, kind, original, dtype, context)
    read_back: Any = read_config(config, "the checkpoint's config")
    differences = forks.differences(model, replace(read_back, tie_embeddings=model.tie_embeddings))
    return config | {forks.KEY: differences} if differences else config


def _tensor_names(model: Model, config: Config, stored: Collection[str]) -> TensorNames:
    family = family_of(config)
    carries = family.carries or config["model_type"] in _WRAPPERS
    return names.hand_written(model.units(), stored, family.split_experts, carries)


class Family(NamedTuple):
    name: str  # of its classes in transformers
    read: Callable[[Config], Model]
    split_experts: bool = False  # it is published with a set of tensors for each expert
    carries: bool = False  # it is published with tensors that are not trained here, such as prediction heads
    in_4x: bool = True  # transformers 4.x knows it
    write: Callable[[Any, Config, str, int], Config] = _write  # (model, the source's config, dtype, context)
    tensor_names: Callable[[Any, Config, Collection[str]], TensorNames] = _tensor_names


FAMILIES = {
    "llama": Family("Llama", _llama),
    "mistral": Family("Mistral", _mistral),
    "qwen2": Family("Qwen2", _qwen2),
    "qwen3": Family("Qwen3", _qwen3),
    "qwen3_moe": Family("Qwen3Moe", qwen3_moe.read, split_experts=True),
    "gpt_oss": Family("GptOss", gpt_oss.read),
    "qwen3_5_text": Family("Qwen3_5", qwen3_5.read, carries=True, in_4x=False),
    "qwen3_5_moe_text": Family("Qwen3_5Moe", qwen3_5.read_moe, carries=True, in_4x=False),
    "ministral3": Family("Ministral3", mistral3.read, in_4x=False),
}
_BRIDGE = Family("", bridge.read, write=bridge.write, tensor_names=bridge.tensor_names)
_WRAPPERS = {  # models that also see: their class in transformers, and the family inside unless that says otherwise
    "qwen3_5": ("Qwen3_5", "qwen3_5_text"),
    "qwen3_5_moe": ("Qwen3_5Moe", "qwen3_5_moe_text"),
    "mistral3": ("Mistral3", "mistral"),
}


def is_hand_written(config: Config) -> bool:
    return config.get("model_type") in FAMILIES | _WRAPPERS


def family_of(config: Config) -> Family:
    """A model from scratch has no config yet, and is written as a dense family."""
    if config and not is_hand_written(config):
        return _BRIDGE
    kind = text_of(config).get("model_type", "llama")
    if kind not in FAMILIES:
        raise Refusal(f"the architecture {kind!r} is not implemented; these are: {', '.join(FAMILIES | _WRAPPERS)}")
    return FAMILIES[kind]


def read_config(config: Config, name: object, stored: Collection[str] = ()) -> Model:
    """Reads a config from transformers 4.x or 5.x. `stored` has the files' tensor names, where those are known."""
    try:
        text = text_of(config)
        if text.get("quantization_config"):
            quantised.check_config(text["quantization_config"])
        if not is_hand_written(config):
            return bridge.read(config)
        family = family_of(config)
        _check_architectures(config, family)
        if text is not config and stored:  # both configs have the key, and published ones disagree
            said = config.get("tie_word_embeddings", True) or config.get("text_config", {}).get("tie_word_embeddings")
            text["tie_word_embeddings"] = said and not any(tensor.endswith("lm_head.weight") for tensor in stored)
        return forks.restore(family.read(text), config.get(forks.KEY, {}))
    except Refusal as error:
        raise Refusal(f"{name}: {error}") from None
    except KeyError as error:
        raise Refusal(f"{name} lacks {error}") from None
    except (TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        if stock.is_a_sound_config(config):  # then the mistake is in the reader
            raise
        raise Refusal(f"{name}: {error}") from None


def _check_architectures(config: Config, family: Family) -> None:
    classes = [f"{family.name}ForCausalLM".lower()]
    if config["model_type"] in _WRAPPERS:
        classes.append(f"{_WRAPPERS[config['model_type']][0]}ForConditionalGeneration".lower())
    if any(not name.lower().endswith(tuple(classes)) for name in config.get("architectures") or ()):
        raise Refusal(f"the architecture {config['architectures']} is not implemented, only causal language models")


def text_of(config: Config) -> Config:
    """Returns the text model's config: the one inside a model that also sees, or else `config` itself."""
    if not is_hand_written(config):
        return (config.get("text_config") or {}) | config
    if config["model_type"] not in _WRAPPERS:
        return config
    inner = config.get("text_config") or config | {"model_type": None}
    outer = {key: config[key] for key in ("quantization_config", "tie_word_embeddings") if key in config}
    kind = inner.get("model_type") or _WRAPPERS[config["model_type"]][1]
    return inner | outer | {"model_type": kind, "architectures": None}


def context_of(config: Config) -> int | None:
    text = text_of(config)
    return text.get("max_position_embeddings") or text.get("n_positions")


def text_only(config: Config, model: Model, name: str) -> tuple[Config, Model]:
    """Leaves any vision tower out of a config and its model."""
    if is_hand_written(config):
        return text_of(config) | {"tie_word_embeddings": model.tie_embeddings}, model
    if config.get("text_config"):
        config = config["text_config"] | {key: config[key] for key in config.keys() & {"quantization_config"}}
    return config, read_config(config, name)


def text_modules(config: Config) -> str:
    """Returns what the names of the text model's modules begin with in transformers, whatever the files have."""
    return "model.language_model." if "text_config" in config and is_hand_written(config) else "model."


def check_trainable(config: Config, name: object, block_size: int) -> None:
    """Refuses what is not implemented, and matters only to training or to long sequences."""
    config = text_of(config) if is_hand_written(config) else {}
    if "attn_factor" in configs.rope_of(config):
        warn(f"{name}/config.json: attn_factor is ignored, as transformers ignores it; attention_factor is not")
    if chunks := config.get("dual_chunk_attention_config"):
        longest = chunks.get("chunk_size", 0) - chunks.get("local_size", 0)
        if block_size > longest:
            raise Refusal(
                f"{name}/config.json: dual_chunk_attention_config is not implemented; keep block_size within {longest}"
            )
    if config.get("attention_dropout"):
        raise Refusal(
            f"{name}/config.json: attention_dropout={config['attention_dropout']} is not implemented; set it to 0 in "
            "a copy of the model's folder, and see the setting dropout"
        )


def _for_4x_and_5x(model: GPT, kind: str, original: Config, dtype: str, context: int) -> Config:
    """Writes the form of transformers 4.x, which 5.x reads too. 4.x would silently misread 5.x's rotary keys."""
    dropped = ("rope_parameters", "dtype", "transformers_version", "auto_map", "quantization_config")
    kept = {key: value for key, value in original.items() if key not in dropped}
    new = {"bos_token_id": None, "eos_token_id": None, "attention_bias": "o_proj" in model.biases, "hidden_act": "silu"}
    return (kept or new) | {
        "model_type": kind,
        "architectures": [f"{FAMILIES[kind].name}ForCausalLM"],
        **{key: getattr(model, field) for field, key in SIZES.items()},
        "tie_word_embeddings": model.tie_embeddings,
        "rms_norm_eps": model.norm_eps,
        "rope_theta": model.rope_theta,
        "rope_scaling": _rope_scaling(model, original),
        **({"max_position_embeddings": context} if context > (original.get("max_position_embeddings") or 0) else {}),
        "torch_dtype": dtype,
    }


def _as_it_was_read(original: Config, dtype: str, context: int) -> Config:
    config = {key: value for key, value in original.items() if key not in ("quantization_config", "torch_dtype")}
    if "text_config" in config:
        return config | {"dtype": dtype, "text_config": _as_it_was_read(config["text_config"], dtype, context)}
    if config.get("architectures", "absent") is None:  # it was taken out of a model that also sees
        config["architectures"] = [f"{FAMILIES[config['model_type']].name}ForCausalLM"]
    if context > config.get("max_position_embeddings", context) and "factor" not in configs.rope_of(config):
        config["max_position_embeddings"] = context
    if config.get("model_type") == "ministral3":
        config["llama_4_scaling"] = mistral3.scaling_for_vllm(config)
    return config | {"dtype": dtype}


def _rope_scaling(model: GPT, original: Config) -> Config | None:
    if model.rope_scaling and model.rope_type == "llama3":
        return dict(zip(LLAMA3, model.rope_scaling)) | {"rope_type": "llama3", LLAMA3[-1]: int(model.rope_scaling[-1])}
    scaling = {key: value for key, value in configs.rope_of(original).items() if key != "rope_theta"}
    if model.rope_type == "yarn" and scaling:  # neither may follow a max_position_embeddings that has grown
        scaling.setdefault("original_max_position_embeddings", original.get("max_position_embeddings"))
        scaling["factor"] = model.rope_scaling[0]
    unscaled_by_default = type(model) is GPT  # other families may take a null for their own usual scaling
    return None if unscaled_by_default and not model.rope_scaling else scaling or None
