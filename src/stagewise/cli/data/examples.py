"""Turn a record into a training example: a text, a prompt with its completion, or a chat. All sources come here."""

import json
from typing import Any, NamedTuple

from stagewise.cli.data.chats import Fault, Message, decoded, is_learnt, kind_of, messages_of, text_of
from stagewise.cli.data.fields import MEDIA, PREFERENCE, Fields, folded
from stagewise.errors import listing

_INPUTS = ("input", "context")


class Text(NamedTuple):
    """An example whose completion is learnt. A plain text is a completion with an empty prompt."""

    place: str
    """Where the example is, such as "a.jsonl, line 3"."""
    prompt: str
    completion: str
    ends: bool = True
    """Whether an end-of-text token follows. It does not follow a passage from within a longer text."""

    def content(self) -> str:
        """Return the example as one string, for measuring its size and computing a checksum."""
        return f"{self.prompt}\0{self.completion}"


class Chat(NamedTuple):
    """An example in which the assistant's messages are learnt, except for those of weight 0."""

    place: str
    messages: list[Message]
    tools: Any = None
    settings: dict[str, Any] | None = None
    """Further variables for the chat template."""

    def content(self) -> str:
        """Return the example as one string, for measuring its size and computing a checksum."""
        parts = [self.messages, self.tools, *([self.settings] if self.settings else [])]
        return json.dumps(parts, ensure_ascii=False, sort_keys=True, default=str)


Example = Text | Chat


class _Others:
    """The fields of a record besides the chosen ones. Those that nobody takes have no bearing on the example."""

    def __init__(self, record: dict[str, Any], chosen: tuple[str, ...]) -> None:
        self.left = {folded(name): value for name, value in record.items() if name not in chosen and _is_filled(value)}

    def take(self, name: str) -> Any:
        return self.left.pop(name, None)

    def take_text(self, name: str) -> str:
        value = self.take(name)
        return "" if value is None else text_of(name, value)


def example_of(place: str, record: Any, fields: Fields, unused: dict[str, Any]) -> Example | None:
    """Return the record's example, or None if it is blank. Raise `Fault` if the record cannot be used.

    The names of the record's fields that the example does not use are added to `unused`.
    """
    if isinstance(record, str):
        return Text(place, "", record) if record.strip() else None
    if not isinstance(record, dict):
        raise Fault(f'the record is {kind_of(record)}. Give an object, such as {{"text": "..."}}.')
    # Fields that have a value are preferred. A null field is chosen only so that the error can name it.
    names = fields.among([name for name, value in record.items() if value is not None]) or fields.among(record)
    if not names:
        raise Fault(fields.missing(record))
    others, first = _Others(record, names), record[names[0]]
    example: Example | None
    if len(names) == 2:
        _refuse_unlearnable(others, fields)
        example = _pair(place, names, first, record[names[1]], others, fields)
    elif folded(names[0]) in ("messages", "conversations") or (fields.text and isinstance(first, list)):
        _refuse_unlearnable(others, fields)
        example = _chat(place, messages_of(decoded(names[0], first)), others)
    else:
        example = Text(place, "", first) if text_of(names[0], first).strip() else None
    unused.update(dict.fromkeys(others.left))
    return example


def _pair(place: str, names: tuple[str, ...], prompt: Any, answer: Any, others: _Others, fields: Fields) -> Any:
    """Return the example for a prompt and its completion, or None if both are blank."""
    prompt, answer = map(_messages_in_cell, (prompt, answer))
    is_instruction = folded(names[0]) == "instruction"
    if is_instruction:
        prompt = "\n".join(filter(None, [text_of(names[0], prompt), *map(others.take_text, _INPUTS)]))
    if isinstance(prompt, list) or isinstance(answer, list) or (is_instruction and not fields.are_named):
        asked, answered = _as_messages(names[0], prompt, "user"), _as_messages(names[1], answer, "assistant")
        if answered[: len(asked)] == asked:  # The completion repeats the prompt.
            answered = answered[len(asked) :]
        context = [message | {"weight": 0} if is_learnt(message) else message for message in asked]
        return _chat(place, [*_history(others), *context, *answered], others)
    prompt, answer = text_of(names[0], prompt), text_of(names[1], answer)
    if not (prompt.strip() or answer.strip()):
        return None
    if system := others.take_text("system"):
        prompt = f"{system}\n\n{prompt}"
    return Text(place, prompt, answer)


def _chat(place: str, messages: list[Message], others: _Others) -> Chat:
    if system := others.take_text("system"):
        if not messages or messages[0]["role"] != "system":
            messages = [{"role": "system", "content": system}, *messages]
        elif messages[0]["content"] != system:
            raise Fault("the field 'system' and the first message give two different system prompts. Keep one.")
    roles = dict.fromkeys(message["role"] for message in messages)
    if "assistant" not in roles:
        listed = listing(map(repr, roles)) or "none"
        raise Fault(f"no message has the role 'assistant', which is what is learnt. The roles found are {listed}.")
    if not any(map(is_learnt, messages)):
        raise Fault("all of the assistant's messages are only context, so nothing is learnt. Remove the record.")
    settings = decoded("chat_template_kwargs", others.take("chat_template_kwargs"), "an object")
    if not isinstance(settings, dict | None):
        raise Fault(f"the field 'chat_template_kwargs' is {kind_of(settings)}. Give an object.")
    return Chat(place, messages, decoded("tools", others.take("tools")), settings)


def _as_messages(name: str, value: Any, role: str) -> list[Message]:
    return messages_of(value) if isinstance(value, list) else [{"role": role, "content": text_of(name, value)}]


def _messages_in_cell(value: Any) -> Any:
    """Return the messages that a table's cell holds as JSON. Any other value is returned as it is."""
    if isinstance(value, str) and value.startswith("[") and '"role"' in value:
        try:
            messages_of(messages := decoded("", value))
        except Fault:
            return value
        return messages
    return value


def _history(others: _Others) -> list[Message]:
    """Return the earlier turns that the field "history" lists as pairs of a question and its answer."""
    pairs = decoded("history", others.take("history") or [])
    if not (isinstance(pairs, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in pairs)):
        raise Fault("the field 'history' is not a list of pairs of a question and its answer. Use 'messages' instead.")
    turns = (turn for pair in pairs for turn in zip(("user", "assistant"), pair, strict=True))
    return [{"role": role, "content": text_of("history", text)} for role, text in turns]


def _refuse_unlearnable(others: _Others, fields: Fields) -> None:
    """Refuse a record whose other fields say that its answer should not be learnt, or not from the text alone."""
    label = others.left.get("label")
    if label is False or (isinstance(label, str) and folded(label) == "false"):
        raise Fault(f"the label is false, so {PREFERENCE}")
    if others.take("weight") not in (None, 1, "1", "1.0"):
        raise Fault(
            "the record has a weight other than 1, but all records count alike. Remove the field or the record."
        )
    if not fields.are_named and (media := [name for name in MEDIA if name in others.left]):
        raise Fault(
            f"the record has {media[0]!r}, but this command trains on text only. To learn its text without that, name "
            "the fields with --field, or with --prompt-field and --completion-field."
        )


def _is_filled(value: Any) -> bool:
    return value is not None and not (isinstance(value, str | list | dict) and not value)
