"""The instructions that move weights and their gradients, and where they stand among a rank's actions.

Parameters that the same stages use form a *group*, which is named by those stages. For a rank with the stages 0 and 1
under ZeRO-3, where G, X and R stand for `Gather`, `Release` and `Reduce`:

    once a step    G0 G1 0F0 1F0 1BW0 0BW0 0F1 1F1 1BW1 X1 R1 0BW1 X0 R0
    resharding     G0 G1 0F0 1F0 1BW0 X1 R1 0BW0 R0 G1 0F1 1F1 1BW1 X1 R1 0BW1 X0 R0

All replicas of a rank run the same program, also those that have no rows or have failed. So they always reach the same
collective, whatever branches the model takes.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stagewise.plan.actions import Action

Stages = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class _OfGroup:
    stages: Stages

    def __repr__(self) -> str:
        return f"{type(self).__name__.lower()}({','.join(map(str, self.stages))})"


@dataclass(frozen=True, slots=True, repr=False)
class Gather(_OfGroup):
    """Start to bring a group's weights from the replicas or from host memory. Their first action waits for that."""


@dataclass(frozen=True, slots=True, repr=False)
class Release(_OfGroup):
    """Free a group's gathered weights."""


@dataclass(frozen=True, slots=True, repr=False)
class Reduce(_OfGroup):
    """Start to sum a group's gradients over the replicas. With resharding, first wait for the previous `Reduce`."""


@dataclass(frozen=True, slots=True)
class ReduceTied:
    """Sum the gradients of the weights that these pipeline ranks hold. All those ranks have this instruction."""

    ranks: tuple[int, ...]

    def __repr__(self) -> str:
        return f"reduce_tied({','.join(map(str, self.ranks))})"


Collective = Gather | Release | Reduce | ReduceTied


class WeightGroups(NamedTuple):
    """What decides a plan's collectives."""

    holders: dict[Stages, tuple[int, ...]]
    """The pipeline ranks that hold each group."""
    replicas: int = 1
    shard: str | None = None
    reshards: bool = False
    """Whether weights and gradients are whole only while their stage runs, and not for the whole step."""
    offloaded: bool = False
    """Whether frozen weights are on the device only while their stage runs."""

    def gathered(self) -> list[Stages]:
        """Return the groups that an action can use only between a `Gather` and a `Release`."""
        return list(self.holders) if self.offloaded or (self.replicas > 1 and self.shard == "parameters") else []

    def reduced(self) -> list[Stages]:
        """Return the groups that need a `Reduce`.

        Without ZeRO, `ReduceTied` sums a tied weight's gradient over the replicas, once its holders have added theirs.
        """
        if self.replicas == 1:
            return []
        return [group for group, ranks in self.holders.items() if self.shard or len(ranks) == 1]

    def ties(self) -> list[tuple[int, ...]]:
        """Return each set of ranks that share weights, in the order in which all ranks reduce them."""
        return sorted({ranks for ranks in self.holders.values() if len(ranks) > 1})


def collectives_between(
    order: Sequence[Action], rank: int, groups: WeightGroups, in_parts: bool = False
) -> list[list[Collective]]:
    """Return the collectives that come before each of a rank's actions, and lastly those that end its program.

    `in_parts` says that each action will be cut into several, so that even a stage that runs twice in a row reshards.
    """
    between: list[list[Collective]] = [[] for _ in range(len(order) + 1)]
    using: dict[int, list[int]] = {}
    adding: dict[int, list[int]] = {}
    for position, (kind, stage, _) in enumerate(order):
        if kind != "W":  # a weight's gradient is computed without the weight
            using.setdefault(stage, []).append(position)
        if kind[-1] == "W":
            adding.setdefault(stage, []).append(position)

    def runs(positions: dict[int, list[int]], group: Stages, follows: dict[int, int] | None) -> list[list[int]]:
        """Divide the positions of a group's actions into runs. One ends if `follows` does not reach the next one."""
        result: list[list[int]] = []
        for position in sorted(itertools.chain(*(positions.get(stage, ()) for stage in group))):
            if not result or (follows is not None and (in_parts or position > follows[result[-1][-1]])):
                result.append([])
            result[-1].append(position)
        return result

    # Weights are gathered one action ahead, so to release them for a single action would free nothing.
    next_but_one: dict[int, int] | None = {position: position + 2 for position in range(len(order))}
    if not (groups.reshards or groups.offloaded):
        next_but_one = None
    stays = sorted((run[0], run[-1], group) for group in groups.gathered() for run in runs(using, group, next_but_one))
    for _, last, group in stays:
        between[last + 1].append(Release(group))
    for first, _, group in stays:
        between[max(first - 1, 0)].append(Gather(group))
    next_adding = dict(itertools.pairwise(sorted(itertools.chain(*adding.values()))))
    for group in groups.reduced():
        for run in runs(adding, group, next_adding if groups.reshards else None):
            between[run[-1] + 1].append(Reduce(group))
    if any(action.kind != "F" for action in order):
        between[-1] += [ReduceTied(ranks) for ranks in groups.ties() if rank in ranks]
    return between
