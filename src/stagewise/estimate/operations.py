"""Count the arithmetic and the bytes of the operations that some code runs."""

from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stagewise import private
from stagewise.values.nested import tensors_in

# These touch only a part of their first argument, which is no larger than their other tensors.
_SELECTIVE = frozenset(
    ("embedding", "index", "index_select", "gather", "nll_loss_forward", "index_add_", "index_put_", "index_copy_")
)


class Operation(NamedTuple):
    """The work of one kernel."""

    flops: int
    """The arithmetic of a matrix product, a convolution or attention. Other kernels are bound by memory, and have 0."""
    wide: bool
    """Whether that arithmetic is on numbers of more than 16 bits."""
    bytes: int
    """The bytes that the kernel reads and writes."""


Tally = Counter[Operation]


class OperationCounter(private.DispatchMode):
    """While entered, counts every operation that would launch a kernel."""

    def __init__(self) -> None:
        super().__init__()
        self._all, self._differentiable = Tally(), Tally()

    def take(self) -> tuple[Tally, Tally]:
        """Return the operations since the last call: all of them, and those on a tensor that needs a gradient."""
        tallies = self._all, self._differentiable
        self._all, self._differentiable = Tally(), Tally()
        return tallies

    def add(self, flops: int, read: Any, written: Any) -> None:
        """Count one kernel, given the tensors that it reads and writes, in nested values."""
        with private.plain_tensors():
            tensors = tensors_in((read, written))
            operation = Operation(flops, bool(flops) and tensors[0].itemsize > 2, sum(map(_bytes, tensors)))
            self._all[operation] += 1
            if any(tensor.requires_grad for tensor in tensors):
                self._differentiable[operation] += 1

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with private.plain_tensors():
            result = function(*args, **kwargs)
            name = function.overloadpacket.__name__
            is_view = function.is_view or torch.Tag.inplace_view in function.tags or name.endswith("unsafe_view")
            if not (is_view or "empty" in name):
                skips_first = name in _SELECTIVE or name.startswith("new_") or name.endswith("_like")
                read = args[1:] if skips_first else args
                written = read if skips_first and name.endswith("_") else result
                self.add(_flops(function, args, kwargs, result), (read, kwargs), written)
        return result


def attention_flops(query: Tensor, key: Tensor, value: Tensor, causal: bool, backward: bool) -> int:
    """Return the arithmetic of fused attention, which skips what a causal mask hides, and recomputes in backward."""
    pairs = query.shape[:-1].numel() * key.shape[-2]
    scores, mixing = (2 * pairs * tensor.shape[-1] for tensor in (query, value))
    return (3 * scores + 2 * mixing if backward else scores + mixing) // (2 if causal else 1)


def _flops(function: Any, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    if function is private.GROUPED_PRODUCT:  # each row meets the matrix of one group
        a, b = args[:2]
        return 2 * a.shape[-2] * a.shape[-1] * b.shape[-1] * (len(a) if a.ndim == b.ndim == 3 else 1)
    if function in (private.CPU_ATTENTION, private.CPU_ATTENTION_BACKWARD):
        named = dict(zip(private.argument_names(function), args, strict=False)) | kwargs
        backward = function is private.CPU_ATTENTION_BACKWARD
        return attention_flops(named["query"], named["key"], named["value"], named.get("is_causal", False), backward)
    in_place = function is torch.ops.aten.addmm_.default
    formula = private.flop_formula(torch.ops.aten.addmm.default if in_place else function)
    return formula(*args, **kwargs, out_val=result) if formula else 0


def _bytes(tensor: Tensor) -> int:
    """Return the bytes that a kernel moves for a tensor. What an expanded tensor repeats is read only once."""
    if tensor.layout != torch.strided:
        return 0
    sizes = [size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride]
    return torch.Size(sizes).numel() * tensor.itemsize
