"""Keep the identity of a class that cannot be imported, across processes.

A class from a script, a notebook or a function's body reaches a worker by value, inside the model. Sending it by value
again with each instance would be slow, and cloudpickle would overwrite the receiver's class each time. So such a class
gets a token, and the pickles of its instances refer to the token.
"""

import logging
import sys
import uuid
import weakref
from collections.abc import Iterable
from typing import Any

import cloudpickle

from stagewise.errors import ConfigError

logger = logging.getLogger(__name__)

_references: weakref.WeakKeyDictionary[type, tuple[str, bytes | None]] = weakref.WeakKeyDictionary()
"""Each class's token, with its pickled definition if that must go along with every reference."""
_classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
"""The classes by their tokens."""
SCRIPT_MODULES = "__main__", "__mp_main__"
"""The script's module has the second name in a process that `multiprocessing` has spawned."""


def send_spawned_script_by_value() -> None:
    """Make cloudpickle treat a spawned process's script as it treats `__main__`, since workers cannot import it."""
    if sys.modules["__main__"].__name__ == "__mp_main__":
        cloudpickle.register_pickle_by_value(sys.modules["__main__"])


def importable(cls: Any, same_script: bool) -> bool:
    """Return whether the receiver can find a class or function by name. Builtin types count: cloudpickle knows them."""
    if cls.__module__ in SCRIPT_MODULES and not same_script:
        return False
    target: Any = sys.modules.get(cls.__module__)
    for part in cls.__qualname__.split("."):
        target = getattr(target, part, None)
    return target is cls or cls.__module__ == "builtins"


def token(cls: type) -> str:
    """Return the token of a class that is being sent to every worker by value."""
    return _references[cls][0] if cls in _references else register(cls, uuid.uuid4().hex, None)


def register(cls: type, name: str, definition: bytes | None) -> str:
    """Note that `name` is the token of `cls` in this process, and return the token."""
    _references.setdefault(cls, (name, definition))
    _classes[name] = cls
    return name


def reference(cls: type, stranger: bool) -> tuple[Any, ...]:
    """Return a pickle reduction that yields the receiver's own version of the class.

    With `stranger`, the receiver runs another script and may never have seen the class, so it always gets the
    definition too.
    """
    if cls not in _references:
        register(cls, uuid.uuid4().hex, _definition(cls))
    name, definition = _references[cls]
    if stranger and not definition:
        definition = _definition(cls)
    return _resolve, (name, cls.__module__, cls.__qualname__, definition, stranger)


def _definition(cls: type) -> bytes | None:
    try:
        return cloudpickle.dumps(cls)
    except Exception as error:  # the receiver may well have the class already, and raises if it does not
        logger.debug("The class %s cannot be pickled, so only its name is sent: %s", cls.__qualname__, repr(error))
        return None


def _resolve(name: str, module: str, qualname: str, definition: bytes | None, stranger: bool) -> type:
    """Return this process's class for a token: the registered one, its only namesake, or else `definition`'s."""
    if (registered := _classes.get(name)) is not None:
        return registered
    # Under torchrun each process has made the class for itself.
    namesakes = {cls for cls in _all_classes() if cls.__qualname__ == qualname and cls.__module__ == module}
    if stranger and definition is not None:  # a namesake may be stale, from a notebook cell run again
        namesakes = set()
    if len(namesakes) != 1 and definition is None:
        raise ConfigError(f"The class {qualname} cannot be sent to another process. Define it in an importable module.")
    cls = namesakes.pop() if len(namesakes) == 1 else cloudpickle.loads(definition)
    register(cls, name, definition)
    return cls


def _all_classes() -> Iterable[type]:
    classes: dict[int, type] = {}
    pending = [object]
    while pending:
        subclasses = {id(cls): cls for cls in type.__subclasses__(pending.pop()) if id(cls) not in classes}
        classes |= subclasses
        pending += subclasses.values()
    return classes.values()
