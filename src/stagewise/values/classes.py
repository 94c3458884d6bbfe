"""Keep a class that cannot be imported the same class in every process.

A class from a script, a notebook or a function's body reaches a worker by value, inside the model.
Sending it by value again with each instance would be slow, and cloudpickle would overwrite the
receiver's class each time. So such a class gets a token, and instances refer to that.
"""

import contextlib
import sys
import uuid
import weakref
from collections.abc import Iterator
from typing import Any

import cloudpickle

from stagewise.errors import ConfigError

_references: weakref.WeakKeyDictionary[type, tuple[str, bytes | None]] = weakref.WeakKeyDictionary()
_classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()


def importable(cls: Any, same_script: bool) -> bool:
    """Whether the receiver can find the class or function by name. Builtin types are cloudpickle's business."""
    if cls.__module__ == "__main__" and not same_script:
        return False
    found: Any = sys.modules.get(cls.__module__)
    for part in cls.__qualname__.split("."):
        found = getattr(found, part, None)
    return found is cls or cls.__module__ == "builtins"


def token(cls: type) -> str:
    """The token of a class that is being sent to every worker by value."""
    return _references[cls][0] if cls in _references else register(cls, uuid.uuid4().hex, None)


def register(cls: type, name: str, definition: bytes | None) -> str:
    _references.setdefault(cls, (name, definition))
    _classes[name] = cls
    return name


def reference(cls: type, stranger: bool) -> tuple[Any, ...]:
    """A pickle reduction that yields the receiver's own version of the class.

    A `stranger` may never have seen the class, so it always gets the definition too.
    """
    if cls not in _references:
        register(cls, uuid.uuid4().hex, _definition(cls))
    name, definition = _references[cls]
    return _resolve, (
        name,
        cls.__module__,
        cls.__qualname__,
        definition or (_definition(cls) if stranger else None),
        stranger,
    )


def _definition(cls: type) -> bytes | None:
    with contextlib.suppress(Exception):  # the receiver may well have the class already
        return cloudpickle.dumps(cls)
    return None


def _resolve(name: str, module: str, qualname: str, definition: bytes | None, stranger: bool) -> type:
    if (known := _classes.get(name)) is not None:
        return known
    # Under torchrun each process has made the class for itself.
    namesakes = {cls for cls in _all_classes() if cls.__qualname__ == qualname and cls.__module__ == module}
    if stranger and definition is not None:  # a namesake here is from a notebook's cell that has been run again
        namesakes = set()
    if len(namesakes) != 1 and definition is None:
        raise ConfigError(f"The class {qualname} cannot be sent to another process. Define it in an importable module.")
    cls = namesakes.pop() if len(namesakes) == 1 else cloudpickle.loads(definition)
    register(cls, name, definition)
    return cls


def _all_classes() -> Iterator[type]:
    left, seen = [object], set()
    while left:
        for cls in type.__subclasses__(left.pop()):
            if id(cls) not in seen:
                seen.add(id(cls))
                left.append(cls)
                yield cls
