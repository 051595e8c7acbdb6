"""Lets a base model learn to stop, where the token that ends a turn was never trained.

Such a token's row is nearly that of other unused tokens. They then share whatever probability it is given, and a
short fine-tune cannot tell them apart. So its rows start from those of the token that the model does stop with.
"""

import json

import numpy as np
import torch

from checkpoint.folder import Folder
from checkpoint.load import Loaded
from common import hub
from common.errors import say, warn
from data import tokenizer
from engine.state import HostState, States
from zoo import families

_ALIKE = 0.98  # the cosine between two rows that have never been told apart
_MOST_COMPARED = 512


def revive_stop_tokens(source: Folder, loaded: Loaded, states: States, stops: list[int], data_files: hub.Files) -> None:
    names = source.model.token_tables
    tables = {name: state for name in names for state in states.values() if name in state.unit.shapes}
    predicting = next(iter(tables), "")  # the head's matrix, which is the embedding's if they are tied
    size = source.model.vocab_size
    added = {t["id"]: t["content"] for t in json.loads(data_files.get("tokenizer.json", "{}")).get("added_tokens", ())}
    seldom_used = sorted({*sorted(i for i in added if i < size)[:_MOST_COMPARED], *range(max(0, size - 32), size)})

    known = json.loads(source.files.get("tokenizer.json", "{}")).get("added_tokens")
    new = [added[i] for i in added.keys() - {t["id"] for t in known} - {*stops}] if known is not None else []
    if new and not all(state.train for state in tables.values()):
        warn(
            f"the data's tokenizer has tokens that {source.name}'s lacks, such as {min(new)}, and their rows "
            "are frozen, so the model cannot learn them. Train in full, or prepare the data with the model's tokenizer"
        )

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
        if donor is None or not tables[predicting].train:
            why = "it has no trained end token" if donor is None else f"{predicting} is frozen"
            warn(
                f"{never_trained}, and {why}, so the model may never learn to stop. Prepare the data with the "
                "base model's tokenizer and --chat_template=plain, which ends replies with its own end token; or start "
                "from its chat model; or train that tensor too"
            )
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
