"""The output of a sliced output layer, which stays sliced if the model only takes a cross-entropy of it.

Gathering the logits would cost more memory and traffic than any other tensor. So the model gets lazy logits, behind
which stand only this tensor-parallel rank's classes, and cross-entropy exchanges two numbers for each row.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stagewise.model.lazy_logits import Elementwise, LazyLogits, LogitsSource, Part, TensorFn
from stagewise.model.scope import AbsentTensorUsed


class SlicedSource(LogitsSource):
    """One call of a sliced output layer, which has returned `local`.

    `gather` concatenates the ranks' tensors along the last dimension, differentiably. `weight` is a parameter's name.
    """

    def __init__(self, local: Tensor, rank: int, ranks: int, gather: TensorFn, weight: str) -> None:
        super().__init__(local.shape[-1] * ranks)
        self._local, self._rank, self._ranks, self._gather, self.weight = local, rank, ranks, gather, weight

    def compute_whole(self) -> Tensor:
        return self._gather(self._local)

    def elementwise(self, part: Part, operation: Elementwise, dtype: torch.dtype) -> Part:
        return Part(operation.function(part.local), part.dim, dtype)

    def link(self, part: Part) -> tuple[TensorFn, list[Tensor]]:
        dim, classes, rank = part.dim, self._local.shape[-1], self._rank
        return lambda gradient: gradient.narrow(dim, rank * classes, classes), []

    def give_up(self) -> None:
        raise AbsentTensorUsed(self.weight)

    def cross_entropy(self, logits: LazyLogits, target: Tensor, options: dict[str, Any]) -> Tensor | None:
        if options["weight"] is not None or options["label_smoothing"]:
            return None
        local = logits.part.local
        wide = local.to(torch.promote_types(local.dtype, torch.float32))
        classes, ignored = local.shape[1], target == options["ignore_index"]
        # A label outside all classes goes to the nearest rank, whose lookup then raises.
        is_local = (target.div(classes, rounding_mode="floor").clamp(0, self._ranks - 1) == self._rank) & ~ignored
        picked = wide.gather(1, ((target - self._rank * classes) * is_local).unsqueeze(1)).squeeze(1)
        by_rank = self._gather(torch.stack([wide.logsumexp(1), picked.where(is_local, 0.0)]).unsqueeze(-1))
        log_probabilities = by_rank[1].sum(-1) - by_rank[0].logsumexp(-1)
        reduction = options["reduction"]
        loss = F.nll_loss(log_probabilities.unsqueeze(1), ignored.long(), ignore_index=1, reduction=reduction)
        return loss if torch.is_autocast_enabled(local.device.type) else loss.to(local.dtype)
