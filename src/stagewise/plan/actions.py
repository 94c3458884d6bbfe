"""Actions, and what each must wait for."""

from collections.abc import Sequence
from typing import NamedTuple

KINDS = ("F", "B", "W", "BW")

Weights = int | str | None
"""Which an action runs on: a version, the prediction for "F" or "B", or else the live ones."""

Edge = tuple[int, int]
"""A stage, and a later one that reads a value of it."""


class Action(NamedTuple):
    """`F` forward, `B` input gradient, `W` weight gradient or `BW` both, of one stage and microbatch."""

    kind: str
    stage: int
    microbatch: int

    def __repr__(self) -> str:
        return f"{self.stage}{self.kind}{self.microbatch}"


Orders = Sequence[Sequence[Action]]
"""Each rank's actions in order."""


def chain(stages: int) -> list[Edge]:
    """The edges of a model in which each stage feeds the next and no other."""
    return [(stage, stage + 1) for stage in range(stages - 1)]


def neighbours(edges: Sequence[Edge], stages: int) -> tuple[list[list[int]], list[list[int]]]:
    """For each stage, the stages that it reads from, and those that read from it."""
    sources: list[list[int]] = [[] for _ in range(stages)]
    readers: list[list[int]] = [[] for _ in range(stages)]
    for source, reader in edges:
        sources[reader].append(source)
        readers[source].append(reader)
    return sources, readers


def placement_of(orders: Orders) -> tuple[int, ...]:
    """The rank of each stage."""
    ranks = {action.stage: rank for rank, order in enumerate(orders) for action in order}
    return tuple(ranks[stage] for stage in range(len(ranks)))


def ranks_of(orders: Orders) -> dict[tuple[int, int], int]:
    """The rank of each stage and microbatch, which is the same for all microbatches unless the stage is spread."""
    return {action[1:]: rank for rank, order in enumerate(orders) for action in order}
