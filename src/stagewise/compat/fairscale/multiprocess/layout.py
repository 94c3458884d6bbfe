"""From a model and its `balance` to partitions, and the order in which a microbatch visits them."""

import itertools
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

import stagewise as sw
from stagewise.compat.fairscale.multiprocess.skips import Key, Skippable, verify_skippables


class LazyModule:
    """A layer that `function()` builds, in the process that owns it."""

    def __init__(self, function: Callable[[], nn.Module]) -> None:
        self.function = function

    def __call__(self) -> nn.Module:
        return self.function()


@dataclass(eq=False)
class Partition:
    """Layers of one rank that always run together."""

    rank: int
    layers: dict[str, Any] = field(default_factory=dict)
    module: nn.Sequential | None = None
    """On that rank only."""
    pops: list[Key] = field(default_factory=list)
    """The skips that come from earlier partitions."""
    stashes: list[Key] = field(default_factory=list)
    """Those that go to later ones."""

    def __post_init__(self) -> None:
        for layer in (m for outer in self.built_layers() for m in outer.modules() if isinstance(m, Skippable)):
            for key in layer.poppable():
                self.stashes.remove(key) if key in self.stashes else self.pops.append(key)
            self.stashes += layer.stashable()

    def build(self, may_skip: bool) -> nn.Sequential:
        layers = {name: layer() if isinstance(layer, LazyModule) else layer for name, layer in self.layers.items()}
        if not may_skip and any(isinstance(layer, Skippable) for layer in layers.values()):
            raise sw.ConfigError(
                "Can't use Skippable layers with multi-process pipe and lazy construction. Give an nn.Sequential."
            )
        self.module = nn.Sequential(OrderedDict(layers))
        return self.module

    def built_layers(self) -> list[nn.Module]:
        """Those that every process has."""
        return [layer for layer in self.layers.values() if isinstance(layer, nn.Module)]


def route_of(module: Any, balance: list[int], reuse: bool) -> list[Partition]:
    """With `reuse`, a layer that a list repeats counts once, and is a partition that is visited several times."""
    layers = _named_layers(module)
    identities = [id(layer) if reuse else position for position, layer in enumerate(layers.values())]
    uses = Counter(identities)
    if any(count <= 0 for count in balance) or sum(balance) != len(uses):
        raise _bad_balance(f"balance={balance} does not share out the model's {len(uses)} layers.")
    ranks = dict(zip(uses, (rank for rank, count in enumerate(balance) for _ in range(count)), strict=True))

    def home(entry: tuple[int, Any]) -> tuple[int, int | None]:
        return ranks[entry[0]], entry[0] if uses[entry[0]] > 1 else None

    route: list[Partition] = []
    reused: dict[int, Partition] = {}
    for (rank, identity), run in itertools.groupby(zip(identities, layers.items(), strict=True), home):
        entries = [entry for _, entry in run]
        if identity is None:
            route.append(Partition(rank, dict(entries)))
        else:
            route += [reused.setdefault(identity, Partition(rank, dict(entries[:1])))] * len(entries)
    if route and route[-1].rank != len(balance) - 1:
        route.append(Partition(len(balance) - 1))  # brings the output to the final stage
    return route


def counts_of(balance: Iterable[int] | None) -> list[int]:
    if balance is None:
        raise _bad_balance("balance is required.")
    return list(balance)


def _named_layers(module: Any) -> dict[str, Any]:
    if isinstance(module, nn.Sequential):
        if len(layers := dict(module.named_children())) != len(module):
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
