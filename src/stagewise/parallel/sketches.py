"""Enough of a tensor to tell that another differs from it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from stagewise.values.nested import tensors_in


class Sketch(NamedTuple):
    shape: torch.Size
    values: Tensor
    """Some of them, on the CPU."""

    @classmethod
    def of(cls, tensor: Tensor, most: int = 509) -> "Sketch":
        return cls(tensor.shape, tensor.detach().reshape(-1)[:: tensor.numel() // most + 1].to("cpu", copy=True))

    @property
    def is_telling(self) -> bool:
        """Zeros and overflows are alike however wrongly they were computed."""
        return bool(self.values.any() and self.values.isfinite().all())

    def resembles(self, other: "Sketch", tolerance: float) -> bool:
        if self.shape != other.shape or not self.values.is_floating_point():
            return self.shape == other.shape
        x, y = (own.values.double().nan_to_num(0.0, 0.0, 0.0) for own in (self, other))
        return bool((x - y).norm() <= tolerance * x.norm())


def sketches(value: Any) -> list[Sketch]:
    return [Sketch.of(tensor, 4093) for tensor in tensors_in(value) if tensor.layout == torch.strided]
