"""Opens a run's data, and checks that it suits the model and the objective."""

from pathlib import Path
from typing import NamedTuple

from common import hub
from common.errors import Refusal, say
from configure.settings import listed
from data import loader, store, tokenizer
from data.loader import Split
from runs.source import Source, check_pairs


class Data(NamedTuple):
    folder: Path
    meta: store.Meta
    tokenizer: hub.Files
    train: Split | None  # None if a set that is only for evaluation is evaluated
    val: Split | None  # None with eval_iters=0
    more_val: dict[str, Split]  # by their folders' names


def open_data(source: Source) -> Data | None:
    """A merge or a conversion takes no step, and has data only if it is asked to evaluate."""
    settings, work, folder = source.settings, source.work, source.folder
    steps = settings.max_iters if settings.epochs is None else settings.epochs
    if folder and not (steps or settings.eval_only or source.asks_for_an_evaluation):
        return None

    dataset = loader.Dataset(settings.dataset, folder)
    if folder:
        tokenizer.check_same(dataset.tokenizer, folder.files, settings.dataset, folder.name)
    n_ids = work.distillation.shared_ids if work.distillation else work.model.vocab_size
    needs_train = not (settings.eval_only and loader.is_for_evaluation(dataset.folder))
    train = dataset.split("train", settings.block_size, n_ids) if needs_train else None
    val = dataset.split("val", settings.block_size, n_ids) if settings.eval_iters else None
    for split in filter(None, (train, val)):
        if split.note:
            say(split.note)
    if train and train.lengths is not None and settings.trains and not settings.step_tokens:
        room = settings.examples * settings.block_size
        used = settings.examples * train.lengths.mean()
        if used < room / 2:
            say(f"steps are mostly empty: {used:,.0f} tokens of {room:,}; --step_tokens={room} fills them")

    more_val = {}
    files = folder.files if folder and not tokenizer.present(dataset.tokenizer) else dataset.tokenizer
    for name in listed(settings.more_val) if val else ():
        other = loader.Dataset(name, folder)
        tokenizer.check_same(other.tokenizer, files, f"{name} (more_val)", dataset.meta.tokenizer or settings.init_from)
        if other.meta.pairs:
            check_pairs(settings, name)
        key = Path(name).expanduser().absolute().name
        if key in more_val:
            raise Refusal(f"more_val names two folders that are called {key}, and the log tells them apart by that")
        more_val[key] = other.split("val", settings.block_size, n_ids)
    return Data(dataset.folder, dataset.meta, dataset.tokenizer, train, val, more_val)
