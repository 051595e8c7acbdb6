"""Builds transformers' model without weights, and runs it with stand-ins for its layers. No remote code is run."""

import contextlib
import copy
import json
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils import _pytree as pytree

from common.errors import Refusal
from layers.unit import Weights
from zoo.bridge import kernels

Arguments = tuple[tuple, dict[str, Any]]  # the args and kwargs that a layer takes beside its input


@contextlib.contextmanager
def refusing(what: str) -> Iterator[None]:
    """Turns any error into a Refusal. A Refusal from inside is a predicate, and gets `what` as its subject."""
    try:
        yield
    except Refusal as refusal:
        has_subject = str(refusal).startswith("the bridge")
        raise refusal if has_subject else Refusal(f"the bridge cannot run this model: {what} {refusal}") from None
    except Exception as error:
        why = f"{type(error).__name__}: {' '.join(str(error).split())[:150]}"
        raise Refusal(f"the bridge cannot run this model: {what} does not work on its own ({why})") from None


@contextlib.contextmanager
def without_fla() -> Iterator[None]:
    """A layer that finds fla-core as it is imported calls its kernels, which can be neither measured nor checked."""
    imported = sys.modules.pop("fla", None)
    sys.modules["fla"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules["fla"]
        sys.modules.update({"fla": imported} if imported else {})


@without_fla()
def builders(text: str) -> tuple[Callable[[], Any], Callable[[], Any]]:
    """Takes a config's JSON, and returns functions that build the whole model and its text model."""
    kind = json.loads(text).get("model_type")
    if kind not in transformers.CONFIG_MAPPING:
        raise Refusal(
            f"the architecture {kind!r} is known neither here nor to transformers {transformers.__version__}. If it is "
            "new: pip install --upgrade transformers. A model's own code (trust_remote_code) is never run"
        )
    with tempfile.TemporaryDirectory() as folder, refusing("its config"):
        Path(folder, "config.json").write_text(text)
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        text_config = getattr(config, "text_config", None) or config
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(text_config), None)
    whole = getattr(transformers, (config.architectures or ["?"])[0], None) if text_config is not config else None
    whole = whole or transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if not causal and text_config is not config and type(text_config) in transformers.MODEL_MAPPING:
        causal = _with_a_head(transformers.MODEL_MAPPING[type(text_config)])
        text_config.tie_word_embeddings = getattr(config, "tie_word_embeddings", False)
    architectures = config.architectures or [kind]
    other_task = any("For" in name and not name.endswith(("CausalLM", "Generation")) for name in architectures)
    if not (causal and whole) or other_task or config.is_encoder_decoder:
        raise Refusal(
            f"the architecture {architectures[0]} is no causal language model; an encoder, or a "
            "model with another head, needs a trainer such as transformers' own"
        )
    return partial(_build, whole, config), partial(_build, causal, text_config)


def _with_a_head(body_class: Any) -> type:
    """Some models that also see, such as Qwen3-VL, have no class for their text model with its head."""

    class TextModel(body_class.__base__):
        __module__ = body_class.__module__  # transformers reads that module, to learn what attention it can take
        _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}

        def __init__(self, config: Any) -> None:
            super().__init__(config)
            self.model = body_class(config)
            self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
            self.post_init()

        def forward(self, **inputs: Any) -> Any:
            return SimpleNamespace(logits=self.lm_head(self.model(**inputs).last_hidden_state))

    return TextModel


