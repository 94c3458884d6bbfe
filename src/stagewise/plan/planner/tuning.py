"""Fit a plan's order to its stages' costs. The named schedules are made for stages that are all alike."""

import dataclasses

from stagewise.plan.actions import ranks_of
from stagewise.plan.plan import Plan
from stagewise.plan.search import Problem, solve


def problem_of(plan: Plan) -> Problem:
    """Within the memory that is left, and within 2p microbatches' worth on a rank, beyond which little is gained."""
    forecast, machine = plan.forecast, plan.machine
    assert machine is not None
    stages = list(zip(plan.placement, plan.recompute, forecast.rooms, strict=True))
    costs = [forecast.cost(stage, rank, way) for stage, (rank, way, _) in enumerate(stages)]
    sizes = [max(room.kept(way), room.deferred, 1) for _, way, room in stages]
    limits = []
    for rank, (limit, lasting) in enumerate(zip(machine.limits, forecast.lasting, strict=True)):
        own = [stage for stage, ranks in enumerate(plan.stage_ranks) if rank in ranks]
        running = max(max(forecast.rooms[s].whole, forecast.rooms[s].split) - sizes[s] for s in own)
        running += sum(forecast.rooms[stage].waiting for stage in own)
        left, least = limit - lasting._replace(activations=max(running, 0)).total, sum(sizes[s] for s in own)
        limits.append(max(least, min(left, 2 * plan.ranks * least)))
    spread = next((stage for stage, ranks in enumerate(plan.stage_ranks) if len(ranks) > 1), None)
    problem = Problem(plan.placement, plan.microbatches, costs, machine.latency, sizes, limits)
    if spread is None:
        return problem
    ranks = ranks_of(plan.orders(plan.microbatches))
    return dataclasses.replace(problem, spread=(spread, [ranks[spread, i] for i in range(plan.microbatches)]))


def hope(plan: Plan) -> float:
    """The seconds that the best order would take, at the least."""
    assert plan.machine is not None
    return plan.machine.step_seconds + problem_of(plan).bound() + max(plan.forecast.updates)


def tuned(plan: Plan, effort: int) -> Plan:
    """`effort` is about how often the schedule may be simulated."""
    return dataclasses.replace(plan, tuned=solve(problem_of(plan), effort)[1])
