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
_BUILDING = (
    "__init__",
    "__post_init__",
    "__new__",
    "__setstate__",
    "__setattr__",
    "__setitem__",
    "__enter__",
    "__exit__",
)
_DYNAMIC = frozenset(("getattr", "vars", "__dict__", "asdict"))

_Reached = tuple[type | None, Any, bool]
"""A class, its method or else a function, and whether that is called and not just a namesake of something read."""


class Uses:
    """Follows calls by name, beginning with `forward` and the `entries`.

    `named` has the functions that are found in attributes and variables, each with that name.
    """

    def __init__(self, entries: Iterable[Any], named: Iterable[tuple[str, Any]], classes: Iterable[type]) -> None:
        self._read = set(_ENTRIES)
        self._changed: dict[type | None, set[str]] = collections.defaultdict(set)
        """By the library's class whose methods change them. Under None are those that any other code changes."""
        self._dynamic = False
        members: dict[str, list[tuple[type | None, Any]]] = collections.defaultdict(list)
        for name, function in named:
            members[name].append((None, function))
        for cls in classes:
            for base in filter(_is_followed, cls.__mro__):
                for name, member in vars(base).items():
                    members[name].append((cls, member))
        left: list[_Reached] = [(None, entry, True) for entry in entries]
        for name, found in members.items():
            is_operator = name.startswith("__") and name not in _BUILDING  # code calls those without naming them
            left += [
                (cls, member, True) for cls, member in found if name in _ENTRIES or (is_operator and _is_own(member))
            ]
        seen = set()
        while left:
            owner, member, runs = left.pop()
            function = getattr(member, "fget", None) if isinstance(member, property) else member
            function = function.__func__ if isinstance(function, staticmethod | classmethod) else function
            if not isinstance(function, types.FunctionType) or (owner, function, runs) in seen:
                continue
            seen.add((owner, function, runs))
            left += [(owner, helper, runs) for helper in _helpers(function)]
            if not _is_followed(function):
                continue
            names = self._note(owner, function, runs)
            for name in names.read:
                for home, other in members.get(name, ()):
                    # A library's classes have so many methods that a name in another of them is likely a namesake.
                    if _is_own(function) or home in (owner, None):
                        left.append((home, other, runs and (name in names.called or isinstance(other, property))))

    def mentions(self, name: str) -> bool:
        return name in self._read

    def may_read(self, name: str) -> bool:
        """Return whether the code has this name, or may get at attributes without naming them."""
        return self._dynamic or name in self._read or name.startswith("__")

    def changes(self, names: Iterable[Any], classes: Iterable[type]) -> bool:
        """Return whether the user's code, or a library's method of one of the classes, changes any of those names."""
        return any(not self._changed[owner].isdisjoint(names) for owner in (None, *classes))

    def _note(self, owner: type | None, function: types.FunctionType, runs: bool) -> code.Names:
        names = code.names_of(function.__code__)
        self._read |= names.read
        self._dynamic |= _is_own(function) and not names.read.isdisjoint(_DYNAMIC)
        if runs and _is_own(function):
            self._changed[None] |= names.changed_variables | names.changed_attributes  # they may be another object's
        elif runs:
            self._changed[owner] |= names.changed_attributes
        return names


def _is_own(function: Any) -> bool:
    return not code.is_library(getattr(function, "__module__", "builtins"))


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
