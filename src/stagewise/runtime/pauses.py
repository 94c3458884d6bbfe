"""A rank's side of a step that pauses between its forwards and its backwards."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

from stagewise.errors import ConfigError
from stagewise.plan.plan import Plan
from stagewise.plan.program import Program, Receive, Send
from stagewise.runtime import passes
from stagewise.runtime.part import Part
from stagewise.runtime.work import Work
from stagewise.values.parcel import Parcel


class Output(NamedTuple):
    """One microbatch's."""

    replica: int
    rows: int
    parcel: Parcel
    """Its note begins with which of the tensors need gradients."""


class Pauses:
    def __init__(self, part: Part) -> None:
        self._part = part
        self._open: dict[int, tuple[passes.Pass, list[Any], int, Program]] = {}
        self._halves = functools.lru_cache(8)(self._split)
        self._pieces: list[Any] = []

    def forward(self, key: int, work: Work, dropped: Iterable[int]) -> list[Output]:
        part, work = self._part, passes.lasting(self._part, work)
        for old in dropped:
            self._open.pop(old, None)

        def attempt() -> dict[int, Any]:
            if self._pieces is not part.pieces:  # the plan has changed
                self._pieces = part.pieces
                self._halves.cache_clear()
            own, (forwards, backwards) = (
                passes.Pass(part, dataclasses.replace(work, answers={})),
                self._halves(work.count),
            )
            found = own.run(forwards, backward=False).outputs
            self._open[key] = own, part.pieces, part.changes, backwards
            return found

        found = passes.supplying(part, attempt)
        made = [Output(work.replica, work.microbatches[i].rows, found.pop(i)) for i in sorted(found)]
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
        assert own.work.answers is not None
        own.work.answers.update(enumerate(answers.get(part.team.replica, ())))
        own.attributes.renew()
        return own.run(program, backward=True)

    def _split(self, microbatches: int) -> tuple[Program, Program]:
        """No forward waits for a backward, so each half keeps the order that needs no buffering."""
        plan: Plan = dataclasses.replace(self._part.plan, schedule="gpipe", tuned=None)
        halves: tuple[Program, Program] = [], []
        for step in plan.programs(microbatches)[self._part.team.rank]:
            forward = step.transfer[0] < step.transfer[1] if isinstance(step, Send | Receive) else step.action[0] == "F"
            halves[not forward].append(step)
        return halves
