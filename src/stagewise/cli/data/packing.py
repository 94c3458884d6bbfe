"""Spend no time on padding: fill rows with whole documents, and deal a batch's rows into microbatches of even work."""

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import stagewise as sw

T = TypeVar("T")

_OPEN_ROWS = 32
"""So many rows wait to be filled. With more, they get fuller, but the short documents gather in the early ones."""


def packed(items: Iterable[tuple[T, int]], length: int) -> Iterator[list[T]]:
    """Put items of the given sizes into rows of at most `length`. Each goes into the fullest row that has room."""
    rooms: list[int] = []
    rows: list[list[T]] = []  # They are ordered by their room, like `rooms`.
    for item, size in items:
        position = bisect.bisect_left(rooms, size)
        room, row = (rooms.pop(position), rows.pop(position)) if position < len(rows) else (length, [])
        position = bisect.bisect_left(rooms, room - size)
        rooms.insert(position, room - size)
        rows.insert(position, [*row, item])
        if len(rows) > _OPEN_ROWS:
            del rooms[0]
            yield rows.pop(0)
    yield from rows


def dealt(batch: dict[str, Any], microbatches: int, replicas: int) -> dict[str, Any]:
    """Return a padded batch as `sw.Microbatches`, each of which has rows of like length and only their padding."""
    lengths = batch["attention_mask"].sum(1).tolist()
    groups = _groups(lengths, microbatches, replicas)
    groups.sort(key=lambda rows: len(rows) * lengths[rows[0]])
    # Each replica gets every nth group. Its smallest come first and last, when the pipeline fills and drains.
    shares = (groups[replica::replicas] for replica in range(replicas))
    ordered = [rows for share in shares for rows in [*share[::2], *reversed(share[1::2])]]

    def parts(name: str) -> Any:
        return sw.Microbatches(batch[name][rows, : lengths[rows[0]]] for rows in ordered)

    return {name: parts(name) for name in keywords(batch) if name != "use_cache"} | {"use_cache": False}


def keywords(batch: dict[str, Any]) -> dict[str, Any]:
    """Return what the model gets of a batch. transformers keeps packed documents apart only if there is no mask."""
    return {name: value for name, value in batch.items() if name != "attention_mask" or "position_ids" not in batch}


def _groups(lengths: Sequence[int], microbatches: int, replicas: int) -> list[list[int]]:
    """Divide the rows into up to `microbatches` groups for each replica, with the fewest padded tokens in the largest.

    A group lists its longest row first. Where fewer groups do as well, short rows stay together, since a small matrix
    product is slow. Half of the microbatches remain all the same, to keep the pipeline bubble small.
    """
    count = microbatches * replicas
    order = sorted(range(len(lengths)), key=lambda row: -lengths[row])

    def within(tokens: int) -> list[list[int]]:
        groups, start = [], 0
        while start < len(order):
            groups.append(order[start : start + tokens // lengths[order[start]]])
            start += len(groups[-1])
        return groups

    def work(rows: list[int]) -> int:
        return len(rows) * lengths[rows[0]]

    sizes = range(max(lengths), max(lengths) * len(lengths) + 1)
    groups = within(sizes[bisect.bisect_left(sizes, True, key=lambda tokens: len(within(tokens)) <= count)])
    for_each_replica = max(microbatches // 2, math.ceil(len(groups) / replicas))
    while len(groups) < min(for_each_replica * replicas, len(lengths)):
        rows = max((rows for rows in groups if len(rows) > 1), key=work)
        halves = min(((rows[:at], rows[at:]) for at in range(1, len(rows))), key=lambda pair: max(map(work, pair)))
        groups = list(itertools.chain((other for other in groups if other is not rows), halves))
    return groups
