"""Choose which of a module's descendants are its blocks, whose calls are the units."""

from collections.abc import Collection, Iterator

from torch import nn

from stagewise import private
from stagewise.errors import ConfigError, unknown

_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def find_units(root: nn.Module, named: Collection[str]) -> dict[str, nn.Module]:
    """Return the blocks by name, in the order of their definition.

    The blocks are the children of the outermost lists, and the other modules that have parameters. A module is replaced
    by its children if it has a list in it, if it merely wraps most of the model, or if a name in `named` points into
    it. A module that appears in two places is returned under both names.
    """
    paths = dict(root.named_modules(remove_duplicate=False))
    if wrong := [name for name in named if not name or name.partition("#")[0] not in paths]:
        raise ConfigError("\n".join(unknown("module in split:", name, filter(None, paths)) for name in wrong))
    half = _count_weighted(root) / 2

    def visit(path: str, module: nn.Module, in_list: bool) -> Iterator[tuple[str, nn.Module]]:
        if isinstance(module, nn.ParameterList | nn.ParameterDict):
            return
        must_open = not path or not _is_callable(module) or any(name.startswith(f"{path}.") for name in named)
        may_open = not in_list and (_has_list(module) or _count_weighted(module) > max(half, 1))
        if must_open or may_open:
            for key, child in private.child_table(module).items():
                if child is not None and key != "parametrizations":
                    yield from visit(f"{path}.{key}" if path else key, child, isinstance(module, _LISTS))
        elif in_list or path in named or _count_weighted(module):
            yield path, module

    return dict(visit("", root, in_list=False))


def _is_callable(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward or "forward" in vars(module)


def _count_weighted(module: nn.Module) -> int:
    """Return how many modules within this one, itself included, have parameters of their own."""
    return sum(any(p is not None for p in private.parameter_table(part).values()) for part in module.modules())


def _has_list(module: nn.Module) -> bool:
    """Return whether the module is, or holds, a list of modules with parameters.

    A `ModuleDict` does not count, because adapters keep their weights in one, within a single layer.
    """
    if isinstance(module, nn.ModuleList | nn.Sequential):
        return _count_weighted(module) > 0
    return any(_has_list(child) for key, child in module.named_children() if key != "parametrizations")
