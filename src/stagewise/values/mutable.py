"""Find the mutable containers that a value leads to, and see what some code has changed in them.

A store is a dict, list, set or deque; an object's store is its `__dict__`. Comparisons are by identity and
one level deep, which is enough, since every nested store is watched too.
"""

import functools
import itertools
import operator
import sys
import types
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable
from typing import Any

from torch import Tensor, nn

from stagewise import private

Path = tuple[Hashable, ...]

_STORES = (dict, list, set, deque)
_ATOMS = frozenset((int, float, bool, str, bytes, type(None)))
INTERCEPTIONS = ("forward", private.CALL)
"""The attributes that Stagewise itself gives a module while it runs."""
_BOOKKEEPING = frozenset([*vars(nn.Module()), *INTERCEPTIONS])
_DEPTH = 6
_BREADTH = 2000  # the items of a larger store, such as a vocabulary, are not looked into


def store_of(value: Any) -> Any:
    if isinstance(value, _STORES):
        return value
    return getattr(value, "__dict__", None) if _is_plain(value.__class__) else None


@functools.lru_cache(1024)
def _is_plain(cls: Any) -> bool:
    """Whether instances hold the user's data, as loggers, functions and tensors do not."""
    if issubclass(cls, types.SimpleNamespace) or cls.__module__ in ("argparse", "collections"):
        return True
    return cls.__module__.partition(".")[0] not in sys.stdlib_module_names and not issubclass(cls, Tensor | type)


def walk(roots: Iterable[tuple[Hashable, Any]]) -> dict[int, tuple[Path, Any]]:
    """The tensors and the owners of stores that the roots lead to, by id. A module counts only as a root."""
    found: dict[int, tuple[Path, Any]] = {}
    left = deque(((key,), value) for key, value in roots)
    while left:
        path, value = left.popleft()
        if type(value) in _ATOMS or id(value) in found or (isinstance(value, nn.Module) and len(path) > 1):
            continue
        if isinstance(value, Tensor) or store_of(value) is not None:
            found[id(value)] = path, value
        if len(path) < _DEPTH:
            left += [((*path, key), item) for key, item in items(value) if type(item) not in _ATOMS]  # type: ignore[misc]
    return found


def items(value: Any) -> Iterable[tuple[Any, Any]]:
    store: Any = value if isinstance(value, tuple) else store_of(value)
    if store is None or isinstance(store, set) or len(store) > _BREADTH:
        return ()
    if isinstance(value, nn.Module):
        return [(key, store[key]) for key in sorted(store.keys() - _BOOKKEEPING)]
    return dict.items(store) if isinstance(store, dict) else enumerate(store)


def follow(value: Any, path: Iterable[Hashable]) -> Any:
    for key in path:
        value = (value if isinstance(value, tuple) else store_of(value))[key]  # type: ignore[call-overload]
    return value


def content(store: Any) -> Any:
    return dict(store) if isinstance(store, dict) else list(store)


def assign(store: Any, new: Any) -> None:
    """Give the store that content."""
    if isinstance(store, dict):
        patch(store, difference(content(store), new))
        if isinstance(store, OrderedDict):  # hooks run in order
            for key in new:
                store.move_to_end(key)
    else:
        store.clear()
        store.update(new) if isinstance(store, set) else store.extend(new)


def difference(old: Any, new: Any) -> tuple[Any, Any]:
    """What was taken out, as keys or as a count from the end, and what was put in."""
    if isinstance(old, dict):
        return [key for key in old if key not in new], {k: v for k, v in new.items() if k not in old or old[k] is not v}
    same = next((i for i, (a, b) in enumerate(zip(old, new, strict=False)) if a is not b), min(len(old), len(new)))
    return len(old) - same, new[same:]


def patch(store: Any, change: tuple[Any, Any]) -> None:
    removed, added = change
    if isinstance(store, dict):
        for key in removed:
            store.pop(key, None)
        for key, value in added.items():
            store[key] = value
    else:
        assign(store, list(store)[: max(len(store) - removed, 0)] + added)


class Watch:
    """Remembers the content of some stores."""

    def __init__(self, stores: Iterable[Any]) -> None:
        self.stores = list(stores)
        self.before = [content(store) for store in self.stores]
        self._sizes = list(map(len, self.stores))
        self._views = [view for store in self.stores if store for view in _views(store)]
        self._items = list(itertools.chain.from_iterable(self._views))

    def changed(self) -> list[int]:
        """The positions of the stores that differ now. Mostly none does, which one sweep in C shows."""
        if self._sizes == list(map(len, self.stores)) and _identical(self._views, self._items):
            return []
        return [
            position
            for position, (store, old) in enumerate(zip(self.stores, self.before, strict=True))
            if len(store) != len(old) or not _identical(_views(store), itertools.chain.from_iterable(_views(old)))
        ]

    def revert(self) -> dict[int, Any]:
        """Undo the changes, and return the content that they had led to."""
        changes = {position: content(self.stores[position]) for position in self.changed()}
        self.apply({position: self.before[position] for position in changes})
        return changes

    def apply(self, changes: dict[int, Any]) -> None:
        for position, new in changes.items():
            assign(self.stores[position], new)


def _views(store: Any) -> tuple[Iterable[Any], ...]:
    return (store, store.values()) if isinstance(store, dict) else (store,)


def _identical(views: Iterable[Iterable[Any]], items: Iterable[Any]) -> bool:
    return all(map(operator.is_, itertools.chain.from_iterable(views), items))


def stores_in(found: dict[int, tuple[Path, Any]]) -> list[Any]:
    return [store_of(value) for _, value in found.values() if not isinstance(value, Tensor)]


def may_write(module: nn.Module) -> bool:
    """Torch's own layers, which are most of any model, keep nothing in attributes, so watching them is a waste."""
    return not type(module).__module__.startswith("torch.nn.modules.")
