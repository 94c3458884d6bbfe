"""Compare a tensor that was computed for some rows together with those for the same rows apart.

A probe runs rows A, then rows B, and then both. It keeps only a sample of each large tensor: a few whole lines
along each dimension, since it does not know yet which one follows the rows.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

SMALL = 2**17
"""The elements up to which a tensor is kept whole."""
_LINES = 32


class Layout(NamedTuple):
    """Where a tensor has its rows."""

    dim: int
    blocks: int = 1
    """How often the rows recur along `dim`. A [length, rows] tensor that has been flattened has `length` blocks."""

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """Return the tensor for the rows of all parts."""
        if self.blocks == 1:
            return torch.cat(list(parts), self.dim)
        split = [part.unflatten(self.dim, (self.blocks, part.shape[self.dim] // self.blocks)) for part in parts]
        return torch.cat(split, self.dim + 1).flatten(self.dim, self.dim + 1)


SAME = Layout(-1)
"""Stands for a layout where a tensor is the same for any rows."""


class Sample:
    """A copy of a small tensor, or some lines of a large one, on the CPU."""

    def __init__(self, tensor: Tensor) -> None:
        tensor = tensor.detach()
        if tensor.layout != torch.strided:
            tensor = tensor.to_dense()
        self.shape, self.dtype = tuple(tensor.shape), tensor.dtype
        self.whole = tensor.to("cpu", copy=True) if tensor.numel() <= SMALL else None
        self._lines = [] if self.whole is not None else [_lines(tensor, dim).cpu() for dim in range(tensor.ndim)]

    def lines(self, dim: int) -> Tensor:
        """Return a matrix whose columns are lines along `dim`, at places that only the other sizes decide."""
        return self._lines[dim] if self.whole is None else _lines(self.whole, dim)

    def is_uniform(self) -> bool:
        values = self.whole if self.whole is not None else self._lines[0]
        return not values.numel() or bool((values == values.flatten()[0]).all())


class Tolerance(NamedTuple):
    """How far two computations of the same values may differ."""

    relative: float
    """Of their typical size."""
    outliers: float
    """The share of elements that may differ more, as they do where rounding tips a router's choice."""

    @classmethod
    def of(cls, dtypes: set[torch.dtype], device: torch.device) -> "Tolerance":
        bits = min((torch.finfo(dtype).bits for dtype in dtypes if dtype.is_floating_point), default=64)
        if bits <= 16:
            return cls(5e-2, 0.1)
        if bits == 32:
            return cls(2e-4, 0.002) if device.type == "cpu" else cls(5e-3, 0.02)  # a GPU may multiply in TF32
        return cls(1e-6, 0.002)

    def close(self, a: Tensor, b: Tensor) -> bool:
        if a.shape != b.shape:
            return False
        if not a.numel():
            return True
        differs = (a != b) & ~(a.isnan() & b.isnan())
        if a.is_floating_point() or a.is_complex():
            wide = torch.promote_types(a.dtype, torch.float32)
            a, b = a.to(wide), b.to(wide)
            # The median, since masks hold huge numbers.
            sizes = b.abs().flatten()[:: b.numel() // 4099 + 1]
            typical = float(sizes[(sizes > 0) & sizes.isfinite()].median().nan_to_num())
            differs &= ~((a - b).abs() <= self.relative * (b.abs() + typical))
        return int(differs.sum()) <= self.outliers * a.numel()


def growing_dim(a: Sequence[int], b: Sequence[int], both: Sequence[int]) -> int | None:
    """Return the one dimension along which the first two shapes add up to the third, if there is one."""
    if not len(a) == len(b) == len(both):
        return None
    dims = [dim for dim, sizes in enumerate(zip(a, b, both, strict=True)) if len(set(sizes)) > 1 or not any(sizes)]
    if len(dims) == 1 and a[dims[0]] + b[dims[0]] == both[dims[0]]:
        return dims[0]
    return None


def layouts(a: Sample, b: Sample, both: Sample, tolerance: Tolerance) -> Iterator[Layout]:
    """Yield the layouts under which `both` is `a` and `b` joined, the plainest first."""
    dim = growing_dim(a.shape, b.shape, both.shape)
    if dim is None:
        return
    if not math.prod(both.shape):
        yield Layout(dim)
        return
    if a.whole is not None and b.whole is not None and both.whole is not None:
        first, second, expected = (whole.movedim(dim, 0) for whole in (a.whole, b.whole, both.whole))
    else:
        first, second, expected = a.lines(dim), b.lines(dim), both.lines(dim)
    common = math.gcd(len(first), len(second))
    for blocks in range(1, common + 1):
        if common % blocks == 0 and tolerance.close(Layout(0, blocks).join([first, second]), expected):
            yield Layout(dim, blocks)


def same(a: Sample, b: Sample, tolerance: Tolerance) -> bool:
    if a.shape != b.shape:
        return False
    if a.whole is not None and b.whole is not None:
        return tolerance.close(a.whole, b.whole)
    return tolerance.close(a.lines(0), b.lines(0))


def _lines(tensor: Tensor, dim: int) -> Tensor:
    moved = tensor.movedim(dim, 0)
    if moved.ndim == 1:
        return moved[:, None].clone()
    places: Any = _places(tuple(moved.shape[1:]))
    return moved[:, *places]


@functools.lru_cache(256)
def _places(shape: tuple[int, ...]) -> tuple[list[int], ...]:
    """Return the indices of evenly scattered elements. Steps by a prime keep them off any one row or column."""
    count = min(_LINES, math.prod(shape))
    flat = [index * 2_147_483_647 % math.prod(shape) for index in range(count)]
    return tuple([at // math.prod(shape[dim + 1 :]) % size for at in flat] for dim, size in enumerate(shape))
