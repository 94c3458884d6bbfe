"""For weights that do not stay in place between a forward and its backward.

Autograd keeps the weights that a forward used, or views of them. Here it keeps only which part of which
parameter that was, and backward reads it from whatever that parameter has by then.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stagewise import private
from stagewise.model.randomness import RngKey
from stagewise.model.scope import Scope
from stagewise.runtime.autograd.boundary import storage_of
from stagewise.runtime.autograd.offload import Offload


class _View(NamedTuple):
    name: str
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int
    """In bytes."""
    dtype: torch.dtype
    conjugated: bool
    negated: bool


class WeightProvider:
    """This one does nothing."""

    moves_weights = False

    def __init__(self) -> None:
        self._changing: dict[int, str] = {}
        """The parameters that may have other data by backward, by their present storage or their own id."""

    def scope(self, rng_key: RngKey, returns_output: bool) -> Scope:
        return Scope(rng_key, returns_output)

    def saving(self, offload: Offload | None) -> contextlib.AbstractContextManager[Any]:
        """Around a forward."""
        return offload.saving() if offload else contextlib.nullcontext()

    @contextlib.contextmanager
    def in_backward(self, rng_key: RngKey) -> Iterator[None]:
        yield

    def leaving(self, value: Any) -> Any:
        """What a forward hands on."""
        return value

    def added(self, parameter: Tensor) -> None:
        """The parameter's gradient has grown."""

    def settle(self) -> None:
        """After every action, whether it ran or not."""

    def _data(self, name: str) -> Tensor:
        raise NotImplementedError

    def _saving_views(self, offload: Offload | None) -> contextlib.AbstractContextManager[Any]:
        others = offload or Offload(torch.device("meta"), ())  # which leaves all where it is

        def pack(tensor: Tensor) -> Any:
            with private.plain_tensors():
                if name := self._changing.get(id(private.base(tensor))) or self._changing.get(storage_of(tensor)):
                    offset = _start(tensor) - _start(self._data(name))
                    kind = tensor.dtype, tensor.is_conj(), tensor.is_neg()
                    return _View(name, tensor.shape, tensor.stride(), offset, *kind)
            return others.pack(tensor)

        def unpack(saved: Any) -> Tensor:
            if not isinstance(saved, _View):
                return others.unpack(saved)
            data = self._data(saved.name)
            offset = (_start(data) + saved.offset) // saved.dtype.itemsize
            view = data.new_empty(0, dtype=saved.dtype).set_(data.untyped_storage(), offset, saved.shape, saved.stride)
            view = view.conj() if saved.conjugated else view
            return -view if saved.negated else view

        return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


def _start(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.itemsize
