"""Search for the best partition of measured units, under one schedule after another."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

from stagewise.plan.costs.machine import Machine
from stagewise.plan.forecast import Score
from stagewise.plan.plan import Plan
from stagewise.plan.planner.layouts import allowed_cuts
from stagewise.plan.planner.partition import Cuts, best_cuts, cuts_at, cuts_of, split_of
from stagewise.plan.units import Unit, unit_seconds

_CLOSE = 1.1  # A step within this factor of the rival's deserves a search.


class PartitionSearch:
    """The search for cuts, which reuses under one schedule what it learnt under others.

    `fit` chooses a candidate plan's recomputation.
    """

    def __init__(self, units: Sequence[Unit], machine: Machine, fit: Callable[[Plan], Plan]) -> None:
        self._machine, self._fit = machine, fit
        self._allowed = allowed_cuts(units)
        self._seconds = unit_seconds(units)
        self._bytes = [sum(size.bytes for size in unit.tensors.values()) + 1 for unit in units]
        self._cumulative_seconds = list(itertools.accumulate(self._seconds, initial=0.0))
        self._bounds: dict[tuple[tuple[int, ...], Cuts], float] = {}
        self._winners: list[Plan] = []

    def best(self, layout: Plan, tries: int, rival: float) -> Plan:
        """Return the layout with the best cuts that a few starting points and `tries` further forecasts find.

        `rival` is the shortest step that any other plan has reached.
        """
        tried: dict[Cuts, Plan] = {}
        # Start from the layout's cuts, from those that share out time by the ranks' speeds or weights by their memory,
        # and from the winners under other schedules.
        guesses = [
            cuts_of(layout.split),
            cuts_at(self._seconds, self._allowed, [self._machine.speeds[rank] for rank in layout.placement]),
            cuts_at(self._bytes, self._allowed, [self._machine.limits[rank] for rank in layout.placement]),
            *(cuts_of(plan.split) for plan in self._winners if plan.placement == layout.placement),
        ]
        starts = [cuts for cuts in dict.fromkeys(guesses) if cuts is not None]
        bound = functools.partial(self._lower_bound, layout)
        fastest = math.inf

        def score(cuts: Cuts) -> Score:
            nonlocal fastest
            if cuts not in tried:
                if bound(cuts) >= fastest:
                    return Score(0, bound(cuts))
                if len(tried) >= tries + len(starts):
                    return Score(math.inf, math.inf)
                tried[cuts] = self._fit(layout.with_split(split_of(cuts, len(layout.units))))
                fastest = min(fastest, tried[cuts].forecast.score.seconds)
            return tried[cuts].forecast.score

        # If there are too few tries to get anywhere, one starting point decides, unless it comes close to the rival.
        if tries >= len(layout.split) // 8 or score(min(starts, key=bound)).seconds <= _CLOSE * rival:
            best_cuts(min(starts, key=score), self._allowed, score, bound)
        self._winners.append(min(tried.values(), key=lambda plan: plan.forecast.score))
        return self._winners[-1]

    def evenest(self, count: int) -> list[Plan]:
        """Return the `count` partitions seen so far whose busiest rank has least to do. They gain most from tuning."""
        layouts = {plan.placement: plan for plan in reversed(self._winners)}
        keys = sorted(self._bounds, key=self._bounds.__getitem__)[:count]
        return [layouts[placement].with_split(split_of(cuts, len(self._seconds))) for placement, cuts in keys]

    def _lower_bound(self, layout: Plan, cuts: Cuts) -> float:
        """Return the busiest rank's time, which no order can beat. It is cheap, and rules out most partitions."""
        if (key := (layout.placement, cuts)) not in self._bounds:
            loads = [0.0] * layout.ranks
            for rank, (start, end) in zip(layout.placement, itertools.pairwise((0, *cuts, -1)), strict=True):
                seconds = self._cumulative_seconds[end] - self._cumulative_seconds[start]
                loads[rank] += seconds / self._machine.speeds[rank] + 2 * self._machine.action_seconds
            self._bounds[key] = self._machine.step_seconds + layout.microbatches * max(loads)
        return self._bounds[key]
