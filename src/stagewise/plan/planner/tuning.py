"""Reorder a plan's actions to fit its stages' costs. The named schedules assume that all stages are alike."""

import dataclasses
import statistics

from stagewise.plan.actions import ranks_of
from stagewise.plan.plan import Plan
from stagewise.plan.search import Problem, solve


def problem_of(plan: Plan) -> Problem:
    """State the search for the plan's best order.

    A rank may fill its free memory with activations, but only up to `2 * ranks` microbatches, since more gain little.
    """
    activations = plan.forecast.activations
    costs = [plan.forecast.cost(stage, rank, plan.recompute[stage]) for stage, rank in enumerate(plan.placement)]
    sizes = [max(stage.kept(mode), stage.deferred, 1) for stage, mode in zip(activations, plan.recompute, strict=True)]
    limits = []
    for stages, limit, lasting in zip(
        plan.rank_stages, plan.forecast.machine.limits, plan.forecast.lasting, strict=True
    ):
        running = max(max(activations[s].whole_peak, activations[s].split_peak) - sizes[s] for s in stages)
        running += sum(activations[stage].waiting for stage in stages)
        free = limit - lasting._replace(activations=max(running, 0)).total
        one_microbatch = sum(sizes[stage] for stage in stages)
        limits.append(max(one_microbatch, min(free, 2 * plan.ranks * one_microbatch)))
    spread = None
    if spread_stages := [stage for stage, ranks in enumerate(plan.stage_ranks) if len(ranks) > 1]:
        ranks = ranks_of(plan.orders(plan.microbatches))
        spread = spread_stages[0], [ranks[spread_stages[0], microbatch] for microbatch in range(plan.microbatches)]
    return Problem(plan.placement, plan.microbatches, costs, plan.forecast.machine.latency, sizes, limits, spread)


def step_lower_bound(plan: Plan) -> float:
    """Return a step time that no order of the plan's actions can beat."""
    return plan.forecast.machine.step_seconds + problem_of(plan).lower_bound() + max(plan.forecast.update_seconds)


def tuned(plan: Plan, effort: int) -> Plan:
    """Return the plan with the best order that about `effort` simulations of the schedule find."""
    problem = problem_of(plan)
    # The search knows no jitter. Messages that seem to take longer make it leave the slack that absorbs some.
    slack = plan.forecast.machine.jitter * statistics.fmean(cost.F for cost in problem.costs)
    return dataclasses.replace(
        plan, tuned=solve(dataclasses.replace(problem, latency=problem.latency + slack), effort)[1]
    )
