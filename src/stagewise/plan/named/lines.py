"""Schedules with one stage on each rank."""

from collections.abc import Iterator

from stagewise.plan.actions import Action
from stagewise.plan.named.steps import Placement, Step, numbered


def line(ranks: int) -> Placement:
    """Place stage r on rank r."""
    return tuple(range(ranks))


def gpipe(placement: Placement, microbatches: int) -> list[list[Action]]:
    """GPipe: run all forwards and then all backwards, so that a rank holds every microbatch's activations.

    rank 0  0F0 0F1 0F2 .   .    0BW0 0BW1 0BW2
    rank 1  .   1F0 1F1 1F2 1BW0 1BW1 1BW2 .
    """
    return _staggered(placement, microbatches, pace=1, delay=microbatches)


def one_f_one_b(placement: Placement, microbatches: int) -> list[list[Action]]:
    """1F1B: alternate forward and backward, so that a rank holds the activations of at most `ranks` microbatches.

    rank 0  0F0 0F1 .    0BW0 0F2  0BW1 .    0BW2
    rank 1  .   1F0 1BW0 1F1  1BW1 1F2  1BW2 .
    """
    return _staggered(placement, microbatches, pace=2, delay=0)


def _staggered(placement: Placement, microbatches: int, pace: int, delay: int) -> list[list[Action]]:
    """Let a microbatch enter every `pace` slots, advance one stage in each slot, and turn round after `delay` slots."""
    slots: list[dict[Action, int]] = [{} for _ in range(max(placement) + 1)]
    for stage, rank in enumerate(placement):
        for microbatch in range(microbatches):
            slots[rank][Action("F", stage, microbatch)] = pace * microbatch + stage
            slots[rank][Action("BW", stage, microbatch)] = pace * microbatch + delay + 2 * len(placement) - 1 - stage
    return [sorted(rank_slots, key=rank_slots.__getitem__) for rank_slots in slots]


def zb_h1(placement: Placement, microbatches: int) -> list[list[Action]]:
    """ZB-H1 (Qi et al., 2024): 1F1B in which later ranks defer weight gradients, to fill the waits at the end.

    rank 0  0F0 0F1 .   0B0 0W0 0F2 0B1 0W1 0F3 0B2 0W2 0B3 0W3
    rank 1  .   1F0 1B0 1F1 1B1 1W0 1F2 1B2 1W1 1F3 1B3 1W2 1W3
    """
    return _zero_bubble(len(placement), microbatches, depth=1)


def zb_h2(placement: Placement, microbatches: int) -> list[list[Action]]:
    """ZB-H2 (Qi et al., 2024): ZB-H1 with more forwards to fill the waits at the start, at twice the memory.

    rank 0  0F0 0F1 0F2 0B0 0W0 0F3 0B1 0W1 0B2 0W2 0B3 0W3 .
    rank 1  .   1F0 1B0 1F1 1B1 1F2 1B2 1W0 1F3 1B3 1W1 1W2 1W3
    """
    return _zero_bubble(len(placement), microbatches, depth=2)


def _zero_bubble(ranks: int, microbatches: int, depth: int) -> list[list[Action]]:
    """Run forwards `depth` microbatches ahead for each later rank, and Ws `depth` behind for each earlier rank."""

    def steps(rank: int) -> Iterator[Step]:
        ahead, behind = depth * (ranks - 1 - rank), depth * rank
        yield from [("F", rank)] * ahead
        yield from [("F", rank), ("B", rank)] * behind
        yield from [("F", rank), ("B", rank), ("W", rank)] * microbatches

    return [numbered(steps(rank), microbatches) for rank in range(ranks)]
