"""Write chats with a tokenizer's chat template, and make sure that it loses nothing that a chat says.

A template is a program, which may ignore tool calls, want its content as a list of parts, or end no turn. To find that
out, each shape of chat is written once with a marker in place of every text.
"""

import itertools
import json
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from stagewise.cli.data.chats import WEIGHT_KEYS, Fault, Message, is_learnt, tool_calls
from stagewise.cli.data.examples import Chat
from stagewise.cli.terminal import warn

_PLAIN_TEMPLATE = (
    "{% if tools %}Tools: {{ tools | tojson }}{{ '\\n' }}{% endif %}"
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    "{% if message.tool_calls %}{{ message.tool_calls | tojson }}{% endif %}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
_REASONING = ("reasoning_content", "reasoning", "thinking")


class _Dropped(Fault):
    """Says what a template drops. `kept` counts the texts that were found before that."""

    def __init__(self, message: str, kept: int) -> None:
        super().__init__(message)
        self.kept = kept


class _Form(NamedTuple):
    """How messages are given to a template."""

    in_parts: bool
    """Whether content is a list of parts, and not a string."""
    arguments_as_text: bool


_FORMS = [_Form(in_parts, as_text) for in_parts in (False, True) for as_text in (False, True)]


class Template:
    """The chat template of `tokenizer`. A tokenizer without one gets a plain one, with a warning."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._name = f"the chat template of {tokenizer.name_or_path or 'the tokenizer'}"
        self._forms: dict[Hashable, _Form] = {}
        self._end: str | None = None
        if not tokenizer.chat_template:
            adds_bos = tokenizer("a").input_ids[:1] == [tokenizer.bos_token_id]
            tokenizer.chat_template = ("{{ bos_token }}" if adds_bos else "") + _PLAIN_TEMPLATE
            warn('The tokenizer has no chat template, so it gets one: "User: ...", "Assistant: ...".')

    def check(self, chat: Chat) -> None:
        """Raise `Fault` if the template refuses the chat, or would drop a part of it."""
        self._write(chat, self._form_for(chat), len(chat.messages), prompting=False)

    def prompt(self, chat: Chat, count: int | None = None) -> str:
        """Return the first `count` messages, or all, with the opening of the assistant's next message."""
        return self._write(chat, self._form_for(chat), len(chat.messages) if count is None else count, prompting=True)

    def with_reply(self, chat: Chat, count: int) -> str:
        """Return the first `count` messages and the assistant's reply to them, up to a token that ends the reply."""
        return self._write(chat, self._form_for(chat), count + 1, prompting=False) + self._missing_end()

    def _missing_end(self) -> str:
        """Return the end-of-text token if the template puts no special token after a reply, and otherwise nothing."""
        if self._end is None:
            chat = Chat("", [{"role": "user", "content": "?"}, {"role": "assistant", "content": _marker(0)}])
            after = self._write(chat, self._form_for(chat), 2, prompting=False).rpartition(_marker(0))[2]
            eos = self._tokenizer.eos_token
            if any(token.strip() and token in after for token in self._tokenizer.get_added_vocab()):
                self._end = ""
            elif eos:
                self._end = "" if eos in after else eos
            else:
                raise Fault(f"{self._name} ends no reply, and there is no eos_token. Give the tokenizer one.")
        return self._end

    def _form_for(self, chat: Chat) -> _Form:
        """Return the first form in which the template writes all of a chat of this shape."""
        shape = tuple(map(_shape, chat.messages)), bool(chat.tools), repr(chat.settings)
        if shape not in self._forms:
            faults = []
            for form in _FORMS:
                try:
                    self._check_complete(chat, form)
                except Fault as fault:
                    faults.append(fault)
                else:
                    self._forms[shape] = form
                    break
            else:  # The form that has got furthest has the most telling fault.
                raise max(faults, key=lambda fault: fault.kept if isinstance(fault, _Dropped) else -1)
        return self._forms[shape]

    def _check_complete(self, chat: Chat, form: _Form) -> None:
        """Raise `Fault` unless each learnt reply is written whole, after all that the others have said before it."""
        marked, markers = _marked(chat)
        replies = [count for count, message in enumerate(chat.messages) if is_learnt(message)]
        found = 0
        for count in replies or [len(chat.messages)]:
            prompt = self._write(marked, form, count, prompting=True)
            text = self._write(marked, form, count + 1, prompting=False) if replies else prompt
            reply = text[common_prefix_length(prompt, text) :]
            for marker, (position, what) in markers.items():
                # Templates drop the reasoning of earlier replies on purpose.
                is_context = position < count and what not in _REASONING
                if (is_context and marker not in text) or (position == count and marker not in reply):
                    of = f"the {what} of message {position + 1}" if position >= 0 else "the tools"
                    remedy = "Remove that, or use a model whose template writes it."
                    raise _Dropped(f"{self._name} would drop {of}. {remedy}", found)
                found += 1

    def _write(self, chat: Chat, form: _Form, count: int, prompting: bool) -> str:
        messages = chat.messages[:count]
        if not messages:  # The assistant speaks first, but templates refuse an empty chat.
            messages, prompting = [{"role": "assistant", "content": ""}], False
        messages = [_in_form(message, form) for message in messages]
        options = {"tools": chat.tools, "add_generation_prompt": prompting, "tokenize": False}
        try:
            return self._tokenizer.apply_chat_template(messages, **_variables(chat.settings or {}), **options)
        except Exception as error:  # A template is a program, and may raise anything.
            raise Fault(f"the tokenizer's chat template refuses these messages: {error}") from None


def common_prefix_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    for position, (a, b) in enumerate(zip(first, second, strict=False)):
        if a != b:
            return position
    return min(len(first), len(second))


def _variables(settings: dict[str, Any]) -> dict[str, Any]:
    """Return a record's variables for the template. Data may not bring a template of its own."""
    if "chat_template" in settings:
        raise ValueError("chat_template_kwargs may not replace the template")
    return settings


def _in_form(message: Message, form: _Form) -> Message:
    calls = tool_calls(message)
    message = {key: value for key, value in message.items() if key not in (*WEIGHT_KEYS, "tool_calls", "function_call")}
    if calls:
        message["tool_calls"] = calls
    if form.arguments_as_text:
        for call in calls:
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    if form.in_parts:
        message["content"] = [{"type": "text", "text": message["content"]}]
    return message


def _shape(message: Message) -> Hashable:
    filled = tuple(key for key in ("content", *_REASONING) if message.get(key))
    has_arguments = tuple(bool(call["function"]["arguments"]) for call in tool_calls(message))
    return message["role"], is_learnt(message), filled, has_arguments


def _marker(number: int) -> str:
    return f"Zq{number}qZ"


def _marked(chat: Chat) -> tuple[Chat, dict[str, tuple[int, str]]]:
    """Return a chat of the same shape that has markers for texts, and each marker's message and meaning."""
    markers: dict[str, tuple[int, str]] = {}
    numbers = itertools.count()

    def mark(position: int, what: str) -> str:
        markers[marker := _marker(next(numbers))] = position, what
        return marker

    tools = None
    if chat.tools:
        schema = {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}, "required": ["a"]}
        function = {"name": mark(-1, "tools"), "description": "a", "parameters": schema}
        tools = [{"type": "function", "function": function}]
    messages = []
    for position, message in enumerate(chat.messages):
        message = message | {key: mark(position, key) for key in ("content", *_REASONING) if message.get(key)}
        if calls := tool_calls(message):
            for call in calls:
                arguments = {"a": mark(position, "tool_calls")} if call["function"]["arguments"] else {}
                call["function"] = {"name": mark(position, "tool_calls"), "arguments": arguments}
            message["tool_calls"] = calls
        messages.append(message)
    return chat._replace(messages=messages, tools=tools), markers
