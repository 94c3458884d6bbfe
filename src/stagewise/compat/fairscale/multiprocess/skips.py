"""Skip connections: `@skippable` layers that `yield stash(...)` and `yield pop(...)`."""

import contextlib
from collections.abc import Callable, Generator, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, Self

from torch import Tensor, nn


class Namespace:
    """Keeps skips of the same name apart; see `Skippable.isolate`."""

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # a copied layer still belongs with its partner


class stash(NamedTuple):
    """Yield this to keep a tensor, or None, for a later layer."""

    name: str
    tensor: Tensor | None


class pop(NamedTuple):
    """Yield this to get what an earlier layer stashed."""

    name: str


Key = tuple[Namespace | None, str]
_waiting: ContextVar[dict[Key, Tensor | None]] = ContextVar("stagewise.fairscale.skips")


@contextlib.contextmanager
def holding(skips: dict[Key, Tensor | None]) -> Iterator[None]:
    """Let the layers that run within pop from `skips`, and stash into it."""
    token = _waiting.set(skips)
    try:
        yield
    finally:
        _waiting.reset(token)


class Skippable(nn.Module):
    """What `@skippable` makes of a class. The instance of that class is `module`."""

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
        """Put this layer's skips, or `only` some, into a namespace."""
        self.namespaces |= dict.fromkeys(self.stashable_names | self.poppable_names if only is None else only, ns)
        return self

    def stashable(self) -> list[Key]:
        return [self._key(name) for name in sorted(self.stashable_names)]

    def poppable(self) -> list[Key]:
        return [self._key(name) for name in sorted(self.poppable_names)]

    def forward(self, input: Any) -> Any:
        unmet: dict[type, set[str]] = {stash: set(self.stashable_names), pop: set(self.poppable_names)}
        output = self.module(input)
        if isinstance(output, Generator):
            output = _driven(output, lambda command: self._obey(command, unmet))
        for names, done in ((unmet[stash], "stashed"), (unmet[pop], "popped")):
            if names:
                listed = ", ".join(map(repr, sorted(names)))
                raise RuntimeError(f"{listed} must be {done}, as @skippable declares. Yield that in every forward.")
        return output

    def _obey(self, command: Any, unmet: dict[type, set[str]]) -> Tensor | None:
        if not isinstance(command, stash | pop):
            raise TypeError(f"A skippable layer yielded {command!r}. Yield only stash(...) and pop(...).")
        name, stashing = command.name, isinstance(command, stash)
        if name not in (self.stashable_names if stashing else self.poppable_names):
            kind = "stashable" if stashing else "poppable"
            raise RuntimeError(f"{name!r} has not been declared as {kind}. List it in @skippable.")
        unmet[type(command)].discard(name)
        _waiting.set(skips := _waiting.get({}))  # outside a pipe, each thread has its own
        if isinstance(command, stash):
            skips[self._key(name)] = command.tensor
            return None
        if self._key(name) not in skips:
            raise RuntimeError(f"{name!r} has not been stashed. Stash it in an earlier layer, and pop it once.")
        return skips.pop(self._key(name))

    def _key(self, name: str) -> Key:
        return self.namespaces.get(name), name


def _driven(commands: Generator[Any, Any, Any], obey: Callable[[Any], Any]) -> Any:
    answer = None
    try:
        while True:
            answer = obey(commands.send(answer))
    except StopIteration as end:
        return end.value


def skippable(stash: Iterable[str] = (), pop: Iterable[str] = ()) -> Callable[[type[nn.Module]], type[Skippable]]:
    """Decorates a module class whose forward stashes and pops the skips of these names."""
    names = {"stashable_names": frozenset(stash), "poppable_names": frozenset(pop)}
    return lambda cls: type(cls.__name__, (Skippable,), {"module_cls": cls, **names})


def verify_skippables(module: nn.Sequential) -> None:
    """Raise TypeError unless each skip is stashed by one layer and popped by one later layer."""
    layers = [(name, layer) for name, layer in module.named_children() if isinstance(layer, Skippable)]
    if faults := list(_faults(layers)):
        lines = "".join(f"\n* {fault}" for fault in faults)
        raise TypeError(f"Each skip needs one stash and one later pop. Pair them, or isolate them:{lines}")


def _faults(layers: list[tuple[str, Skippable]]) -> Iterator[str]:
    popped: dict[Key, bool] = {}  # for each that has been stashed
    for where, layer in layers:
        stashes, pops = layer.stashable(), layer.poppable()
        for key in dict.fromkeys([*stashes, *pops]):
            if key in stashes and key in pops:
                yield f"{where!r} declared {key[1]!r} both as stashable and as poppable"
            elif key in stashes and key in popped:
                yield f"{where!r} redeclared {key[1]!r} as stashable, in the same namespace"
            elif key in pops and key not in popped:
                yield f"{where!r} declared {key[1]!r} as poppable, but no earlier layer stashes it"
            elif popped.get(key):
                yield f"{where!r} redeclared {key[1]!r} as poppable, in the same namespace"
            else:
                popped[key] = key in pops
    yield from (f"no module declared {name!r} as poppable" for (_, name), done in popped.items() if not done)
