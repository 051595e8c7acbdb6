"""What a chat template says about one reply: the prompt that inference builds for it, and what the model must write.

Usually the conversation with the reply, as the template renders it, begins with that prompt. Where it does not (the
system message has moved, the prompt opens a block of reasoning, reasoning is cut), the reply is found after a mark.
"""

import contextlib
import datetime
import json
import os
import re
import signal
import threading
from collections.abc import Iterator
from functools import cache, cached_property, lru_cache
from typing import Any, NamedTuple

from common.errors import Refusal

Messages = list[dict[str, Any]]
OPEN, CLOSE = "<think>", "</think>"
MARK = "\ufdd0"  # Unicode keeps it for a program's own use
_PLACE = "\ufdd1\ufdd3"  # a second mark, for when the first may be in use
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_QUESTION = {"role": "user", "content": "?"}
_FUNCTION = {"name": "f", "arguments": {}}
_CALL = {"role": "assistant", "content": "", "tool_calls": [{"id": 9 * "0", "type": "function", "function": _FUNCTION}]}
_RESULT = {"role": "tool", "name": "f", "tool_call_id": 9 * "0"}
_SECONDS = 10  # of processor time, for one rendering


class Turn(NamedTuple):
    prompt: str
    reply: str  # through the token that ends it
    trailer: str  # what the template puts after that


class _RunsOn(BaseException):
    """No Exception, so that nothing on its way out of the template takes it for its own."""


def inline_reasoning(content: str) -> tuple[str, str] | None:
    """A reply's reasoning with its tags, and the answer."""
    reasoning, closed, answer = content.partition(CLOSE)
    return (reasoning + closed, answer) if closed and reasoning.lstrip().startswith(OPEN) else None


