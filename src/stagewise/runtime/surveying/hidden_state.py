"""Catch a model whose units talk to each other through Python state that does not cross a cut.

A global that one unit sets and a later one reads is right in one process and silently wrong in two; so is
an attribute written late in one forward and read early in the next. But a model may also just count calls or
keep a log. So if the survey sees such state change, it is run again with the changes hidden as a cut would hide
them, and cuts are barred only if the result differs.
"""

import contextlib
import dataclasses
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stagewise.errors import RankLost, listing
from stagewise.model.front import Front
from stagewise.model.scope import Call
from stagewise.plan.units import Unit
from stagewise.runtime.surveying.survey import Around, joined
from stagewise.runtime.tracking.variables import Variable, differ, preserved, variables
from stagewise.values import mutable


class _Change(NamedTuple):
    position: int
    """Of the latest unit to have begun; -1 before the first."""
    variable: Variable
    value: list[Any]
    crosses: bool
    """Whether later stages get to see it within the same microbatch."""
    outer: bool


class _Reader:
    """All variables are read around every unit, and a deep model has thousands, which seldom change.

    One glance at all modules' attributes, without a loop in Python, tells whether their last reading still holds.
    A reading that holds stays the same list, and so need not be compared again.
    """

    def __init__(self, root: nn.Module, watched: list[Variable]) -> None:
        self._stores, self._variables = [vars(module) for module in root.modules()], watched
        owners = set(map(id, self._stores))
        self._others = [at for at, variable in enumerate(watched) if variable.owner not in owners]
        self._seen: list[Any] = []
        self._values: list[list[Any]] = [[] for _ in watched]

    def read(self) -> list[list[Any]]:
        stores, join = self._stores, itertools.chain.from_iterable
        before, self._seen = self._seen, [*map(len, stores), *join(stores), *join(map(dict.values, stores))]
        for at in self._others if _identical(before, self._seen) else range(len(self._variables)):
            if not _identical(value := self._variables[at].read(), self._values[at]):
                self._values[at] = value
        return list(self._values)


