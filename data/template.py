"""What a chat template says about one reply: the prompt that inference builds for it, and what the model must write.

Usually the conversation with the reply, as the template renders it, begins with that prompt. Where it does not (the
system message has moved, the prompt opens a block of reasoning, reasoning is cut), the reply is found after a mark.
"""

import contextlib
import os
import re
import signal
import threading
from collections.abc import Iterator
from functools import cache, cached_property
from typing import Any, NamedTuple

from refusal import Refusal

Messages = list[dict[str, Any]]
OPEN, CLOSE = "<think>", "</think>"
MARK = "\ufdd0"  # Unicode keeps it for a program's own use
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_QUESTION = {"role": "user", "content": "?"}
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
        self._next_role = cache(self._find_next_role)

    def render(self, messages: Messages, tools: list | None, prompt: bool, thinking: bool | None) -> str:
        switches: dict[str, Any] = {} if thinking is None else {"enable_thinking": thinking}
        if thinking and "reasoning_effort = 'none'" in str(self._codec.chat_template):  # Mistral's switch
            switches["reasoning_effort"] = "high"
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

    def native(self, message: dict[str, Any]) -> dict[str, Any]:
        """With its reasoning where this template looks for it: in a field of some name, or else inline."""
        message = dict(message)
        reasoning = message.pop("reasoning", None)
        inline = inline_reasoning(message["content"]) if message["role"] == "assistant" else None
        if inline and not reasoning and self._reasoning_field:
            reasoning = inline[0].lstrip().removeprefix(OPEN).removesuffix(CLOSE).strip("\n")
            message["content"] = inline[1].lstrip("\n")
        if reasoning and self._reasoning_field:
            message[self._reasoning_field] = reasoning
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
        for field in _REASONING_FIELDS:
            with contextlib.suppress(Refusal):
                if MARK in self.render(
                    [_QUESTION, {"role": "assistant", "content": ".", field: MARK}], None, False, True
                ):
                    return field
        return None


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
