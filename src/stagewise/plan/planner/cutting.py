"""Search the partitions of measured units, under one schedule after another."""

import itertools
import math
from collections.abc import Callable, Sequence

from stagewise.plan.costs.forecast import Score
from stagewise.plan.costs.machine import Machine
from stagewise.plan.plan import Plan
from stagewise.plan.planner.layouts import allowed_cuts
from stagewise.plan.planner.partition import Cuts, best_cuts, counts_of, cuts_at, cuts_of
from stagewise.plan.units import Unit, tensors_of

_CLOSE = 1.1  # times the rival's step


class Cutter:
    """`fit` settles a plan's recomputation."""

    def __init__(self, units: Sequence[Unit], machine: Machine, fit: Callable[[Plan], Plan]) -> None:
        self._machine, self._fit, self._allowed = machine, fit, allowed_cuts(units)
        self._seconds = [unit.cost.F + unit.cost.BW if unit.cost else 0.0 for unit in units]
        self._weights = [sum(size.bytes for size in tensors_of([unit]).values()) + 1 for unit in units]
        self._sums = list(itertools.accumulate(self._seconds, initial=0.0))
        self._bounds: dict[tuple[tuple[int, ...], Cuts], float] = {}
        self._found: list[Plan] = []

    def best(self, layout: Plan, tries: int, rival: float) -> Plan:
        """The layout with the best cuts that a few starts and `tries` further forecasts find."""
        tried: dict[Cuts, Plan] = {}
        starts, fastest = self._starts(layout), math.inf

        def bound(cuts: Cuts) -> float:
            return self._bound(layout, cuts)

        def score(cuts: Cuts) -> Score:
            nonlocal fastest
            if cuts not in tried:
                if bound(cuts) >= fastest:
                    return Score(0, bound(cuts))
                if len(tried) >= tries + len(starts):
                    return Score(math.inf, math.inf)
                tried[cuts] = self._fit(_cut(layout, cuts))
                fastest = min(fastest, tried[cuts].forecast.score.seconds)
            return tried[cuts].forecast.score

        # With too few tries to get anywhere, one start decides, unless it comes close.
        if tries >= len(layout.split) // 8 or score(min(starts, key=bound)).seconds <= _CLOSE * rival:
            best_cuts(min(starts, key=score), self._allowed, score, bound)
        self._found.append(min(tried.values(), key=lambda plan: plan.forecast.score))
        return self._found[-1]

    def evenest(self, count: int) -> list[Plan]:
        """Of the partitions that were looked at, those that another order could make the most of."""
        layouts = {plan.placement: plan for plan in reversed(self._found)}
        keys = sorted(self._bounds, key=self._bounds.__getitem__)[:count]
        return [_cut(layouts[placement], cuts) for placement, cuts in keys]

    def _starts(self, layout: Plan) -> list[Cuts]:
        """Even times; times by the ranks' speeds; weights by their memory; and what other schedules have found."""
        found = [
            cuts_of(layout.split),
            cuts_at(self._seconds, self._allowed, [self._machine.speeds[rank] for rank in layout.placement]),
            cuts_at(self._weights, self._allowed, [self._machine.limits[rank] for rank in layout.placement]),
            *(cuts_of(plan.split) for plan in self._found if plan.placement == layout.placement),
        ]
        return [cuts for cuts in dict.fromkeys(found) if cuts is not None]

    def _bound(self, layout: Plan, cuts: Cuts) -> float:
        """No order is faster than the busiest rank. That is cheap to know, and rules out most partitions."""
        if (key := (layout.placement, cuts)) not in self._bounds:
            machine, loads = self._machine, [0.0] * layout.ranks
            for rank, (start, end) in zip(layout.placement, itertools.pairwise((0, *cuts, -1)), strict=True):
                loads[rank] += (self._sums[end] - self._sums[start]) / machine.speeds[rank] + 2 * machine.action_seconds
            self._bounds[key] = machine.step_seconds + layout.microbatches * max(loads)
        return self._bounds[key]


def _cut(layout: Plan, cuts: Cuts) -> Plan:
    return layout.with_split(counts_of(cuts, len(layout.units)))
