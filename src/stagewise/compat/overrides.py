"""Refuse the overrides, patches and assignments that an original library would follow, and its adapter would not.

Programs change the original's classes in three ways: a subclass overrides a method, a patch replaces one on the class,
or an assignment changes an object. The adapter has other insides, so some of those would be ignored without a word.
Each name of an original's class therefore belongs to one of three kinds:

followed   The adapter looks it up on the object whenever the original does. It needs no entry.
unused     The adapter never looks it up, whether or not it has a method of that name. Any replacement is refused.
fixed      The adapter reads this attribute only during set-up. Another value after `fix` is refused.

Example:
    class Engine:
        def __init__(self, stages):
            self.stages = stages
            _GUARD.fix(self)

        def train(self):
            _GUARD.check(self)

    _GUARD = Guard(
        Engine,
        unused={"_clip _clip_fp32": "Give stagewise.Pipeline clip_norm=."},
        fixed={"stages": "Make a new engine."},
    )

A name that only the adapter has must not collide with one of a program's subclass. So it begins with two underscores,
which Python prefixes with the class's name, or it is a function outside the class.
"""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from torch import nn

import stagewise as sw

_FIXED_VALUES = "_stagewise_fixed_values"
_MISSING = object()

Class = TypeVar("Class", bound=type)


class OverrideError(sw.ConfigError, NotImplementedError):
    """The program has replaced something that the original library would use, and that the adapter does not."""


class Guard:
    """Checks the objects of one of an adapter's classes, and of its subclasses. Make it right after the class.

    Args:
        adapter_class: The class. What it and its bases define at this moment counts as the adapter's own.
        unused: The names that the adapter never looks up. Each key holds names with spaces between them, and its value
            is a sentence that points to Stagewise's own way.
        fixed: The attributes that the adapter reads only during set-up, in the same form.
    """

    def __init__(self, adapter_class: type, unused: Mapping[str, str], fixed: Mapping[str, str] | None = None) -> None:
        self.unused = _by_name(unused)
        """The remedy for each unused name."""
        self.fixed = _by_name(fixed or {})
        """The remedy for each fixed attribute."""
        self._class_name = adapter_class.__name__
        self._own: dict[type, dict[str, Any]] = {}
        self.adopt(adapter_class)

    def adopt(self, adapter_class: Class) -> Class:
        """Decorate a subclass that is the adapter's own, so that its methods do not count as the program's."""
        for base in adapter_class.__mro__:
            self._own.setdefault(base, dict(vars(base)))
        return adapter_class

    def fix(self, instance: object) -> None:
        """Note the present values of the fixed attributes, and `check`. Call this once the adapter has read them."""
        values = {name: getattr(instance, name) for name in self.fixed if hasattr(instance, name)}
        # They are kept on the object, so that a copy of the object has copies of them.
        vars(instance).setdefault(_FIXED_VALUES, {}).update(values)
        self.check(instance)

    def check(self, instance: object) -> None:
        """Raise `OverrideError` if the program has replaced an unused name, or changed a fixed attribute.

        Call this at the start of each call in which the original would use them. It takes some microseconds.
        """
        remedies = {name: self.unused[name] for name in self._replaced(instance)}
        remedies |= {name: self.fixed[name] for name in self._changed(instance)}
        if remedies:
            lines = [
                f"The program has replaced {self._class_name}.{name}, which Stagewise's adapter would ignore. {remedy}"
                for name, remedy in sorted(remedies.items())
            ]
            raise OverrideError("\n".join(lines))

    def _replaced(self, instance: object) -> Iterator[str]:
        """Yield the unused names that the object, a subclass or a patch defines."""
        yield from self.unused.keys() & vars(instance).keys()
        if isinstance(instance, nn.Module):  # It keeps the modules that are assigned to it apart from `vars`.
            yield from (name for name, _ in instance.named_children() if name in self.unused)
        for base in type(instance).__mro__:
            own = self._own.get(base, {})
            for name in self.unused.keys() & vars(base).keys():
                if vars(base)[name] is not own.get(name, _MISSING):
                    yield name

    def _changed(self, instance: object) -> Iterator[str]:
        """Yield the fixed attributes that have another value than at `fix`."""
        for name, before in vars(instance).get(_FIXED_VALUES, {}).items():
            if name in self.fixed and not _is_same(before, getattr(instance, name, _MISSING)):
                yield name


def _by_name(remedies: Mapping[str, str]) -> dict[str, str]:
    return {name: remedy for names, remedy in remedies.items() for name in names.split()}


def _is_same(before: Any, now: Any) -> bool:
    """Compare plain values by equality, and all else by identity, since tensors and modules have no plain `==`."""
    if isinstance(before, int | float | str) and isinstance(now, int | float | str):
        return before == now
    return before is now
