"""Find the places where a loss hands its rows to Python, which a trace cannot follow.

The probe's few rows may hold no pair of one class and no positive label, so that the loss looks like a sum over rows
though other batches would show that it is not. These signs do not depend on the rows' values. A loss that has one
runs on the whole batch, which is right for any loss.
"""

from collections.abc import Callable, Container

import torch

from stagewise.runtime.probing.comparison import Comparison
from stagewise.runtime.tracing.trace import Node, Operation, ancestors, plain_values
from stagewise.values.nested import tensors_in

DIVISIONS = ("div", "div_", "true_divide", "__truediv__", "__itruediv__")

_SELECTIONS = ("nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount")
_MANY = 1_000_003  # rows


def find(comparison: Comparison, places: Container[str], kind_of: Callable[[Node], str]) -> str:
    """Say where the code in these places may mix rows unseen, or return "". `kind_of` gives a tensor's role."""
    traces = comparison.traces
    for line in {line: None for trace in traces for line in trace.calls if line.place in places and line.source}:
        if len({trace.calls.get(line) for trace in traces}) > 1:
            return f"{line} runs differently for other rows"
    operations = [own for own in comparison.both.operations.values() if own.site.line.place in places and own.function]
    reads = [own for own in comparison.both.reads if own.site.line.place in places and own.inputs]
    selections = list(filter(_selects, operations))
    for read in reads:
        if comparison.grows(read.inputs[0]):
            return f"{read.site.line} hands its rows to Python"
    for operation in (*reads, *selections):
        for node in ancestors(operation.inputs, lambda node: kind_of(node) != "mixed"):
            if kind_of(node) == "mixed" and comparison.grows(node):
                return f"{operation.site.line} goes by a tensor that mixes rows"
    # A count that is read from a tensor is replaced in each step, but the length of a selection cannot be.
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


def _selects(operation: Operation) -> bool:
    """Return whether the shape of the result depends on values, so that `len` would tell Python of them."""
    function = operation.site.line.function
    if function == "__getitem__":
        return any(node.dtype == torch.bool for node in operation.inputs[1:])
    return function in _SELECTIONS or (function == "where" and len(plain_values(operation)) == 1)


def _scales_by_a_number(operation: Operation) -> bool:
    """Return whether it may be a division by `max(1, len(selection))`, or a product with one over that."""
    numbers = [value for value in plain_values(operation) if type(value) in (int, float)]
    function = operation.site.line.function
    return bool(operation.inputs and numbers) and (function in DIVISIONS or ("mul" in function and 1 in numbers))


def _takes_some_rows(operation: Operation, comparison: Comparison) -> bool:
    """Return whether it has a bound along the rows, as `x[:8]` does, which might take all or none of the probe's."""
    if operation.site.line.function not in ("__getitem__", "narrow", "topk") or len(operation.inputs) != 1:
        return False
    node, (args, kwargs) = operation.inputs[0], operation.arguments
    layout = comparison.layout_of_shape(node)
    if layout is None or operation.function is None or args[0] is not node:
        return False
    shape = list(node.shape)
    shape[layout.dim] = _MANY
    result = operation.function(torch.empty(shape, device="meta"), *args[1:], **kwargs)
    return _MANY not in tensors_in(result)[0].shape
