"""How a tensor is divided among the members of a group, and how its shards are cut and joined again.

A shard is a range along one dimension, and not a range of the flattened tensor. So it keeps the tensor's number of
dimensions, and is a rectangle, which a checkpoint can store as it is.
"""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stagewise import private
from stagewise.model.state import absent
from stagewise.model.state.tensors import Tensors
from stagewise.parallel.group import Group
from stagewise.values.nested import map_tensors, tensors_in

_PADDING_STEPS = 32  # a dimension that needs less padding than 1 / this counts as even


class Division(NamedTuple):
    """A tensor of this shape has `count` shards along `dim`. If they are uneven, the first ones are longer by one."""

    shape: torch.Size
    dim: int
    count: int  # type: ignore[assignment]

    @classmethod
    def of(cls, shape: torch.Size, count: int) -> "Division | None":
        """Divide along the first dimension that divides nearly evenly. Return None if no dimension is long enough."""
        dims = [dim for dim, size in enumerate(shape) if size >= count]
        if not dims or not shape.numel():
            return None
        return cls(shape, min(dims, key=lambda dim: _PADDING_STEPS * (-shape[dim] % count) // shape[dim]), count)

    @property
    def padded_size(self) -> int:
        """The number of elements in the largest shard."""
        return self.shard_shape(0).numel()

    def start(self, rank: int) -> int:
        length, longer = divmod(self.shape[self.dim], self.count)
        return rank * length + min(rank, longer)

    def shard_shape(self, rank: int) -> torch.Size:
        length = self.start(rank + 1) - self.start(rank)
        return torch.Size([*self.shape[: self.dim], length, *self.shape[self.dim + 1 :]])

    def view(self, whole: Tensor, rank: int) -> Tensor:
        """Return a member's shard as a view of the whole tensor."""
        return whole.narrow(self.dim, self.start(rank), self.start(rank + 1) - self.start(rank))

    def cut(self, value: Any, rank: int) -> Any:
        """Return the value with a copy of the member's shard in place of each tensor that has the whole shape.

        The value may be a parameter's data, its gradient, or its state in an optimizer.
        """

        def shard(tensor: Tensor) -> Tensor:
            if tensor.shape != self.shape:
                return tensor
            return self.view(tensor.to_dense(), rank).clone(memory_format=torch.contiguous_format)

        return map_tensors(shard, value)

    def joined(self, values: Sequence[Any]) -> Any:
        """Undo `cut`, given every member's value. What is not a shard is taken from the first."""
        by_tensor = zip(*map(tensors_in, values), strict=True)

        def join(tensor: Tensor) -> Tensor:
            shards = [shard.detach() for shard in next(by_tensor)]
            return torch.cat(shards, self.dim) if tensor.shape == self.shard_shape(0) else tensor

        return map_tensors(join, values[0])

    def in_row(self, elements: Tensor, rank: int) -> Tensor:
        """View `padded_size` elements as the member's shard."""
        shape = self.shard_shape(rank)
        return elements[: shape.numel()].view(shape)

    def pairs(self, rows: Tensor, whole: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield views of the same elements in a matrix with a padded shard in each row, and in the whole tensor.

        One pair has all the longer shards, and one all the others.
        """
        longer = self.shape[self.dim] % self.count
        for first, stop in (0, longer), (longer, self.count):
            if first < stop:
                shape = self.shard_shape(first)
                shards = whole.narrow(self.dim, self.start(first), self.start(stop) - self.start(first))
                in_whole = shards.unflatten(self.dim, (stop - first, -1)).movedim(self.dim, 0)
                yield rows[first:stop, : shape.numel()].unflatten(1, shape), in_whole


class SplitParameters:
    """The parameters that a group's members split for good. Making this replaces their data with this member's shards.

    `cuts` gives the dimension along which each is cut.
    """

    def __init__(self, group: Group, tensors: Tensors, cuts: Mapping[str, int]) -> None:
        self._group, self.cuts = group, cuts
        self.shapes = {name: tensors[name].shape for name in cuts}
        """The shape that each split parameter has when it is whole."""
        self.divisions = {name: Division(self.shapes[name], dim, group.ranks) for name, dim in cuts.items()}
        with private.plain_tensors():
            for name, division in self.divisions.items():
                data = tensors[name].data
                is_absent = absent.is_absent(tensors[name])
                tensors[name].data = division.view(data, group.rank) if is_absent else self.shard_of(name, data)

    def shard_of(self, name: str, value: Any) -> Any:
        """Return the value with this rank's shard in place of each tensor that has the whole parameter's shape."""
        return self.divisions[name].cut(value, self._group.rank) if name in self.cuts else value

    def gather(self, name: str, value: Any) -> dict[str, Any]:
        """Undo `shard_of` on one member, which is chosen by the name. Return `{name: whole}` there, and else nothing.

        All members must call this. Tensors that are joined from shards are on the CPU.
        """
        root = zlib.crc32(name.encode()) % self._group.ranks
        if name in self.cuts and (shards := self._group.gather_object([value], root)):
            (value,) = self.divisions[name].joined(map_tensors(Tensor.cpu, shards))
        return {name: value} if self._group.rank == root else {}
