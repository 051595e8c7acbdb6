"""Takes transformers' model apart into units, by one forward pass with stand-ins for the layers. For example:

    what runs before the first layer, with model.embed_tokens.weight, is the embedding;
    the first layer, with the tensors under model.layers.0., is block0;
    what runs after the last layer, with model.norm.weight and lm_head.weight, is the head.

Beside its input, a layer may take only what follows from the input's shape, such as rotary tables.
"""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from common.errors import Refusal
from layers import meter
from layers.architecture import AttentionKind
from layers.lora import NOT_IN_PEFT
from layers.notes import Notes
from layers.unit import Template, Unit, Weights, bound
from model import GPT
from zoo.bridge import kernels
from zoo.bridge.build import Arguments, Body, builders, find_layers, refusing, stand_in, stored

_PROBES = (2, 7), (3, 11)  # two batch shapes (B, T), which show the dimensions of an argument that follow B or T
_EXTRA_OUTPUT = object()  # stands for whatever a layer returns beside its output
_kinds: list["_LayerKind"] = []  # a custom operator takes no objects, so it is handed an index into this list


class Decoder:
    """Holds transformers' decoder as units. The whole model is its text model, or wraps that and a vision tower."""

    def __init__(self, config: str) -> None:
        self.build_whole_model, build_text_model = builders(config)
        self.blocks: list[Unit] = []
        self.attention_kinds: set[AttentionKind] = set()
        with refusing("its forward"):
            self.whole_model = self.build_whole_model()
            self._text_model = build_text_model()
            self.text_config = self._text_model.config.to_dict()
            self.width = self._text_model.config.hidden_size
            self.vocab_size = self._text_model.get_input_embeddings().num_embeddings
            self.vectors = {name: t.detach().flatten() for name, t in stored(self.whole_model).items() if not t.is_meta}
            self.body = Body(self._text_model)
            self._whole_body_path, _ = find_layers(self.whole_model, type(self.body.layers[0]))
            self.layers_path = f"{self._whole_body_path}.{self.body.list_name}"  # model.layers
            final_modules, output_class = self._find_blocks()
            self._empty_the_body(final_modules, output_class)
            self._divide_outer_tensors(final_modules)
            self.embedding, self.head = self._find_ends()

    def _find_blocks(self) -> tuple[list[str], type]:
        """Returns the names of the body's modules that run after the layers, and the class of the body's output."""
        kinds: dict[str, list[int]] = {}  # the layers that have each signature
        seen: list[Any] = []  # keeps all arguments alive, so that their ids stay unique; the last item is an output
        final_modules: list[str] = []

        def visit(i: int, x: Tensor, arguments: Arguments) -> Tensor:
            with refusing(f"layer {i} ({type(self.body.layers[i]).__name__})"):
                if i != len(self.blocks) or (seen and x.data_ptr() != seen[-1].data_ptr()):
                    raise Refusal("does not take just the output of the layer before it")
                kinds.setdefault(self._add_block(i, x, arguments), []).append(i)
            final_modules.clear()
            seen.extend((arguments, x.clone()))
            return seen[-1]

        children = dict(self.body.on(torch.device("cpu")).named_children())
        del children[self.body.list_name.split(".")[0]]
        hooks = [m.register_forward_hook(lambda *_, n=name: final_modules.append(n)) for name, m in children.items()]
        output = self.body.run(visit, torch.empty(_PROBES[0]))
        for hook in hooks:
            hook.remove()
        if len(self.blocks) < len(self.body.layers):
            raise Refusal(f"never calls layer {len(self.blocks)}")
        for signature, alike in kinds.items():
            with refusing(f"layer {alike[0]} ({type(self.body.layers[alike[0]]).__name__})"):
                template = partial(_block, _LayerKind(self.body, alike[0], routes="topk" in signature))
            compilable = "cumsum" not in signature  # a chunked scan takes a quarter of an hour to compile
            for i in alike:
                self.blocks[i] = replace(self.blocks[i], template=template, compilable=compilable)
        return final_modules, type(output)

    def _add_block(self, i: int, x: Tensor, arguments: Arguments) -> str:
        """Adds layer i's unit, and returns the layer's signature. Layers with one signature will share a template."""
        layer = self.body.layers[i]
        self._check_streamable(layer, x, arguments)
        projections = kernels.take_over_projections(layer)
        called: set[nn.Module] = set()
        with nn.modules.module.register_module_forward_hook(lambda module, *_: called.add(module)):
            operations = self._trace(i, x, arguments)
        not_in_peft = NOT_IN_PEFT.get(self.text_config["model_type"])
        usual = [name for name in projections if layer.get_submodule(name) in called]
        usual = [name for name in usual if not_in_peft not in name.split(".")]
        transposed = any(projections.values()) or any(getattr(m, "is_transposed", False) for m in layer.modules())
        block = self._unit(f"block{i}", _block, layer, stored(layer), prefix=f"{self.layers_path}.{i}.")
        self.blocks.append(replace(block, projections=tuple(usual), transposed=transposed))
        constants = [hash(t.numpy().tobytes()) for t in self.body.constants(i, x.device).values()]
        tensor_ids = [id(leaf) for leaf in pytree.tree_leaves(arguments) if isinstance(leaf, Tensor)]
        return repr((block.shapes, operations, constants, self._config_entries(i), tensor_ids))

    def _check_streamable(self, layer: nn.Module, x: Tensor, arguments: Arguments) -> None:
        if x.shape != (*_PROBES[0], self.width):
            raise Refusal("takes an input that is not one vector for each token")
        for leaf in pytree.tree_leaves(arguments):
            if leaf is _EXTRA_OUTPUT or (isinstance(leaf, Tensor) and leaf.isnan().any()):
                raise Refusal("takes more than its input from other layers or from the embedding")
        tensors = stored(layer).values()
        if not all(t.is_floating_point() for t in tensors) or len(set(tensors)) < len(tensors):
            raise Refusal("has weights that are tied, or that are no real numbers")

    def _trace(self, i: int, x: Tensor, arguments: Arguments) -> list[tuple]:
        """Runs layer i on the meta device, notes how it attends and what it returns, and returns its operations."""
        operations: list[tuple] = []

        class Recorder(TorchDispatchMode):
            def __torch_dispatch__(mode, op: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
                operations.append((op.__name__, meter.layout_of(args), kwargs))
                if op.__name__ == "attention.default":
                    q, k, _, window, *_ = args
                    windowed = window > 0 and window != x.size(1)
                    self.attention_kinds.add(AttentionKind(q.size(2), k.size(2), q.size(3), windowed))
                return meter.cached_call(op, args, kwargs or {})

        layer = self.body.layers[i]
        args, kwargs = pytree.tree_map_only(Tensor, lambda t: t.to("meta"), arguments)
        kwargs = {key: _WriteOnly() if isinstance(value, dict) else value for key, value in kwargs.items()}
        structure = pytree.tree_structure((args, kwargs))
        w = {name: t.to("meta") for name, t in (dict(layer.named_buffers()) | stored(layer)).items()}
        with meter.FusedAttention(), torch.no_grad(), Recorder():
            y = functional_call(layer, w, (x.to("meta"), *args), kwargs, tie_weights=False)
        if pytree.tree_structure((args, kwargs)) != structure:
            raise Refusal("leaves tensors for later layers")
        if not isinstance(y, Tensor):
            self.body.extra_outputs[i] = [None if extra is None else _EXTRA_OUTPUT for extra in y[1:]]
        return operations

    def _config_entries(self, i: int) -> list[Any]:
        """Returns layer i's entries in the config's lists. They reveal what a trace misses: a window in a mask."""
        indices = list(range(len(self.body.layers)))  # a list of all indices tells no layer from another
        lists = [value for value in self.text_config.values() if isinstance(value, list) and value != indices]
        return [entries[i] for entries in lists if len(entries) == len(indices)]

    def _empty_the_body(self, final_modules: list[str], output_class: type) -> None:
        """Turns the text model into the head: its forward stays, but its body runs only the final modules."""
        modules = [self.body.module.get_submodule(name) for name in final_modules]

        def forward(*_: Any, inputs_embeds: Tensor, **__: Any) -> Any:
            for module in modules:
                inputs_embeds = module(inputs_embeds)
            return output_class(last_hidden_state=inputs_embeds)

        self._text_model.set_submodule(self.body.path, stand_in(self.body.module, forward))

    def _divide_outer_tensors(self, final_modules: list[str]) -> None:
        """Finds the embedding's tensors and the head's, and maps the names that they run under to the whole model's."""
        prefix = f"{self.body.path}."  # model.
        around = {name: t for name, t in stored(self._text_model).items() if not name.startswith(prefix)}  # lm_head
        after = {prefix + name: t for name, t in self.body.tensors.items() if name.split(".")[0] in final_modules}
        before = {name: t for name, t in self.body.tensors.items() if prefix + name not in after}  # embed_tokens
        full_names: dict[Tensor, str] = {}  # a tied tensor keeps its first name
        for name, t in self.body.tensors.items():
            full_names.setdefault(t, f"{self._whole_body_path}.{name}")
        for name, t in around.items():
            full_names.setdefault(t, next(full for full in stored(self.whole_model) if f".{full}".endswith(f".{name}")))
        self._embedding_names = {name: full_names[t] for name, t in before.items()}
        self._head_names = {name: full_names[t] for name, t in (after | around).items()}
        tables = self._text_model.get_output_embeddings().weight, self.body.module.get_input_embeddings().weight
        self.token_tables = tuple(full_names[table] for table in tables)
        others = [m for m in self.body.module.children() if isinstance(m, nn.Embedding) and m.weight is not tables[1]]
        self.learnt_positions = getattr(self._text_model.config, "max_position_embeddings", 0) if others else 0

    def _find_ends(self) -> tuple[Unit, Unit]:
        first = set(self._embedding_names.values())
        last = set(self._head_names.values())
        if tied := bool(first & last):  # one table of weights is visited at both ends
            first = last = first | last
        embedding = self._unit("embedding", bound(Decoder.embed, self), self.whole_model, first)
        head = self._unit("embedding" if tied else "head", bound(_loss, self), self.whole_model, last)
        return replace(embedding, compilable=False), head

    def _unit(self, name: str, template: Template, module: nn.Module, keys: Collection[str], prefix: str = "") -> Unit:
        shapes = {key: tuple(t.shape) for key, t in stored(module).items() if key in keys}
        buffers = frozenset(key for key, t in stored(module).items() if key in shapes and not t.requires_grad)
        return Unit(name, shapes, template, partial(self._init, prefix), prefix, frozen=buffers, buffers=buffers)

    def _init(self, prefix: str, name: str, n: int, generator: torch.Generator) -> Tensor:
        if prefix + name in self.vectors:
            return self.vectors[prefix + name]
        return torch.empty(n).normal_(0, min(0.02, self.width**-0.5), generator=generator)

    def embed(self, w: Weights, tokens: Tensor, notes: Notes) -> Tensor:  # (B, T) -> (B, T, C)
        tensors = {name: w[full_name] for name, full_name in self._embedding_names.items()}
        with kernels.Fp32Lookups():
            x, _ = self.body.run_until(0, tokens, tensors, notes.bounds.positions if notes.bounds else None)
        return x.to(w[self.token_tables[1]].dtype)

    def logits(self, w: Weights, x: Tensor) -> Tensor:  # (..., C) -> (..., V)
        w = {name: w[full_name] for name, full_name in self._head_names.items()}
        sequence = x.reshape(1, -1, x.size(-1))
        logits = functional_call(self._text_model, w, (), {"inputs_embeds": sequence}, tie_weights=False).logits
        return logits.view(*x.shape[:-1], -1).float()


def _loss(decoder: Any, w: Weights, x: Tensor, targets: Tensor, notes: Notes) -> Tensor:
    """A fork's edit of `GPT.loss` reaches a bridged model too, if it needs no more of `self` than `logits`."""
    try:
        return GPT.loss(decoder, w, x, targets, notes)
    except AttributeError as error:
        if error.obj is not decoder:
            raise
        raise Refusal(f"GPT.loss uses self.{error.name}, which a model that goes through the bridge lacks") from None


class _WriteOnly(dict):
    def _read(self, *_: Any) -> Any:
        raise Refusal("takes tensors, such as its keys, from an earlier layer")

    __getitem__ = __contains__ = get = _read


class _LayerKind:
    """Holds one layer, which runs for all that have its signature, and works out that layer's arguments."""

    def __init__(self, body: Body, i: int, routes: bool) -> None:
        self.layer = body.layers[i]
        self.projections = frozenset(
            name for name, m in self.layer.named_modules() if isinstance(m, kernels.Projection)
        )
        self.routes = routes  # the layer chooses experts
        self.number = len(_kinds)
        _kinds.append(self)
        self.flat_arguments = partial(body.flat_arguments, i)
        probes = [torch.empty(size, dtype=torch.half) for size in _PROBES]  # float16 marks what takes the input's dtype
        (self.leaves, self.tree), (other_leaves, _) = map(self.flat_arguments, probes)
        self.places = [n for n, leaf in enumerate(self.leaves) if isinstance(leaf, Tensor)]
        # Each tensor among the leaves has a dtype, and for each dimension a pair of sizes, one from each probe.
        self.specs = [(self.leaves[n].dtype, [*zip(self.leaves[n].shape, other_leaves[n].shape)]) for n in self.places]
        if any(a != b and (a, b) not in zip(*_PROBES) for _, pairs in self.specs for a, b in pairs):
            raise Refusal("takes an argument whose shape does not follow from its input's")


def _block(kind: _LayerKind, w: Weights, x: Tensor, notes: Notes) -> Tensor:
    leaves = list(kind.leaves)
    positions = notes.bounds.positions if notes.bounds else None
    for place, tensor in zip(kind.places, _tensor_arguments(x.detach(), kind.number, positions) if kind.places else ()):
        leaves[place] = tensor
    args, kwargs, constants = pytree.tree_unflatten(leaves, kind.tree)
    if notes.bounds:  # a layer hands the arguments that it does not know on to its attention
        kwargs = {**kwargs, "bounds": notes.bounds}
    w = kernels.as_attributes(w, kind.projections) | constants
    call = partial(functional_call, kind.layer, w, (x, *args), kwargs, tie_weights=False)
    if kind.routes:
        with kernels.RememberedRouting(notes, x):
            y = call()
    else:
        y = call()
    return (y if isinstance(y, Tensor) else y[0]).to(x.dtype)


@torch.library.custom_op("nanomega::layer_arguments", mutates_args=())
def _tensor_arguments(x: Tensor, kind: int, positions: Tensor | None) -> list[Tensor]:
    """This is a custom operator, so that the compiler need not trace the body's forward."""
    leaves, _ = _kinds[kind].flat_arguments(x, positions)
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    return [empty.copy_(tensor) for empty, tensor in zip(_empty_arguments(x, kind, positions), tensors)]


@_tensor_arguments.register_fake
def _empty_arguments(x: Tensor, kind: int, positions: Tensor | None) -> list[Tensor]:
    sizes = dict(zip(zip(*_PROBES), x.shape))  # {(2, 3): B, (7, 11): T}
    return [
        x.new_empty([sizes.get(pair, pair[0]) for pair in pairs], dtype=x.dtype if dtype == torch.half else dtype)
        for dtype, pairs in _kinds[kind].specs
    ]
