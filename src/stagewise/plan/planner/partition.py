"""Where to cut a row of units. A cut is the position of the unit that begins a later stage."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

Cuts = tuple[int, ...]

_FEW = 600


def even_cuts(weights: Sequence[float], allowed: Sequence[int], stages: int) -> Cuts:
    """The cuts among `allowed` that make the stages' weights most alike; spare units go to early stages."""
    sums = list(itertools.accumulate(weights, initial=0.0))
    points = [0, *allowed, len(weights)]
    # best[i]: the least sum of squares for the units before points[i], and the cuts that reach it
    best: list[tuple[float, Cuts]] = [(sums[point] ** 2 if point else math.inf, ()) for point in points]
    for _ in range(stages - 1):
        row: list[tuple[float, Cuts]] = [(math.inf, ())]
        first = 0  # the best last cut never moves left as the end moves right
        for end in range(1, len(points)):
            scores = {i: best[i][0] + (sums[points[end]] - sums[points[i]]) ** 2 for i in range(first, end)}
            first = min(reversed(scores), key=scores.__getitem__)
            row.append((scores[first], (*best[first][1], points[first])))
        best = row
    return best[-1][1]


def cuts_at(
    weights: Sequence[float], allowed: Sequence[int], shares: Sequence[float], forced: Sequence[int] = ()
) -> Cuts | None:
    """Cuts that give the stages about those shares of the weight, or None if there are too few places.

    `forced` are the one or two cuts around a further stage, which has no weight and no allowed cut within it.
    """
    sums, whole = list(itertools.accumulate(weights, initial=0.0)), sum(shares)
    goals = [sums[-1] * share / whole for share in itertools.accumulate(shares[:-1])]
    if len(forced) == 2:  # those part two stages already
        if not goals:
            return None
        goals.remove(min(goals, key=lambda goal: abs(goal - sums[forced[0]])))
    places = [cut for cut in allowed if cut not in forced]
    if len(places) < len(goals):
        return None
    cuts, first = list(forced), 0
    for done, goal in enumerate(goals, 1):
        first = 1 + min(range(first, len(places) - len(goals) + done), key=lambda i: abs(sums[places[i]] - goal))
        cuts.append(places[first - 1])
    return tuple(sorted(cuts))


def best_cuts(start: Cuts, allowed: Sequence[int], score: Callable[[Cuts], Any], hope: Callable[[Cuts], float]) -> Cuts:
    """Downhill from `start`; then, if there are few, all others. Those that `hope` rates lowest are scored first."""
    cuts = start
    while (better := min([cuts, *sorted(itertools.islice(_nearby(cuts, allowed), _FEW), key=hope)], key=score)) != cuts:
        cuts = better
    others = itertools.combinations(allowed, len(start)) if math.comb(len(allowed), len(start)) <= _FEW else ()
    return min([cuts, *sorted(others, key=hope)], key=score)


def counts_of(cuts: Cuts, units: int) -> tuple[int, ...]:
    """How many units each stage gets."""
    return tuple(end - start for start, end in itertools.pairwise((0, *cuts, units)))


def cuts_of(counts: Sequence[int]) -> Cuts:
    return tuple(itertools.accumulate(counts[:-1]))


def _nearby(cuts: Cuts, allowed: Sequence[int]) -> Iterator[Cuts]:
    """Shift each run of cuts by one place, which moves work from one stage to any other."""
    places = [bisect.bisect_left(allowed, cut) for cut in cuts]
    for length in range(1, len(cuts) + 1):
        for first, shift in itertools.product(range(len(cuts) - length + 1), (-1, 1)):
            moved = [place + shift * (first <= i < first + length) for i, place in enumerate(places)]
            if all(a < b for a, b in itertools.pairwise([-1, *moved, len(allowed)])):
                yield tuple(allowed[place] for place in moved)
