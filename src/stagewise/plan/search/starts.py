"""Valid schedules within the memory limit, for the search to improve."""

from collections.abc import Iterator, Sequence

from stagewise.plan.actions import Action, Orders
from stagewise.plan.named import RECIPES
from stagewise.plan.search.problem import Problem, peaks

_PROMISING = ("zb_v", "interleaved_zb", "zb_h1")
_WORTH = 1.001  # a BW that saves less is not worth a second race


def starts(problem: Problem) -> Iterator[Orders]:
    """The most promising first, since a search of little effort takes only a few."""
    offsets = _offsets(problem)
    shortest = _shortest_period(problem, offsets)
    yield from _named(problem, _PROMISING)
    yield _periodic(problem, offsets, shortest)
    if shortest < (unhurried := max(problem.loads())):
        yield _periodic(problem, offsets, unhurried)
    yield from _named(problem, [name for name in RECIPES if name not in _PROMISING])


def periodic(problem: Problem) -> Orders:
    """A fair schedule without any search: the microbatches follow each other at the pace of the busiest rank."""
    return _periodic(problem, _offsets(problem), max(problem.loads()))


def _named(problem: Problem, names: Sequence[str]) -> Iterator[Orders]:
    for recipe in map(RECIPES.__getitem__, () if problem.spread else names):
        if recipe.anywhere or recipe.place(len(problem.limits)) == tuple(problem.placement):
            orders = recipe.order(problem.placement, problem.microbatches)
            if problem.admits(peaks(orders, problem.sizes)):
                # A BW that is no cheaper than its parts only holds the gradient back.
                yield _split(orders, [cost.B + cost.W <= cost.BW for cost in problem.costs])


def _offsets(problem: Problem) -> dict[tuple[str, int], float]:
    """When each action of a lone microbatch starts, roughly."""
    offsets, clock = {}, 0.0
    for stage, cost in enumerate(problem.costs):
        offsets["F", stage] = clock
        clock += cost.F + problem.latency
    for stage, cost in reversed(list(enumerate(problem.costs))):
        offsets["B", stage] = clock
        offsets["W", stage] = clock = clock + cost.B + problem.latency
    return offsets


def _shortest_period(problem: Problem, offsets: dict[tuple[str, int], float]) -> float:
    """How closely microbatches may follow each other, if every stage may be at its fullest at once."""
    lives = [offsets["W", stage] - offsets["F", stage] for stage in range(len(problem.placement))]
    low, high = 0.0, 2 * lives[0] or 1.0  # one microbatch at a time always fits
    for _ in range(16):
        period = (low + high) / 2
        # The small term keeps a near tie, which rounding could order either way, on the safe side.
        counts = (min(problem.microbatches, 1 + int(life / period + 1e-6)) for life in lives)
        held = problem.by_rank([count * size for count, size in zip(counts, problem.sizes, strict=True)])
        low, high = (low, period) if problem.admits(held) else (period, high)
    return high


def _periodic(problem: Problem, offsets: dict[tuple[str, int], float], period: float) -> Orders:
    """Every microbatch repeats the first one's timetable, a period after the one before."""
    slots = {
        Action(kind, stage, microbatch): microbatch * period + offset
        for microbatch in range(problem.microbatches)
        for (kind, stage), offset in offsets.items()
    }
    orders: list[list[Action]] = [[] for _ in problem.limits]
    for action in sorted(slots, key=slots.__getitem__):
        orders[problem.rank_of(*action[1:])].append(action)
    return orders


def fusings(problem: Problem, orders: Orders) -> Iterator[Orders]:
    """The schedule with BW in place of B and W, on the stages where that is cheaper.

    A BW saves time but holds its gradient back. That is free on stage 0, pays most on the busiest
    ranks, and costs most for the last microbatches, whose Ws could fill the cool-down.
    """
    count, ranks = problem.microbatches, len(problem.limits)
    cheaper = [cost.B + cost.W > cost.BW * _WORTH for cost in problem.costs]
    if not any(cheaper):
        return
    loads, busiest = problem.by_rank([cost.F + cost.B + cost.W for cost in problem.costs]), max(problem.loads())
    busy = [loads[rank] >= busiest for rank in problem.placement]
    everywhere = [True] * len(busy)
    orders, seen = _split(orders, everywhere), set()
    for last in (ranks - 1, 0, count, ranks, 1, 2 * ranks):  # how many microbatches stay split
        for chosen in (busy, everywhere):
            fused = [max(0, count - last) * wanted for wanted in chosen]
            counts = tuple(n * cheap for n, cheap in zip((count, *fused[1:]), cheaper, strict=True))
            if counts not in seen:
                seen.add(counts)
                yield _fused(orders, counts)


def _split(orders: Orders, stages: Sequence[bool]) -> Orders:
    """B and then W in place of each BW of the marked stages."""

    def parts(action: Action) -> Sequence[Action]:
        kind, stage, microbatch = action
        return [Action(part, stage, microbatch) for part in kind] if kind == "BW" and stages[stage] else [action]

    return [[part for action in order for part in parts(action)] for order in orders]


def _fused(orders: Orders, counts: Sequence[int]) -> Orders:
    """BW in the place of B, and no W, for that many of each stage's first microbatches."""
    return [
        [
            Action("BW" if kind == "B" and microbatch < counts[stage] else kind, stage, microbatch)
            for kind, stage, microbatch in order
            if kind != "W" or microbatch >= counts[stage]
        ]
        for order in orders
    ]
