"""Take a call's batch through probing and planning to a pass that gives the whole batch's result."""

import functools
from collections.abc import Callable, Hashable
from typing import TypeVar

from stagewise.batch.arguments import Batch
from stagewise.runtime.autoplan.planning import Planning
from stagewise.runtime.calls.decisions import Decisions, Need
from stagewise.runtime.engine.step import StepInputs
from stagewise.runtime.losses.joining import Unjoinable, UsesMore
from stagewise.runtime.losses.sums import OtherPath
from stagewise.runtime.probing.probe import Decision
from stagewise.runtime.rank import RankState
from stagewise.runtime.steps.intake import LocalBatch
from stagewise.runtime.steps.weighing import Weighing

T = TypeVar("T")


class Calls:
    def __init__(self, part: RankState) -> None:
        self._part, self._decisions = part, Decisions(part)
        self.planning, self.weighing = Planning(part), Weighing(part)

    def local_batch(self, need: Need, batch: Batch, passing: dict[Hashable, Decision] | None = None) -> LocalBatch:
        """Return this replica's microbatches, once the batch has been probed and planned with if it needs to be."""
        passing = {} if passing is None else passing
        local_batch, count = self._decisions.take(need, batch, passing), self._part.microbatches
        self.planning.prepare(local_batch, need.goal, need.example)
        if count != self._part.microbatches:  # planning has just chosen it
            local_batch = self._decisions.take(need, batch, passing)
        if need.goal == "gradients" and need.purpose == "loss":
            self.planning.explain(local_batch.decision)
        return local_batch

    def run(self, need: Need, batch: Batch, attempt: Callable[[LocalBatch, StepInputs], T]) -> T:
        """Call `attempt`, which runs a pass, until the batch goes through the loss as was expected.

        A pass that does not is undone, as a failed one is. That takes a batch unlike all before it, and so is rare.
        """
        passing: dict[Hashable, Decision] = {}
        tried: list[Decision] = []
        while True:
            local_batch = self.local_batch(need, batch, passing)
            try:
                run = functools.partial(attempt, local_batch)
                return self.weighing.run(local_batch, need.goal, run, pauses=need.purpose == "pause")
            except (OtherPath, UsesMore, Unjoinable) as surprise:
                tried.append(local_batch.decision)
                self._decisions.revise(need, local_batch, surprise, tried, passing)
