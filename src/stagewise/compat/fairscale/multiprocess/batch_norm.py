"""The batch norm that a pipe uses with `deferred_batch_norm=True`.

Stagewise's `batch_norm="deferred"` would give other results: FairScale stores the biased variance, and takes a batch to
have ended after a fixed number of calls.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from stagewise.compat.fairscale.checkpointing import is_recomputing

_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_REUSED_TENSORS = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")


class DeferredBatchNorm(nn.BatchNorm1d):
    """Normalises each microbatch by itself, and updates the running statistics after every `chunks` calls.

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
        self.chunks = chunks
        self.tracked = 0
        self.counter = 0
        for name in ("sum", "sum_squares"):
            self.register_buffer(name, torch.zeros(num_features))

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return F.batch_norm(input, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)
        if not is_recomputing() and self._track(input):
            self._commit()
        return F.batch_norm(input, None, None, self.weight, self.bias, training=True, momentum=0.0, eps=self.eps)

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
        for name in _REUSED_TENSORS:
            setattr(deferred, name, getattr(module, name))
        return deferred.train(module.training)

    def _track(self, input: Tensor) -> bool:
        """Add a microbatch to the sums, and return whether it ends a batch. `counter` counts each feature's values."""
        input = input.detach().to(self.sum.dtype)
        reduced_dims = [0, *range(2, input.ndim)]
        self.sum.add_(input.sum(reduced_dims))
        self.sum_squares.add_(input.square().sum(reduced_dims))
        self.tracked += 1
        self.counter += input.numel() // self.num_features
        return self.tracked == self.chunks

    def _commit(self) -> None:
        """Update the running statistics from the sums, and clear those."""
        self.num_batches_tracked.add_(1)
        weight = 1 / float(self.num_batches_tracked) if self.momentum is None else self.momentum
        mean = self.sum / self.counter
        self.running_mean.lerp_(mean, weight)
        self.running_var.lerp_(self.sum_squares / self.counter - mean.square(), weight)
        self.sum.zero_()
        self.sum_squares.zero_()
        self.tracked = 0
        self.counter = 0
