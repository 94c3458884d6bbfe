"""Give each stage its own view of the modules' Python attributes during a pass.

The stages of one rank share module objects, but work on different microbatches. What one stage writes to an attribute
must not show in another stage's replay, nor in its own recomputation of an earlier microbatch. So after each action,
the writes are undone in the modules and kept for that stage. They are made permanent only if the pass succeeds.
The model's own generators are treated alike, since the outer code draws from them again on every stage.

A *store* is a mutable container: a dict, list, set or deque, or an object's `__dict__` (see `values.mutable`).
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
"""The new content of each changed store, by the store's position in `Attributes.watch.stores`."""


def stores_of(modules: Iterable[nn.Module]) -> list[Any]:
    """Return the modules' attribute dicts, the stores reachable from them, and the buffer and forward hook tables."""
    modules = list(modules)
    tables = [table for module in modules for table in (*private.forward_hooks(module), private.buffer_table(module))]
    return [*mutable.stores_in(mutable.walk(enumerate(filter(mutable.may_write, modules)))), *tables]


class Attributes:
    """Keeps each stage's writes to the modules' attributes, and its generators' states, for one pass."""

    def __init__(self, watch: mutable.Watch, generators: Iterable[Any] = ()) -> None:
        self.watch = watch
        """A watch on the `stores_of` the modules."""
        self._generators = [(generator, randomness.state_of(generator)) for generator in generators]
        self._rng_states: dict[int, list[bytes]] = {}
        self._committed = False
        self.writes: dict[int, Writes] = {}
        """Each stage's writes so far. An entry is replaced and never changed, so a recomputation can use an old one."""

    @property
    def is_watching(self) -> bool:
        """Whether there are any modules whose attributes are kept apart by stage."""
        return bool(self.watch.stores)

    @contextlib.contextmanager
    def forward(self, stage: int) -> Iterator[Writes]:
        """Show a stage its own earlier writes during a forward, and yield them. Afterwards, set its new ones aside."""
        writes = self.writes.get(stage, {})
        self.watch.apply(writes)
        for (generator, _), state in zip(self._generators, self._rng_states.get(stage, ()), strict=False):
            randomness.set_state(generator, state)
        try:
            yield writes
        finally:
            self.writes[stage] = self.watch.revert()
            self._rng_states[stage] = [randomness.state_of(generator) for generator, _ in self._generators]
            for generator, initial in self._generators:
                randomness.set_state(generator, initial)

    def written(self, stage: int) -> list[tuple[Any, Any, Any]]:
        """Return the stores that a stage has changed, each with its content before the pass and in the stage's view."""
        return [(self.watch.stores[at], self.watch.before[at], new) for at, new in self.writes.get(stage, {}).items()]

    @contextlib.contextmanager
    def in_backward(self, writes: Writes, recomputing: bool) -> Iterator[None]:
        """Show a stage these writes during a backward. Whatever an activation recomputation writes is dropped."""
        self.watch.apply(writes)
        try:
            yield
        finally:
            if writes or recomputing:
                self.watch.revert()

    def renew(self) -> None:
        """Take the modules' present state as the one to return to, for backwards that run in a later call."""
        self.watch = mutable.Watch(self.watch.stores)
        self._committed = True

    def commit(self, modules: dict[int, list[nn.Module]]) -> None:
        """Make the writes permanent, given each stage's modules.

        A module gets what its own stage wrote. Any other store gets what the latest stage wrote, which saw the most.
        """
        if self._committed:
            return
        for stage in sorted(self.writes):
            self.watch.apply({at: new for at, new in self.writes[stage].items() if not _has_stand_in(new)})
            for (generator, initial), state in zip(self._generators, self._rng_states[stage], strict=True):
                if state != initial:
                    randomness.set_state(generator, state)
        for stage in sorted(self.writes)[:-1]:
            if writes := self.writes[stage]:
                stage_stores = set(map(id, stores_of(modules[stage])))
                self.watch.apply({at: new for at, new in writes.items() if id(self.watch.stores[at]) in stage_stores})


def _has_stand_in(content: Any) -> bool:
    """Return whether a store holds a placeholder for another stage's tensor, which is useless after the pass."""
    return any(isinstance(item, StandIn) for item in (content.values() if isinstance(content, dict) else content))
