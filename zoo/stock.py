"""Asks transformers what the stock model of a config is, so that a fork's model can be told from it.

Importing its models takes seconds. So nothing here runs at the start of a stock run, and verdicts are cached.
"""

import contextlib
import json
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from common import fingerprint, host
from model import GPT
from zoo import mathematics
from zoo.configs import SIZES, Config
from zoo.experts import Mixture


def _without_weights(config: Config) -> Any:
    import transformers

    from zoo.bridge.build import without_fla

    without_effect = ("quantization_config", "auto_map", "dtype", "torch_dtype")
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.float32}
    with tempfile.TemporaryDirectory() as folder, without_fla(), torch.device("meta"):
        Path(folder, "config.json").write_text(json.dumps({key: config[key] for key in config.keys() - without_effect}))
        theirs = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        return transformers.AutoModelForCausalLM.from_config(theirs, **options).eval()


def is_a_sound_config(config: Config) -> bool:
    try:
        _without_weights(config)
    except Exception:  # transformers' errors have no common base
        return False
    return True


def lacks(text_config: Config, names: set[str]) -> set[str]:
    """Returns those of the tensors that the stock model does not have. Of a family that it cannot build, none."""
    with contextlib.suppress(Exception):
        return names - _without_weights(text_config).state_dict().keys()
    return set()


def computes(text_config: Config, model: GPT) -> bool:
    """Whether the stock model of that config computes what `model` does."""
    narrow, ours = mathematics.probed(model)
    names = sorted(name for unit in narrow.units() for name in unit.full_shapes)
    key = fingerprint.of_bytes(json.dumps([version("transformers"), text_config, ours, names]).encode())
    verdict = host.cache_dir() / f"stock-{key}"
    if not verdict.exists() and _agrees(text_config, narrow, ours):
        with contextlib.suppress(OSError):
            verdict.touch()
        return True
    return verdict.exists()


@torch.no_grad()
def _agrees(config: Config, narrow: GPT, ours: mathematics.Fingerprint) -> bool:
    config = config | {key: getattr(narrow, field) for field, key in SIZES.items()} | {"pad_token_id": None}
    if config.get("shared_expert_intermediate_size"):
        config["shared_expert_intermediate_size"] = narrow.n_hidden
    if isinstance(narrow, Mixture):
        config["intermediate_size" if config["model_type"] == "gpt_oss" else "moe_intermediate_size"] = (
            narrow.expert_width
        )
    if window := max(narrow.windows, default=0):
        config["sliding_window"] = mathematics.shortened(window)
    config |= {"bos_token_id": None, "eos_token_id": None}
    try:
        theirs = _without_weights(config)
    except Exception:  # transformers cannot open such a checkpoint either
        return True

    units = narrow.units()
    by_kind = {kind: mathematics.weights_of(unit) for kind, unit in {unit.kind: unit for unit in units}.items()}
    weights = {unit.prefix + name: t for unit in units for name, t in by_kind[unit.kind].items()}
    if narrow.tie_embeddings:
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"]
    if {name: t.shape for name, t in theirs.state_dict().items()} != {name: t.shape for name, t in weights.items()}:
        return False
    theirs.load_state_dict(weights, assign=True)
    body = theirs.model
    body.rotary_emb = type(body.rotary_emb)(theirs.config)  # its frequencies were on the meta device

    outputs = []

    def note_and_replace(module: Any, inputs: tuple) -> tuple:
        """What enters a layer or the last norm is the output of the unit before it."""
        outputs.append(inputs[0])
        return mathematics.input_of(narrow.n_embd), *inputs[1:]

    for module in (*body.layers, body.norm):
        module.register_forward_pre_hook(note_and_replace)
    tokens = mathematics.TOKENS
    result = theirs(tokens, torch.ones_like(tokens), position_ids=mathematics.POSITIONS, use_cache=False)
    return not mathematics.difference(ours, [mathematics.summary(output) for output in (*outputs, result.logits)])
