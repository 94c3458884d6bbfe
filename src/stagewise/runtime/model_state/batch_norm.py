"""Batch norm's running statistics, across microbatches and replicas.

With `batch_norm="deferred"`, each microbatch is normalised by itself, but the statistics are updated once, from all.
"""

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
from stagewise.runtime.local_model import LocalModel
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

    def gathering(self, microbatch: int) -> Overrides:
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


def reconcile(model: LocalModel, before: Snapshot, pooled: set[str]) -> None:
    """Give the replicas' batch norms the running statistics of all their microbatches in turn."""
    tensors, held = model.tensors, set(model.param_placement.held) - pooled
    norms = {
        module: [tensors.names.get(f"{path}.{key}".lstrip("."), "") for key in STATISTICS]
        for path, module in model.front.root.named_modules()
        if isinstance(module, NORMS)
    }
    norms = {norm: names for norm, names in norms.items() if held.issuperset(names)}
    if not norms:
        return
    own = {name: tensors[name].clone() for names in norms.values() for name in names if before.changed(name)}
    changes = model.context.dp_group.exchange("reconciling buffers", pack([own]))
    for norm, names in norms.items():
        if any(names[2] in found for (found,) in changes):
            before.restore(names)
            start = [tensors[name].clone() for name in names]
            for (found,) in changes:
                _continue(norm, start, [found.get(name, old) for name, old in zip(names, start, strict=True)])


def _continue(norm: Any, start: list[Tensor], end: list[Tensor]) -> None:
    """Go on as if the microbatches that led one replica from `start` to `end` came after those already counted."""
    counted, first, last = int(norm.num_batches_tracked), int(start[2]), int(end[2])
    if last == first:
        return
    for running, old, new in zip((norm.running_mean, norm.running_var), start, end, strict=False):
        if norm.momentum is None:
            running.data.copy_((counted * running + last * new - first * old) / (counted + last - first))
        else:
            running.data.copy_(new + (1 - norm.momentum) ** (last - first) * (running - old))
    norm.num_batches_tracked.data += last - first
