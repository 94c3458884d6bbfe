"""Remember the values that a model and its loss can reach, and report those that have changed since."""

import collections
import dataclasses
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
"""The modules of the classes that do nothing with their instances' attributes."""
_DEPTH = 10
_MOST = 50_000  # holders
_SMALL = 4096  # elements of a tensor whose values are compared, since a write through `.data` leaves no other trace


class Change(NamedTuple):
    path: Path
    value: Any
    in_place: bool = False
    """Whether the tensor or container at the path has new content. Else the path leads to another object."""
    before: str = ""
    """The `rough` description of the former value."""
    holder: int = 0
    """The id of the object that has been changed, by which a worker in this process knows that it shares it."""
    problem: str = ""
    """What kind of change this is, if it cannot be followed."""
    doubtful: bool = False
    """Whether it is to a buffer that the forward may change in a library's code, which is not looked into."""
    unread: bool = False
    """Whether the forward and the loss have no use for the value."""


@dataclasses.dataclass
class Entry:
    """One holder or tensor, as it was at the last look."""

    path: Path
    target: Any
    """A weak reference if it is one of the model's modules, so that `del model` frees the weights."""
    classes: tuple[type, ...]
    """Those of the objects on the path."""
    imported: bool
    """Whether another process gets it by an import, and not as a copy."""
    copy: Hashable
    """Objects with the same `copy` went to the workers in one piece, so what they share is shared there too."""
    glance: list[Any] = dataclasses.field(default_factory=list)
    parts: dict[Any, Any] = dataclasses.field(default_factory=dict)
    """The values, or `_Unheld` for those that would keep weights alive."""
    rough: str = ""
    ignored: frozenset[Any] = frozenset()
    """The keys of the parts that are not looked into."""
    aliases: list["Entry"] = dataclasses.field(default_factory=list)
    """The other paths that lead to it."""

    def holder(self) -> Any:
        return self.target() if isinstance(self.target, weakref.ref) else self.target


class _Unheld(NamedTuple):
    id: int


class Watch:
    """`start` has the roots, and `weights` the ids of the model's tensors that are not watched."""

    def __init__(self, start: Mapping[Root, Any], weights: set[int]) -> None:
        self.modules = {id(value) for root, value in start.items() if root.kind == "module"}
        self._weights = weights
        self._uses: Uses | None = None
        self._entries: dict[tuple[Hashable, bool, int], Entry] = {}
        # What the model and the loss share may be two objects in a worker that runs in this process.
        self._add([Entry((root,), value, (), False, root.kind == "module") for root, value in start.items()])

    def changes(self) -> list[tuple[Entry, Change]]:
        """Return what has changed since the last call, each change with the holder that it was made in."""
        found: list[tuple[Entry, Change]] = []
        for key, entry in list(self._entries.items()):
            holder = entry.holder()
            if holder is None:
                self._entries.pop(key, None)
            elif _glance(holder) != entry.glance and self._entries.get(key) is entry:
                found += [(entry, change) for change in self._differences(entry, holder)]
        return found

    def imported(self) -> Iterator[tuple[Entry, Change]]:
        """Yield the plain values that another process would take from an import, which may give it older ones."""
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
        """Stop looking into the attributes of the user's objects that no code reads, such as a trainer's data."""
        for key, entry in list(self._entries.items()):
            holder = entry.holder()
            if self._entries.get(key) is entry and entry.classes[-1:] == (type(holder),) and is_plain(type(holder)):
                inner = {name: value for name, value in entry.parts.items() if not isinstance(value, ATOMS)}
                if not isinstance(holder, nn.Module) and inner.keys() - {"__class__"}:
                    uses = self.uses
                    entry.ignored = frozenset(name for name in inner if not uses.may_read(name))
                    self._watch_anew(entry, dict.fromkeys(entry.ignored))

    @property
    def uses(self) -> Uses:
        """What the code does with these values. It is only worked out once something has changed."""
        if self._uses is None:
            entries, named = [], []
            for entry in self._entries.values():
                if isinstance(function := entry.holder(), types.FunctionType) and "__class__" not in entry.path:
                    names = [key for key in entry.path if isinstance(key, str) and key not in ("func", "__func__")]
                    if names:
                        named.append((names[-1], function))
                    else:
                        entries.append(function)
            self._uses = Uses(entries, named, {cls for entry in self._entries.values() for cls in entry.classes})
        return self._uses

    def _differences(self, entry: Entry, holder: Any) -> list[Change]:
        old, before = entry.parts, entry.rough
        new = _look(entry, holder)
        keys = [key for key in {**old, **new} if not _is_same(old, new, key)]
        reordered = isinstance(holder, dict) and not keys and list(old) != list(new)
        if isinstance(holder, (*ARRAYS, *COLLECTIONS)) or holders.is_oversized(holder) or reordered:
            changes, keys = [Change(entry.path, holder, True, before, id(holder))], list({**old, **new})
        else:
            changes = [
                Change((*entry.path, key), new.get(key, Deleted), False, rough(old.get(key, Deleted)), id(holder))
                for key in keys
                if not _is_equal(old.get(key, Deleted), new.get(key, Deleted))
            ]
        keys = [key for key in keys if not (isinstance(old.get(key), ATOMS) and isinstance(new.get(key), ATOMS))]
        if keys := [key for key in keys if key not in entry.ignored]:
            self._watch_anew(entry, {key: new.get(key) for key in keys})
        return changes

    def _watch_anew(self, entry: Entry, parts: dict[Any, Any]) -> None:
        """Watch what the replaced parts lead to now, in place of what they led to."""
        if not parts:
            return
        paths, length = {(*entry.path, key) for key in parts}, len(entry.path) + 1
        orphans = []
        for key, other in list(self._entries.items()):
            if other.aliases:
                other.aliases = [alias for alias in other.aliases if alias.path[:length] not in paths]
            if other.path[:length] in paths:
                del self._entries[key]
                orphans += other.aliases
        if not all(isinstance(value, (*ATOMS, *ARRAYS)) for value in parts.values()):
            self._uses = None
        self._add([*orphans, *(dataclasses.replace(own, copy=own.path) for own in self._inner(entry, parts))])

    def _add(self, entries: list[Entry]) -> None:
        left = collections.deque(entries)
        while left and len(self._entries) < _MOST:
            entry = left.popleft()
            holder = entry.target
            key = entry.copy, entry.imported, id(holder)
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
            parts = _look(entry, holder)
            if len(entry.path) < _DEPTH:
                left += self._inner(entry, parts)

    def _inner(self, entry: Entry, parts: Mapping[Any, Any]) -> Iterator[Entry]:
        for key, value in parts.items():
            if isinstance(value, ATOMS) or id(value) in self.modules or id(value) in self._weights:
                continue
            if isinstance(key, (*ATOMS, Hook, tuple)):  # another key would not be the same in a copy
                yield Entry((*entry.path, key), value, entry.classes, entry.imported, entry.copy)


