"""Join the microbatches' outputs into the whole batch's.

Concatenating along dimension 0 would be silently wrong for a table that has no batch dimension, or an LSTM's state.
The probe has usually found each tensor's batch dimension. For the other cases, `Inference` cuts the batch into
microbatches of unequal size, so that the batch dimension is the one whose size follows the rows. If an output cannot be
joined in either way, `Inference` computes it again in one piece.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from stagewise.runtime.tracing.samples import SAME, Layout
from stagewise.values.nested import children, rebuilt, tensors_in


class Unjoinable(Exception):
    """The microbatches' outputs do not show how to join them."""


def uneven(sizes: list[int]) -> list[int]:
    """If all sizes are equal, move a row from the last microbatch to the first. Drop the last if that empties it."""
    if len(sizes) < 2 or len(set(sizes)) > 1:
        return sizes
    return [size for size in (sizes[0] + 1, *sizes[1:-1], sizes[-1] - 1) if size]


def join(parts: list[Any], rows: list[int], layouts: Sequence[Layout | None]) -> Any:
    """Return the whole batch's output, or raise `Unjoinable`.

    `parts` and `rows` have each microbatch's output and number of rows. `layouts` has the probe's finding for each
    tensor of an output, and is ignored if the output has another number of tensors.
    """
    return _join(parts, rows, iter(layouts if len(layouts) == len(tensors_in(parts[0])) else ()))


def _join(parts: list[Any], rows: list[int], layouts: Iterator[Layout | None]) -> Any:
    """Join one value of the output, recursing into containers. Each tensor consumes one of the `layouts`."""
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
    contents = [dict(children(part) or ()) for part in parts]
    if any(content.keys() != contents[0].keys() for content in contents):
        raise Unjoinable
    return rebuilt(first, [_join([content[key] for content in contents], rows, layouts) for key, _ in items])


def _join_tensors(parts: list[Tensor], rows: list[int], layout: Layout | None) -> Tensor:
    first = parts[0]
    if any(part.ndim != first.ndim or part.layout != torch.strided for part in parts):
        raise Unjoinable
    varying = [dim for dim in range(first.ndim) if any(part.shape[dim] != first.shape[dim] for part in parts)]
    # A layout with several blocks is ignored: their number may be a sequence length that differs from the probe's.
    if layout and layout.blocks == 1 and 0 <= layout.dim < first.ndim and varying in ([], [layout.dim]):
        return layout.join(parts)
    if layout != SAME and not varying and first.ndim and [len(part) for part in parts] == rows:
        return torch.cat(parts)  # the parts have equal sizes, as they may if the user has cut the batch
    if not varying and first.ndim and all(torch.equal(part, first) for part in parts):
        return first  # the tensor does not depend on the rows
    if len(varying) == 1 and [part.shape[varying[0]] for part in parts] == rows:
        return torch.cat(parts, varying[0])
    raise Unjoinable
