"""Choose the plan with the shortest predicted step that fits in memory, within what the user fixed.

For each count of microbatches: each schedule gets its best cuts, the best partitions get better orders, and
then a stage is spread if that helps. Work is counted in simulated actions, so the same costs give the same plan.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from stagewise.errors import ConfigError
from stagewise.plan.costs.forecast import Score
from stagewise.plan.costs.machine import Machine
from stagewise.plan.plan import Plan
from stagewise.plan.planner.cutting import Cutter
from stagewise.plan.planner.fitting import fitted, shortage
from stagewise.plan.planner.layouts import Request, cuts_are_free, layouts
from stagewise.plan.planner.spreading import with_an_end_spread, with_heaviest_spread
from stagewise.plan.planner.tuning import hope, tuned
from stagewise.plan.programs.timeline import simulate
from stagewise.plan.search import QUICK
from stagewise.plan.units import Unit

_ACTIONS_A_SECOND = 150_000  # that the simulator gets through; so each search takes about as long as a step
_FEWEST, _MOST = 8_000, 500_000  # actions to simulate
_GAIN = 0.99  # a plan that is less simple, or holds more, must beat the best so far by this
_SPREAD_GAIN = 0.98  # and one with copies of weights by this
_SPREAD_STEP = 0.05  # seconds; in a shorter step, that gain is lost among the engine's costs
_PROMISING = 4  # partitions
_MANY, _BRIEF = 8, 5e-3  # microbatches for each rank, and seconds for each
_NEAR, _TRIFLE = 1.08, 2**22  # times the best step, and bytes


def best_plan(variants: Mapping[int, Sequence[Unit]], request: Request, machine: Machine) -> Plan:
    """`variants` has the measured units for each count of microbatches that may be chosen."""
    # The most microbatches first: they usually win, and so rule out the others.
    searches: list[_Search] = []
    for count in sorted(variants, reverse=True):
        searches.append(search := _Search(variants[count], dataclasses.replace(request, microbatches=count), machine))
        search.partition(search.budget // len(variants), rival := min(other.score.seconds for other in searches))
        if search.score.seconds > _NEAR * rival:  # with still fewer, the waits only grow
            break
    if all(search.score.excess for search in searches):  # look harder before refusing
        for search in searches:
            search.partition(_MOST // 4 // len(searches), math.inf)
    searches.sort(key=lambda search: (search.score, search.best.microbatches))
    for search in searches[:2] if request.schedule == "auto" else ():
        if sum(other.spent for other in searches) <= _MOST // 2:  # there is room for as much again
            search.reorder(min(other.score.seconds for other in searches))
    winner = min(searches, key=lambda search: search.score)
    if winner.score.excess:
        raise shortage(winner.best, request)
    plan = _loosened(winner) or winner.best
    return dataclasses.replace(plan, reason=" ".join(filter(None, [plan.reason, *_reasons(plan, winner, searches)])))


def best_plan_for_whole_loss(variants: Mapping[int, Sequence[Unit]], request: Request, machine: Machine) -> Plan:
    """Return the best plan where no backward can begin until all forwards have run.

    Under gpipe, the ranks hold all activations for that long. Any other schedule needs an extra forward first.
    """
    if request.schedule != "auto":
        return best_plan(variants, request, machine)
    plans, errors = [], []
    for schedule in ("gpipe", "auto"):
        try:
            plans.append(best_plan(variants, dataclasses.replace(request, schedule=schedule), machine))
        except ConfigError as error:  # it does not fit, or the given split does not suit it
            errors.append(error)
    if not plans:
        raise errors[-1]
    return min(plans, key=_seconds_with_whole_loss)


def _seconds_with_whole_loss(plan: Plan) -> float:
    if plan.holds_activations:
        return plan.forecast.step_seconds
    forwards = simulate(plan.orders(plan.microbatches, backward=False), list(plan.crossings), plan.forecast.seconds)
    return plan.forecast.step_seconds + max(end for _, end in forwards.values())


class _Search:
    """For one count of microbatches."""

    def __init__(self, units: Sequence[Unit], request: Request, machine: Machine) -> None:
        self._request, self._free = request, cuts_are_free(units, request)
        self._layouts = [dataclasses.replace(plan, machine=machine) for plan in layouts(units, request)]
        units = self._layouts[0].slice_units
        self._cutter = Cutter(units, machine, self._fitted)
        step = sum(unit.cost.F + unit.cost.BW for unit in units if unit.cost) * request.microbatches / request.ranks
        self.budget = max(_FEWEST, min(_MOST, int(_ACTIONS_A_SECOND * step)))
        self.best = self._fitted(self._layouts[0])
        self.by_schedule: dict[object, Plan] = {}
        self.spent = 0
        """The actions that the searches for orders have simulated."""

    @property
    def score(self) -> Score:
        return self.best.forecast.score

    def partition(self, budget: int, rival: float) -> None:
        for layout in self._layouts:
            tries = 1 + budget // len(self._layouts) // (_actions(layout) + len(layout.units))
            rival = min(rival, self.score.seconds)
            plan = self._cutter.best(layout, tries, rival) if self._free else self._fitted(layout)
            self.by_schedule[layout.schedule] = plan
            self._consider(plan, self.score, _GAIN)

    def reorder(self, rival: float) -> None:
        """`rival` is the shortest step with any count so far."""
        plans = _distinct([self.best, *self.by_schedule.values(), *self._cutter.evenest(_PROMISING)])
        self._tune(plans, _GAIN, rival)
        if self._free and self.best.forecast.step_seconds > _SPREAD_STEP:
            ends = (spread for plan in plans[:_PROMISING] for spread in with_an_end_spread(plan))
            affordable = max(0, _MOST - self.spent) // (4 * _actions(self.best))  # each takes about four simulations
            room = _weights(self.best) if self._request.lean else math.inf
            plans = _distinct([*with_heaviest_spread(self._layouts[0]), *itertools.islice(ends, affordable)])
            self._tune([plan for plan in plans if _weights(plan) <= room], _SPREAD_GAIN, rival)

    def _tune(self, plans: list[Plan], gain: float, rival: float) -> None:
        """The most hopeful first, for as long as the budget lasts."""
        before, left = self.score, min(self.budget, max(_MOST - self.spent, 2 * QUICK * _actions(self.best)))
        for least, plan in sorted(((hope(p), p) for p in map(self._fitted, plans)), key=lambda pair: pair[0]):
            if least > min(rival, self.score.seconds):
                break
            self._consider(plan, before, gain)
            effort = min(max(QUICK, left // _actions(plan) // 8), 3 * QUICK)
            if (left := left - effort * _actions(plan)) >= 0:
                self.spent += effort * _actions(plan)
                self._consider(tuned(plan, effort), before, gain)

    def _consider(self, plan: Plan, before: Score, gain: float) -> None:
        if plan.forecast.score < min(self.score, Score(before.excess, gain * before.seconds)):
            self.best = plan

    def _fitted(self, plan: Plan) -> Plan:
        """Afresh, since the plan may have been fitted with other cuts."""
        if self._request.recompute != "auto":
            return plan
        never = ("never",) * len(plan.split)
        return fitted(plan if plan.recompute == never else plan.with_recompute(never))


def _loosened(search: _Search) -> Plan | None:
    """GPipe, for many brief microbatches that hold next to nothing.

    Forecasts leave out jitter, which is as long as such an action, and which other schedules pass on with every
    microbatch. GPipe's ranks wait for each other only twice.
    """
    best, tight = search.best, search.by_schedule.get("1f1b")
    if tight is None or len(search.by_schedule) == 1 or best.microbatches < _MANY * best.ranks:
        return None
    reason = "The actions are so brief that jitter matters most, and gpipe is the least disturbed by it."
    loose = dataclasses.replace(tight, schedule="gpipe", reason=reason)
    more = max(a.total - b.total for a, b in zip(loose.forecast.memories, best.forecast.memories, strict=True))
    near = loose.forecast.score.seconds < min(_NEAR * search.score.seconds, _BRIEF * best.microbatches)
    return loose if near and more <= _TRIFLE and best.ranks > 1 else None


def _actions(plan: Plan) -> int:
    return 3 * len(plan.split) * plan.microbatches


def _distinct(plans: Iterable[Plan]) -> list[Plan]:
    """The first with each partition and placement."""
    found: dict[object, Plan] = {}
    for plan in plans:
        found.setdefault((plan.split, *plan.stage_ranks), plan)
    return list(found.values())


def _weights(plan: Plan) -> int:
    return max(memory.weights for memory in plan.forecast.lasting)


def _reasons(plan: Plan, winner: _Search, searches: list[_Search]) -> Iterator[str]:
    def figures(plans: Mapping[object, Plan]) -> str:
        ranked = sorted((plan.forecast.score, str(name)) for name, plan in plans.items())
        return ", ".join(f"{name} {'does not fit' if s.excess else f'{1e3 * s.seconds:,.1f} ms'}" for s, name in ranked)

    if len(winner.by_schedule) > 1:
        yield f"The named schedules at their best: {figures(winner.by_schedule)}."
    if len(searches) > 1:
        yield f"By microbatches: {figures({f'{search.best.microbatches}:': search.best for search in searches})}."
    for stage, ranks in enumerate(plan.stage_ranks):
        if len(ranks) > 1:
            yield f"Stage {stage} is spread: {len(ranks)} ranks share its microbatches, to even out their work."
