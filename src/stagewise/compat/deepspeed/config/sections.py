"""Parse a configuration, and read its values with checks of their types. settings.py gives them their meaning."""

import base64
import collections
import json
import logging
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

logger = logging.getLogger(__name__)

_MAX_BYTES = 2**20

_FLAGS = {"true": True, "1": True, "false": False, "0": False}
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
# Hjson reads an unquoted word such as Python's False as a string.
_MISTAKEN_FOR_TEXT = re.compile(r"(auto|true|false|none|nan|[-+]?inf(inity)?)\b", re.IGNORECASE)
# DeepSpeed takes a null for "left out" under these keys, and fails on it under the others that the adapter reads.
_NULLABLE = """train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps steps_per_print bf16 params
    dataloader_drop_last zero_allow_untested_optimizer communication_data_type sequence_parallel_size use_reentrant
    offload_optimizer cpu_offload grad_accum_dtype buffer_dtype param_dtype foreach fused warmup_max_lr
    cycle_second_step_size cycle_second_stair_count scale_fn total_steps epochs steps_per_epoch adjust_lr_fn"""


def read(source: Any) -> Mapping[str, Any]:
    """Return the settings in a dict, in the Hjson file at a path, or in such a file's text in base64."""
    if isinstance(source, Mapping):
        return source
    if not isinstance(source, str | os.PathLike):
        raise ConfigTypeError(f"The configuration is a {type(source).__name__}. Give a dict or a file's path.")
    name, data = _read_bytes(os.fspath(source))
    if len(data) > _MAX_BYTES:
        raise sw.ConfigError(f"{name} is larger than {_MAX_BYTES // 2**20} MiB. Give the configuration's JSON file.")
    try:
        values = hjson.loads(
            data.decode(json.detect_encoding(data), "replace"), object_pairs_hook=_dict_without_duplicates
        )
    except (ValueError, OverflowError, RecursionError, IndexError) as error:
        fault = "A comment or a string is never closed" if isinstance(error, IndexError) else error
        raise sw.ConfigError(f"{name} cannot be read: {fault}. Correct it, as JSON or Hjson.") from None
    if not isinstance(values, dict):
        raise sw.ConfigError(f'{name} holds no settings. Write them in braces, as in {{"train_batch_size": 8}}.')
    return values


def _read_bytes(source: str) -> tuple[str, bytes]:
    """Return a name for error messages, and the bytes of the file or the base64 text."""
    try:
        with Path(source).expanduser().open("rb") as file:
            return f"The configuration {source}", file.read(_MAX_BYTES + 1)
    except OSError as error:
        if data := _decode_base64(source):
            logger.debug("The configuration is no file's path, and is read as base64.")
            return "The configuration in base64", data
        raise sw.ConfigError(
            f"The configuration {source[:200]!r} cannot be opened: {error.strerror}. Give a file's path, a dict, "
            "or the text in base64."
        ) from None


def _decode_base64(source: str) -> bytes | None:
    """Return the decoded bytes if they look like a configuration. Many file names are valid base64 by accident."""
    try:
        data = base64.b64decode(source.strip(), b"-_", validate=True)
        return data if ":" in data.decode() else None
    except ValueError:
        return None


def _dict_without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    counts = collections.Counter(key for key, _ in pairs)
    repeated = [key for key, count in counts.items() if count > 1]
    if repeated:
        raise ValueError(f"Duplicate keys {repeated}")
    return dict(pairs)


def _parse_numbers(value: Any) -> Any:
    """Turn a string that spells a number into that number, also within lists."""
    if isinstance(value, list):
        return list(map(_parse_numbers, value))
    if isinstance(value, str) and _NUMBER.fullmatch(value):
        return int(value) if value.isdigit() else float(value)
    return value


def _is_nonfinite(value: Any) -> bool:
    return isinstance(value, float) and not math.isfinite(value)


class Section:
    """One JSON object within the configuration, with a getter for each type of value.

    `path` is the prefix of the keys in error messages, such as "optimizer.params.".
    """

    def __init__(self, values: Mapping[str, Any], path: str = "") -> None:
        nullable = _NULLABLE.split()
        self.values = {key: value for key, value in values.items() if value is not None or key not in nullable}
        self.path = path

    def section(self, key: str) -> "Section":
        """Return the nested section `key`, which is empty if it is left out."""
        values = self.values.get(key, {})
        if not isinstance(values, Mapping):
            raise self._type_error(key, "an object in braces")
        return Section(values, f"{self.path}{key}.")

    def limited_to(self, known: Collection[str]) -> "Section":
        """Refuse keys that are not `known`, and return the section without the values that are "auto".

        Use this for the sections in which DeepSpeed checks every key, and takes "auto" to mean the default.
        """
        if unknown := [f"{self.path}{key}" for key in self.values if key not in known]:
            raise sw.ConfigError(f"Unknown or unsupported: {', '.join(unknown)}. Correct that, or leave it out.")
        return Section({key: value for key, value in self.values.items() if value != "auto"}, self.path)

    def flag(self, key: str, default: bool = False) -> bool:
        spelling = str(self.values.get(key, default)).lower()
        if spelling not in _FLAGS:
            raise self._type_error(key, "true or false")
        return _FLAGS[spelling]

    def number(self, key: str, default: float) -> float:
        """Return a finite number from 0 up."""
        value = _parse_numbers(self.values.get(key, default))
        if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
            raise self._type_error(key, "a number from 0 up")
        return float(value)

    def limit(self, key: str, default: float) -> float:
        """Return a number from 0 up, where 0 means that there is no limit. So do false, infinity and negatives."""
        value = _parse_numbers(self.values.get(key, default))
        if isinstance(value, numbers.Real) and (float(value) <= 0 or value == math.inf):
            return 0.0
        return self.number(key, default)

    def count(self, key: str, default: int) -> int:
        """Return a whole number from 0 up."""
        value = self.number(key, default)
        if not value.is_integer():
            raise self._type_error(key, "a whole number")
        return int(value)

    def text(self, key: str, default: str | None = None) -> str:
        """Return a string. Without a default, the key is required."""
        value = self.values.get(key, default)
        if not isinstance(value, str):
            raise self._type_error(key, "a name in quotes")
        return value

    def arguments(self) -> dict[str, Any]:
        """Return all values as keyword arguments. Refuse those that a constructor may take, but misread."""
        for key, value in self.values.items():
            items = value if isinstance(value, list | tuple) else [value]
            is_unbounded = key == "max_coeff" and value == math.inf
            if any(item is None or _is_nonfinite(item) for item in items) and not is_unbounded:
                raise self._type_error(key, "a finite value, or leave the key out")
            if isinstance(value, str) and _MISTAKEN_FOR_TEXT.match(value):
                raise self._type_error(key, "a number, or true or false in lower case without quotes")
        return {key: _parse_numbers(value) for key, value in self.values.items()}

    def _type_error(self, key: str, wanted: str) -> ConfigTypeError:
        shown = repr(self.values[key]) if key in self.values else "missing"
        why = ", which only Hugging Face's Trainer fills in" if shown == "'auto'" else ""
        return ConfigTypeError(f"In the configuration, {self.path}{key} is {shown}{why}. Give {wanted}.")
