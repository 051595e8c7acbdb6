"""Opens a run's data, and checks that it suits the model and the objective."""

from pathlib import Path
from typing import NamedTuple

from common import hub
from common.errors import Refusal, say
from configure.settings import Settings, listed
from data import loader, store, tokenizer
from data.loader import Split
from runs.source import Source, check_pairs

_QWEN, _QWEN_IDS = "Qwen/Qwen2.5-7B", 151_665  # the larger configs have the rows for this tokenizer


class Data(NamedTuple):
    folder: Path
    meta: store.Meta
    tokenizer: hub.Files
    train: Split | None  # None if a set that is only for evaluation is evaluated
    val: Split | None  # None with eval_iters=0
    more_val: dict[str, Split]  # by their folders' names

    def special_tokens(self, files: hub.Files | None = None) -> dict[int, str]:
        """Returns those that the data holds. `files` stands in for a tokenizer that the data does not have."""
        added = tokenizer.added_tokens(self.tokenizer or files or {})
        splits = filter(None, (self.train, self.val, *self.more_val.values()))
        return {i: added[i] for split in splits for i in split.holds(added)}


def needs_data(source: Source) -> bool:
    """A merge or a conversion takes no step, and has data only if it is asked to evaluate."""
    settings = source.settings
    steps = settings.max_iters if settings.epochs is None else settings.epochs
    return bool(not source.folder or steps or settings.eval_only or source.asks_for_an_evaluation)


def how_to_get_data(source: Source) -> str | None:
    """Says so if the data is not there."""
    name = source.settings.dataset
    if name == "stdlib":
        is_unnamed = source.settings.fine_tunes and "dataset" not in source.chosen and not source.checkpoint
        return "no data set is named; give --dataset a folder from data/prepare.py" if is_unnamed else None
    from_scratch = _QWEN if source.work.model.vocab_size >= _QWEN_IDS else "gpt2"
    return None if loader.find(name) else loader.is_missing(name, source.folder.name if source.folder else from_scratch)


def open_data(source: Source) -> Data | None:
    """A dry run goes without data that does not exist yet."""
    settings, work, folder = source.settings, source.work, source.folder
    if not needs_data(source) or (settings.dry_run and not loader.find(settings.dataset)):
        return None
    if missing := how_to_get_data(source):
        raise Refusal(missing)

    dataset = loader.Dataset(settings.dataset, folder)
    if folder:
        tokenizer.check_same(dataset.tokenizer, folder.files, settings.dataset, folder.name)
    n_ids = work.distillation.shared_ids if work.distillation else work.model.vocab_size
    needs_train = not (settings.eval_only and loader.is_for_evaluation(dataset.folder))
    train = dataset.split("train", settings.block_size, n_ids) if needs_train else None
    val = dataset.split("val", settings.block_size, n_ids) if settings.evaluates else None

    more_val = {}
    files = folder.files if folder and not tokenizer.present(dataset.tokenizer) else dataset.tokenizer
    for name in listed(settings.more_val) if val else ():
        if settings.dry_run and not loader.find(name):
            continue
        other = loader.Dataset(name, folder)
        tokenizer.check_same(other.tokenizer, files, f"{name} (more_val)", dataset.meta.tokenizer or settings.init_from)
        if other.meta.pairs:
            check_pairs(settings, name)
        key = Path(name).expanduser().absolute().name
        if key in more_val:
            raise Refusal(f"more_val names two folders that are called {key}, and the log tells them apart by that")
        more_val[key] = other.split("val", settings.block_size, n_ids)
    data = Data(dataset.folder, dataset.meta, dataset.tokenizer, train, val, more_val)
    if folder and (fault := tokenizer.misread_token(data.special_tokens(), folder.files, may_be_new=True)):
        raise Refusal(f"{folder.name} has other special tokens: {fault}; prepare it with --tokenizer={folder.name}")
    return data


def comment_on(data: Data, settings: Settings) -> None:
    train = data.train
    for split in (train, data.val):
        if split and split.note:
            say(split.note)
    if train and train.lengths is not None and settings.trains and not settings.step_tokens:
        room = settings.examples * settings.block_size
        used = settings.examples * train.lengths.mean()
        if used < room / 2:
            say(f"steps are mostly empty: {used:,.0f} tokens of {room:,}; --step_tokens={room} fills them")
