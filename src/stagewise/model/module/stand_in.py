"""The stand-in that the outer code gets, on a later stage, in place of a tensor that an earlier stage computed."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stagewise import private
from stagewise.errors import ConfigError
from stagewise.model.scope import UnsentTensorUsed
from stagewise.model.state.absent import SHAPE_QUERIES, placeholder
from stagewise.values.nested import tensors_in

QUERIES = SHAPE_QUERIES - {Tensor.layout.__get__, Tensor.is_sparse.__get__, Tensor.is_nested.__get__}  # type: ignore[attr-defined]
"""The queries that a stand-in can answer without the real tensor."""

_REORDERINGS = (Tensor.index_select, torch.index_select)


class StandIn(Tensor):
    """A tensor with the right shape, dtype and device, but no data. Any use of its data raises.

    At the cut, a stand-in becomes the real tensor, if that was sent.
    """

    place: str
    """The attribute or key in which a unit stored the tensor. It is empty for a unit's result."""

    @classmethod
    def of(cls, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str, place: str) -> "StandIn":
        stand_in: Any = _placeholder(shape, dtype, device).detach()
        stand_in.__class__, stand_in.place = cls, place
        return stand_in

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<a tensor of shape {list(self.shape)} that an earlier stage computed>"

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in QUERIES:
            with private.plain_tensors():
                return function(*args, **(kwargs or {}))
        used = next(tensor for tensor in tensors_in((args, kwargs)) if isinstance(tensor, StandIn))
        if function in _REORDERINGS and len(args) == 3 and args[0] is used and used.place:
            # Beam search reorders every stage's cache, and only this stage's own part matters.
            shape = list(used.shape)
            shape[args[1]] = args[2].numel()
            return cls.of(tuple(shape), used.dtype, used.device, used.place)
        raise _error_for(used.place)


@functools.lru_cache(256)
def _placeholder(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str) -> Tensor:
    return _element(dtype, device).expand(shape)


@functools.cache  # nothing is ever written to a stand-in
def _element(dtype: torch.dtype, device: torch.device | str) -> Tensor:
    return placeholder((), dtype, device)


class GradientTrap(torch.autograd.Function):
    """Makes backward raise if a gradient reaches one of these stand-ins, whose tensors were not sent.

    A custom autograd function can send a gradient to a tensor without ever reading its data.
    """

    @staticmethod
    def forward(context: Any, anchor: Tensor, withheld: list[StandIn]) -> tuple[Tensor, ...]:
        context.set_materialize_grads(False)
        context.places = [tensor.place for tensor in withheld]
        return tuple(withheld)

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> tuple[None, None]:
        for place, gradient in zip(context.places, gradients, strict=True):
            if gradient is not None:
                raise _error_for(place)
        return None, None


def _error_for(place: str) -> BaseException:
    """Return the error for a stand-in's use. After `UnsentTensorUsed`, the step runs again with the tensor sent."""
    if place:
        return UnsentTensorUsed(place)
    return ConfigError(
        "The model uses a tensor from an earlier stage that did not cross the cut. Its forward keeps the tensor "
        "where it cannot be followed, or runs differently in each process. Pass it as an argument or a result."
    )
