"""The part of DeepSpeed's accelerator that programs use to pick a device and a backend."""

import functools
import os

import torch

from stagewise.utils import accelerator


class Accelerator:
    """Stands for CUDA if there is a GPU, and otherwise for the CPU."""

    def device_name(self, device_index: int | None = None) -> str:
        if not accelerator.count():
            return "cpu"
        return "cuda" if device_index is None else f"cuda:{device_index}"

    def device_count(self) -> int:
        return accelerator.count() or 1

    def current_device(self) -> int:
        """Return the index of the current GPU. Without one, DeepSpeed returns the local rank."""
        return torch.accelerator.current_device_index() if accelerator.count() else get_local_rank()

    def current_device_name(self) -> str:
        return self.device_name(self.current_device())

    def set_device(self, device_index: int) -> None:
        torch.get_device_module(self.device_name()).set_device(device_index)

    def synchronize(self, device_index: int | None = None) -> None:
        torch.get_device_module(self.device_name()).synchronize(device_index)

    def empty_cache(self) -> None:
        if accelerator.count():
            torch.accelerator.empty_cache()

    def manual_seed(self, seed: int) -> None:
        module = torch.get_device_module("cuda") if accelerator.count() else torch
        module.manual_seed(seed)

    def manual_seed_all(self, seed: int) -> None:
        if accelerator.count():
            torch.get_device_module("cuda").manual_seed_all(seed)
        else:
            torch.manual_seed(seed)

    def is_available(self) -> bool:
        return True

    def communication_backend_name(self) -> str:
        return "nccl" if accelerator.count() else "gloo"


@functools.cache
def get_accelerator() -> Accelerator:
    return Accelerator()


def get_local_rank() -> int:
    """Return this process's rank within its host, or 0 if no launcher has set one."""
    return int(os.environ.get("LOCAL_RANK", 0))


def local_device() -> torch.device:
    """Return the GPU of this process's local rank, or the CPU. Processes share GPUs if there are too few."""
    return torch.device(get_accelerator().device_name(get_local_rank() % get_accelerator().device_count()))
