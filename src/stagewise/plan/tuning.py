"""Fit a plan's order to its stages' measured costs. The named schedules are made for stages that are all alike."""

import dataclasses
from collections.abc import Iterable

from stagewise.plan.plan import TRANSFER_SECONDS, Plan
from stagewise.plan.schedule import Schedule
from stagewise.plan.search import QUICK, Problem, peaks, solve

_ACTIONS = 30_000  # how many the search may simulate, about half a second's worth
_GAIN = 0.98  # a smaller one is within the noise of the measurements


def tuned(best: Plan, others: Iterable[Plan]) -> Plan:
    """The fastest reordering of `best`, or of a promising other partition, that holds no more activations."""
    size = 3 * len(best.split) * best.microbatches
    if not (count := min(_ACTIONS // (size * QUICK), 8)):
        return best
    sizes = [1.0] * len(best.split)
    limits = [max(peaks(best.orders(best.microbatches), sizes))] * (max(best.placement) + 1)

    def problem(plan: Plan) -> Problem:
        return Problem(plan.placement, plan.microbatches, plan.stage_costs(), TRANSFER_SECONDS, sizes, limits)

    def reordered(plan: Plan) -> Plan:
        effort = min(_ACTIONS // (size * count), 5 * QUICK)
        return dataclasses.replace(plan, tuned=Schedule(solve(problem(plan), effort)[1]))

    promising = sorted((plan for plan in others if plan is not best), key=lambda plan: problem(plan).bound())
    winner = min(map(reordered, [best, *promising[: count - 1]]), key=Plan.step_seconds)
    return winner if winner.step_seconds() < _GAIN * best.step_seconds() else best
