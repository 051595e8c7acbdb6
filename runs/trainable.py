"""Which tensors a run trains: from the settings `freeze` and `lora_*`, and from an adapter that it starts with."""

from dataclasses import replace
from fnmatch import fnmatchcase

import model
from checkpoint.folder import Folder
from common.errors import Refusal, nearest
from configure.settings import Settings, adapters_of, listed
from layers.lora import Tuning, _stacks, adaptable, matches
from zoo.names import PLAIN, Arrangement


def tuned(s: Settings, shape: model.GPT, folder: Folder | None) -> model.GPT:
    units = model.units(shape)
    tuning = adapters_of(s)
    frozen = _frozen(listed(s.freeze), units, folder.arrangement if folder else PLAIN)
    if folder and folder.adapter and (s.lora_rank or s.eval_only):
        tuning = _own_adapters(s, folder.adapter.tuning, folder.adapter.dropout, folder.name, frozen)
    elif s.lora_rank:
        _check_targets(tuning, units)
    if folder and (tuning.rank or not folder.adapter):  # merging an adapter changes the published values
        tuning = replace(tuning, published=folder._packings(guess=s.dry_run or s.random_init))
    shape = replace(shape, tuning=replace(tuning, frozen=frozen))
    if not s.eval_only and not any(unit.trained for unit in model.units(shape)):
        raise Refusal(f"freeze={s.freeze} leaves nothing to train")
    return shape


def _own_adapters(s: Settings, theirs: Tuning, dropout: float, name: str, frozen: frozenset[str]) -> Tuning:
    """An adapter goes on training as what it is."""
    way_out = "leave that setting out, or merge the adapter first (--max_iters=0 with no lora_rank)"
    for setting, wanted, has in (("lora_rank", s.lora_rank, theirs.rank), ("lora_alpha", s.lora_alpha, theirs.alpha)):
        if wanted and wanted != has:
            raise Refusal(f"the adapter {name} has {setting}={has:g}, not {wanted:g}; give the same, or merge it first")
    without_adapter = {tensor.removesuffix(".weight") for tensor in frozen}
    if lost := sorted(without_adapter.intersection(theirs.targets)):
        raise Refusal(f"freeze={s.freeze} would drop what the adapter {name} has learned on {lost[0]}; {way_out}")
    for target in listed(s.lora_targets):
        if not any(matches(matrix, target) for matrix in (*theirs.targets, *without_adapter)):
            raise Refusal(f"the adapter {name} has nothing on {target} (lora_targets); {way_out}")
    if dropout and not s.eval_only:
        raise Refusal(
            f"the adapter {name} has lora_dropout={dropout}, which is not implemented. To train on without it, set "
            "lora_dropout to 0 in its adapter_config.json (in a copy, if it is from the hub); no weight depends on it"
        )
    return theirs


def _check_targets(tuning: Tuning, units: list[model.Unit]) -> None:
    matrices = [unit.prefix + name for unit in units for name in adaptable(unit)]
    endings = sorted({name.rpartition(".")[2] for name in matrices})
    stacks = [unit.prefix + name for unit in units for name in _stacks(unit)]
    endings += ["experts"] * bool(stacks)
    for target in tuning.targets:
        if not any(matches(name, target) for name in matrices + stacks):
            hint = nearest(target, matrices if "." in target else endings)
            raise Refusal(f"lora_targets: {target} matches none of the blocks' matrices ({', '.join(endings)}){hint}")


def _frozen(patterns: list[str], units: list[model.Unit], arrangement: Arrangement) -> frozenset[str]:
    """Patterns are over the names in the files, where a stack of experts may lie in pieces; or else over ours."""
    if not patterns:
        return frozenset()
    in_files = {unit.prefix + name: list(arrangement.names(unit, name)) for unit in units for name in unit.shapes}
    known = [piece for pieces in in_files.values() for piece in pieces]
    matched: set[str] = set()
    for pattern in patterns:
        found = {name for name in known if fnmatchcase(name, pattern)}
        found = found or {piece for name in in_files if fnmatchcase(name, pattern) for piece in in_files[name]}
        if not found:
            raise Refusal(f"freeze: {pattern} matches no tensor{nearest(pattern, known) or f', such as {known[0]}'}")
        matched |= found
    for pieces in in_files.values():
        left_out = [piece for piece in pieces if piece not in matched]
        if 0 < len(left_out) < len(pieces):
            raise Refusal(f"freeze takes a layer's experts all together, and matches some but not {left_out[0]}")
    return frozenset(name for name, pieces in in_files.items() if pieces[0] in matched)
