"""Make the job's default process group, and run code that must succeed or fail in all processes together."""

import datetime
import logging
import os
from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist

import stagewise as sw
from stagewise.compat.deepspeed.accelerator import get_accelerator, local_device
from stagewise.compat.deepspeed.errors import ConfigAssertionError
from stagewise.utils import accelerator

logger = logging.getLogger(__name__)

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
    if auto_mpi_discovery:
        _adopt_mpi_variables()
    accelerator.use(local_device())
    backend = _usable_backend(dist_backend)
    if init_method is None and world_size < 0 and os.environ.get("WORLD_SIZE", "1") == "1":
        logger.info("No launcher has set up other processes, so this one is the whole job.")
        os.environ.setdefault("RANK", "0")
        os.environ.setdefault("WORLD_SIZE", "1")
        os.environ.setdefault("LOCAL_RANK", "0")
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
    else:
        os.environ.setdefault("MASTER_PORT", str(distributed_port))
        dist.init_process_group(backend, init_method, timeout, world_size, rank)


def _adopt_mpi_variables() -> None:
    """Set torch's rank variables from those of an MPI launcher, where they are not set already."""
    for name, mpi_names in _FROM_MPI.items():
        for mpi_name in mpi_names:
            if mpi_name in os.environ:
                os.environ.setdefault(name, os.environ[mpi_name])


def _usable_backend(backend: str | None) -> str:
    """Return `backend` if it can run here, or else the default. Programs often name the one for their author's GPUs."""
    lacks_gpu = "nccl" in str(backend).lower() and not accelerator.count()
    if backend is None or lacks_gpu or not dist.is_backend_available(backend):
        default = get_accelerator().communication_backend_name()
        logger.info("Using the backend %s, where the program gave dist_backend=%r.", default, backend)
        return default
    return backend


def in_any_process(condition: bool) -> bool:
    """Return whether `condition` holds in some process. All processes must call this together."""
    device = torch.device("cpu") if "gloo" in dist.get_backend() else local_device()
    count = torch.tensor(int(condition), device=device)
    dist.all_reduce(count)
    return bool(count)


def run_on_all(work: Callable[[], T]) -> T:
    """Return `work()`, or raise in every process if it fails in any, so that none is left waiting.

    All processes must call this together. One that failed raises its own error, and the others raise `sw.RankError`.
    """
    failure = report = None
    try:
        result = work()
    except Exception as error:
        failure = error
        report = f"{type(error).__name__}: {error}"
    reports: list[str | None] = [None] * dist.get_world_size()
    dist.all_gather_object(reports, report)
    if failure is not None:
        raise failure
    for rank, report in enumerate(reports):
        if report:
            raise sw.RankError(rank, f"Process {rank} failed with {report}")
    return result
