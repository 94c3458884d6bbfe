"""V schedules that are written in phases. Each rank has one stage on the way down the ranks, and one on the way up."""

from collections.abc import Iterator

from stagewise.plan.actions import Action
from stagewise.plan.named.steps import Placement, Step, numbered


def v(ranks: int) -> Placement:
    """Place the first half of the stages down the ranks, and the second half back up."""
    return (*range(ranks), *reversed(range(ranks)))


def zb_v(placement: Placement, microbatches: int) -> list[list[Action]]:
    """Zero-bubble V (Qi et al., 2024): weight gradients fill the waits, at the memory of 1F1B.

    The phases need 2 * ranks - 1 microbatches; with fewer, the surplus ones are left out.

    rank 0  0F0 0F1 0F2 3F0 3B0 3W0 3F1 3B1 3W1 0B0 0W0 3F2 3B2 3W2 0B1 0W1 0B2 0W2 .
    rank 1  .   1F0 2F0 1F1 2F1 2B0 2W0 1F2 1B0 1W0 2F2 2B1 2W1 1B1 2B2 1B2 1W1 2W2 1W2
    """
    ranks = len(placement) // 2
    count = max(microbatches, 2 * ranks - 1)

    def steps(rank: int) -> Iterator[Step]:
        down, up = rank, 2 * ranks - 1 - rank
        yield from [("F", down)] * (2 * (ranks - rank) - 1)
        yield from [("F", up), ("F", down)] * rank
        yield from [("F", up), ("B", up), ("W", up)] * (ranks - rank)
        yield from [("F", down), ("B", down), ("W", down), ("F", up), ("B", up), ("W", up)] * (count - ranks)
        yield from [("B", down), ("B", up)] * rank
        yield from [("B", down), ("W", down)] * (ranks - rank)
        yield from [("W", up)] * rank + [("W", down)] * rank

    return [numbered(steps(rank), microbatches) for rank in range(ranks)]


def dualpipe_v(placement: Placement, microbatches: int) -> list[list[Action]]:
    """DualPipeV (DeepSeek, 2025): pair one stage's forward with the other's backward, and split only at the ends.

    The two actions of a pair run one after the other. The phases need 2 * ranks microbatches; with fewer,
    the surplus ones are left out.

    rank 0  0F0 0F1 0F2 3F0 3B0 3W0 3F1  0F3 3BW1 3F2 0BW0 3BW2 3F3  0BW1 3BW3 0B2 0W2 0B3 0W3
    rank 1  .   1F0 2F0 1F1 2F1 1F2 2BW0 2F2 1BW0 1F3 2BW1 2F3  1BW1 2BW2 1BW2 2B3 1B3 2W3 1W3
    """
    ranks = len(placement) // 2
    count = max(microbatches, 2 * ranks)

    def steps(rank: int) -> Iterator[Step]:
        down, up = rank, 2 * ranks - 1 - rank
        later = ranks - 1 - rank
        yield from [("F", down)] * (2 * later)
        yield from [("F", down), ("F", up)] * (rank + 1)
        yield from [("B", up), ("W", up), ("F", up)] * later
        yield from [("F", down), ("BW", up), ("F", up), ("BW", down)] * (count - 2 * ranks + rank + 1)
        yield from [("BW", up), ("F", up), ("BW", down)] * later
        turns = [up, down] * (rank + 1)
        yield from (("BW" if turn <= rank else "B", stage) for turn, stage in enumerate(turns))
        pending = turns[rank + 1 :] + [down] * later  # These stages' Ws are still to run.
        for stage in pending[:later]:
            yield from [("W", stage), ("B", down)]
        yield from (("W", stage) for stage in pending[later:])

    return [numbered(steps(rank), microbatches) for rank in range(ranks)]
