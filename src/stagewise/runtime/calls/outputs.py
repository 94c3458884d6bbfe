"""Join the microbatches' outputs into the whole batch's.

Concatenating along dimension 0 would be silently wrong for a table that has no batch dimension, or an LSTM's state.
The probe has usually seen where each tensor has its rows. Where it has not, inference cuts the batch into
microbatches of unequal size, and the dimension that grows with the rows is the batch's. What cannot be joined
either way is computed again in one piece.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from stagewise.runtime.tracing.samples import SAME, Layout
from stagewise.values.nested import children, rebuilt, tensors_in


class Unjoinable(Exception):
    """The parts do not show how the whole is made of them."""


def uneven(sizes: list[Any]) -> list[Any]:
    """Sizes with the same sum that are not all equal, or a single one."""
    if len(sizes) < 2 or len(set(sizes)) > 1:
        return sizes
    return [size for size in (sizes[0] + 1, *sizes[1:-1], sizes[-1] - 1) if size]


def join(parts: list[Any], rows: list[int], layouts: Sequence[Layout | None]) -> Any:
    """Return the whole batch's output. `layouts` has what the probe has found for each tensor in it."""
    return _join(parts, rows, iter(layouts if len(layouts) == len(tensors_in(parts[0])) else ()))


def _join(parts: list[Any], rows: list[int], layouts: Iterator[Layout | None]) -> Any:
    first = parts[0]
    if len(parts) == 1:
        return first
    if any(type(part) is not type(first) for part in parts):
        raise Unjoinable
    if isinstance(first, Tensor):
        return _join_tensors(parts, rows, next(layouts, None))
    if (items := children(first)) is None:
        if isinstance(first, bool | int | float | str | None) and all(part == first for part in parts):
            return first
        raise Unjoinable
    columns = [dict(children(part) or ()) for part in parts]
    if any(column.keys() != columns[0].keys() for column in columns):
        raise Unjoinable
    return rebuilt(first, [_join([column[key] for column in columns], rows, layouts) for key, _ in items])


def _join_tensors(parts: list[Tensor], rows: list[int], layout: Layout | None) -> Tensor:
    first = parts[0]
    if any(part.ndim != first.ndim or part.layout != torch.strided for part in parts):
        raise Unjoinable
    varying = [d for d in range(first.ndim) if any(part.shape[d] != first.shape[d] for part in parts)]
    # The number of blocks may be a length, which need not be the probe's.
    if layout and layout.blocks == 1 and 0 <= layout.dim < first.ndim and varying in ([], [layout.dim]):
        return layout.join(parts)
    if layout != SAME and not varying and first.ndim and [len(part) for part in parts] == rows:
        return torch.cat(parts)  # equal parts, as a user may cut them
    if not varying and first.ndim and all(torch.equal(part, first) for part in parts):
        return first
    if len(varying) == 1 and [part.shape[varying[0]] for part in parts] == rows:
        return torch.cat(parts, varying[0])
    raise Unjoinable
