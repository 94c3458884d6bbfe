"""Remember the values that a model and its loss can reach, and report those that have changed since."""

import collections
import dataclasses
import functools
import math
import numbers
import types
import weakref
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from stagewise import private
from stagewise.changes import holders
from stagewise.changes.holders import ARRAYS, ATOMS, COLLECTIONS, Deleted, Hook, Path, Root
from stagewise.changes.uses import Uses
from stagewise.model import code
from stagewise.values import classes

_PLAIN = ("builtins", "types", "argparse", "abc", "typing", "torch.nn.modules.module", "torch.nn.modules.container")
"""The Python modules whose classes do not read the attributes that users set on their instances."""
_MAX_DEPTH = 10
_MAX_HOLDERS = 50_000
_SMALL = 4096
"""Tensors with up to this many elements are compared by value, since a write through `.data` leaves no other trace."""


class Change(NamedTuple):
    """A new value at a path."""

    path: Path
    value: Any
    in_place: bool = False
    """Whether the tensor or container at the path has new contents. Otherwise the path leads to a new object."""
    before: str = ""
    """The `rough` description of the former value."""
    holder: int = 0
    """The id of the changed object. A worker in the caller's process tells from it whether it shares that object."""
    problem: str = ""
    """Why the change cannot be followed, as a key of `original._PROBLEMS`. It is empty if it can be."""
    doubtful: bool = False
    """Whether the value is a buffer that the forward may change in library code, which is not inspected."""
    unread: bool = False
    """Whether neither the forward nor the loss reads the value."""


@dataclasses.dataclass
class Entry:
    """A watched holder or tensor, and its state when it was last examined."""

    path: Path
    target: Any
    """The object. For one of the model's modules it is a weak reference, so that `del model` frees the weights."""
    classes: tuple[type, ...]
    """The classes of the objects along the path."""
    imported: bool
    """Whether another process gets the object by importing it, rather than as a copy."""
    copy_group: Hashable
    """Objects of one group were copied to the workers together, so what they share here is shared there too."""
    fingerprint: list[Any] = dataclasses.field(default_factory=list)
    parts: dict[Any, Any] = dataclasses.field(default_factory=dict)
    """The parts by key, with `_IdOnly` in place of any that would keep weights alive."""
    rough: str = ""
    ignored: frozenset[Any] = frozenset()
    """The keys of the parts whose contents are not watched."""
    aliases: list["Entry"] = dataclasses.field(default_factory=list)
    """The entries for other paths to the same object."""

    def holder(self) -> Any:
        """Return the watched object, or None if it has been freed."""
        return self.target() if isinstance(self.target, weakref.ref) else self.target


class _IdOnly(NamedTuple):
    """Remembers an object's identity without keeping it alive."""

    id: int


