"""The workers as PyTorch's `DeviceMesh`, for the user's own collectives and DTensors."""

import torch
from torch.distributed.device_mesh import DeviceMesh

from stagewise import private
from stagewise.launch.base import Launch
from stagewise.launch.torchrun import job, make_default_group
from stagewise.options import Options
from stagewise.runtime.worker import Worker

_DIMENSIONS = ("pp", "dp", "tp")


def mesh_of(launch: Launch, options: Options) -> DeviceMesh:
    """Return the mesh of the workers' process numbers. It has process groups only if the workers are a whole job."""
    device_type = launch.call(Worker.device_type)
    processes = torch.tensor(options.processes or range(options.workers), device="cpu")
    grid = processes.view(options.ranks, options.replicas, options.tensor_parallel)
    this_job = job() if launch.several_callers else None
    if this_job is None or this_job[1] != options.workers:
        return private.mesh_without_groups(device_type, grid, _DIMENSIONS, launch.processes[launch.caller])
    make_default_group()
    return DeviceMesh(device_type, grid, mesh_dim_names=_DIMENSIONS)
