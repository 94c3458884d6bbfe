"""The phrases and the unit-time step that the sheets of schedules, plans and profiles have in common."""

from collections.abc import Sequence

from stagewise.plan.actions import Edge, Orders
from stagewise.plan.programs.streams import Stream
from stagewise.plan.programs.timeline import simulate
from stagewise.plan.step import Span, Step


def unit_time_step(orders: Orders, edges: Sequence[Edge], stages: int) -> Step:
    """Simulate the orders with F = B = W = 1 on each rank, shared equally among the rank's stages."""
    timeline = simulate(orders, edges, lambda action: len(action.kind) * len(orders) / stages)
    return Step([[Span(action, *timeline[action]) for action in order] for order in orders], [])


def title(name: str, ranks: int, microbatches: int) -> str:
    return f"{name} on {counted(ranks, 'rank')}, {counted(microbatches, 'microbatch')}"


def stream_fact(stream: Stream) -> str:
    """State how often an asynchronous schedule updates, and how many versions of the weights each rank holds."""
    versions = ", ".join(str(1 + stream.copies(rank)) for rank in range(stream.ranks))
    every = counted(stream.every, "microbatch").removeprefix("1 ")
    return f"Asynchronous, with an update for every {every}. Weight versions: {versions}."


def counted(count: float, noun: str) -> str:
    """Put a number before a noun in the singular or plural, as in "2 microbatches"."""
    plural = f"{noun}es" if noun.endswith("ch") else f"{noun}s"
    return f"{count:g} {noun if count == 1 else plural}"
