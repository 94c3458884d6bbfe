"""Keep batch norm's running statistics right across microbatches and replicas.

By default each microbatch updates the statistics, and `reconcile` combines the replicas' updates. With
`batch_norm="deferred"`, each microbatch is still normalised by itself, but the statistics are updated once, from all.
"""

import functools
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from stagewise import private
from stagewise.model import scope
from stagewise.model.state.tensors import Tensors
from stagewise.parallel.group import Group
from stagewise.runtime.local_model import LocalModel
from stagewise.runtime.tracking.snapshot import Snapshot
from stagewise.utils.overrides import Overrides

NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class DeferredStatistics:
    """Collects the statistics of each microbatch during one pass, for the batch norms among `modules`."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._norms: list[Any] = [m for m in modules if isinstance(m, NORMS) and m.training and m.track_running_stats]
        self._moments: dict[tuple[int, int], list[tuple[int, Tensor, Tensor]]] = {}
        """Each microbatch's count, mean and variance, by the norm's index and the number of its call in a forward."""
        self.pooled: set[str] = set()
        """The names of the tensors of the norms that `commit` has updated."""

    def gathering(self, microbatch: int) -> Overrides:
        """Return a context that collects statistics. It belongs around a forward, but not around a recomputation."""
        calls: Counter[int] = Counter()
        return Overrides(
            (norm, "forward", functools.partial(self._forward, index, norm.forward, calls))
            for index, norm in enumerate(self._norms)
        )

    def commit(self, before: Snapshot, tensors: Tensors, dp_group: Group) -> None:
        """Replace the microbatches' updates with the one that the whole batch would have made, on all replicas."""
        if not self._norms:
            return
        by_call: dict[tuple[Any, int], list[tuple[int, Tensor, Tensor]]] = {}
        for replica_moments in dp_group.all_gather_object("pooling statistics", self._moments):
            for (index, call), moments in replica_moments.items():
                by_call.setdefault((self._norms[index], call), []).extend(moments)
        self._moments = {}
        names = [name for norm, _ in by_call for name in tensors.within(norm)]
        before.restore(names)
        for (norm, _), moments in by_call.items():
            count = sum(size for size, _, _ in moments)
            batch_mean = sum(size * mean for size, mean, _ in moments) / count
            squares = sum(size * (variance + (mean - batch_mean) ** 2) for size, mean, variance in moments)
            norm.num_batches_tracked += 1
            factor = 1 / float(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
            for running, new in ((norm.running_mean, batch_mean), (norm.running_var, squares / (count - 1))):
                running.data.copy_((1 - factor) * running + factor * new)
        self.pooled.update(names)

    def _forward(self, index: int, forward: Any, calls: Counter[int], input: Tensor) -> Tensor:
        current = scope.current()
        if not (current and current.muted):  # an earlier stage has counted a call that is being replayed
            with private.no_modes(), torch.no_grad():
                wide = input.to(torch.promote_types(input.dtype, torch.float32))
                variance, mean = torch.var_mean(wide, [0, *range(2, input.ndim)], correction=0)
                self._moments.setdefault((index, calls[index]), []).append((input.numel() // len(mean), mean, variance))
            calls[index] += 1
        return forward(input)


def reconcile(model: LocalModel, before: Snapshot, pooled: set[str]) -> None:
    """Give each replica the running statistics that one loop over all replicas' microbatches would leave.

    `pooled` names the tensors to skip, since `DeferredStatistics` has updated them. All replicas must call this.
    """
    tensors, held = model.tensors, set(model.param_placement.held) - pooled
    norms = {
        module: [tensors.names.get(f"{path}.{key}".lstrip("."), "") for key in STATISTICS]
        for path, module in model.front.root.named_modules()
        if isinstance(module, NORMS)
    }
    norms = {norm: names for norm, names in norms.items() if held.issuperset(names)}
    if not norms:
        return
    statistics = [name for names in norms.values() for name in names]
    changed = {name: tensors[name].clone() for name in before.changed(statistics)}
    by_replica = model.context.dp_group.all_gather_object("reconciling buffers", changed)
    for norm, names in norms.items():
        if any(names[2] in values for values in by_replica):  # some replica has counted a batch
            before.restore(names)
            start = [tensors[name].clone() for name in names]
            for values in by_replica:
                _append_updates(norm, start, [values.get(name, old) for name, old in zip(names, start, strict=True)])


def _append_updates(norm: Any, start: list[Tensor], end: list[Tensor]) -> None:
    """Update the norm as if it now ran the microbatches that took one replica's `STATISTICS` from `start` to `end`."""
    counted, first, last = int(norm.num_batches_tracked), int(start[2]), int(end[2])
    if last == first:
        return
    for running, old, new in zip((norm.running_mean, norm.running_var), start, end, strict=False):
        if norm.momentum is None:  # a cumulative average
            running.data.copy_((counted * running + last * new - first * old) / (counted + last - first))
        else:
            running.data.copy_(new + (1 - norm.momentum) ** (last - first) * (running - old))
    norm.num_batches_tracked.data += last - first
