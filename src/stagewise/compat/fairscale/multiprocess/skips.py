"""FairScale's skip connections, in which a `@skippable` layer yields `stash(...)` and a later one yields `pop(...)`."""

import uuid
from collections.abc import Callable, Generator, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from torch import Tensor, nn


@dataclass(frozen=True, order=True)
class Namespace:
    """Keeps skip connections of the same name apart. See `Skippable.isolate`. A copy is the same namespace."""

    id: uuid.UUID = field(default_factory=uuid.uuid4)


class stash(NamedTuple):
    """Yield this to keep a tensor, or None, for a later layer."""

    name: str
    tensor: Tensor | None


class pop(NamedTuple):
    """Yield this to get what an earlier layer stashed."""

    name: str


Key = tuple[Namespace | None, str]
"""A namespace and a name identify one skip connection."""

_skip_table: ContextVar[dict[Key, Tensor | None]] = ContextVar("stagewise.fairscale.skips")
"""This holds the values that have been stashed and not yet popped."""


def call_with_skips(layers: Callable[[Any], Any], input: Any, table: dict[Key, Tensor | None]) -> Any:
    """Return `layers(input)`, and let the layers pop from `table` and stash into it."""
    token = _skip_table.set(table)
    try:
        return layers(input)
    finally:
        _skip_table.reset(token)


class Skippable(nn.Module):
    """The base of the classes that `@skippable` returns. It wraps an instance of the decorated class, as `module`."""

    module_cls: type[nn.Module]
    stashable_names: frozenset[str]
    poppable_names: frozenset[str]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.module = self.module_cls(*args, **kwargs)
        self.namespaces: dict[str, Namespace] = {}

    def __repr__(self) -> str:
        return f"@skippable({self.module})"

    def isolate(self, ns: Namespace, *, only: Iterable[str] | None = None) -> Self:
        """Put this layer's skip connections into the namespace `ns`. With `only`, move just the names listed."""
        if only is None:
            only = self.stashable_names | self.poppable_names
        self.namespaces |= dict.fromkeys(only, ns)
        return self

    def namespaced(self, name: str) -> Key:
        return self.namespaces.get(name), name

    def stashable(self) -> list[Key]:
        return [self.namespaced(name) for name in sorted(self.stashable_names)]

    def poppable(self) -> list[Key]:
        return [self.namespaced(name) for name in sorted(self.poppable_names)]

    def dispatch(self, input: Any, handle_stash: Callable[[str, Any], None], handle_pop: Callable[[str], Any]) -> Any:
        """Run the module, and pass each command that it yields to its handler."""
        commands = self.module(input)
        if not isinstance(commands, Generator):
            return commands
        answer = None
        while True:
            try:
                command = commands.send(answer)
            except StopIteration as end:
                return end.value
            if isinstance(command, stash):
                handle_stash(*command)
                answer = None
            elif isinstance(command, pop):
                answer = handle_pop(command.name)
            else:
                raise TypeError(f"A skippable layer yielded {command!r}. Yield only stash(...) and pop(...).")

    def forward(self, input: Any) -> Any:
        """Run the module, carry out the commands that it yields, and check that it yielded all that it declared."""
        # Outside a pipe there is no table at first, and each thread then gets a separate one.
        table = _skip_table.get({})
        _skip_table.set(table)
        to_stash, to_pop = set(self.stashable_names), set(self.poppable_names)

        def handle_stash(name: str, tensor: Tensor | None) -> None:
            if name not in self.stashable_names:
                raise RuntimeError(f"{name!r} has not been declared as stashable. List it in @skippable.")
            to_stash.discard(name)
            table[self.namespaced(name)] = tensor

        def handle_pop(name: str) -> Tensor | None:
            if name not in self.poppable_names:
                raise RuntimeError(f"{name!r} has not been declared as poppable. List it in @skippable.")
            if self.namespaced(name) not in table:
                raise RuntimeError(f"{name!r} has not been stashed. Stash it in an earlier layer, and pop it once.")
            to_pop.discard(name)
            return table.pop(self.namespaced(name))

        output = self.dispatch(input, handle_stash, handle_pop)
        for names, verb in ((to_stash, "stashed"), (to_pop, "popped")):
            if names:
                listed = ", ".join(map(repr, sorted(names)))
                raise RuntimeError(f"{listed} must be {verb}, as @skippable declares. Yield that in every forward.")
        return output


def skippable(stash: Iterable[str] = (), pop: Iterable[str] = ()) -> Callable[[type[nn.Module]], type[Skippable]]:
    """Return a decorator for a module class whose forward stashes the names in `stash` and pops those in `pop`."""
    names = {"stashable_names": frozenset(stash), "poppable_names": frozenset(pop)}
    return lambda cls: type(cls.__name__, (Skippable,), {"module_cls": cls, **names})


def open_skips(layers: nn.Module) -> tuple[list[Key], list[Key]]:
    """Return the skip connections that `layers` pop from earlier layers, and those that they stash for later ones."""
    pops: list[Key] = []
    stashes: list[Key] = []
    for module in layers.modules():
        if isinstance(module, Skippable):
            for key in module.poppable():
                if key in stashes:
                    stashes.remove(key)
                else:
                    pops.append(key)
            stashes += module.stashable()
    return pops, stashes


def verify_skippables(module: nn.Sequential) -> None:
    """Raise `TypeError` unless each skip connection is stashed by one layer and popped by one later layer."""
    layers = [(name, layer) for name, layer in module.named_children() if isinstance(layer, Skippable)]
    if faults := list(_pairing_faults(layers)):
        lines = "".join(f"\n* {fault}" for fault in faults)
        raise TypeError(f"Each skip needs one stash and one later pop. Pair them, or isolate them:{lines}")


def _pairing_faults(layers: list[tuple[str, Skippable]]) -> Iterator[str]:
    popped: dict[Key, bool] = {}  # A key enters when it is stashed, and becomes True when it is popped.
    for layer_name, layer in layers:
        stashes, pops = list(layer.stashable()), list(layer.poppable())
        for key in dict.fromkeys([*stashes, *pops]):
            _, name = key
            if key in stashes and key in pops:
                yield f"{layer_name!r} declared {name!r} both as stashable and as poppable"
            elif key in stashes and key in popped:
                yield f"{layer_name!r} redeclared {name!r} as stashable, in the same namespace"
            elif key in pops and key not in popped:
                yield f"{layer_name!r} declared {name!r} as poppable, but no earlier layer stashes it"
            elif popped.get(key):
                yield f"{layer_name!r} redeclared {name!r} as poppable, in the same namespace"
            else:
                popped[key] = key in pops
    for (_, name), was_popped in popped.items():
        if not was_popped:
            yield f"no module declared {name!r} as poppable"
