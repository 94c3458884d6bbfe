"""The workers as PyTorch's `DeviceMesh`, for the user's own collectives and DTensors."""

import torch
from torch.distributed.device_mesh import DeviceMesh

from stagewise import private
from stagewise.launch.base import Launch
from stagewise.launch.torchrun import Torchrun, job, make_default_group
from stagewise.options import Options

_NAMES = ("pp", "dp", "tp")


def mesh_of(launch: Launch, options: Options) -> DeviceMesh:
    kind, found = launch.call("device_type"), job() if isinstance(launch, Torchrun) else None
    numbers = torch.tensor(options.processes or range(options.workers), device="cpu")
    grid = numbers.view(options.ranks, options.replicas, options.tensor_parallel)
    if found is None or found[1] != options.workers:
        return private.mesh_without_groups(kind, grid, _NAMES, found[0] if found else 0)
    make_default_group()
    return DeviceMesh(kind, grid, mesh_dim_names=_NAMES)
