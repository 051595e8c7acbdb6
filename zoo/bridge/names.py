"""Finds what a bridged model's files call its tensors, by transformers' own rules for loading them."""

import re
from collections import defaultdict
from collections.abc import Collection
from typing import Any

from common.errors import Refusal
from zoo.configs import Config
from zoo.names import TensorNames

_STACKING = (["MergeModulelist"], ["MergeModulelist", "Concatenate"])  # these conversions only stack tensors
_OLD_BUFFERS = (r"\.inv_freq$", r"\.masked_bias$")  # old files hold these, which are no weights


def tensor_names(model: Any, config: Config, stored: Collection[str]) -> TensorNames:
    """`model` is a `Bridged`, and `stored` has the names in its files. Tensors that no unit takes are carried along."""
    from transformers import conversion_mapping, core_model_loading

    whole = model.decoder.whole_model
    rules = conversion_mapping.get_model_conversion_mapping(whole)
    converters = [rule for rule in rules if isinstance(rule, core_model_loading.WeightConverter)]
    renamings = [rule for rule in rules if rule not in converters]
    tensors = whole.state_dict()
    head = next(f"{name}.weight" for name, module in whole.named_modules() if module is whole.get_output_embeddings())
    wanted = {name for unit in model.units() for name in unit.full_shapes} | {head}

    layers = tuple(block.prefix for block in model.decoder.blocks)
    ignored = "|".join([*(whole._keys_to_ignore_on_load_unexpected or ()), *_OLD_BUFFERS])

    found = defaultdict(list)
    unused = set()
    for in_file in stored:
        prefix = whole.base_model_prefix
        name, pattern = core_model_loading.rename_source_key(in_file, renamings, converters, prefix, tensors)
        if name not in tensors:
            if any(full.startswith(layers) for full in (name, f"{prefix}.{name}")) and not re.search(ignored, name):
                unused.add(in_file)
            name, pattern = in_file, None
        rule = next((rule for rule in converters if pattern in rule.source_patterns), None)
        if name in wanted and rule and [type(step).__name__ for step in rule.operations] not in _STACKING:
            raise Refusal(f"{in_file} is stored in a form that transformers converts, and the bridge cannot")
        expert = [int(word) for word in in_file.split(".") if word.isdigit()]
        found[name].append((expert, rule.source_patterns.index(pattern) if rule else 0, in_file))
    in_files = {name: [in_file for *_, in_file in sorted(found[name])] for name in wanted & found.keys()}
    return TensorNames(in_files, in_files.get(head, [head])[0], own_prefixes=(), unused=frozenset(unused))
