"""Find the mutable containers that a value leads to, and see what some code has changed in them.

A *store* is a dict, list, set or deque, and an object's store is its `__dict__`. Contents are compared by identity and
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
"""The keys, indices and attribute names that lead from a root to a value."""

_STORES = (dict, list, set, deque)
ATOMS = frozenset((int, float, bool, str, bytes, type(None)))
INTERCEPTIONS = ("forward", private.CALL)
"""The attributes that Stagewise itself gives a module while it runs."""
_BOOKKEEPING = frozenset([*vars(nn.Module()), *INTERCEPTIONS])
_TABLES = frozenset(key for key, value in vars(nn.Module()).items() if isinstance(value, _STORES))
"""The attributes in which every module keeps its parameters, hooks and so on. They are filled, but never replaced."""
_MISSING = object()
_MAX_DEPTH = 6
_MAX_ITEMS = 2000  # the items of a larger store, such as a vocabulary, are not looked into


def store_of(value: Any) -> Any:
    """Return a container itself, or the `__dict__` of an object that holds the user's data, or else None."""
    if isinstance(value, _STORES):
        return value
    return getattr(value, "__dict__", None) if _is_plain(value.__class__) else None


@functools.lru_cache(1024)
def _is_plain(cls: Any) -> bool:
    """Return whether a class's instances hold the user's data. Loggers, functions and tensors, for example, do not."""
    if issubclass(cls, types.SimpleNamespace) or cls.__module__ in ("argparse", "collections"):
        return True
    return cls.__module__.partition(".")[0] not in sys.stdlib_module_names and not issubclass(cls, Tensor | type)


def walk(roots: Iterable[tuple[Hashable, Any]]) -> dict[int, tuple[Path, Any]]:
    """Return the tensors, containers and objects that the `(key, value)` roots lead to, by id, each with its path.

    The walk enters a module only if that module is one of the roots.
    """
    reached: dict[int, tuple[Path, Any]] = {}
    pending = deque([((key,), value) for key, value in roots if type(value) not in ATOMS])
    while pending:
        path, value = pending.popleft()
        if id(value) in reached or (len(path) > 1 and isinstance(value, nn.Module)):
            continue
        if isinstance(value, Tensor):
            reached[id(value)] = path, value
            continue
        if store_of(value) is not None:
            reached[id(value)] = path, value
        if len(path) < _MAX_DEPTH:
            pending += [((*path, key), item) for key, item in items(value) if type(item) not in ATOMS]  # type: ignore[misc]
    return reached


def items(value: Any) -> Iterable[tuple[Any, Any]]:
    """Return the keys and values that `walk` follows from a value. Those that every module has are left out."""
    store: Any = value if isinstance(value, tuple) else store_of(value)
    if store is None or isinstance(store, set) or len(store) > _MAX_ITEMS:
        return ()
    if isinstance(value, nn.Module):
        return [(key, store[key]) for key in sorted(store.keys() - _BOOKKEEPING)]
    return dict.items(store) if isinstance(store, dict) else enumerate(store)


def follow(value: Any, path: Iterable[Hashable]) -> Any:
    """Return what a path leads to from `value`."""
    for key in path:
        value = (value if isinstance(value, tuple) else store_of(value))[key]  # type: ignore[call-overload]
    return value


def content(store: Any) -> Any:
    """Return a shallow copy of a store, as a dict or a list."""
    return dict(store) if isinstance(store, dict) else list(store)


def assign(store: Any, new: Any) -> None:
    """Replace a store's content in place."""
    if isinstance(store, dict):
        patch(store, difference(content(store), new))
        if isinstance(store, OrderedDict):  # the order matters, for example in a table of hooks
            for key in new:
                store.move_to_end(key)
    else:
        store.clear()
        add_all = store.update if isinstance(store, set) else store.extend
        add_all(new)


def difference(old: Any, new: Any) -> tuple[Any, Any]:
    """Return `(removed, added)` between two contents of a store.

    For a dict, these are the removed keys and a dict of the new items. Otherwise they are the number of items to take
    from the end, and the items to append.
    """
    if isinstance(old, dict):
        return [key for key in old if key not in new], {k: v for k, v in new.items() if k not in old or old[k] is not v}
    same = next((i for i, (a, b) in enumerate(zip(old, new, strict=False)) if a is not b), min(len(old), len(new)))
    return len(old) - same, new[same:]


