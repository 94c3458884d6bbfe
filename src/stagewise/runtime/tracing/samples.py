"""Compare a tensor that was computed for some rows together with the tensors for the same rows apart.

The probe runs rows A, then rows B, and then both. Of each large tensor it keeps only a sample: a few complete lines
along every dimension, since it does not know yet which one is the batch dimension.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stagewise import private

SMALL = 2**17
"""A tensor with up to this many elements is kept whole."""
_LINES = 32


class Layout(NamedTuple):
    """The place of the batch's rows in a tensor."""

    dim: int
    blocks: int = 1
    """How often the rows recur along `dim`. A [length, rows] tensor that has been flattened has `length` blocks."""

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """Concatenate the tensors of several microbatches into the tensor for all their rows."""
        if self.blocks == 1:
            return torch.cat(list(parts), self.dim)
        split = [part.unflatten(self.dim, (self.blocks, part.shape[self.dim] // self.blocks)) for part in parts]
        return torch.cat(split, self.dim + 1).flatten(self.dim, self.dim + 1)


SAME = Layout(-1)
"""The layout of a tensor that is the same for any rows."""


class Sample:
    """A copy of a small tensor, or some lines of a large one, on the CPU."""

    def __init__(self, tensor: Tensor) -> None:
        with private.no_dispatch_modes():  # samples are taken within a forward, whose modes must not see them
            tensor = tensor.detach().to_dense()
            self.shape, self.dtype = tuple(tensor.shape), tensor.dtype
            self.whole = tensor.to("cpu", copy=True) if tensor.numel() <= SMALL else None
            self._lines = [] if self.whole is not None else [_lines(tensor, dim).cpu() for dim in range(tensor.ndim)]

    def lines(self, dim: int) -> Tensor:
        """Return a matrix whose columns are lines along `dim`. Their positions depend only on the other sizes."""
        return self._lines[dim] if self.whole is None else _lines(self.whole, dim)

    def is_uniform(self) -> bool:
        """Return whether all sampled values are equal."""
        values = self.whole if self.whole is not None else self._lines[0]
        return not values.numel() or bool((values == values.flatten()[0]).all())


class Tolerance(NamedTuple):
    """How far two computations of the same values may differ."""

    relative: float
    """The allowed difference, relative to an element's magnitude plus the typical magnitude."""
    outliers: float
    """The fraction of elements that may differ by more, as they do where rounding tips a router's choice."""

    @classmethod
    def of(cls, dtypes: set[torch.dtype], device: torch.device) -> "Tolerance":
        """Return the tolerance for a computation whose precision is that of the narrowest float among `dtypes`."""
        bits = min((torch.finfo(dtype).bits for dtype in dtypes if dtype.is_floating_point), default=64)
        if bits <= 16:
            return cls(5e-2, 0.1)
        if bits == 32:
            # A GPU adds in another order for each number of rows. That moves trained models' elements by up to 2e-4.
            return cls(2e-4, 0.002) if device.type == "cpu" else cls(2e-3, 0.02)
        return cls(1e-6, 0.002)

    def close(self, a: Tensor, b: Tensor) -> bool:
        """Return whether the tensors agree within this tolerance. NaNs count as equal."""
        if a.shape != b.shape:
            return False
        differs = (a != b) & ~(a.isnan() & b.isnan())
        if a.is_floating_point() or a.is_complex():
            wide = torch.promote_types(a.dtype, torch.float32)
            a, b = a.to(wide), b.to(wide)
            # Take the median as the typical magnitude, since masks hold huge numbers.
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


def layout_of(a: Sample, b: Sample, both: Sample, tolerance: Tolerance) -> Layout | None:
    """Return the layout with the fewest blocks under which `both` is `a` and `b` joined, or None if there is none."""
    dim = growing_dim(a.shape, b.shape, both.shape)
    if dim is None:
        return None
    if not math.prod(both.shape):
        return Layout(dim)
    if a.whole is not None and b.whole is not None and both.whole is not None:
        first, second, expected = (whole.movedim(dim, 0) for whole in (a.whole, b.whole, both.whole))
    else:
        first, second, expected = a.lines(dim), b.lines(dim), both.lines(dim)
    common = math.gcd(len(first), len(second))
    for blocks in range(1, common + 1):
        if common % blocks == 0 and tolerance.close(Layout(0, blocks).join([first, second]), expected):
            return Layout(dim, blocks)
    return None


def same(a: Sample, b: Sample, tolerance: Tolerance) -> bool:
    """Return whether two samples have the same shape and, within the tolerance, the same values."""
    if a.shape != b.shape:
        return False
    if a.whole is not None and b.whole is not None:
        return tolerance.close(a.whole, b.whole)
    return tolerance.close(a.lines(0), b.lines(0))


def _lines(tensor: Tensor, dim: int) -> Tensor:
    moved = tensor.movedim(dim, 0)
    if moved.ndim == 1:
        return moved[:, None].clone()
    return moved[:, *_places(tuple(moved.shape[1:]))]


@functools.lru_cache(256)
def _places(shape: tuple[int, ...]) -> Any:
    """Return an index list per dimension for evenly scattered elements. A prime stride spreads them over all rows."""
    count = min(_LINES, math.prod(shape))
    flat = [index * 2_147_483_647 % math.prod(shape) for index in range(count)]
    return tuple([offset // math.prod(shape[dim + 1 :]) % size for offset in flat] for dim, size in enumerate(shape))
