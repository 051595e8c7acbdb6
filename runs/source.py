"""Decides what a run starts from: its own checkpoint, a pretrained model or random weights, and which of them train."""

from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from checkpoint.adapter import Adapter
from checkpoint.folder import Folder, open_folder
from checkpoint.outdir import OutDir
from common.errors import Refusal, nearest
from configure.settings import Settings, complete, listed, new_model, with_fields, with_regularisers
from data import loader
from engine.ranks import Ranks
from layers.architecture import Model, RunOptions
from layers.lora import LoRA, expert_stacks, matches, projections
from layers.unit import Unit
from plan.work import Work
from runs import defaults, same_run
from zoo import families, forks
from zoo.names import TensorNames


@dataclass(frozen=True)
class Source:
    settings: Settings  # with init_from=resume, these include what the checkpoint recorded
    given: dict[str, Any]  # the settings that this command gave
    chosen: dict[str, Any]  # those, and with init_from=resume the recorded ones too
    work: Work
    folder: Folder | None  # None for a run from scratch
    checkpoint: Folder | None  # the same folder, if it is resumed
    branches: bool = False  # that checkpoint is another run's
    has_new_mathematics: bool = False  # the folder was saved with other mathematics, and the user has allowed that
    scorer: dict[str, Any] = field(default_factory=dict)  # describes the objective's reference or teacher, if any

    @property
    def only_merges(self) -> bool:
        """Whether the command does nothing but merge an adapter, for which no model needs to be in memory."""
        settings = self.settings
        is_plain = not (settings.trains or settings.eval_only or settings.freeze or self.asks_for_an_evaluation)
        return bool(self.weights and self.weights.adapter and settings.save and is_plain and not self.new_tensors)

    @property
    def new_tensors(self) -> frozenset[str]:
        """A fork's tensors that no file has."""
        folder = self.weights
        return folder.new_tensors.difference(folder.adapter.stored if folder.adapter else ()) if folder else frozenset()

    @property
    def asks_for_an_evaluation(self) -> bool:
        return bool(("dataset" in self.chosen and loader.find(self.settings.dataset)) or self.chosen.get("eval_iters"))

    @property
    def weights(self) -> Folder | None:
        """The folder whose weights are loaded. With random_init, a new run takes only its architecture."""
        return self.folder if self.checkpoint or not self.settings.random_init else None


def newest_checkpoint(settings: Settings, given: dict[str, Any]) -> Path | None:
    """A checkpoint in `out_dir` goes before `init_from`, but an evaluation is of the model that it names."""
    names_a_model = settings.init_from != "resume" and (settings.pretrained or "init_from" in given)
    if settings.overwrite or (settings.eval_only and names_a_model):
        return None
    return OutDir(settings.out_dir, Ranks()).newest()


def find_source(settings: Settings, given: dict[str, Any], reading: ExitStack | None = None) -> Source:
    """No weights are read or downloaded. The source's folder stays whole until `reading` closes."""
    newest = newest_checkpoint(settings, given)
    chosen, folder = given, None
    model: Model
    if newest or settings.branch_from:
        folder = open_folder(str(newest) if newest else same_run.trunk(settings), reading=reading)
        settings, chosen = _going_on_from(folder, settings, given, is_own=bool(newest))
        model = folder.model
    elif settings.init_from == "resume":
        raise Refusal(f"init_from=resume, but there is no checkpoint at {Path(settings.out_dir) / 'latest'}")
    elif settings.pretrained:
        folder = open_folder(settings.init_from, reading=reading)
        folder = folder.text_only() if settings.random_init else folder
        settings = defaults.for_the_job(settings, given, folder)
        model = with_fields(folder.model, forks.chosen(settings))
    else:
        settings = defaults.for_the_job(settings, given, None)
        model = new_model(settings, loader.describe(settings.dataset).vocab_size)

    forks.check_fields(model)
    forks.check_used(model, forks.chosen(settings))
    is_new = False
    if folder:
        # A new run may take any weights into its own mathematics, but an adapter's merge must give what was trained.
        is_as_it_was = newest or settings.branch_from or settings.eval_only or (folder.adapter and not settings.lora)
        is_new = folder.check_mathematics(allowed=settings.allow_new_mathematics or not is_as_it_was)
        folder = replace(folder, model=model)
    if folder and not settings.eval_only:
        families.check_trainable(folder.config, folder.name, settings.block_size)
    is_unnamed = settings.dry_run and settings.fine_tunes and "dataset" not in chosen
    if (loader.find(settings.dataset) or settings.dataset == "stdlib") and not is_unnamed:
        check_pairs(settings, settings.dataset)
    work = _choose_trainable(settings, with_regularisers(model, settings), folder).under(settings)
    branches = bool(settings.branch_from and not newest)
    return Source(settings, given, chosen, work, folder, folder if newest or branches else None, branches, is_new)


