"""Override attributes of some objects temporarily. Only the instances are changed, never their classes."""

from collections.abc import Iterable
from typing import Any


class Overrides:
    """A reusable context manager that sets each `(module, attribute, value)` on entry.

    On exit, each attribute goes back to what it was when this object was made.
    """

    def __init__(self, changes: Iterable[tuple[object, str, Any]]) -> None:
        self._changes = [(vars(module), key, value, vars(module).get(key)) for module, key, value in changes]

    def __enter__(self) -> None:
        for attributes, key, value, _ in self._changes:
            attributes[key] = value

    def __exit__(self, *_: object) -> None:
        for attributes, key, _value, previous in self._changes:
            if previous is None:
                del attributes[key]
            else:
                attributes[key] = previous
