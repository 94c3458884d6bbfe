"""Find the Python state that a model's code can reach: attributes, and the globals and closures of its functions.

Each piece of that state becomes a `Variable`, which can be read, compared and written back in the same way whatever
it is. That is how Stagewise notices state that passes from one stage to another outside the tensors.
"""

import contextlib
import dis
import functools
import operator
import types
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from stagewise import private
from stagewise.model import randomness
from stagewise.model.code import assigned_in, is_library
from stagewise.model.state import blueprint
from stagewise.runtime.tracking.contents import GeneratorState, TensorContent, as_tensor
from stagewise.values import mutable

_ENTRY_POINTS = ("forward", "backward", "setup_context", "__call__", "__getattr__", "__getitem__", "__setitem__")
_UNSET = object()
_MAX_OBJECTS = 20_000  # the search stops after so many objects, besides the modules


class Variable(NamedTuple):
    """One piece of Python state: a name in a namespace, a container's content, a tensor's values, or a generator."""

    label: str
    """How error messages refer to the variable."""
    owner: int
    """The id of the object that holds the state."""
    read: Callable[[], list[Any]]
    """Returns the current value as a flat list, which `differ` can compare and `write` can restore."""
    write: Callable[[list[Any]], Any]
    attribute: bool
    """Whether the variable belongs to the model's modules, so that each copy of the model has its own."""
    name: str = ""
    """The name within the owner, for a global, a class attribute or a variable of a closure."""
    generator: Any = None
    """The random number generator, if the variable is the state of one."""
    content: TensorContent | None = None
    """The tracker of the values, if the variable is a plain tensor or a NumPy array."""
    store: Any = None
    """The dict, list, set or deque, if the variable is the content of one."""

    @property
    def place(self) -> tuple[int, str]:
        """The key that identifies the variable within this process."""
        return self.owner, self.name


class Readings:
    """Reads many variables quickly. A deep model has thousands, which are read around every unit or action.

    Few of them ever change. So all containers are first compared in one sweep, without a loop in Python over their
    items. With `in_step`, tensors are checked by `TensorContent.glance`, which does not wait for a GPU.
    """

    def __init__(self, watched: list[Variable], in_step: bool = False) -> None:
        self._watched = watched
        self._stores = mutable.Watch(variable.store for variable in watched if variable.store is not None)
        self._readers = [v.content.glance if v.content and in_step else v.read for v in watched if v.store is None]
        self._objects = [read()[0] for read in self._readers]
        """One object for each variable that is no container. It stays the same object until a change."""
        self.latest = [variable.read() for variable in watched]
        """Each variable's value when it was last read."""

    def read(self) -> list[list[Any]]:
        """Return each variable's value. If none has changed, the result is the same list as `latest` was."""
        changed = self._stores.changed()
        objects = [read()[0] for read in self._readers]
        if changed or not all(map(operator.is_, objects, self._objects)):
            stale = {id(self._stores.stores[position]) for position in changed}
            self._stores, self._objects = mutable.Watch(self._stores.stores), objects
            self.latest = [
                variable.read() if variable.store is None or id(variable.store) in stale else value
                for variable, value in zip(self._watched, self.latest, strict=True)
            ]
        return self.latest


_Finding = tuple[Any, Variable | None, list[Any]]
"""A key for finding duplicates, the variable if there is one, and the (label, object) pairs to explore next."""


def by_name(watched: Iterable[Variable]) -> dict[str, Variable]:
    """Return the variables by their labels, with a number added to a label that recurs."""
    named, counts = {}, Counter[str]()
    for variable in watched:
        counts[variable.label] += 1
        suffix = f" ({counts[variable.label]})" if counts[variable.label] > 1 else ""
        named[variable.label + suffix] = variable
    return named


def differ(a: list[Any], b: list[Any]) -> bool:
    """Return whether two readings differ. Numbers and strings are compared by value, and all else by identity."""
    pairs = zip(a, b, strict=False)
    return len(a) != len(b) or any(
        x is not y and not (type(x) in (int, float, complex, str) and repr(x) == repr(y)) for x, y in pairs
    )