def _going_on_from(folder: Folder, settings: Settings, given: dict[str, Any], is_own: bool) -> tuple[Settings, dict]:
    """Returns the settings that continue a checkpoint, and those of them that the user has chosen, now or earlier."""
    folder.check_record()
    if settings.branch_from:
        same_run.check_branch(settings, folder, is_own)
    recorded = same_run.recorded_settings(folder)
    if not is_own:
        recorded.pop("wandb_run_name", None)
    if settings.eval_only:
        recorded.pop("eval_iters", None)
    chosen = given
    if settings.init_from == "resume":
        chosen = same_run.settings_to_go_on_with(folder, recorded, given) | {"init_from": "resume"}
        settings = complete(Settings(**chosen))
    elif recorded:
        kept = {name: recorded[name] for name in defaults.kept(folder, given) if name in recorded}
        settings = replace(settings, **kept)
        settings = defaults.for_the_job(settings, given | kept, folder if settings.pretrained else None)
    same_run.check(settings, given, folder)
    return settings, chosen


def check_pairs(settings: Settings, name: str) -> None:
    has_pairs = loader.describe(name).pairs
    if has_pairs and not settings.pairs:
        raise Refusal(
            f"the data set {name} holds pairs, which objective={settings.objective} cannot use; give --objective=dpo"
        )
    if settings.pairs and not has_pairs:
        raise Refusal(
            f"objective={settings.objective} needs pairs, and the data set {name} holds none; prepare chosen and "
            "rejected replies with --pairs=True"
        )


def _choose_trainable(settings: Settings, model: Model, folder: Folder | None) -> Work:
    lora = settings.lora
    frozen = _frozen(listed(settings.freeze), model.units(), folder.names if folder else TensorNames())
    saved = _saved(listed(settings.lora_modules_to_save), model)
    if folder and not settings.random_init and (lora or folder.adapter):  # a fork's new tensors train beside adapters
        saved = tuple(sorted({*saved, *folder.new_tensors}))
    if folder and folder.adapter and (lora or settings.eval_only):
        _check_continues(settings, folder.adapter, folder.name, frozen)
        lora = folder.adapter.config
        lora = lora._replace(saved=tuple(sorted({*lora.saved, *saved})))
        if both := sorted({name.removesuffix(".weight") for name in saved}.intersection(lora.targets)):
            raise Refusal(f"lora_modules_to_save names {both[0]}, on which {folder.name} has an adapter")
    elif lora:
        _check_targets(lora, model.units())
        lora = lora._replace(saved=saved)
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
    if lost := sorted(without_adapter.intersection(adapted) | frozen.intersection(adapter.stored)):
        raise Refusal(
            f"freeze={settings.freeze} would drop what the adapter {name} has learned on {lost[0]}; {way_out}"
        )
    for target in listed(settings.lora_targets):
        if not any(matches(module, target) for module in (*adapted, *without_adapter)):
            raise Refusal(f"the adapter {name} has nothing on {target} (lora_targets); {way_out}")
    if (dropout := adapter.peft.get("lora_dropout")) and not settings.eval_only:
        raise Refusal(
            f"the adapter {name} has lora_dropout={dropout}, which is not implemented. To train on without it, "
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


def _saved(endings: list[str], model: Model) -> tuple[str, ...]:
    """Returns the tensors of the modules whose names end so. A tied head stands for the embedding."""
    names = [unit.prefix + name for unit in model.units() for name in unit.trained]
    modules = {name: name.rpartition(".")[0] for name in names if name.endswith((".weight", ".bias"))}
    saved: set[str] = set()
    for ending in endings:
        found = {name for name, module in modules.items() if module.endswith(ending)}
        if model.tie_embeddings and ending == "lm_head":
            found.add(model.token_tables[1])
        if not found:
            known = {"lm_head", *(module.rpartition(".")[2] for module in modules.values())}
            raise Refusal(f"lora_modules_to_save: no module with weights ends in {ending}{nearest(ending, known)}")
        saved |= found
    return tuple(sorted(saved))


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
