"""`fairscale.optim.GradScaler`."""

from typing import Any

import torch


class GradScaler(torch.amp.GradScaler):
    """torch's, which here takes fp16 gradients too. For a `device` of "cuda", it is off where there is no GPU."""

    def __init__(self, *args: Any, device: str = "cuda", **kwargs: Any) -> None:
        super().__init__(device, *args, **kwargs)

    def _unscale_grads_(self, optimizer: Any, inv_scale: Any, found_inf: Any, allow_fp16: bool) -> Any:
        return super()._unscale_grads_(optimizer, inv_scale, found_inf, allow_fp16=True)
