"""Absent tensors: the parameters and buffers that another rank holds.

Every rank has the whole tree of modules. Meta tensors would be the obvious filling, but they report the wrong device,
and some operations accept them silently. An absent tensor reports its true shape, dtype and device, takes no memory,
and raises when its data is used. It is filled and emptied in place, so that every reference to it, from a closure or an
optimizer, stays valid.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stagewise import private
from stagewise.errors import PipelineError
from stagewise.model import scope
from stagewise.values.nested import tensors_in

_PROPERTIES = ("shape", "dtype", "device", "ndim", "layout", "is_cuda", "is_cpu", "is_meta", "is_sparse", "is_nested")
_METHODS = ("size", "dim", "ndimension", "numel", "nelement", "element_size", "is_floating_point", "is_complex")
SHAPE_QUERIES = frozenset(
    [
        *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
        *(getattr(Tensor, name) for name in (*_METHODS, "get_device", "__len__", "__hash__")),
        torch.is_floating_point,
        torch.is_complex,
        torch.numel,
    ]
)
"""Operations that read no data, and give the same answer for a placeholder as for the real tensor."""

_SIZE_QUERIES = frozenset(
    [*(getattr(Tensor, name) for name in ("size", "numel", "nelement", "__len__")), torch.numel, Tensor.shape.__get__]  # type: ignore[attr-defined]
)

_BOOKKEEPING = frozenset(
    [
        *(getattr(Tensor, name).__get__ for name in ("requires_grad", "grad", "grad_fn", "is_leaf")),
        *(getattr(Tensor, name).__set__ for name in ("requires_grad", "grad")),
        Tensor.requires_grad_,
        *private.GRADIENT_HOOK_GETTERS,
    ]
)

_NAME = "_stagewise_absent"
"""The attribute that marks a tensor as absent, and holds its name."""
_LOWERED = "_stagewise_lowered"
_WHOLE_SHAPE = "_stagewise_whole_shape"
DATA_USED = "_stagewise_data_used"


class WatchedParameter(nn.Parameter):
    """A parameter that notes any use of its `.data`, through which a write would not change its version counter."""

    @property
    def data(self) -> Tensor:
        self.__dict__[DATA_USED] = True
        return Tensor.data.__get__(self)  # type: ignore[attr-defined]

    @data.setter
    def data(self, value: Tensor) -> None:
        self.__dict__[DATA_USED] = True
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]


PLAIN_CLASSES = (Tensor, nn.Parameter, WatchedParameter)
"""The classes of the tensors that have their own data, and leave every operation to torch."""


def placeholder(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str) -> Tensor:
    """Return a tensor of this shape that is backed by one element. A float is NaN, so that an unguarded use shows."""
    return torch.full((), math.nan if dtype.is_floating_point else 0, dtype=dtype, device=device).expand(shape)


def is_absent(tensor: Tensor) -> bool:
    """Return whether a tensor is guarded against the use of its data."""
    return _NAME in tensor.__dict__


def name_of(tensor: Tensor) -> str:
    """Return the name of an absent tensor."""
    return tensor.__dict__[_NAME]


def true_class(tensor: Tensor) -> type[Tensor]:
    """Return the class that a tensor has when it is neither guarded nor watched."""
    cls = type(tensor)
    return cls.__base__ if is_absent(tensor) or cls is WatchedParameter else cls  # type: ignore[return-value]


def attributes(tensor: Tensor) -> dict[str, Any]:
    """Return a tensor's Python attributes, without the mark of absence."""
    marks = _NAME, _LOWERED, _WHOLE_SHAPE, DATA_USED
    return {key: value for key, value in tensor.__dict__.items() if key not in marks}


def guard(tensor: Tensor, name: str, whole_shape: torch.Size | None = None) -> None:
    """Intercept every use of a tensor's data, but keep the data. A use calls the running scope's `supply(name)`.

    A tensor that is only a part reports the `whole_shape`, if that is given.
    """
    tensor.__class__ = _guarded(true_class(tensor))
    tensor.__dict__[_NAME] = name
    if whole_shape is not None:
        tensor.__dict__[_WHOLE_SHAPE] = whole_shape


