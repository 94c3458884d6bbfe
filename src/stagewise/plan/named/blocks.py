"""V schedules that save memory (Qi et al., 2024, "Pipeline Parallelism with Controllable Memory").

A building block gives the slots of one microbatch's forwards and input gradients. It repeats every
six slots, which is one for each action of a rank, and the shorter it is, the less memory a rank holds.
"""

import heapq
import itertools
from collections import deque
from collections.abc import Callable

from stagewise.plan.actions import Action
from stagewise.plan.named.steps import HOLDS, Placement, prerequisite

_PERIOD = 6

Row = dict[int, Action]
"""A rank's actions by slot."""

Block = Callable[[int], tuple[int, int, int, int]]
"""Returns a rank's slots for its F on the way down, its F on the way up, and their Bs in the reverse order."""


def v_half(placement: Placement, microbatches: int) -> list[list[Action]]:
    """V-Half: about half the memory of 1F1B, and about half its waits.

    rank 0  0F0 0F1 .   3F0 3B0 3W0 3F1 0F2 0B0 3B1 0W0 3F2 3B2 0B1 3W1 0B2 3W2 0W1 0W2
    rank 1  .   1F0 2F0 1F1 2F1 2B0 2W0 1B0 1W0 1F2 2F2 2B1 1B1 2B2 1B2 2W1 1W1 2W2 1W2
    """
    p = len(placement) // 2
    d = 3 if p % 2 == 0 else 0  # This delay keeps repeats of the block from colliding.
    return _from_block(
        placement, microbatches, lambda r: (2 * r, 3 * p - 2 - r, 3 * p + d - 1 + 2 * r, 6 * p + d - 2 - r)
    )


def v_min(placement: Placement, microbatches: int) -> list[list[Action]]:
    """V-Min: about a third of the memory of 1F1B. Unless F, B and W take equally long, every microbatch adds waits.

    rank 0  0F0 0F1 .   3F0 3B0 3W0 3F1 0B0 0W0 3B1 3W1 0F2 0B1 0W1 3F2 3B2 3W2 .   0B2 0W2
    rank 1  .   1F0 2F0 1F1 2F1 2B0 1B0 2W0 1W0 .   2B1 1B1 1F2 2F2 2W1 1W1 2B2 1B2 2W2 1W2
    """
    p = len(placement) // 2
    d = 2 if p % 3 == 0 else 0  # This delay keeps repeats of the block from colliding.
    return _from_block(placement, microbatches, lambda r: (r, 2 * p - 1 - r, 2 * p + d + r, 4 * p + d - 1 - r))


def _from_block(placement: Placement, microbatches: int, block: Block) -> list[list[Action]]:
    """Repeat the block for every microbatch, squeeze out the waits, and put weight gradients into the free slots."""

    def repeated(rank: int) -> Row:
        down, up = rank, len(placement) - 1 - rank
        steps = list(zip("FFBB", (down, up, up, down), block(rank), strict=True))
        return {slot + _PERIOD * i: Action(kind, stage, i) for i in range(microbatches) for kind, stage, slot in steps}

    rows = [_with_weight_gradients(repeated(rank)) for rank in range(len(placement) // 2)]
    return [list(_with_weight_gradients(row).values()) for row in _squeezed(rows, placement)]


def _with_weight_gradients(row: Row) -> Row:
    """Return the row in slot order, with the oldest pending weight gradient in each free slot."""
    filled: Row = {}
    pending: deque[Action] = deque()
    for slot in range(max(row) + len(row)):
        if action := row.get(slot):
            filled[slot] = action
            if action.kind == "B":
                pending.append(Action("W", action.stage, action.microbatch))
        elif pending:
            filled[slot] = pending.popleft()
    return filled


def _squeezed(rows: list[Row], placement: Placement) -> list[Row]:
    """Shorten warm-up and cool-down: move each F and B to the first free slot that its input and the peak allow."""
    peak = max(max(itertools.accumulate(HOLDS[action.kind] for action in row.values())) for row in rows)
    # Each rank has room for `peak` activations, and a heap of the slots from which each place is free.
    free_from = [[-1] * peak for _ in rows]
    last_forward = [max(slot for slot, action in row.items() if action.kind == "F") for row in rows]
    moved: dict[tuple[str, int, int], int] = {}
    squeezed: list[Row] = [{} for _ in rows]
    for old_slot, action in sorted(entry for row in rows for entry in row.items()):
        kind, stage, microbatch = action
        rank = placement[stage]
        if kind == "W" and old_slot > last_forward[rank]:
            continue  # Nothing waits for its memory, so it can take a slot that is left over.
        after = max(moved.get(prerequisite(action, len(placement)), -1), moved.get((kind, stage, microbatch - 1), -1))
        if kind == "F":
            after = max(after, heapq.heappop(free_from[rank]))
        moved[action] = slot = next(slot for slot in itertools.count(after + 1) if slot not in squeezed[rank])
        squeezed[rank][slot] = action
        if kind == "W":
            heapq.heappush(free_from[rank], slot)
    return [{slot: action for slot, action in row.items() if action.kind != "W"} for row in squeezed]
