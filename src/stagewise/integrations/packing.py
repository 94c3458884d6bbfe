"""Carry a trainer's values to the workers and back, and merge what a step has changed into the originals."""

import collections
import functools
import io
import pickle
from collections.abc import Mapping
from typing import Any, NamedTuple

import cloudpickle
import torch
from cloudpickle import dumps as pickled
from torch import Tensor, nn

from stagewise.errors import ConfigError


class Packed(NamedTuple):
    """A pickle, and copies of the tensors that were taken out of it."""

    data: bytes
    tensors: list[Tensor]

    @property
    def size(self) -> int:
        return len(self.data) + sum(tensor.numel() * tensor.element_size() for tensor in self.tensors)

    def equals(self, other: "Packed") -> bool:
        return self.data == other.data and all(map(_equal_tensors, self.tensors, other.tensors))


class Codec:
    """Packs and unpacks on one side, where the trainer is `host`, the model is `model` and tensors are on `device`.

    The host, and the model's modules and parameters, are not copied, but become the other side's own.
    """

    def __init__(self, host: Any, model: nn.Module, device: torch.device) -> None:
        self._host, self._model, self._device = host, model, device

    def pack(self, value: Any, attributes: Mapping[str, Any] | None = None) -> Packed:
        """Pack a value. A module within the host's `attributes`, such as a metric, also becomes the other side's."""
        file = io.BytesIO()
        tensors: list[Tensor] = []
        positions: dict[int, int] = {}
        modules = {
            id(module): ("attribute", name, path)
            for name, attribute in (attributes or {}).items()
            if isinstance(attribute, nn.Module)
            for path, module in attribute.named_modules()
        }

        def reference(item: Any) -> Any:
            if item is self._host:
                return ("host",)
            if isinstance(item, torch.device):
                return ("device",) if item == self._device else None
            if isinstance(item, nn.Module | nn.Parameter) and (key := self._keys.get(id(item), modules.get(id(item)))):
                return key
            if not isinstance(item, Tensor):
                return None
            if id(item) not in positions:
                positions[id(item)] = len(tensors)
                tensors.append(item)
            return "tensor", positions[id(item)]

        pickler = cloudpickle.Pickler(file)
        pickler.persistent_id = reference
        pickler.dump(value)
        return Packed(file.getvalue(), [tensor.detach().clone() for tensor in tensors])

    def unpack(self, packed: Packed, copy: bool = True) -> Any:
        tensors = [tensor.to(self._device, copy=copy) for tensor in packed.tensors]

        def resolve(key: tuple[Any, ...]) -> Any:
            match key:
                case ("tensor", position):
                    return tensors[position]
                case ("module", name):
                    return self._model.get_submodule(name)
                case ("parameter", name):
                    return self._model.get_parameter(name)
                case ("attribute", name, path):
                    return getattr(self._host, name).get_submodule(path)
            return self._host if key == ("host",) else self._device

        unpickler = pickle.Unpickler(io.BytesIO(packed.data))
        unpickler.persistent_load = resolve  # type: ignore[method-assign]
        return unpickler.load()

    @functools.cached_property
    def _keys(self) -> dict[int, tuple[str, str]]:
        keys = {id(module): ("module", name) for name, module in self._model.named_modules()}
        return keys | {id(parameter): ("parameter", name) for name, parameter in self._model.named_parameters()}


def merged(name: str, base: Any, theirs: Any, ours: Any) -> Any:
    """Apply to `ours` the changes that have made `theirs` out of `base`, in place where possible, and return it.

    `base` is a copy of what `ours` was. The loop may have changed that too, as when both sides append to a list.
    """
    if _equal(base, theirs):
        return ours
    if all(isinstance(value, dict) for value in (base, theirs, ours)):
        for key in base.keys() - theirs.keys():
            ours.pop(key, None)
        for key, value in theirs.items():
            if key in ours and (key in base or isinstance(value, list)):
                ours[key] = merged(name, base.get(key, []), value, ours[key])
            elif key not in base or not _equal(base[key], value):
                ours[key] = value
        return ours
    is_sequence = all(isinstance(value, list | collections.deque) for value in (base, theirs, ours))
    if is_sequence and _equal(list(base), list(theirs)[: len(base)]):
        ours.extend(list(theirs)[len(base) :])
        return ours
    if _is_record(base) and type(base).__qualname__ == type(theirs).__qualname__ == type(ours).__qualname__:
        merged(name, _fields(base), _fields(theirs), vars(ours))
        return ours
    if not _equal(base, ours):
        raise ConfigError(
            f"Both the step and the code between two accumulation batches change {name}, but the pipeline runs all "
            "those steps together. Change it in only one of these places."
        )
    if isinstance(ours, nn.Parameter):
        ours.detach().copy_(theirs)
        return ours
    if isinstance(ours, set | list | collections.deque) and type(ours) is type(theirs):
        ours.clear()
        (ours.update if isinstance(ours, set) else ours.extend)(theirs)
        return ours
    return theirs


def _is_record(value: Any) -> bool:
    """Return whether the value is an object whose state is in its attributes."""
    if isinstance(value, nn.Module):
        return True
    return hasattr(value, "__dict__") and not callable(value) and not isinstance(value, Tensor | dict | list)


def _fields(record: Any) -> dict[str, Any]:
    """Return an object's attributes, without the methods that it has bound to itself, as a metric does."""
    return {key: value for key, value in vars(record).items() if isinstance(value, nn.Module) or not callable(value)}


def _equal(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return _equal_tensors(first, second)
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_equal(value, second[key]) for key, value in first.items())
    if isinstance(first, list | tuple | collections.deque) and type(first) is type(second):
        return len(first) == len(second) and all(map(_equal, first, second))
    if _is_record(first) and _is_record(second):
        return _equal(_fields(first), _fields(second))
    return type(first).__qualname__ == type(second).__qualname__ and pickled(first) == pickled(second)


def _equal_tensors(first: Tensor, second: Tensor) -> bool:
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    return bool(torch.isclose(first, second.to(first.device), rtol=0, atol=0, equal_nan=True).all())