def unguard(tensor: Tensor) -> None:
    """Undo `guard`."""
    tensor.__class__ = true_class(tensor)
    tensor.__dict__.pop(_NAME, None)
    tensor.__dict__.pop(_LOWERED, None)
    tensor.__dict__.pop(_WHOLE_SHAPE, None)


def fill(tensor: Tensor, data: Tensor) -> None:
    """Give an absent tensor its data, in place."""
    unguard(tensor)
    tensor.data = data


def lend_lowered(weight: Tensor, copy: Tensor) -> None:
    """Give an absent weight the 16-bit copy that autocast would make of it, until it is emptied.

    The copy serves a linear layer under autocast, and a cast to its dtype. Any other use finds the weight absent.
    """
    weight.__dict__[_LOWERED] = copy


def lowered(weight: Tensor) -> Tensor | None:
    return weight.__dict__.get(_LOWERED)


def empty(tensor: Tensor, name: str, device: torch.device) -> None:
    """Make a tensor absent, in place, and free its data and its gradient."""
    tensor.grad = None
    if tensor.layout == torch.strided:  # a sparse tensor cannot take dense data, and is small
        fill(tensor, placeholder(tensor.shape, tensor.dtype, device))
    guard(tensor, name)


@functools.cache
def _guarded(cls: type[Tensor]) -> type[Tensor]:
    """Return the subclass of `cls` that absent tensors have."""
    members = {"__torch_function__": classmethod(_intercept), "__repr__": _describe}
    return type(f"Absent{cls.__name__}", (cls,), members)


def _describe(tensor: Tensor) -> str:
    return f"<{tensor.__dict__[_NAME]} {list(tensor.shape)}, on another rank>"


def _intercept(cls: type, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """The `__torch_function__` of an absent tensor: have the scope supply the data, if the function needs it."""
    needed = [] if function in SHAPE_QUERIES or function in _BOOKKEEPING else tensors_in((args, kwargs))
    names = [tensor.__dict__[_NAME] for tensor in needed if is_absent(tensor)]
    if not names:
        if function in _SIZE_QUERIES and args and (whole_shape := args[0].__dict__.get(_WHOLE_SHAPE)):
            args = torch.empty(whole_shape, device="meta"), *args[1:]
        with private.plain_tensors():
            return function(*args, **(kwargs or {}))
    if (position := _position_of_lowered(function, args, kwargs)) is not None:
        copy = _Lower.apply(args[position])
        return copy if position == 0 else function(args[0], copy, *args[2:], **(kwargs or {}))
    if any(lowered(tensor) is not None for tensor in needed):
        raise scope.AbsentTensorUsed(next(tensor.__dict__[_NAME] for tensor in needed if lowered(tensor) is not None))
    if (current_scope := scope.current()) is None:
        raise PipelineError(f"{names[0]} is held by another rank, so its data cannot be used here.")
    for name in names:
        current_scope.supply(name)
    return function(*args, **(kwargs or {}))


def _position_of_lowered(function: Callable[..., Any], args: Any, kwargs: Any) -> int | None:
    """Return the position of the weight that this call would only cast to the dtype of its lent copy, if any."""
    if function is Tensor.to and len(args) == 2 and not kwargs and (copy := lowered(args[0])) is not None:
        return 0 if args[1] is copy.dtype else None
    if function is F.linear and len(args) > 1 and (copy := lowered(args[1])) is not None:
        device = copy.device.type
        return 1 if torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == copy.dtype else None
    return None


class _Lower(torch.autograd.Function):
    """Stands for the cast of an absent weight. Autograd casts the gradient back by itself."""

    @staticmethod
    def forward(context: Any, weight: Tensor) -> Tensor:
        return weight.__dict__[_LOWERED].detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return gradient
