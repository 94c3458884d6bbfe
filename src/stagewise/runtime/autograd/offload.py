"""Activation offloading: keep the tensors that one forward saves for its backward in host memory.

The copies, into pinned memory and back, run on a CUDA stream of their own. So neither the host nor the computation
waits for them, unless backward needs a tensor before it is back, or a forward's copies outlast the next action.
On a CPU the same steps are taken, and gain nothing.
"""

import contextlib
import weakref
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stagewise import private
from stagewise.runtime.autograd.boundary import storage_of
from stagewise.utils.accelerator import Copy, host_buffer

SMALLEST = 2**16  # bytes; offloading a smaller tensor costs more than it frees


class _StorageCopy:
    """An offloaded storage. The whole storage is copied, since autograd may save several views of it."""

    def __init__(self, storage: torch.UntypedStorage, version: int, departures: list[Copy]) -> None:
        self.source, self.version = weakref.ref(storage), version
        flat = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        departures.append(Copy(flat, host_buffer(len(flat), flat.device)))
        self._on_host: Tensor | None = departures[-1].target

    def fetch(self, device: torch.device) -> Copy:
        """Start the copy back to the device, unless it has started already, and return it."""
        if self._on_host is not None:
            self._arrival = Copy(self._on_host, torch.empty_like(self._on_host, device=device))
            self._on_host = None
        return self._arrival


class _Saved(NamedTuple):
    """What autograd keeps in place of a saved tensor."""

    copy: _StorageCopy | None
    """The offloaded storage, or None if the tensor stays where it is."""
    tensor: Tensor
    """An alias of the tensor, which shares its version counter. For an offloaded tensor, the alias has no data."""
    version: int
    view: tuple[Any, ...] = ()
    """The tensor's offset, shape and stride within the storage."""


class Offload:
    """Offloads one microbatch's saved tensors. `weights` has the `storage_of` each tensor that stays on the device."""

    def __init__(self, device: torch.device, weights: Collection[int]) -> None:
        self._device, self._weights = device, weights
        self._copies: weakref.WeakValueDictionary[int, _StorageCopy] = weakref.WeakValueDictionary()
        self._departures: list[Copy] = []

    def saving(self) -> contextlib.AbstractContextManager[Any]:
        """Return the context in which the forward must run."""
        return torch.autograd.graph.saved_tensors_hooks(self.pack, self.unpack)

    def take_departures(self) -> list[Copy]:
        """Return the forward's copies to the host. The device's memory is free once the caller drops them."""
        departures, self._departures = self._departures, []
        return departures

    def fetch(self) -> None:
        """Start copying all tensors back to the device, in the order in which backward needs them."""
        for copy in reversed(list(self._copies.values())):
            copy.fetch(self._device)

    def pack(self, tensor: Tensor) -> _Saved:
        with private.plain_tensors():
            alias, version, address = tensor.detach(), private.version(tensor), storage_of(tensor)
            must_stay = not address or address in self._weights or tensor.is_conj() or tensor.is_neg()
            if must_stay or tensor.device != self._device or tensor.nbytes < SMALLEST:
                return _Saved(None, alias, version)
            storage = tensor.untyped_storage()
            copy = self._copies.get(id(storage))
            if copy is None or copy.source() is not storage or copy.version != version:
                if copy is not None:  # `fetch` must still find the old copy, so it moves to a key that no storage has
                    self._copies[id(copy)] = copy
                copy = self._copies[id(storage)] = _StorageCopy(storage, version, self._departures)
            alias.data = tensor.new_empty(0)
            return _Saved(copy, alias, version, (tensor.storage_offset(), tensor.shape, tensor.stride()))

    def unpack(self, saved: _Saved) -> Tensor:
        if private.version(saved.tensor) != saved.version:  # with hooks, autograd does not check that itself
            raise RuntimeError("A tensor that backward needs has been modified by an in-place operation.")
        if saved.copy is None:
            return saved.tensor
        data = saved.copy.fetch(self._device).result()
        return saved.tensor.new_empty(0).set_(data.untyped_storage(), *saved.view)
