"""Give an optimizer the attributes of the wrapper that DeepSpeed puts around it for ZeRO, fp16 and bf16."""

from typing import Any

from torch.optim import Optimizer

from stagewise.compat.deepspeed.config.settings import Config
from stagewise.compat.deepspeed.errors import NotCoveredError
from stagewise.compat.deepspeed.guards import KERNEL_UNUSED, WRAPPER_FIXED, WRAPPER_UNUSED
from stagewise.compat.deepspeed.optim.optimizers import FusedAdam, FusedLamb, FusedLion
from stagewise.compat.overrides import Guard

_WRAPPER_GUARD = Guard(Optimizer, WRAPPER_UNUSED, WRAPPER_FIXED)
_KERNEL_GUARD = Guard(Optimizer, KERNEL_UNUSED)


def publish(optimizer: Optimizer, config: Config, scale: float, overflow: bool = False) -> None:
    """Set the attributes that programs read from the wrapper, if DeepSpeed has one with this configuration."""
    if not (config.zero_stage or config.dtype):
        return
    attributes = vars(optimizer)
    attributes.update(cur_scale=scale, loss_scale=scale, overflow=overflow)
    attributes.setdefault("clip_grad", config.clip_norm)
    if "optimizer" not in attributes:
        attributes["optimizer"] = _inner(optimizer)
    _WRAPPER_GUARD.fix(optimizer)


def check_optimizer(optimizer: Any, config: Config) -> None:
    """Refuse what is no optimizer, and what the program has replaced in the wrapper or in a fused optimizer."""
    if not isinstance(optimizer, Optimizer):
        raise NotCoveredError(f"engine.optimizer is a {type(optimizer).__name__}. Give a torch.optim.Optimizer.")
    if config.zero_stage or config.dtype:
        _WRAPPER_GUARD.check(optimizer)
    if isinstance(optimizer, FusedAdam | FusedLamb | FusedLion):
        _KERNEL_GUARD.check(optimizer)


def _inner(optimizer: Optimizer) -> Optimizer:
    """Return an optimizer with the very same state, which lacks `.optimizer`, so that a loop that unwraps it ends."""
    inner: Any = object.__new__(type(type(optimizer).__name__, (type(optimizer),), {"optimizer": property()}))
    inner.__dict__ = vars(optimizer)
    return inner
