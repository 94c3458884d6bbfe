"""Find, from their bytecode, which names a model's forward and its loss read and change.

A program may run the original model as a reference, which changes the original's counters and logs. The caller has not
made those changes. The pipeline's copy makes them in its own forward, and would make them twice if it also followed
them.
"""

import collections
import types
from collections.abc import Iterable, Iterator
from typing import Any

from stagewise.changes.holders import package_of
from stagewise.model import code

_ENTRIES = ("forward", "__call__")
_SETUP_METHODS = (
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
"""Code that uses one of these names can read attributes without naming them."""

_Reached = tuple[type | None, Any, bool]
"""A class or None, one of its members or a function, and whether the code calls it rather than only names it."""


class Uses:
    """The names that the code reads and changes. Calls are followed by name, from `forward` and from the `entries`.

    `named` has the functions that are stored in attributes and variables, each with the name that it is stored under.
    `classes` are the classes whose methods the code may call.
    """

    def __init__(self, entries: Iterable[Any], named: Iterable[tuple[str, Any]], classes: Iterable[type]) -> None:
        self._read = set(_ENTRIES)
        self._changed: dict[type | None, set[str]] = collections.defaultdict(set)
        """The names that each library class's methods change. Those that any other code changes are under None."""
        self._dynamic = False
        members: dict[str, list[tuple[type | None, Any]]] = collections.defaultdict(list)
        for name, function in named:
            members[name].append((None, function))
        for cls in classes:
            for base in filter(_is_followed, cls.__mro__):
                for name, member in vars(base).items():
                    members[name].append((cls, member))
        pending: list[_Reached] = [(None, entry, True) for entry in entries]
        for name, namesakes in members.items():
            is_operator = name.startswith("__") and name not in _SETUP_METHODS  # code calls these without naming them
            pending += [
                (cls, member, True)
                for cls, member in namesakes
                if name in _ENTRIES or (is_operator and _is_user_code(member))
            ]
        seen = set()
        while pending:
            owner, member, runs = pending.pop()
            function = member.fget if isinstance(member, property) else member
            function = function.__func__ if isinstance(function, staticmethod | classmethod) else function
            if not isinstance(function, types.FunctionType) or (owner, function, runs) in seen:
                continue
            seen.add((owner, function, runs))
            pending += [(owner, helper, runs) for helper in _helpers(function)]
            if not _is_followed(function):
                continue
            names = self._record(owner, function, runs)
            for name in names.read:
                for home, callee in members.get(name, ()):
                    # A library has so many methods that a match in another of its classes is likely a coincidence.
                    if _is_user_code(function) or home in (owner, None):
                        pending.append((home, callee, runs and (name in names.called or isinstance(callee, property))))

    def mentions(self, name: str) -> bool:
        """Return whether this name occurs in the code."""
        return name in self._read

    def may_read(self, name: str) -> bool:
        """Return whether the code mentions this name, or may read the attribute without naming it."""
        return self._dynamic or name in self._read or name.startswith("__")

    def changes(self, names: Iterable[Any], classes: Iterable[type]) -> bool:
        """Return whether the user's code, or a library method of one of the classes, changes any of the names."""
        return any(not self._changed[owner].isdisjoint(names) for owner in (None, *classes))

    def _record(self, owner: type | None, function: types.FunctionType, runs: bool) -> code.Names:
        """Record and return the names that one function uses. Its changes count only if it `runs`."""
        names = code.names_of(function.__code__)
        self._read |= names.read
        self._dynamic |= _is_user_code(function) and not names.read.isdisjoint(_DYNAMIC)
        if runs and _is_user_code(function):
            # The attributes may belong to any object, and not only to the method's own.
            self._changed[None] |= names.changed_variables | names.changed_attributes
        elif runs:
            self._changed[owner] |= names.changed_attributes
        return names


def _is_user_code(function: Any) -> bool:
    return not code.is_library(getattr(function, "__module__", "builtins"))


def _is_followed(value: Any) -> bool:
    """Return whether the code of this class or function is inspected."""
    return package_of(value) not in ("torch", "stagewise", "builtins", "contextlib")


def _helpers(function: types.FunctionType) -> Iterator[Any]:
    """Yield what a function wraps, its variables' values, and the functions of its own package that it uses."""
    yield getattr(function, "__wrapped__", None)
    yield from code.variables_of(function).values()
    if _is_followed(function):
        for value in map(function.__globals__.get, code.names_of(function.__code__).globals):
            if isinstance(value, types.FunctionType) and package_of(value) == package_of(function):
                yield value