class Watch:
    """Watches all that can be reached from the roots in `start`, except the tensors whose ids are in `weights`."""

    def __init__(self, start: Mapping[Root, Any], weights: set[int]) -> None:
        self.modules = {id(value) for root, value in start.items() if root.kind == "module"}
        self._weights = weights
        self._entries: dict[tuple[Hashable, bool, int], Entry] = {}
        # The model and the loss are separate copy groups: what they share may be two objects in an in-process worker.
        self._add([Entry((root,), value, (), False, root.kind == "module") for root, value in start.items()])

    def changes(self) -> list[tuple[Entry, Change]]:
        """Return the changes since the last call, each with the entry of the holder in which it was made."""
        changes: list[tuple[Entry, Change]] = []
        for key, entry in list(self._entries.items()):
            holder = entry.holder()
            if holder is None:
                self._entries.pop(key, None)
            elif _fingerprint(holder) != entry.fingerprint and self._entries.get(key) is entry:
                changes += [(entry, change) for change in self._differences(entry, holder)]
        return changes

    def imported(self) -> Iterator[tuple[Entry, Change]]:
        """Yield, as changes, the plain values that another process gets by import, which may give it stale ones."""
        for entry in self._entries.values():
            holder = entry.holder()
            if not entry.imported or isinstance(holder, tuple):
                continue
            if isinstance(holder, (*ARRAYS, *COLLECTIONS)):
                if isinstance(holder, ARRAYS) or all(isinstance(item, ATOMS) for item in holder):
                    yield entry, Change(entry.path, holder, True, entry.rough, id(holder))
            elif not holders.is_oversized(holder):
                for key, value in entry.parts.items():
                    if isinstance(value, ATOMS) and key != "training":
                        yield entry, Change((*entry.path, key), value, False, rough(value), id(holder))

    def ignore_unread(self) -> None:
        """Stop watching inside those attributes of the user's objects that no code reads, such as a data set."""
        for key, entry in list(self._entries.items()):
            holder = entry.holder()
            if self._entries.get(key) is entry and entry.classes[-1:] == (type(holder),) and is_plain(type(holder)):
                inner = {name: value for name, value in entry.parts.items() if not isinstance(value, ATOMS)}
                if not isinstance(holder, nn.Module) and inner.keys() - {"__class__"}:
                    entry.ignored = frozenset(name for name in inner if not self.uses.may_read(name))
                    self._rewatch(entry, dict.fromkeys(entry.ignored))

    @functools.cached_property
    def uses(self) -> Uses:
        """The names that the watched code reads and changes. They are worked out only when needed."""
        entries, named = [], []
        for entry in self._entries.values():
            function = entry.holder()
            if isinstance(function, types.FunctionType) and "__class__" not in entry.path:
                names = [key for key in entry.path if isinstance(key, str) and key not in ("func", "__func__")]
                if names:
                    named.append((names[-1], function))
                else:
                    entries.append(function)
        return Uses(entries, named, {cls for entry in self._entries.values() for cls in entry.classes})

    def _differences(self, entry: Entry, holder: Any) -> list[Change]:
        """Return how the holder differs from its entry, and bring the entry and those below it up to date."""
        old = entry.parts
        before = entry.rough
        new = _snapshot(entry, holder)
        keys = [key for key in {**old, **new} if not _is_same(old.get(key, Deleted), new.get(key, Deleted))]
        reordered = isinstance(holder, dict) and not keys and list(old) != list(new)
        if isinstance(holder, (*ARRAYS, *COLLECTIONS)) or holders.is_oversized(holder) or reordered:
            changes = [Change(entry.path, holder, True, before, id(holder))]
            keys = list({**old, **new})
        else:
            changes = [
                Change((*entry.path, key), new.get(key, Deleted), False, rough(old.get(key, Deleted)), id(holder))
                for key in keys
                if not _is_equal(old.get(key, Deleted), new.get(key, Deleted))
            ]
        keys = [key for key in keys if not (isinstance(old.get(key), ATOMS) and isinstance(new.get(key), ATOMS))]
        self._rewatch(entry, {key: new.get(key) for key in keys if key not in entry.ignored})
        return changes

    def _rewatch(self, entry: Entry, parts: dict[Any, Any]) -> None:
        """Drop the entries below the keys of `parts`, and watch the new values in `parts` instead."""
        if not parts:
            return
        paths = {(*entry.path, key) for key in parts}
        length = len(entry.path) + 1
        orphans = []  # other paths to the dropped objects, under which those are still watched
        for key, watched in list(self._entries.items()):
            if watched.aliases:
                watched.aliases = [alias for alias in watched.aliases if alias.path[:length] not in paths]
            if watched.path[:length] in paths:
                del self._entries[key]
                orphans += watched.aliases
        if not all(isinstance(value, (*ATOMS, *ARRAYS)) for value in parts.values()):
            vars(self).pop("uses", None)  # a new value may bring new code, so the cached property is stale
        # Each new value goes to the workers by itself, and so starts a copy group.
        children = [dataclasses.replace(child, copy_group=child.path) for child in self._child_entries(entry, parts)]
        self._add(orphans + children)

    def _add(self, entries: list[Entry]) -> None:
        """Watch the entries' objects and what they lead to, breadth first, up to the limits on depth and number."""
        pending = collections.deque(entries)
        while pending and len(self._entries) < _MAX_HOLDERS:
            entry = pending.popleft()
            holder = entry.target
            key = entry.copy_group, entry.imported, id(holder)
            if key in self._entries:
                if not isinstance(holder, type | types.ModuleType):
                    self._entries[key].aliases.append(entry)
                continue
            if not isinstance(holder, ARRAYS) and holders.parts(holder) is None:
                continue
            in_model = entry.path[0].kind == "module" and "__class__" not in entry.path
            if in_model and isinstance(holder, (tuple, dict, *COLLECTIONS)) and _would_keep_weights(holder):
                continue
            if id(holder) in self.modules:
                entry.target = weakref.ref(holder)
            if isinstance(holder, type | types.FunctionType):
                entry.imported |= classes.importable(holder, same_script=False)
            elif isinstance(holder, types.ModuleType):
                entry.imported = True
            elif not isinstance(holder, (dict, tuple, *COLLECTIONS, *ARRAYS)):
                entry.classes = (*entry.classes, type(holder))
            self._entries[key] = entry
            parts = _snapshot(entry, holder)
            if len(entry.path) < _MAX_DEPTH:
                pending += self._child_entries(entry, parts)

    def _child_entries(self, entry: Entry, parts: Mapping[Any, Any]) -> Iterator[Entry]:
        for key, value in parts.items():
            if isinstance(value, ATOMS) or id(value) in self.modules or id(value) in self._weights:
                continue
            if isinstance(key, (*ATOMS, Hook, tuple)):  # a key of another type would not be equal in a copy
                yield Entry((*entry.path, key), value, entry.classes, entry.imported, entry.copy_group)


