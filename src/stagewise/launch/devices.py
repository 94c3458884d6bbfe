"""Decide which device each worker gets."""

import os
from collections.abc import Sequence

import torch

from stagewise.errors import ConfigError, unknown
from stagewise.utils import accelerator

Device = str | torch.device


def per_worker(device: Device | Sequence[Device], world_size: int) -> Sequence[object]:
    """Return the `device` option with one entry for each worker."""
    entries = device if isinstance(device, list | tuple) else [device] * world_size
    if len(entries) != world_size:
        raise ConfigError(
            f"device lists {len(entries)} devices, but there are {world_size} workers. Give one for each."
        )
    return entries


def devices_for(device: Device | Sequence[Device], world_size: int, in_job: bool) -> list[torch.device]:
    """Return each worker's device. With `in_job`, `LOCAL_RANK` picks the GPU, so only this process's is right."""
    return [
        _resolve(name, int(os.environ.get("LOCAL_RANK", rank)) if in_job else rank)
        for rank, name in enumerate(per_worker(device, world_size))
    ]


def device_count(device: Device | Sequence[Device]) -> int:
    """Return how many devices the `device` option offers to fill with workers, or 0 for the CPU."""
    if isinstance(device, list | tuple):
        return len(device)
    return accelerator.count() if str(device) != "cpu" else 0


def _resolve(name: object, local_rank: int) -> torch.device:
    gpus = accelerator.count()
    kind, _, index = str(name).partition(":")
    if kind == "cpu" or (name == "auto" and not gpus):
        return torch.device("cpu")
    if name != "auto" and (kind != "cuda" or (index and not index.isdigit())):
        raise ConfigError(unknown("device", name, ("auto", "cpu", "cuda")))
    if int(index or 0) >= gpus:
        raise ConfigError(f'device={name!r}, but torch finds {gpus} GPUs here. Name one that exists, or use "cpu".')
    return torch.device("cuda", int(index) if index else local_rank % gpus)
