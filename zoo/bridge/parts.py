"""Takes transformers' model apart into templates, without knowing its family.

Its own forward runs with stand-ins for the layers. What reaches the first is the embedding, and what each is given
beside its input are its arguments, such as rotary tables. Any other way between two layers is refused.
"""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from common.errors import Refusal
from layers import meter
from layers.notes import Notes
from layers.unit import Unit, Weights
from zoo.bridge import kernels
from zoo.bridge.build import build, classes, layers_of, refusing, stand_in, stored

_PROBES = (2, 7), (3, 11)  # rows and their length; two, to learn which of an argument's sizes follow the input's
_PASSED_ON = object()  # stands for what a layer returns beside its output
_kinds: list["_Kind"] = []


class _Reached(BaseException):
    """The layer that was wanted, with its input and arguments."""


class _WriteOnly(dict):
    def _read(self, *_: Any) -> Any:
        raise Refusal("takes tensors, such as its keys, from an earlier layer")

    __getitem__ = __contains__ = get = _read


class _Trace(TorchDispatchMode):
    """Layers that do the same operations share a template."""

    def __init__(self) -> None:
        super().__init__()
        self.operations: list[tuple] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        self.operations.append((op.__name__, meter.layout_of(args), kwargs))
        return meter.cached_call(op, args, kwargs or {})


class _Kind:
    """One layer, as the template for all that are like it."""

    def __init__(self, parts: "Parts", i: int, layer: nn.Module, routes: bool) -> None:
        self.arguments, self._layer, self._routes, self._number = (
            partial(parts.arguments, i),
            layer,
            routes,
            len(_kinds),
        )
        _kinds.append(self)
        (self._leaves, self._tree), (others, _) = (self.arguments(torch.empty(size)) for size in _PROBES)
        self._places = [i for i, leaf in enumerate(self._leaves) if isinstance(leaf, Tensor)]
        self.shapes = [(self._leaves[i].dtype, list(zip(self._leaves[i].shape, others[i].shape))) for i in self._places]
        if any(a != b and (a, b) not in zip(*_PROBES) for _, sizes in self.shapes for a, b in sizes):
            raise Refusal("takes an argument whose shape does not follow from its input's")

    def tensors(self, x: Tensor) -> list[Tensor]:
        return [leaf for leaf in self.arguments(x)[0] if isinstance(leaf, Tensor)]


def _block(kind: _Kind, w: Weights, x: Tensor, notes: Notes) -> Tensor:
    leaves = list(kind._leaves)
    for place, tensor in zip(kind._places, _tensor_arguments(x.detach(), kind._number) if kind._places else ()):
        leaves[place] = tensor
    args, kwargs, constants = pytree.tree_unflatten(leaves, kind._tree)
    w = {kernels.attribute_of(name): t for name, t in w.items()} | constants
    call = partial(functional_call, kind._layer, w, (x, *args), kwargs, tie_weights=False)
    if kind._routes:
        with kernels.RememberedRouting(notes, x):
            y = call()
    else:
        y = call()
    return (y if isinstance(y, Tensor) else y[0]).to(x.dtype)


@torch.library.custom_op("nanomega::layer_arguments", mutates_args=())
def _tensor_arguments(x: Tensor, kind: int) -> list[Tensor]:
    """An operator of its own, so that the compiler need not follow the model's forward."""
    wanted = _empty_arguments(x, kind)
    return [empty.copy_(tensor) for empty, tensor in zip(wanted, _kinds[kind].tensors(x))]


@_tensor_arguments.register_fake
def _empty_arguments(x: Tensor, kind: int) -> list[Tensor]:
    sizes = dict(zip(zip(*_PROBES), x.shape))
    return [
        x.new_empty([sizes.get(pair, pair[0]) for pair in shape], dtype=x.dtype if dtype == torch.half else dtype)
        for dtype, shape in _kinds[kind].shapes
    ]


