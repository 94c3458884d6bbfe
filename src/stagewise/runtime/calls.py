"""Take a call's batch through probing and planning to a pass that gives the whole batch's result."""

import functools
from collections.abc import Callable, Hashable
from typing import TypeVar

from stagewise.batch.arguments import Batch
from stagewise.runtime.decisions import Decisions, Need
from stagewise.runtime.intake import Portion
from stagewise.runtime.losses.joining import Unjoinable, UsesMore
from stagewise.runtime.losses.sums import OtherPath
from stagewise.runtime.losses.weighing import Weighing
from stagewise.runtime.part import Part
from stagewise.runtime.planning import Planning
from stagewise.runtime.probing.probe import Decision
from stagewise.runtime.work import Work

T = TypeVar("T")


class Calls:
    def __init__(self, part: Part) -> None:
        self._part, self._decisions = part, Decisions(part)
        self.planning, self.weighing = Planning(part), Weighing(part)

    def portion(self, need: Need, batch: Batch, passing: dict[Hashable, Decision] | None = None) -> Portion:
        """Return this replica's microbatches, once the batch has been probed and planned with if it needs to be."""
        passing = {} if passing is None else passing
        portion, count = self._decisions.take(need, batch, passing), self._part.microbatches
        self.planning.prepare(portion, need.goal, need.example)
        if count != self._part.microbatches:  # planning has just chosen it
            portion = self._decisions.take(need, batch, passing)
        if need.goal == "gradients" and need.purpose == "loss":
            self.planning.explain(portion.decision)
        return portion

    def run(self, need: Need, batch: Batch, attempt: Callable[[Portion, Work], T]) -> T:
        """Call `attempt`, which runs a pass, until the batch goes through the loss as was expected.

        A pass that does not is undone, as a failed one is. That takes a batch unlike all before it, and so is rare.
        """
        passing: dict[Hashable, Decision] = {}
        tried: list[Decision] = []
        while True:
            portion = self.portion(need, batch, passing)
            try:
                run = functools.partial(attempt, portion)
                return self.weighing.run(portion, need.goal, run, pauses=need.purpose == "pause")
            except (OtherPath, UsesMore, Unjoinable) as surprise:
                tried.append(portion.decision)
                self._decisions.revise(need, portion, surprise, tried, passing)
