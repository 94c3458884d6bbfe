"""Count the bytes of the tensors that some code allocates, on any device. Only CUDA's allocator counts by itself."""

import weakref
from typing import Any

import torch
from torch import Tensor

from stagewise import private
from stagewise.values.nested import tensors_in


def storages_in(value: Any) -> dict[int, torch.UntypedStorage]:
    """Return the storages of the dense tensors in a nested value, by id."""
    with private.plain_tensors():
        storages = [t.untyped_storage() for t in tensors_in(value) if t.layout == torch.strided and not t.is_nested]
    return {id(storage): storage for storage in storages}


def bytes_in(value: Any, device: torch.device | None = None) -> int:
    """Return the bytes that dense copies of the tensors in a nested value would take, or of those on a device."""
    with private.plain_tensors():
        tensors = (tensor for tensor in tensors_in(value) if device is None or tensor.device.type == device.type)
        return sum({id(tensor): tensor.numel() * tensor.element_size() for tensor in tensors}.values())


class Meter(private.DispatchMode):
    """While entered, counts the `live` and `peak` bytes of new storages, on one device if that is given.

    It sees the results of operations, and not the workspace that a kernel uses internally.
    """

    def __init__(self, device: torch.device | None = None) -> None:
        super().__init__()
        self._device = device
        self.live = self.peak = 0
        self._counted: dict[int, weakref.ref[Any]] = {}

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if isinstance(result, Tensor | tuple | list):
            inputs = storages_in((args, kwargs))
            for key, storage in storages_in(result).items():
                if key not in inputs and key not in self._counted and self._device in (None, storage.device):
                    self._count(storage)
        return result

    def _count(self, storage: torch.UntypedStorage) -> None:
        """Count a storage as live until it is freed."""
        key, size = id(storage), storage.nbytes()

        def free(_: object) -> None:
            self.live -= size
            del self._counted[key]

        self._counted[key] = weakref.ref(storage, free)
        self.live += size
        self.peak = max(self.peak, self.live)
