"""DeepSpeed's functions for activation recomputation."""

import warnings
from collections.abc import Callable
from typing import Any

import torch.utils.checkpoint


def checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run `function` with activation recomputation. As in DeepSpeed, a tuple of one result becomes that result.

    This is the non-reentrant kind. The reentrant kind loses the gradients of layers whose inputs need none.
    """
    return unwrapped(torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False, **kwargs))


def unwrapped(value: Any) -> Any:
    """Return the only item of a tuple that has one, and any other value as it is."""
    return value[0] if isinstance(value, tuple) and len(value) == 1 else value


def configure(mpu_: Any, *args: Any, **kwargs: Any) -> None:
    """Accept DeepSpeed's settings. They say where recomputation keeps its inputs, and so change no result."""
    if ignored := [name for name in ("partition_activations", "checkpoint_in_cpu") if kwargs.get(name)]:
        warnings.warn(f"These settings have no effect on Stagewise: {', '.join(ignored)}.", stacklevel=2)


def reset() -> None:
    """Do nothing, since recomputation keeps no buffers between batches."""
