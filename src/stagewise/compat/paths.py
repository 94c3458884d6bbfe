"""Provide the original libraries' import paths, such as `deepspeed.runtime.pipe.module`.

Each adapter lists its paths in a table for `mirror`, because a file for each path would be mostly empty folders.
`AliasFinder` then makes the paths work without the prefix `stagewise.compat.`.
"""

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
_TEST_HELPERS = {"rpc_test_utils": "colossalai.rpc_test_utils"}
"""Top-level modules that programs import from an original's tests. A user's file of the same name takes precedence."""

Names = Mapping[str, Any] | Iterable[Any]


def mirror(
    package: str, table: Mapping[str, Names], *, native: str, original: str | None = None, sealed: Iterable[str] = ()
) -> None:
    """Give an adapter a submodule for each dotted path of `table`, and make it refuse all other names.

    Args:
        package: The adapter's `__name__`.
        table: The contents of each path: a list of classes and functions, or a mapping from names to any values.
        native: A sentence for the refusal, which says what to use in place of a name that is not covered.
        original: The original library's import name, if it is not the last part of `package`.
        sealed: The dotted paths in which the original's own code looks names up. The adapter would not see a patch
            there, so an assignment to one of them, or to anything below it, is refused.
    """
    prefixes = tuple(f"{package}.{path}." for path in sealed)
    refuser = _RefusingFinder(package, original or package.rpartition(".")[2], native, prefixes)
    refuser.guard(sys.modules[package])
    for path, names in table.items():
        module = sys.modules[package]
        for part in path.split("."):
            module = _submodule(module, part, refuser)
        vars(module).update(names if isinstance(names, Mapping) else _by_name(names))
    sys.meta_path.append(refuser)


def _by_name(values: Iterable[Any]) -> dict[str, Any]:
    return {value.__name__: value for value in values}


def _submodule(parent: ModuleType, part: str, refuser: "_RefusingFinder") -> ModuleType:
    """Return the submodule `part` of `parent`, and create it if it has not been imported."""
    name = f"{parent.__name__}.{part}"
    if name not in sys.modules:
        sys.modules[name] = module_from_spec(ModuleSpec(name, None, is_package=True))
    child = sys.modules[name]
    vars(child).setdefault("__path__", [])  # Without it, `from child import unknown` would not ask the finders.
    refuser.guard(child)
    setattr(parent, part, child)
    return child


@dataclass(frozen=True)
class _RefusingFinder(MetaPathFinder):
    """Explains that a name within an adapter is not covered.

    Python asks this finder last, so any of the adapter's submodules that reaches it does not exist.
    """

    package: str
    original: str
    native: str
    sealed: tuple[str, ...]
    """How the full names of the sealed attributes begin, each with a dot at its end."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> None:
        if name.startswith(f"{self.package}."):
            # If the error's `name` were the one being imported, `from ... import` would replace it with a bare error.
            raise ModuleNotFoundError(self._refusal(name), name=self._original_name(name))

    def guard(self, module: ModuleType) -> None:
        """Make a missing attribute of `module` raise the same explanation, and refuse patches of sealed ones."""

        def refuse(name: str) -> NoReturn:
            raise AttributeError(self._refusal(f"{module.__name__}.{name}"))

        def assign(_: ModuleType, name: str, value: Any) -> None:
            path = f"{module.__name__}.{name}"
            is_import = isinstance(value, ModuleType) and value.__name__ == path
            is_patch = not (is_import or name.startswith("__")) and value is not vars(module).get(name)
            if is_patch and f"{path}.".startswith(self.sealed):
                # It is imported only now, because it needs torch, and every child process imports this file.
                from stagewise.compat.overrides import OverrideError

                replaced = f"The program replaces {self._original_name(path)}, which Stagewise's adapter would ignore."
                raise OverrideError(f"{replaced} {self.native}")
            vars(module)[name] = value

        vars(module).setdefault("__getattr__", refuse)
        if self.sealed and type(module) is ModuleType:
            module.__class__ = type("module", (ModuleType,), {"__setattr__": assign})

    def _original_name(self, name: str) -> str:
        return self.original + name.removeprefix(self.package)

    def _refusal(self, name: str) -> str:
        return f"{self._original_name(name)} is not covered by Stagewise's adapter for {self.original}. {self.native}"


class AliasFinder(MetaPathFinder, Loader):
    """Resolves `deepspeed.a.b` to the same module object as `stagewise.compat.deepspeed.a.b`, for every original."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in _TEST_HELPERS and not PathFinder.find_spec(name):
            return ModuleSpec(name, self)
        if name.partition(".")[0] not in ORIGINALS:
            return None
        if name not in ORIGINALS:
            _import_adapter(name)  # This raises if the submodule is not covered.
        return ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = adapter = _import_adapter(module.__name__)
        if module.__name__ in ORIGINALS:
            # Register every submodule now. The first import of `a.b` sets the attribute `b` of `a`, which would
            # replace a class of the same name.
            prefix = f"{adapter.__name__}."
            for name in [name for name in sys.modules if name.startswith(prefix)]:
                sys.modules[f"{module.__name__}.{name.removeprefix(prefix)}"] = sys.modules[name]


def _import_adapter(name: str) -> ModuleType:
    return importlib.import_module(f"stagewise.compat.{_TEST_HELPERS.get(name, name)}")
