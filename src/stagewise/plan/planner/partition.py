"""Algorithms that cut a sequence of weighted units into stages. A cut is the position of a later stage's first unit."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

Cuts = tuple[int, ...]

_MAX_CANDIDATES = 600  # for one round of `best_cuts`


def even_cuts(weights: Sequence[float], allowed: Sequence[int], stages: int) -> Cuts:
    """Return the cuts among `allowed` that make the stages' weights most alike. Spare units go to early stages."""
    sums = list(itertools.accumulate(weights, initial=0.0))
    points = [0, *allowed, len(weights)]
    # best[i] is the least sum of squared stage weights for the units before points[i], with the cuts that reach it.
    best: list[tuple[float, Cuts]] = [(sums[point] ** 2 if point else math.inf, ()) for point in points]
    for _ in range(stages - 1):
        row: list[tuple[float, Cuts]] = [(math.inf, ())]
        first = 0  # The best last cut never moves left as the end moves right.
        for end in range(1, len(points)):
            scores = {i: best[i][0] + (sums[points[end]] - sums[points[i]]) ** 2 for i in range(first, end)}
            first = min(reversed(scores), key=scores.__getitem__)
            row.append((scores[first], (*best[first][1], points[first])))
        best = row
    return best[-1][1]


def cuts_at(
    weights: Sequence[float], allowed: Sequence[int], shares: Sequence[float], forced: Sequence[int] = ()
) -> Cuts | None:
    """Return cuts that give the stages about these shares of the weight, or None if too few cuts are allowed.

    `forced` are the one or two cuts around an extra stage, which has no share, no weight and no allowed cut inside.
    """
    sums = list(itertools.accumulate(weights, initial=0.0))
    goals = [sums[-1] * share / sum(shares) for share in itertools.accumulate(shares[:-1])]
    if len(forced) == 2:  # An extra stage in the middle already separates two of the other stages.
        if not goals:
            return None
        goals.remove(min(goals, key=lambda goal: abs(goal - sums[forced[0]])))
    places = [cut for cut in allowed if cut not in forced]
    if len(places) < len(goals):
        return None
    cuts = list(forced)
    first = 0
    for done, goal in enumerate(goals, 1):  # Each cut leaves enough places for the cuts after it.
        first = 1 + min(range(first, len(places) - len(goals) + done), key=lambda i: abs(sums[places[i]] - goal))
        cuts.append(places[first - 1])
    return tuple(sorted(cuts))


def best_cuts(
    start: Cuts, allowed: Sequence[int], score: Callable[[Cuts], Any], bound: Callable[[Cuts], float]
) -> Cuts:
    """Return the cuts with the lowest `score` that a local search from `start` finds. Try all cuts if there are few.

    Candidates with a low `bound` are scored first, so that `score` can skip those that cannot win.
    """
    cuts, previous = start, None
    while cuts != previous:
        nearby = sorted(itertools.islice(_nearby(cuts, allowed), _MAX_CANDIDATES), key=bound)
        cuts, previous = min([cuts, *nearby], key=score), cuts
    if math.comb(len(allowed), len(start)) > _MAX_CANDIDATES:
        return cuts
    return min([cuts, *sorted(itertools.combinations(allowed, len(start)), key=bound)], key=score)


def split_of(cuts: Cuts, units: int) -> tuple[int, ...]:
    """Return the number of units in each stage, given the cuts and the number of all units."""
    return tuple(end - start for start, end in itertools.pairwise((0, *cuts, units)))


def cuts_of(split: Sequence[int]) -> Cuts:
    """Return the cuts, given the number of units in each stage."""
    return tuple(itertools.accumulate(split[:-1]))


def _nearby(cuts: Cuts, allowed: Sequence[int]) -> Iterator[Cuts]:
    """Shift each run of consecutive cuts by one allowed place, which moves work from one stage to any other."""
    places = [bisect.bisect_left(allowed, cut) for cut in cuts]
    for length in range(1, len(cuts) + 1):
        for first, shift in itertools.product(range(len(cuts) - length + 1), (-1, 1)):
            moved = [place + shift if first <= i < first + length else place for i, place in enumerate(places)]
            if all(a < b for a, b in itertools.pairwise([-1, *moved, len(allowed)])):
                yield tuple(allowed[place] for place in moved)
