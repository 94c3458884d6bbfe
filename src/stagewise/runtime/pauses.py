"""A rank's side of a step that pauses between its forwards and its backwards."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from stagewise.errors import ConfigError
from stagewise.plan.program import Program
from stagewise.runtime import passes
from stagewise.runtime.part import Part
from stagewise.runtime.tracing.samples import Layout
from stagewise.runtime.work import Work
from stagewise.values.parcel import Parcel


class Output(NamedTuple):
    """One microbatch's."""

    replica: int
    rows: int
    parcel: Parcel
    """Its note begins with which of the tensors need gradients."""
    layouts: tuple[Layout | None, ...]


class Pauses:
    def __init__(self, part: Part) -> None:
        self._part = part
        self._open: dict[int, tuple[passes.Pass, list[Any], int, Program]] = {}

    def forward(self, key: int, work: Work, layouts: tuple[Layout | None, ...], dropped: Iterable[int]) -> list[Output]:
        part, work = self._part, passes.lasting(self._part, work)
        for old in dropped:
            self._open.pop(old, None)

        def attempt() -> dict[tuple[int, int], Parcel]:
            own, (forwards, backwards) = passes.Pass(part, work), part.halves(work.count)
            found = own.run(forwards, backward=False).handed
            self._open[key] = own, part.pieces, part.changes, backwards
            return found

        found = passes.supplying(part, attempt)
        made = [Output(work.replica, work.microbatches[key[1]].rows, found.pop(key), layouts) for key in sorted(found)]
        return [] if part.team.slice else made

    def backward(self, key: int, answers: dict[int, list[Parcel]]) -> passes.Outcome:
        """`answers` are the gradients of the outputs, by replica."""
        part = self._part
        keys = part.team.everyone("backward", lambda: {"step": f"number {key}"})
        part.team.same("whose backward this is", keys, "Call the open steps' backward in the same order.")
        own, pieces, changes, program = self._open.pop(key)

        def check() -> None:
            if pieces is not part.pieces or changes != part.changes:
                what = "an update, a load or on_ranks" if pieces is part.pieces else "planning"
                raise ConfigError(f"Since this step's forward, {what} may have changed the weights. Call it again.")
            part.set_mode(True)  # for recomputation

        part.team.share("backward", check)
        for microbatch, answer in enumerate(answers.get(part.team.replica, ())):
            own.work.answers[len(part.plan.stages) - 1, microbatch] = answer
        own.findings.records.clear()  # they have been checked
        own.attributes.renew()
        return own.run(program, backward=True)
