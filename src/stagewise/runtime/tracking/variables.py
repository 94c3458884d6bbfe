"""The Python state that a model's code can reach: its attributes, and the globals and closures of its functions."""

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

_ENTRIES = ("forward", "backward", "setup_context", "__call__", "__getattr__", "__getitem__", "__setitem__")
_UNSET = object()
_MOST = 20_000  # objects to look at


class Variable(NamedTuple):
    label: str
    owner: int
    """The id of the store or tensor."""
    read: Callable[[], list[Any]]
    write: Callable[[list[Any]], Any]
    attribute: bool
    """Whether it belongs to the model's modules, and so to each copy separately."""
    name: str = ""
    """Its name within the owner, if it is a global, a class attribute or a variable of a closure."""
    generator: Any = None
    """The random number generator whose state it is, if it is one's."""
    content: TensorContent | None = None
    """What follows the values, if it is a plain tensor or a NumPy array."""
    store: Any = None
    """The dict, list, set or deque whose content it is, if it is one's."""

    @property
    def place(self) -> tuple[int, str]:
        """What identifies it within this process."""
        return self.owner, self.name


_Finding = tuple[Any, Variable | None, list[Any]]
"""A key, the variable that it stands for, and the labelled objects that this leads to."""


def by_name(found: Iterable[Variable]) -> dict[str, Variable]:
    """Return the variables by their labels, with a number added to a label that recurs."""
    named, counts = {}, Counter[str]()
    for variable in found:
        counts[variable.label] += 1
        if counts[variable.label] == 1:
            named[variable.label] = variable
        else:
            named[f"{variable.label} ({counts[variable.label]})"] = variable
    return named


def differ(a: list[Any], b: list[Any]) -> bool:
    pairs = zip(a, b, strict=False)
    return len(a) != len(b) or any(
        x is not y and not (type(x) in (int, float, complex, str) and repr(x) == repr(y)) for x, y in pairs
    )


def assign(watched: Iterable[Variable], values: Iterable[list[Any]]) -> None:
    """Give the variables those values, and leave alone the ones that have them."""
    for variable, value in zip(watched, values, strict=True):
        if differ(variable.read(), value):
            variable.write(value)


@contextlib.contextmanager
def preserved(watched: list[Variable]) -> Iterator[None]:
    """Put the variables back afterwards."""
    values = [variable.read() for variable in watched]
    try:
        yield
    finally:
        assign(watched, values)


def variables(root: nn.Module, functions: Iterable[Any]) -> list[Variable]:
    """Return the variables that the modules and the functions can reach, in the same order in every process."""
    return explore(root, functions)[0]


def explore(root: nn.Module, functions: Iterable[Any]) -> tuple[list[Variable], list[types.CodeType]]:
    """Return the variables, and the code of the functions that were looked into."""
    names = {id(module): name or "the model" for name, module in root.named_modules()}
    classes = {cls: None for module in root.modules() for cls in type(module).__mro__}
    homes = {cls.__module__ for cls in classes if cls.__module__.partition(".")[0] not in ("torch", "builtins")}
    hooks = [hook for module in root.modules() for table in private.forward_hooks(module) for hook in table.values()]
    found: dict[Any, Variable] = {}
    seen: dict[int, Any] = {}
    code: list[tuple[str, Any]] = [("an object in the model", item) for item in (*classes, *functions, *hooks)]
    # Most of a library's class has nothing to do with a forward, so only members that some code names are followed.
    mentioned, waiting = set(_ENTRIES), dict[str, list[_Finding]]()
    for attribute, left in ((True, [(names[id(m)], m) for m in root.modules()]), (False, code)):
        while left and len(seen) < _MOST + len(names):
            label, item = left.pop()
            if attribute and isinstance(item, type | types.FunctionType | types.MethodType | functools.partial):
                code.append((label, item))
                continue
            if id(item) in seen or isinstance(item, int | float | str | None):
                continue
            seen[id(item)] = item
            step_outputs = list(_inspect(names.get(id(item), label), item, homes, attribute))
            if isinstance(item, type) and is_library(item.__module__):
                for finding in (finding for finding in step_outputs if finding[0][1] not in mentioned):
                    waiting.setdefault(finding[0][1], []).append(finding)
                step_outputs = [finding for finding in step_outputs if finding[0][1] in mentioned]
            elif isinstance(item, types.FunctionType) and _is_own(item.__module__, homes):
                for name in blueprint.names_in(item.__code__):
                    mentioned.add(name)
                    step_outputs += waiting.pop(name, ())
            for key, variable, inner in step_outputs:
                if variable:
                    found.setdefault(key, variable)
                left += inner
    reached = [item for item in seen.values() if isinstance(item, types.FunctionType)]
    return list(found.values()), [item.__code__ for item in reached if _is_own(item.__module__, homes)]


