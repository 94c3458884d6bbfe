"""Find the places where a loss could mix rows in Python, where a trace cannot follow.

The probe's few rows may hold no pair of one class and no positive label, so that the loss looks like a sum over rows
though other batches would show that it is not. The signs that this module looks for do not depend on the rows' values.
A loss that shows one runs on the whole batch, which is right for any loss.
"""

import math
from collections.abc import Callable, Container

import torch

from stagewise.runtime.probing.comparison import Comparison
from stagewise.runtime.tracing.trace import Node, Operation, ancestors, plain_values
from stagewise.values.nested import tensors_in

DIVISIONS = ("div", "div_", "true_divide", "__truediv__", "__itruediv__")

_SELECTIONS = ("nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount")
_EXTREMES = ("any", "all", "max", "min", "amax", "amin")
_MANY_ROWS = 1_000_003


def find(comparison: Comparison, places: Container[str], kind_of: Callable[[Node], str]) -> str:
    """Return a phrase that says where the code in `places` may mix rows unseen, or "" if there is no such sign.

    `kind_of` returns the `Role.kind` of a node.
    """
    for line in dict.fromkeys(line for trace in comparison.traces for line in trace.calls):
        if line.place in places and line.source and len({trace.calls.get(line) for trace in comparison.traces}) > 1:
            return f"{line} runs differently for other rows"
    operations = [op for op in comparison.both.operations.values() if op.site.line.place in places and op.function]
    reads = [op for op in comparison.both.reads if op.site.line.place in places and op.inputs]
    selections = list(filter(_selects, operations))
    for read in reads:
        if comparison.grows(read.inputs[0]):
            return f"{read.site.line} hands its rows to Python"
    for operation in (*reads, *selections):
        for node in ancestors(operation.inputs, lambda node: kind_of(node) != "mixed"):
            if kind_of(node) == "mixed" and comparison.grows(node):
                return f"{operation.site.line} goes by a tensor that mixes rows"
    # Each step can replace a count that is read from a tensor, but not one that is the `len` of a selection.
    has_lengths = bool(selections) and not any(kind_of(read.inputs[0]) == "total" for read in reads)
    read_numbers = any(not isinstance(read.value, bool) and not read.inputs[0].derived for read in reads)
    for operation in operations:
        line = operation.site.line
        if line.function == "register_hook":
            return f"{line} may mix the rows' gradients"
        if line.function in ("tensor", "as_tensor") and read_numbers and not operation.inputs:
            return f"{line} takes numbers that may have been read from the rows"
        if _takes_some_rows(operation, comparison):
            return f"{line} takes some of the rows"
        if has_lengths and _scales_by_a_number(operation) and kind_of(operation.inputs[0]) == "total":
            return f"{line} takes a number that may be the length of a selection"
    return ""


def follows_one_extreme(sources: list[Node], comparison: Comparison, kind_of: Callable[[Node], str]) -> bool:
    """Return whether a value, given with all its `sources`, depends on the rows through one maximum or minimum alone.

    The whole batch's value is then that of one microbatch. So if all microbatches branch alike on it, the batch would.
    """
    mixed = {node for node in sources if kind_of(node) == "mixed"}
    if any(map(comparison.grows, mixed)) or any(kind_of(node) == "total" for node in sources):
        return False
    first, *others = (node for node in mixed if not node.origin or mixed.isdisjoint(node.origin.inputs))
    if others or first.origin is None or len(first.origin.results) > 1:
        return False
    return first.origin.site.line.function in _EXTREMES and math.prod(first.shape) == 1


def _selects(operation: Operation) -> bool:
    """Return whether the result's shape depends on a tensor's values, which `len` would then reveal to Python."""
    function = operation.site.line.function
    if function == "__getitem__":
        return any(node.dtype == torch.bool for node in operation.inputs[1:])
    return function in _SELECTIONS or (function == "where" and len(plain_values(operation)) == 1)


def _scales_by_a_number(operation: Operation) -> bool:
    """Return whether the operation may divide by `max(1, len(selection))`, or multiply by its reciprocal."""
    numbers = [value for value in plain_values(operation) if type(value) in (int, float)]
    function = operation.site.line.function
    return bool(operation.inputs and numbers) and (function in DIVISIONS or ("mul" in function and 1 in numbers))


def _takes_some_rows(operation: Operation, comparison: Comparison) -> bool:
    """Return whether the operation takes a limited number of rows, as `x[:8]` does.

    On the probe's few rows it might take all or none, so it is tried on a meta tensor with very many.
    """
    if operation.site.line.function not in ("__getitem__", "narrow", "topk") or len(operation.inputs) != 1:
        return False
    node = operation.inputs[0]
    args, kwargs = operation.arguments
    layout = comparison.layout_of_shape(node)
    if layout is None or operation.function is None or args[0] is not node:
        return False
    shape = list(node.shape)
    shape[layout.dim] = _MANY_ROWS
    result = operation.function(torch.empty(shape, device="meta"), *args[1:], **kwargs)
    return _MANY_ROWS not in tensors_in(result)[0].shape
