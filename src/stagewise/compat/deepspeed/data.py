"""Load microbatches, and transform the tensors within them."""

from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler

from stagewise.compat.deepspeed.config.settings import Config
from stagewise.compat.deepspeed.distributed.grid import ParallelGroup


class RepeatingLoader:
    """An endless iterator that starts `loader` again whenever it ends."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader = loader
        self.data_iter = iter(loader)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            return next(self.data_iter)
        except StopIteration:
            self.data_iter = iter(self.loader)
        return next(self.data_iter)


def replica_loader(
    dataset: Any, config: Config, dp: ParallelGroup, collate_fn: Any, device: torch.device
) -> DataLoader[Any]:
    """Return a loader of this data-parallel rank's microbatches, unshuffled."""
    on_gpu = device.type == "cuda"
    return DataLoader(
        dataset,
        config.micro_batch_size,
        sampler=DistributedSampler(dataset, dp.size, dp.rank, shuffle=False),
        collate_fn=collate_fn,
        drop_last=config.drop_last,
        num_workers=2 if on_gpu else 0,  # Loader processes would take cores from a model on the CPU.
        pin_memory=on_gpu,
    )


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Apply `function` to each tensor within `value`. Lists become tuples. A program's own mapping is left alone."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        return tuple(map_tensors(function, item) for item in value)
    if type(value) is dict:
        return {key: map_tensors(function, item) for key, item in value.items()}
    return value
