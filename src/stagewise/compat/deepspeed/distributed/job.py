"""Join the job's processes, and keep them in step where one may fail."""

import datetime
import os
from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist

import stagewise as sw
from stagewise.compat.deepspeed.accelerator import get_accelerator, own_device
from stagewise.compat.deepspeed.errors import ConfigAssertionError

_FROM_MPI = {
    "RANK": ("OMPI_COMM_WORLD_RANK", "PMI_RANK"),
    "WORLD_SIZE": ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE"),
    "LOCAL_RANK": ("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID"),
}

T = TypeVar("T")


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int = 29500,
    verbose: bool = True,
    timeout: datetime.timedelta | None = None,
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """Make the default process group, unless there is one. A process that no launcher started is a job by itself."""
    if dist.is_initialized():
        return
    if dist_init_required is False:
        raise ConfigAssertionError("dist_init_required=False, but there is no process group. Leave the argument out.")
    for name, others in _FROM_MPI.items() if auto_mpi_discovery else ():
        for other in filter(os.environ.__contains__, others):
            os.environ.setdefault(name, os.environ[other])
    if (device := own_device()).type == "cuda":
        torch.cuda.set_device(device)
    backend = _usable(dist_backend)
    if init_method is None and world_size < 0 and os.environ.get("WORLD_SIZE", "1") == "1":
        os.environ.update({"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "0"} | dict(os.environ))
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
    else:
        os.environ.setdefault("MASTER_PORT", str(distributed_port))
        dist.init_process_group(backend, init_method, timeout, world_size, rank)


def _usable(backend: str | None) -> str:
    """Programs name the backend of their author's hardware."""
    lacks_gpu = "nccl" in str(backend).lower() and not torch.cuda.is_available()
    if backend is None or lacks_gpu or not dist.is_backend_available(backend):
        return get_accelerator().communication_backend_name()
    return backend


def agreed(work: Callable[[], T]) -> T:
    """Every process does its `work`. If one fails, all raise, and none is left waiting for it."""
    failure = None
    try:
        result = work()
    except Exception as error:
        failure = error
    reports: list[str | None] = [None] * dist.get_world_size()
    dist.all_gather_object(reports, failure and f"{type(failure).__name__}: {failure}")
    if failure:
        raise failure
    for rank, report in enumerate(reports):
        if report:
            raise sw.RankError(rank, f"Process {rank} failed with {report}")
    return result
