"""Spread one stage's microbatches over several ranks, where no cut can even out the ranks' work.

Each of those ranks holds a copy of the stage's weights, as for tied weights. Dividing an output layer by vocabulary
would need no copies, but would have to know the loss. Spreading suits any unit that keeps no state, and any loss.

    rank 0  0F0 0F1 2F0 2BW0 .    0BW0 0BW1       stage 2 is spread
    rank 1  .   1F0 1F1 2F1  2BW1 1BW0 1BW1

A *piece* is a run of units that cannot be cut apart.
"""

import bisect
import dataclasses
import itertools
import math
import statistics
from collections.abc import Iterator, Sequence

from stagewise.plan.plan import Plan
from stagewise.plan.planner.layouts import allowed_cuts
from stagewise.plan.planner.partition import Cuts, cuts_at, cuts_of, split_of
from stagewise.plan.planner.tuning import problem_of
from stagewise.plan.search import periodic
from stagewise.plan.units import Unit, tensors_of, unit_seconds

_HEAVY = 2.0  # A piece is heavy if it takes at least this many times as long as the median piece.
_LIGHT = 0.1  # If the units after the heavy piece take less than this fraction of its time, they join its stage.


def with_heaviest_spread(plan: Plan) -> Iterator[Plan]:
    """Yield new partitions that spread a piece that outweighs several others, as an output layer may."""
    units = plan.tp_units
    seconds = unit_seconds(units)
    heavy = _heavy_piece(units, seconds)
    if plan.ranks < 2 or len(heavy) in (0, len(units)):
        return
    forced = [cut for cut in (heavy.start, heavy.stop) if 0 < cut < len(units)]
    allowed = [cut for cut in allowed_cuts(units) if cut not in heavy]
    rest = [0.0 if position in heavy else time for position, time in enumerate(seconds)]
    fair = sum(seconds) / plan.ranks
    # The last ranks hold the fewest activations, so `hosts` of them run the heavy stage. The very last rank may have
    # no other stage. Each host that has one gets `relief` less than a fair share of the other work.
    for stages, hosts in itertools.product((plan.ranks, plan.ranks - 1), sorted({2, min(4, plan.ranks), plan.ranks})):
        relief = max(0.0, sum(seconds) - sum(rest) - (plan.ranks - stages) * fair) / (hosts - plan.ranks + stages)
        among = range(plan.ranks - 1, plan.ranks - 1 - hosts, -1)
        shares = [max(fair - relief, fair / 100) if rank in among else fair for rank in range(stages)]
        if (cuts := cuts_at(rest, allowed, shares, forced)) is not None:
            stage = bisect.bisect(cuts, heavy.start)
            yield from _spread(plan, cuts, (*range(stage), plan.ranks - 1, *range(stage, stages)), stage, among)


def with_an_end_spread(plan: Plan) -> Iterator[Plan]:
    """Yield variants in which the busiest rank shares the first or last piece of a stage with the idlest rank."""
    loads = _loads(plan)
    cuts = cuts_of(plan.split)
    busiest, idlest = loads.index(max(loads)), loads.index(min(loads))
    for stage in (stage for stage, rank in enumerate(plan.placement) if rank == busiest != idlest):
        if inner := [cut for cut in allowed_cuts(plan.units) if cut in plan.stages[stage][1:]]:
            placement = (*plan.placement[: stage + 1], *plan.placement[stage:])
            for cut, spread in (inner[0], stage), (inner[-1], stage + 1):
                yield from _spread(plan, tuple(sorted((*cuts, cut))), placement, spread, (busiest, idlest))
        else:
            yield from _spread(plan, cuts, plan.placement, stage, (busiest, idlest))


def _spread(plan: Plan, cuts: Cuts, placement: tuple[int, ...], stage: int, among: Sequence[int]) -> Iterator[Plan]:
    """Yield a plan with these cuts that spreads `stage` among ranks, unless it has state or nothing is gained."""
    base = dataclasses.replace(
        plan,
        split=split_of(cuts, len(plan.units)),
        placement=placement,
        schedule="1f1b",
        recompute=plan.recompute[:1] * len(placement),
        tuned=None,
    )
    tensors = tensors_of(plan.units[position] for position in base.stages[stage]).keys()
    if any(u.stateful and (i in base.stages[stage] or tensors & u.tensors.keys()) for i, u in enumerate(plan.units)):
        return
    hosts = _hosts(base, stage, among)
    if placement[stage] in hosts and len(set(hosts)) > 1:
        problem = dataclasses.replace(problem_of(base), spread=(stage, hosts), limits=[math.inf] * plan.ranks)
        yield dataclasses.replace(base, tuned=periodic(problem))


def _heavy_piece(units: Sequence[Unit], seconds: list[float]) -> range:
    """Return the positions of the slowest piece, or an empty range if it is not heavy."""
    pieces = itertools.starmap(range, itertools.pairwise([0, *allowed_cuts(units), len(units)]))
    times = {piece: sum(seconds[piece.start : piece.stop]) for piece in pieces}
    heavy = max(times, key=times.__getitem__)
    if len(times) < 2 or times[heavy] < _HEAVY * statistics.median(t for piece, t in times.items() if piece != heavy):
        return range(0)
    return range(heavy.start, len(units)) if sum(seconds[heavy.stop :]) < _LIGHT * times[heavy] else heavy


def _seconds(plan: Plan, stage: int, rank: int) -> float:
    """Return the time of one microbatch's forward and backward through the stage on that rank."""
    cost = plan.forecast.cost(stage, rank, plan.recompute[stage])
    return cost.F + cost.BW


def _loads(plan: Plan, without: int | None = None) -> list[float]:
    """Return when each rank would finish if it waited only for its first input, leaving out the stage `without`."""
    loads = [0.0] * plan.ranks
    first_input = 0.0
    for stage, rank in enumerate(plan.placement):
        work = 0.0 if stage == without else plan.microbatches * _seconds(plan, stage, rank)
        loads[rank] = (loads[rank] or first_input) + work
        first_input += plan.forecast.cost(stage, rank, "never").F
    return loads


def _hosts(plan: Plan, stage: int, among: Sequence[int]) -> tuple[int, ...]:
    """Return the stage's rank for each microbatch. A rank gets as many as evens out the work, at even intervals."""
    counts = dict.fromkeys(among, 0)
    loads = _loads(plan, without=stage)
    for _ in range(plan.microbatches):
        counts[min(counts, key=lambda rank: loads[rank] + (counts[rank] + 1) * _seconds(plan, stage, rank))] += 1
    turns = [((i + 0.5) / count, rank) for rank, count in counts.items() for i in range(count)]
    return tuple(rank for _, rank in sorted(turns, key=lambda turn: turn[0]))
