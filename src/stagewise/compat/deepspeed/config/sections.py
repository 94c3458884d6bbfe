"""A configuration's text, and its values by type. What they mean is in config.py."""

import base64
import collections
import json
import math
import numbers
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import hjson

import stagewise as sw
from stagewise.compat.deepspeed.errors import ConfigTypeError

LIMIT = 2**20
"""Bytes of text."""

_FLAGS = {"true": True, "1": True, "false": False, "0": False}
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_MISTAKEN_FOR_TEXT = re.compile(r"(auto|true|false|none)\b", re.IGNORECASE)  # to Hjson, Python's False is text


def read(source: Any) -> Mapping[str, Any]:
    """From a dict, the path of an Hjson file, or such a file's text in base64."""
    if isinstance(source, Mapping):
        return source
    if not isinstance(source, str | os.PathLike):
        raise ConfigTypeError(f"The configuration is a {type(source).__name__}. Give a dict or a file's path.")
    name, data = _bytes(os.fspath(source))
    if len(data) > LIMIT:
        raise sw.ConfigError(f"{name} is larger than {LIMIT // 2**20} MiB. Give the configuration's JSON file.")
    try:
        values = hjson.loads(data.decode(json.detect_encoding(data), "replace"), object_pairs_hook=_without_repeats)
    except (ValueError, OverflowError, RecursionError, IndexError) as error:
        fault = "A comment or a string is never closed" if isinstance(error, IndexError) else error
        raise sw.ConfigError(f"{name} cannot be read: {fault}. Correct it, as JSON or Hjson.") from None
    if not isinstance(values, dict):
        raise sw.ConfigError(f'{name} holds no settings. Write them in braces, as in {{"train_batch_size": 8}}.')
    return values


def _bytes(source: str) -> tuple[str, bytes]:
    try:
        with Path(source).expanduser().open("rb") as file:
            return f"The configuration {source}", file.read(LIMIT + 1)
    except OSError as error:
        try:
            if b":" in (data := base64.b64decode(source.strip(), b"-_", validate=True)) and data.decode():
                return "The configuration in base64", data
        except ValueError:
            pass
        raise sw.ConfigError(
            f"The configuration {source[:200]!r} cannot be opened: {error.strerror}. Give a file's path, a dict, "
            "or the text in base64."
        ) from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if repeated := [key for key, count in collections.Counter(key for key, _ in pairs).items() if count > 1]:
        raise ValueError(f"Duplicate keys {repeated}")
    return dict(pairs)


def _numeric(value: Any) -> Any:
    """A number in quotes is that number."""
    if isinstance(value, list):
        return list(map(_numeric, value))
    if isinstance(value, str) and _NUMBER.fullmatch(value):
        return int(value) if value.isdigit() else float(value)
    return value


class Section:
    """An object within the configuration. A null counts as left out."""

    def __init__(self, values: Mapping[str, Any], path: str = "") -> None:
        self.values = {key: value for key, value in values.items() if value is not None}
        self.path = path

    def section(self, key: str) -> "Section":
        if not isinstance(values := self.values.get(key, {}), Mapping):
            raise self._mistake(key, "an object in braces")
        return Section(values, f"{self.path}{key}.")

    def limited_to(self, known: Collection[str]) -> "Section":
        """For the sections in which DeepSpeed knows every key, and takes "auto" to mean the default."""
        if unknown := [f"{self.path}{key}" for key in self.values if key not in known]:
            raise sw.ConfigError(f"Unknown or unsupported: {', '.join(unknown)}. Correct that, or leave it out.")
        return Section({key: value for key, value in self.values.items() if value != "auto"}, self.path)

    def flag(self, key: str, default: bool = False) -> bool:
        if (found := _FLAGS.get(str(self.values.get(key, default)).lower())) is None:
            raise self._mistake(key, "true or false")
        return found

    def number(self, key: str, default: float) -> float:
        value = _numeric(self.values.get(key, default))
        if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
            raise self._mistake(key, "a number from 0 up")
        return float(value)

    def count(self, key: str, default: int) -> int:
        if not (value := self.number(key, default)).is_integer():
            raise self._mistake(key, "a whole number")
        return int(value)

    def text(self, key: str, default: str | None = None) -> str:
        if not isinstance(value := self.values.get(key, default), str):
            raise self._mistake(key, "a name in quotes")
        return value

    def arguments(self) -> dict[str, Any]:
        """All values, for a constructor that would take any text for true."""
        for key, value in self.values.items():
            if isinstance(value, str) and _MISTAKEN_FOR_TEXT.match(value):
                raise self._mistake(key, "a number, or true or false in lower case without quotes")
        return {key: _numeric(value) for key, value in self.values.items()}

    def _mistake(self, key: str, wanted: str) -> ConfigTypeError:
        found = repr(self.values[key]) if key in self.values else "missing"
        why = ", which only Hugging Face's Trainer fills in" if found == "'auto'" else ""
        return ConfigTypeError(f"In the configuration, {self.path}{key} is {found}{why}. Give {wanted}.")
