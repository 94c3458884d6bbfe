"""How a pipe's partitions appear to `sw.Pipeline`: as the functions of an `sw.Graph`, each a stage.

A FairScale process owns its layers. It moves them, sets their mode, hooks them and steps them, and they may call
collectives of their own. So they run under plain autograd, which also keeps one chunk exact to the bit, and the
pipeline schedules, carries and recomputes.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

import stagewise as sw
from stagewise.compat.fairscale.chunks import mapped, tensors_of
from stagewise.compat.fairscale.multiprocess.layout import Partition
from stagewise.compat.fairscale.multiprocess.skips import Key, holding

Skips = tuple[list[Key], list[Key]]
"""Those that a partition gets from earlier ones, and those that it gives to later ones."""


def graph_of(route: list[Partition], visit: Callable[..., tuple[Any, ...]]) -> sw.Graph:
    """Its arguments are a microbatch's number, and how many there are.

    `visit(position, skips, number, count, value, *popped)` returns the next value and what was stashed. `skips`
    names both. The first visit gets None for a value.
    """
    graph, value = sw.Graph(), None
    arguments = graph.input(), graph.input()
    stashed: dict[Key, Any] = {}
    for position, partition in enumerate(route):
        pops, stashes = skips = [key for key in partition.pops if key in stashed], partition.stashes
        node, popped = functools.partial(visit, position, skips), [stashed.pop(key) for key in pops]
        value, *new = graph.add(node, *arguments, value, *popped, outputs=1 + len(stashes))
        stashed |= zip(stashes, new, strict=True)
    graph.output(value)
    return graph


def schedule_of(route: list[Partition], chunks: int) -> sw.Schedule:
    """All forwards, then all backwards. `rank=` would merge neighbours, and so reorder a reused layer's sum."""
    actions = [("F", stage, number) for stage in range(len(route)) for number in range(chunks)]
    actions += [("BW", stage, number) for _, stage, number in reversed(actions)]
    return sw.Schedule([a for a in actions if route[a[1]].rank == rank] for rank in range(route[-1].rank + 1))


def through(
    layers: Callable[[Any], Any], skips: Skips, value: Any, popped: tuple[Any, ...], device: torch.device
) -> tuple[Any, ...]:
    """The work of a visit."""
    value, popped = mapped(lambda tensor: tensor.to(device), (value, popped))
    with holding(waiting := dict(zip(skips[0], popped, strict=True))):
        value = layers(value)
    tensors_of(value)
    return value, *(waiting[key] for key in skips[1])
