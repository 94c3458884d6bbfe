"""The schedules that have names. In the timetables, `2F1` is stage 2's forward of microbatch 1."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from stagewise.plan.actions import Action

Placement = Sequence[int]
"""The rank of each stage."""


def line(ranks: int) -> Placement:
    return tuple(range(ranks))


def v(ranks: int) -> Placement:
    return (*range(ranks), *reversed(range(ranks)))


def gpipe(placement: Placement, microbatches: int) -> list[list[Action]]:
    """All forwards, then all backwards, so that a rank holds every microbatch's activations.

    rank 0  0F0 0F1 0F2 .   .    0BW0 0BW1 0BW2
    rank 1  .   1F0 1F1 1F2 1BW0 1BW1 1BW2 .
    """
    return _staggered(placement, microbatches, pace=1, delay=microbatches)


def one_f_one_b(placement: Placement, microbatches: int) -> list[list[Action]]:
    """Alternate forward and backward, so that a rank holds at most `ranks` activations.

    rank 0  0F0 0F1 .    0BW0 0F2  0BW1 .    0BW2
    rank 1  .   1F0 1BW0 1F1  1BW1 1F2  1BW2 .
    """
    return _staggered(placement, microbatches, pace=2, delay=0)


def _staggered(placement: Placement, microbatches: int, pace: int, delay: int) -> list[list[Action]]:
    """A microbatch enters every `pace` slots, moves a stage a slot, and turns round after `delay` slots."""
    slots = {}
    for stage, microbatch in itertools.product(range(len(placement)), range(microbatches)):
        slots[Action("F", stage, microbatch)] = pace * microbatch + stage
        slots[Action("BW", stage, microbatch)] = pace * microbatch + delay + 2 * len(placement) - 1 - stage
    orders: list[list[Action]] = [[] for _ in range(max(placement) + 1)]
    for action in sorted(slots, key=slots.__getitem__):
        orders[placement[action.stage]].append(action)
    return orders


def zb_v(placement: Placement, microbatches: int) -> list[list[Action]]:
    """Zero-bubble V (Qi et al., 2024): weight gradients fill the waits, at the memory of 1F1B.

    Each rank has a stage on the way down and one on the way up. The phases need 2 * ranks - 1
    microbatches; with fewer, the surplus ones are left out.

    rank 0  0F0 0F1 0F2 3F0 3B0 3W0 3F1 3B1 3W1 0B0 0W0 3F2 3B2 3W2 0B1 0W1 0B2 0W2
    rank 1  .   1F0 2F0 1F1 2F1 2B0 2W0 1F2 1B0 1W0 2F2 2B1 2W1 1B1 2B2 1B2 1W1 2W2 1W2
    """
    ranks = len(placement) // 2
    count = max(microbatches, 2 * ranks - 1)

    def steps(rank: int) -> Iterator[tuple[str, int]]:
        down, up, rest = rank, 2 * ranks - 1 - rank, ranks - rank
        yield from [("F", down)] * (2 * rest - 1)
        yield from [("F", up), ("F", down)] * rank
        yield from [("F", up), ("B", up), ("W", up)] * rest
        yield from [("F", down), ("B", down), ("W", down), ("F", up), ("B", up), ("W", up)] * (count - ranks)
        yield from [("B", down), ("B", up)] * rank
        yield from [("B", down), ("W", down)] * rest
        yield from [("W", up)] * rank + [("W", down)] * rank

    return [_numbered(steps(rank), microbatches) for rank in range(ranks)]


def _numbered(steps: Iterator[tuple[str, int]], microbatches: int) -> list[Action]:
    """Give each step its stage's next microbatch, and drop those past the last."""
    counters: dict[tuple[str, int], Iterator[int]] = defaultdict(itertools.count)
    actions = (Action(*step, next(counters[step])) for step in steps)
    return [action for action in actions if action.microbatch < microbatches]


class Recipe(NamedTuple):
    place: Callable[[int], Placement]
    order: Callable[[Placement, int], list[list[Action]]]


RECIPES = {"1f1b": Recipe(line, one_f_one_b), "zb_v": Recipe(v, zb_v), "gpipe": Recipe(line, gpipe)}
