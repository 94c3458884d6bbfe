"""Keep what one forward saves for its backward in host memory.

The copies run on a stream of their own, into pinned memory and back, so neither the host nor the work waits
for them, unless backward comes before its tensors do. On a CPU the same steps are taken, and gain nothing.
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

SMALLEST = 2**16  # bytes; a smaller copy costs more than it frees


class _Copy:
    """Of a whole storage, since several views of one may be saved."""

    def __init__(self, storage: torch.UntypedStorage, version: int) -> None:
        self.source, self.version = weakref.ref(storage), version
        whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        self.data = _moved(whole, torch.empty(len(whole), dtype=torch.uint8, device="cpu", pin_memory=whole.is_cuda))
        self.arrival: Any = None
        self.away = True

    def fetch(self, device: torch.device) -> None:
        if self.away:
            self.data, self.away = _moved(self.data, torch.empty_like(self.data, device=device)), False
            self.arrival = _stream(device).record_event() if device.type == "cuda" else None


class _Saved(NamedTuple):
    copy: _Copy | None
    """None if the tensor stays where it is."""
    tensor: Tensor
    """For a copied one, an alias without data, which still counts the changes in place."""
    version: int
    view: tuple[Any, ...] = ()


class Offload:
    """`weights` are the storages that stay on the device anyway."""

    def __init__(self, device: torch.device, weights: Collection[int]) -> None:
        self._device, self._weights = device, weights
        self._copies: weakref.WeakValueDictionary[int, _Copy] = weakref.WeakValueDictionary()

    def saving(self) -> contextlib.AbstractContextManager[Any]:
        return torch.autograd.graph.saved_tensors_hooks(self.pack, self.unpack)

    def fetch(self) -> None:
        """Begin to bring all back, what backward needs first going first."""
        for copy in reversed(list(self._copies.values())):
            copy.fetch(self._device)

    def pack(self, tensor: Tensor) -> _Saved:
        with private.plain_tensors():
            alias, version, address = tensor.detach(), private.version(tensor), storage_of(tensor)
            special = not address or address in self._weights or tensor.is_conj() or tensor.is_neg()
            if special or tensor.device != self._device or tensor.nbytes < SMALLEST:
                return _Saved(None, alias, version)
            storage, copy = tensor.untyped_storage(), self._copies.get(id(tensor.untyped_storage()))
            if copy is None or copy.source() is not storage or copy.version != version:
                if copy is not None:  # it is still needed, under a key that no storage has
                    self._copies[id(copy)] = copy
                copy = self._copies[id(storage)] = _Copy(storage, version)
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


def _moved(source: Tensor, target: Tensor) -> Tensor:
    on_gpu = source if source.is_cuda else target
    if not on_gpu.is_cuda:
        return target.copy_(source)
    stream = _stream(on_gpu.device)
    stream.wait_stream(torch.cuda.current_stream(on_gpu.device))
    with torch.cuda.stream(stream):
        target.copy_(source, non_blocking=True)
    on_gpu.record_stream(stream)
    return target


@functools.cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
