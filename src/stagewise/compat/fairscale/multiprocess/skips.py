"""FairScale's skip connections, in which a `@skippable` layer yields `stash(...)` and a later one yields `pop(...)`."""

import contextlib
from collections.abc import Callable, Generator, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, Self

from torch import Tensor, nn


class Namespace:
    """Keeps skip connections of the same name apart. See `Skippable.isolate`."""

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # A copied layer must still pair up with the layer at the other end of its skip connection.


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


@contextlib.contextmanager
def use_skip_table(table: dict[Key, Tensor | None]) -> Iterator[None]:
    """Let the layers that run in this context pop from `table` and stash into it."""
    token = _skip_table.set(table)
    try:
        yield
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

    def stashable(self) -> list[Key]:
        return [self._key(name) for name in sorted(self.stashable_names)]

    def poppable(self) -> list[Key]:
        return [self._key(name) for name in sorted(self.poppable_names)]

    def forward(self, input: Any) -> Any:
        """Run the module, carry out the commands that it yields, and check that it yielded all that it declared."""
        pending: dict[type, set[str]] = {stash: set(self.stashable_names), pop: set(self.poppable_names)}
        output = self.module(input)
        if isinstance(output, Generator):
            output = _run_generator(output, lambda command: self._execute(command, pending))
        for names, verb in ((pending[stash], "stashed"), (pending[pop], "popped")):
            if names:
                listed = ", ".join(map(repr, sorted(names)))
                raise RuntimeError(f"{listed} must be {verb}, as @skippable declares. Yield that in every forward.")
        return output

    def _execute(self, command: Any, pending: dict[type, set[str]]) -> Tensor | None:
        """Carry out one `stash` or `pop`, remove its name from `pending`, and return the value of the `yield`."""
        if not isinstance(command, stash | pop):
            raise TypeError(f"A skippable layer yielded {command!r}. Yield only stash(...) and pop(...).")
        name = command.name
        if isinstance(command, stash) and name not in self.stashable_names:
            raise RuntimeError(f"{name!r} has not been declared as stashable. List it in @skippable.")
        if isinstance(command, pop) and name not in self.poppable_names:
            raise RuntimeError(f"{name!r} has not been declared as poppable. List it in @skippable.")
        pending[type(command)].discard(name)
        # Outside a pipe there is no table at first, and each thread then gets a separate one.
        table = _skip_table.get({})
        _skip_table.set(table)
        key = self._key(name)
        if isinstance(command, stash):
            table[key] = command.tensor
            return None
        if key not in table:
            raise RuntimeError(f"{name!r} has not been stashed. Stash it in an earlier layer, and pop it once.")
        return table.pop(key)

    def _key(self, name: str) -> Key:
        return self.namespaces.get(name), name


def _run_generator(commands: Generator[Any, Any, Any], execute: Callable[[Any], Any]) -> Any:
    """Answer each command that the generator yields with `execute(command)`, and return the generator's result."""
    answer = None
    try:
        while True:
            answer = execute(commands.send(answer))
    except StopIteration as end:
        return end.value


def skippable(stash: Iterable[str] = (), pop: Iterable[str] = ()) -> Callable[[type[nn.Module]], type[Skippable]]:
    """Return a decorator for a module class whose forward stashes the names in `stash` and pops those in `pop`."""
    names = {"stashable_names": frozenset(stash), "poppable_names": frozenset(pop)}
    return lambda cls: type(cls.__name__, (Skippable,), {"module_cls": cls, **names})


def verify_skippables(module: nn.Sequential) -> None:
    """Raise `TypeError` unless each skip connection is stashed by one layer and popped by one later layer."""
    layers = [(name, layer) for name, layer in module.named_children() if isinstance(layer, Skippable)]
    if faults := list(_pairing_faults(layers)):
        lines = "".join(f"\n* {fault}" for fault in faults)
        raise TypeError(f"Each skip needs one stash and one later pop. Pair them, or isolate them:{lines}")


def _pairing_faults(layers: list[tuple[str, Skippable]]) -> Iterator[str]:
    popped: dict[Key, bool] = {}  # A key enters when it is stashed, and becomes True when it is popped.
    for layer_name, layer in layers:
        stashes, pops = layer.stashable(), layer.poppable()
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
