"""Choose the plan with the shortest predicted step that fits in memory, within what the user fixed.

For each count of microbatches, the search has three phases. Each schedule gets its best cuts, the best partitions
get better orders, and then a stage is spread over several ranks if that helps. The search counts its work in
simulated actions and never reads a clock, so the same costs always give the same plan.
"""

import dataclasses
import itertools
import logging
import math
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence

from stagewise.errors import ConfigError
from stagewise.plan.costs.machine import Machine
from stagewise.plan.forecast import Score
from stagewise.plan.plan import Plan
from stagewise.plan.planner.cutting import PartitionSearch
from stagewise.plan.planner.fitting import fitted, out_of_memory_error
from stagewise.plan.planner.layouts import MOST_PARTS, Request, cuts_are_free, layouts, with_more_laps
from stagewise.plan.planner.spreading import with_an_end_spread, with_heaviest_spread
from stagewise.plan.planner.tuning import step_lower_bound, tuned
from stagewise.plan.programs.timeline import makespan, simulate
from stagewise.plan.search import QUICK
from stagewise.plan.units import Unit, unit_seconds

logger = logging.getLogger(__name__)

_ACTIONS_PER_SECOND = 150_000  # The simulator's speed. It makes each search take about as long as a training step.
_MIN_BUDGET, _MAX_BUDGET = 8_000, 500_000  # simulated actions
_GAIN = 0.99  # A plan that is less simple, or holds more, must cut the best time so far to this fraction.
_SPREAD_GAIN = 0.98  # A plan with a spread stage, which copies weights, must cut it to this fraction.
_SPREAD_MIN_STEP = 0.05  # In a step of fewer seconds, the executor's overheads swamp the gain from spreading.
_PROMISING = 4  # This many partitions get a closer look.
_NEAR = 1.08  # A step within this factor of the best is close to it.
_WORTH_OFFLOADING = 0.1  # Once a plan fits, more offloading is tried only if it frees this share of the memory.


def best_plan(variants: Mapping[int, Sequence[Unit]], request: Request, machine: Machine) -> Plan:
    """Return the fastest plan that the search finds, or raise `ConfigError` if none meets the request and fits.

    `variants` maps each count of microbatches that may be chosen to the units with their costs at that count.
    """
    offloads = request.offloads if machine.host_link else request.offloads[:1]

    def search(offload: str, persists: bool) -> Plan:
        return _search(variants, dataclasses.replace(request, offloads=(offload,)), machine, persists)

    plan = search(offloads[0], persists=len(offloads) == 1)
    for offload in offloads[1:]:
        if _may_gain(plan, offload):
            other = search(offload, persists=False)
            if _is_better(other, plan):
                plan = other
    if plan.forecast.excess and len(offloads) > 1:
        plan = search(plan.offload, persists=True)
    if plan.forecast.excess:
        raise out_of_memory_error(plan, request)
    _log(logging.INFO, "Chose", plan, plan.reason)
    return plan


def _is_better(offloading: Plan, plan: Plan) -> bool:
    """Tell whether a plan that offloads more is clearly faster, or if neither fits, comes nearer on the devices."""
    ours, theirs = offloading.forecast, plan.forecast
    if ours.excess and theirs.excess:
        return (ours.device_excess, ours.excess) < (theirs.device_excess, theirs.excess)
    return ours.score.seconds < _GAIN * theirs.score.seconds


def _may_gain(plan: Plan, offload: str) -> bool:
    """Tell whether a search with this `offload` could beat the best plan so far. It is tried only to fit in memory."""
    machine, other = plan.forecast.machine, dataclasses.replace(plan, offload=offload, reshard=MOST_PARTS)
    if other.offloads_optimizer and not machine.host_update:
        return False

    def lasting_bytes(kind: str) -> int:
        return sum(memory.total for memory in dataclasses.replace(other, offload=kind).forecast.lasting)

    kinds = ("optimizer", "frozen") if offload == "all" else (offload,)
    freed = lasting_bytes("never") - max(map(lasting_bytes, kinds))  # by the kind that frees less
    if plan.forecast.excess:
        return freed > 0
    pays_for_memory = plan.offload != "never" or plan.reshards or set(plan.recompute) != {"never"}
    if not pays_for_memory or freed < _WORTH_OFFLOADING * sum(machine.limits):
        return False
    busy = sum(unit_seconds(plan.tp_units)) * plan.microbatches / sum(machine.speeds)
    return busy + statistics.mean(other.forecast.update_seconds) < _GAIN * plan.forecast.score.seconds


