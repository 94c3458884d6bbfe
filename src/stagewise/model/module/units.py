"""Which of a module's descendants are its units."""

from collections.abc import Iterable, Iterator

from torch import nn

from stagewise import private
from stagewise.errors import ConfigError, unknown

_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def find_units(root: nn.Module, named: Iterable[str]) -> dict[str, nn.Module]:
    """The children of the outermost lists, and the other modules with parameters, in the order of definition.

    A module is opened up if it has a list in it, if it merely wraps most of the model, or if a name in
    `named` points into it. A module that stands in two places has both names.
    """
    paths, named = dict(root.named_modules(remove_duplicate=False)), list(named)
    if wrong := [name for name in named if not name or name.partition("#")[0] not in paths]:
        raise ConfigError("\n".join(unknown("module in split:", name, filter(None, paths)) for name in wrong))
    half = _weighted(root) / 2

    def visit(path: str, module: nn.Module, listed: bool) -> Iterator[tuple[str, nn.Module]]:
        if isinstance(module, nn.ParameterList | nn.ParameterDict):
            return
        must_open = not path or not _is_callable(module) or any(name.startswith(f"{path}.") for name in named)
        may_open = not listed and (_has_list(module) or _weighted(module) > max(half, 1))
        if must_open or may_open:
            for key, child in private.child_table(module).items():
                if child is not None and key != "parametrizations":
                    yield from visit(f"{path}.{key}" if path else key, child, isinstance(module, _LISTS))
        elif listed or path in named or _weighted(module):
            yield path, module

    return dict(visit("", root, listed=False))


def _is_callable(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward or "forward" in vars(module)


def _weighted(module: nn.Module) -> int:
    """How many modules in it have parameters of their own."""
    return sum(any(p is not None for p in private.parameter_table(part).values()) for part in module.modules())


def _has_list(module: nn.Module) -> bool:
    """A `ModuleDict` does not count: adapters keep their weights in those, within a single layer."""
    if isinstance(module, nn.ModuleList | nn.Sequential):
        return _weighted(module) > 0
    return any(_has_list(child) for key, child in module.named_children() if key != "parametrizations")
