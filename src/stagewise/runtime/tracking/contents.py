"""Read and write what plain tensors and generators hold, as variables whose readings compare by identity."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stagewise import private
from stagewise.model import randomness
from stagewise.runtime.tracking.snapshot import same

_SMALL = 4096  # elements that are compared at each reading


def as_tensor(item: Tensor | np.ndarray) -> Tensor | None:
    """Return a tensor on the item's memory, or None if the item is a weight or its values cannot be followed."""
    if isinstance(item, np.ndarray):
        if item.dtype.kind not in "biufc" or not (item.flags.writeable and item.dtype.isnative):
            return None
        if isinstance(item, np.memmap) or any(stride < 0 for stride in item.strides):
            return None
        with _plainly(), contextlib.suppress(TypeError):  # torch lacks some dtypes
            return torch.from_numpy(item)
        return None
    if type(item) is not Tensor or item.layout != torch.strided or item.is_meta or item.is_nested:
        return None
    if item.requires_grad and item.is_leaf:
        return None
    # An expanded tensor cannot be written to.
    if any(size > 1 and not stride for size, stride in zip(item.shape, item.stride(), strict=True)):
        return None
    return item


class TensorContent:
    """A reading is a copy of the tensor, and stays the same copy for as long as the values do.

    Variables are read around every unit, which is too often to compare a large tensor. Its version counter and a
    sample stand for it, until `compare_in_full` finds that it is written to in another way, as through `.data`.
    """

    def __init__(self, tensor: Tensor, versioned: bool) -> None:
        self._tensor, self._versioned = tensor, versioned and not tensor.is_inference()
        self.is_large = tensor.numel() > _SMALL
        self._sampled = self.is_large
        self._copy: Tensor | None = None
        self._version = 0

    def read(self) -> list[Any]:
        with _plainly():
            version = private.version(self._tensor) if self._versioned else 0
            sampled = self._sampled and version == self._version
            if self._copy is None or not self._equals(self._copy, sampled):
                self._copy = self._tensor.detach().clone()
            self._version = version
        return [self._copy]

    def glance(self) -> list[Any]:
        """Read it in a real step. On a GPU that goes by the version alone, since a comparison would wait."""
        if self._copy is None or self._tensor.is_cpu:
            return self.read()
        if self._versioned and private.version(self._tensor) != self._version:
            return self.read()
        return [self._copy]

    def write(self, value: list[Any]) -> None:
        (copy,) = value
        self._copy = copy
        with _plainly(), torch.inference_mode(self._tensor.is_inference()):
            if copy.shape == self._tensor.shape:
                self._tensor.data.copy_(copy)
            else:
                self._tensor.data = copy.clone()

    def compare_in_full(self) -> None:
        """Stop relying on the version and the sample, if they have missed a change since the last reading."""
        with _plainly():
            if self._sampled and self._copy is not None and not self._equals(self._copy, sampled=False):
                self._sampled = False

    def _equals(self, copy: Tensor, sampled: bool) -> bool:
        tensor = self._tensor.detach()
        if not sampled or tensor.shape != copy.shape or not (tensor.is_contiguous() and copy.is_contiguous()):
            return same(tensor, copy)
        now, old = tensor.view(-1), copy.view(-1)
        step = len(now) // 251 + 1
        return same(now[:256], old[:256]) and same(now[::step], old[::step])


class GeneratorState:
    """A reading is the generator's state, and stays the same object for as long as nothing is drawn."""

    def __init__(self, generator: Any) -> None:
        self._generator, self._state = generator, b""

    def read(self) -> list[Any]:
        state = randomness.state_of(self._generator)
        if state != self._state:
            self._state = state
        return [self._state]

    def write(self, value: list[Any]) -> None:
        (self._state,) = value
        randomness.set_state(self._generator, self._state)


@contextlib.contextmanager
def _plainly() -> Iterator[None]:
    """Readings are taken in the middle of a forward, and whatever watches that must not see them."""
    with private.plain_tensors(), private.no_dispatch_modes():
        yield
