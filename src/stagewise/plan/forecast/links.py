"""Time the traffic that runs beside a rank's actions: with its replicas, and from host memory."""

from collections.abc import Sequence

from stagewise.plan.actions import Action
from stagewise.plan.forecast.offloading import OffloadCosts
from stagewise.plan.forecast.replicas import ReplicaCosts
from stagewise.plan.programs.collectives import Gather, Reduce, collectives_between
from stagewise.plan.spec import PlanSpec


class Links:
    """One rank's links. On each, the transfers run one after the other.

    Collectives through a CPU's shared memory take the rank's own time instead, since its own core does the copying.
    """

    def __init__(
        self, plan: PlanSpec, replicas: ReplicaCosts, offload: OffloadCosts, rank: int, order: Sequence[Action]
    ) -> None:
        self._replicas, self._offload, self._rank, self._order = replicas, offload, rank, order
        self._reshards, self._fetches = plan.reshards, plan.offloads_frozen
        self._overlaps = bool(plan.machine and (plan.machine.host_link or plan.machine.replica_link))
        in_parts = any(len(plan.parts[stage]) > 1 for stage in plan.rank_stages[rank])
        self.collectives = collectives_between(order, rank, plan.weight_groups, in_parts)
        self._gathered_at: dict[int, float] = {}
        self._fetched_at = self._reduced_at = self.free_at = 0.0

    def start(self, position: int, clock: float) -> float:
        """Start the transfers before an action at the time `clock`, and return when that action may begin."""
        gathered_at = self._gathered_at.copy()  # Except at the start, a gather that begins now is for the next action.
        for collective in self.collectives[position]:
            if isinstance(collective, Reduce) and self._reshards:
                clock = max(clock, self._reduced_at)
            traffic = self._replicas.traffic(collective, self._rank)
            if traffic.calls:
                self.free_at = max(self.free_at, clock) + self._replicas.seconds(traffic)
            if isinstance(collective, Gather):
                self._fetched_at = max(self._fetched_at, clock) + self._offload.fetch_seconds(collective.stages)
                arrival = self._fetched_at if self._fetches else self.free_at
                self._gathered_at.update(dict.fromkeys(collective.stages, arrival))
            elif isinstance(collective, Reduce):
                self._reduced_at = self.free_at
        if position == len(self._order) or not self._overlaps:
            return max(clock, self.free_at)
        kind, stage, _ = self._order[position]
        if kind == "W":
            return clock
        return max(clock, (gathered_at if position else self._gathered_at).get(stage, 0.0))
