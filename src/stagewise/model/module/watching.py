"""Find what a unit writes to its arguments and its block's attributes, so that later stages can repeat that."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from torch import Tensor

from stagewise.model.module.blocks import Block, is_only_intercepted
from stagewise.values import mutable


class Watched(NamedTuple):
    """Some of the values that a unit can reach, with a watch on those that it could change."""

    reached: dict[int, tuple[mutable.Path, Any]]
    """A result of `mutable.walk`."""
    paths: list[mutable.Path]
    """The path of each of the watch's stores."""
    watch: mutable.Watch

    @classmethod
    def of(cls, reached: dict[int, tuple[mutable.Path, Any]]) -> "Watched":
        paths = [path for path, value in reached.values() if not isinstance(value, Tensor)]
        return cls(reached, paths, mutable.Watch(mutable.stores_in(reached)))

    def changes(self) -> list[tuple[mutable.Path, Any, Any]]:
        """Return the path of each store that has changed, with its old and its new content."""
        watch = self.watch
        return [(self.paths[i], watch.before[i], mutable.content(watch.stores[i])) for i in watch.changed()]


class BlockWatches:
    """Watches the calls of a model's blocks. What a block's attributes lead to is found anew only after a change."""

    def __init__(self) -> None:
        self._kept: dict[int, Watched] = {}

    def begin(self, block: Block, arguments: dict[Hashable, Any]) -> list[Watched]:
        """Begin to watch all that a call could write to: what its arguments and the block's attributes lead to."""
        attributes = self._kept.get(id(block))
        if attributes is None or attributes.watch.changed():
            attributes = self._watch_attributes(block)
        reached = mutable.walk(arguments.items())
        if reached.keys().isdisjoint(attributes.reached.keys()):
            return [Watched.of(reached), attributes]
        return [Watched.of(mutable.walk((arguments | block.writers).items()))]  # each value must have one path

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