def assign(watched: Iterable[Variable], values: Iterable[list[Any]]) -> None:
    """Write each value to its variable, unless the variable already has that value."""
    for variable, value in zip(watched, values, strict=True):
        if differ(variable.read(), value):
            variable.write(value)


@contextlib.contextmanager
def preserved(watched: list[Variable]) -> Iterator[None]:
    """Restore the variables' present values at the end of the block."""
    values = [variable.read() for variable in watched]
    try:
        yield
    finally:
        assign(watched, values)


def variables(root: nn.Module, functions: Iterable[Any]) -> list[Variable]:
    """Return the variables that the modules and the functions can reach, in the same order in every process."""
    return explore(root, functions)[0]


def explore(root: nn.Module, functions: Iterable[Any]) -> tuple[list[Variable], list[types.CodeType]]:
    """Return the `variables`, and the code of the user's and the model's functions that the search has reached.

    The search first follows the modules' attributes. Then it follows code: the classes, `functions`, hooks, and the
    callables that it met among the attributes.
    """
    names = {id(module): name or "the model" for name, module in root.named_modules()}
    classes = {cls: None for module in root.modules() for cls in type(module).__mro__}
    model_sources = {cls.__module__ for cls in classes if cls.__module__.partition(".")[0] not in ("torch", "builtins")}
    hooks = [hook for module in root.modules() for table in private.forward_hooks(module) for hook in table.values()]
    by_key: dict[Any, Variable] = {}
    seen: dict[int, Any] = {}
    code: list[tuple[str, Any]] = [("an object in the model", item) for item in (*classes, *functions, *hooks)]
    # Most of a library's class has nothing to do with a forward, so only members that some code names are followed.
    mentioned = set(_ENTRY_POINTS)
    unmentioned: dict[str, list[_Finding]] = {}
    for attribute, stack in ((True, [(names[id(m)], m) for m in root.modules()]), (False, code)):
        while stack and len(seen) < _MAX_OBJECTS + len(names):
            label, item = stack.pop()
            if attribute and isinstance(item, type | types.FunctionType | types.MethodType | functools.partial):
                code.append((label, item))
                continue
            if id(item) in seen or isinstance(item, int | float | str | None):
                continue
            seen[id(item)] = item
            findings = list(_inspect(names.get(id(item), label), item, model_sources, attribute))
            if isinstance(item, type) and is_library(item.__module__):
                for finding in findings:
                    if finding[0][1] not in mentioned:  # the key of a class's member is (the class's id, the name)
                        unmentioned.setdefault(finding[0][1], []).append(finding)
                findings = [finding for finding in findings if finding[0][1] in mentioned]
            elif isinstance(item, types.FunctionType) and _is_followed(item.__module__, model_sources):
                for name in blueprint.names_in(item.__code__):
                    mentioned.add(name)
                    findings += unmentioned.pop(name, ())
            for key, variable, children in findings:
                if variable:
                    by_key.setdefault(key, variable)
                stack += children
    reached = [item for item in seen.values() if isinstance(item, types.FunctionType)]
    return list(by_key.values()), [item.__code__ for item in reached if _is_followed(item.__module__, model_sources)]


