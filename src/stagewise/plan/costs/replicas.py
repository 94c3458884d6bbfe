"""What data parallelism and ZeRO sharding do to a pipeline rank's memory and time."""

from collections.abc import Iterable, Mapping, Sequence

from stagewise.plan.costs.machine import Machine
from stagewise.plan.grid import Grid
from stagewise.plan.units import Unit, tensors_of

GRADIENT_BUCKETS = 16
"""Sharded gradients are sent to their owners whenever 1/GRADIENT_BUCKETS of a rank's gradient bytes has accumulated."""


class ReplicaCosts:
    """The bytes that a pipeline rank stores, and the time of its collectives. Each figure is the worst replica's.

    `stages` has each stage's units as one tensor-parallel rank runs them. `holders` and `owners` are the plan's, and
    `owners` may be empty if there is only one replica.
    """

    def __init__(
        self,
        stages: Sequence[Sequence[Unit]],
        holders: Mapping[str, tuple[int, ...]],
        owners: Mapping[str, int],
        grid: Grid,
        machine: Machine,
    ) -> None:
        self._stages, self._holders, self._owners, self._grid, self._machine = stages, holders, owners, grid, machine
        self._shard = grid.shard if grid.replicas > 1 else None
        self.shards_gradients = self._shard in ("gradients", "parameters")
        self.sizes = tensors_of(unit for units in stages for unit in units)
        self._held: list[list[str]] = [[] for _ in machine.speeds]
        for name in self.sizes:
            for rank in holders[name]:
                self._held[rank].append(name)

    # Memory

    def weight_bytes(self, rank: int, stages: Iterable[int]) -> int:
        """Return the peak bytes of weights and buffers on a rank that runs these stages.

        That includes autocast's 16-bit copies of the trained weights in use. All weights count as in use, except
        under ZeRO-3, where only the largest unit does, for which the rank gathers them.
        """
        in_use = held = self._held[rank]
        size = self._bytes(held)
        if self._shard == "parameters":
            in_use = max(
                (self._parameters(u.tensors) for stage in stages for u in self._stages[stage]), key=self._bytes
            )
            elsewhere = self._bytes(self._parameters(held)) - sum(self._largest_shard(self._parameters(held)))
            size -= max(0, elsewhere - self._bytes(in_use))
        trained = (self.sizes[name] for name in self._trained(in_use))
        float32_elements = (tensor.parameters for tensor in trained if tensor.bytes == 4 * tensor.parameters)
        return size + (2 * sum(float32_elements) if self._grid.precision else 0)

    def gradient_bytes(self, rank: int) -> int:
        """Return the peak bytes of gradients. If they are sharded, that is the owned ones and one full bucket."""
        trained = self._trained(self._held[rank])
        whole = self._bytes(trained)
        if not (self.shards_gradients and trained):
            return whole
        bucket = whole // GRADIENT_BUCKETS + max(self.sizes[name].bytes for name in trained)
        return min(whole, sum(self._largest_shard(trained)) + bucket)

    def updated_bytes(self, rank: int) -> list[int]:
        """Return the size of each parameter that the rank's optimizer updates."""
        updated = [name for name in self._trained(self._held[rank]) if self._holders[name][0] == rank]
        return self._largest_shard(updated) if self._shard else [self.sizes[name].bytes for name in updated]

    # Time

    def gather_seconds(self, stage: int) -> float:
        """Return the time to all-gather a stage's weights, which ZeRO-3 does in each forward and each backward."""
        if self._shard != "parameters":
            return 0.0
        return sum(self._exchange_seconds(self._parameters(unit.tensors)) for unit in self._stages[stage])

    def scatter_seconds(self, stage: int, rank: int) -> float:
        """Return the time to send a stage's sharded gradients to their owners, each time that they are computed.

        They go in buckets, and only the owners of one bucket work at the same time.
        """
        if not self.shards_gradients:
            return 0.0
        bucket_bytes = self._bytes(self._trained(self._held[rank])) / GRADIENT_BUCKETS
        buckets: list[list[str]] = [[]]
        for name in reversed(self._trained(tensors_of(self._stages[stage]))):
            if self._bytes(buckets[-1]) >= bucket_bytes:
                buckets.append([])
            buckets[-1].append(name)
        return sum(map(self._exchange_seconds, buckets))

    def reduce_seconds(self, rank: int) -> float:
        """Return the time to reduce the gradients after the rank's last action. Without ZeRO, it is an all-reduce."""
        if self._grid.replicas == 1 or self.shards_gradients:
            return 0.0
        return self._exchange_seconds(self._trained(self._held[rank])) * (1 if self._shard else 2)

    def broadcast_seconds(self, rank: int) -> float:
        """Return the time to fetch the new weights from their owners after the update, under ZeRO-1 and ZeRO-2."""
        sharded = self._shard in ("optimizer", "gradients")
        return self._exchange_seconds(self._trained(self._held[rank])) if sharded else 0.0

    def _exchange_seconds(self, names: list[str]) -> float:
        """Return the time to move tensors one way between their owners and all the other replicas.

        The replicas pair up in turns, and the owner of the most bytes sets the pace.
        """
        if not names:
            return 0.0
        link = self._machine.replica_link or self._machine.link
        return (self._grid.replicas - 1) * (self._machine.latency + sum(self._largest_shard(names)) / link)

    def _largest_shard(self, names: Iterable[str]) -> list[int]:
        """Return the sizes of those of the tensors that belong to the replica that owns the most bytes of them."""
        by_owner: dict[int, list[int]] = {}
        for name in names:
            by_owner.setdefault(self._owners[name], []).append(self.sizes[name].bytes)
        return max(by_owner.values(), key=sum, default=[])

    def _bytes(self, names: Iterable[str]) -> int:
        return sum(self.sizes[name].bytes for name in names)

    def _parameters(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if self.sizes[name].parameters]

    def _trained(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if self.sizes[name].trained]
