"""Which device each rank gets."""

import os
from collections.abc import Sequence

import torch

from stagewise.errors import ConfigError, unknown

Device = str | torch.device


def devices_for(device: Device | Sequence[Device], ranks: int, own_process: bool) -> list[torch.device]:
    """`own_process`: each rank is a process of a job, and only its own entry matters."""
    if isinstance(device, list | tuple) and len(device) != ranks:
        raise ConfigError(f"device lists {len(device)} devices, but there are {ranks} workers. Give one for each.")
    wanted = device if isinstance(device, list | tuple) else [device] * ranks
    return [
        _device(name, int(os.environ.get("LOCAL_RANK", rank)) if own_process else rank)
        for rank, name in enumerate(wanted)
    ]


def count(device: Device | Sequence[Device]) -> int:
    """How many devices there are to fill, or 0 for the CPU."""
    if isinstance(device, list | tuple):
        return len(device)
    return torch.cuda.device_count() if str(device) != "cpu" else 0


def _device(name: object, position: int) -> torch.device:
    gpus = torch.cuda.device_count()
    kind, _, index = str(name if name != "auto" else "cuda" if gpus else "cpu").partition(":")
    if kind == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or (index and not index.isdigit()):
        raise ConfigError(unknown("device", name, ("auto", "cpu", "cuda")))
    if int(index or 0) >= gpus:
        raise ConfigError(f'device={name!r}, but torch finds {gpus} GPUs here. Name one that exists, or use "cpu".')
    return torch.device("cuda", int(index) if index else position % gpus)
