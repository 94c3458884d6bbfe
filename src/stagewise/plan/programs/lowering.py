"""Lower a schedule to one program for each rank, by inserting sends and receives between its actions.

NCCL has no tags, and a send may block until it is received. So every transfer gets a place in one order that all
ranks share, which is the order in which the values come to exist, and each rank's program is its part of that order.
The earliest remaining instruction can always run, so no rank waits for ever.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stagewise.plan.actions import KINDS, Action, Edge, Orders, Weights, neighbours, ranks_of
from stagewise.plan.programs.collectives import Collective, Reduce, WeightGroups, collectives_between
from stagewise.plan.programs.timeline import simulate


class Transfer(NamedTuple):
    """The message from one stage to another for one microbatch: activations if `target` is later, else gradients."""

    source: int
    target: int
    microbatch: int

    def __repr__(self) -> str:
        return f"{self.source}>{self.target}:{self.microbatch}"


@dataclass(frozen=True, slots=True)
class Compute:
    """Run an action. It consumes and frees the transfers in `takes`, and produces those in `gives`."""

    action: Action
    takes: tuple[Transfer, ...]
    gives: tuple[Transfer, ...]
    flushes: bool = False
    """Whether all of the stage's weight gradients must be complete afterwards, as after its last action."""
    next_backward: Action | None = None
    """The rank's next action if that is a backward, so that its offloaded activations can be prefetched."""
    weight_version: Weights = None
    """Under an asynchronous schedule, the stashed or predicted weights that the action runs on."""

    def __repr__(self) -> str:
        return repr(self.action)

    def __str__(self) -> str:
        kind, stage, microbatch = self.action
        words = {"F": "forward", "B": "input gradient", "W": "weight gradient", "BW": "backward"}
        return f"the {words[kind]} ({kind}) of stage {stage}, microbatch {microbatch}"


@dataclass(frozen=True, slots=True)
class _Communication:
    transfer: Transfer
    peer: int

    def __repr__(self) -> str:
        return f"{type(self).__name__.lower()}({self.transfer})"


@dataclass(frozen=True, slots=True, repr=False)
class Send(_Communication):
    """Send a transfer to the rank `peer`."""


@dataclass(frozen=True, slots=True, repr=False)
class Receive(_Communication):
    """Receive a transfer from the rank `peer`."""


@dataclass(frozen=True, slots=True)
class Change:
    """Update, stash, predict or release weights under an asynchronous schedule. `streams` lists the kinds."""

    action: Action

    def __repr__(self) -> str:
        return repr(self.action)

    def __str__(self) -> str:
        words = {"U": "update", "L": "scheduler's step", "S": "stashing", "P": "prediction", "R": "release"}
        return f"the {words[self.action.kind[0]]} ({self.action}) of stage {self.action.stage}"


Instruction = Compute | Send | Receive | Change | Collective
Program = list[Instruction]


def lower(
    orders: Orders, edges: Sequence[Edge], seconds: Callable[[Action], float], window: bool = False
) -> list[Program]:
    """Return one program for each rank.

    `seconds` estimates an action's time and must be positive. Good estimates post the receives at good moments. With
    `window`, the orders are part of an asynchronous schedule, and may send values that only a later window consumes.
    """
    ranks = ranks_of(orders)
    sources, readers = neighbours(edges, len(orders) if window else 1 + max(ranks)[0])
    last_actions = {(rank, action.stage): action for rank, order in enumerate(orders) for action in order}
    next_backwards = {a: b for order in orders for a, b in itertools.pairwise(order) if b.kind[0] == "B"}
    # Events sort by time. At equal times, a transfer (False) comes before the start of an action (True).
    events: list[tuple[tuple[float, bool], int, Instruction]] = []
    for action, (start, end) in simulate(orders, edges, seconds, window=window).items():
        kind, stage, microbatch = action
        if kind not in KINDS:
            events.append(((start, True), stage, Change(action)))
            continue
        rank = ranks[stage, microbatch]
        upstream, downstream = (sources, readers) if kind == "F" else (readers, sources)
        takes = tuple(Transfer(source, stage, microbatch) for source in upstream[stage] if kind != "W")
        gives = tuple(Transfer(stage, target, microbatch) for target in downstream[stage] if kind != "W")
        compute = Compute(action, takes, gives, action == last_actions[rank, stage], next_backwards.get(action))
        events.append(((start, True), rank, compute))
        for transfer in gives:
            peer = transfer.target if window else ranks[transfer.target, microbatch]
            if peer != rank:
                events += [((end, False), rank, Send(transfer, peer)), ((end, False), peer, Receive(transfer, rank))]
    programs: list[Program] = [[] for _ in orders]
    for _, rank, instruction in sorted(events, key=lambda event: event[0]):
        programs[rank].append(instruction)
    return programs


def with_collectives(program: Program, rank: int, groups: WeightGroups) -> Program:
    """Put the collectives into a rank's program. They follow the transfers between two actions, and so delay none."""
    order = [instruction.action for instruction in program if isinstance(instruction, Compute)]
    between = iter(collectives_between(order, rank, groups))
    result: Program = []
    for instruction in program:
        if isinstance(instruction, Compute):
            result += next(between)
        result.append(instruction)
    result += next(between)

    # A stage's weight gradients must be complete at a `Reduce`, so the last action that adds to them flushes.
    to_flush: set[int] = set()
    for position, instruction in reversed(list(enumerate(result))):
        if isinstance(instruction, Reduce):
            to_flush.update(instruction.stages)
        elif (
            isinstance(instruction, Compute) and "W" in instruction.action.kind and instruction.action.stage in to_flush
        ):
            to_flush.remove(instruction.action.stage)
            result[position] = dataclasses.replace(instruction, flushes=True)
    return result
