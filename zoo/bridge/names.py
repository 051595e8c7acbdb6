"""What a bridged model's files call its tensors, by transformers' own rules for loading them."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

from common.errors import Refusal
from model import Shapes, Unit
from zoo.names import Arrangement

_STACKING = (["MergeModulelist"], ["MergeModulelist", "Concatenate"])  # the conversions that move no byte


@dataclass(frozen=True)
class Renamed(Arrangement):
    """Whatever no layer takes is carried."""

    parts: Any = None
    in_files: dict[str, list[str]] = field(default_factory=dict)  # for a stack, its pieces in order
    taken: frozenset[str] = frozenset()

    def fitted_to(self, names: Collection[str], units: list[Unit]) -> "Renamed":
        from transformers import conversion_mapping  # fmt: skip
        from transformers import core_model_loading as loading

        whole = self.parts.whole
        rules, state = conversion_mapping.get_model_conversion_mapping(whole), whole.state_dict()
        converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        renamings = [rule for rule in rules if rule not in converters]
        wanted = {name for unit in units for name in unit.named} | {self._tied_head()}
        found = defaultdict(list)
        for name in names:
            ours, pattern = loading.rename_source_key(name, renamings, converters, whole.base_model_prefix, state)
            ours, pattern = (ours, pattern) if ours in state else (name, None)
            rule = next((rule for rule in converters if pattern in rule.source_patterns), None)
            if ours in wanted and rule and [type(step).__name__ for step in rule.operations] not in _STACKING:
                raise Refusal(f"{name} is stored in a form that transformers converts, and the bridge cannot")
            expert = [int(word) for word in name.split(".") if word.isdigit()]
            found[ours].append((expert, rule.source_patterns.index(pattern) if rule else 0, name))
        in_files = {ours: [name for *_, name in sorted(found[ours])] for ours in wanted & found.keys()}
        return replace(self, in_files=in_files, taken=frozenset(name for its in in_files.values() for name in its))

    def _tied_head(self) -> str:
        head = self.parts.whole.get_output_embeddings()
        return next(f"{name}.weight" for name, module in self.parts.whole.named_modules() if module is head)

    def is_carried(self, name: str) -> bool:
        return name not in self.taken

    def rename(self, name: str) -> str:
        name = {"lm_head.weight": self._tied_head(), "model.embed_tokens.weight": self.parts.tables[1]}.get(name, name)
        return self.in_files.get(name, [name])[0]

    def names(self, unit: Unit, name: str) -> Shapes:
        shape, pieces = unit.shapes[name], self.in_files.get(unit.prefix + name, [unit.prefix + name])
        if len(pieces) == 1:
            return {pieces[0]: shape}
        if len(shape) != 3 or len(pieces) % shape[0]:
            raise Refusal(f"the files have {len(pieces)} tensors for {unit.prefix}{name}, whose shape is {shape}")
        return dict.fromkeys(pieces, (shape[1] * shape[0] // len(pieces), shape[2]))
