"""Walk through the dicts, lists and tuples in which the original libraries' programs nest their tensors."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to each leaf of nested dicts, lists and tuples, and keep the containers' types."""
    items = items_of(value)
    if items is None:
        return function(value)
    return rebuilt(value, [map_leaves(function, item) for item in items.values()])


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Apply `function` to each tensor within `value`. Other leaves pass unchanged."""
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, value)


def leaves(value: Any) -> list[Any]:
    """Return the leaves of nested dicts, lists and tuples, in order."""
    items = items_of(value)
    if items is None:
        return [value]
    return [leaf for item in items.values() for leaf in leaves(item)]


def items_of(value: Any) -> dict[Any, Any] | None:
    """Return a container's items by key or index, or None if `value` is a leaf."""
    if isinstance(value, dict):
        return dict(value.items())
    if isinstance(value, tuple | list) and not isinstance(value, torch.Size):
        return dict(enumerate(value))
    return None


def rebuilt(like: Any, items: Sequence[Any]) -> Any:
    """Return a container with the type and keys of `like` that holds `items`."""
    if not isinstance(like, dict):
        return type(like)(*items) if hasattr(like, "_fields") else type(like)(items)
    result = copy.copy(like)
    for key, item in zip(like, items, strict=True):
        result[key] = item
    return result
