"""The input of the schedule search, and the bounds that follow directly from it."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from stagewise.plan.actions import Orders
from stagewise.plan.named.steps import HOLDS, Placement
from stagewise.plan.units import Cost

ROUNDING = 1 + 1e-9
"""Sums of times or sizes within this factor count as equal."""


@dataclass(frozen=True)
class Problem:
    """A chain of stages to be scheduled within a memory limit."""

    placement: Placement
    microbatches: int
    costs: Sequence[Cost]
    """Each stage's times for one microbatch."""
    latency: float
    """The time of a transfer between two ranks."""
    sizes: Sequence[float]
    """Each stage's activation memory for one microbatch, which is held from the start of F to the end of W."""
    limits: Sequence[float]
    """The most activation memory that each rank may hold."""
    spread: tuple[int, Sequence[int]] | None = None
    """A stage whose microbatches run on several ranks, and the rank of each microbatch."""

    def rank_of(self, stage: int, microbatch: int) -> int:
        return self.spread[1][microbatch] if self.spread and stage == self.spread[0] else self.placement[stage]

    def _hosts(self, stage: int) -> Sequence[int]:
        """Return a spread stage's rank for each microbatch, or the one rank of any other stage."""
        return self.spread[1] if self.spread and stage == self.spread[0] else (self.placement[stage],)

    def by_rank(self, amounts: Sequence[float], divided: bool = False) -> list[float]:
        """Add up an amount for each stage by rank.

        A spread stage's amount counts in full on each of its ranks, or with `divided` by their shares of microbatches.
        """
        sums = [0.0] * len(self.limits)
        for stage, amount in enumerate(amounts):
            for rank in set(hosts := self._hosts(stage)):
                sums[rank] += amount * (hosts.count(rank) / len(hosts) if divided else 1)
        return sums

    def loads(self) -> list[float]:
        """Return the least time that each rank spends on a microbatch."""
        return self.by_rank([cost.F + min(cost.B + cost.W, cost.BW) for cost in self.costs], divided=True)

    def lower_bound(self) -> float:
        """Return a makespan that no schedule can beat: a rank waits for its first input, and then does all its work."""
        waits = [math.inf] * len(self.limits)
        clock = 0.0
        for stage, rank in enumerate(self.placement):
            clock += self.latency if stage and self.placement[stage - 1] != rank else 0.0
            for host in self._hosts(stage):
                waits[host] = min(waits[host], clock)
            clock += self.costs[stage].F
        return max(wait + self.microbatches * load for wait, load in zip(waits, self.loads(), strict=True))

    def fits(self, held: Sequence[float]) -> bool:
        """Tell whether each rank's amount in `held` is within its limit."""
        return all(amount <= limit * ROUNDING for amount, limit in zip(held, self.limits, strict=True))


def peaks(orders: Orders, sizes: Sequence[float]) -> list[float]:
    """Return each rank's peak memory, if a stage holds its size from the start of each F to the end of its W."""
    return [max(itertools.accumulate(HOLDS[kind] * sizes[stage] for kind, stage, _ in order)) for order in orders]
