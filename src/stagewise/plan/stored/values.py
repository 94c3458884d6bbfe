"""Between records (dataclasses and named tuples) and JSON's values, led by the records' own annotations.

So a field's name is part of the stored format, and a new field needs a default, which older files then get.
"""

import dataclasses
import functools
import inspect
import json
import re
import types
import typing
from collections.abc import Sequence
from typing import Any

from stagewise.errors import ConfigError, unknown
from stagewise.plan.actions import Action

MOST_ACTIONS = 1_000_000

_ACTION = re.compile(r"(\d{1,9})(F|BW|B|W)(\d{1,9})", re.ASCII)
_ORDERS = (Sequence[Action], list[Action], tuple[Action, ...])
_LARGEST = 2**63
_FORMS: dict[type, str] = {
    type(None): "null",
    bool: "true or false",
    int: "a whole number from 0 to 2^63",
    float: "a number from 0 to 2^63",
    str: "text",
    list: "a list",
    dict: "an object",
}


def plain(value: Any) -> Any:
    """A record becomes an object, and a rank's order becomes a line of text."""
    if _is_record(kind := value.__class__):
        unused = {own.name for own in _later(value) if getattr(value, own.name) == own.default}
        return {name: plain(getattr(value, name)) for name in _fields(kind) if name not in unused}
    if isinstance(value, frozenset):
        return sorted(value)
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return " ".join(map(repr, value)) if value and isinstance(value[0], Action) else list(map(plain, value))
    return value


def version_of(value: Any) -> int:
    """The lowest that can hold a dataclass and those in it, so that a reader is refused only what it cannot know."""
    if not dataclasses.is_dataclass(value):
        return 1
    used = (own.metadata["version"] for own in _later(value) if getattr(value, own.name) != own.default)
    return max(1, *used, *(version_of(getattr(value, own.name)) for own in dataclasses.fields(value)))


def typed(hint: Any, data: Any, place: str = "") -> Any:
    """`data` as a value of the type `hint`, or a `ConfigError` that names the place."""
    options = typing.get_args(hint) if typing.get_origin(hint) in (types.UnionType, typing.Union) else (hint,)
    hint = next((option for option in options if _suits(_form(option), data)), None)
    if hint is None:
        raise ConfigError(f"{place} is {shown(data)}, but must be {' or '.join(_FORMS[_form(o)] for o in options)}.")
    kind, inner = typing.get_origin(hint) or hint, typing.get_args(hint)
    if hint in _ORDERS:
        return [_action(word, place) for word in data.split()]
    if _is_record(hint):
        return _record(hint, data, f"{place}." if place else "")
    if isinstance(data, dict):
        return {key: typed(inner[1], item, f"{place}[{shown(key)}]") for key, item in data.items()}
    if isinstance(data, list):
        if inner[0] in _ORDERS and sum(_words(line) for line in data if isinstance(line, str)) > MOST_ACTIONS:
            raise ConfigError(f"{place} has more than {MOST_ACTIONS:,} actions, which is the limit.")
        items = [typed(inner[0], item, f"{place}[{index}]") for index, item in enumerate(data)]
        return kind(items) if kind in (list, frozenset) else tuple(items)
    return data if data is None else kind(data)


def shown(data: Any) -> str:
    """A value from a file, short and harmless enough for a message."""
    text = _FORMS[type(data)] if isinstance(data, list | dict) else json.dumps(data)
    return text if len(text) <= 60 else f"{text[:57]}..."


def _later(record: Any) -> list[dataclasses.Field[Any]]:
    """The fields that version 1 lacks."""
    return [own for own in dataclasses.fields(record) if own.metadata] if dataclasses.is_dataclass(record) else []


def _is_record(kind: Any) -> bool:
    return dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")


@functools.cache
def _fields(record: type) -> dict[str, tuple[Any, bool]]:
    """Each field's type, and whether it must be given."""
    hints, parameters = typing.get_type_hints(record), inspect.signature(record).parameters
    return {name: (hints[name], own.default is own.empty) for name, own in parameters.items()}


@functools.cache
def _form(hint: Any) -> type:
    """The type of JSON value that stands for it."""
    kind = typing.get_origin(hint) or hint
    listed = kind in (tuple, frozenset, Sequence)
    return str if hint in _ORDERS else dict if _is_record(hint) else list if listed else kind


def _suits(form: type, data: Any) -> bool:
    if form in (int, float):
        return type(data) in (int, float) and 0 <= data <= _LARGEST and (form is float or data == int(data))
    return type(data) is form


def _record(record: type, data: dict[str, Any], prefix: str) -> Any:
    fields = _fields(record)
    for name in (name for name in data if name not in fields):
        where = f"field in {prefix[:-1]}:" if prefix else "field"
        raise ConfigError(f"{unknown(where, name[:60], fields)} If a newer Stagewise wrote it, upgrade.")
    for name in (name for name, (_, required) in fields.items() if required and name not in data):
        raise ConfigError(f"{prefix}{name} is missing.")
    return record(**{name: typed(fields[name][0], item, prefix + name) for name, item in data.items()})


def _action(word: str, place: str) -> Action:
    if not (match := _ACTION.fullmatch(word)):
        raise ConfigError(f"{place} has {shown(word)}, but an action is a stage, F, B, W or BW, and a microbatch: 1F0.")
    return Action(match[2], int(match[1]), int(match[3]))


def _words(line: str) -> int:
    return len(line.split(maxsplit=MOST_ACTIONS))
