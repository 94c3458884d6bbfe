"""The hooks through which a stage gets weights that do not stay in place between a forward and its backward.

Autograd normally saves the weights that a forward has used, or views of them. That would keep alive a weight that
ZeRO-3 frees, or a version that weight stashing replaces. So a provider makes autograd save only which part of which
parameter was used, and backward reads that part from the data that the parameter has by then.
"""

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stagewise import private
from stagewise.plan.programs.collectives import Stages
from stagewise.runtime.autograd.boundary import storage_of
from stagewise.runtime.autograd.offload import Offload


class _SavedWeight(NamedTuple):
    """What autograd saves in place of a view of the parameter `name`."""

    name: str
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int
    """The distance in bytes from the parameter's first element to the view's."""
    dtype: torch.dtype
    conjugated: bool
    negated: bool
    replaced: list[Tensor]
    """The data that the view was of, if a forward has since assigned to the parameter's `.data`."""


class WeightProvider:
    """The hooks that a stage calls around its actions. This base class is for weights that stay in place."""

    moves_weights = False
    """Whether a parameter's data may be replaced during the pass, so that no 16-bit copy of it may be reused."""

    def __init__(self) -> None:
        self._moving: dict[int, str] = {}
        """The names of the parameters whose data may be replaced before backward, by `storage_of` or by `id`."""
        self._replaced: dict[str, list[Tensor]] = {}
        """For each parameter, the empty list that its saved views share as `replaced`."""

    def gather(self, stages: Stages) -> None:
        """Carry out a `Gather` instruction."""

    def await_weights(self, stage: int) -> None:
        """Wait for the weights of a stage that are being gathered, and put them in place."""

    def release(self, stages: Stages) -> None:
        """Carry out a `Release` instruction."""

    def gathered(self, stage: int) -> contextlib.AbstractContextManager[Any]:
        """Return a context in which a stage has its weights, between two programs. All replicas must enter it."""
        return contextlib.nullcontext()

    def stationary(self) -> set[int]:
        """Return the `storage_of` each gathered weight. Offloading must leave those alone."""
        return set()

    def saving(self, offload: Offload | None) -> contextlib.AbstractContextManager[Any]:
        """Return the context for a forward, which decides how autograd saves tensors for backward."""
        return offload.saving() if offload else contextlib.nullcontext()

    def leaving(self, value: Any) -> Any:
        """Return a forward's results in a form that stays valid when the weights move."""
        return value

    def _data(self, name: str) -> Tensor:
        """Return the data that a parameter in `_moving` has now."""
        raise NotImplementedError

    def _saving_by_name(self, offload: Offload | None) -> contextlib.AbstractContextManager[Any]:
        """Return saved-tensor hooks that save a moving weight as a `_SavedWeight`, and leave the rest to `offload`."""
        # No tensor is on the meta device, so that `Offload` copies nothing, but still detects changes in place.
        fallback = offload or Offload(torch.device("meta"), ())

        def pack(tensor: Tensor) -> Any:
            with private.plain_tensors():
                if name := self._moving.get(id(private.base(tensor))) or self._moving.get(storage_of(tensor)):
                    offset = _byte_offset(tensor) - _byte_offset(self._data(name))
                    view = tensor.shape, tensor.stride(), offset, tensor.dtype, tensor.is_conj(), tensor.is_neg()
                    # Plain autograd keeps a view's data, but follows a parameter that it has saved as itself.
                    replaced = [] if isinstance(tensor, nn.Parameter) else self._replaced.setdefault(name, [])
                    return _SavedWeight(name, *view, replaced)
            return fallback.pack(tensor)

        def unpack(saved: Any) -> Tensor:
            if not isinstance(saved, _SavedWeight):
                return fallback.unpack(saved)
            data = saved.replaced[0] if saved.replaced else self._data(saved.name)
            offset = (_byte_offset(data) + saved.offset) // saved.dtype.itemsize
            view = data.new_empty(0, dtype=saved.dtype).set_(data.untyped_storage(), offset, saved.shape, saved.stride)
            view = view.conj() if saved.conjugated else view
            return -view if saved.negated else view

        return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


def _byte_offset(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.itemsize
