"""The part of DeepSpeed's accelerator that programs use to pick a device and a backend."""

import os
import random

import numpy as np
import torch


class Accelerator:
    """Stands for CUDA if there is a GPU, and otherwise for the CPU."""

    def device_name(self, device_index: int | None = None) -> str:
        if not torch.cuda.is_available():
            return "cpu"
        return "cuda" if device_index is None else f"cuda:{device_index}"

    def device_count(self) -> int:
        return torch.get_device_module(self.device_name()).device_count()

    def current_device_name(self) -> str:
        return self.device_name(torch.cuda.current_device() if torch.cuda.is_available() else None)

    def set_device(self, device_index: int) -> None:
        torch.get_device_module(self.device_name()).set_device(device_index)

    def synchronize(self, device_index: int | None = None) -> None:
        torch.get_device_module(self.device_name()).synchronize(device_index)

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()

    def manual_seed(self, seed: int) -> None:
        if torch.cuda.is_available():
            torch.cuda.manual_seed(seed)
        else:
            torch.manual_seed(seed)

    def manual_seed_all(self, seed: int) -> None:
        if torch.cuda.is_available():
            torch.cuda.manual_seed_all(seed)
        else:
            torch.manual_seed(seed)

    def is_available(self) -> bool:
        return True

    def communication_backend_name(self) -> str:
        return "nccl" if torch.cuda.is_available() else "gloo"


def get_accelerator() -> Accelerator:
    return Accelerator()


def get_local_rank() -> int:
    """Return this process's rank within its host, or 0 if no launcher has set one."""
    return int(os.environ.get("LOCAL_RANK", 0))


def local_device() -> torch.device:
    """Return the GPU of this process's local rank, or the CPU. Processes share GPUs if there are too few."""
    accelerator = Accelerator()
    return torch.device(accelerator.device_name(get_local_rank() % accelerator.device_count()))


def set_random_seed(seed: int) -> None:
    """Seed the generators of Python, NumPy and torch."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed % 2**63)
