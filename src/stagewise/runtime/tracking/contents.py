"""Read and write the contents of tensors and generators, for `variables.Variable`.

A reading stays the same object for as long as the content is unchanged, so that readings can be compared by identity.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stagewise import private
from stagewise.model import randomness
from stagewise.runtime.tracking.snapshot import is_writable, same

_MAX_COMPARED = 4096  # elements; a larger tensor is only sampled at each reading


def as_tensor(item: Tensor | np.ndarray) -> Tensor | None:
    """Return a tensor that shares the item's memory, or None if the item is a weight or cannot be read and restored."""
    if isinstance(item, np.ndarray):
        if item.dtype.kind not in "biufc" or not (item.flags.writeable and item.dtype.isnative):
            return None
        if isinstance(item, np.memmap) or any(stride < 0 for stride in item.strides):
            return None
        with _unobserved(), contextlib.suppress(TypeError):  # torch lacks some dtypes
            return torch.from_numpy(item)
        return None
    if type(item) is not Tensor or item.is_meta or item.is_nested or not is_writable(item):
        return None
    return None if item.requires_grad and item.is_leaf else item


class TensorContent:
    """Follows a tensor's values. A reading is a copy of the tensor, which is made anew only when the values change.

    Variables are read around every unit, which is too often to compare a large tensor in full. Only its version
    counter and a sample are compared, until `compare_in_full` finds a write that they missed, as through `.data`.
    Pass `versioned=False` if writes bypass the counter anyway, as for a NumPy array.
    """

    def __init__(self, tensor: Tensor, versioned: bool) -> None:
        self.tensor, self._versioned = tensor, versioned and not tensor.is_inference()
        self.is_large = tensor.numel() > _MAX_COMPARED
        self._sampled = self.is_large
        self._copy: Tensor | None = None
        self._version = 0

    def read(self) -> list[Any]:
        with _unobserved():
            version = private.version(self.tensor) if self._versioned else 0
            sampled = self._sampled and version == self._version
            if self._copy is None or not self._equals(self._copy, sampled):
                self._copy = self.tensor.detach().clone()
            self._version = version
        return [self._copy]

    def glance(self) -> list[Any]:
        """Like `read`, but for a real step: a GPU tensor is judged by its version, as comparing would synchronize."""
        if (
            self._copy is None
            or self.tensor.is_cpu
            or (self._versioned and private.version(self.tensor) != self._version)
        ):
            return self.read()
        return [self._copy]

    def write(self, value: list[Any]) -> None:
        (copy,) = value
        self._copy = copy
        with _unobserved(), torch.inference_mode(self.tensor.is_inference()):
            if copy.shape == self.tensor.shape:
                self.tensor.data.copy_(copy)
            else:
                self.tensor.data = copy.clone()

    def compare_in_full(self) -> None:
        """Stop relying on the version and the sample, if they have missed a change since the last reading."""
        with _unobserved():
            if self._sampled and self._copy is not None and not self._equals(self._copy, sampled=False):
                self._sampled = False

    def _equals(self, copy: Tensor, sampled: bool) -> bool:
        tensor = self.tensor.detach()
        if not sampled or tensor.shape != copy.shape or not (tensor.is_contiguous() and copy.is_contiguous()):
            return same(tensor, copy)
        current, previous = tensor.view(-1), copy.view(-1)
        step = len(current) // 251 + 1
        return same(current[:256], previous[:256]) and same(current[::step], previous[::step])


class GeneratorState:
    """Follows a generator. A reading is its state, which stays the same object for as long as nothing is drawn."""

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
def _unobserved() -> Iterator[None]:
    """Hide operations from torch function and dispatch modes, since readings are taken within a watched forward."""
    with private.plain_tensors(), private.no_dispatch_modes():
        yield
