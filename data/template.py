"""Asks a chat template about one reply: the prompt that inference builds for it, and what the model must write.

Usually the conversation with the reply begins with that prompt. Where it does not (the system message has moved, the
prompt opens a block of reasoning, reasoning is cut), the reply is found after a mark. A template's other habits are
found by rendering small conversations that hold a mark.
"""

import contextlib
import copy
import datetime
import json
import os
import re
import resource
import signal
from collections.abc import Iterator
from functools import cache, cached_property
from typing import Any, NamedTuple

from common.errors import Refusal
from data.tokenizer import Tokenizer

Message = dict[str, Any]
OPEN, CLOSE = "<think>", "</think>"
MARK = "\ufdd0"  # Unicode keeps this character for a program's own use
_SECOND_MARK = "\ufdd1\ufdd3"
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_QUESTION = {"role": "user", "content": "?"}
_REPLY = {"role": "assistant", "content": "."}
_FUNCTION = {"name": "f", "arguments": {}}
_CALL = {"role": "assistant", "content": "", "tool_calls": [{"id": 9 * "0", "type": "function", "function": _FUNCTION}]}
_RESULT = {"role": "tool", "name": "f", "tool_call_id": 9 * "0"}
_SECONDS = 10  # of processor time, for one rendering
_BYTES = 1 << 30  # of memory, for one rendering
_LONG_TEXT = 1 << 22  # characters


class Turn(NamedTuple):
    prompt: str
    reply: str  # includes the stop token
    trailer: str  # follows the stop token

    def continues(self, previous: "Turn") -> bool:
        """False where the template rewrites the previous reply, as Qwen3's does by dropping its reasoning."""
        return self.prompt.startswith(previous.prompt + previous.reply)


class _Timeout(BaseException):
    """This is no Exception, so that the template's own handlers let it through."""


def inline_reasoning(content: str) -> tuple[str, str] | None:
    """Splits "<think>R</think>A" into "<think>R</think>" and "A"."""
    reasoning, closed, answer = content.partition(CLOSE)
    return (reasoning + closed, answer) if closed and reasoning.lstrip().startswith(OPEN) else None


def _without_tags(reasoning: str) -> str:
    return reasoning.lstrip().removeprefix(OPEN).removesuffix(CLOSE)


def reasoning_of(message: Message) -> str:
    if inline := inline_reasoning(message["content"]):
        return _without_tags(inline[0]).strip()
    return next((message[field].strip() for field in _REASONING_FIELDS if field in message), "")


