"""Address a value by its path from the model or the loss. Unlike an id, a path is the same in every copy.

A holder is anything with named parts: a module, a plain object, a container, a class, or a function with the globals
and closure variables that it uses. A path is a `Root`, followed by the key of a part in each holder. For example,
`model.head.config.scale` has the path `(Root("module", "head"), "config", "scale")`.
"""

import collections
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
from stagewise.model.front import FrontEnd, Lazy
from stagewise.options import Options
from stagewise.private import bitsandbytes
from stagewise.values import mutable

Path = tuple[Any, ...]

ATOMS = (types.NoneType, str, bytes, numbers.Number, np.generic, enum.Enum, torch.dtype, torch.device, range)
"""The immutable types, which have no parts to watch."""
COLLECTIONS = (list, set, collections.deque)
"""The containers whose changes are reported as a whole, rather than key by key."""
ARRAYS = (Tensor, np.ndarray)

_MAX_ITEMS = 2000  # the items of a larger container, such as a vocabulary, are not watched
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training", private.BACKWARD_HOOK_KIND}
_module_tables = operator.itemgetter(*private.MODULE_TABLES)
_FUNCTION_ATTRIBUTES = ("__dict__", "__defaults__", "__kwdefaults__", "__code__")
_WRAPPERS = {
    types.MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
}


class Root(NamedTuple):
    """The start of a path."""

    kind: str
    """One of "module" (of the model), "layer" (a function among the layers) and "option" (`loss_fn`, `loss_weight`).

    A change to a parameter's `requires_grad` has the kind "requires_grad", with the parameter's name.
    """
    name: str


class Hook(NamedTuple):
    """The key of a hook among a module's parts: an index into `private.hook_tables`, and the hook's id there."""

    table: int
    number: int


class Bound(NamedTuple):
    """A bound method of one of the model's modules, in a form that a worker can bind to its copy of the module."""

    root: Root
    function: Any


class Deleted:
    """The class itself stands for the value of a part that does not exist."""


def roots(front: FrontEnd, options: Options) -> dict[Root, Any]:
    """Return the model's modules, its layers that are functions, and the functions that compute the loss."""
    by_root: dict[Root, Any] = {Root("module", name): module for name, module in front.root.named_modules()}
    for name, layer in front.layers().items():
        if not isinstance(layer, nn.Module | Lazy):
            by_root[Root("layer", name)] = layer
    return by_root | {Root("option", name): getattr(options, name) for name in ("loss_fn", "loss_weight")}


def parts(holder: Any) -> Mapping[Any, Any] | None:
    """Return a holder's parts by their keys, or None if the value is not a holder."""
    if isinstance(holder, nn.Module):
        return _parts_of_module(holder)
    if isinstance(holder, (dict, tuple, *COLLECTIONS)):
        if len(holder) > _MAX_ITEMS:
            return {"length": len(holder)}
        if not isinstance(holder, dict):
            return dict(enumerate(holder))
        attributes = getattr(holder, "__dict__", None)  # a subclass may keep each item as an attribute too
        return {**holder, "__dict__": attributes} if attributes and attributes is not holder else holder
    if isinstance(holder, types.FunctionType):
        if package_of(holder) == "stagewise":
            return None
        return code.variables_of(holder) | {name: getattr(holder, name) for name in _FUNCTION_ATTRIBUTES}
    if type(holder) in _WRAPPERS:
        return {name: getattr(holder, name) for name in _WRAPPERS[type(holder)]}
    if isinstance(holder, type | types.ModuleType):
        return _parts_of_namespace(holder)
    if package_of(type(holder)) in ("torch", "stagewise", "numpy") or isinstance(holder, (*ATOMS, *ARRAYS)):
        return None
    attributes = mutable.store_of(holder)
    if attributes is None and not code.is_library(type(holder).__module__):
        attributes = {name: getattr(holder, name, None) for name in getattr(holder, "__slots__", ())}
    return None if attributes is None else {**attributes, "__class__": type(holder)}


