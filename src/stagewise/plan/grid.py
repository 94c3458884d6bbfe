"""The pipelines that run a plan side by side: replicas, each of which may be cut into tensor-parallel slices."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

SECOND = {"version": 2}
"""Marks a field that came with grids, in version 2 of the stored format. It is not written while it has its default."""

SHARDS = ("optimizer", "gradients", "parameters")
PRECISIONS = ("bf16", "fp16")


@dataclass(frozen=True)
class Grid:
    """It informs the prediction only: a partition and a schedule are valid on any grid."""

    replicas: int = 1
    shard: str | None = None
    """What only its owner keeps of a parameter: "optimizer" state, "gradients" too, or "parameters" too."""
    slices: int = 1
    sliced: frozenset[str] = frozenset()
    """The parameters that tensor parallelism divides among the slices."""
    precision: str | None = None


def owners(sizes: Mapping[str, int], holders: Mapping[str, tuple[int, ...]], replicas: int) -> dict[str, int]:
    """The replica that owns each parameter in `sizes`, on all ranks that hold it. The order given does not matter.

    Each goes to the replica that owns the least on those ranks: ties first, while they are free to choose, and then
    the largest first.
    """
    loads: dict[int, list[int]] = defaultdict(lambda: [0] * replicas)
    found = {}
    for name in sorted(sizes, key=lambda name: (-len(holders[name]), -sizes[name], name)):
        rows = [loads[rank] for rank in holders[name]]
        fullest = list(map(max, *rows)) if len(rows) > 1 else rows[0] if rows else [0]
        found[name] = owner = fullest.index(min(fullest))
        for row in rows:
            row[owner] += sizes[name]
    return found