class Parts:
    def __init__(self, config: str) -> None:
        self.classes = classes(config)
        self.blocks: list[Unit] = []
        self.attentions: set[tuple[int, int, int, int]] = set()  # query heads, key heads, their size, and the window
        self.extras: list[list[Any] | None] = []  # what each layer returns after its output; None if it is no tuple
        with refusing("its forward"):
            self._take_apart(build(*self.classes[0]), build(*self.classes[1]))

    def _take_apart(self, whole: Any, text: Any) -> None:
        self.whole, self.settings = whole, text.config.to_dict()
        self.width, self.vocab_size = text.config.hidden_size, text.get_input_embeddings().num_embeddings
        self.has_our_attention = text._can_set_attn_implementation()
        text.config._attn_implementation = kernels.OURS if self.has_our_attention else "eager"
        text.config._experts_implementation = kernels.OURS
        self._body_path, self._list = layers_of(text)
        self._body = text.get_submodule(self._body_path)
        self._body.warn_if_padding_and_no_attention_mask = lambda *_: None  # it would wait for the device
        layers = self._body.get_submodule(self._list)
        self._whole_body, _ = layers_of(whole, type(layers[0]))
        self.path = f"{self._whole_body}.{self._list}"
        self._layers = list(layers)
        for i, layer in enumerate(self._layers):
            layers[i] = stand_in(layer, partial(self._at_layer, i))
        self._outer = {name: t for name, t in stored(self._body).items() if not name.startswith(f"{self._list}.")}
        self._on, self._constants = cache(self._body_on), cache(self._constants_on)
        self.vectors = {name: t.detach().flatten() for name, t in stored(whole).items() if not t.is_meta}
        self._find_ends(whole, text, *self._find_blocks())

    def _body_on(self, device: torch.device) -> nn.Module:
        """A copy with its constants there. It may cache more of them."""
        shared = {id(it): it for it in self._body.get_submodule(self._list)}
        body = copy.deepcopy(self._body, shared)
        for name, t in body.named_buffers(remove_duplicate=False):
            module, _, attribute = name.rpartition(".")
            if not name.startswith(f"{self._list}."):
                setattr(body.get_submodule(module), attribute, t.to(device))
        return body

    def _at_layer(self, i: int, *args: Any, **kwargs: Any) -> Any:
        x, args = (args[0], args[1:]) if args else (kwargs.pop("hidden_states"), ())
        x = self._visit(i, x, pytree.tree_map(lambda it: {} if isinstance(it, Mapping) else it, (args, kwargs)))
        return self.as_returned(i, x)

    def as_returned(self, i: int, x: Tensor) -> Any:
        return x if self.extras[i] is None else (x, *(self.extras[i] or ()))

    def _run_body(self, visit: Callable[..., Tensor], like: Tensor, w: Weights | None = None, **inputs: Any) -> Any:
        """Without `w`, the input and the weights are NaN, which shows in whatever depends on them."""
        if w is None:
            unknown = like.new_full((), torch.nan)
            w = {name: unknown.expand(t.shape) for name, t in self._outer.items()}
            inputs["inputs_embeds"] = unknown.repeat(*like.shape[:2], self._body.get_input_embeddings().embedding_dim)
        if not self.has_our_attention:  # without a mask, it would look at the positions' values to make one
            inputs["attention_mask"] = like.new_ones(like.shape[:2], dtype=torch.long)
        self._visit = visit
        return functional_call(self._on(like.device), w, (), inputs | {"use_cache": False}, tie_weights=False)

    def _until(self, layer: int, like: Tensor, w: Weights | None = None, **inputs: Any) -> tuple:
        def visit(i: int, x: Tensor, arguments: tuple) -> Tensor:
            if i == layer:
                raise _Reached(x, arguments)
            return x

        try:
            self._run_body(visit, like, w, **inputs)
        except _Reached as reached:
            return reached.args
        raise Refusal("is never called")

    def arguments(self, i: int, like: Tensor) -> tuple[list[Any], Any]:
        """Layer i's, and its constants, flattened. For a probe, what has the input's dtype comes as float16."""
        like = like.half() if like.ndim == 2 else like
        return pytree.tree_flatten((*self._until(i, like)[1], self._constants(i, like.device)))

    def _constants_on(self, i: int, device: torch.device) -> Weights:
        return {name: t.to(device) for name, t in self._layers[i].named_buffers() if name not in self.blocks[i].shapes}

    def _find_blocks(self) -> tuple[list[str], Any]:
        """Returns the modules that follow the layers, and the class of what the body returns."""
        templates: dict[str, Any] = {}
        seen: list[Any] = []  # the outputs, and all arguments, whose ids must stay their own
        after: list[str] = []

        def visit(i: int, x: Tensor, arguments: tuple) -> Tensor:
            with refusing(f"layer {i} ({type(self._layers[i]).__name__})"):
                if i != len(self.blocks) or (seen and x.data_ptr() != seen[-1].data_ptr()):
                    raise Refusal("does not take just the output of the layer before it")
                kind = self._add_block(i, x, arguments)
            templates.setdefault(kind, []).append(i)
            after.clear()
            seen.extend((arguments, x.clone()))
            return seen[-1]

        children = [it for it in self._on(torch.device("cpu")).named_children() if it[0] != self._list.split(".")[0]]
        hooks = [it.register_forward_hook(lambda *_, name=name: after.append(name)) for name, it in children]
        output = self._run_body(visit, torch.empty(_PROBES[0]))
        for hook in hooks:
            hook.remove()
        if len(self.blocks) < len(self._layers):
            raise Refusal(f"never calls layer {len(self.blocks)}")
        self.last_of_each_kind = [alike[-1] for alike in templates.values()]
        for operations, (first, *_) in templates.items():
            with refusing(f"layer {first} ({type(self._layers[first]).__name__})"):
                template = partial(_block, _Kind(self, first, self._layers[first], routes="topk" in operations))
            compilable = "cumsum" not in operations  # a scan in chunks takes the compiler a quarter of an hour
            for i in templates[operations]:
                self.blocks[i] = replace(self.blocks[i], template=template, compilable=compilable)
        return after, type(output)

    def _add_block(self, i: int, x: Tensor, arguments: tuple) -> str:
        """Runs the layer without storage. Returns what tells its kind."""
        layer, leaves = self._layers[i], pytree.tree_leaves(arguments)
        if x.shape != (*_PROBES[0], self.width):
            raise Refusal("takes an input that is not one vector for each token")
        if any(leaf is _PASSED_ON or (isinstance(leaf, Tensor) and leaf.isnan().any()) for leaf in leaves):
            raise Refusal("takes more than its input from other layers or from the embedding")
        tensors, buffers = stored(layer), dict(layer.named_buffers())
        if not all(t.is_floating_point() for t in tensors.values()) or len({*map(id, tensors.values())}) < len(tensors):
            raise Refusal("has weights that are tied, or that are no real numbers")
        projections = kernels.take_over_projections(layer)
        args, kwargs = pytree.tree_map_only(Tensor, lambda t: t.to("meta"), arguments)
        kwargs = {key: _WriteOnly() if isinstance(it, dict) else it for key, it in kwargs.items()}
        tree = pytree.tree_structure((args, kwargs))
        on_meta = {name: t.to("meta") for name, t in (buffers | tensors).items()}
        with meter.FusedAttention(), torch.no_grad(), _Trace() as trace:
            y = functional_call(layer, on_meta, (x.to("meta"), *args), kwargs, tie_weights=False)
        if pytree.tree_structure((args, kwargs)) != tree:
            raise Refusal("leaves tensors for later layers")
        self.extras.append(None if isinstance(y, Tensor) else [None if it is None else _PASSED_ON for it in y[1:]])
        for _, (q, k, _, window), _ in (it for it in trace.operations if it[0] == "attention.default"):
            self.attentions.add((q[0][2], k[0][2], q[0][3], 0 if window == _PROBES[0][1] else window))

        fixed, shapes = (
            frozenset(tensors.keys() & buffers.keys()),
            {name: tuple(t.shape) for name, t in tensors.items()},
        )
        transposed = any(projections.values()) or any(getattr(it, "is_transposed", False) for it in layer.modules())
        more = dict(frozen=fixed, buffers=fixed, projections=tuple(projections), transposed=transposed)
        self.blocks.append(Unit(f"block{i}", shapes, _block, print, f"{self.path}.{i}.", **more))  # type: ignore[arg-type]
        constants = [hash(t.numpy().tobytes()) for name, t in buffers.items() if name not in fixed]
        # A window that lives in a mask leaves no trace here, so the config's entries for the layer count too.
        every_layer = list(range(len(self._layers)))  # such a list only says that all layers have something
        lists = [it for it in self.settings.values() if isinstance(it, list) and it != every_layer]
        entries = [it[i] for it in lists if len(it) == len(every_layer)]
        return repr(
            (shapes, trace.operations, constants, entries, [id(leaf) for leaf in leaves if isinstance(leaf, Tensor)])
        )

    def _find_ends(self, whole: Any, text: Any, after: list[str], output: Any) -> None:
        """The head is the modules that follow the layers, and then the model's own forward around an empty body."""
        last_modules = [self._body.get_submodule(name) for name in after]

        def body(*_: Any, inputs_embeds: Tensor, **__: Any) -> Any:
            for module in last_modules:
                inputs_embeds = module(inputs_embeds)
            return output(last_hidden_state=inputs_embeds)

        text.set_submodule(self._body_path, stand_in(self._body, body))
        self._head, start = text, f"{self._body_path}."
        in_body = {start + name: t for name, t in self._outer.items()}
        outside = {name: t for name, t in stored(text).items() if not name.startswith(start)}
        names: dict[int, str] = {}  # in the whole model; a tied tensor has its first
        for name, t in (in_body | outside).items():
            own = self._whole_body + name.removeprefix(self._body_path) if name in in_body else None
            names.setdefault(id(t), own or next(it for it in stored(whole) if f".{it}".endswith(f".{name}")))
        last = {name: t for name, t in in_body.items() if name.removeprefix(start).split(".")[0] in after} | outside
        self._first = {name.removeprefix(start): names[id(t)] for name, t in in_body.items() if name not in last}
        self._last = {name: names[id(t)] for name, t in last.items()}
        tables = (text.get_output_embeddings().weight, self._body.get_input_embeddings().weight)
        self.tables = tuple(names[id(t)] for t in tables)
        ends = [{*self._first.values()}, {*self._last.values()}]
        ends = [ends[0] | ends[1]] * 2 if ends[0] & ends[1] else ends
        buffers = dict(whole.named_buffers()).keys()
        self.ends: list[dict[str, Any]] = [
            dict(
                shapes={n: tuple(t.shape) for n, t in stored(whole).items() if n in end},
                frozen=frozenset(end & buffers),
                buffers=frozenset(end & buffers),
            )
            for end in ends
        ]
        others = [it for it in self._body.children() if isinstance(it, nn.Embedding) and it.weight is not tables[1]]
        self.positions = getattr(text.config, "max_position_embeddings", 0) if others else 0  # that it has learnt

    def embed(self, w: Weights, tokens: Tensor) -> Tensor:
        with kernels.WideLookups():
            x, _ = self._until(0, tokens, {ours: w[name] for ours, name in self._first.items()}, input_ids=tokens)
        return x.to(w[self.tables[1]].dtype)

    def logits(self, w: Weights, x: Tensor) -> Tensor:  # (..., C) -> (..., V)
        w = {ours: w[name] for ours, name in self._last.items()}
        row = x.reshape(1, -1, x.size(-1))
        logits = functional_call(self._head, w, (), {"inputs_embeds": row}, tie_weights=False).logits
        return logits.view(*x.shape[:-1], -1).float()