def is_mode(change: Change) -> bool:
    """Return whether one of the model's modules has been put into train or eval mode."""
    return change.path[0].kind == "module" and change.path[1:] == ("training",)


def may_be_meant(change: Change) -> bool:
    """Return whether the caller may have made a change by hand. A longer log or a kept activation is a forward's."""
    if str(change.path[-1]).startswith("_"):
        return False
    if isinstance(change.value, Tensor):
        return change.in_place or change.value.numel() == 1
    return isinstance(change.value, ATOMS)


def is_plain(cls: type) -> bool:
    """Return whether only the user's code reads the attributes of the class's instances."""
    return all(base.__module__ in _PLAIN or not code.is_library(base.__module__) for base in cls.__mro__)


def rough(value: Any) -> str:
    """Describe what code is likely to branch on: a flag or a text, the sign and size of a number, or a shape."""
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


def _look(entry: Entry, holder: Any) -> Mapping[Any, Any]:
    """Remember the holder as it is now, and return its parts."""
    parts = holders.parts(holder) or {}
    entry.glance = _glance(holder)
    entry.parts = {key: _Unheld(id(value)) if _would_keep_weights(value) else value for key, value in parts.items()}
    if isinstance(holder, (*ARRAYS, *COLLECTIONS)):
        entry.rough = rough(holder)
    return parts


def _glance(holder: Any) -> list[Any]:
    if isinstance(holder, np.ndarray):
        return [holder.shape, holder.flat[:: holder.size // _SMALL + 1].tobytes()]
    if not isinstance(holder, Tensor):
        return holders.glance(holder)
    with private.plain_tensors():
        if holder.is_cpu and holder.numel() <= _SMALL and _is_readable(holder):
            flat = holder.detach().flatten().resolve_neg().clone(memory_format=torch.contiguous_format)
            return [flat.view(torch.uint8).numpy().tobytes()]
        return [private.version(holder)]


def _is_readable(tensor: Tensor) -> bool:
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and tensor.numel() > 0
    return plain and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized or tensor.is_conj())


def _would_keep_weights(value: Any) -> bool:
    if isinstance(value, (tuple, dict, *COLLECTIONS)):
        items = value.values() if isinstance(value, dict) else value
        return any(isinstance(item, nn.Module | nn.Parameter) for item in items)
    return isinstance(value.__self__ if isinstance(value, types.MethodType) else value, nn.Module | nn.Parameter)


def _is_same(old: Mapping[Any, Any], new: Mapping[Any, Any], key: Any) -> bool:
    former, value = old.get(key, Deleted), new.get(key, Deleted)
    return former.id == id(value) if isinstance(former, _Unheld) else former is value


def _is_equal(old: Any, new: Any) -> bool:
    """Return whether a new object is as good as the old one. `model.to(device)` makes such tensors."""
    if isinstance(old, ATOMS) and type(old) is type(new):
        return repr(old) == repr(new)
    if not (isinstance(old, Tensor) and isinstance(new, Tensor)):
        return False
    return old.is_meta or new.is_meta or (_is_readable(old) and _is_readable(new) and torch.equal(old.to(new), new))
