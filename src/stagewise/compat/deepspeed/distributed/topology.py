"""How a job's processes are numbered along named axes, the last of which runs fastest."""

import collections
import itertools
from collections.abc import Sequence
from typing import Any

import stagewise as sw
from stagewise.compat.deepspeed.errors import ConfigAssertionError


class ProcessTopology:
    def __init__(self, axes: Sequence[str], dims: Sequence[int]) -> None:
        self.axes, self.dims = list(axes), list(dims)
        coord: Any = collections.namedtuple("ProcessCoord", self.axes)  # type: ignore[misc]
        self._points: list[Any] = list(itertools.starmap(coord, itertools.product(*map(range, dims))))

    def __str__(self) -> str:
        return " x ".join(f"{size} {axis}" for axis, size in zip(self.axes, self.dims, strict=True))

    def world_size(self) -> int:
        return len(self._points)

    def get_axis_names(self) -> list[str]:
        return self.axes

    def get_dim(self, axis: str) -> int:
        """0 for an axis that is not there."""
        return dict(zip(self.axes, self.dims, strict=True)).get(axis, 0)

    def get_coord(self, rank: int) -> Any:
        """A named tuple."""
        if rank not in range(self.world_size()):
            raise sw.ConfigError(f"There is no rank {rank} in a topology of {self}. Give one that it has.")
        return self._points[rank]

    def get_rank(self, **coords: int) -> int:
        if coords.keys() != set(self.axes):
            raise sw.ConfigError(f"get_rank needs all of {self.axes}. Use filter_match for several ranks.")
        if not (ranks := self.filter_match(**coords)):
            raise ConfigAssertionError(f"There is no {coords} in a topology of {self}. Give a place that it has.")
        return ranks[0]

    def filter_match(self, **coords: int) -> list[int]:
        wanted = [(self.axes.index(axis), value) for axis, value in coords.items()]
        return [rank for rank, point in enumerate(self._points) if all(point[at] == value for at, value in wanted)]

    def get_axis_list(self, axis: str, idx: int) -> list[int]:
        return self.filter_match(**{axis: idx})

    def get_axis_comm_lists(self, axis: str) -> list[list[int]]:
        """The lines of ranks that differ along `axis` only."""
        return self.groups_along(axis) if axis in self.axes else []

    def groups_along(self, *axes: str) -> list[list[int]]:
        groups = collections.defaultdict(list)
        for rank, point in enumerate(self._points):
            groups[tuple(at for axis, at in zip(self.axes, point, strict=True) if axis not in axes)].append(rank)
        return list(groups.values())

    def get_rank_repr(
        self, rank: int, omit_axes: Sequence[str] = ("data", "pipe"), inner_sep: str = "_", outer_sep: str = "-"
    ) -> str:
        place = zip(self.axes, self.get_coord(rank), strict=True)
        return outer_sep.join(f"{axis}{inner_sep}{at:02}" for axis, at in place if axis not in omit_axes)


class PipeDataParallelTopology(ProcessTopology):
    def __init__(self, num_pp: int, num_dp: int) -> None:
        super().__init__(["pipe", "data"], [num_pp, num_dp])


class PipeModelDataParallelTopology(ProcessTopology):
    def __init__(self, num_pp: int, num_mp: int, num_dp: int) -> None:
        super().__init__(["pipe", "data", "model"], [num_pp, num_dp, num_mp])
