"""A stage that the user has made, as one layer of a pipeline.

A pipeline shows each layer to the other ranks, and sets its mode. These programs expect neither: a stage's module
need not be picklable, runs in its own process only, and keeps the mode that it was given.
"""

from typing import Any, Self

import torch
from torch import Tensor, nn

from stagewise.compat.ambient import Drawing
from stagewise.compat.outline import outline


class Resident(Drawing):
    """Other ranks get a stand-in, which has the tensors and none of the code."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _StandIn, (), vars(outline(self))


def weighted(loss: Tensor, factor: int) -> Tensor:
    """A pipeline takes the mean of the losses, which their count turns into the sum. A double makes that exact."""
    return loss.reshape(()) if factor == 1 else loss.reshape(()).double() * factor


class _StandIn(nn.Module):
    def forward(self, *_: Any) -> Tensor:
        return torch.zeros(())
