"""Intercept the calls of a model's blocks, and the forward hooks that fire within them.

Only attributes of the instances are set, and only while the model runs. No class is changed.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from stagewise import private
from stagewise.model import scope
from stagewise.utils.overrides import Overrides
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


class Interceptors:
    """A reentrant context in which the outer code's calls of the blocks go to the running scope's `call_block`.

    A direct call of a block's `forward` is intercepted too. The interceptors are kept from one forward to the next.
    """

    def __init__(self, blocks: Sequence[Block]) -> None:
        self.blocks = blocks
        self._places = [(block, key) for block in blocks for key in mutable.INTERCEPTIONS]
        self._kept: dict[tuple[int, str], tuple[Any, Any]] = {}
        """By block and attribute, the `forward` of the block's class, and the interceptor that was made for that."""
        self._depth = 0

    def __enter__(self) -> None:
        self._depth += 1
        if self._depth == 1:
            self._overrides = Overrides((b.modules[0], key, self._interceptor(b, key)) for b, key in self._places)
            self._overrides.__enter__()

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if self._depth == 0:
            self._overrides.__exit__()
            del self._overrides

    def _interceptor(self, block: Block, key: str) -> Callable[..., Any]:
        module = block.modules[0]
        if (patch := vars(module).get(key)) is not None:  # it may hold tensors, so its interceptor is not kept
            return _intercepted(block, key, patch)
        forward, interceptor = self._kept.get((id(block), key), (None, None))
        if forward is not type(module).forward:
            interceptor = _intercepted(block, key, module.forward if key == "forward" else private.call_of(module))
            self._kept[id(block), key] = type(module).forward, interceptor
        return interceptor


def is_only_intercepted(module: nn.Module) -> bool:
    """Return whether the module's `forward` is an interceptor that goes straight on to the `forward` of its class."""
    return getattr(vars(module).get("forward"), "__wrapped__", None) == type(module).forward.__get__(module)


def _intercepted(block: Block, key: str, inner: Callable[..., Any]) -> Callable[..., Any]:
    def interceptor(*args: Any, **kwargs: Any) -> Any:
        if key == "forward" and torch.compiler.is_dynamo_compiling():  # `block.compile()` cannot trace the scope
            return inner(*args, **kwargs)
        running = scope.current()
        if running is None or not running.outer:
            return inner(*args, **kwargs)
        return running.call_block(block, inner, args, kwargs)

    interceptor.__wrapped__ = inner  # type: ignore[attr-defined]  # for `inspect.signature`
    return interceptor


def prepares_weight(hook: object) -> bool:
    """Return whether a hook is one of torch's for weight norm or pruning, which affect nothing but their module."""
    return type(hook).__module__.startswith("torch.nn.utils")
