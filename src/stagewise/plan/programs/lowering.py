"""Lowering: from a schedule to one program per rank.

NCCL has no tags, and a send may block until it is received. So every transfer gets a place in one
order that all ranks share, the order in which the values come to exist, and each rank's program is its
part of that order. The earliest instruction left can always run, so no rank waits for ever.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stagewise.plan.actions import KINDS, Action, Edge, Orders, Weights, neighbours, ranks_of
from stagewise.plan.programs.timeline import simulate


class Transfer(NamedTuple):
    """What one stage hands another for one microbatch: values if `target` is later, else their gradients."""

    source: int
    target: int
    microbatch: int

    def __repr__(self) -> str:
        return f"{self.source}>{self.target}:{self.microbatch}"


@dataclass(frozen=True, slots=True)
class Compute:
    """Run an action. It uses up the transfers in `takes`, which frees them, and makes those in `gives`."""

    action: Action
    takes: tuple[Transfer, ...]
    gives: tuple[Transfer, ...]
    last: bool = False
    """Whether it is its stage's last action on this rank."""
    next_backward: Action | None = None
    """The rank's next action, if that is a backward, whose offloaded activations should now be on their way."""
    weights: Weights = None

    def __repr__(self) -> str:
        return repr(self.action)

    def __str__(self) -> str:
        kind, stage, microbatch = self.action
        words = {"F": "forward", "B": "input gradient", "W": "weight gradient", "BW": "backward"}
        return f"the {words[kind]} ({kind}) of stage {stage}, microbatch {microbatch}"


@dataclass(frozen=True, slots=True)
class Send:
    transfer: Transfer
    peer: int

    def __repr__(self) -> str:
        return f"send({self.transfer})"


@dataclass(frozen=True, slots=True)
class Receive:
    transfer: Transfer
    peer: int

    def __repr__(self) -> str:
        return f"receive({self.transfer})"


@dataclass(frozen=True, slots=True)
class Change:
    """Update, stash, predict or release weights. `streams` has the kinds."""

    action: Action

    def __repr__(self) -> str:
        return repr(self.action)

    def __str__(self) -> str:
        words = {"U": "update", "L": "scheduler's step", "S": "stashing", "P": "prediction", "R": "release"}
        return f"the {words[self.action.kind[0]]} ({self.action}) of stage {self.action.stage}"


Instruction = Compute | Send | Receive | Change
Program = list[Instruction]


def lower(
    orders: Orders, edges: Sequence[Edge], seconds: Callable[[Action], float], window: bool = False
) -> list[Program]:
    """One program per rank. `seconds` must be positive; good estimates post receives at good moments.

    A `window` of a stream may hand on values that a later one takes.
    """
    ranks = ranks_of(orders)
    sources, readers = neighbours(edges, len(orders) if window else 1 + max(ranks)[0])

    lasts = {action for order in orders for action in {action.stage: action for action in order}.values()}
    following = {a: b for order in orders for a, b in itertools.pairwise(order) if b.kind[0] == "B"}

    def compute(action: Action) -> Compute:
        kind, stage, microbatch = action
        before, after = (sources, readers) if kind == "F" else (readers, sources)
        takes = tuple(Transfer(other, stage, microbatch) for other in before[stage] if kind != "W")
        gives = tuple(Transfer(stage, other, microbatch) for other in after[stage] if kind != "W")
        return Compute(action, takes, gives, action in lasts, following.get(action))

    def events() -> Iterator[tuple[tuple[float, bool], int, Instruction]]:
        for action, (start, end) in simulate(orders, edges, seconds, window=window).items():
            if action.kind not in KINDS:
                yield (start, True), action.stage, Change(action)
                continue
            rank, instruction = ranks[action[1:]], compute(action)
            yield (start, True), rank, instruction
            for transfer in instruction.gives:
                if (peer := transfer.target if window else ranks[transfer[1:]]) != rank:
                    yield (end, False), rank, Send(transfer, peer)
                    yield (end, False), peer, Receive(transfer, rank)

    programs: list[Program] = [[] for _ in orders]
    for _, rank, instruction in sorted(events(), key=lambda event: event[0]):
        programs[rank].append(instruction)
    return programs
