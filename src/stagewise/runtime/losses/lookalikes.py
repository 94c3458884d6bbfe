"""Avoid watching a simple `loss_fn` in every microbatch, which costs small models a tenth of their step time.

A loss that only reshapes its arguments, does elementwise arithmetic and takes torch's built-in means has no value to
branch on. So once one microbatch of a pass has been watched, all with arguments of the same shapes are known to take
the same path.
"""

from collections.abc import Hashable
from typing import Any

from torch import Tensor

from stagewise.values.nested import leaves, tensors_in

_FIXED_SHAPE = frozenset(
    (
        *("reshape", "view", "flatten", "squeeze", "unsqueeze", "transpose", "permute", "movedim", "contiguous"),
        *("float", "double", "long", "to", "log_softmax", "sigmoid", "abs", "square", "pow", "neg"),
        *("add", "sub", "mul", "div"),
    )
)


def has_fixed_shape(function: str, args: tuple[Any, ...]) -> bool:
    """Return whether the result is known to be a tensor whose shape does not depend on any tensor's values."""
    if function == "__getitem__":
        return not tensors_in(args[1:])
    return function in _FIXED_SHAPE


def signature_of(arguments: tuple[Any, ...]) -> Hashable | None:
    """Return all that code can learn of its arguments without reading a tensor: shapes, dtypes and plain values.

    Return None if the arguments contain any other object.
    """
    signature: list[Hashable] = []
    for argument in arguments:
        if isinstance(argument, Tensor):
            signature += argument.shape, argument.dtype
            continue
        for path, leaf in leaves(argument):
            if isinstance(leaf, Tensor):
                signature.append((path, leaf.shape, leaf.dtype))
            elif leaf is None or isinstance(leaf, int | float | str):
                signature.append((path, leaf))
            else:
                return None
    return tuple(signature)
