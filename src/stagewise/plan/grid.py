"""The data and tensor parallelism around a pipeline, and which data-parallel replica owns each parameter."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

SHARDS = ("optimizer", "gradients", "parameters")
"""The values of `shard`, which correspond to ZeRO stages 1, 2 and 3."""
PRECISIONS = ("bf16", "fp16")
OFFLOADS = ("never", "optimizer", "frozen", "all")
"""The values of a plan's `offload`, which say what waits in host memory."""


@dataclass(frozen=True)
class Grid:
    """How many copies of the pipeline run side by side, in what precision, and whether as CUDA graphs.

    The grid informs only the prediction of time and memory. A partition and a schedule are valid on any grid.
    """

    replicas: int = 1
    """The data-parallel size."""
    shard: str | None = None
    """What ZeRO divides among the replicas: "optimizer" state, "gradients" too, or "parameters" too."""
    slices: int = 1
    """The tensor-parallel size."""
    sliced: frozenset[str] = frozenset()
    """The names of the parameters that are divided among the tensor-parallel ranks."""
    precision: str | None = None
    cuda_graphs: bool = field(default=False, metadata={"since_version": 3})
    expert_parallel: int = field(default=1, metadata={"since_version": 7})
    """The number of replicas that divide one set of experts."""
    experts: frozenset[str] = field(default=frozenset(), metadata={"since_version": 7})
    """The names of the parameters that those replicas divide."""

    @property
    def shards_gradients(self) -> bool:
        """Whether this is ZeRO-2 or ZeRO-3."""
        return self.replicas > 1 and self.shard in ("gradients", "parameters")

    @property
    def replays(self) -> bool:
        """Whether stages that keep their activations are captured as CUDA graphs."""
        return self.cuda_graphs and self.slices == 1 and self.shard in (None, "optimizer")


def owners(sizes: Mapping[str, int], holders: Mapping[str, tuple[int, ...]], replicas: int) -> dict[str, int]:
    """Choose the replica that owns each parameter in `sizes`. It owns it on all the pipeline ranks in `holders`.

    Owners matter wherever ZeRO cannot divide a parameter, and whenever a whole one must be in one place.

    Each parameter goes to the replica that owns the fewest bytes on those ranks. Tied weights go first, while they
    still have a free choice, and then the largest. The result does not depend on the order of `sizes`.
    """
    loads: dict[int, list[int]] = defaultdict(lambda: [0] * replicas)
    owner_of = {}
    for name in sorted(sizes, key=lambda name: (-len(holders[name]), -sizes[name], name)):
        rank_loads = [loads[rank] for rank in holders[name]]
        fullest = rank_loads[0] if rank_loads else [0]
        if len(rank_loads) > 1:
            fullest = list(map(max, *rank_loads))
        owner_of[name] = owner = fullest.index(min(fullest))
        for load in rank_loads:
            load[owner] += sizes[name]
    return owner_of
