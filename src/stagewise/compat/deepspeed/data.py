"""Loaders of microbatches."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler

from stagewise.compat.deepspeed.config.settings import Config
from stagewise.compat.deepspeed.distributed.grid import Peers


class RepeatingLoader:
    """Starts `loader` again whenever it ends."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader, self.data_iter = loader, iter(loader)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        for item in self.data_iter:
            return item
        self.data_iter = iter(self.loader)
        return next(self.data_iter)


def replica_loader(
    dataset: Any, config: Config, replicas: Peers, collate: Any, device: torch.device
) -> DataLoader[Any]:
    """One replica's share, unshuffled. Processes that load would take cores from a model on the CPU."""
    gpu = device.type == "cuda"
    return DataLoader(
        dataset,
        config.rows,
        sampler=DistributedSampler(dataset, replicas.size, replicas.position, shuffle=False),
        collate_fn=collate,
        drop_last=config.drop_last,
        num_workers=2 * gpu,
        pin_memory=gpu,
    )


def mapped(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Applied to each tensor within `value`. Lists become tuples."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        return tuple(mapped(function, item) for item in value)
    return {key: mapped(function, item) for key, item in value.items()} if isinstance(value, Mapping) else value
