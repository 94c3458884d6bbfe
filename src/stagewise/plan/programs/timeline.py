"""Simulate when each action would run if every rank started each of its actions as early as it could."""

import math
from collections.abc import Callable, Sequence

from stagewise.errors import ConfigError
from stagewise.plan.actions import Action, Edge, Orders, neighbours, ranks_of

Timeline = dict[Action, tuple[float, float]]
"""The times at which each action starts and ends."""

_DRIFT = 1.6
"""Two ranks differ by more than their latest actions do, since earlier ones add up. This is fitted to random steps."""


def simulate(
    orders: Orders,
    edges: Sequence[Edge],
    seconds: Callable[[Action], float],
    latency: float = 0.0,
    window: bool = False,
    links: Sequence[Callable[[int, float], float]] = (),
    variance: Callable[[Action], float] | None = None,
) -> Timeline:
    """Return each action's start and end, or raise `ConfigError` if the orders deadlock.

    A transfer between ranks takes `latency` and occupies neither rank. With `window`, the orders are part of an
    asynchronous schedule with one stage on each rank, and any action that they lack counts as done earlier.

    `links` has a function for each rank, if there are collectives. It is given the position of the rank's next action
    and the time at which the rank is free, and returns the time until which the collectives hold that action up.

    Given the `variance` of each action's time, the times are those to expect on average. A rank loses time whenever a
    message is due at about the moment when it is needed, since a late one holds it up and an early one gains nothing.
    """
    ranks = ranks_of(orders)
    sources, readers = neighbours(edges, len(orders) if window else 1 + max(ranks)[0])
    present = {(a.kind[0], a.stage, a.microbatch) for order in orders for a in order} if window else None
    timeline: Timeline = {}
    ends: dict[tuple[str, int, int], float] = {}  # A BW is entered as a B.
    variances: dict[tuple[str, int, int], float] = {}
    latest = [0.0] * len(orders)  # The variance of each rank's latest action.
    clocks, positions = [link(0, 0.0) for link in links] or [0.0] * len(orders), [0] * len(orders)

    def needs(action: Action) -> list[tuple[str, int, int]]:
        kind, stage, microbatch = action
        if kind == "F":
            return [("F", source, microbatch) for source in sources[stage]]
        if kind == "W":
            return [("B", stage, microbatch)]
        if kind[0] != "B":  # A change of weights waits only for its turn.
            return []
        return [("F", stage, microbatch), *(("B", reader, microbatch) for reader in readers[stage])]

    def advance(rank: int) -> bool:
        """Time the rank's actions until one has to wait for another rank. Return whether any was timed."""
        order, first = orders[rank], positions[rank]
        while positions[rank] < len(order):
            action, start = order[positions[rank]], clocks[rank]
            for need in needs(action) if present is None else present.intersection(needs(action)):
                if need not in ends:
                    return positions[rank] > first
                if ranks[need[1:]] != rank:  # What the rank has computed itself is there by now.
                    deviation = _DRIFT * math.sqrt(variances[need] + latest[rank])
                    start = _expected_max(start, ends[need] + latency, deviation)
            key = action.kind[0], action.stage, action.microbatch
            variances[key] = latest[rank] = variance(action) if variance else 0.0
            clocks[rank] = ends[key] = start + seconds(action)
            timeline[action] = start, clocks[rank]
            positions[rank] += 1
            if links:
                clocks[rank] = links[rank](positions[rank], clocks[rank])
        return positions[rank] > first

    while sum(advance(rank) for rank in range(len(orders))):
        pass
    waits = [
        f"rank {rank} waits at {order[at]} for {next(Action(*n) for n in needs(order[at]) if n not in ends)}"
        for rank, (order, at) in enumerate(zip(orders, positions, strict=True))
        if at < len(order)
    ]
    if waits:
        raise ConfigError(f"The schedule would deadlock: {'; '.join(waits)}. Put each action after those it needs.")
    return timeline


def _expected_max(first: float, second: float, deviation: float) -> float:
    """Return the mean of the later of two times, whose difference is normally distributed with this deviation."""
    gap = abs(first - second)
    if not gap < 4 * deviation:  # The gap between two infinite times is NaN.
        return max(first, second)
    z = gap / deviation
    density, tail = math.exp(-z * z / 2) / math.sqrt(2 * math.pi), math.erfc(z / math.sqrt(2)) / 2
    return max(first, second) + deviation * (density - z * tail)


def makespan(timeline: Timeline) -> float:
    """Return the time at which the last action ends."""
    return max(end for _, end in timeline.values())
