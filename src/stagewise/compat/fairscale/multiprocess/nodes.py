"""Present a pipe's route to `sw.Pipeline` as an `sw.Graph`, each of whose nodes is one stage.

A FairScale program manages its layers itself: it moves them, sets their mode, hooks them and steps their optimizer, and
they may call collectives. So the pipeline never sees the layers. They run under plain autograd, which also makes a
single chunk equal the unsplit model bit for bit. The pipeline schedules, transfers and recomputes. It sees
only the parameters that several nodes use, so that it sums their gradients.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import nn

import stagewise as sw
from stagewise.compat.fairscale.chunks import tensors_of
from stagewise.compat.fairscale.multiprocess.layout import Partition
from stagewise.compat.fairscale.multiprocess.skips import Key, use_skip_table
from stagewise.compat.nested import map_tensors
from stagewise.compat.resident import Resident, lazy


class Skips(NamedTuple):
    """The skip connections that a partition receives from earlier partitions and sends to later ones."""

    pops: list[Key]
    stashes: list[Key]


class Node(Resident):
    """Stands for one visit of a local partition, and holds those of its parameters that other visits use too."""

    def __init__(self, partition: Partition, is_reused: bool, visit: Callable[..., tuple[Any, ...]]) -> None:
        assert partition.module is not None
        super().__init__(nn.ParameterList(partition.module.parameters() if is_reused else partition.ties.values()))
        self._ties = partition.ties
        self._visit = visit

    def ties(self) -> dict[Hashable, nn.Parameter]:
        return self._ties

    def forward(self, *args: Any) -> tuple[Any, ...]:
        return self._visit(*args)


def graph_of(route: list[Partition], visit: Callable[..., tuple[Any, ...]]) -> tuple[sw.Graph, list[Node | None]]:
    """Return a graph with one node for each entry of `route`, and those nodes, with None for another process's.

    The graph's inputs are a microbatch's index and their count. The nodes must be kept until the pipeline has started.
    Each node calls `visit(position, skips, microbatch, count, value, *popped)`, which returns `(value, *stashed)`.
    `value` is the previous node's result, or None at the first node. `skips` has the keys of `popped` and `stashed`.
    """
    graph = sw.Graph()
    microbatch = graph.input()
    count = graph.input()
    value = None
    nodes: list[Node | None] = []
    in_flight: dict[Key, Any] = {}
    for position, partition in enumerate(route):
        skips = Skips([key for key in partition.pops if key in in_flight], partition.stashes)
        popped = [in_flight.pop(key) for key in skips.pops]
        node = None
        if partition.module is not None:
            node = Node(partition, route.count(partition) > 1, functools.partial(visit, position, skips))
        nodes.append(node)
        value, *stashed = graph.add(lazy(node), microbatch, count, value, *popped, outputs=1 + len(skips.stashes))
        in_flight.update(zip(skips.stashes, stashed, strict=True))
    graph.output(value)
    return graph, nodes


def schedule_of(route: list[Partition], chunks: int) -> sw.Schedule:
    """Return a schedule that runs all forwards, and then all backwards in reverse order.

    The schedule also places the stages. Placing the graph's nodes with `rank=` would merge neighbouring nodes into one
    stage, and so change the order in which a reused layer's gradients are summed.
    """
    forwards = [("F", stage, microbatch) for stage in range(len(route)) for microbatch in range(chunks)]
    backwards = [("BW", stage, microbatch) for _, stage, microbatch in reversed(forwards)]
    orders: list[list[tuple[str, int, int]]] = [[] for _ in range(route[-1].rank + 1)]
    for kind, stage, microbatch in forwards + backwards:
        orders[route[stage].rank].append((kind, stage, microbatch))
    return sw.Schedule(orders)


def run_layers(
    layers: Callable[[Any], Any], skips: Skips, value: Any, popped: tuple[Any, ...], device: torch.device
) -> tuple[Any, ...]:
    """Move a partition's inputs to `device` and run its layers. Return their result, followed by what they stashed."""
    value, popped = map_tensors(lambda tensor: tensor.to(device), (value, popped))
    skip_table = dict(zip(skips.pops, popped, strict=True))
    with use_skip_table(skip_table):
        value = layers(value)
    tensors_of(value)  # This raises TypeError if the layers returned anything but tensors.
    return value, *(skip_table[key] for key in skips.stashes)
