"""What replicas, and sharding among them, do to a rank's memory and time. Each figure is that of the worst replica."""

from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING

from stagewise.plan.costs.machine import Machine
from stagewise.plan.units import tensors_of

if TYPE_CHECKING:
    from stagewise.plan.plan import Plan

GATHERED = 16
"""Sharded gradients go to their owners whenever one part in so many of a rank's has gathered."""


class Replicas:
    def __init__(self, plan: "Plan", machine: Machine) -> None:
        self._plan, self._machine, self._count = plan, machine, plan.grid.replicas
        self._shard = plan.grid.shard if self._count > 1 else None
        self.shards_gradients = self._shard in ("gradients", "parameters")
        self._sizes = tensors_of(plan.slice_units)
        self._held: list[list[str]] = [[] for _ in range(plan.ranks)]
        for name in self._sizes:
            for rank in plan.holders[name]:
                self._held[rank].append(name)

    # Bytes

    def weights(self, rank: int) -> int:
        """With the unit that has been fetched, or else with the 16-bit copies, for which all trained ones count."""
        plan, held = self._plan, self._held[rank]
        whole, copied = self._bytes(held), held
        if self._shard == "parameters":
            units = (unit for unit in plan.slice_units if rank in plan.stage_ranks[plan.unit_stages[unit.name]])
            copied = max((self._parameters(unit.tensors) for unit in units), key=self._bytes)
            others = self._bytes(self._parameters(held)) - self._owned(self._parameters(held))
            whole -= max(0, others - self._bytes(copied))
        sizes = map(self._sizes.__getitem__, self._trained(copied))
        wide = (size.parameters for size in sizes if size.bytes == 4 * size.parameters)
        return whole + (2 * sum(wide) if plan.grid.precision else 0)

    def gradients(self, rank: int) -> int:
        whole = self._bytes(trained := self._trained(self._held[rank]))
        if not (self.shards_gradients and trained):
            return whole
        return min(whole, self._owned(trained) + whole // GATHERED + max(self._sizes[name].bytes for name in trained))

    def updated(self, rank: int) -> list[int]:
        """Of each parameter that the optimizer has there."""
        shares: dict[int, list[int]] = {}
        for name in self._trained(self._held[rank]):
            if self._plan.holders[name][0] == rank:
                shares.setdefault(self._plan.owners[name] if self._shard else 0, []).append(self._sizes[name].bytes)
        return max(shares.values(), key=sum, default=[])

    # Seconds

    def fetching(self, stage: int) -> float:
        """The weights, in each forward and each backward."""
        if self._shard != "parameters":
            return 0.0
        return sum(self._passing(self._parameters(self._plan.units[i].tensors)) for i in self._plan.stages[stage])

    def scattering(self, stage: int, rank: int) -> float:
        """The gradients to their owners, in lots, whenever they are computed. Only a lot's owners work at once."""
        if not self.shards_gradients:
            return 0.0
        enough, lots = self._bytes(self._trained(self._held[rank])) / GATHERED, [list[str]()]
        for name in reversed(self._trained(tensors_of(self._plan.units[i] for i in self._plan.stages[stage]))):
            if self._bytes(lots[-1]) >= enough:
                lots.append([])
            lots[-1].append(name)
        return sum(map(self._passing, lots))

    def reducing(self, rank: int) -> float:
        """The gradients, once the rank's last action is done. Unless they are sharded, all get the sums back."""
        if self._count == 1 or self.shards_gradients:
            return 0.0
        return self._passing(self._trained(self._held[rank])) * (1 if self._shard else 2)

    def publishing(self, rank: int) -> float:
        """The new weights from their owners, after the update."""
        return self._passing(self._trained(self._held[rank])) if self._shard in ("optimizer", "gradients") else 0.0

    def _passing(self, names: list[str]) -> float:
        """Between their owners and all others. They meet in turns, and the owner with the most sets the pace."""
        if not names:
            return 0.0
        machine = self._machine
        return (self._count - 1) * (machine.latency + self._owned(names) / (machine.replica_link or machine.link))

    def _owned(self, names: Iterable[str]) -> int:
        shares: Counter[int] = Counter()
        for name in names:
            shares[self._plan.owners[name]] += self._sizes[name].bytes
        return max(shares.values(), default=0)

    def _bytes(self, names: Iterable[str]) -> int:
        return sum(self._sizes[name].bytes for name in names)

    def _parameters(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if self._sizes[name].parameters]

    def _trained(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if self._sizes[name].trained]
