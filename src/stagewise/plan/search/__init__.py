"""Search for the fastest schedule of given stages within a memory limit.

Several starting schedules compete by successive halving: each is swept a few times, the slower half drops out, and
so on. Where BW is cheaper than B and W, the winner then competes with versions of itself that use BW. The search
counts its work in sweeps and never reads a clock, so the same arguments always give the same schedule.
"""

import itertools
import math
from collections.abc import Iterable

from stagewise.errors import ConfigError
from stagewise.plan.actions import Action, Orders
from stagewise.plan.search.problem import ROUNDING, Problem, peaks
from stagewise.plan.search.starts import fused_variants, periodic, starts
from stagewise.plan.search.sweep import LocalSearch

__all__ = ["QUICK", "ROUNDING", "Problem", "peaks", "periodic", "solve", "thorough_effort"]

QUICK = 9
"""The effort that suits a comparison of many partitions."""


def thorough_effort(stages: int, microbatches: int) -> int:
    """Return the effort for a schedule that will be run. It takes a few seconds at most, up to some 100,000 actions."""
    return max(6, min(400, 200_000 // (stages * microbatches)))


def solve(problem: Problem, effort: int) -> tuple[float, list[list[Action]]]:
    """Return the makespan and orders of the fastest schedule found. Raise `ConfigError` if no microbatch fits.

    `effort` is about how often the schedule is simulated. Each stage's F, B and W stay in microbatch order.
    """
    least = problem.by_rank(problem.sizes)
    if not problem.fits(least):
        rank = max(range(len(least)), key=lambda rank: least[rank] - problem.limits[rank])
        raise ConfigError(
            f"No schedule fits: one microbatch's activations take {least[rank]:g} on rank {rank}, where the limit "
            f"is {problem.limits[rank]:g}. Raise the limit, or use smaller microbatches or more ranks."
        )
    winner = _successive_halving(problem, [], starts(problem), effort)
    winner = _successive_halving(problem, [winner], fused_variants(problem, winner.orders()), effort)
    return winner.best.makespan, winner.orders()


def _successive_halving(
    problem: Problem, candidates: list[LocalSearch], entrants: Iterable[Orders], effort: int
) -> LocalSearch:
    """Add entrants to the candidates, and return the winner. Stop early if a candidate reaches the lower bound."""
    goal = problem.lower_bound() * ROUNDING
    incumbents = len(candidates)
    for orders in itertools.islice(entrants, max(1, effort // 3)):
        if candidates and candidates[-1].best.makespan <= goal:
            return candidates[-1]
        candidates.append(LocalSearch(problem, orders))
    if len(candidates) == incumbents:
        return candidates[0]
    effort -= len(candidates) - incumbents
    for rounds_left in range(1 + math.ceil(math.log2(len(candidates))), 0, -1):
        for candidate in candidates * math.ceil(effort / (rounds_left * len(candidates))):
            if candidate.best.makespan <= goal:
                return candidate
            candidate.step()
            effort -= 1
        candidates = sorted(candidates, key=lambda candidate: candidate.best.makespan)[: (len(candidates) + 1) // 2]
    return candidates[0]