def patch(store: Any, change: tuple[Any, Any]) -> None:
    """Apply a `difference` to a store, in place."""
    removed, added = change
    if isinstance(store, dict):
        for key in removed:
            store.pop(key, None)
        for key, value in added.items():
            store[key] = value
    else:
        assign(store, list(store)[: max(len(store) - removed, 0)] + added)


class Watch:
    """Remembers the content of some stores, to find and to undo later changes."""

    def __init__(self, stores: Iterable[Any]) -> None:
        self.stores = list(stores)
        self.before = [content(store) for store in self.stores]
        self._empty = [store for store in self.stores if not len(store)]
        self._filled = [store for store in self.stores if len(store)]
        self._sizes = list(map(len, self._filled))
        # Most of a module's attributes are its tables, so only the others are looked up, by key.
        self._modules: list[dict[str, Any]] = []
        self._keys: list[str] = []
        self._views: list[Iterable[Any]] = []
        self._viewed: list[int] = []
        """The positions of the stores that the views show."""
        self._owners: list[int] = []
        """The position of each item's store."""
        view_owners: list[int] = []
        for position, store in enumerate(self.stores):
            if type(store) is dict and store.keys() >= _TABLES:
                self._keys += store.keys() - _TABLES
                self._modules += [store] * (len(store) - len(_TABLES))
                self._owners += [position] * (len(store) - len(_TABLES))
            elif len(store):
                views = _views(store)
                self._views += views
                self._viewed.append(position)
                view_owners += [position] * (len(views) * len(store))
        self._owners += view_owners
        self._items = list(self._present_items())

    def _present_items(self) -> Iterable[Any]:
        return itertools.chain(map(dict.get, self._modules, self._keys, itertools.repeat(_MISSING)), *self._views)

    def changed(self) -> list[int]:
        """Return the positions of the stores that have changed. Sweeps in C find the few that may have."""
        suspects: set[int] = set()
        if any(self._empty) or self._sizes != list(map(len, self._filled)):
            resized = map(operator.ne, map(len, self.stores), map(len, self.before))
            suspects.update(itertools.compress(itertools.count(), resized))
            if not suspects.isdisjoint(self._viewed):  # the later views' items are then out of step
                suspects.update(self._viewed)
        suspects.update(itertools.compress(self._owners, map(operator.is_not, self._present_items(), self._items)))
        return [position for position in sorted(suspects) if _differs(self.stores[position], self.before[position])]

    def accept(self, positions: list[int]) -> None:
        """Take the present content of these stores for unchanged. Only their values may have been replaced."""
        for position in positions:
            self.before[position] = content(self.stores[position])
        self._items = list(self._present_items())

    def revert(self) -> dict[int, Any]:
        """Undo the changes, and return the content that each changed store had, by position."""
        changes = {position: content(self.stores[position]) for position in self.changed()}
        self.apply({position: self.before[position] for position in changes})
        return changes

    def apply(self, changes: dict[int, Any]) -> None:
        """Give stores the contents that `revert` returned."""
        for position, new in changes.items():
            assign(self.stores[position], new)


def _views(store: Any) -> tuple[Iterable[Any], ...]:
    return (store, store.values()) if isinstance(store, dict) else (store,)


def _differs(store: Any, old: Any) -> bool:
    if len(store) != len(old):
        return True
    return any(map(operator.is_not, itertools.chain(*_views(store)), itertools.chain(*_views(old))))


def stores_in(reached: dict[int, tuple[Path, Any]]) -> list[Any]:
    """Return the stores in a result of `walk`."""
    return [store_of(value) for _, value in reached.values() if not isinstance(value, Tensor)]


def may_write(module: nn.Module) -> bool:
    """Return whether a module may write to its attributes. Torch's own layers, which are most of a model, do not."""
    return not type(module).__module__.startswith("torch.nn.modules.")