def _inspect(label: str, item: Any, model_sources: set[str], attribute: bool) -> Iterator[_Finding]:
    """Yield the variables that one object holds, and the objects to explore from there."""

    def named(label: str, owner: Any, name: str, get: Any, put: Any) -> tuple[Any, Variable, list[Any]]:
        """Return the finding for one name in a namespace, a class or a closure's cell."""

        def write(value: list[Any]) -> None:
            if value[0] is not _UNSET:
                put(owner, name, value[0])
            elif isinstance(owner, dict):
                owner.pop(name, None)

        variable = Variable(label, id(owner), lambda: [get(owner, name, _UNSET)], write, attribute, name)
        return (id(owner), name), variable, [(label, variable.read()[0])]

    if isinstance(item, types.FunctionType):
        if _is_followed(item.__module__, model_sources):
            used = dict.fromkeys(blueprint.names_in(item.__code__))
            values = [item.__globals__.get(name) for name in used]
            namespaces = [vars(m) for m in values if isinstance(m, types.ModuleType) and _is_followed(m.__name__, ())]
            for namespace in (item.__globals__, *namespaces):
                for name in filter(namespace.__contains__, used):
                    yield named(f"the global {name}", namespace, name, dict.get, operator.setitem)
            if dis.opmap["STORE_GLOBAL"] in item.__code__.co_code[::2]:  # such a global may not exist yet
                for name in assigned_in(item.__code__, ("STORE_GLOBAL",)):
                    yield named(f"the global {name}", item.__globals__, name, dict.get, operator.setitem)
            for name, cell in zip(item.__code__.co_freevars, item.__closure__ or (), strict=True):
                yield named(
                    f"the variable {name}", cell, name, _cell_value, lambda c, _, v: setattr(c, "cell_contents", v)
                )
            yield None, None, [(f"a default argument of {item.__name__}", (item.__defaults__, item.__kwdefaults__))]
        yield None, None, [(label, getattr(item, "__wrapped__", None))]
    elif isinstance(item, type):
        if _is_followed(item.__module__, model_sources):
            for name in list(vars(item)):
                yield named(f"{item.__name__}.{name}", item, name, lambda cls, key, _: vars(cls).get(key), setattr)
    elif isinstance(item, Tensor | np.ndarray):
        if (tensor := as_tensor(item)) is not None:
            content = TensorContent(tensor, versioned=tensor is item)
            yield id(item), Variable(label, id(item), content.read, content.write, attribute, content=content), []
    elif isinstance(item, randomness.GENERATORS):
        if randomness.is_own_generator(item):
            state = GeneratorState(item)
            yield id(item), Variable(label, id(item), state.read, state.write, attribute, generator=item), []
    elif isinstance(item, types.MethodType | staticmethod | classmethod | property | functools.partial):
        parts = ("__func__", "__self__", "fget", "func", "args", "keywords")
        yield None, None, [(label, getattr(item, part, None)) for part in parts]
    elif (
        attribute
        or isinstance(item, tuple | dict | list | set)
        or _is_followed(type(item).__module__, model_sources)
        or type(item) is types.SimpleNamespace
    ):
        children = [(f"{label}.{key}" if isinstance(key, str) else label, value) for key, value in mutable.items(item)]
        store = mutable.store_of(item)
        label = f"an attribute of {label}" if isinstance(item, nn.Module) else label
        yield id(store), None if store is None else _store_variable(label, store, attribute), children


def _store_variable(label: str, store: Any, attribute: bool) -> Variable:
    """Return the variable for a container's content. The attributes that Stagewise itself patches are left out."""
    if not isinstance(store, dict):
        put = functools.partial(mutable.assign, store)
        return Variable(label, id(store), lambda: list(store), put, attribute, store=store)

    def read() -> list[Any]:
        return [part for pair in dict.items(store) if pair[0] not in mutable.INTERCEPTIONS for part in pair]

    def write(flat: list[Any]) -> None:
        kept = {key: store[key] for key in mutable.INTERCEPTIONS if key in store}
        mutable.assign(store, dict(zip(flat[::2], flat[1::2], strict=True)) | kept)

    return Variable(label, id(store), read, write, attribute, store=store)


def _cell_value(cell: Any, name: str, default: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the cell is empty
        return default


def _is_followed(module: str | None, model_sources: Iterable[str]) -> bool:
    """Return whether a Python module is the user's, or defines the model. Other libraries' state is not followed."""
    return (
        module is not None
        and not module.startswith("stagewise.")
        and (module in model_sources or not is_library(module))
    )
