"""This process's place in a topology, and its process groups. In DeepSpeed's words:

pipe    the stages of one replica and slice
data    the replicas of one stage and slice
slice   the parts of one stage's layers, which the program itself divides, along the topology's "model" axis
model   all stages and slices of one replica
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.distributed as dist

from stagewise.compat.deepspeed.distributed.topology import ProcessTopology
from stagewise.compat.deepspeed.errors import ConfigAssertionError

_AXES = ("pipe", "data", "model")


class Peers(NamedTuple):
    ranks: list[int]
    position: int
    """Of this process."""
    group: Any

    @property
    def size(self) -> int:
        return len(self.ranks)


def _reading(peers: str, field: str) -> Callable[["PipelineParallelGrid"], Any]:
    return lambda grid: getattr(getattr(grid, peers), field)


class PipelineParallelGrid:
    """Every process of the job constructs it at the same time."""

    def __init__(self, topology: ProcessTopology, process_group: Any = None) -> None:
        self._topo, self.global_rank, self.world_size = topology, dist.get_rank(), dist.get_world_size()
        if topology.world_size() != self.world_size or not set(topology.axes) <= set(_AXES):
            raise ConfigAssertionError(
                f"The topology is {topology}, and the job has {self.world_size} processes. Give one with a place for "
                f"each process, and axes among {_AXES}."
            )
        new_group = functools.cache(dist.new_group)

        def peers(*axes: str) -> Peers:
            groups = [(ranks, new_group(tuple(ranks))) for ranks in topology.groups_along(*axes)]
            ranks, group = next(pair for pair in groups if self.global_rank in pair[0])
            return Peers(ranks, ranks.index(self.global_rank), group)

        self.stages, self.replicas, self.slices = map(peers, _AXES)
        self.whole = peers("pipe", "model")
        self.stage_id, self.data_parallel_id = self.stages.position, self.replicas.position
        self.pipe_parallel_size, self.data_parallel_size = self.stages.size, self.replicas.size
        self.model_parallel_size = self.slice_parallel_size = self.slices.size
        self.pp_group, self.dp_group = self.stages.ranks, self.replicas.ranks
        self.is_first_stage, self.is_last_stage = self.stage_id == 0, self.stage_id == self.stages.size - 1

    def topology(self) -> ProcessTopology:
        return self._topo

    def get_global_rank(self) -> int:
        return self.global_rank

    def stage_to_global(self, stage_id: int, **coords: int) -> int:
        """The process of another stage, which is otherwise in the same place but for `coords`."""
        place = dict(zip(self._topo.axes, self._topo.get_coord(self.global_rank), strict=True))
        return self._topo.get_rank(**place | coords | {"pipe": stage_id})

    get_stage_id = get_pipe_parallel_rank = get_pipeline_model_parallel_rank = _reading("stages", "position")
    get_pipe_parallel_world_size = get_pipeline_model_parallel_world_size = _reading("stages", "size")
    get_pipe_parallel_group = _reading("stages", "group")
    get_data_parallel_id = get_data_parallel_rank = _reading("replicas", "position")
    get_data_parallel_world_size = _reading("replicas", "size")
    get_data_parallel_group = _reading("replicas", "group")
    get_data_parallel_group_ranks = _reading("replicas", "ranks")
    get_slice_parallel_rank = get_tensor_model_parallel_rank = _reading("slices", "position")
    get_slice_parallel_world_size = get_tensor_model_parallel_world_size = _reading("slices", "size")
    get_slice_parallel_group = _reading("slices", "group")
    get_model_parallel_rank = _reading("whole", "position")
    get_model_parallel_world_size = _reading("whole", "size")
    get_model_parallel_group = _reading("whole", "group")
