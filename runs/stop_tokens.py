"""Lets a base model learn to stop, where the token that ends a turn was never trained.

Such a token's row is nearly that of other unused tokens. They then share whatever probability it is given, and a
short fine-tune cannot tell them apart. So its rows start from those of the token that the model does stop with.
"""

import json
from collections.abc import Iterable

import numpy as np
import torch

from checkpoint.folder import Folder
from checkpoint.load import Loaded
from common.errors import Refusal, say
from data import tokenizer
from engine.state import HostState, States
from runs.datasets import Data
from runs.source import Source
from zoo import families

_ALIKE = 0.98  # the cosine between two rows that have never been told apart
_MOST_COMPARED = 512


def _tables(source: Folder, states: States) -> dict[str, HostState]:
    """Returns the head's matrix and then the embedding's, which are one if they are tied."""
    return {name: state for name in source.model.token_tables for state in states.values() if name in state.unit.shapes}


def _way_to_train(tables: Iterable[str]) -> str:
    modules = ",".join(name.split(".")[-2] for name in tables)
    return f"With adapters, give --lora_modules_to_save={modules}; and leave those modules out of freeze"


def check_new_tokens(source: Source, data: Data) -> None:
    folder, units = source.folder, source.work.units
    if source.checkpoint or not (folder and "tokenizer.json" in folder.files and source.settings.trains and data.train):
        return
    added = tokenizer.added_tokens(data.tokenizer)
    held = data.train.holds(added.keys() - tokenizer.added_tokens(folder.files).keys())
    trains = {name: name in unit.trained for name in folder.model.token_tables for unit in units if name in unit.shapes}
    if held and not all(trains.values()):
        raise Refusal(
            f"the data holds the token {added[held[0]]}, which {folder.name}'s tokenizer lacks, and its rows are "
            f"frozen, so the model cannot learn it. {_way_to_train(trains)}"
        )


def revive_stop_tokens(source: Folder, loaded: Loaded, states: States, data: Data, may_change: bool) -> None:
    tables = _tables(source, states)
    predicting = next(iter(tables), "")
    size = source.model.vocab_size
    stops = data.meta.stop_ids if data.meta.conversations else []
    added = tokenizer.added_tokens(data.tokenizer)
    seldom_used = sorted({*sorted(i for i in added if i < size)[:_MOST_COMPARED], *range(max(0, size - 32), size)})

    def untrained(token: int) -> bool:
        others = np.stack([loaded.row(predicting, other) for other in seldom_used if other != token])
        row = loaded.row(predicting, token)
        return bool((others @ row >= _ALIKE * np.linalg.norm(others, axis=1) * np.linalg.norm(row)).sum() >= 2)

    generation = json.loads(source.files.get("generation_config.json", "{}"))
    own_stops = [*tokenizer.stop_ids(families.text_of(source.config)), *tokenizer.stop_ids(generation)]
    ends = [*own_stops, *(i for i in added if added[i] == "<|endoftext|>")]
    for token in stops:
        if token in own_stops or not untrained(token):  # a chat model stops well with a row that has hardly moved
            continue
        never_trained = f"{source.name} was never trained on {added.get(token, token)}, which ends each reply"
        donor = next((end for end in ends if 0 <= end < size and not untrained(end)), None)
        if not tables[predicting].train:
            raise Refusal(
                f"{never_trained}, and {predicting} is frozen, so it could not learn to stop. {_way_to_train(tables)}. "
                "Or prepare the data with the base model's tokenizer and --chat_template=plain"
            )
        if donor is None or not may_change:
            say(f"{never_trained}, so it will take longer to learn to stop")
            continue
        for table, state in tables.items():
            if state.train:
                _write_row(state, table, token, loaded.row(table, donor))
        say(f"{never_trained}; it starts as a copy of {added.get(donor, donor)}")


def _write_row(state: HostState, name: str, row: int, values: np.ndarray) -> None:
    """Writes as much of the row as this rank holds."""
    first = state.layout.offsets[name] + row * len(values)
    for start, window in state.windows(write=True):
        a, b = max(first, start), min(first + len(values), start + len(window.weight))
        if a < b:
            window.cut(slice(a - start, b - start)).write(torch.from_numpy(values[a - first : b - first]))
