"""What schedules are built from. Papers write one down as each rank's steps, or as a slot for each action."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from stagewise.plan.actions import Action

Placement = Sequence[int]
"""The rank of each stage."""

Step = tuple[str, int]
"""The kind and stage of an action, whose microbatch follows from its position."""

HOLDS = {"F": 1, "B": 0, "W": -1, "BW": -1}
"""How each kind of action changes the number of activations that its rank holds."""


def need(action: Action, stages: int) -> tuple[str, int, int]:
    """What the action waits for in a chain of stages, a BW standing as its B. For stage 0's F, that is stage -1's."""
    kind, stage, microbatch = action
    if kind == "F":
        return "F", stage - 1, microbatch
    if kind == "W":
        return "B", stage, microbatch
    return ("B", stage + 1, microbatch) if stage + 1 < stages else ("F", stage, microbatch)


def numbered(steps: Iterable[Step], microbatches: int) -> list[Action]:
    """Give each step its stage's next microbatch, and drop those past the last. A BW counts as a B and a W."""
    counters: dict[Step, Iterator[int]] = defaultdict(itertools.count)
    order = []
    for kind, stage in steps:
        if kind == "BW":
            next(counters["W", stage])
        if (microbatch := next(counters[kind[0], stage])) < microbatches:
            order.append(Action(kind, stage, microbatch))
    return order


def in_slot_order(slots: Mapping[Action, float], placement: Placement) -> list[list[Action]]:
    """Each rank's actions by slot. Those in one slot stay in the order given."""
    orders: list[list[Action]] = [[] for _ in range(max(placement) + 1)]
    for action in sorted(slots, key=slots.__getitem__):
        orders[placement[action.stage]].append(action)
    return orders
