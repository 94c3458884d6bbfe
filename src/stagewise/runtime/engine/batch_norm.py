"""`batch_norm="deferred"`: normalise each microbatch by itself, but update the running statistics once, from all."""

import functools
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from stagewise import private
from stagewise.model import scope
from stagewise.model.overrides import Overrides
from stagewise.model.state.tensors import Tensors
from stagewise.parallel.group import Group
from stagewise.runtime.tracking.snapshot import Snapshot
from stagewise.values.message import pack

NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class DeferredStatistics:
    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._norms = [m for m in modules if isinstance(m, NORMS) and m.training and m.track_running_stats]
        # By layer and by which call of a forward it is: each microbatch's count, mean and variance.
        self._seen: dict[tuple[Any, int], list[tuple[int, Tensor, Tensor]]] = {}
        self.pooled: set[str] = set()
        """The tensors of the layers whose statistics `commit` has made."""

    def gathering(self) -> Overrides:
        """Around a microbatch's forward, but not around its recomputation."""
        calls: Counter[nn.Module] = Counter()
        return Overrides((n, "forward", functools.partial(self._forward, n, n.forward, calls)) for n in self._norms)

    def commit(self, before: Snapshot, tensors: Tensors, replicas: Group) -> None:
        """Replace the microbatches' updates with the one that the whole batch would have made."""
        if not self._norms:
            return
        own, self._seen = {(self._norms.index(norm), call): parts for (norm, call), parts in self._seen.items()}, {}
        seen: dict[tuple[Any, int], list[tuple[int, Tensor, Tensor]]] = {}
        for (found,) in replicas.exchange("pooling statistics", pack([own])):
            for (index, call), parts in found.items():
                seen.setdefault((self._norms[index], call), []).extend(parts)
        names = [name for norm, _ in seen for name in tensors.within(norm)]
        before.restore(names)
        for (norm, _), parts in seen.items():
            count = sum(size for size, _, _ in parts)
            mean = sum(size * own for size, own, _ in parts) / count
            squares = sum(size * (variance + (own - mean) ** 2) for size, own, variance in parts)
            norm.num_batches_tracked += 1
            factor = 1 / float(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
            for running, new in ((norm.running_mean, mean), (norm.running_var, squares / (count - 1))):
                running.data.copy_((1 - factor) * running + factor * new)
        self.pooled |= set(names)

    def _forward(self, norm: nn.Module, forward: Any, calls: Counter[nn.Module], input: Tensor) -> Tensor:
        if not ((running := scope.current()) and running.muted):
            with private.no_modes(), torch.no_grad():
                wide = input.to(torch.promote_types(input.dtype, torch.float32))
                variance, mean = torch.var_mean(wide, [0, *range(2, input.ndim)], correction=0)
                self._seen.setdefault((norm, calls[norm]), []).append((input.numel() // len(mean), mean, variance))
            calls[norm] += 1
        return forward(input)
