"""Encode Python values as JSON that refers to tensors by name. Unlike a pickle, it can be read without running code.

A type that JSON lacks is written as an object whose only key is a tag. For example, `(1, inf)` becomes
`{"$tuple": [1, {"$float": "inf"}]}`. Types are matched exactly, since a subclass would come back as its base class.
"""

import base64
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any
from urllib.parse import quote

import numpy as np
import torch
from torch import Tensor

from stagewise.checkpoint.shards import DTYPES, dtype_name
from stagewise.errors import ConfigError

_SEQUENCES: dict[type, str] = {tuple: "$tuple", set: "$set", frozenset: "$frozenset", torch.Size: "$size"}
_MAPPINGS: dict[type, str] = {dict: "$dict", OrderedDict: "$ordered_dict", Counter: "$counter"}
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set)}
_MAX_DEPTH = 50

_READERS: dict[str, Callable[[Any], Any]] = {
    **{tag: kind for kind, tag in _SEQUENCES.items()},
    "$dict": dict,
    "$ordered_dict": OrderedDict,
    "$counter": lambda pairs: Counter(dict(pairs)),
    "$defaultdict": lambda parts: defaultdict(_FACTORIES[parts[0]], parts[1]),
    "$deque": lambda parts: deque(*parts),
    "$float": float,
    "$complex": lambda parts: complex(*parts),
    "$bytes": base64.b64decode,
    "$dtype": DTYPES.__getitem__,
    "$device": torch.device,
    "$array": lambda tensor: tensor.numpy(),
    "$scalar": lambda tensor: tensor.numpy()[()],
    "$sparse": lambda parts: torch.sparse_coo_tensor(*parts, is_coalesced=True, check_invariants=True),
}
"""For each tag, the function that rebuilds the value from the tag's decoded content."""

Path = tuple[Any, ...]
"""The keys and positions that lead to a value."""


class Encoder:
    """Encodes values as JSON data, and collects the tensors in them for the caller to write."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        """The tensors that have been encoded, not copied. Each is named after the path at which it was found."""

    def encode(self, value: Any, path: Path) -> Any:
        """Return `value` as JSON data, or raise `ConfigError`. `path` says where the value is in the checkpoint."""
        kind = type(value)
        if len(path) > _MAX_DEPTH:
            raise _refusal(path[:4], f"contains itself, or is more than {_MAX_DEPTH} levels deep")
        if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
            return value
        if kind is list:
            return self._items(value, path)
        if kind is dict and all(type(key) is str and not key.startswith("$") for key in value):
            return {key: self.encode(item, (*path, key)) for key, item in value.items()}
        if isinstance(value, Tensor):
            return self._tensor(value.detach(), path)
        if kind in _SEQUENCES:
            return {_SEQUENCES[kind]: self._items(value, path)}
        if kind in _MAPPINGS:
            return {_MAPPINGS[kind]: self._items(map(list, value.items()), path)}
        if kind is defaultdict and value.default_factory in _FACTORIES.values():
            return {"$defaultdict": [value.default_factory.__name__, self.encode(dict(value), path)]}
        if kind is deque:
            return {"$deque": [self._items(value, path), value.maxlen]}
        if kind is complex:
            return {"$complex": self._items((value.real, value.imag), path)}
        if kind is bytes:
            return {"$bytes": base64.b64encode(value).decode()}
        if kind in (float, torch.device):
            return {f"${kind.__name__}": str(value)}
        if kind is torch.dtype and value in DTYPES.values():
            return {"$dtype": dtype_name(value)}
        if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.name in DTYPES:
            tensor = torch.from_numpy(np.array(value, dtype=value.dtype.name, order="C"))
            return {"$array" if kind is np.ndarray else "$scalar": self._tensor(tensor, path)}
        raise _refusal(path, f"is of type {kind.__name__}")

    def _items(self, items: Iterable[Any], path: Path) -> list[Any]:
        return [self.encode(item, (*path, position)) for position, item in enumerate(items)]

    def _tensor(self, tensor: Tensor, path: Path) -> dict[str, Any]:
        if tensor.is_sparse:
            coalesced = tensor.coalesce()
            return {"$sparse": self._items((coalesced.indices(), coalesced.values(), list(coalesced.shape)), path)}
        if tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested or tensor.dtype not in DTYPES.values():
            raise _refusal(path, f"is a tensor of {tensor.dtype} and {tensor.layout} on {tensor.device}")
        name = "/".join(quote(str(key), safe="", errors="surrogatepass") for key in path)
        self.tensors[name] = tensor
        return {"$tensor": name}


def decode(data: Any, read: Callable[[str], Tensor]) -> Any:
    """Rebuild the value that `Encoder.encode` turned into `data`. `read` returns the tensor of a given name."""
    if isinstance(data, list):
        return [decode(item, read) for item in data]
    if not isinstance(data, dict):
        return data
    items = {key: decode(item, read) for key, item in data.items()}
    tag = next(iter(items), "")
    if not tag.startswith("$"):
        return items
    return read(items[tag]) if tag == "$tensor" else _READERS[tag](items[tag])


def _refusal(path: Path, fault: str) -> ConfigError:
    return ConfigError(
        f"Nothing was saved: {'/'.join(map(str, path))} {fault}, which a checkpoint cannot hold. Keep that state "
        "in numbers, text, bytes, dense tensors, NumPy arrays and Python's own containers."
    )
