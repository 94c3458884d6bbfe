"""Intercept the calls of a model's blocks, and the forward hooks that fire within them.

Only attributes of the instances are set, and only for one forward. No class is changed.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import nn

from stagewise import private
from stagewise.model.overrides import Overrides
from stagewise.values import mutable

HookKey = tuple[int, int, int]
"""Names a hook: its module's index in the block, 0 before that module's forward or 1 after, and its position."""


class Block(NamedTuple):
    """A module of which each call is a unit."""

    names: list[str]
    """The module's names, one for each place where the model holds it."""
    modules: list[nn.Module]
    """The module, followed by its descendants."""
    writers: dict[Hashable, nn.Module]
    """The modules whose attributes are journalled, each under a key that cannot clash with an argument's."""
    hook_tables: list[dict[int, Any]]
    """The tables of forward hooks of all the modules."""

    @classmethod
    def of(cls, module: nn.Module) -> "Block":
        """Return the block for a module. The caller fills in `names`."""
        modules = list(module.modules())
        writers: dict[Hashable, nn.Module] = {(i,): part for i, part in enumerate(modules) if mutable.may_write(part)}
        return cls([], modules, writers, [table for part in modules for table in private.forward_hooks(part)])

    def unit_name(self, call: int) -> str:
        """Return the name of the unit that is this block's call number `call`, counted from 0."""
        return self.names[call] if call < len(self.names) else f"{self.names[0]}#{call + 1}"

    def fire(self, key: HookKey, arguments: Sequence[Any]) -> None:
        """Call one forward hook, with its module and these arguments."""
        index, phase, position = key
        [*private.forward_hooks(self.modules[index])[phase].values()][position](self.modules[index], *arguments)

    @contextlib.contextmanager
    def intercept_hooks(self, fire: Callable[..., Any]) -> Iterator[None]:
        """Within the context, call `fire(key, hook, module, ...)` in place of each forward hook."""
        saved = []
        for index, module in enumerate(self.modules):
            for phase, table in enumerate(private.forward_hooks(module)):
                for position, (handle, hook) in enumerate(table.items()):
                    if not prepares_weight(hook):
                        saved.append((table, handle, hook))
                        table[handle] = functools.partial(fire, (index, phase, position), hook)
        try:
            yield
        finally:
            for table, handle, hook in saved:
                if handle in table:
                    table[handle] = hook


def intercept_calls(blocks: Sequence[Block], call: Callable[..., Any]) -> Overrides:
    """Return a context in which `call(block, inner, ...)` runs in place of each block.

    `inner` is what would have run. A direct call of a block's `forward` is intercepted too.
    """
    changes = []
    for block in blocks:
        module = block.modules[0]
        for key, inner in ((private.CALL, private.call_of(module)), ("forward", module.forward)):
            interception: Any = functools.partial(call, block, inner)
            interception.__wrapped__ = inner  # for `inspect.signature`
            changes.append((module, key, interception))
    return Overrides(changes)


def prepares_weight(hook: object) -> bool:
    """Return whether a hook is one of torch's for weight norm or pruning, which affect nothing but their module."""
    return type(hook).__module__.startswith("torch.nn.utils")
