"""Find what the forward of a model, and its loss, read and change.

A program may run the original model as a reference, and that changes the original's counters and logs. Those are not
the caller's changes. The pipeline's copy makes them for itself, and would make them twice if it also followed them.
"""

import collections
import types
from collections.abc import Iterable, Iterator
from typing import Any

from stagewise.model import code

_ENTRIES = ("forward", "__call__")
_DYNAMIC = frozenset(("getattr", "vars", "__dict__", "asdict"))


class Uses:
    """Follows calls by name, beginning with `forward` and the `entries`.

    `named` has the functions that are found in attributes and variables, each with that name.
    """

    def __init__(self, entries: Iterable[Any], named: Iterable[tuple[str, Any]], classes: Iterable[type]) -> None:
        self._read = set(_ENTRIES)
        self._changed: dict[type | None, set[str]] = collections.defaultdict(set)
        """By the class whose methods change them. Under None are those that any other code changes."""
        self._dynamic = False
        members: dict[str, list[tuple[type | None, Any]]] = collections.defaultdict(list)
        for name, function in named:
            members[name].append((None, function))
        for cls in classes:
            for base in filter(_is_followed, cls.__mro__):
                for name, member in vars(base).items():
                    members[name].append((cls, member))
        left: list[tuple[type | None, Any]] = [(None, entry) for entry in entries]
        left += [found for name in _ENTRIES for found in members[name]]
        seen = set()
        while left:
            owner, member = left.pop()
            function = getattr(member, "fget", None) if isinstance(member, property) else member
            function = function.__func__ if isinstance(function, staticmethod | classmethod) else function
            if not isinstance(function, types.FunctionType) or (owner, function) in seen:
                continue
            seen.add((owner, function))
            left += [(owner, helper) for helper in _helpers(function)]
            if _is_followed(function):
                called = [found for name in self._note(owner, function).read for found in members.get(name, ())]
                # A library's classes have so many methods that a name in another of them is likely a namesake.
                is_own = not code.is_library(function.__module__)
                left += [found for found in called if is_own or found[0] in (owner, None)]

    def mentions(self, name: str) -> bool:
        return name in self._read

    def may_read(self, name: str) -> bool:
        """Return whether the code has this name, or may get at attributes without naming them."""
        return self._dynamic or name in self._read

    def changes(self, names: Iterable[Any], classes: Iterable[type]) -> bool:
        """Return whether a function, or a method of one of the classes, changes anything of one of those names."""
        return any(not self._changed[owner].isdisjoint(names) for owner in (None, *classes))

    def _note(self, owner: type | None, function: types.FunctionType) -> code.Names:
        names = code.names_of(function.__code__)
        self._read |= names.read
        self._changed[owner] |= names.changed_attributes
        if code.is_library(function.__module__):
            return names
        self._changed[None] |= names.changed_variables
        self._dynamic |= not names.read.isdisjoint(_DYNAMIC)
        return names


def _package(value: Any) -> str:
    return (value.__module__ or "").partition(".")[0]


def _is_followed(value: Any) -> bool:
    return _package(value) not in ("torch", "stagewise", "builtins", "contextlib")


def _helpers(function: types.FunctionType) -> Iterator[Any]:
    """Yield what a function wraps, and the global functions of its own package or the user's that it uses."""
    yield getattr(function, "__wrapped__", None)
    yield from code.variables_of(function).values()
    if _is_followed(function):
        for value in map(function.__globals__.get, code.names_of(function.__code__).globals):
            if isinstance(value, types.FunctionType) and _package(value) == _package(function):
                yield value
