"""`deferred_batch_norm=True`. Unlike `batch_norm="deferred"`, it keeps the biased variance, and counts calls."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from stagewise.compat.fairscale.checkpointing import is_recomputing

_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_SHARED = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")


class DeferredBatchNorm(nn.BatchNorm1d):
    """Normalises each microbatch by itself, and updates the running statistics once in `chunks` calls.

    It takes inputs of any number of dimensions.
    """

    sum: Tensor
    sum_squares: Tensor
    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor

    def __init__(
        self, num_features: int, eps: float = 1e-5, momentum: float | None = 0.1, affine: bool = True, chunks: int = 1
    ) -> None:
        super().__init__(num_features, eps, momentum, affine)
        self.chunks, self._calls, self._values = chunks, 0, 0
        for name in ("sum", "sum_squares"):
            self.register_buffer(name, torch.zeros(num_features))

    def forward(self, input: Tensor) -> Tensor:
        if self.training and not is_recomputing():
            self._add(input.detach().to(self.sum.dtype))
        mean, variance = (None, None) if self.training else (self.running_mean, self.running_var)
        return F.batch_norm(input, mean, variance, self.weight, self.bias, self.training, 0.0, self.eps)

    @classmethod
    def convert_deferred_batch_norm(cls, module: Any, chunks: int = 1) -> Any:
        """Replace the batch norms that track statistics by deferred ones with the same parameters and buffers."""
        if not (isinstance(module, _NORMS) and module.track_running_stats):
            for name, child in module.named_children():
                module.add_module(name, cls.convert_deferred_batch_norm(child, chunks))
            return module
        if isinstance(module, cls) and module.chunks == chunks:
            return module
        deferred = cls(module.num_features, module.eps, module.momentum, module.affine, chunks).to(module.running_mean)
        for name in _SHARED:
            setattr(deferred, name, getattr(module, name))
        return deferred.train(module.training)

    def _add(self, input: Tensor) -> None:
        others = [0, *range(2, input.ndim)]
        self.sum.add_(input.sum(others))
        self.sum_squares.add_(input.square().sum(others))
        self._calls, self._values = self._calls + 1, self._values + input.numel() // self.num_features
        if self._calls == self.chunks:
            self._update()

    def _update(self) -> None:
        self.num_batches_tracked.add_(1)
        weight = 1 / float(self.num_batches_tracked) if self.momentum is None else self.momentum
        mean = self.sum / self._values
        self.running_mean.lerp_(mean, weight)
        self.running_var.lerp_(self.sum_squares / self._values - mean.square(), weight)
        self.sum.zero_()
        self.sum_squares.zero_()
        self._calls = self._values = 0
