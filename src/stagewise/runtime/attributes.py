"""Give each stage its own view of the modules' Python attributes during a pass.

Stages of one rank share module objects, but work on different microbatches: what one writes to an attribute
must not show in another's replay, nor in its own recomputation of an earlier microbatch. So after each action
the writes are taken out of the modules and kept with the stage, and put in for good only if the pass succeeds.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from stagewise import private
from stagewise.model.module.stand_in import StandIn
from stagewise.values import mutable

Writes = dict[int, Any]


def stores_of(modules: Iterable[nn.Module]) -> list[Any]:
    """The modules' attributes, what those lead to, and their tables of buffers and of forward hooks."""
    modules = list(modules)
    tables = [table for module in modules for table in (*private.forward_hooks(module), private.buffer_table(module))]
    return [*mutable.stores_in(mutable.walk(enumerate(filter(mutable.may_write, modules)))), *tables]


class Attributes:
    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._watch = mutable.Watch(stores_of(modules))
        self._committed = False
        self.writes: dict[int, Writes] = {}
        """By stage. Each is replaced, never changed, so that an old one can be gone back to."""

    def __bool__(self) -> bool:
        return bool(self._watch.stores)

    @contextlib.contextmanager
    def forward(self, stage: int) -> Iterator[Writes]:
        self._watch.apply(writes := self.writes.get(stage, {}))
        try:
            yield writes
        finally:
            self.writes[stage] = self._watch.revert()

    @contextlib.contextmanager
    def looking_back(self, writes: Writes, recomputing: bool) -> Iterator[None]:
        """For backward. What a recomputation writes is dropped."""
        self._watch.apply(writes)
        try:
            yield
        finally:
            if writes or recomputing:
                self._watch.revert()

    def renew(self) -> None:
        """For backwards that come in a later call: from now on, the modules are put back to how they are now."""
        self._watch = mutable.Watch(self._watch.stores)
        self._committed = True

    def commit(self, modules: dict[int, list[nn.Module]]) -> None:
        """A module keeps what its own stage wrote; all else, what the latest stage wrote, which saw the most."""
        if self._committed:
            return
        for stage in sorted(self.writes):
            self._watch.apply({at: new for at, new in self.writes[stage].items() if not _has_stand_in(new)})
        for stage in sorted(self.writes)[:-1]:
            if writes := self.writes[stage]:
                own = set(map(id, stores_of(modules[stage])))
                self._watch.apply({at: new for at, new in writes.items() if id(self._watch.stores[at]) in own})


def _has_stand_in(content: Any) -> bool:
    """Such content is the echo of another stage's unit, and of no use once the pass is over."""
    return any(isinstance(item, StandIn) for item in (content.values() if isinstance(content, dict) else content))
