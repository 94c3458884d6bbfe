"""Refuse outer code that writes to a parameter, as a momentum teacher's update does.

The write would be made once for each microbatch, and on the stage that runs that code, whose copy is not the one that
the parameter's own block uses.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from stagewise import private
from stagewise.errors import ConfigError
from stagewise.model.module.blocks import Block
from stagewise.model.state import absent
from stagewise.values.nested import tensors_in

_ASSIGNMENTS = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


def target_of(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Return the argument that a call of a torch function writes to, or None."""
    if kwargs.get("inplace") or _is_in_place(function):
        return args[0] if args else kwargs.get("tensor")  # `nn.init` passes its tensor by keyword
    return kwargs.get("out")


@functools.lru_cache(1024)
def _is_in_place(function: Callable[..., Any]) -> bool:
    """Return whether a torch function changes the values of its first argument."""
    name = getattr(function, "__name__", "")
    is_in_place = name.endswith("_") and not name.endswith("__") and name not in ("requires_grad_", "detach_")
    return is_in_place or name in _ASSIGNMENTS or function == _SET_DATA


def check(function: Callable[..., Any], target: Any, shared: dict[Any, Any], blocks: Iterable[Block]) -> None:
    """Raise a `ConfigError` if the target of a write is one of the `shared` parameters, or has its memory."""
    written = tensors_in(target)
    if all(tensor.grad_fn is not None for tensor in written):  # the usual case, an activation
        return
    with private.plain_tensors():
        memories = {_memory(tensor) for tensor in written}
        for name, parameter in shared.items():
            is_hit = isinstance(parameter, nn.Parameter) and _memory(parameter) in memories
            if is_hit and not _is_clamp_of_own(function, parameter, blocks):
                raise ConfigError(
                    f"The code between the model's blocks writes to the parameter {name}, which a pipeline would do "
                    "for each microbatch, and not on every rank that uses it. Make that update between steps: in "
                    "pipe.on_ranks, or in a trainer's hook or callback."
                )


def _memory(tensor: Tensor) -> int:
    is_plain = type(tensor) in absent.PLAIN_CLASSES and not tensor.is_sparse
    return (is_plain and tensor.untyped_storage().data_ptr()) or id(tensor)


def _is_clamp_of_own(function: Callable[..., Any], parameter: Tensor, blocks: Iterable[Block]) -> bool:
    """Return whether the write only bounds a parameter that no block has, such as CLIP's temperature."""
    bounds = function.__name__.startswith(("clamp", "clip")) or (function == _SET_DATA and parameter.numel() == 1)
    return bounds and not any(parameter is other for block in blocks for other in block.modules[0].parameters())
