"""What a pass has done to buffers that several stages have, and to the replicas' batch norms."""

from typing import Any

from torch import Tensor

from stagewise.errors import ConfigError
from stagewise.runtime.engine.batch_norm import NORMS, STATISTICS
from stagewise.runtime.rank import RankState
from stagewise.runtime.tracking.snapshot import Snapshot
from stagewise.values.message import pack


def check_shared(part: RankState, before: Snapshot) -> None:
    """Planning keeps the users of a changing buffer together, but it may not have seen this one change."""

    def check() -> None:
        if changed := [name for name in shared if name in part.param_placement.held and before.changed(name)]:
            raise ConfigError(
                f"The buffer {changed[0]} changes during forward, and {shared[changed[0]]} all use it, "
                "so they would see it at different times than the unsplit model. Give a split that keeps its users "
                "in one stage."
            )

    if shared := part.shared_buffers:
        part.context.all_gather_pp("the check of shared buffers", check)


def reconcile(part: RankState, before: Snapshot, pooled: set[str]) -> None:
    """Give the replicas' batch norms the running statistics of all their microbatches in turn."""
    tensors, held = part.tensors, set(part.param_placement.held) - pooled
    norms = {
        module: [tensors.names.get(f"{path}.{key}".lstrip("."), "") for key in STATISTICS]
        for path, module in part.front.root.named_modules()
        if isinstance(module, NORMS)
    }
    norms = {norm: names for norm, names in norms.items() if held.issuperset(names)}
    if not norms:
        return
    own = {name: tensors[name].clone() for names in norms.values() for name in names if before.changed(name)}
    changes = part.context.dp_group.exchange("reconciling buffers", pack([own]))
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
