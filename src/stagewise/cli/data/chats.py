"""Check the messages of a chat, and spell them as chat templates expect."""

import json
from typing import Any

from stagewise.errors import listing, unknown

Message = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_OTHER_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "observation": "tool"}
_OTHER_KEYS = {"from": "role", "value": "content"}
"""These and `_OTHER_ROLES` are the names in ShareGPT's format."""
WEIGHT_KEYS = ("weight", "train", "training")
"""A message that has 0 or false under one of these keys is only context."""
_KINDS = {dict: "an object", list: "a list", str: "text", bool: "true or false", int: "a number", float: "a number"}


class Fault(Exception):
    """Says what is wrong with a record. The caller catches it, and adds which file and line the record is from."""


def messages_of(raw: Any) -> list[Message]:
    """Check a list of messages, and return them with keys and roles in lower case and each content as one string."""
    if not isinstance(raw, list):
        raise Fault(f'the messages are {kind_of(raw)}. Give a list of objects with "role" and "content".')
    return [_message(number, message) for number, message in enumerate(raw, start=1)]


def is_learnt(message: Message) -> bool:
    return message["role"] == "assistant" and all(message.get(key, 1) for key in WEIGHT_KEYS)


def tool_calls(message: Message) -> list[dict[str, Any]]:
    """Return a message's calls of tools in OpenAI's form, with their arguments as objects."""
    calls = decoded("tool_calls", message.get("tool_calls") or message.get("function_call") or [])
    return [_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]


def decoded(name: str, value: Any, wanted: str = "a list") -> Any:
    """Parse the field `name` as JSON if it is a string, which is how a table's cell holds a list or an object."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", error)
        raise Fault(f"the field {name!r} is text, and not valid JSON ({cause}). Give {wanted}.") from None


def text_of(name: str, value: Any) -> str:
    """Return the value of the field `name`, which must be a string."""
    if not isinstance(value, str):
        raise Fault(f"the field {name!r} is {kind_of(value)}, not text. Mend or remove the record.")
    return value


def kind_of(value: Any) -> str:
    """Describe a value's type in JSON's terms, for a message."""
    return "null" if value is None else _KINDS.get(type(value), f"of type {type(value).__name__}")


def _message(number: int, raw: Any) -> Message:
    if not isinstance(raw, dict):
        raise Fault(f'message {number} is {kind_of(raw)}. Give an object with "role" and "content".')
    given = {key.strip().lower(): value for key, value in raw.items() if value is not None}
    message = given if "role" in given else {_OTHER_KEYS.get(key, key): value for key, value in given.items()}
    if "role" not in message or not message.keys() & {"content", "tool_calls", "function_call"}:
        listed = listing(map(repr, given)) or "none"
        raise Fault(f"message {number} needs the fields 'role' and 'content', but the fields found are {listed}.")
    role = text_of("role", message["role"]).strip().lower()
    role = _OTHER_ROLES.get(role, role)
    if role not in _ROLES:  # A chat template might silently drop the message.
        raise Fault(f"message {number}: {unknown('role', role[:60], _ROLES)}")
    for key in message.keys() & WEIGHT_KEYS:
        if message[key] not in (0, 1):
            raise Fault(f"message {number} has the {key} {message[key]!r:.60}. Give 1 to learn it, or 0 for context.")
    content = message.get("content", "")
    if isinstance(content, list):
        content = "".join(_text_part(number, position, part) for position, part in enumerate(content, start=1))
    return message | {"role": role, "content": text_of("content", content)}


def _text_part(number: int, position: int, part: Any) -> str:
    if isinstance(part, str):
        return part
    keys = {key.lower(): value for key, value in part.items() if value is not None} if isinstance(part, dict) else {}
    kind = keys.get("type", "text" if "text" in keys else next(iter(keys), kind_of(part)))
    if kind not in ("text", "input_text", "output_text"):
        raise Fault(
            f"part {position} of message {number} is of the type {kind!r:.60}, but this command trains on text only. "
            "Remove the part or the record."
        )
    return text_of("text", keys.get("text"))


def _tool_call(call: Any) -> dict[str, Any]:
    call = decoded("tool_calls", call)
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise Fault('a tool call has no name. Give {"function": {"name": "...", "arguments": {...}}}.')
    arguments = decoded("arguments", function.get("arguments") or function.get("parameters") or {}, "an object")
    if not isinstance(arguments, dict):
        raise Fault(f"the arguments of the call of {function['name']!r:.60} are {kind_of(arguments)}. Give an object.")
    others = {key: call[key] for key in ("id",) if key in call}
    return others | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