def _search(variants: Mapping[int, Sequence[Unit]], request: Request, machine: Machine, persists: bool) -> Plan:
    """Return the fastest plan with the request's first `offload`, or else the one that comes nearest to fitting.

    If none fits and the search `persists`, it tries many more partitions.
    """
    searches: list[_Search] = []
    for count in sorted(variants, reverse=True):  # The most microbatches usually win, and so rule out the others.
        search = _Search(variants[count], dataclasses.replace(request, microbatches=count), machine)
        searches.append(search)
        search.partition(search.budget // len(variants), _fastest(searches))
        if search.score.seconds > _NEAR * _fastest(searches):  # With still fewer, the bubble only grows.
            break
    if persists and all(search.score.excess for search in searches):
        logger.debug("No plan fits in memory so far, so the planner tries more partitions before it refuses.")
        for search in searches:
            search.partition(_MAX_BUDGET // 4 // len(searches), math.inf)
    searches.sort(key=lambda search: (search.score, search.best.microbatches))
    for search in searches[:2]:
        if request.schedule == "auto" and sum(s.spent for s in searches) <= _MAX_BUDGET // 2:
            search.reorder(_fastest(searches))
    winner = min(searches, key=lambda search: search.score)
    plan = winner.best
    reason = " ".join(filter(None, [plan.reason, *_reasons(plan, winner, searches)]))
    return dataclasses.replace(plan, reason=reason)


def best_plan_for_whole_loss(variants: Mapping[int, Sequence[Unit]], request: Request, machine: Machine) -> Plan:
    """Return the best plan for a loss on the whole batch, where no backward can begin until all forwards have run.

    Under gpipe, the ranks hold all activations for that long. Any other schedule needs an extra forward pass first.
    """
    if request.schedule != "auto":
        return best_plan(variants, request, machine)
    plans = []
    for schedule in ("gpipe", "auto"):
        try:
            plans.append(best_plan(variants, dataclasses.replace(request, schedule=schedule), machine))
        except ConfigError as error:  # The plan does not fit in memory, or the given split does not suit it.
            if schedule == "auto" and not plans:
                raise
            logger.info("schedule=%r cannot serve the loss on the whole batch: %s", schedule, error)
    plan = min(plans, key=_seconds_with_whole_loss)
    logger.info("Chose %s for the loss on the whole batch, counting any extra forward pass.", plan.schedule)
    return plan


def _seconds_with_whole_loss(plan: Plan) -> float:
    """Return the step's time, with the extra forward pass that any schedule but gpipe needs."""
    if plan.holds_activations:
        return plan.forecast.step_seconds
    forwards = simulate(plan.orders(plan.microbatches, backward=False), list(plan.crossings), plan.forecast.seconds)
    return plan.forecast.step_seconds + makespan(forwards)


class _Search:
    """The search for one count of microbatches. A `rival` is the shortest step so far with any count."""

    def __init__(self, units: Sequence[Unit], request: Request, machine: Machine) -> None:
        self._request = request
        self._cuts_are_free = cuts_are_free(units, request)
        self._layouts = [dataclasses.replace(plan, machine=machine) for plan in layouts(units, request)]
        self._partitions = PartitionSearch(self._layouts[0].tp_units, machine, self._fit)
        ideal_step = sum(unit_seconds(self._layouts[0].tp_units)) * request.microbatches / request.ranks
        self.budget = max(_MIN_BUDGET, min(_MAX_BUDGET, int(_ACTIONS_PER_SECOND * ideal_step)))
        self.best = self._fit(self._layouts[0])
        self.by_schedule: dict[object, Plan] = {}
        self.spent = 0
        """The actions that the searches for orders have simulated."""

    @property
    def score(self) -> Score:
        return self.best.forecast.score

    def partition(self, budget: int, rival: float) -> None:
        """Find the best cuts for each schedule, simulating about `budget` actions in all."""

        def search(layout: Plan) -> Plan:
            tries = 1 + budget // len(self._layouts) // (_action_count(layout) + len(layout.units))
            to_beat = min(rival, self.score.seconds)
            plan = self._partitions.best(layout, tries, to_beat) if self._cuts_are_free else self._fit(layout)
            self._consider(plan, self.score, _GAIN)
            return plan

        self.by_schedule = {layout.schedule: search(layout) for layout in self._layouts}
        if not (self._cuts_are_free and self._request.schedule == "auto"):
            return
        for layout in self._layouts:
            for longer in with_more_laps(layout):
                shorter = self.by_schedule[layout.schedule]
                if shorter.forecast.score.seconds > _NEAR * min(rival, self.score.seconds):
                    break
                plan = search(longer)
                if plan.forecast.score >= shorter.forecast.score:
                    break
                self.by_schedule[layout.schedule] = plan

    def reorder(self, rival: float) -> None:
        """Search for better orders on the most promising partitions, and then try to spread a stage."""
        plans = _distinct([self.best, *self.by_schedule.values(), *self._partitions.evenest(_PROMISING)])
        self._tune(plans, _GAIN, rival)
        if self._request.spreads and self._cuts_are_free and self.best.forecast.step_seconds > _SPREAD_MIN_STEP:
            ends = (spread for plan in plans[:_PROMISING] for spread in with_an_end_spread(plan))
            affordable = max(0, _MAX_BUDGET - self.spent) // (4 * _action_count(self.best))  # four simulations each
            weight_limit = _peak_weights(self.best) if self._request.lean else math.inf
            plans = _distinct([*with_heaviest_spread(self._layouts[0]), *itertools.islice(ends, affordable)])
            self._tune([plan for plan in plans if _peak_weights(plan) <= weight_limit], _SPREAD_GAIN, rival)

    def _tune(self, plans: list[Plan], gain: float, rival: float) -> None:
        """Search for each plan's best order while the budget lasts, starting with the lowest bound on its time."""
        baseline = self.score
        budget = min(self.budget, max(_MAX_BUDGET - self.spent, 2 * QUICK * _action_count(self.best)))
        for bound, plan in sorted(((step_lower_bound(p), p) for p in map(self._fit, plans)), key=lambda pair: pair[0]):
            if bound > min(rival, self.score.seconds):
                break
            self._consider(plan, baseline, gain)
            effort = min(max(QUICK, budget // _action_count(plan) // 8), 3 * QUICK)
            budget -= effort * _action_count(plan)
            if budget >= 0:
                self.spent += effort * _action_count(plan)
                self._consider(tuned(plan, effort), baseline, gain)

    def _consider(self, plan: Plan, baseline: Score, gain: float) -> None:
        """Keep the plan if it beats the best so far, and also cuts the baseline's time to the fraction `gain`."""
        _log(logging.DEBUG, "Considered", plan)
        if plan.forecast.score < min(self.score, Score(baseline.excess, gain * baseline.seconds)):
            self.best = plan

    def _fit(self, plan: Plan) -> Plan:
        return fitted(plan, may_recompute=self._request.recompute == "auto")


def _log(level: int, verb: str, plan: Plan, reason: str = "") -> None:
    logger.log(
        level,
        "%s %s%s with %s microbatches, split=%s, recompute=%s and offload=%s: %s. %s",
        verb,
        plan.schedule if isinstance(plan.schedule, str) else "the given schedule",
        " (reordered)" if plan.tuned else "",
        plan.microbatches,
        plan.split,
        plan.recompute,
        plan.offload,
        plan.forecast.score,
        reason,
    )


def _fastest(searches: Iterable[_Search]) -> float:
    return min(search.score.seconds for search in searches)


def _action_count(plan: Plan) -> int:
    return 3 * len(plan.split) * plan.microbatches


def _distinct(plans: Iterable[Plan]) -> list[Plan]:
    """Keep only the first plan with each partition and placement."""
    firsts: dict[object, Plan] = {}
    for plan in plans:
        firsts.setdefault((plan.split, *plan.stage_ranks), plan)
    return list(firsts.values())


def _peak_weights(plan: Plan) -> int:
    return max(memory.weights for memory in plan.forecast.lasting)


def _reasons(plan: Plan, winner: _Search, searches: list[_Search]) -> Iterator[str]:
    """Yield the sentences that compare the chosen plan with the alternatives."""

    def ranking(plans: Mapping[object, Plan]) -> str:
        scores = sorted((plan.forecast.score, str(name)) for name, plan in plans.items())
        return ", ".join(f"{name} {score}" for score, name in scores)

    if len(winner.by_schedule) > 1:
        yield f"The named schedules at their best: {ranking(winner.by_schedule)}."
    if len(searches) > 1:
        yield f"By microbatches: {ranking({f'{search.best.microbatches}:': search.best for search in searches})}."
    for stage, ranks in enumerate(plan.stage_ranks):
        if len(ranks) > 1:
            yield f"Stage {stage} is spread: {len(ranks)} ranks share its microbatches, to even out their work."
