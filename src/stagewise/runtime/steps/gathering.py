"""Gather values on one worker, where `ParallelContext.all_gather` would send a copy of each to every worker."""

from typing import Any

from stagewise.parallel.group import Group


def gather(group: Group, value: Any, root: int = 0) -> list[Any]:
    """Return every member's value on `root`, by rank in the group, and an empty list on the other members."""
    if group.rank != root:
        group.send_object(root, value)
        return []
    return [value if peer == root else group.recv_object(peer) for peer in range(group.ranks)]
