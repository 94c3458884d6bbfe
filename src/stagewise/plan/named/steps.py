"""Helpers for writing a schedule as papers do: as each rank's sequence of steps, without microbatch numbers."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from stagewise.plan.actions import Action

Placement = Sequence[int]
"""The rank of each stage."""

Step = tuple[str, int]
"""The kind and stage of an action, whose microbatch follows from its position."""

HOLDS = {"F": 1, "B": 0, "W": -1, "BW": -1}
"""How each kind of action changes the number of activations that its rank holds."""


def prerequisite(action: Action, stages: int) -> tuple[str, int, int]:
    """Return the action that this one waits for in a chain of stages, with B standing for a BW too.

    For stage 0's F, that is the F of stage -1, which does not exist.
    """
    kind, stage, microbatch = action
    if kind == "F":
        return "F", stage - 1, microbatch
    if kind == "W":
        return "B", stage, microbatch
    return ("B", stage + 1, microbatch) if stage + 1 < stages else ("F", stage, microbatch)


def numbered(steps: Iterable[Step], microbatches: int) -> list[Action]:
    """Turn steps into actions by giving each its stage's next microbatch, and drop any past the last microbatch."""
    counters: dict[Step, Iterator[int]] = defaultdict(itertools.count)
    order = []
    for kind, stage in steps:
        if kind == "BW":  # A BW counts as both a B and a W.
            next(counters["W", stage])
        if (microbatch := next(counters[kind[0], stage])) < microbatches:
            order.append(Action(kind, stage, microbatch))
    return order
