"""Find what a unit writes to its arguments and its block's attributes, so that later stages can repeat that."""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, Self

from torch import Tensor

from stagewise.model.module.blocks import Block, is_only_intercepted
from stagewise.values import mutable

Change = tuple[mutable.Path, Any, Any]
"""The path of a store that has changed, with its old and its new content."""


@dataclasses.dataclass
class Watched:
    """Some of the values that a unit can reach, with a watch on those that it could change."""

    reached: dict[int, tuple[mutable.Path, Any]]
    """A result of `mutable.walk`."""
    paths: list[mutable.Path]
    """The path of each of the watch's stores."""
    watch: mutable.Watch

    @classmethod
    def of(cls, reached: dict[int, tuple[mutable.Path, Any]]) -> Self:
        paths = [path for path, value in reached.values() if not isinstance(value, Tensor)]
        return cls(reached, paths, mutable.Watch(mutable.stores_in(reached)))

    def changes(self) -> list[Change]:
        return self._changes_at(self.watch.changed())

    def _changes_at(self, positions: list[int]) -> list[Change]:
        return [(self.paths[i], self.watch.before[i], mutable.content(self.watch.stores[i])) for i in positions]


class _Lasting(Watched):
    """Watches one argument from unit to unit, for as long as only its tensors and plain values are replaced."""

    is_reusable = False
    """Whether no unit is using this, and `reached` was up to date at the latest call of `changes`."""

    def changes(self) -> list[Change]:
        """Return the changes since the last call, and let go of the tensors that they have replaced."""
        positions = self.watch.changed()
        changes = self._changes_at(positions)
        self.is_reusable = all(self._follow(*change) for change in changes)
        if changes and self.is_reusable:
            self.watch.accept(positions)
        return changes

    def _follow(self, path: mutable.Path, old: Any, new: Any) -> bool:
        """Bring `reached` up to date with a change, or return False if that takes a new walk."""
        if not (isinstance(old, dict) and list(old) == list(new) and self._has_one_path_to_each_tensor):
            return False
        for key, value in mutable.difference(old, new)[1].items():
            if isinstance(old[key], Tensor) and isinstance(value, Tensor) and id(value) not in self.reached:
                del self.reached[id(old[key])]
                self.reached[id(value)] = (*path, key), value
            elif not {type(old[key]), type(value)} <= mutable.ATOMS:
                return False
        return True

    @functools.cached_property
    def _has_one_path_to_each_tensor(self) -> bool:
        """Whether a tensor that is replaced is certain to be out of reach. A tuple could hide a second path."""
        values = [value for old in self.watch.before for value in (old.values() if isinstance(old, dict) else old)]
        tensors = sum(isinstance(value, Tensor) for value in values)
        return tensors == len(self.reached) - len(self.paths) and not any(isinstance(value, tuple) for value in values)


_lasting: contextvars.ContextVar[dict[int, _Lasting | None]] = contextvars.ContextVar("stagewise.lasting")


@contextlib.contextmanager
def lasting(values: Iterable[Any]) -> Iterator[None]:
    """Promise that these values outlive the block, so that a watch on one may be kept from unit to unit.

    A KV cache has a part for each layer, and every layer gets all of it, so a new walk for each would be quadratic.
    """
    token = _lasting.set({id(value): None for value in values if mutable.store_of(value) is not None})
    try:
        yield
    finally:
        _lasting.reset(token)


def _lasting_watch(kept: _Lasting | None, key: Hashable, value: Any) -> _Lasting:
    """Return an up-to-date watch on an argument, which is the kept one if that can be."""
    if kept and kept.is_reusable:
        kept.changes()  # the outer code and replayed units may have written to it
    if kept and kept.is_reusable and kept.paths[0] == (key,):
        kept.is_reusable = False  # a hook within the unit may call another block
        return kept
    return _Lasting.of(mutable.walk([(key, value)]))


class BlockWatches:
    """Watches the calls of a model's blocks. What a block's attributes lead to is found anew only after a change."""

    def __init__(self) -> None:
        self._kept: dict[int, Watched] = {}

    def begin(self, block: Block, arguments: dict[Hashable, Any]) -> list[Watched]:
        """Begin to watch all that a call could write to: what its arguments and the block's attributes lead to.

        The first and the last of the results have all of that in their `reached`.
        """
        attributes = self._kept.get(id(block))
        if attributes is None or attributes.watch.changed():
            attributes = self._watch_attributes(block)
        parts = self._watch_arguments(arguments)
        if parts[0].reached.keys().isdisjoint(attributes.reached.keys()):
            return [*parts, attributes]
        return [Watched.of(mutable.walk((arguments | block.writers).items()))]  # each value must have one path

    def _watch_arguments(self, arguments: dict[Hashable, Any]) -> list[Watched]:
        """Return a new watch on the arguments, and after it the kept one on a `lasting` argument, if there is one."""
        kept = _lasting.get({})
        for key, value in arguments.items():
            if id(value) in kept:
                part = kept[id(value)] = _lasting_watch(kept[id(value)], key, value)
                others = Watched.of(mutable.walk(item for item in arguments.items() if item[0] != key))
                if others.reached.keys().isdisjoint(part.reached.keys()):
                    others.reached |= part.reached
                    return [others, part]
                del kept[id(value)]
        return [Watched.of(mutable.walk(arguments.items()))]

    def _watch_attributes(self, block: Block) -> Watched:
        """Return a new watch, and keep it unless it could keep a tensor alive, even through a patched `forward`."""
        attributes = Watched.of(mutable.walk(block.writers.items()))
        has_tensors = len(attributes.paths) < len(attributes.reached)
        is_patched = any("forward" in vars(m) and not is_only_intercepted(m) for m in block.writers.values())
        if has_tensors or is_patched:
            self._kept.pop(id(block), None)
        else:
            self._kept[id(block)] = attributes
        return attributes