def _build(model_class: Any, config: Any) -> Any:
    """Returns the model with dropout off. Vectors and buffers have their initial values, and matrices no storage."""
    with torch.device("meta"):
        model = model_class._from_config(copy.deepcopy(config), attn_implementation="eager", dtype=torch.float32).eval()
    model.set_experts_implementation("eager")
    made: dict[Tensor, Tensor] = {}  # tied tensors stay tied
    for module in model.modules():
        vars(module).pop("_is_hf_initialized", None)
        for name, t in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if t.ndim < 2 or name in module._buffers:
                value = torch.full(t.shape, name == "weight", dtype=t.dtype)
                setattr(
                    module,
                    name,
                    made.setdefault(t, value if name in module._buffers else nn.Parameter(value, t.requires_grad)),
                )
    with torch.random.fork_rng([]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        model.initialize_weights()
    return model


def find_layers(model: nn.Module, kind: type = nn.Module) -> tuple[str, str]:
    """Returns the path of the model's body, and the path in that body of the largest list of such layers."""
    lists = [(path, module) for path, module in model.named_modules() if isinstance(module, nn.ModuleList)]
    lists = [(path, layers) for path, layers in lists if any(isinstance(layer, kind) for layer in layers)]
    if not lists:
        raise Refusal("has no list of layers")
    path, _ = max(lists, key=lambda pair: sum(p.numel() for p in pair[1].parameters()))
    models = [name for name, module in model.named_modules() if isinstance(module, transformers.PreTrainedModel)]
    body = max((name for name in models if path.startswith(f"{name}.")), key=len)
    return body, path.removeprefix(f"{body}.")


def stand_in(module: nn.Module, forward: Callable[..., Any]) -> Any:
    """Returns a module that shares this one's attributes, but has another forward."""
    twin = copy.copy(module)
    twin.__class__ = type(type(module).__name__, (type(module),), {"__module__": type(module).__module__})
    twin.__class__.forward = staticmethod(forward)
    return twin


def stored(module: nn.Module) -> Weights:
    """Returns what a checkpoint holds of the module. A tied tensor comes under each of its names."""
    return module.state_dict(keep_vars=True)


class _Reached(BaseException):
    """Stops the body's forward at a layer, and carries that layer's input and arguments."""


class Body:
    """Runs the module that calls a text model's layers. A stand-in takes each layer's place, and calls `visit`."""

    def __init__(self, text_model: Any) -> None:
        self.has_fused_attention = text_model._can_set_attn_implementation()
        text_model.config._attn_implementation = kernels.IMPLEMENTATION if self.has_fused_attention else "eager"
        text_model.config._experts_implementation = kernels.IMPLEMENTATION
        self.path, self.list_name = find_layers(text_model)  # such as "model" and "layers"
        self.module = text_model.get_submodule(self.path)
        self.module.warn_if_padding_and_no_attention_mask = lambda *_: None  # the warning would wait for the GPU
        self.layers: list[nn.Module] = list(self.module.get_submodule(self.list_name))
        for i, layer in enumerate(self.layers):
            self.module.get_submodule(self.list_name)[i] = stand_in(layer, partial(self._at_layer, i))
        self.tensors = {name: t for name, t in stored(self.module).items() if not name.startswith(f"{self.list_name}.")}
        self.extra_outputs: dict[int, list[Any]] = {}  # what follows the output, for each layer that returns a tuple

    @cache  # noqa: B019
    def on(self, device: torch.device) -> nn.Module:
        """Copies all but the layers, and moves the buffers. Each device needs a copy, as forward may cache tensors."""
        body = copy.deepcopy(self.module, {id(layer): layer for layer in self.module.get_submodule(self.list_name)})
        for name, t in body.named_buffers(remove_duplicate=False):
            owner, _, attribute = name.rpartition(".")
            if not name.startswith(f"{self.list_name}."):
                setattr(body.get_submodule(owner), attribute, t.to(device))
        return body

    def _at_layer(self, i: int, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else kwargs.pop("hidden_states")
        arguments = pytree.tree_map(lambda leaf: {} if isinstance(leaf, Mapping) else leaf, (args[1:], kwargs))
        return self.as_returned(i, self._visit(i, x, arguments))

    def as_returned(self, i: int, y: Tensor) -> Any:
        return (y, *self.extra_outputs[i]) if i in self.extra_outputs else y

    def run(
        self,
        visit: Callable[[int, Tensor, Arguments], Tensor],
        x: Tensor,
        w: Weights | None = None,
        positions: Tensor | None = None,
    ) -> Any:
        """With `w`, x holds tokens. Without, the input and the weights are NaN, which marks all that they affect."""
        inputs: dict[str, Any] = {"input_ids": x}
        if w is None:
            nan = x.new_full((), torch.nan)
            w = {name: nan.expand(t.shape) for name, t in self.tensors.items()}
            inputs = {"inputs_embeds": nan.repeat(*x.shape[:2], self.module.get_input_embeddings().embedding_dim)}
        if not self.has_fused_attention:  # without a mask, transformers would read the positions' values to make one
            inputs["attention_mask"] = x.new_ones(x.shape[:2], dtype=torch.long)
        if positions is not None:
            inputs["position_ids"] = positions
        self._visit = visit
        return functional_call(self.on(x.device), w, (), inputs | {"use_cache": False}, tie_weights=False)

    def run_until(self, layer: int, x: Tensor, w: Weights | None = None, positions: Tensor | None = None) -> tuple:
        """Returns the input and the arguments that reach the layer, when all layers before it do nothing."""

        def visit(i: int, hidden: Tensor, arguments: Arguments) -> Tensor:
            if i == layer:
                raise _Reached(hidden, arguments)
            return hidden

        try:
            self.run(visit, x, w, positions)
        except _Reached as reached:
            return reached.args
        raise Refusal("is never called")

    @cache  # noqa: B019
    def constants(self, i: int, device: torch.device) -> Weights:
        """Returns layer i's buffers that no checkpoint holds."""
        return {name: t.to(device) for name, t in self.layers[i].named_buffers() if name not in stored(self.layers[i])}

    def flat_arguments(self, i: int, x: Tensor, positions: Tensor | None = None) -> tuple[list[Any], pytree.TreeSpec]:
        _, (args, kwargs) = self.run_until(i, x, positions=positions)
        return pytree.tree_flatten((args, kwargs, self.constants(i, x.device)))
