"""Make the work for one pass: each microbatch's weight, and the totals that its loss needs of all the others."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

from stagewise.batch.readings import UNCUT
from stagewise.batch.rows import Rows, joined
from stagewise.runtime import passes
from stagewise.runtime.intake import Portion
from stagewise.runtime.losses import objective as stated
from stagewise.runtime.losses.counts import predict
from stagewise.runtime.losses.joining import Join, JoinObjective
from stagewise.runtime.losses.objective import Objective, Unprobed, shares
from stagewise.runtime.losses.sums import Amounts, Miscounted, OtherPath, Sums, SumsObjective
from stagewise.runtime.part import Part
from stagewise.runtime.work import Goal, Work

T = TypeVar("T")

_ROUNDS = 4
"""How often a pass is done with the totals that the one before has found. A sum within a sum takes one more."""


class Weighing:
    def __init__(self, part: Part) -> None:
        self._part = part
        self._mispredicted: object = None
        """The loss whose formulas were wrong for the latest batch, so that a forward had better count for the next."""

    def run(self, portion: Portion, goal: Goal, attempt: Callable[[Work], T], pauses: bool = False) -> T:
        """Call `attempt`, again if need be, until the pass that it runs has used the right totals."""
        work = self.work(portion, goal, pauses)
        for _ in range(_ROUNDS):
            try:
                return attempt(work)
            except Miscounted as found:
                recipe = self._mispredicted = portion.decision.method
                assert isinstance(recipe, Sums) and isinstance(work.objective, SumsObjective)
                # What the pass has not watched was as it had assumed.
                amounts = [old | new for old, new in zip(work.objective.assumed or (), found.args[0], strict=True)]
                work = self._with_totals(work, recipe, work.objective.rows, amounts)
        raise OtherPath(0)

    def work(self, portion: Portion, goal: Goal, pauses: bool = False) -> Work:
        part, method, microbatches = self._part, portion.decision.method, portion.microbatches
        work = Work(goal, microbatches, [], part.draws(), portion.counts, part.team.replica, pauses=pauses)
        if (loss_weight := part.options.loss_weight) and not pauses:
            sizes = self._of_all(lambda: stated.stated_sizes(microbatches, loss_weight), may_fail=True)
            return _weighted(work, shares(sizes), sum(sizes))
        rows = self._of_all(lambda: [microbatch.rows for microbatch in microbatches])
        work.rows = sum(rows)
        if not part.options.survey and not pauses:
            return self._by_labels(work, rows)
        work = _weighted(work, shares(rows), sum(rows))
        if isinstance(method, Sums):
            return self._by_sums(work, method, rows)
        if portion.decision.failure and len(rows) > 1 and not pauses:
            return dataclasses.replace(work, objective=Unprobed(portion.decision.failure))
        if isinstance(method, Join) and len(rows) > 1:
            return dataclasses.replace(work, objective=self._joining(portion, method))
        return work

    def _by_labels(self, work: Work, rows: list[int]) -> Work:
        """Without a probe, take the loss for a mean over the rows, or over the labels if some of them are -100."""
        labels = self._of_all(lambda: list(map(stated.valid_labels, work.microbatches)))
        counted = [own for own in labels if own is not None]
        if len(counted) < len(rows):
            return _weighted(work, shares(rows), sum(rows))
        valid = [count for count, _ in counted]
        padded = any(count < size for count, size in counted)
        return _weighted(work, shares(valid if padded else rows), sum(valid))

    def _by_sums(self, work: Work, recipe: Sums, rows: list[int]) -> Work:
        counting, predicted = SumsObjective(recipe, rows, None), None
        if recipe.is_predictable():
            found = self._of_all(lambda: predict(recipe.formulas, work.microbatches) or [])
            predicted = found if len(found) == len(rows) else None
        if predicted is not None and recipe is not self._mispredicted:
            # After a change, the loss may have other constants than the formulas, such as an `ignore_index`.
            return self._with_totals(work, recipe, rows, predicted, trusted=not self._part.following.has_changed)
        if len(rows) == 1 or (self._part.options.asynchronous and not recipe.linear and work.goal == "gradients"):
            return work
        try:
            passes.rehearse(self._part, dataclasses.replace(work, objective=counting))
        except Miscounted as counted:
            work = self._with_totals(work, recipe, rows, counted.args[0])
        if predicted is not None and self._with_totals(work, recipe, rows, predicted).all_weights == work.all_weights:
            self._mispredicted = None
        return work

    def _with_totals(
        self, work: Work, recipe: Sums, rows: list[int], amounts: list[Amounts], trusted: bool = False
    ) -> Work:
        objective = SumsObjective(recipe, rows, amounts)
        if trusted:
            objective.spare_lookalikes()
        if self._part.options.compile and recipe.units:
            objective.leave_units_unwatched()
        return dataclasses.replace(_weighted(work, objective.weights, objective.size), objective=objective)

    def _joining(self, portion: Portion, join: Join) -> Objective:
        part, root, reading = self._part, self._part.front.root, portion.decision.reading
        whole = None
        if not (part.options.own_shares and part.team.replicas > 1):
            parts = Rows(portion.given, UNCUT, root).cut(1)
            whole = parts[0] if len(parts) == 1 else None
        return JoinObjective(join, whole, lambda microbatches: joined(microbatches, reading, root))

    def _of_all(self, own: Callable[[], list[T]], may_fail: bool = False) -> list[T]:
        """Return something for each microbatch of all replicas, given a function that finds it for this one's."""
        team = self._part.team
        if team.replicas == 1 and not may_fail:
            return own()
        found = team.everyone("weighing microbatches", own)
        return [item for replica in range(team.replicas) for item in found[team.number(0, replica, 0)]]


def _weighted(work: Work, weights: list[float], size: float) -> Work:
    own = weights[work.first : work.first + len(work.microbatches)]
    return dataclasses.replace(work, weights=own, all_weights=weights, size=size)
