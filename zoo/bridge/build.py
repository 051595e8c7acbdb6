"""transformers' model for a config, without weights, and stand-ins for its layers. No remote code is ever run."""

import contextlib
import copy
import json
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from common.errors import Refusal


@contextlib.contextmanager
def refusing(what: str) -> Iterator[None]:
    """transformers' code may raise anything. A Refusal from inside says what `what` does."""
    try:
        yield
    except Refusal as does:
        whole = str(does).startswith("the bridge")
        raise does if whole else Refusal(f"the bridge cannot run this model: {what} {does}") from None
    except Exception as error:
        why = f"{type(error).__name__}: {' '.join(str(error).split())[:150]}"
        raise Refusal(f"the bridge cannot run this model: {what} does not work on its own ({why})") from None


def classes(text: str) -> tuple[tuple[Any, Any], tuple[Any, Any]]:
    """The class and config of the whole model, which may also see, and those of its text model."""
    kind, version = json.loads(text).get("model_type"), transformers.__version__
    if kind not in transformers.CONFIG_MAPPING:
        raise Refusal(
            f"the architecture {kind!r} is known neither here nor to transformers {version}. If it is new: pip install "
            "--upgrade transformers. A model's own code (trust_remote_code) is never run"
        )
    with tempfile.TemporaryDirectory() as folder, refusing("its config"):
        Path(folder, "config.json").write_text(text)
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        inner = getattr(config, "text_config", None) or config
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(inner), None)
    whole = getattr(transformers, (config.architectures or ["?"])[0], None) if inner is not config else None
    whole = whole or transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    other_task = any(
        "For" in name and not name.endswith(("CausalLM", "Generation")) for name in config.architectures or ()
    )
    if not (causal and whole) or other_task or config.is_encoder_decoder:
        raise Refusal(
            f"the architecture {(config.architectures or [kind])[0]} is no causal language model; an encoder, or a "
            "model with another head, needs a trainer such as transformers' own"
        )
    return (whole, config), (causal, inner)


def build(kind: Any, config: Any) -> Any:
    """In evaluation mode, so with no dropout. Vectors and buffers have their initial values, and matrices none."""
    with torch.device("meta"):
        model = kind._from_config(copy.deepcopy(config), attn_implementation="eager", dtype=torch.float32).eval()
    model.set_experts_implementation("eager")
    made: dict[Tensor, Tensor] = {}  # so that what is tied stays so
    for module in model.modules():
        vars(module).pop("_is_hf_initialized", None)
        for name, t in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if t.ndim < 2 or name in module._buffers:
                value = torch.full(t.shape, name == "weight", dtype=t.dtype)
                setattr(module, name, made.setdefault(t, value if name in module._buffers else nn.Parameter(value)))
    with torch.random.fork_rng([]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        model.initialize_weights()
    return model


def layers_of(model: Any, kind: type = nn.Module) -> tuple[str, str]:
    """The name of the model's body, and in that the name of its largest list of such layers."""
    lists = [(path, it) for path, it in model.named_modules() if isinstance(it, nn.ModuleList)]
    lists = [(path, layers) for path, layers in lists if any(isinstance(layer, kind) for layer in layers)]
    if not lists:
        raise Refusal("has no list of layers")
    path, _ = max(lists, key=lambda pair: sum(p.numel() for p in pair[1].parameters()))
    models = [name for name, it in model.named_modules() if isinstance(it, transformers.PreTrainedModel)]
    body = max((name for name in models if path.startswith(f"{name}.")), key=len)
    return body, path.removeprefix(f"{body}.")


def stand_in(module: nn.Module, forward: Callable[..., Any]) -> Any:
    """Has the module's attributes, and does something else."""
    twin = copy.copy(module)
    twin.__class__ = type(type(module).__name__, (type(module),), {"__module__": type(module).__module__})
    twin.__class__.forward = staticmethod(forward)
    return twin


def stored(module: nn.Module) -> dict[str, Tensor]:
    """What its files hold. A tied tensor comes under each of its names."""
    return module.state_dict(keep_vars=True)
