"""Describe a schedule in a `Sheet`. `plan.summary` describes plans and profiles, with the same phrases."""

from collections.abc import Sequence
from typing import Protocol

from stagewise.plan.actions import Action, Edge, Orders, chain
from stagewise.plan.pictures.sheet import Sheet
from stagewise.plan.programs.streams import Stream
from stagewise.plan.programs.timeline import makespan, simulate
from stagewise.plan.search import peaks
from stagewise.plan.step import Span, Step


class Drawable(Protocol):
    """What a picture needs of a `Schedule`."""

    orders: list[list[Action]]
    stages: int
    microbatches: int
    asynchronous: str


def of_schedule(schedule: Drawable, name: str = "A schedule") -> Sheet:
    """Describe a schedule as it runs if F, B and W each take one unit of time on a rank."""
    ranks = len(schedule.orders)
    step = unit_time_step(schedule.orders, chain(schedule.stages), schedule.stages)
    peak = max(peaks(schedule.orders, [ranks / schedule.stages] * schedule.stages))
    facts = [
        f"With F = B = W = 1 on a rank, a step takes {step.seconds:g} and is {step.idle:.0%} idle.",
        f"At the peak, a rank holds the activations of {counted(round(peak, 2), 'microbatch')}.",
    ]
    if schedule.asynchronous:
        stream = Stream.of(schedule.asynchronous, ranks, schedule.microbatches, None)
        window = stream.window(ranks, ranks + schedule.microbatches)
        time = makespan(simulate(window, chain(ranks), lambda a: {"F": 1, "BW": 2}.get(a.kind, 0), window=True))
        idle = 1 - 3 * schedule.microbatches / time
        facts += [stream_fact(stream), f"When batches follow each other, a step takes {time:g} and is {idle:.0%} idle."]
    return Sheet(title(name, ranks, schedule.microbatches), facts, {"": step})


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