class HiddenState:
    def __init__(self, front: Front, loss_fn: Any) -> None:
        self._front = front
        self._variables = variables(front.root, [*front.layers().values(), loss_fn])
        self._read = _Reader(front.root, self._variables).read
        self._initial = self._read()
        self._known = list(self._initial)
        self._changes: list[_Change] = []
        self._position = -1

    @contextlib.contextmanager
    def noting(self, position: int, layer: Any, call: Call) -> Iterator[None]:
        self._note(None)
        self._position, journalled = position, self._journalled(layer, call)
        yield
        self._note(journalled)

    @contextlib.contextmanager
    def unchanged(self, in_full: bool = False) -> Iterator[None]:
        """Undo the changes afterwards. With `in_full`, large tensors are compared in all their elements."""
        before = self._read()
        try:
            yield
        finally:
            if in_full:
                self._compare_in_full()
            self._write(before)

    def judge(self, units: list[Unit], results: list[Tensor], again: Callable[[Around], list[Tensor]]) -> list[Unit]:
        """Bar the cuts that would change the result, and leave globals as they were before the survey."""
        self._note(None)
        self._note_unnoticed()
        final = self._read()
        if lost := [change for change in self._changes if not change.crosses]:
            self._write(self._initial)
            if not _agree(results, again, self._isolating):
                why = (
                    f"unit {units[lost[0].position].name} changes {_labels(lost)}, which later units depend on, and "
                    "which other processes would not see. Pass the value on as a result, or keep it in a buffer."
                )
                units = joined(units, range(lost[0].position + 1, len(units)), why)
        if late := [change for change in self._changes if change.position > 0 or not change.variable.attribute]:
            self._write(final)
            # The first forward may have made a generator, which both of the next runs must find in the same state.
            made = variables(nn.Module(), [change.value for change in late])
            with preserved([variable for variable in made if variable.generator is not None]):
                carried = again(lambda *_: contextlib.nullcontext())
            self._write(self._initial)
            self._apply(-1)
            if not _close(results, carried) and not _agree(carried, again, self._delaying):
                why = (
                    f"{_labels(late)} changes by unit {units[max(late[-1].position, 0)].name}, and the next forward "
                    "reads it earlier, where other processes would not see that. Keep the value in a buffer that "
                    "only one unit uses, or pass it with the batch."
                )
                shared = any(not change.variable.attribute for change in late)
                units = joined(units, range(1, len(units) if shared else late[-1].position + 1), why)
        self._write(self._initial)
        # What outer code changes, every stage changes.
        everywhere = any(change.outer for change in self._changes)
        changing = {change.position for change in self._changes}
        return [dataclasses.replace(u, stateful=u.stateful or everywhere or i in changing) for i, u in enumerate(units)]

    @contextlib.contextmanager
    def _isolating(self, position: int, layer: Any, call: Call) -> Iterator[None]:
        """Nobody else sees what a unit changes, unless the journal tells of it."""
        before, journalled = self._read(), self._journalled(layer, call)
        yield
        self._write(before, skip=journalled)

    @contextlib.contextmanager
    def _delaying(self, position: int, layer: Any, call: Call) -> Iterator[None]:
        """What the previous forward changed shows only from the unit on that changed it."""
        if position != self._position:
            self._apply(position)
        yield

    def _apply(self, position: int) -> None:
        self._position = position
        for change in self._changes:
            if change.position == position and (position >= 0 or change.variable.attribute):
                change.variable.write(change.value)

    def _journalled(self, layer: Any, call: Call) -> set[int]:
        modules = (
            filter(mutable.may_write, layer.modules())
            if isinstance(layer, nn.Module) and self._front.has_outer_code
            else ()
        )
        found = mutable.walk(enumerate([*call.args, *call.kwargs.values(), *modules]))
        return {*found, *map(id, mutable.stores_in(found))}

    def _note(self, journalled: set[int] | None) -> None:
        """None for outer code, which every stage runs for itself."""
        for at, (variable, value) in enumerate(zip(self._variables, self._read(), strict=True)):
            if value is not self._known[at] and differ(value, self._known[at]):
                self._known[at] = value
                crosses = journalled is None or variable.owner in journalled
                self._changes.append(_Change(self._position, variable, value, crosses, outer=journalled is None))

    def _note_unnoticed(self) -> None:
        """Charge to the first unit any write to a large tensor that its version and its sample did not show."""
        self._compare_in_full()
        position, self._position = self._position, 0
        self._note(set())
        self._position = position

    def _compare_in_full(self) -> None:
        for variable in self._variables:
            if variable.content:
                variable.content.compare_in_full()

    def _write(self, values: list[list[Any]], skip: set[int] | tuple[()] = ()) -> None:
        for variable, now, value in zip(self._variables, self._read(), values, strict=True):
            if now is not value and variable.owner not in skip and differ(now, value):
                variable.write(value)


def _identical(a: list[Any], b: list[Any]) -> bool:
    return len(a) == len(b) and all(map(operator.is_, a, b))


def _agree(expected: list[Tensor], again: Callable[[Around], list[Tensor]], around: Around) -> bool:
    try:
        return _close(expected, again(around))
    except RankLost:
        raise
    except Exception:  # the model could not do without the state
        return False


def _close(a: list[Tensor], b: list[Tensor]) -> bool:
    def close(x: Tensor, y: Tensor) -> bool:
        slack = 0.0 if x.is_cpu else 1e-5  # some GPU kernels are not repeatable
        return x.shape == y.shape and torch.allclose(x.to_dense(), y.to_dense(), slack, slack, equal_nan=True)

    return len(a) == len(b) and all(map(close, a, b))


def _labels(changes: list[_Change]) -> str:
    return listing(dict.fromkeys(change.variable.label for change in changes), 3)
