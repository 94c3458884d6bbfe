"""Count the bytes of the tensors that some code makes. Only CUDA's allocator keeps such a count itself."""

import weakref
from typing import Any

import torch
from torch import Tensor

from stagewise import private
from stagewise.values.nested import tensors_in


def storages_in(value: Any) -> dict[int, torch.UntypedStorage]:
    """Each once, by id."""
    with private.plain_tensors():
        found = [t.untyped_storage() for t in tensors_in(value) if t.layout == torch.strided and not t.is_nested]
    return {id(storage): storage for storage in found}


def bytes_in(value: Any) -> int:
    """What the tensors would take as dense copies."""
    with private.plain_tensors():
        return sum({id(t): t.numel() * t.element_size() for t in tensors_in(value)}.values())


class Meter(private.DispatchMode):
    """It sees what operations return, and not what a kernel uses within."""

    def __init__(self, device: torch.device | None = None) -> None:
        super().__init__()
        self._device = device
        self.live = self.peak = 0
        self._counted: dict[int, weakref.ref[Any]] = {}

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if isinstance(result, Tensor | tuple | list):
            given = storages_in((args, kwargs))
            made = storages_in(result).items()
            self.count({key: own for key, own in made if key not in given and self._device in (None, own.device)})
        return result

    def count(self, storages: dict[int, torch.UntypedStorage]) -> None:
        for key in storages.keys() - self._counted.keys():

            def free(_: object, key: int = key, size: int = storages[key].nbytes()) -> None:
                self.live -= size
                del self._counted[key]

            self._counted[key] = weakref.ref(storages[key], free)
            self.live += storages[key].nbytes()
        self.peak = max(self.peak, self.live)
