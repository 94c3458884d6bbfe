"""Wrap a stage's module, which the program has built in one process, as one layer of an `sw.Pipeline`.

A pipeline pickles each layer for the other ranks, and sets its train or eval mode. Programs for the original libraries
expect neither: a stage's module need not be picklable, runs only in its process, and keeps the mode that it was given.
"""

import weakref
from collections.abc import Hashable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

import stagewise as sw


class Resident(nn.Module):
    """A layer whose `module` stays in this process. It pickles as a stand-in with the tensors and none of the code."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self._evaluations = 0

    def vary_draws(self) -> None:
        """Reseed torch's generators if gradients are disabled. Call this at the start of `forward`.

        A pipeline's RNG key advances only with training, but programs expect new random numbers in each evaluation.
        """
        if not torch.is_grad_enabled():
            self._evaluations += 1
            seed = torch.initial_seed() + self._evaluations
            torch.default_generator.manual_seed(seed)
            if torch.cuda.is_initialized():
                torch.cuda.manual_seed(seed)

    def train(self, mode: bool = True) -> Self:
        """Set the mode of this wrapper only, and leave `module` in the mode that the program gave it."""
        self.training = mode
        return self

    def ties(self) -> Mapping[Hashable, Tensor]:
        """Return this layer's copies of the weights that other stages use too, as `sw.Lazy` takes them."""
        raise NotImplementedError

    def __reduce__(self) -> tuple[Any, ...]:
        return _StandIn, (), vars(_outline(self))


def lazy(layer: Resident | None) -> sw.Lazy:
    """Present a layer that this process has built, or with None one that another process has, to a pipeline.

    The pipeline takes whatever a factory refers to as common to all processes, so a weak reference hides the layer.
    The caller keeps it alive until the pipeline has started.
    """
    factory: Any = nn.Identity if layer is None else weakref.ref(layer)
    return sw.Lazy(factory, ties=lambda built: built.ties())


def weighted(loss: Tensor, factor: int) -> Tensor:
    """Return `loss * factor` as a scalar, computed in float64 so that the scaling adds no rounding error.

    A pipeline averages the microbatches' losses, so their count as the factor gives their sum.
    """
    return loss.reshape(()) if factor == 1 else loss.reshape(()).double() * factor


class _StandIn(nn.Module):
    """What a `Resident` becomes when another process unpickles it."""

    def forward(self, *_: Any) -> Tensor:
        return torch.zeros(())


def _outline(module: nn.Module) -> nn.Module:
    """Return a tree of plain `nn.Module`s that has the parameters and buffers of `module` under the same names."""
    skeleton = nn.Module()
    for name, parameter in module.named_parameters(recurse=False):
        skeleton.register_parameter(name, parameter)
    for name, buffer in module.named_buffers(recurse=False):
        skeleton.register_buffer(name, buffer)
    for name, child in module.named_children():
        skeleton.add_module(name, _outline(child))
    return skeleton
