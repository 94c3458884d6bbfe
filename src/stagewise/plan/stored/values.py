"""Convert records (dataclasses and named tuples) to and from JSON's values, guided by their type annotations.

A field's name is therefore part of the stored format, and a new field needs a default, which older files then get.
Its metadata gives the `since_version` of the format that has added it. While it has its default, it is not written.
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

MAX_ACTIONS = 1_000_000

_ACTION = re.compile(r"(\d{1,9})(F|BW|B|W)(\d{1,9})", re.ASCII)
_ORDERS = (Sequence[Action], list[Action], tuple[Action, ...])
_LARGEST = 2**63
_DESCRIPTIONS: dict[type, str] = {
    type(None): "null",
    bool: "true or false",
    int: "a whole number from 0 to 2^63",
    float: "a number from 0 to 2^63",
    str: "text",
    list: "a list",
    dict: "an object",
}


def to_data(value: Any) -> Any:
    """Convert a value for `json.dumps`. A record becomes an object, and a rank's order becomes a line of text."""
    if _is_record(value.__class__):
        unused = {field.name for field in _versioned_fields(value) if getattr(value, field.name) == field.default}
        return {name: to_data(getattr(value, name)) for name in _fields(value.__class__) if name not in unused}
    if isinstance(value, frozenset):
        return sorted(value)
    if isinstance(value, dict):
        return {key: to_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return " ".join(map(repr, value)) if value and isinstance(value[0], Action) else list(map(to_data, value))
    return value


def version_of(value: Any) -> int:
    """Return the lowest format version that can hold a value, so that older readers refuse as little as possible."""
    if isinstance(value, tuple):  # such as a plan's units
        return max((version_of(item) for item in value if dataclasses.is_dataclass(item)), default=1)
    if not dataclasses.is_dataclass(value):
        return 1
    used = (
        field.metadata["since_version"]
        for field in _versioned_fields(value)
        if getattr(value, field.name) != field.default
    )
    return max(1, *used, *(version_of(getattr(value, field.name)) for field in dataclasses.fields(value)))


def from_data(hint: Any, data: Any, place: str = "") -> Any:
    """Convert JSON data to the type `hint`, or raise a `ConfigError` that names its `place` in the document."""
    options = typing.get_args(hint) if typing.get_origin(hint) in (types.UnionType, typing.Union) else (hint,)
    hint = next((option for option in options if _is_instance(_json_type(option), data)), None)
    if hint is None:
        expected = " or ".join(_DESCRIPTIONS[_json_type(option)] for option in options)
        raise ConfigError(f"{place} is {excerpt(data)}, but must be {expected}.")
    kind, inner = typing.get_origin(hint) or hint, typing.get_args(hint)
    if hint in _ORDERS:
        return [_read_action(word, place) for word in data.split()]
    if _is_record(hint):
        return _read_record(hint, data, f"{place}." if place else "")
    if isinstance(data, dict):
        return {key: from_data(inner[1], item, f"{place}[{excerpt(key)}]") for key, item in data.items()}
    if isinstance(data, list):
        action_counts = (len(line.split(maxsplit=MAX_ACTIONS)) for line in data if isinstance(line, str))
        if inner[0] in _ORDERS and sum(action_counts) > MAX_ACTIONS:
            raise ConfigError(f"{place} has more than {MAX_ACTIONS:,} actions, which is the limit.")
        items = [from_data(inner[0], item, f"{place}[{index}]") for index, item in enumerate(data)]
        return kind(items) if kind in (list, frozenset) else tuple(items)
    return data if data is None else kind(data)


def excerpt(data: Any) -> str:
    """Describe a value from a file, briefly and harmlessly enough for an error message."""
    text = _DESCRIPTIONS[type(data)] if isinstance(data, list | dict) else json.dumps(data)
    return text if len(text) <= 60 else f"{text[:57]}..."


def _versioned_fields(record: Any) -> list[dataclasses.Field[Any]]:
    """Return the record's fields that version 1 of the format lacks."""
    return [field for field in dataclasses.fields(record) if field.metadata] if dataclasses.is_dataclass(record) else []


def _is_record(kind: Any) -> bool:
    return dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")


@functools.cache
def _fields(record: type) -> dict[str, tuple[Any, bool]]:
    """Return each field's type and whether it is required, by its name."""
    hints, parameters = typing.get_type_hints(record), inspect.signature(record).parameters
    return {name: (hints[name], parameter.default is parameter.empty) for name, parameter in parameters.items()}


@functools.cache
def _json_type(hint: Any) -> type:
    """Return the Python type of the JSON value that stands for the type `hint`."""
    kind = typing.get_origin(hint) or hint
    if hint in _ORDERS:
        return str
    if _is_record(hint):
        return dict
    return list if kind in (tuple, frozenset, Sequence) else kind


def _is_instance(json_type: type, data: Any) -> bool:
    """Tell whether the data is of that type. A number must also lie between 0 and 2^63."""
    if json_type in (int, float):
        return type(data) in (int, float) and 0 <= data <= _LARGEST and (json_type is float or data == int(data))
    return type(data) is json_type


def _read_record(record: type, data: dict[str, Any], prefix: str) -> Any:
    fields = _fields(record)
    if surplus := [name for name in data if name not in fields]:
        where = f"field in {prefix[:-1]}:" if prefix else "field"
        raise ConfigError(f"{unknown(where, surplus[0][:60], fields)} If a newer Stagewise wrote it, upgrade.")
    if missing := [name for name, (_, required) in fields.items() if required and name not in data]:
        raise ConfigError(f"{prefix}{missing[0]} is missing.")
    return record(**{name: from_data(fields[name][0], item, prefix + name) for name, item in data.items()})


def _read_action(word: str, place: str) -> Action:
    if not (match := _ACTION.fullmatch(word)):
        raise ConfigError(
            f"{place} has {excerpt(word)}, but an action is a stage, F, B, W or BW, and a microbatch: 1F0."
        )
    return Action(match[2], int(match[1]), int(match[3]))
