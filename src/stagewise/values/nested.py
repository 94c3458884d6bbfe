"""Walk the tuples, lists, mappings and slices of a value. Everything else is a leaf."""

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor

_SEQUENCES = (list, tuple)
_LEAVES = frozenset((int, float, bool, str, type(None), torch.dtype, torch.device, type(...)))
"""The commonest types of leaves. Knowing them saves the slow check for a `Mapping`."""


def children(value: Any) -> list[tuple[Any, Any]] | None:
    """Return the keys and items of a container, or None for a leaf."""
    if type(value) in _LEAVES:
        return None
    if isinstance(value, _SEQUENCES):
        return list(enumerate(value))
    if isinstance(value, slice):  # its bounds may be tensors
        return list(enumerate((value.start, value.stop, value.step)))
    return list(value.items()) if type(value) is dict or isinstance(value, Mapping) else None


def rebuilt(container: Any, items: list[Any]) -> Any:
    """Return a container of the same type and keys, with other items. A read-only mapping becomes a dict."""
    if isinstance(container, slice):
        return slice(*items)
    if isinstance(container, tuple):
        return type(container)(*items) if hasattr(container, "_fields") else type(container)(items)
    if not isinstance(container, list | MutableMapping):
        return dict(zip(container, items, strict=True))
    result = copy.copy(container)
    keys = range(len(items)) if isinstance(container, list) else list(container)
    for key, item in zip(keys, items, strict=True):
        result[key] = item
    return result


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each leaf's path, written as in Python, such as `[0]['mask']`, together with the leaf."""
    if (items := children(value)) is None:
        yield path, value
    else:
        for key, item in items:
            yield from leaves(item, f"{path}[{key!r}]")


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Replace each leaf with `function(leaf)`. A container in which nothing changed stays the same object."""
    if isinstance(value, Tensor) or (items := children(value)) is None:
        return function(value)
    mapped = [map_leaves(function, item) for _, item in items]
    return value if all(new is old for new, (_, old) in zip(mapped, items, strict=True)) else rebuilt(value, mapped)


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Replace each tensor with `function(tensor)`, and leave the other leaves as they are."""
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, value)


def tensors_in(value: Any) -> list[Tensor]:
    """Return the tensors among a value's leaves, in order."""
    if isinstance(value, Tensor):
        return [value]
    items = value if isinstance(value, _SEQUENCES) else [item for _, item in children(value) or ()]
    tensors = []
    for item in items:  # this is a hot path, so the common leaves cost no recursive call
        if type(item) is Tensor:
            tensors.append(item)
        elif type(item) not in _LEAVES:
            tensors += tensors_in(item)
    return tensors
