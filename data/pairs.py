"""Reads a record of preference data as two conversations, which are trained on from their first difference."""

import re
from typing import Any

from common.errors import Refusal
from data import records
from data.fields import Fields
from data.messages import REASONING, ROLES, as_context, read_messages

_SIDES = {"chosen": "rejected", "preferred_output": "non_preferred_output", "chosen_response": "rejected_response"}
_PROMPTS = ("messages", "conversations", "prompt", "instruction", "question", "query")
_SPEAKER = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")


class Pair(list):
    """A pair holds the chosen conversation and the rejected one."""


def recognise(record: Any, unused: set[str]) -> Pair:
    if not isinstance(record, dict):
        raise Refusal("--pairs needs records with chosen and rejected replies")
    record = {key.strip().lower(): records.parse_cell(value) for key, value in record.items()}
    if isinstance(record.get("input"), dict):  # OpenAI puts the messages and the tools there
        record = record.pop("input") | record
    turns = record.get("messages")
    if "rejected_response" in record and "chosen_response" not in record and turns and isinstance(turns, list):
        record |= {"messages": turns[:-1], "chosen_response": turns[-1]}
    keys = next((keys for keys in _SIDES.items() if record.keys() >= {*keys}), None)
    if not keys:
        raise Refusal(f"--pairs needs chosen and rejected, and the record has {Fields(record, set()).names}")
    sides = [record.pop(key) for key in keys]
    prompt_keys = [key for key in (*_PROMPTS, "input") if record.get(key) and _role(record[key], -1) != "assistant"]
    prompt = record.pop(prompt_keys[0]) if prompt_keys else None
    # These fields are removed, or they would be read as part of both sides.
    unused |= {key for key in (*_PROMPTS, *records.ANSWERS, *REASONING, "text") if record.pop(key, None)}
    pair = Pair(records.recognise(record | _as_record(prompt, side, unused), unused) for side in sides)
    chosen, rejected = ([as_context(message) for message in side] for side in pair)
    shared = next((i for i, (a, b) in enumerate(zip(chosen, rejected)) if a != b), min(map(len, pair)))
    for side in pair:
        side[:shared] = map(as_context, side[:shared])
        if side[shared:] and side[shared]["role"] != "assistant":
            raise records.Unusable("chosen and rejected answer different prompts")
    return pair


def _role(turns: Any, index: int) -> str | None:
    """Returns the role of turns[index], or None if `turns` is no list of messages."""
    turn = turns[index] if isinstance(turns, list) and turns else None
    return ROLES.get(str(turn.get("role", turn.get("from"))).lower()) if isinstance(turn, dict) else None


def _as_record(prompt: Any, side: Any, unused: set[str]) -> dict[str, Any]:
    if isinstance(side, str) and isinstance(prompt, str) and _SPEAKER.match(prompt) and not _SPEAKER.match(side):
        side = prompt + side
        prompt = None
    if isinstance(side, str) and _SPEAKER.match(side):
        _, *turns = _SPEAKER.split(side)
        side = [{"role": role, "content": text} for role, text in zip(turns[::2], turns[1::2])]
    if _role(side, 0) not in ("system", "user"):
        if not prompt:
            raise records.Unusable("no prompt")
        return {"prompt": prompt, "completion": side or ""}
    if _role(prompt, 0):  # the side may repeat the end of the prompt, or all of it
        overlap = max(n for n in range(len(prompt) + 1) if prompt[len(prompt) - n :] == side[:n])
        return {"prompt": prompt, "completion": side[overlap:]}
    if prompt and not any(str(prompt).strip() in message["content"] for message in read_messages(side, None, set())):
        unused.add("prompt")
    return {"messages": side}
