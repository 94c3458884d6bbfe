"""Catch a model whose units talk to each other through Python state that does not cross a cut.

A global that one unit sets and a later one reads is right in one process and silently wrong in two. So is an attribute
that is written late in one forward and read early in the next. But a model may also just count calls or keep a log. So
if the survey sees such state change, it runs again with the changes hidden as a cut would hide them, and cuts are
barred only if the result differs.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stagewise.errors import listing
from stagewise.model.front import FrontEnd
from stagewise.model.scope import Call
from stagewise.plan.units import Unit
from stagewise.runtime.surveying.failures import MayFail
from stagewise.runtime.surveying.survey import AroundUnit, with_cuts_barred
from stagewise.runtime.tracking.variables import Readings, Variable, differ, preserved, variables
from stagewise.values import mutable

Rerun = Callable[[AroundUnit], list[Tensor]]
"""Surveys the same copy again, with that context around each unit, and returns `Survey.results`."""


class _Change(NamedTuple):
    """A variable's new value, and where the forward wrote it."""

    position: int
    """The position of the latest unit to have begun, or -1 before the first."""
    variable: Variable
    value: list[Any]
    crosses: bool
    """Whether later stages get to see the change within the same microbatch."""
    outer: bool
    """Whether outer code made the change, and not a unit."""


class HiddenState:
    """Watches the Python variables that a model and its loss can reach.

    Run a survey with `recording` around each unit, and then call `bar_cuts`.
    """

    def __init__(self, front: FrontEnd, loss_fn: Any) -> None:
        self._front = front
        self._variables = variables(front.root, [*front.layers().values(), loss_fn])
        self._read = Readings(self._variables).read
        self._initial = self._read()
        self._latest = list(self._initial)
        self._changes: list[_Change] = []
        self._position = -1

    @contextlib.contextmanager
    def recording(self, position: int, layer: Any, call: Call) -> Iterator[None]:
        """Record what a unit changes, and what the outer code before it has changed."""
        self._record(None)
        self._position = position
        journalled = self._journalled(layer, call)
        yield
        self._record(journalled)

    @contextlib.contextmanager
    def restoring(self, in_full: bool = False) -> Iterator[None]:
        """Undo all changes afterwards. With `in_full`, large tensors are compared in all their elements."""
        before = self._read()
        try:
            yield
        finally:
            if in_full:
                self._compare_in_full()
            self._write(before)

    def bar_cuts(self, units: list[Unit], results: list[Tensor], rerun: Rerun) -> list[Unit]:
        """Return the units with the cuts barred that would change the survey's `results`, and with `stateful` set.

        Afterwards, the variables are as they were before the survey.
        """
        self._record(None)
        # A write to a large tensor may show in neither its version nor its sample. Blame the first unit for that.
        self._compare_in_full()
        self._position = 0
        self._record(set())
        final = self._read()

        # Does a later unit of the same forward depend on a change that it would not see?
        if unseen := [change for change in self._changes if not change.crosses]:
            self._write(self._initial)
            if not _reproduces(results, rerun, self._isolating):
                why = (
                    f"unit {units[unseen[0].position].name} changes {_labels(unseen)}, which later units depend on, "
                    "and which other processes would not see. Pass the value on as a result, or keep it in a buffer."
                )
                units = with_cuts_barred(units, range(unseen[0].position + 1, len(units)), why)

        # Does an earlier unit of the next forward depend on one?
        if late := [change for change in self._changes if change.position > 0 or not change.variable.attribute]:
            self._write(final)
            # The first forward may have made a generator, which both of the next runs must find in the same state.
            new_variables = variables(nn.Module(), [change.value for change in late])
            with preserved([variable for variable in new_variables if variable.generator is not None]):
                second_results = rerun(lambda *_: contextlib.nullcontext())
            self._write(self._initial)
            self._replay(-1)
            if not _close(results, second_results) and not _reproduces(second_results, rerun, self._delaying):
                why = (
                    f"{_labels(late)} changes by unit {units[max(late[-1].position, 0)].name}, and the next forward "
                    "reads it earlier, where other processes would not see that. Keep the value in a buffer that "
                    "only one unit uses, or pass it with the batch."
                )
                is_global = any(not change.variable.attribute for change in late)
                units = with_cuts_barred(units, range(1, len(units) if is_global else late[-1].position + 1), why)

        self._write(self._initial)
        everywhere = any(change.outer for change in self._changes)  # every stage runs the outer code
        changing = {change.position for change in self._changes}
        return [
            dataclasses.replace(unit, stateful=unit.stateful or everywhere or position in changing)
            for position, unit in enumerate(units)
        ]

    @contextlib.contextmanager
    def _isolating(self, position: int, layer: Any, call: Call) -> Iterator[None]:
        """Undo a unit's changes as soon as it ends, except for those that the journal would pass on."""
        before = self._read()
        journalled = self._journalled(layer, call)
        yield
        self._write(before, skip=journalled)

    @contextlib.contextmanager
    def _delaying(self, position: int, layer: Any, call: Call) -> Iterator[None]:
        """Apply each change of the previous forward only once the unit that made it begins."""
        if position != self._position:  # the loss has the last unit's position too
            self._replay(position)
        yield

    def _replay(self, position: int) -> None:
        """Make the changes again that were recorded at a position. Before the first unit, only attributes count."""
        self._position = position
        for change in self._changes:
            if change.position == position and (position >= 0 or change.variable.attribute):
                change.variable.write(change.value)

    def _journalled(self, layer: Any, call: Call) -> set[int]:
        """Return the ids of the objects whose changes reach later stages: a unit's arguments, and a block's modules."""
        roots = [*call.args, *call.kwargs.values()]
        if isinstance(layer, nn.Module) and self._front.has_outer_code:
            roots += filter(mutable.may_write, layer.modules())
        reachable = mutable.walk(enumerate(roots))
        return {*reachable, *map(id, mutable.stores_in(reachable))}

    def _record(self, journalled: set[int] | None) -> None:
        """Record the changes since the last call. Pass None for outer code, which every stage runs for itself."""
        for index, (variable, value) in enumerate(zip(self._variables, self._read(), strict=True)):
            if value is not self._latest[index] and differ(value, self._latest[index]):
                self._latest[index] = value
                crosses = journalled is None or variable.owner in journalled
                self._changes.append(_Change(self._position, variable, value, crosses, outer=journalled is None))

    def _compare_in_full(self) -> None:
        for variable in self._variables:
            if variable.content:
                variable.content.compare_in_full()

    def _write(self, values: list[list[Any]], skip: Collection[int] = ()) -> None:
        """Give the variables these values, except for those whose owner's id is in `skip`."""
        for variable, current, value in zip(self._variables, self._read(), values, strict=True):
            if current is not value and variable.owner not in skip and differ(current, value):
                variable.write(value)


def _reproduces(expected: list[Tensor], rerun: Rerun, around_unit: AroundUnit) -> bool:
    with MayFail("The model fails when its changes of Python state are hidden, so cuts are barred"):
        return _close(expected, rerun(around_unit))
    return False


def _close(a: list[Tensor], b: list[Tensor]) -> bool:
    def close(x: Tensor, y: Tensor) -> bool:
        slack = 0.0 if x.is_cpu else 1e-5  # some GPU kernels are not deterministic
        return x.shape == y.shape and torch.allclose(x.to_dense(), y.to_dense(), slack, slack, equal_nan=True)

    return len(a) == len(b) and all(map(close, a, b))


def _labels(changes: list[_Change]) -> str:
    return listing(dict.fromkeys(change.variable.label for change in changes), 3)
