"""Turn a record into a training example: a text, a prompt with its completion, or a chat."""

import json
from typing import Any, NamedTuple

from stagewise.cli.data.fields import Fields
from stagewise.errors import listing, unknown

_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_KINDS = {dict: "an object", list: "a list", str: "text", bool: "true or false", int: "a number", float: "a number"}
_TOOLS = Fields("tools")


class Fault(Exception):
    """Says what is wrong with a record. The caller catches it, and adds which file and line the record is from."""


class Text(NamedTuple):
    """An example whose completion is learnt. A plain text is a completion with an empty prompt."""

    place: str
    """Where the example is in its file, such as "line 3"."""
    prompt: str
    completion: str
    ends: bool = True
    """Whether an end-of-text token follows. It does not follow a passage from within a longer text."""

    def content(self) -> str:
        """Return the example as one string, for measuring its size and computing a checksum."""
        return f"{self.prompt}\0{self.completion}"


class Chat(NamedTuple):
    """An example in which the assistant's messages are learnt."""

    place: str
    messages: list[dict[str, Any]]
    tools: Any = None

    def content(self) -> str:
        """Return the example as one string, for measuring its size and computing a checksum."""
        return json.dumps([self.messages, self.tools], ensure_ascii=False, sort_keys=True, default=str)


Example = Text | Chat


def example_of(place: str, record: Any, fields: Fields) -> Example | None:
    """Return the record's example, or None if it is blank. Raise `Fault` if the record cannot be used."""
    if isinstance(record, str):
        return Text(place, "", record) if record.strip() else None
    if not isinstance(record, dict):
        raise Fault(f'the record is {_kind(record)}. Give an object, such as {{"text": "..."}}.')
    present = [name for name, value in record.items() if value is not None]
    # Fields that have a value are preferred. A null field is chosen only so that the error can name it.
    names = fields.among(present) or fields.among(record)
    if not names:
        raise Fault(fields.missing(record))
    first = record[names[0]]
    if len(names) == 1 and (names[0].lower() == "messages" or (fields.text and isinstance(first, list))):
        tools_field = _TOOLS.among(record)
        tools = record[tools_field[0]] if tools_field else None
        return _chat(place, _decoded(names[0], first), _decoded("tools", tools or None))
    prompt = _text(names[0], first) if len(names) == 2 else ""
    completion = _text(names[-1], record[names[-1]])
    return Text(place, prompt, completion) if completion.strip() or prompt.strip() else None


def _chat(place: str, raw_messages: Any, tools: Any) -> Chat:
    if not isinstance(raw_messages, list):
        raise Fault(f'the messages are {_kind(raw_messages)}. Give a list of objects with "role" and "content".')
    messages = [_message(number, message) for number, message in enumerate(raw_messages, start=1)]
    roles = dict.fromkeys(message["role"] for message in messages)
    if "assistant" not in roles:
        listed = listing(map(repr, roles)) or "none"
        raise Fault(f"no message has the role 'assistant', which is what is learnt. The roles found are {listed}.")
    return Chat(place, messages, tools)


def _message(number: int, raw: Any) -> dict[str, Any]:
    """Check a chat's message, and return it with its keys and role in lower case and its content as one string."""
    if not isinstance(raw, dict):
        raise Fault(f'message {number} is {_kind(raw)}. Give an object with "role" and "content".')
    message = {key.strip().lower(): value for key, value in raw.items() if value is not None}
    if "role" not in message or not message.keys() & {"content", "tool_calls"}:
        listed = listing(map(repr, message)) or "none"
        raise Fault(f"message {number} needs the fields 'role' and 'content', but the fields found are {listed}.")
    role = _text("role", message["role"]).strip().lower()
    if role not in _ROLES:  # A chat template might silently drop the message.
        raise Fault(f"message {number}: {unknown('role', role[:60], _ROLES)}")
    content = message.get("content", "")
    if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
        content = "".join(_text("text", part["text"]) for part in content)
    return message | {"role": role, "content": _text("content", content)}


def _decoded(name: str, value: Any) -> Any:
    """Parse the field `name` as JSON if it is a string, which is how a table's cell holds a list."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", error)
        raise Fault(f"the field {name!r} is text, and not valid JSON ({cause}). Give a list.") from None


def _text(name: str, value: Any) -> str:
    """Return the value of the field `name`, which must be a string."""
    if not isinstance(value, str):
        raise Fault(f"the field {name!r} is {_kind(value)}, not text. Mend or remove the record.")
    return value


def _kind(value: Any) -> str:
    """Describe a value's type in JSON's terms, for a message."""
    return "null" if value is None else _KINDS.get(type(value), f"of type {type(value).__name__}")
