"""Give each stage its own view of the modules' Python attributes during a pass.

Stages of one rank share module objects, but work on different microbatches: what one writes to an attribute
must not show in another's replay, nor in its own recomputation of an earlier microbatch. So after each action
the writes are taken out of the modules and kept with the stage, and put in for good only if the pass succeeds.
The same goes for the model's own generators, from which outer code draws again on every stage.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from stagewise import private
from stagewise.model import randomness
from stagewise.model.module.stand_in import StandIn
from stagewise.values import mutable

Writes = dict[int, Any]


def stores_of(modules: Iterable[nn.Module]) -> list[Any]:
    """The modules' attributes, what those lead to, and their tables of buffers and of forward hooks."""
    modules = list(modules)
    tables = [table for module in modules for table in (*private.forward_hooks(module), private.buffer_table(module))]
    return [*mutable.stores_in(mutable.walk(enumerate(filter(mutable.may_write, modules)))), *tables]


class Attributes:
    def __init__(self, modules: Iterable[nn.Module], generators: Iterable[Any] = ()) -> None:
        self.watch = mutable.Watch(stores_of(modules))
        self._generators = [(generator, randomness.state_of(generator)) for generator in generators]
        self._states: dict[int, list[bytes]] = {}
        self._committed = False
        self.writes: dict[int, Writes] = {}
        """By stage. Each is replaced, never changed, so that an old one can be gone back to."""

    def __bool__(self) -> bool:
        return bool(self.watch.stores)

    @contextlib.contextmanager
    def forward(self, stage: int) -> Iterator[Writes]:
        self.watch.apply(writes := self.writes.get(stage, {}))
        for (generator, _), state in zip(self._generators, self._states.get(stage, ()), strict=False):
            randomness.set_state(generator, state)
        try:
            yield writes
        finally:
            self.writes[stage] = self.watch.revert()
            self._states[stage] = [randomness.state_of(generator) for generator, _ in self._generators]
            for generator, initial in self._generators:
                randomness.set_state(generator, initial)

    def written(self, stage: int) -> list[tuple[Any, Any, Any]]:
        """Return the stores that a stage has changed, each with its content before the pass and in the stage's view."""
        return [(self.watch.stores[at], self.watch.before[at], new) for at, new in self.writes.get(stage, {}).items()]

    @contextlib.contextmanager
    def looking_back(self, writes: Writes, recomputing: bool) -> Iterator[None]:
        """For backward. What a recomputation writes is dropped."""
        self.watch.apply(writes)
        try:
            yield
        finally:
            if writes or recomputing:
                self.watch.revert()

    def renew(self) -> None:
        """For backwards that come in a later call: from now on, the modules are put back to how they are now."""
        self.watch = mutable.Watch(self.watch.stores)
        self._committed = True

    def commit(self, modules: dict[int, list[nn.Module]]) -> None:
        """A module keeps what its own stage wrote; all else, what the latest stage wrote, which saw the most."""
        if self._committed:
            return
        for stage in sorted(self.writes):
            self.watch.apply({at: new for at, new in self.writes[stage].items() if not _has_stand_in(new)})
            for (generator, initial), state in zip(self._generators, self._states[stage], strict=True):
                if state != initial:
                    randomness.set_state(generator, state)
        for stage in sorted(self.writes)[:-1]:
            if writes := self.writes[stage]:
                own = set(map(id, stores_of(modules[stage])))
                self.watch.apply({at: new for at, new in writes.items() if id(self.watch.stores[at]) in own})


def _has_stand_in(content: Any) -> bool:
    """Such content is the echo of another stage's unit, and of no use once the pass is over."""
    return any(isinstance(item, StandIn) for item in (content.values() if isinstance(content, dict) else content))
