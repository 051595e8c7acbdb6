"""Fits an adapter to its model's units, whichever versions of peft and transformers wrote it."""

import re
from dataclasses import replace

import numpy as np

from checkpoint import tensors
from checkpoint.adapter import Adapter
from checkpoint.tensors import Tensors, in_memory, values_of
from common.errors import Refusal
from layers.architecture import Model, RunOptions
from layers.lora import A, B, expert_stacks, is_expert_stack
from zoo import families
from zoo.configs import Config

_WRAPPED = re.compile(r"^(?:model\.|language_model\.)+(?=(layers|embed_tokens|norm)\.)")  # in a model that also sees


def fitted(adapter: Adapter, model: Model, config: Config, name: str) -> Adapter:
    """Returns the adapter with its tensors named and laid out as the units have them, or refuses it."""
    prefix = model.units()[1].prefix.rpartition("layers.")[0] or "model."
    stored = {_WRAPPED.sub(prefix, tensor): value for tensor, value in adapter.stored.items()}
    sizes = {_WRAPPED.sub(prefix, module): value for module, value in adapter.sizes.items()}
    _transpose_old_stacks(stored, adapter, model)

    # Older versions of transformers have the names that published files have, with a module for each expert.
    known = {tensor for unit in model.units() for tensor in unit.full_shapes}
    unknown = (
        {f"{module}.weight" for module in sizes if not is_expert_stack(module)} | set(adapter.config.saved)
    ) - known
    for tensor, pieces in families.family_of(config).tensor_names(model, config, unknown).in_files.items():
        modules = [piece.removesuffix(".weight") for piece in pieces]
        if pieces[0] in unknown and pieces[0] in stored:
            stored[tensor] = stored.pop(pieces[0])
        elif unknown.issuperset(pieces) and len({sizes.get(module) for module in modules} - {None}) == 1:
            _join(stored, sizes, tensor, modules, model)

    head = families.family_of(config).tensor_names(model, config, ()).head
    if f"language_model.{head}" in stored:
        stored[head] = stored.pop(f"language_model.{head}")
    if model.tie_embeddings and (tables := stored.keys() & {head, model.token_tables[1]}):
        is_tied = len(tables) == 2 and tensors.same(*(stored[table] for table in tables))
        if not (is_tied or adapter.peft.get("ensure_weight_tying")):
            raise Refusal(f"the adapter {name} has untied its base's embeddings (modules_to_save); merge it with peft")
        stored[model.token_tables[1]] = [stored.pop(table) for table in sorted(tables)][0]

    adapter = replace(adapter, stored=stored, sizes=sizes)
    units = model.units(RunOptions(lora=adapter.config))
    shapes = {unit.prefix + tensor: shape for unit in units for tensor, shape in unit.trained.items()}
    if strays := sorted(stored.keys() - shapes.keys()):
        raise Refusal(f"the adapter {name} has {strays[0]}, for which its base has no place")
    for tensor, shape in shapes.items():
        tensors.expect(stored, name, tensor, shape, tensors.FLOATS)
    return adapter


def _transpose_old_stacks(stored: Tensors, adapter: Adapter, model: Model) -> None:
    """Before 0.19.1, peft swapped a stack's inputs and outputs, unless the stack is transposed itself."""
    version = tuple(map(int, re.findall(r"\d+", adapter.peft.get("peft_version") or "0")[:3]))
    is_pefts = adapter.peft.keys() & {"inference_mode", "peft_version"}  # nanomega writes neither
    if not is_pefts or version >= (0, 19, 1):
        return
    for unit in model.units():
        for name in expert_stacks(unit):
            stack, E = unit.prefix + name, unit.shapes[name][0]
            if {stack + A, stack + B} <= stored.keys() and (version == (0, 19, 0) or not unit.is_transposed(name)):
                a, b = stored[stack + A], stored[stack + B]
                stored[stack + A] = in_memory(a, values_of(b).reshape(b.shape[0], -1, E).T.reshape(-1, b.shape[0]))
                stored[stack + B] = in_memory(b, values_of(a).reshape(E, -1, a.shape[1]).T.reshape(a.shape[1], -1))


def _join(stored: Tensors, sizes: dict[str, tuple[int, float]], tensor: str, modules: list[str], model: Model) -> None:
    """Makes one pair of the modules' pairs. Where two matrices of an expert are fused, their ranks add up."""
    if not all(module + half in stored for module in modules for half in (A, B)):
        return
    shape = next(unit.full_shapes[tensor] for unit in model.units() if tensor in unit.full_shapes)
    E = shape[0] if len(shape) == 3 else 1
    parts = len(modules) // E
    first = stored[modules[0] + A]
    downs, ups = ([values_of(stored.pop(module + half)) for module in modules] for half in (A, B))
    rank, alpha = [sizes.pop(module) for module in modules][0]
    up = np.zeros((parts, len(ups[0]), parts, ups[0].shape[1], E), np.float32)
    for i, values in enumerate(ups):
        expert, part = divmod(i, parts)
        up[part, :, part, :, expert] = values
    module = tensor.removesuffix(".weight")
    stored[module + A] = in_memory(first, np.concatenate(downs))
    stored[module + B] = in_memory(first, up.reshape(parts * len(ups[0]), -1))
    sizes[module] = parts * rank, parts * alpha
