"""Address a value by the way that leads to it from the model or the loss, which is the same in every copy.

A holder is anything with named parts: a module, a plain object, a container, a class, or a function with the globals
and closure variables that it uses. A path is a root's key, followed by the key of a part in each holder.
"""

import collections
import contextlib
import enum
import functools
import itertools
import numbers
import operator
import types
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from stagewise import private
from stagewise.model import code
from stagewise.model.front import Front, Lazy
from stagewise.options import Options
from stagewise.values import mutable

Path = tuple[Any, ...]

ATOMS = (types.NoneType, str, bytes, numbers.Number, np.generic, enum.Enum, torch.dtype, torch.device, range)
COLLECTIONS = (list, set, collections.deque)
"""The containers that change as a whole, and not key by key."""
ARRAYS = (Tensor, np.ndarray)

_BREADTH = 2000  # the items of a larger container, such as a vocabulary, are not looked at
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training", private.BACKWARD_HOOK_KIND}
_OF_FUNCTIONS = ("__dict__", "__defaults__", "__kwdefaults__", "__code__")
_WRAPPERS = {
    types.MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
}


class Root(NamedTuple):
    kind: str
    """It is "module" for one of the model's, "layer" for a function among the layers, and "option" for a loss."""
    name: str


class Hook(NamedTuple):
    """The key of a hook among a module's parts."""

    table: int
    number: int


class Bound(NamedTuple):
    """Stands for a method of one of the model's modules."""

    root: Root
    function: Any


class Deleted:
    """Stands for the value of a part that is gone."""


def roots(front: Front, options: Options) -> dict[Root, Any]:
    """Return the model's modules, its layers that are functions, and the functions that compute the loss."""
    found: dict[Root, Any] = {Root("module", name): module for name, module in front.root.named_modules()}
    for name, layer in front.layers().items():
        if not isinstance(layer, nn.Module | Lazy):
            found[Root("layer", name)] = layer
    return found | {Root("option", name): getattr(options, name) for name in ("loss_fn", "loss_weight")}


def parts(holder: Any) -> Mapping[Any, Any] | None:
    """Return a holder's parts by their keys, or None if the value is not a holder."""
    if isinstance(holder, nn.Module):
        return _parts_of_module(holder)
    if isinstance(holder, (dict, tuple, *COLLECTIONS)):
        if len(holder) > _BREADTH:
            return {"length": len(holder)}
        if not isinstance(holder, dict):
            return dict(enumerate(holder))
        attributes = getattr(holder, "__dict__", None)  # a subclass may keep each item as an attribute too
        return {**holder, "__dict__": attributes} if attributes and attributes is not holder else holder
    if isinstance(holder, types.FunctionType):
        if _package(holder) == "stagewise":
            return None
        return code.variables_of(holder) | {name: getattr(holder, name) for name in _OF_FUNCTIONS}
    if type(holder) in _WRAPPERS:
        return {name: getattr(holder, name) for name in _WRAPPERS[type(holder)]}
    if isinstance(holder, type | types.ModuleType):
        return _parts_of_namespace(holder)
    if _package(type(holder)) in ("torch", "stagewise", "numpy") or isinstance(holder, (*ATOMS, *ARRAYS)):
        return None
    if (attributes := mutable.store_of(holder)) is None and not code.is_library(type(holder).__module__):
        attributes = {name: getattr(holder, name, None) for name in getattr(holder, "__slots__", ())}
    return None if attributes is None else {**attributes, "__class__": type(holder)}


def glance(holder: Any) -> list[Any]:
    """Return something that differs whenever a part has been replaced. For a module, it runs no loop in Python."""
    if isinstance(holder, nn.Module):
        attributes = vars(holder)
        tables = map(dict.values, _tables(attributes))
        return list(map(id, itertools.chain(attributes.values(), *tables)))
    if isinstance(holder, (dict, *COLLECTIONS)):
        if len(holder) > _BREADTH:
            return [len(holder)]
        values: Iterable[Any] = holder.values() if isinstance(holder, dict) else ()
        return list(map(id, itertools.chain(holder, values)))
    return list(map(id, (parts(holder) or {}).values()))


def is_oversized(holder: Any) -> bool:
    return isinstance(holder, (dict, *COLLECTIONS)) and len(holder) > _BREADTH


def find(start: Mapping[Any, Any], path: Path) -> Any:
    """Return the value at a path, or `Deleted` if this copy has none."""
    value = start.get(path[0], Deleted)
    for key in path[1:]:
        value = (parts(value) or {}).get(key, Deleted)
    return value


def put(holder: Any, key: Any, value: Any) -> None:
    """Give a holder's part a new value, without running any `__setattr__`."""
    if isinstance(holder, types.FunctionType) and key in holder.__code__.co_freevars:
        cells: Any = holder.__closure__
        if value is not Deleted:
            cells[holder.__code__.co_freevars.index(key)].cell_contents = value
        return
    has_table = isinstance(holder, dict) or (hasattr(holder, "__dict__") and not isinstance(holder, type))
    if not has_table or key in (*_OF_FUNCTIONS, "__class__"):
        if value is not Deleted:
            setattr(holder, key, value)
        return
    table, key = _table_of(holder, key)
    if value is Deleted:
        table.pop(key, None)
    else:
        table[key] = value


def describe(path: Path) -> str:
    """Return the name by which the user knows a value."""
    root = path[0]
    name = {"module": f"model.{root.name}".rstrip("."), "layer": f"layer {root.name}"}.get(root.kind, root.name)
    for key in path[1:]:
        if isinstance(key, str) and not key.startswith("__"):
            name += f".{key}"
        elif not isinstance(key, str | Hook):
            name += f"[{key!r}]"
    return name


_tables = operator.itemgetter(*private.MODULE_TABLES)


def _package(value: Any) -> str:
    return str(value.__module__).partition(".")[0]


def _parts_of_module(module: nn.Module) -> dict[Any, Any]:
    if _package(type(module)) == "stagewise":  # an adapter's wrapper keeps its own state in step
        return {"training": module.training}
    found: dict[Any, Any] = {key: value for key, value in vars(module).items() if key not in _BOOKKEEPING}
    found |= private.parameter_table(module) | private.buffer_table(module) | private.child_table(module)
    for position, table in enumerate(private.hook_tables(module)):
        found |= {Hook(position, number): hook for number, hook in table.items()}
    return found | {"__class__": type(module)}


def _parts_of_namespace(holder: Any) -> dict[str, Any] | None:
    """Return what the user's own class or Python module defines. A library's state is its own affair."""
    if code.is_library(holder.__module__ if isinstance(holder, type) else holder.__name__):
        return None
    found = {key: value for key, value in vars(holder).items() if not key.startswith("__") or key == "__call__"}
    with contextlib.suppress(AttributeError):
        found["__bases__"] = holder.__bases__
    return found


def _table_of(holder: Any, key: Any) -> tuple[dict[Any, Any], Any]:
    if isinstance(holder, dict):
        return holder, key
    if isinstance(holder, types.FunctionType):
        return holder.__globals__, key
    if isinstance(key, Hook):
        return private.hook_tables(holder)[key.table], key.number
    if isinstance(holder, nn.Module):
        for table in (private.parameter_table(holder), private.buffer_table(holder), private.child_table(holder)):
            if key in table:
                return table, key
    return vars(holder), key