def fingerprint(holder: Any) -> list[Any]:
    """Return a list that changes whenever one of the holder's parts is replaced.

    This runs for every holder before every call, so for a module it avoids any loop in Python.
    """
    if isinstance(holder, nn.Module):
        attributes = vars(holder)
        tables = map(dict.values, _module_tables(attributes))
        return list(map(id, itertools.chain(attributes.values(), *tables)))
    if isinstance(holder, (dict, *COLLECTIONS)):
        if len(holder) > _MAX_ITEMS:
            return [len(holder)]
        values: Iterable[Any] = holder.values() if isinstance(holder, dict) else ()
        return list(map(id, itertools.chain(holder, values)))
    return list(map(id, (parts(holder) or {}).values()))


def is_oversized(holder: Any) -> bool:
    """Return whether the holder is a mutable container so large that only its length is watched."""
    return isinstance(holder, (dict, *COLLECTIONS)) and len(holder) > _MAX_ITEMS


def find(start: Mapping[Any, Any], path: Path) -> Any:
    """Return the value at a path, or `Deleted` if this copy has none. `start` is the result of `roots`."""
    value = start.get(path[0], Deleted)
    for key in path[1:]:
        value = (parts(value) or {}).get(key, Deleted)
    return value


def put(holder: Any, key: Any, value: Any) -> None:
    """Set or delete a holder's part. Where the holder keeps it in a dict, write there and bypass `__setattr__`."""
    if isinstance(holder, types.FunctionType) and key in holder.__code__.co_freevars:
        cells: Any = holder.__closure__
        if value is not Deleted:
            cells[holder.__code__.co_freevars.index(key)].cell_contents = value
        return
    has_table = isinstance(holder, dict) or (hasattr(holder, "__dict__") and not isinstance(holder, type))
    if not has_table or key in (*_FUNCTION_ATTRIBUTES, "__class__"):
        if value is not Deleted:
            setattr(holder, key, value)
        return
    table, key = _table_of(holder, key)
    if value is Deleted:
        table.pop(key, None)
    else:
        table[key] = value


def describe(path: Path) -> str:
    """Return a path as the user would write it, for a warning."""
    root = path[0]
    name = {"module": f"model.{root.name}".rstrip("."), "layer": f"layer {root.name}"}.get(root.kind, root.name)
    for key in path[1:]:
        if isinstance(key, str) and not key.startswith("__"):
            name += f".{key}"
        elif not isinstance(key, str | Hook):
            name += f"[{key!r}]"
    return name


def package_of(value: Any) -> str:
    """Return the top-level package in which a class or function is defined."""
    return str(value.__module__).partition(".")[0]


def _parts_of_module(module: nn.Module) -> dict[Any, Any]:
    if package_of(type(module)) == "stagewise":  # an adapter's wrapper synchronizes its other state itself
        return {"training": module.training}
    by_key: dict[Any, Any] = {key: value for key, value in vars(module).items() if key not in _BOOKKEEPING}
    if bitsandbytes.is_layer(module):
        by_key = {key: value for key, value in by_key.items() if key not in bitsandbytes.LAYER_STATE}
    by_key |= private.parameter_table(module) | private.buffer_table(module) | private.child_table(module)
    for position, table in enumerate(private.hook_tables(module)):
        by_key |= {Hook(position, number): hook for number, hook in table.items()}
    return by_key | {"__class__": type(module)}


def _parts_of_namespace(holder: Any) -> dict[str, Any] | None:
    """Return what the user's class or Python module defines. Return None for a library's, which is not watched."""
    if code.is_library(holder.__module__ if isinstance(holder, type) else holder.__name__):
        return None
    by_key = {key: value for key, value in vars(holder).items() if not key.startswith("__") or key == "__call__"}
    if isinstance(holder, type):
        by_key["__bases__"] = holder.__bases__
    return by_key


def _table_of(holder: Any, key: Any) -> tuple[dict[Any, Any], Any]:
    """Return the dict in which a holder stores a part, and the part's key in that dict."""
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
