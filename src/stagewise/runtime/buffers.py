"""What a pass has done to buffers that several stages or replicas have."""

import warnings
from typing import Any

from torch import Tensor

from stagewise import private
from stagewise.errors import ConfigError, listing
from stagewise.runtime.batch_norm import NORMS
from stagewise.runtime.part import Part
from stagewise.runtime.snapshot import Snapshot
from stagewise.values.parcel import pack

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def check_shared(part: Part, before: Snapshot) -> None:
    """Planning keeps the users of a changing buffer together, but it may not have seen this one change."""

    def check() -> None:
        if changed := [name for name in shared if name in part.holdings.held and before.changed(name)]:
            raise ConfigError(
                f"The buffer {changed[0]} changes during forward, and {shared[changed[0]]} all use it, "
                "so they would see it at different times than the unsplit model. Give a split that keeps its users "
                "in one stage."
            )

    if shared := part.shared_buffers:
        part.team.share("the check of shared buffers", check)


def reconcile(part: Part, before: Snapshot, pooled: set[str]) -> None:
    """Make the replicas' buffers one again. Those that no state dict has are taken for caches, and left alone."""
    tensors, held = part.tensors, set(part.holdings.held) - pooled - part.tensors.parameters.keys()
    modules = {path: module for path, module in part.front.root.named_modules() if private.buffer_table(module)}
    names = {
        (path, key): tensors.names[alias]
        for path, module in modules.items()
        for key in private.persistent_buffers(module)
        if tensors.names.get(alias := f"{path}.{key}".lstrip(".")) in held
    }
    if not names:
        return
    own = {name: tensors[name].clone() for name in names.values() if tensors[name] is not None and before.changed(name)}
    changes = part.team.across_replicas.exchange("reconciling buffers", pack([own]))
    left = {name for (found,) in changes for name in found}
    before.restore(left)
    for path, module in modules.items():
        statistics = [names.get((path, key), "") for key in _STATISTICS]
        if isinstance(module, NORMS) and statistics[2] in left:
            start = [tensors[name].clone() for name in statistics]
            for (found,) in changes:
                _continue(module, start, [found.get(name, old) for name, old in zip(statistics, start, strict=True)])
            left -= set(statistics)
    values = {name: [found[name] for (found,) in changes if name in found] for name in sorted(left)}
    for name, versions in values.items():
        part.holdings.store(name, versions[0])
    # Even equal values may be wrong, as counts of rows are.
    if (several := [name for name in values if values[name][1:]]) and not part.team.replica and not part.team.slice:
        warnings.warn(f"Several replicas change {listing(several, 3)}, and only the first one's counts.", stacklevel=1)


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
