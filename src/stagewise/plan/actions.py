"""The actions that schedules consist of, and the edges between stages that make one action wait for another."""

from collections.abc import Sequence
from typing import NamedTuple

KINDS = ("F", "B", "W", "BW")

Weights = int | str | None
"""The weights that an action runs on: a version's number, the prediction for "F" or "B", or None for the live ones."""

Edge = tuple[int, int]
"""A stage, and a later stage that reads one of its values."""


class Action(NamedTuple):
    """One stage's work on one microbatch: `F` forward, `B` input gradient, `W` weight gradient, or `BW` both."""

    kind: str
    stage: int
    microbatch: int

    def __repr__(self) -> str:
        return f"{self.stage}{self.kind}{self.microbatch}"


Orders = Sequence[Sequence[Action]]
"""Each rank's actions, in the order in which the rank runs them."""


def chain(stages: int) -> list[Edge]:
    """Return the edges of a model in which each stage feeds the next and no other."""
    return [(stage, stage + 1) for stage in range(stages - 1)]


def neighbours(edges: Sequence[Edge], stages: int) -> tuple[list[list[int]], list[list[int]]]:
    """Return two lists with an entry for each stage: the stages that it reads from, and the stages that read it."""
    sources: list[list[int]] = [[] for _ in range(stages)]
    readers: list[list[int]] = [[] for _ in range(stages)]
    for source, reader in edges:
        sources[reader].append(source)
        readers[source].append(reader)
    return sources, readers


def ranks_of(orders: Orders) -> dict[tuple[int, int], int]:
    """Map each `(stage, microbatch)` to its rank. Only a spread stage has different ranks for its microbatches."""
    return {action[1:]: rank for rank, order in enumerate(orders) for action in order}