def _inspect(label: str, item: Any, homes: set[str], attribute: bool) -> Iterator[_Finding]:
    """The variables that an object has, each with what it leads on to."""

    def named(label: str, owner: Any, name: str, get: Any, put: Any) -> tuple[Any, Variable, list[Any]]:
        def write(value: list[Any]) -> None:
            if value[0] is not _UNSET:
                put(owner, name, value[0])
            elif isinstance(owner, dict):
                owner.pop(name, None)

        variable = Variable(label, id(owner), lambda: [get(owner, name, _UNSET)], write, attribute, name)
        return (id(owner), name), variable, [(label, variable.read()[0])]

    if isinstance(item, types.FunctionType):
        if _is_own(item.__module__, homes):
            used = dict.fromkeys(blueprint.names_in(item.__code__))
            values = [item.__globals__.get(name) for name in used]
            spaces = [vars(m) for m in values if isinstance(m, types.ModuleType) and _is_own(m.__name__, ())]
            for space in (item.__globals__, *spaces):
                for name in filter(space.__contains__, used):
                    yield named(f"the global {name}", space, name, dict.get, operator.setitem)
            if dis.opmap["STORE_GLOBAL"] in item.__code__.co_code[::2]:  # such a global may not exist yet
                for name in assigned_in(item.__code__, ("STORE_GLOBAL",)):
                    yield named(f"the global {name}", item.__globals__, name, dict.get, operator.setitem)
            for name, cell in zip(item.__code__.co_freevars, item.__closure__ or (), strict=True):
                yield named(f"the variable {name}", cell, name, _cell_value, _set_cell)
            yield None, None, [(f"a default argument of {item.__name__}", (item.__defaults__, item.__kwdefaults__))]
        yield None, None, [(label, getattr(item, "__wrapped__", None))]
    elif isinstance(item, type):
        for name in [*vars(item)] if _is_own(item.__module__, homes) else ():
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
        or _is_own(type(item).__module__, homes)
        or type(item) is types.SimpleNamespace
    ):
        inner = [(f"{label}.{key}" if isinstance(key, str) else label, value) for key, value in mutable.items(item)]
        store = mutable.store_of(item)
        label = f"an attribute of {label}" if isinstance(item, nn.Module) else label
        yield id(store), None if store is None else _of_store(label, store, attribute), inner


def _of_store(label: str, store: Any, attribute: bool) -> Variable:
    if not isinstance(store, dict):
        put = functools.partial(mutable.assign, store)
        return Variable(label, id(store), lambda: list(store), put, attribute, store=store)

    def read() -> list[Any]:
        return [part for pair in dict.items(store) if pair[0] not in mutable.INTERCEPTIONS for part in pair]

    def write(flat: list[Any]) -> None:
        kept = {key: store[key] for key in mutable.INTERCEPTIONS if key in store}
        mutable.assign(store, dict(zip(flat[::2], flat[1::2], strict=True)) | kept)

    return Variable(label, id(store), read, write, attribute, store=store)


def _set_cell(cell: Any, name: str, value: Any) -> None:
    cell.cell_contents = value


def _cell_value(cell: Any, name: str, default: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return default


def _is_own(module: str | None, homes: Iterable[str]) -> bool:
    """The user's code, or that which defines the model. Other libraries' state is their own affair."""
    return module is not None and not module.startswith("stagewise.") and (module in homes or not is_library(module))
