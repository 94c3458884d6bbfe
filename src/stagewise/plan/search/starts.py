"""The schedules that the search starts from. Each is valid and keeps within the memory limit."""

from collections.abc import Iterator, Sequence

from stagewise.plan.actions import Action, Orders
from stagewise.plan.named import RECIPES
from stagewise.plan.search.problem import Problem, peaks

_PROMISING = ("zb_v", "interleaved_zb", "zb_h1")
_WORTH_FUSING = 1.001  # B and W must take this many times as long as BW to be worth a second round of the search.


def starts(problem: Problem) -> Iterator[Orders]:
    """Yield named and periodic schedules, the most promising first, since a brief search takes only a few."""
    offsets = _offsets(problem)
    shortest = _shortest_period(problem, offsets)
    yield from _named(problem, _PROMISING)
    yield _periodic(problem, offsets, shortest)
    if shortest < max(problem.loads()):
        yield periodic(problem)
    yield from _named(problem, [name for name in RECIPES if name not in _PROMISING])


def periodic(problem: Problem) -> Orders:
    """Return a fair schedule without a search, in which microbatches follow each other at the busiest rank's pace."""
    return _periodic(problem, _offsets(problem), max(problem.loads()))


def _named(problem: Problem, names: Sequence[str]) -> Iterator[Orders]:
    """Yield those of the named schedules that suit the placement and fit in memory. None can spread a stage."""
    for recipe in (RECIPES[name] for name in names):
        if not problem.spread and recipe.suits(problem.placement):
            orders = recipe.order(problem.placement, problem.microbatches)
            if problem.fits(peaks(orders, problem.sizes)):
                # A BW that is no cheaper than its parts only holds the gradient back.
                yield _split(orders, [cost.B + cost.W <= cost.BW for cost in problem.costs])


def _offsets(problem: Problem) -> dict[tuple[str, int], float]:
    """Return roughly when each `(kind, stage)` starts for a microbatch that is alone in the pipeline."""
    offsets = {}
    clock = 0.0
    for stage, cost in enumerate(problem.costs):
        offsets["F", stage] = clock
        clock += cost.F + problem.latency
    for stage, cost in reversed(list(enumerate(problem.costs))):
        offsets["B", stage] = clock
        offsets["W", stage] = clock = clock + cost.B + problem.latency
    return offsets


def _shortest_period(problem: Problem, offsets: dict[tuple[str, int], float]) -> float:
    """Bisect for the shortest time between microbatches that fits in memory even if all stages peak at once."""
    lifetimes = [offsets["W", stage] - offsets["F", stage] for stage in range(len(problem.placement))]
    low, high = 0.0, 2 * lifetimes[0] or 1.0  # One microbatch at a time always fits.
    for _ in range(16):
        period = (low + high) / 2
        # The small term keeps a near tie, which rounding could order either way, on the safe side.
        counts = (min(problem.microbatches, 1 + int(lifetime / period + 1e-6)) for lifetime in lifetimes)
        held = problem.by_rank([count * size for count, size in zip(counts, problem.sizes, strict=True)])
        low, high = (low, period) if problem.fits(held) else (period, high)
    return high


def _periodic(problem: Problem, offsets: dict[tuple[str, int], float], period: float) -> Orders:
    """Let every microbatch repeat the first one's timetable, one period after the microbatch before it."""
    slots = {
        Action(kind, stage, microbatch): microbatch * period + offset
        for microbatch in range(problem.microbatches)
        for (kind, stage), offset in offsets.items()
    }
    orders: list[list[Action]] = [[] for _ in problem.limits]
    for action in sorted(slots, key=slots.__getitem__):
        orders[problem.rank_of(action.stage, action.microbatch)].append(action)
    return orders


def fused_variants(problem: Problem, orders: Orders) -> Iterator[Orders]:
    """Yield variants of a schedule with BW in place of B and W, on the stages where that is cheaper.

    A BW saves time but holds its input gradient back. That is free on stage 0, pays most on the busiest ranks, and
    costs most for the last microbatches, whose Ws could fill the cool-down.
    """
    cheaper = [cost.B + cost.W > cost.BW * _WORTH_FUSING for cost in problem.costs]
    if not any(cheaper):
        return
    microbatches, ranks = problem.microbatches, len(problem.limits)
    split_loads = problem.by_rank([cost.F + cost.B + cost.W for cost in problem.costs])
    busiest = max(problem.loads())
    on_busy_ranks = [split_loads[rank] >= busiest for rank in problem.placement]
    everywhere = [True] * len(cheaper)
    orders = _split(orders, everywhere)
    variants = []
    for left_split in (ranks - 1, 0, microbatches, ranks, 1, 2 * ranks):  # So many last microbatches stay split.
        for stages in (on_busy_ranks, everywhere):
            fused = [microbatches, *(max(0, microbatches - left_split) if chosen else 0 for chosen in stages[1:])]
            variants.append(tuple(count if cheap else 0 for count, cheap in zip(fused, cheaper, strict=True)))
    yield from (_fused(orders, counts) for counts in dict.fromkeys(variants))


def _split(orders: Orders, stages: Sequence[bool]) -> Orders:
    """Replace each BW with a B and then a W, on the stages that are marked True."""

    def parts(action: Action) -> Sequence[Action]:
        kind, stage, microbatch = action
        return [Action(part, stage, microbatch) for part in kind] if kind == "BW" and stages[stage] else [action]

    return [[part for action in order for part in parts(action)] for order in orders]


def _fused(orders: Orders, counts: Sequence[int]) -> Orders:
    """Replace B with BW, and drop W, for the first `counts[stage]` microbatches of each stage."""
    return [
        [
            Action("BW" if kind == "B" and microbatch < counts[stage] else kind, stage, microbatch)
            for kind, stage, microbatch in order
            if kind != "W" or microbatch >= counts[stage]
        ]
        for order in orders
    ]
