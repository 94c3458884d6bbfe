"""What the model's outer code is handed, on a later stage, for a tensor that an earlier stage computed."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stagewise import private
from stagewise.errors import ConfigError
from stagewise.model.scope import Withheld
from stagewise.model.state.absent import SHAPE_QUERIES, placeholder
from stagewise.values.nested import tensors_in

QUERIES = SHAPE_QUERIES - {Tensor.layout.__get__, Tensor.is_sparse.__get__, Tensor.is_nested.__get__}  # type: ignore[attr-defined]
"""What a stand-in can answer by itself."""

_REORDERINGS = (Tensor.index_select, torch.index_select)


class StandIn(Tensor):
    """Has the shape, dtype and device, but no data. At the cut it becomes the real tensor, if that was sent."""

    place: str
    """Where a unit stored the tensor, if it was not the unit's result."""

    @classmethod
    def of(cls, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str, place: str) -> "StandIn":
        made: Any = _element(dtype, device).expand(shape).detach()
        made.__class__, made.place = cls, place
        return made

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
        raise _objection(used.place)


@functools.cache  # nothing is ever written to a stand-in
def _element(dtype: torch.dtype, device: torch.device | str) -> Tensor:
    return placeholder((), dtype, device)


def arm(withheld: list[StandIn], anchor: Tensor) -> None:
    """A custom function may send a gradient to a tensor whose data it never reads. Make that object too."""
    if withheld:
        _Trap.apply(anchor, withheld)


class _Trap(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, anchor: Tensor, withheld: list[StandIn]) -> tuple[Tensor, ...]:
        context.set_materialize_grads(False)
        context.places = [tensor.place for tensor in withheld]
        return tuple(withheld)

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> tuple[None, None]:
        for place, gradient in zip(context.places, gradients, strict=True):
            if gradient is not None:
                raise _objection(place)
        return None, None


def _objection(place: str) -> BaseException:
    if place:
        return Withheld(place)
    return ConfigError(
        "The model uses a tensor from an earlier stage that did not cross the cut. Its forward keeps the tensor "
        "where it cannot be followed, or runs differently in each process. Pass it as an argument or a result."
    )
