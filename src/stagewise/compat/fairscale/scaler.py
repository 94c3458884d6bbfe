"""The stand-in for `fairscale.optim.GradScaler`."""

from typing import Any

import torch


class GradScaler(torch.amp.GradScaler):
    """A `torch.amp.GradScaler` that also unscales fp16 gradients.

    With the default `device` of "cuda", it is disabled on a machine without a GPU.
    """

    def __init__(self, *args: Any, device: str = "cuda", **kwargs: Any) -> None:
        super().__init__(device, *args, **kwargs)

    def _unscale_grads_(self, optimizer: Any, inv_scale: Any, found_inf: Any, allow_fp16: bool) -> Any:
        return super()._unscale_grads_(optimizer, inv_scale, found_inf, allow_fp16=True)
