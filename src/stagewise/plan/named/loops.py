"""Schedules in which a microbatch goes round the ranks several times: twice, unless the placement says otherwise."""

from collections.abc import Iterator

from stagewise.plan.actions import Action
from stagewise.plan.named.steps import Placement, Step, numbered


def loop(ranks: int, laps: int = 2) -> Placement:
    """Deal the stages out to the ranks in turn, until each rank has `laps` of them."""
    return tuple(range(ranks)) * laps


def breadth_first(placement: Placement, microbatches: int) -> list[list[Action]]:
    """Breadth-first (Lamy-Poirier, 2023): every microbatch passes a stage before the rank turns to its next one.

    rank 0  0F0 0F1 0F2 2F0 2F1 2F2 .   .    2BW0 2BW1 2BW2 0BW0 0BW1 0BW2
    rank 1  .   1F0 1F1 1F2 3F0 3F1 3F2 3BW0 3BW1 3BW2 1BW0 1BW1 1BW2 .
    """
    ranks = max(placement) + 1
    rank_stages = [range(rank, len(placement), ranks) for rank in range(ranks)]
    return [
        [Action("F", stage, i) for stage in stages for i in range(microbatches)]
        + [Action("BW", stage, i) for stage in reversed(stages) for i in range(microbatches)]
        for stages in rank_stages
    ]


def interleaved(placement: Placement, microbatches: int) -> list[list[Action]]:
    """Interleaved 1F1B (Narayanan et al., 2021): a rank's stages take turns, a group of microbatches at a time.

    rank 0  0F0 0F1 2F0 2F1 0F2  2BW0 0F3  2BW1 2F2  0BW0 2F3  0BW1 .    2BW2 .    2BW3 0BW2 0BW3
    rank 1  .   1F0 1F1 3F0 3BW0 3F1  3BW1 1F2  1BW0 1F3  1BW1 3F2  3BW2 3F3  3BW3 1BW2 1BW3 .
    """
    return _interleaved(placement, microbatches, split_backward=False)


def interleaved_zb(placement: Placement, microbatches: int) -> list[list[Action]]:
    """Interleaved 1F1B with a shorter warm-up, and weight gradients deferred as in ZB-H1.

    rank 0  0F0 0F1 0F2 2F0 2F1 .   2B0 2W0 2F2 2B1 2W1 2B2 2W2 0B0 0W0 0B1 0W1 0B2 0W2
    rank 1  .   1F0 1F1 1F2 3F0 3B0 3F1 3B1 3W0 3F2 3B2 3W1 1B0 3W2 1B1 1W0 1B2 1W1 1W2
    """
    return _interleaved(placement, microbatches, split_backward=True)


def _interleaved(placement: Placement, microbatches: int, split_backward: bool) -> list[list[Action]]:
    ranks = max(placement) + 1
    # Make as many groups of microbatches as can each fill the ranks, as even as possible and the largest first.
    count = max(1, microbatches // ranks)
    groups = [(microbatches + group) // count for group in reversed(range(count))]

    def steps(rank: int) -> Iterator[Step]:
        stages = range(rank, len(placement), ranks)
        forwards = [stage for size in groups for stage in stages for _ in range(size)]
        backwards = [stage for size in groups for stage in reversed(stages) for _ in range(size)]
        warm_up = groups[0] * (len(stages) - 1) + (1 if split_backward else 2) * (ranks - 1 - rank)
        yield from (("F", stage) for stage in forwards[:warm_up])
        for k in range(len(backwards) + rank):  # Each W trails its B by `rank` steps.
            if warm_up + k < len(forwards):
                yield "F", forwards[warm_up + k]
            if k < len(backwards):
                yield "B" if split_backward else "BW", backwards[k]
            if split_backward and k >= rank:
                yield "W", backwards[k - rank]

    return [numbered(steps(rank), microbatches) for rank in range(ranks)]
