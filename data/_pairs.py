"""Reads a record of preference data as two conversations, of which only what differs is trained on."""

import re
from typing import Any

from data import records
from data.messages import Fields, as_context, parsed
from refusal import Refusal

_SIDES = (
    ("chosen", "rejected"),
    ("preferred_output", "non_preferred_output"),
    ("chosen_response", "rejected_response"),
)
_PROMPTS = ("messages", "conversations", "prompt", "instruction", "question", "query", "input")
_SPEAKER = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")


class Pair(list):
    """The chosen conversation and the rejected one."""


def recognise(record: Any, unused: set[str]) -> Pair:
    if not isinstance(record, dict):
        raise Refusal("--pairs needs records with chosen and rejected replies")
    record = {key.strip().lower(): value for key, value in record.items()}
    if isinstance(record.get("input"), dict):  # OpenAI's, with the messages and the tools inside
        record = record.pop("input") | record
    if "rejected_response" in record and "chosen_response" not in record and record.get("messages"):
        *before, last = parsed(record.pop("messages"), "messages")
        record |= {"prompt": before, "chosen_response": last}
    keys = next((keys for keys in _SIDES if all(record.get(key) is not None for key in keys)), None)
    if not keys:
        raise Refusal(f"--pairs needs chosen and rejected, and the record has {Fields(record, set()).names}")
    sides = [record.pop(key) for key in keys]
    key = next((key for key in _PROMPTS if record.get(key) and not _is_whole(record[key], sides)), None)
    prompt = record.pop(key) if key else None
    unused |= {name for name in (*_PROMPTS[:-1], *records._ANSWERS, "text") if record.pop(name, None)}
    pair = Pair(records.recognise(record | _side(prompt, side), None, unused) for side in sides)
    shared = next((i for i, (a, b) in enumerate(zip(*pair)) if as_context(a) != as_context(b)), min(map(len, pair)))
    for side in pair:
        side[:shared] = map(as_context, side[:shared])
    if any(side[shared:] and side[shared]["role"] != "assistant" for side in pair):
        raise Refusal("chosen and rejected differ before the assistant replies, so they answer different prompts")
    return pair


def _is_whole(prompt: Any, sides: list[Any]) -> bool:
    """Some data sets repeat the chosen conversation as messages."""
    return isinstance(prompt, list) and prompt == sides[0]


def _side(prompt: Any, side: Any) -> dict[str, Any]:
    """As a record of one conversation."""
    if isinstance(side, str) and not prompt and _SPEAKER.match(side):
        _, *turns = _SPEAKER.split(side)
        side = [{"role": role, "content": text} for role, text in zip(turns[::2], turns[1::2])]
    first = side[0] if isinstance(side, list) and side and isinstance(side[0], dict) else {}
    is_whole = str(first.get("role", first.get("from"))).lower() in ("system", "user", "human")
    if is_whole and not isinstance(prompt, list):
        if prompt and prompt.strip() not in str([part for turn in side for part in turn.values()]).replace("\\n", "\n"):
            return {"messages": side, "prompt": prompt}  # which is then counted as not used
        return {"messages": side}
    if not prompt:
        raise Refusal("the pair has no prompt, and its sides are no whole conversations")
    return {"prompt": prompt, "completion": side}
