"""The optimizer, learning-rate schedule and precision that `stagewise train` uses and `stagewise plan` assumes."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

import stagewise as sw
from stagewise.utils import accelerator


def adamw(rate: float) -> Callable[[Any], torch.optim.Optimizer]:
    """Return a function that makes AdamW, without weight decay, from parameters."""
    return functools.partial(torch.optim.AdamW, lr=rate, weight_decay=0.0, fused=True)


def param_groups(weight_decay: float) -> Callable[[str, Any], dict[str, float] | None] | None:
    """Return the pipeline's `param_groups` under which matrices decay, and biases and the weights of norms do not."""
    if not weight_decay:
        return None
    return lambda _, parameter: {"weight_decay": weight_decay} if parameter.ndim > 1 else None


def scheduler(warmup: float, decay: str, total: int) -> Callable[[torch.optim.Optimizer], Any]:
    """Return a function that makes a scheduler whose rate rises linearly for `warmup` steps, and then decays.

    A `warmup` below 1 is a share of the `total` steps. With any `decay` but "none", the rate reaches 0 after those.
    """
    rising = math.ceil(round(warmup * total, 6)) if warmup < 1 else warmup

    def factor(updates: int) -> float:
        if updates < rising or decay == "none":
            return min(1.0, (updates + 1) / max(rising, 1))
        progress = min(1.0, (updates - rising) / max(total - rising, 1))
        return 1 - progress if decay == "linear" else (1 + math.cos(math.pi * progress)) / 2

    return lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, factor)


def clip_norm(wanted: float | None, schedule: str) -> float | None:
    """Return the limit on the gradient norm. An asynchronous schedule has none, as it never has the whole gradient."""
    if wanted is not None:
        return wanted or None
    return None if sw.make_schedule(schedule, 1, 1).asynchronous else 1.0


def weight_dtype(config: Any, precision: str, lora: bool) -> torch.dtype:
    """Return the dtype in which to hold the base model's weights.

    Trained weights are held in float32. Frozen weights that were saved in bfloat16 gain nothing from float32, if the
    arithmetic is in bfloat16 too.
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
