"""Activation offloading: keep the tensors that one forward saves for its backward in host memory.

The copies, into pinned memory and back, run on a CUDA stream of their own. So neither the host nor the computation
waits for them, unless backward needs a tensor before it is back. On a CPU the same steps are taken, and gain nothing.
"""

import contextlib
import functools
import weakref
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stagewise import private
from stagewise.runtime.autograd.boundary import storage_of

SMALLEST = 2**16  # bytes; offloading a smaller tensor costs more than it frees


class _StorageCopy:
    """An offloaded storage. The whole storage is copied, since autograd may save several views of it."""

    def __init__(self, storage: torch.UntypedStorage, version: int) -> None:
        self.source, self.version = weakref.ref(storage), version
        flat = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        self.data = _copy_async(flat, torch.empty(len(flat), dtype=torch.uint8, device="cpu", pin_memory=flat.is_cuda))
        self.arrival: Any = None
        """The CUDA event that marks the end of the copy back to the device."""
        self.on_host = True

    def fetch(self, device: torch.device) -> None:
        """Start the copy back to the device, unless it has started already."""
        if self.on_host:
            self.data, self.on_host = _copy_async(self.data, torch.empty_like(self.data, device=device)), False
            self.arrival = _copy_stream(device).record_event() if device.type == "cuda" else None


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

    def saving(self) -> contextlib.AbstractContextManager[Any]:
        """Return the context in which the forward must run."""
        return torch.autograd.graph.saved_tensors_hooks(self.pack, self.unpack)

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
                copy = self._copies[id(storage)] = _StorageCopy(storage, version)
            alias.data = tensor.new_empty(0)
            return _Saved(copy, alias, version, (tensor.storage_offset(), tensor.shape, tensor.stride()))

    def unpack(self, saved: _Saved) -> Tensor:
        if private.version(saved.tensor) != saved.version:  # with hooks, autograd does not check that itself
            raise RuntimeError("A tensor that backward needs has been modified by an in-place operation.")
        if saved.copy is None:
            return saved.tensor
        saved.copy.fetch(self._device)
        if saved.copy.arrival:
            torch.cuda.current_stream(self._device).wait_event(saved.copy.arrival)
        return saved.tensor.new_empty(0).set_(saved.copy.data.untyped_storage(), *saved.view)


def _copy_async(source: Tensor, target: Tensor) -> Tensor:
    """Copy `source` to `target` on the copy stream, after the work that is already queued, and return `target`."""
    on_gpu = source if source.is_cuda else target
    if not on_gpu.is_cuda:
        return target.copy_(source)
    stream = _copy_stream(on_gpu.device)
    stream.wait_stream(torch.cuda.current_stream(on_gpu.device))
    with torch.cuda.stream(stream):
        target.copy_(source, non_blocking=True)
    on_gpu.record_stream(stream)
    return target


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
