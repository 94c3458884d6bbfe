"""The optimizer, learning-rate schedule and precision that `stagewise train` uses and `stagewise plan` assumes."""

import functools
from collections.abc import Callable
from typing import Any

import torch

import stagewise as sw
from stagewise.utils import accelerator


def adamw(rate: float) -> Callable[[Any], torch.optim.Optimizer]:
    """Return a function that makes AdamW, without weight decay, from parameters."""
    return functools.partial(torch.optim.AdamW, lr=rate, weight_decay=0.0, fused=True)


def scheduler(warmup: int) -> Callable[[torch.optim.Optimizer], Any]:
    """Return a function that makes a scheduler whose rate rises linearly for `warmup` steps, and then stays."""

    def factor(updates: int) -> float:
        return min(1.0, (updates + 1) / max(warmup, 1))

    return lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, factor)


def clip_norm(schedule: str) -> float | None:
    """Return the limit on the gradient norm. An asynchronous schedule gets none, as it never has the whole gradient."""
    return None if sw.make_schedule(schedule, 1, 1).asynchronous else 1.0


def weight_dtype(config: Any, precision: str, lora: bool) -> torch.dtype:
    """Return the dtype in which to hold the base model's weights.

    Trained weights are held in float32, which takes no more memory than 16 bits with a master. Frozen weights that were
    saved in bfloat16 gain nothing from float32, if the arithmetic is in bfloat16 too.
    """
    return torch.bfloat16 if lora and precision == "bf16" and config.dtype == torch.bfloat16 else torch.float32


def default_precision() -> str:
    """Return "bf16" if there is a GPU that supports it, and otherwise "fp32"."""
    # Unlike other ways to ask, `describe` creates no CUDA context on the first GPU.
    has_bf16 = accelerator.count() and accelerator.describe(torch.device("cuda", 0)).capability >= (8, 0)
    return "bf16" if has_bf16 else "fp32"


def precision_keywords(name: str) -> dict[str, Any]:
    """Return the keywords for `sw.Pipeline` that select the precision `name`."""
    return {} if name == "fp32" else {"precision": name}
