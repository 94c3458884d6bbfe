"""Parameters and buffers that another rank holds.

Every rank has the whole tree of modules. Meta tensors would be the obvious filling, but they report the
wrong device, and some operations accept them silently. An absent tensor tells its true shape, dtype and
device, takes no memory, and objects when its data is used. It is filled and emptied in place, so that
every reference to it, from a closure or an optimizer, stays good.
"""

import ctypes
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stagewise import private
from stagewise.errors import PipelineError
from stagewise.model import scope
from stagewise.values.nested import tensors_in

_PROPERTIES = ("shape", "dtype", "device", "ndim", "layout", "is_cuda", "is_cpu", "is_meta", "is_sparse", "is_nested")
_METHODS = ("size", "dim", "ndimension", "numel", "nelement", "element_size", "is_floating_point", "is_complex")
SHAPE_QUERIES = frozenset(
    [
        *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
        *(getattr(Tensor, name) for name in (*_METHODS, "__len__", "__hash__")),
        torch.is_floating_point,
        torch.is_complex,
        torch.numel,
    ]
)
"""Operations that read no data, and give the same answer for a placeholder as for the real tensor."""

_BOOKKEEPING = frozenset(
    [
        *(getattr(Tensor, name).__get__ for name in ("requires_grad", "grad", "grad_fn", "is_leaf")),
        *(getattr(Tensor, name).__set__ for name in ("requires_grad", "grad")),
        Tensor.requires_grad_,
    ]
)

_NAME = "_stagewise_absent"


def placeholder(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str) -> Tensor:
    """A tensor of that shape on one element. NaN makes any use that slips past the guards loud."""
    return torch.full((), math.nan if dtype.is_floating_point else 0, dtype=dtype, device=device).expand(shape)


def is_absent(tensor: Tensor) -> bool:
    return _NAME in tensor.__dict__


def true_class(tensor: Tensor) -> type[Tensor]:
    return type(tensor).__base__ if is_absent(tensor) else type(tensor)  # type: ignore[return-value]


def attributes(tensor: Tensor) -> dict[str, Any]:
    return {key: value for key, value in tensor.__dict__.items() if key != _NAME}


def guard(tensor: Tensor, name: str) -> None:
    """Object to any use of the tensor's data, but keep it."""
    tensor.__class__ = _guarded(true_class(tensor))
    tensor.__dict__[_NAME] = name


def unguard(tensor: Tensor) -> None:
    tensor.__class__ = true_class(tensor)
    tensor.__dict__.pop(_NAME, None)


def fill(tensor: Tensor, data: Tensor) -> None:
    unguard(tensor)
    tensor.data = data


def empty(tensor: Tensor, name: str, device: torch.device) -> None:
    tensor.grad = None
    if tensor.layout == torch.strided:  # a sparse tensor cannot take dense data, and is small
        fill(tensor, placeholder(tensor.shape, tensor.dtype, device))
    guard(tensor, name)


def return_memory() -> None:
    """glibc keeps what was freed in the middle of its heap, so a process would seem to hold weights that it gave up."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


@functools.cache
def _guarded(cls: type[Tensor]) -> type[Tensor]:
    members = {"__torch_function__": classmethod(_intercept), "__repr__": _describe}
    return type(f"Absent{cls.__name__}", (cls,), members)


def _describe(tensor: Tensor) -> str:
    return f"<{tensor.__dict__[_NAME]} {list(tensor.shape)}, on another rank>"


def _intercept(cls: type, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
    names = [] if function in SHAPE_QUERIES or function in _BOOKKEEPING else _absent_in((args, kwargs))
    if not names:
        with private.plain_tensors():
            return function(*args, **(kwargs or {}))
    if (running := scope.current()) is None:
        raise PipelineError(f"{names[0]} is held by another rank, so its data cannot be used here.")
    for name in names:
        running.supply(name)
    return function(*args, **(kwargs or {}))


def _absent_in(value: Any) -> list[str]:
    return [tensor.__dict__[_NAME] for tensor in tensors_in(value) if is_absent(tensor)]
