"""Chooses which tensors a run trains: from `freeze` and `lora_*`, and from an adapter that it starts with."""

from fnmatch import fnmatchcase

from checkpoint.adapter import Adapter
from checkpoint.folder import Folder
from common.errors import Refusal, nearest
from configure.settings import Settings, listed
from layers.architecture import Model, RunOptions
from layers.lora import LoRA, expert_stacks, matches, projections
from layers.unit import Unit
from plan.work import Work
from zoo.names import TensorNames


def choose_trainable(settings: Settings, model: Model, folder: Folder | None) -> Work:
    lora = settings.lora
    frozen = _frozen(listed(settings.freeze), model.units(), folder.names if folder else TensorNames())
    if folder and folder.adapter and (lora or settings.eval_only):
        _check_continues(settings, folder.adapter, folder.name, frozen)
        lora = folder.adapter.config
    elif lora:
        _check_targets(lora, model.units())
    if not settings.eval_only and not any(unit.trained for unit in model.units(RunOptions(lora=lora, frozen=frozen))):
        raise Refusal(f"freeze={settings.freeze} leaves nothing to train")
    if not folder or (folder.adapter and not lora):  # merging an adapter changes the published values
        return Work(model, lora, frozen)
    return Work(model, lora, frozen, published=folder.packings(guess=settings.dry_run or settings.random_init))


def _check_continues(settings: Settings, adapter: Adapter, name: str, frozen: frozenset[str]) -> None:
    """An adapter goes on training as what it is."""
    way_out = "leave that setting out, or merge the adapter first (--max_iters=0 with no lora_rank)"
    for setting, has in (("lora_rank", adapter.rank), ("lora_alpha", adapter.alpha)):
        wanted = getattr(settings, setting)
        if wanted and wanted != has:
            raise Refusal(f"the adapter {name} has {setting}={has:g}, not {wanted:g}; give the same, or merge it first")
    adapted = adapter.config.targets
    without_adapter = {tensor.removesuffix(".weight") for tensor in frozen}
    if lost := sorted(without_adapter.intersection(adapted)):
        raise Refusal(
            f"freeze={settings.freeze} would drop what the adapter {name} has learned on {lost[0]}; {way_out}"
        )
    for target in listed(settings.lora_targets):
        if not any(matches(module, target) for module in (*adapted, *without_adapter)):
            raise Refusal(f"the adapter {name} has nothing on {target} (lora_targets); {way_out}")
    if adapter.dropout and not settings.eval_only:
        raise Refusal(
            f"the adapter {name} has lora_dropout={adapter.dropout}, which is not implemented. To train on without it, "
            "set lora_dropout to 0 in its adapter_config.json (in a copy, if it is from the hub)"
        )


def _check_targets(lora: LoRA, units: list[Unit]) -> None:
    matrices = [unit.prefix + name for unit in units for name in projections(unit)]
    stacks = [unit.prefix + name for unit in units for name in expert_stacks(unit)]
    endings = sorted({name.rpartition(".")[2] for name in matrices}) + (["experts"] if stacks else [])
    for target in lora.targets:
        if not any(matches(name, target) for name in matrices + stacks):
            hint = nearest(target, matrices if "." in target else endings)
            raise Refusal(f"lora_targets: {target} matches none of the blocks' matrices ({', '.join(endings)}){hint}")


def _frozen(patterns: list[str], units: list[Unit], names: TensorNames) -> frozenset[str]:
    """A pattern is over the names in the files, where a stack of experts may lie in pieces, or else over the units'."""
    if not patterns:
        return frozenset()
    in_files = {unit.prefix + name: list(names.of(unit, name)) for unit in units for name in unit.shapes}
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
