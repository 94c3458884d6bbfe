"""When each action would run, if every rank started each one as early as it could."""

from collections.abc import Callable, Sequence

from stagewise.errors import ConfigError
from stagewise.plan.actions import Action, Edge, Orders, neighbours, ranks_of

Timeline = dict[Action, tuple[float, float]]
"""Each action's start and end."""


def simulate(
    orders: Orders,
    edges: Sequence[Edge],
    seconds: Callable[[Action], float],
    latency: float = 0.0,
    window: bool = False,
) -> Timeline:
    """Time the orders. A transfer between ranks takes `latency` and occupies neither.

    `window`: they are part of a stream, with a stage on each rank, and what they lack was done before.
    """
    ranks = ranks_of(orders)
    sources, readers = neighbours(edges, len(orders) if window else 1 + max(ranks)[0])
    present = {(a.kind[0], a.stage, a.microbatch) for order in orders for a in order} if window else None
    timeline: Timeline = {}
    ends: dict[tuple[str, int, int], float] = {}  # a BW stands here as its B
    clocks, positions = [0.0] * len(orders), [0] * len(orders)

    def needs(action: Action) -> list[tuple[str, int, int]]:
        kind, stage, microbatch = action
        if kind == "F":
            return [("F", source, microbatch) for source in sources[stage]]
        if kind == "W":
            return [("B", stage, microbatch)]
        if kind[0] != "B":  # a change of weights waits only for its turn
            return []
        return [("F", stage, microbatch), *(("B", reader, microbatch) for reader in readers[stage])]

    def advance(rank: int) -> bool:
        order, before = orders[rank], positions[rank]
        while positions[rank] < len(order):
            action, start = order[positions[rank]], clocks[rank]
            for need in needs(action) if present is None else present.intersection(needs(action)):
                if need not in ends:
                    return positions[rank] > before
                start = max(start, ends[need] + (latency if ranks[need[1:]] != rank else 0.0))
            clocks[rank] = ends[action.kind[0], action.stage, action.microbatch] = start + seconds(action)
            timeline[action] = start, clocks[rank]
            positions[rank] += 1
        return positions[rank] > before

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


def makespan(timeline: Timeline) -> float:
    return max(end for _, end in timeline.values())