class Template:
    def __init__(self, tokenizer: Tokenizer, special_tokens: re.Pattern) -> None:
        self._tokenizer = tokenizer
        self._special = special_tokens
        self.source = str(tokenizer.chat_template)
        self.variables: dict[str, Any] = {}
        self.always_thinks = False
        self._thinks_in_parts = False
        self._next_role_token = cache(self._find_next_role_token)
        self.writes_twice = cache(self._writes_twice)

    def render(
        self, messages: list[Message], tools: list | None = None, prompt: bool = False, thinking: bool | None = None
    ) -> str:
        variables: dict[str, Any] = {} if thinking is None else {"enable_thinking": thinking}
        if thinking and "reasoning_effort = 'none'" in self.source:  # this is Mistral's switch
            variables["reasoning_effort"] = "high"
        variables |= self.variables
        if today := variables.pop("today", None):
            variables["chat_template"] = _with_date(self._tokenizer.get_chat_template(tools=tools), str(today))
        messages = [self._with_structured_content(message) for message in messages]
        try:
            with _bounded():
                text = self._tokenizer.apply_chat_template(
                    messages, tools=tools, tokenize=False, add_generation_prompt=prompt, **variables
                )
        except _Timeout:
            raise Refusal(f"the chat template has not finished with this conversation after {_SECONDS} s") from None
        except MemoryError:
            raise Refusal("the chat template writes without end for this conversation") from None
        except Exception as error:  # a template is a program, and may raise anything
            raise Refusal(f"the chat template refuses this conversation: {error} (--convert can change it)") from None
        if len(text) > _LONG_TEXT and len(text) > 8 * len(str((messages, tools, variables))):
            raise Refusal(
                f"the chat template writes {len(text):,} characters for this conversation, far more than it holds"
            )
        return text

    def _with_structured_content(self, message: Message) -> Message:
        """A template may want content as parts, or a tool's result as data that it turns into JSON itself."""
        if self._thinks_in_parts and "thinking" in message:
            message = dict(message)
            thinking = {"type": "thinking", "thinking": message.pop("thinking")}
            return message | {"content": [thinking, {"type": "text", "text": message["content"]}]}
        if message.get("is_json") and self._quotes_results:
            with contextlib.suppress(ValueError):
                return message | {"content": json.loads(message["content"])}
        return message

    def place_reasoning(self, message: Message) -> Message:
        """Returns a copy with the reasoning where this template looks for it: in a field, or else inline."""
        message = dict(message)
        reasoning = message.pop("reasoning", None)
        inline = inline_reasoning(message["content"]) if message["role"] == "assistant" else None
        field = self._reasoning_field or (self._field_beside_calls if "tool_calls" in message else None)
        if inline and not reasoning and field:
            reasoning = _without_tags(inline[0]).strip("\n")
            message["content"] = inline[1].lstrip("\n")
        if reasoning and field:
            message[field] = reasoning
        elif reasoning:
            message["content"] = f"{OPEN}\n{reasoning}\n{CLOSE}\n\n{message['content']}"
        return message

    def turn(self, history: list[Message], reply: Message, tools: list | None) -> Turn:
        thinking = self.always_thinks or bool(reasoning_of(reply))
        prompt = self.render(history, tools, prompt=True, thinking=thinking)
        whole = self.render([*history, reply], tools, thinking=thinking)
        if whole.startswith(prompt):
            written, prefill = whole[len(prompt) :], ""
        else:
            written, prefill = self._after_header(history, reply, tools, thinking)
        inline = inline_reasoning(reply["content"])
        if inline and CLOSE not in written and CLOSE not in prefill:  # the template has cut the reasoning
            written = inline[0].lstrip() + written
        if OPEN in prefill and CLOSE not in prefill:  # the model goes on inside the block that the prompt has opened
            line_end = prefill.partition(OPEN)[2]
            if written.lstrip().startswith(OPEN):
                written = written.lstrip().removeprefix(OPEN).removeprefix(line_end)
            else:
                written = f"{line_end}{CLOSE}{2 * line_end}{written}"
        if stop := self._next_role_token("tool" if reply.get("tool_calls") else "user"):
            return Turn(prompt, written + stop, "")
        body = written.removesuffix(self._trailer)
        ends = [match.end() for match in self._special.finditer(body)]
        if not ends or body[ends[-1] :].strip():
            raise Refusal("the chat template ends a reply with no special token; try --chat_template=plain")
        return Turn(prompt, written[: ends[-1]], written[ends[-1] :])

    def _after_header(self, history: list, reply: Message, tools: list | None, thinking: bool) -> tuple[str, str]:
        """Returns what the rendered reply and the prompt each have after the assistant's header, which they share."""
        marked = [*history[:-1], history[-1] | {"content": history[-1]["content"] + MARK}]
        prompt = self.render(marked, tools, prompt=True, thinking=thinking)
        whole = self.render([*marked, reply], tools, thinking=thinking)
        if MARK not in prompt or MARK not in whole:
            raise Refusal("the chat template leaves out the message before a reply; try --chat_template=plain")
        prompt, whole = (text.rpartition(MARK)[2] for text in (prompt, whole))
        header = os.path.commonprefix([prompt, whole])
        if header != prompt:
            header = re.sub(r"<[^<>]*\Z", "", header)  # the two may begin different tags alike
            if CLOSE not in prompt:
                header = header.partition(OPEN)[0]
        return whole[len(header) :], prompt[len(header) :]

    def text_after_reply(self, history: list[Message], index: int, tools: list | None, following: Message) -> str:
        """Returns the part of the next prompt that follows history[index], however the template rewrites that reply."""
        thinking = self.always_thinks or bool(reasoning_of(following))
        reply = copy.deepcopy(history[index])
        if calls := reply.get("tool_calls"):
            calls[-1]["function"]["name"] += _SECOND_MARK
        else:
            reply["content"] += _SECOND_MARK
        closing = self._special.findall(self.turn(history[:index], reply, tools).reply.partition(_SECOND_MARK)[2])
        prompt = self.render([*history[:index], reply, *history[index + 1 :]], tools, prompt=True, thinking=thinking)
        rest = prompt.partition(_SECOND_MARK)[2]
        ends = [match.end() for match in self._special.finditer(rest)]
        if not 0 < len(closing) <= len(ends):
            raise Refusal("the chat template leaves out earlier replies, so the conversation cannot be one sequence")
        return rest[ends[len(closing) - 1] :].replace(_SECOND_MARK, "")

    def writes_date(self, messages: list[Message], tools: list | None) -> bool:
        if "strftime_now" not in self.source or "today" in self.variables:
            return False
        another_day = copy.copy(self)
        another_day.variables = self.variables | {"today": "2001-02-03"}
        return self.render(messages, tools, prompt=True) != another_day.render(messages, tools, prompt=True)

    def _probe(self, *messages: Message) -> str:
        with contextlib.suppress(Refusal):
            return self.render(list(messages), thinking=True)
        return ""

    def _after_plain_reply(self, *later: Message) -> str:
        return self.render([_QUESTION, _REPLY | {"content": MARK}, *later]).rpartition(MARK)[2]

    def _writes_twice(self, role: str) -> bool:
        marked = {"role": role, "content": MARK}
        history: dict[str, list] = {"system": [marked, _QUESTION], "tool": [_QUESTION, _CALL, _RESULT | marked]}
        return self._probe(*history.get(role, [marked]), _REPLY).count(MARK) > 1

    def _find_next_role_token(self, role: str) -> str:
        """Where nothing closes a reply, as in GLM's templates, the model stops by writing the next role's token."""
        if self._special.search(self._after_plain_reply()):
            return ""
        match = self._special.match(self._after_plain_reply({"role": role, "content": "?"}).lstrip())
        return match[0] if match else ""

    @cached_property
    def turn_tokens(self) -> tuple[str, ...]:
        return tuple(set(self._special.findall(self._probe(_QUESTION, _REPLY))) - {OPEN, CLOSE})

    @cached_property
    def _trailer(self) -> str:
        """Some templates put further special tokens after the stop token."""
        _, *after_stop = self._special.split(self._after_plain_reply(), maxsplit=1)
        return "".join(after_stop)

    @cached_property
    def _quotes_results(self) -> bool:
        return f'\\"{MARK}' in self._probe(_QUESTION, _CALL, _RESULT | {"content": f'"{MARK}'})

    def _field_read_from(self, reply: Message) -> str | None:
        return next((name for name in _REASONING_FIELDS if MARK in self._probe(_QUESTION, reply | {name: MARK})), None)

    @cached_property
    def _reasoning_field(self) -> str | None:
        if field := self._field_read_from(_REPLY):
            return field
        self._thinks_in_parts = True  # a template that takes no parts will print the list, with the word "type"
        written = self._probe(_QUESTION, _REPLY | {"thinking": MARK})
        self._thinks_in_parts = MARK in written and "type" not in written.replace(self._probe(_QUESTION), "")
        return "thinking" if self._thinks_in_parts else None

    @cached_property
    def _field_beside_calls(self) -> str | None:
        return self._field_read_from(_CALL)


def _with_date(source: str, today: str) -> str:
    try:
        day = datetime.datetime.fromisoformat(today)
    except ValueError:
        raise Refusal(f"today must be a date such as 2026-01-31, not {today!r}") from None
    return re.sub(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""", lambda call: repr(day.strftime(call[2])), source)


@cache
def _set_up(process: int) -> int:
    """Installs the timer's handler, and returns a descriptor that tells the size of this process."""
    signal.signal(signal.SIGPROF, _raise_timeout)
    return os.open("/proc/self/statm", os.O_RDONLY)


@contextlib.contextmanager
def _bounded() -> Iterator[None]:
    limits = resource.getrlimit(resource.RLIMIT_AS)
    most = int(os.pread(_set_up(os.getpid()), 32, 0).split()[0]) * resource.getpagesize() + _BYTES
    signal.setitimer(signal.ITIMER_PROF, _SECONDS)
    resource.setrlimit(resource.RLIMIT_AS, (most if limits[0] < 0 else min(most, limits[0]), limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
        signal.setitimer(signal.ITIMER_PROF, 0)


def _raise_timeout(*_: object) -> None:
    raise _Timeout
