"""Where to cut a row of units. A cut is the position of the unit that begins a later stage."""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

Cuts = tuple[int, ...]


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


def best_cuts(start: Cuts, allowed: Sequence[int], score: Callable[[Cuts], float], tries: int) -> Cuts:
    """The lowest-scoring cuts found in about `tries` scorings: of all if that is enough, else downhill from `start`."""
    if math.comb(len(allowed), len(start)) <= tries:
        return min([start, *itertools.combinations(allowed, len(start))], key=score)
    scored = functools.cache(score)
    cuts = start
    while (left := tries - scored.cache_info().misses) > 0:
        better = min([cuts, *itertools.islice(_nearby(cuts, allowed), left)], key=scored)
        if better == cuts:
            break
        cuts = better
    return cuts


def _nearby(cuts: Cuts, allowed: Sequence[int]) -> Iterator[Cuts]:
    """Shift each run of cuts by one place, which moves work from one stage to any other."""
    places = [bisect.bisect_left(allowed, cut) for cut in cuts]
    for length in range(1, len(cuts) + 1):
        for first, shift in itertools.product(range(len(cuts) - length + 1), (-1, 1)):
            moved = [place + shift * (first <= i < first + length) for i, place in enumerate(places)]
            if all(a < b for a, b in itertools.pairwise([-1, *moved, len(allowed)])):
                yield tuple(allowed[place] for place in moved)
