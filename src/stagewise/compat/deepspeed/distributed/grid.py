"""This process's place in a topology, and its process groups.

Here   In DeepSpeed's getters   The processes that differ from this one only in
pp     pipe                     their stage
dp     data                     their replica
tp     slice, tensor_model      their tensor-parallel rank, which is the topology's "model" axis
mp     model                    their stage or their tensor-parallel rank, and so make up one replica

The program's own layers do the tensor parallelism.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.distributed as dist

from stagewise.compat.deepspeed.distributed.topology import ProcessTopology
from stagewise.compat.deepspeed.errors import ConfigAssertionError
from stagewise.compat.deepspeed.guards import GRID_FIXED, GRID_UNUSED
from stagewise.compat.overrides import Guard

_AXES = ("pipe", "data", "model")


class ParallelGroup(NamedTuple):
    """A group of processes that includes this one."""

    global_ranks: list[int]
    rank: int
    """This process's index in `global_ranks`."""
    process_group: Any

    @property
    def size(self) -> int:
        return len(self.global_ranks)


def _getter(group: str, field: str) -> Callable[["PipelineParallelGrid"], Any]:
    """Make a method that returns `self.<group>.<field>`."""
    return lambda grid: getattr(getattr(grid, group), field)


class PipelineParallelGrid:
    """DeepSpeed's grid of process groups. All processes of the job must construct it at the same time."""

    def __init__(self, topology: ProcessTopology, process_group: Any = None) -> None:
        self._topo = topology
        self.global_rank = dist.get_rank()
        self.world_size = dist.get_world_size()
        if topology.world_size() != self.world_size or not set(topology.get_axis_names()) <= set(_AXES):
            raise ConfigAssertionError(
                f"The topology is {topology}, and the job has {self.world_size} processes. Give one with a place for "
                f"each process, and axes among {_AXES}."
            )
        new_group = functools.cache(dist.new_group)

        def own_group(lists: list[list[int]]) -> ParallelGroup:
            # Every process has to create every process group, including those that it is no member of.
            groups = [(ranks, new_group(tuple(ranks))) for ranks in lists]
            ranks, group = next((ranks, group) for ranks, group in groups if self.global_rank in ranks)
            return ParallelGroup(ranks, ranks.index(self.global_rank), group)

        everyone = list(range(self.world_size))
        alone = [[rank] for rank in everyone]  # A missing axis counts as having the size 1.
        self.pp, self.dp, self.tp = (own_group(topology.get_axis_comm_lists(axis) or alone) for axis in _AXES)
        replicas = [sorted(topology.get_axis_list("data", index)) for index in range(topology.get_dim("data"))]
        self.mp = own_group(replicas or [everyone])

        # The remaining attributes are DeepSpeed's.
        self.stage_id = self.pp.rank
        self.data_parallel_id = self.dp.rank
        self.pipe_parallel_size = self.pp.size
        self.data_parallel_size = self.dp.size
        self.model_parallel_size = self.slice_parallel_size = self.tp.size
        self.pp_group = self.pp.global_ranks
        self.dp_group = self.dp.global_ranks
        self.is_first_stage = self.stage_id == 0
        self.is_last_stage = self.stage_id == self.pp.size - 1
        GRID_GUARD.fix(self)

    def topology(self) -> ProcessTopology:
        return self._topo

    def get_global_rank(self) -> int:
        return self.global_rank

    def stage_to_global(self, stage_id: int, **coords: int) -> int:
        """Return the global rank at stage `stage_id` whose other coordinates are `coords`, or else this process's."""
        place = self._topo.get_coord(self.global_rank)._asdict() | coords | {"pipe": stage_id}
        return self._topo.get_rank(**{axis: place[axis] for axis in self._topo.axes})

    get_stage_id = get_pipe_parallel_rank = get_pipeline_model_parallel_rank = _getter("pp", "rank")
    get_pipe_parallel_world_size = get_pipeline_model_parallel_world_size = _getter("pp", "size")
    get_pipe_parallel_group = _getter("pp", "process_group")
    get_data_parallel_id = get_data_parallel_rank = _getter("dp", "rank")
    get_data_parallel_world_size = _getter("dp", "size")
    get_data_parallel_group = _getter("dp", "process_group")
    get_data_parallel_group_ranks = _getter("dp", "global_ranks")
    get_slice_parallel_rank = get_tensor_model_parallel_rank = _getter("tp", "rank")
    get_slice_parallel_world_size = get_tensor_model_parallel_world_size = _getter("tp", "size")
    get_slice_parallel_group = _getter("tp", "process_group")
    get_model_parallel_rank = _getter("mp", "rank")
    get_model_parallel_world_size = _getter("mp", "size")
    get_model_parallel_group = _getter("mp", "process_group")


GRID_GUARD = Guard(PipelineParallelGrid, GRID_UNUSED, GRID_FIXED)