def is_mode(change: Change) -> bool:
    """Return whether the change puts one of the model's modules into train or eval mode."""
    return change.path[0].kind == "module" and change.path[1:] == ("training",)


def may_be_deliberate(change: Change) -> bool:
    """Return whether the caller may have made a change deliberately, so that ignoring it deserves a warning.

    A log that has grown, or a stored activation, is taken to come from a forward.
    """
    if str(change.path[-1]).startswith("_"):
        return False
    if isinstance(change.value, Tensor):
        return change.in_place or change.value.numel() == 1
    return isinstance(change.value, ATOMS)


def is_plain(cls: type) -> bool:
    """Return whether only the user's code reads the attributes of the class's instances."""
    return all(base.__module__ in _PLAIN or not code.is_library(base.__module__) for base in cls.__mro__)


def rough(value: Any) -> str:
    """Describe what code is likely to branch on: a flag, a text, a number's sign and magnitude, or a shape.

    The batch is probed again when this description of a value changes.
    """
    if isinstance(value, Tensor) and value.numel() == 1 and _is_readable(value):
        value = value.item()
    if isinstance(value, numbers.Real) and not isinstance(value, bool) and value not in (0, 1):
        size = math.log10(abs(value)) // 2 if math.isfinite(value) else None
        return f"{bool(value < 0)} {size}"
    if isinstance(value, ATOMS):
        return repr(value)
    if isinstance(value, ARRAYS):
        return f"{tuple(value.shape)} {value.dtype}"
    if isinstance(value, list | tuple) and len(value) <= 16:
        return repr([rough(item) if isinstance(item, ATOMS) else type(item).__name__ for item in value])
    return getattr(value, "__qualname__", type(value).__name__) if callable(value) else type(value).__name__


def _snapshot(entry: Entry, holder: Any) -> Mapping[Any, Any]:
    """Record the holder's present state in its entry, and return its parts."""
    parts = holders.parts(holder) or {}
    entry.fingerprint = _fingerprint(holder)
    entry.parts = {key: _IdOnly(id(value)) if _would_keep_weights(value) else value for key, value in parts.items()}
    if isinstance(holder, (*ARRAYS, *COLLECTIONS)):
        entry.rough = rough(holder)
    return parts


def _fingerprint(holder: Any) -> list[Any]:
    """Extend `holders.fingerprint` to arrays and tensors, by their bytes or their version counter."""
    if isinstance(holder, np.ndarray):
        return [holder.shape, holder.flat[:: holder.size // _SMALL + 1].tobytes()]
    if not isinstance(holder, Tensor):
        return holders.fingerprint(holder)
    with private.plain_tensors():
        if holder.is_cpu and holder.numel() <= _SMALL and _is_readable(holder):
            flat = holder.detach().flatten().resolve_neg().clone(memory_format=torch.contiguous_format)
            return [flat.view(torch.uint8).numpy().tobytes()]
        return [private.version(holder)]


def _is_readable(tensor: Tensor) -> bool:
    """Return whether the tensor is an ordinary dense one that has values to read."""
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and tensor.numel() > 0
    return plain and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized or tensor.is_conj())


def _would_keep_weights(value: Any) -> bool:
    if isinstance(value, (tuple, dict, *COLLECTIONS)):
        items = value.values() if isinstance(value, dict) else value
        return any(isinstance(item, nn.Module | nn.Parameter) for item in items)
    return isinstance(value.__self__ if isinstance(value, types.MethodType) else value, nn.Module | nn.Parameter)


def _is_same(old: Any, new: Any) -> bool:
    return old.id == id(new) if isinstance(old, _IdOnly) else old is new


def _is_equal(old: Any, new: Any) -> bool:
    """Return whether a new object has the old one's value, as a tensor has after `model.to(device)`."""
    if isinstance(old, ATOMS) and type(old) is type(new):
        return repr(old) == repr(new)
    if not (isinstance(old, Tensor) and isinstance(new, Tensor)):
        return False
    return old.is_meta or new.is_meta or (_is_readable(old) and _is_readable(new) and torch.equal(old.to(new), new))
