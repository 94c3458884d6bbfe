"""Override attributes of some modules temporarily. Only the instances are changed, never their classes."""

from collections.abc import Iterable
from types import ModuleType
from typing import Any

from torch import nn


class Overrides:
    """A reusable context manager that sets each `(module, attribute, value)` on entry.

    On exit, each attribute goes back to what it was when this object was made.
    """

    def __init__(self, changes: Iterable[tuple[nn.Module | ModuleType, str, Any]]) -> None:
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
