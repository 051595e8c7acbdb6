"""Reads a record of preference data as two conversations, of which only what differs is trained on."""

import re
from typing import Any

from common.errors import Refusal
from data import records
from data.messages import _ROLES, REASONING, Fields, as_context, read_turns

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
    record = {str(key).strip().lower(): records._as_turns(value) for key, value in record.items()}
    if isinstance(record.get("input"), dict):  # OpenAI's, with the messages and the tools inside
        record = record.pop("input") | record
    whole = record.get("messages")
    if "rejected_response" in record and "chosen_response" not in record and whole and isinstance(whole, list):
        record |= {"messages": whole[:-1], "chosen_response": whole[-1]}
    keys = next((keys for keys in _SIDES if record.keys() >= {*keys}), None)
    if not keys:
        raise Refusal(f"--pairs needs chosen and rejected, and the record has {Fields(record, set()).names}")
    sides = [record.pop(key) for key in keys]
    key = next((key for key in _PROMPTS if record.get(key) and _role(record[key], -1) != "assistant"), None)
    prompt = record.pop(key) if key else None
    left_out = (*_PROMPTS[:-1], *records._ANSWERS, *REASONING, "text")  # none of them may join both sides
    unused |= {name for name in left_out if record.pop(name, None)}
    pair = Pair(records.recognise(record | _side(prompt, side, unused), None, unused) for side in sides)
    shared = next((i for i, (a, b) in enumerate(zip(*pair)) if as_context(a) != as_context(b)), min(map(len, pair)))
    for side in pair:
        side[:shared] = map(as_context, side[:shared])
    if any(side[shared:] and side[shared]["role"] != "assistant" for side in pair):
        raise records._Unusable("chosen and rejected answer different prompts")
    return pair


def _role(turns: Any, place: int) -> str | None:
    """Of the message at that place, if this is a list of messages."""
    turn = turns[place] if isinstance(turns, list) and turns else None
    return _ROLES.get(str(turn.get("role", turn.get("from"))).lower()) if isinstance(turn, dict) else None


def _side(prompt: Any, side: Any, unused: set[str]) -> dict[str, Any]:
    """As a record of one conversation."""
    if isinstance(side, str) and isinstance(prompt, str) and _SPEAKER.match(prompt) and not _SPEAKER.match(side):
        prompt, side = None, prompt + side
    if isinstance(side, str) and _SPEAKER.match(side):
        _, *turns = _SPEAKER.split(side)
        side = [{"role": role, "content": text} for role, text in zip(turns[::2], turns[1::2])]
    if _role(side, 0) not in ("system", "user"):
        if not prompt:
            raise records._Unusable("no prompt")
        return {"prompt": prompt, "completion": side or ""}
    if _role(prompt, 0):  # the side may repeat its end, or all of it
        overlap = max(n for n in range(len(prompt) + 1) if prompt[len(prompt) - n :] == side[:n])
        return {"prompt": prompt, "completion": side[overlap:]}
    if prompt and not any(str(prompt).strip() in message["content"] for message in read_turns(side, None, set())):
        unused.add("prompt")
    return {"messages": side}
