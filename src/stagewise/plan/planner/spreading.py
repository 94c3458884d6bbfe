"""Spread one stage's microbatches over several ranks, where no cut can even out their work.

Each of them holds a copy of its weights, as for a tie. Dividing an output layer by vocabulary would need
no copies, but would have to know the loss; this way suits any unit that keeps no state, and any loss.

    rank 0  0F0 0F1 2F0 2BW0 .    0BW0 0BW1       stage 2 is spread
    rank 1  .   1F0 1F1 2F1  2BW1 1BW0 1BW1
"""

import bisect
import dataclasses
import itertools
import math
import statistics
from collections.abc import Iterator, Sequence

from stagewise.plan.plan import Plan
from stagewise.plan.planner.layouts import allowed_cuts
from stagewise.plan.planner.partition import Cuts, counts_of, cuts_at, cuts_of
from stagewise.plan.planner.tuning import problem_of
from stagewise.plan.search import periodic
from stagewise.plan.units import Unit, tensors_of

_HEAVY = 2.0  # times a typical piece
_LIGHT = 0.1  # of the heavy piece; a smaller rest of the model joins its stage


def with_heaviest_spread(plan: Plan) -> Iterator[Plan]:
    """New partitions around a piece that outweighs several others, as an output layer may."""
    units, ranks = plan.slice_units, plan.ranks
    seconds = [unit.cost.F + unit.cost.BW if unit.cost else 0.0 for unit in units]
    if ranks < 2 or len(heavy := _heaviest(units, seconds)) in (0, len(units)):
        return
    forced = [cut for cut in (heavy.start, heavy.stop) if 0 < cut < len(units)]
    allowed = [cut for cut in allowed_cuts(units) if cut not in heavy]
    rest = [0.0 if position in heavy else own for position, own in enumerate(seconds)]
    fair, weight = sum(seconds) / ranks, sum(seconds) - sum(rest)
    # The last ranks hold the fewest activations, and so take the heavy stage. The very last may have no other.
    for others, count in itertools.product((ranks, ranks - 1), sorted({2, min(4, ranks), ranks})):
        relief = max(0.0, weight - (ranks - others) * fair) / (count - ranks + others)
        shares = [max(fair - relief * (rank >= ranks - count), fair / 100) for rank in range(others)]
        if (cuts := cuts_at(rest, allowed, shares, forced)) is not None:
            stage = bisect.bisect(cuts, heavy.start)
            placement = (*range(stage), ranks - 1, *range(stage, others))
            yield from _spread(plan, cuts, placement, stage, range(ranks - 1, ranks - 1 - count, -1))


def with_an_end_spread(plan: Plan) -> Iterator[Plan]:
    """The same partition, but the busiest rank shares the first or last piece of a stage with the idlest."""
    loads, cuts = _loads(plan), cuts_of(plan.split)
    busiest, idlest = loads.index(max(loads)), loads.index(min(loads))
    for stage in (stage for stage, rank in enumerate(plan.placement) if rank == busiest != idlest):
        if not (inner := [cut for cut in allowed_cuts(plan.units) if cut in plan.stages[stage][1:]]):
            yield from _spread(plan, cuts, plan.placement, stage, (busiest, idlest))
        placement = (*plan.placement[: stage + 1], *plan.placement[stage:])
        for cut, spread in [(inner[0], stage), (inner[-1], stage + 1)] if inner else ():
            yield from _spread(plan, tuple(sorted((*cuts, cut))), placement, spread, (busiest, idlest))


def _spread(plan: Plan, cuts: Cuts, placement: tuple[int, ...], stage: int, among: Sequence[int]) -> Iterator[Plan]:
    """Nothing if the stage may not be spread, or if that would gain nothing."""
    split, ways = counts_of(cuts, len(plan.units)), plan.recompute[:1] * len(placement)
    home = dataclasses.replace(plan, split=split, placement=placement, schedule="1f1b", recompute=ways, tuned=None)
    own = tensors_of(plan.units[position] for position in home.stages[stage]).keys()
    if any(u.stateful and (i in home.stages[stage] or own & u.tensors.keys()) for i, u in enumerate(plan.units)):
        return
    if placement[stage] in (hosts := _hosts(home, stage, among)) and len(set(hosts)) > 1:
        problem = dataclasses.replace(problem_of(home), spread=(stage, hosts), limits=[math.inf] * plan.ranks)
        yield dataclasses.replace(home, tuned=periodic(problem))


def _heaviest(units: Sequence[Unit], seconds: list[float]) -> range:
    """The heaviest run of units that cannot be cut apart, if it is heavy."""
    pieces = itertools.starmap(range, itertools.pairwise([0, *allowed_cuts(units), len(units)]))
    times = {piece: sum(seconds[piece.start : piece.stop]) for piece in pieces}
    heavy = max(times, key=times.__getitem__)
    if len(times) < 2 or times[heavy] < _HEAVY * statistics.median(t for p, t in times.items() if p != heavy):
        return range(0)
    return range(heavy.start, len(units)) if sum(seconds[heavy.stop :]) < _LIGHT * times[heavy] else heavy


def _seconds(plan: Plan, stage: int, rank: int) -> float:
    cost = plan.forecast.cost(stage, rank, plan.recompute[stage])
    return cost.F + cost.BW


def _loads(plan: Plan, without: int | None = None) -> list[float]:
    """When each rank would be done if it never waited, once its first input has come."""
    loads, clock = [0.0] * plan.ranks, 0.0
    for stage, rank in enumerate(plan.placement):
        loads[rank] = (loads[rank] or clock) + plan.microbatches * _seconds(plan, stage, rank) * (stage != without)
        clock += plan.forecast.cost(stage, rank, "never").F
    return loads


def _hosts(plan: Plan, stage: int, among: Sequence[int]) -> tuple[int, ...]:
    """The stage's rank for each microbatch: as many for each as evens out their work, at even intervals."""
    counts, loads = dict.fromkeys(among, 0), _loads(plan, without=stage)
    for _ in range(plan.microbatches):
        counts[min(counts, key=lambda rank: loads[rank] + (counts[rank] + 1) * _seconds(plan, stage, rank))] += 1
    turns = [((i + 0.5) / count, rank) for rank, count in counts.items() for i in range(count)]
    return tuple(rank for _, rank in sorted(turns, key=lambda turn: turn[0]))
