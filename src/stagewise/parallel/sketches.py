"""Small samples of tensors, with which workers can compare their results without sending them whole."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from stagewise.values.nested import tensors_in


class Sketch(NamedTuple):
    """A tensor's shape, and an evenly spaced sample of its values on the CPU."""

    shape: torch.Size
    values: Tensor

    @classmethod
    def of(cls, tensor: Tensor, max_values: int = 509) -> "Sketch":
        return cls(tensor.shape, tensor.detach().reshape(-1)[:: tensor.numel() // max_values + 1].to("cpu", copy=True))

    @property
    def is_telling(self) -> bool:
        """Whether a match would prove anything. Zeros and overflows look alike however wrongly they were computed."""
        return bool(self.values.any() and self.values.isfinite().all())

    def resembles(self, other: "Sketch", tolerance: float) -> bool:
        """Return whether the shapes are equal, and floating-point values agree within a relative tolerance."""
        if self.shape != other.shape or not self.values.is_floating_point():
            return self.shape == other.shape
        x, y = (sketch.values.double().nan_to_num(0.0, 0.0, 0.0) for sketch in (self, other))
        return bool((x - y).norm() <= tolerance * x.norm())


def sketches(value: Any) -> list[Sketch]:
    """Return a sketch of each dense tensor in a nested value."""
    return [Sketch.of(tensor, 4093) for tensor in tensors_in(value) if tensor.layout == torch.strided]
