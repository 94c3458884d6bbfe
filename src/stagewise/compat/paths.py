"""The originals' import paths. An adapter lists them in a table, because a file for each would be mostly folders."""

import importlib
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any, NoReturn

ORIGINALS = ("deepspeed", "fairscale", "pippy", "colossalai")
_HELPERS = {"rpc_test_utils": "colossalai.rpc_test_utils"}
"""Top-level modules that programs take from an original's tests. A file of the user's comes first."""

Names = Mapping[str, Any] | Iterable[Any]


def mirror(package: str, table: Mapping[str, Names], *, native: str, original: str | None = None) -> None:
    """Give the adapter `package` a module for each dotted path of `table`, and make it refuse all other names.

    A path holds a list of classes and functions, or a mapping from names to anything. `native` is a sentence on what
    to use in place of what is not covered.
    """
    limits = _Limits(package, original or package.rpartition(".")[2], native)
    limits.guard(sys.modules[package])
    for path, names in table.items():
        module = sys.modules[package]
        for part in path.split("."):
            module = _child(module, part, limits)
        vars(module).update(names if isinstance(names, Mapping) else _by_name(names))
    sys.meta_path.append(limits)


def _by_name(values: Iterable[Any]) -> dict[str, Any]:
    return {value.__name__: value for value in values}


def _child(parent: ModuleType, part: str, limits: "_Limits") -> ModuleType:
    name = f"{parent.__name__}.{part}"
    if name not in sys.modules:
        sys.modules[name] = module_from_spec(ModuleSpec(name, None, is_package=True))
    child = sys.modules[name]
    vars(child).setdefault("__path__", [])  # or `from child import unknown` would not ask the finders
    limits.guard(child)
    setattr(parent, part, child)
    return child


@dataclass(frozen=True)
class _Limits(MetaPathFinder):
    """The last finder to be asked, so whatever reaches it from within the adapter is not covered."""

    package: str
    original: str
    native: str

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> None:
        if name.startswith(f"{self.package}."):
            # Under the adapter's own name, `from ... import` would replace this error with a bare one.
            raise ModuleNotFoundError(self._refusal(name), name=self._spelled(name))

    def guard(self, module: ModuleType) -> None:
        def refuse(name: str) -> NoReturn:
            raise AttributeError(self._refusal(f"{module.__name__}.{name}"))

        vars(module).setdefault("__getattr__", refuse)

    def _spelled(self, name: str) -> str:
        return self.original + name.removeprefix(self.package)

    def _refusal(self, name: str) -> str:
        return f"{self._spelled(name)} is not covered by Stagewise's adapter for {self.original}. {self.native}"


class Aliases(MetaPathFinder, Loader):
    """Resolves `X.a.b` to the very module `stagewise.compat.X.a.b`."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in _HELPERS and not PathFinder.find_spec(name):
            return ModuleSpec(name, self)
        if name.partition(".")[0] not in ORIGINALS:
            return None
        if name not in ORIGINALS:
            _adapter(name)  # raises unless it is covered
        return ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = adapter = _adapter(module.__name__)
        if module.__name__ in ORIGINALS:
            # A first import of `a.b` binds it in `a`, which would replace a class of the same name.
            prefix = f"{adapter.__name__}."
            for name in [name for name in sys.modules if name.startswith(prefix)]:
                sys.modules[f"{module.__name__}.{name.removeprefix(prefix)}"] = sys.modules[name]


def _adapter(name: str) -> ModuleType:
    return importlib.import_module(f"stagewise.compat.{_HELPERS.get(name, name)}")
