"""What a record teaches: a text, the completion of a prompt, or the assistant's part in a chat."""

import json
from typing import Any, NamedTuple

from stagewise.cli.data.fields import Fields
from stagewise.errors import listing, unknown

_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_KINDS = {dict: "an object", list: "a list", str: "text", bool: "true or false", int: "a number", float: "a number"}
_TOOLS = Fields("tools")


class Fault(Exception):
    """What is wrong with a record, for the caller to say of which."""


class Text(NamedTuple):
    place: str
    prompt: str
    completion: str
    ends: bool = True
    """False for a passage of a longer text."""

    def content(self) -> str:
        return f"{self.prompt}\0{self.completion}"


class Chat(NamedTuple):
    place: str
    messages: list[dict[str, Any]]
    tools: Any = None

    def content(self) -> str:
        return json.dumps([self.messages, self.tools], ensure_ascii=False, sort_keys=True, default=str)


Example = Text | Chat


def example_of(place: str, record: Any, fields: Fields) -> Example | None:
    """None if it is blank."""
    if isinstance(record, str):
        return Text(place, "", record) if record.strip() else None
    if not isinstance(record, dict):
        raise Fault(f'the record is {_kind(record)}. Give an object, such as {{"text": "..."}}.')
    present = [name for name, value in record.items() if value is not None]
    if not (names := fields.among(present) or fields.among(record)):
        raise Fault(fields.missing(record))
    first = record[names[0]]
    if len(names) == 1 and (names[0].lower() == "messages" or (fields.text and isinstance(first, list))):
        tools = [record[name] for name in _TOOLS.among(record)]
        return _chat(place, _decoded(names[0], first), _decoded("tools", (tools and tools[0]) or None))
    prompt, completion = _text(names[0], first) if len(names) == 2 else "", _text(names[-1], record[names[-1]])
    return Text(place, prompt, completion) if completion.strip() or prompt.strip() else None


def _chat(place: str, given: Any, tools: Any) -> Chat:
    if not isinstance(given, list):
        raise Fault(f'the messages are {_kind(given)}. Give a list of objects with "role" and "content".')
    messages = [_message(number, message) for number, message in enumerate(given, start=1)]
    if "assistant" not in (roles := dict.fromkeys(message["role"] for message in messages)):
        found = listing(map(repr, roles)) or "none"
        raise Fault(f"no message has the role 'assistant', which is what is learnt. The roles found are {found}.")
    return Chat(place, messages, tools)


def _message(number: int, given: Any) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise Fault(f'message {number} is {_kind(given)}. Give an object with "role" and "content".')
    message = {key.strip().lower(): value for key, value in given.items() if value is not None}
    if "role" not in message or not message.keys() & {"content", "tool_calls"}:
        found = listing(map(repr, message)) or "none"
        raise Fault(f"message {number} needs the fields 'role' and 'content', but the fields found are {found}.")
    if (role := _text("role", message["role"]).strip().lower()) not in _ROLES:  # a template may drop it in silence
        raise Fault(f"message {number}: {unknown('role', role[:60], _ROLES)}")
    content = message.get("content", "")
    if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
        content = "".join(_text("text", part["text"]) for part in content)
    return message | {"role": role, "content": _text("content", content)}


def _decoded(name: str, value: Any) -> Any:
    """A table holds a list as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", error)
        raise Fault(f"the field {name!r} is text, and not valid JSON ({cause}). Give a list.") from None


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise Fault(f"the field {name!r} is {_kind(value)}, not text. Mend or remove the record.")
    return value


def _kind(value: Any) -> str:
    return "null" if value is None else _KINDS.get(type(value), f"of type {type(value).__name__}")
