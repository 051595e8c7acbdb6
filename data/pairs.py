"""Reads a record of preference data as two conversations, which are trained on from their first difference."""

import re
from typing import Any

from common.errors import Refusal
from data import records
from data.fields import Fields, Unused, parse_json
from data.messages import REASONING, ROLES, as_context, read_messages

_SIDES = {"chosen": "rejected", "preferred_output": "non_preferred_output", "chosen_response": "rejected_response"}
_SIDES["messages"] = "rejected_messages"
_PROMPTS = ("messages", "conversations", "prompt", "instruction", "question", "query")
_SPEAKER = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")


class Pair(list):
    """A pair holds the chosen conversation and the rejected one."""


def recognise(record: Any, unused: Unused) -> Pair:
    if not isinstance(record, dict):
        raise Refusal("--pairs needs records with chosen and rejected replies")
    record = {key.strip().lower(): value for key, value in record.items()}
    if isinstance(record.get("input"), dict):  # OpenAI puts the messages and the tools there
        record = record.pop("input") | record
    for key in record.keys() & {"messages", "conversations", "rejected_messages"}:
        record[key] = parse_json(record[key] or None, key)
    turns = record.get("messages")
    if "rejected_response" in record and "chosen_response" not in record and turns and isinstance(turns, list):
        asked = max((i + 1 for i, turn in enumerate(turns) if _is_from_the_user(turn)), default=0)
        record |= {"messages": turns[:asked], "chosen_response": turns[asked:]}
    keys = next((keys for keys in _SIDES.items() if record.keys() >= {*keys}), None)
    if not keys:
        raise Refusal(f"--pairs needs chosen and rejected, and the record has {Fields(record, {}).names}")
    sides = [record.pop(key) for key in keys]
    given = [key for key in (*_PROMPTS, "input") if record.get(key) not in (None, "", [])]
    prompt_keys = [key for key in given if _role(record[key], -1) != "assistant"]
    prompt = record.pop(prompt_keys[0]) if prompt_keys else None
    # These fields are removed, or they would be read as part of both sides.
    aside = {key: record.pop(key, None) for key in (*_PROMPTS, *records.ANSWERS, *REASONING, "text")}
    if isinstance(prompt, str) and not _SPEAKER.match(prompt):  # sides that are whole conversations must repeat it
        aside[prompt_keys[0]] = prompt
    pair = Pair(records.recognise(record | _as_record(prompt, side), unused) for side in sides)
    unused |= {
        key: [value] for key, value in aside.items() if value and not (value is prompt and _holds(pair, str(value)))
    }
    chosen, rejected = ([as_context(message) for message in side] for side in pair)
    shared = next((i for i, (a, b) in enumerate(zip(chosen, rejected)) if a != b), min(map(len, pair)))
    for side in pair:
        side[:shared] = map(as_context, side[:shared])
        if side[shared:] and side[shared]["role"] != "assistant":
            raise records.Unusable("chosen and rejected answer different prompts")
    return pair


def _holds(pair: Pair, text: str) -> bool:
    return all(any(text.strip() in message["content"] for message in side) for side in pair)


def _is_from_the_user(turn: Any) -> bool:
    """Anthropic's format has a tool's results in a user's message."""
    return any(message["role"] == "user" for message in read_messages([turn], None, {}))


def _role(turns: Any, index: int) -> str | None:
    """Returns the role of turns[index], or None if `turns` is no list of messages."""
    turn = turns[index] if isinstance(turns, list) and turns else None
    return ROLES.get(str(turn.get("role", turn.get("from"))).lower()) if isinstance(turn, dict) else None


def _as_record(prompt: Any, side: Any) -> dict[str, Any]:
    if isinstance(side, str) and isinstance(prompt, str) and _SPEAKER.match(prompt) and not _SPEAKER.match(side):
        side = prompt + side
        prompt = None
    has_own_prompt = prompt is None or (isinstance(prompt, str) and isinstance(side, str) and prompt.strip() in side)
    if isinstance(side, str) and _SPEAKER.match(side) and has_own_prompt:  # else it is a reply that writes a dialogue
        _, *turns = _SPEAKER.split(side)
        side = [{"role": role, "content": text} for role, text in zip(turns[::2], turns[1::2])]
    if _role(side, 0) not in ("system", "user"):
        if prompt is None:
            raise records.Unusable("no prompt")
        return {"prompt": prompt, "completion": "" if side is None else side}
    if _role(prompt, 0):  # the side may repeat the end of the prompt, or all of it
        overlap = max(n for n in range(len(prompt) + 1) if prompt[len(prompt) - n :] == side[:n])
        return {"prompt": prompt, "completion": side[overlap:]}
    return {"messages": side}
