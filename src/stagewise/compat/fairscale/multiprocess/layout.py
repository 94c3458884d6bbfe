"""Cut a model into partitions by its `balance`, and list them in the order in which a microbatch visits them.

That list is the *route*. Usually it has one partition for each pipeline rank. In the asynchronous style a list of
layers may repeat a layer, which then becomes a partition by itself and appears in the route once for each use:

    layers = [a, b, c, a, d], balance = [2, 2]

    partition   [a]  [b]  [c]  [a]  [d]
    rank         0    0    1    0    1
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

import stagewise as sw
from stagewise.compat.fairscale.multiprocess.skips import Skippable, verify_skippables


class LazyModule:
    """A layer that is built by calling `function()`, only in the process whose stage contains it."""

    def __init__(self, function: Callable[[], nn.Module]) -> None:
        self.function = function

    def __call__(self) -> nn.Module:
        return self.function()


@dataclass(eq=False)
class Partition:
    """Consecutive layers on one pipeline rank that always run together."""

    rank: int
    layers: dict[str, Any] = field(default_factory=dict)

    def build(self, may_skip: bool) -> nn.Sequential:
        """Return all layers, of which the lazy ones are built now. Skippable layers are refused unless `may_skip`."""
        layers = {name: layer() if isinstance(layer, LazyModule) else layer for name, layer in self.layers.items()}
        if not may_skip and any(isinstance(layer, Skippable) for layer in layers.values()):
            raise sw.ConfigError(
                "Can't use Skippable layers with multi-process pipe and lazy construction. Give an nn.Sequential."
            )
        return nn.Sequential(OrderedDict(layers))

    def built_layers(self) -> nn.Sequential:
        """Return the layers that are not lazy, and that every process can therefore inspect."""
        return nn.Sequential(OrderedDict(item for item in self.layers.items() if isinstance(item[1], nn.Module)))


def route_of(module: Any, balance: list[int], reuse: bool) -> list[Partition]:
    """Return the partitions in the order in which a microbatch visits them.

    With `reuse`, a layer that a list repeats counts once in `balance`, and stays on the rank of its first use.
    """
    layers = _named_layers(module)
    identities = [id(layer) if reuse else position for position, layer in enumerate(layers.values())]
    uses = Counter(identities)
    if any(count <= 0 for count in balance) or sum(balance) != len(uses):
        raise _bad_balance(f"balance={balance} does not share out the model's {len(uses)} layers.")
    ranks = (rank for rank, count in enumerate(balance) for _ in range(count))
    route: list[Partition] = []
    reused: dict[int, Partition] = {}
    for identity, (name, layer) in zip(identities, layers.items(), strict=True):
        if uses[identity] > 1:
            if identity not in reused:
                reused[identity] = Partition(next(ranks), {name: layer})
            route.append(reused[identity])
            continue
        rank = next(ranks)
        if not route or route[-1].rank != rank or route[-1] in reused.values():
            route.append(Partition(rank))
        route[-1].layers[name] = layer
    if route and route[-1].rank != len(balance) - 1:
        # The model ends in a reused layer on an earlier rank. An empty partition brings the output to the last rank.
        route.append(Partition(len(balance) - 1))
    return route


def checked_balance(balance: Iterable[int] | None) -> list[int]:
    """Return `balance` as a list, or raise `sw.ConfigError` if it is missing."""
    if balance is None:
        raise _bad_balance("balance is required.")
    return list(balance)


def _named_layers(module: Any) -> dict[str, Any]:
    if isinstance(module, nn.Sequential):
        layers = dict(module.named_children())
        if len(layers) != len(module):
            raise sw.ConfigError(
                "A module with duplicate children is not supported. To reuse a layer, give AsyncPipe a list."
            )
        verify_skippables(module)
        return layers
    if not isinstance(module, list):
        raise TypeError(f"The module must be nn.Sequential or a list of layers, but is a {type(module).__name__}.")
    for position, layer in enumerate(module):
        if not isinstance(layer, nn.Module | LazyModule):
            raise TypeError(f"Layer {position} is a {type(layer).__name__}. Give an nn.Module or a LazyModule.")
    return {str(position): layer for position, layer in enumerate(module)}


def _bad_balance(fault: str) -> sw.ConfigError:
    return sw.ConfigError(
        f"{fault} Give each stage's number of layers, from 1 up. What fairscale.nn.pipe.balance would estimate, "
        'stagewise.Pipeline(split="auto") measures.'
    )
