"""How the weights are updated, for `train` and for `plan` alike."""

import functools
from collections.abc import Callable
from typing import Any

import torch

import stagewise as sw


def adamw(rate: float) -> Callable[[Any], torch.optim.Optimizer]:
    return functools.partial(torch.optim.AdamW, lr=rate, weight_decay=0.0, fused=True)


def warmed(warmup: int, done: int) -> float:
    """The share of the learning rate, after so many updates."""
    return min(1.0, (done + 1) / max(warmup, 1))


def scheduler(warmup: int) -> Callable[[torch.optim.Optimizer], Any]:
    return lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: warmed(warmup, done))


def clip_norm(schedule: str) -> float | None:
    """Under an asynchronous schedule, the whole gradient never exists."""
    return None if sw.make_schedule(schedule, 1, 1).asynchronous else 1.0


def weight_dtype(config: Any, precision: str, lora: bool) -> torch.dtype:
    """Small updates would be lost in 16 bits, but frozen weights that were saved so gain nothing by more."""
    return torch.bfloat16 if lora and precision == "bf16" and config.dtype == torch.bfloat16 else torch.float32


def usual_precision() -> str:
    # Only asking for the capability makes no context on the first GPU.
    return "bf16" if torch.cuda.is_available() and torch.cuda.get_device_capability(0) >= (8, 0) else "fp32"


def precision(name: str) -> dict[str, Any]:
    return {} if name == "fp32" else {"precision": name}
