"""DeepSpeed's topologies, which map the global ranks of a job to coordinates along named axes."""

import collections
import itertools
from collections.abc import Sequence
from typing import Any

import stagewise as sw
from stagewise.compat.deepspeed.errors import ConfigAssertionError


class ProcessTopology:
    """Numbers a grid of processes in row-major order, so that the last axis varies fastest."""

    def __init__(self, axes: Sequence[str], dims: Sequence[int]) -> None:
        self.axes = list(axes)
        self.dims = list(dims)
        coord_type: Any = collections.namedtuple("ProcessCoord", self.axes)  # type: ignore[misc]
        self.ProcessCoord = coord_type
        places = itertools.product(*map(range, dims))
        self.mapping: dict[Any, int] = {self.ProcessCoord(*place): rank for rank, place in enumerate(places)}
        """The global rank at each place. A program may put the processes in another order here."""

    def __str__(self) -> str:
        return " x ".join(f"{size} {axis}" for axis, size in zip(self.axes, self.dims, strict=True))

    def world_size(self) -> int:
        return len(self.mapping)

    def get_axis_names(self) -> list[str]:
        return self.axes

    def get_dim(self, axis: str) -> int:
        """Return the size of `axis`, or 0 if the topology has no such axis."""
        return dict(zip(self.axes, self.dims, strict=True)).get(axis, 0)

    def get_coord(self, rank: int) -> Any:
        """Return the coordinates of `rank`, as a named tuple with a field for each axis."""
        for coord, its_rank in self.mapping.items():
            if its_rank == rank:
                return coord
        raise sw.ConfigError(f"There is no rank {rank} in a topology of {self}. Give one that it has.")

    def get_rank(self, **coords: int) -> int:
        """Return the rank at `coords`, which must name every axis."""
        if coords.keys() != set(self.axes):
            raise sw.ConfigError(f"get_rank needs all of {self.axes}. Use filter_match for several ranks.")
        ranks = self.filter_match(**coords)
        if not ranks:
            raise ConfigAssertionError(f"There is no {coords} in a topology of {self}. Give a place that it has.")
        return ranks[0]

    def filter_match(self, **coords: int) -> list[int]:
        """Return the ranks that have the given coordinates along the given axes."""
        wanted = [(self.axes.index(axis), value) for axis, value in coords.items()]
        return [rank for coord, rank in self.mapping.items() if all(coord[dim] == value for dim, value in wanted)]

    def get_axis_list(self, axis: str, idx: int) -> list[int]:
        """Return the ranks whose coordinate along `axis` is `idx`."""
        return self.filter_match(**{axis: idx})

    def get_axis_comm_lists(self, axis: str) -> list[list[int]]:
        """Return the groups of ranks that differ along `axis` only, or no groups if there is no such axis."""
        if axis not in self.axes:
            return []
        groups = collections.defaultdict(list)
        for coord in sorted(self.mapping):
            groups[coord._replace(**{axis: 0})].append(self.mapping[coord])
        return list(groups.values())

    def get_rank_repr(
        self, rank: int, omit_axes: Sequence[str] = ("data", "pipe"), inner_sep: str = "_", outer_sep: str = "-"
    ) -> str:
        """Return a label such as "model_01" for the coordinates of `rank`, as used in checkpoints' file names."""
        place = zip(self.axes, self.get_coord(rank), strict=True)
        return outer_sep.join(f"{axis}{inner_sep}{index:02}" for axis, index in place if axis not in omit_axes)


class PipeDataParallelTopology(ProcessTopology):
    """Pipeline and data parallelism. The replicas of a stage have consecutive ranks."""

    def __init__(self, num_pp: int, num_dp: int) -> None:
        super().__init__(["pipe", "data"], [num_pp, num_dp])


class PipeModelDataParallelTopology(ProcessTopology):
    """Pipeline, data and tensor parallelism. The tensor-parallel ranks of a stage are consecutive."""

    def __init__(self, num_pp: int, num_mp: int, num_dp: int) -> None:
        super().__init__(["pipe", "data", "model"], [num_pp, num_dp, num_mp])