class Template:
    """`special` matches the spelling of any special token."""

    def __init__(self, codec: Any, special: re.Pattern) -> None:
        self._codec, self._special = codec, special
        self.source = str(codec.chat_template)
        self.variables: dict[str, Any] = {}  # the user's own
        self._thinks_in_parts = False
        self._next_role = cache(self._find_next_role)
        self._repeats = cache(self._writes_twice)

    def render(self, messages: Messages, tools: list | None, prompt: bool, thinking: bool | None) -> str:
        switches: dict[str, Any] = {} if thinking is None else {"enable_thinking": thinking}
        if thinking and "reasoning_effort = 'none'" in self.source:  # Mistral's switch
            switches["reasoning_effort"] = "high"
        switches |= self.variables
        if today := switches.pop("today", None):
            switches["chat_template"] = _on_day(self._codec.get_chat_template(tools=tools), str(today))
        messages = [self._as_given(message) for message in messages]
        try:
            with _time_limit():
                return self._codec.apply_chat_template(
                    messages, tools=tools, tokenize=False, add_generation_prompt=prompt, **switches
                )
        except _RunsOn:
            raise Refusal(f"the chat template has not finished with this conversation after {_SECONDS} s") from None
        except MemoryError:
            raise
        except Exception as error:  # a template is a program, and may raise anything
            raise Refusal(f"the chat template refuses this conversation: {error}") from None

    def _writes_the_date(self, messages: Messages, tools: list | None) -> bool:
        if "strftime_now" not in self.source or "today" in (own := self.variables):
            return False
        now, self.variables = self.render(messages, tools, True, None), own | {"today": "2001-02-03"}
        then, self.variables = self.render(messages, tools, True, None), own
        return now != then

    def _as_given(self, message: dict[str, Any]) -> dict[str, Any]:
        """Here content is always text. A template may want parts, or a result that it makes into JSON itself."""
        if self._thinks_in_parts and "thinking" in message:
            parts = [
                {"type": "thinking", "thinking": message["thinking"]},
                {"type": "text", "text": message["content"]},
            ]
            return {key: value for key, value in message.items() if key != "thinking"} | {"content": parts}
        if message.get("is_json") and self._quotes_results:
            with contextlib.suppress(ValueError):
                return message | {"content": json.loads(message["content"])}
        return message

    def _probe(self, *messages: dict[str, Any]) -> str:
        with contextlib.suppress(Refusal):
            return self.render(list(messages), None, False, True)
        return ""

    @cached_property
    def _quotes_results(self) -> bool:
        return f'\\"{MARK}' in self._probe(_QUESTION, _CALL, _RESULT | {"content": f'"{MARK}'})

    def _writes_twice(self, role: str) -> bool:
        marked = {"role": role, "content": MARK}
        before: dict[str, Messages] = {"system": [marked, _QUESTION], "tool": [_QUESTION, _CALL, _RESULT | marked]}
        return self._probe(*before.get(role, [marked]), {"role": "assistant", "content": "."}).count(MARK) > 1

    def _between(self, before: Messages, place: int, tools: list | None, thinking: bool) -> str:
        """What the prompt after `before` has behind the end of the reply at `place`, however it writes that."""
        reply = before[place] | {"content": before[place]["content"] + _PLACE}
        if calls := before[place].get("tool_calls"):
            last = calls[-1] | {"function": calls[-1]["function"] | {"name": calls[-1]["function"]["name"] + _PLACE}}
            reply = before[place] | {"tool_calls": [*calls[:-1], last]}
        closing = self._special.findall(self.turn(before[:place], reply, tools).reply.partition(_PLACE)[2])
        rest = self.render([*before[:place], reply, *before[place + 1 :]], tools, True, thinking).partition(_PLACE)[2]
        ends = [found.end() for found in self._special.finditer(rest)]
        if not 0 < len(closing) <= len(ends):
            raise Refusal("the chat template leaves out earlier replies, so the conversation cannot be one row")
        return rest[ends[len(closing) - 1] :].replace(_PLACE, "")

    def native(self, message: dict[str, Any]) -> dict[str, Any]:
        """With its reasoning where this template looks for it: in a field of some name, or else inline."""
        message = dict(message)
        reasoning = message.pop("reasoning", None)
        inline = inline_reasoning(message["content"]) if message["role"] == "assistant" else None
        field = self._reasoning_field or (self._field_beside_calls if "tool_calls" in message else None)
        if inline and not reasoning and field:
            reasoning = inline[0].lstrip().removeprefix(OPEN).removesuffix(CLOSE).strip("\n")
            message["content"] = inline[1].lstrip("\n")
        if reasoning and field:
            message[field] = reasoning
        elif reasoning:
            message["content"] = f"{OPEN}\n{reasoning}\n{CLOSE}\n\n{message['content']}"
        return message

    def reasoning_of(self, message: dict[str, Any]) -> str:
        """Of a message in its native form."""
        inline = inline_reasoning(message["content"])
        if inline:
            return inline[0].lstrip().removeprefix(OPEN).removesuffix(CLOSE).strip()
        return next((message[field].strip() for field in _REASONING_FIELDS if field in message), "")

    def turn(self, before: Messages, reply: dict[str, Any], tools: list | None) -> Turn:
        reasoning = self.reasoning_of(reply)
        prompt = self.render(before, tools, True, bool(reasoning))
        whole = self.render([*before, reply], tools, False, bool(reasoning))
        if whole.startswith(prompt):
            written, opened = whole[len(prompt) :], ""
        else:
            written, opened = self._after_the_header(before, reply, tools, bool(reasoning))
        inline = inline_reasoning(reply["content"])
        if inline and CLOSE not in written and CLOSE not in opened:  # the template has cut the reasoning
            written = inline[0].lstrip() + written
        if OPEN in opened and CLOSE not in opened:  # the model goes on inside the block that the prompt has opened
            line_end = opened.partition(OPEN)[2]
            if written.lstrip().startswith(OPEN):
                written = written.lstrip().removeprefix(OPEN).removeprefix(line_end)
            else:
                written = f"{line_end}{CLOSE}{2 * line_end}{written}"
        if opener := self._next_role("tool" if reply.get("tool_calls") else "user"):
            return Turn(prompt, written + opener, "")
        return Turn(prompt, *self._split_at_its_end(written))

    def _find_next_role(self, role: str) -> str:
        """Where nothing closes a reply, as in GLM's templates, the model stops by writing the next role's token."""
        reply = [_QUESTION, {"role": "assistant", "content": MARK}]
        if self._special.search(self.render(reply, None, False, None).rpartition(MARK)[2]):
            return ""
        after = self.render([*reply, {"role": role, "content": "?"}], None, False, None).rpartition(MARK)[2]
        opener = self._special.match(after.lstrip())
        return opener[0] if opener else ""

    def _after_the_header(self, before: Messages, reply: dict, tools: list | None, thinking: bool) -> tuple[str, str]:
        """The reply as it is rendered, and what the prompt has after the header that the two share."""
        marked = [*before[:-1], before[-1] | {"content": before[-1]["content"] + MARK}]

        def end_of(messages: Messages, prompt: bool = False) -> str:
            _, found, end = self.render(messages, tools, prompt, thinking).rpartition(MARK)
            if not found:
                raise Refusal("the chat template leaves out the message before a reply; try --chat_template=plain")
            return end

        prompt, whole = end_of(marked, prompt=True), end_of([*marked, reply])
        header = os.path.commonprefix([prompt, whole])
        tag = prompt.rfind("<", 0, len(header))
        if header != prompt and tag >= 0 and ">" not in header[tag:]:  # the two only begin a tag alike
            header = header[:tag]
        header = header.partition(OPEN)[0] if header != prompt and CLOSE not in prompt else header
        return whole[len(header) :], prompt[len(header) :]

    def _split_at_its_end(self, written: str) -> tuple[str, str]:
        ends = [found.end() for found in self._special.finditer(written.removesuffix(self._trailer))]
        if not ends or written.removesuffix(self._trailer)[ends[-1] :].strip():
            raise Refusal("the chat template ends a reply with no special token; try --chat_template=plain")
        return written[: ends[-1]], written[ends[-1] :]

    @cached_property
    def _trailer(self) -> str:
        """What follows the token that ends a plain reply. Some templates put further special tokens there."""
        after = self.render([_QUESTION, {"role": "assistant", "content": MARK}], None, False, None).rpartition(MARK)[2]
        end = self._special.search(after)
        return after[end.end() :] if end else ""

    @cached_property
    def _reasoning_field(self) -> str | None:
        reply = {"role": "assistant", "content": "."}
        for field in _REASONING_FIELDS:
            if MARK in self._probe(_QUESTION, reply | {field: MARK}):
                return field
        self._thinks_in_parts = True
        written = self._probe(_QUESTION, reply | {"thinking": MARK})
        self._thinks_in_parts = MARK in written and "type" not in written.replace(self._probe(_QUESTION), "")
        return "thinking" if self._thinks_in_parts else None

    @cached_property
    def _field_beside_calls(self) -> str | None:
        return next(
            (field for field in _REASONING_FIELDS if MARK in self._probe(_QUESTION, _CALL | {field: MARK})), None
        )


@lru_cache(4)
def _on_day(source: str, today: str) -> str:
    """The template with that date wherever it asks for today's."""
    try:
        day = datetime.datetime.fromisoformat(today)
    except ValueError:
        raise Refusal(f"today must be a date such as 2026-01-31, not {today!r}") from None
    return re.sub(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""", lambda call: repr(day.strftime(call[2])), source)


@contextlib.contextmanager
def _time_limit() -> Iterator[None]:
    def interrupt(*_: object) -> None:
        raise _RunsOn

    if threading.current_thread() is not threading.main_thread():  # only that gets signals
        yield
        return
    before = signal.signal(signal.SIGPROF, interrupt)
    signal.setitimer(signal.ITIMER_PROF, _SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)
