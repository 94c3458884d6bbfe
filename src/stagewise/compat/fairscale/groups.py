"""The process groups of `fairscale.nn.model_parallel`, where "model parallel" means tensor parallel.

FairScale's getters take no arguments, so the groups are global to the process.
"""

import torch
import torch.distributed as dist

_AXES = ("data", "pipeline", "model")
_groups: dict[str, dist.ProcessGroup] = {}


def initialize_model_parallel(
    model_parallel_size: int = 1,
    pipeline_length: int = 1,
    *,
    model_parallel_size_: int | None = None,
    model_parallel_backend: str | None = None,
    pipeline_backend: str | None = None,
    ddp_backend: str | None = None,
) -> None:
    """Create the data-, pipeline- and tensor-parallel groups. Every process of the job must call this.

    The global ranks form a grid of shape (replicas, stages, tensor-parallel ranks), so that the members of a
    tensor-parallel group are neighbours. FairScale's releases spell the first argument in two ways, and both work.
    """
    if not dist.is_initialized():
        raise AssertionError("There is no process group yet. Call torch.distributed.init_process_group first.")
    if _groups:
        raise AssertionError("The parallel groups are already initialized. Call destroy_model_parallel first.")
    world = dist.get_world_size()
    tp_size = min(model_parallel_size_ or model_parallel_size, world)
    if min(tp_size, pipeline_length) < 1 or world % (tp_size * pipeline_length):
        raise AssertionError(f"{world} processes are not divisible into {pipeline_length} stages of {tp_size} shards.")
    grid = torch.arange(world, device="cpu").view(-1, pipeline_length, tp_size)
    for axis, backend in enumerate((ddp_backend, pipeline_backend, model_parallel_backend)):
        members = grid.movedim(axis, -1).flatten(end_dim=1).tolist()
        _groups[_AXES[axis]], _ = dist.new_subgroups_by_enumeration(members, backend=backend)


def model_parallel_is_initialized() -> bool:
    return bool(_groups)


def destroy_model_parallel() -> None:
    """Forget the groups, so that `initialize_model_parallel` may be called again."""
    _groups.clear()


def get_pipeline_parallel_group() -> dist.ProcessGroup:
    return _group("pipeline")


def get_pipeline_parallel_ranks() -> list[int]:
    return dist.get_process_group_ranks(_group("pipeline"))


def get_data_parallel_group() -> dist.ProcessGroup:
    return _group("data")


def get_data_parallel_rank() -> int:
    return _group("data").rank()


def get_data_parallel_world_size() -> int:
    return _group("data").size()


def get_model_parallel_group() -> dist.ProcessGroup:
    return _group("model")


def get_model_parallel_rank() -> int:
    return _group("model").rank()


def get_model_parallel_world_size() -> int:
    return _group("model").size()


def get_model_parallel_src_rank() -> int:
    """Return the global rank of the first process in this process's tensor-parallel group."""
    return dist.get_global_rank(_group("model"), 0)


def _group(axis: str) -> dist.ProcessGroup:
    if axis not in _groups:
        raise AssertionError(f"The {axis} parallel group is not initialized. Call initialize_model_parallel first.")
    return _groups[axis]
