"""Cut and join batches as FairScale does. A batch is a tensor or a tuple of tensors, and its rows are dimension 0."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import stagewise as sw
from stagewise.compat.nested import map_tensors

Value = Tensor | tuple[Any, ...]


def tensors_of(value: Any) -> list[Tensor]:
    """Return the tensors of a tensor or of nested tuples, in order. Raise `TypeError` for anything else."""
    if isinstance(value, tuple):
        return [tensor for item in value for tensor in tensors_of(item)]
    if not isinstance(value, Tensor):
        raise TypeError(f"A pipe passes a tensor or a tuple of tensors, but got a {type(value).__name__}.")
    return [value]


def filled(value: Value, tensors: Sequence[Any]) -> Any:
    """Return a value with the structure of `value` that holds `tensors` instead. This undoes `tensors_of`."""
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), value)


def scatter(value: Value, chunks: int) -> list[Any]:
    """Cut a batch into microbatches with `Tensor.chunk`, which may give fewer than `chunks`."""
    columns = [tensor.chunk(chunks) for tensor in tensors_of(value)]
    if len(set(map(len, columns))) != 1:
        rows = [len(tensor) for tensor in tensors_of(value)]
        raise sw.ConfigError(f"Tensors of {rows} rows cannot be cut alike into {chunks} chunks. Give each the same.")
    return [filled(value, row) for row in zip(*columns, strict=True)]


def gather(parts: Sequence[Value]) -> Any:
    """Concatenate the microbatches' values into the whole batch's value."""
    if len(parts) == 1:
        return parts[0]
    return filled(parts[0], [torch.cat(column) for column in zip(*map(tensors_of, parts), strict=True)])


def checked_count(count: int, name: str = "chunks") -> int:
    """Return the argument called `name` as an integer, or raise `sw.ConfigError` if it is not positive."""
    if int(count) <= 0:
        raise sw.ConfigError(f"{name}={count!r} is not a positive integer. Give 1 or more.")
    return int(count)
