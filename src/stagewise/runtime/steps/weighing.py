"""Make the work for one pass: each microbatch's weight, and the totals that its loss needs of all the others."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

from stagewise.batch.readings import UNCUT
from stagewise.batch.rows import Rows, joined
from stagewise.runtime.engine.step import Goal, StepInputs
from stagewise.runtime.losses import objective as stated
from stagewise.runtime.losses.counts import predict
from stagewise.runtime.losses.joining import Join, JoinObjective
from stagewise.runtime.losses.objective import Objective, Unprobed, shares
from stagewise.runtime.losses.sums import Amounts, Miscounted, Sums, SumsObjective
from stagewise.runtime.rank import RankState
from stagewise.runtime.steps import passes
from stagewise.runtime.steps.intake import LocalBatch

T = TypeVar("T")


class Weighing:
    def __init__(self, rank: RankState) -> None:
        self._rank = rank
        self._mispredicted: object = None
        """The loss whose formulas were wrong for the latest batch, so that a forward had better count for the next."""

    def corrected(self, local_batch: LocalBatch, step_inputs: StepInputs, miscounted: Miscounted) -> StepInputs:
        """Return the inputs for another try, with the totals that a pass has found in place of the assumed ones."""
        recipe = self._mispredicted = local_batch.decision.method
        objective = step_inputs.objective
        assert isinstance(recipe, Sums) and isinstance(objective, SumsObjective)
        # What the pass has not watched was as it had assumed.
        amounts = [old | new for old, new in zip(objective.assumed or (), miscounted.args[0], strict=True)]
        return self._with_totals(step_inputs, recipe, objective.rows, amounts)

    def step_inputs(self, local_batch: LocalBatch, goal: Goal, pauses: bool = False) -> StepInputs | passes.Replan:
        rank, method, microbatches = self._rank, local_batch.decision.method, local_batch.microbatches
        step_inputs = StepInputs(
            goal, microbatches, [], rank.rng_key(), local_batch.counts, rank.context.dp_rank, pauses=pauses
        )
        if (loss_weight := rank.options.loss_weight) and not pauses:
            sizes = self._of_all(lambda: stated.stated_sizes(microbatches, loss_weight), may_fail=True)
            return _weighted(step_inputs, shares(sizes), sum(sizes))
        rows = self._of_all(lambda: [microbatch.rows for microbatch in microbatches])
        step_inputs.rows = sum(rows)
        if not rank.options.survey and not pauses:
            return self._by_labels(step_inputs, rows)
        step_inputs = _weighted(step_inputs, shares(rows), sum(rows))
        if isinstance(method, Sums):
            return self._by_sums(step_inputs, method, rows)
        if local_batch.decision.failure and len(rows) > 1 and not pauses:
            return dataclasses.replace(step_inputs, objective=Unprobed(local_batch.decision.failure))
        if isinstance(method, Join) and len(rows) > 1:
            return dataclasses.replace(step_inputs, objective=self._joining(local_batch, method))
        return step_inputs

    def _by_labels(self, step_inputs: StepInputs, rows: list[int]) -> StepInputs:
        """Without a probe, take the loss for a mean over the rows, or over the labels if some of them are -100."""
        labels = self._of_all(lambda: list(map(stated.valid_labels, step_inputs.microbatches)))
        counted = [own for own in labels if own is not None]
        if len(counted) < len(rows):
            return _weighted(step_inputs, shares(rows), sum(rows))
        valid = [count for count, _ in counted]
        padded = any(count < size for count, size in counted)
        return _weighted(step_inputs, shares(valid if padded else rows), sum(valid))

    def _by_sums(self, step_inputs: StepInputs, recipe: Sums, rows: list[int]) -> StepInputs | passes.Replan:
        counting, predicted = SumsObjective(recipe, rows, None), None
        if recipe.is_predictable():
            found = self._of_all(lambda: predict(recipe.formulas, step_inputs.microbatches) or [])
            predicted = found if len(found) == len(rows) else None
        if predicted is not None and recipe is not self._mispredicted:
            # After a change, the loss may have other constants than the formulas, such as an `ignore_index`.
            return self._with_totals(step_inputs, recipe, rows, predicted, trusted=not self._rank.following.has_changed)
        if len(rows) == 1 or (
            self._rank.options.asynchronous and not recipe.linear and step_inputs.goal == "gradients"
        ):
            return step_inputs
        counted = passes.rehearse(self._rank, dataclasses.replace(step_inputs, objective=counting))
        if isinstance(counted, Miscounted):
            step_inputs = self._with_totals(step_inputs, recipe, rows, counted.args[0])
        elif not isinstance(counted, passes.Outcome):
            return counted
        if (
            predicted is not None
            and self._with_totals(step_inputs, recipe, rows, predicted).all_weights == step_inputs.all_weights
        ):
            self._mispredicted = None
        return step_inputs

    def _with_totals(
        self, step_inputs: StepInputs, recipe: Sums, rows: list[int], amounts: list[Amounts], trusted: bool = False
    ) -> StepInputs:
        objective = SumsObjective(recipe, rows, amounts)
        if trusted:
            objective.spare_lookalikes()
        if self._rank.options.compile and recipe.units:
            objective.leave_units_unwatched()
        return dataclasses.replace(_weighted(step_inputs, objective.weights, objective.size), objective=objective)

    def _joining(self, local_batch: LocalBatch, join: Join) -> Objective:
        rank, root, reading = self._rank, self._rank.model.front.root, local_batch.decision.reading
        whole = None
        if not (rank.options.own_shares and rank.context.dp_size > 1):
            parts = Rows(local_batch.given, UNCUT, root).cut(1)
            whole = parts[0] if len(parts) == 1 else None
        return JoinObjective(join, whole, lambda microbatches: joined(microbatches, reading, root))

    def _of_all(self, own: Callable[[], list[T]], may_fail: bool = False) -> list[T]:
        """Return something for each microbatch of all replicas, given a function that finds it for this one's."""
        context = self._rank.context
        if context.dp_size == 1 and not may_fail:
            return own()
        found = context.all_gather("weighing microbatches", own)
        return [item for replica in range(context.dp_size) for item in found[context.global_rank_of(0, replica, 0)]]


def _weighted(step_inputs: StepInputs, weights: list[float], size: float) -> StepInputs:
    own = weights[step_inputs.first : step_inputs.first + len(step_inputs.microbatches)]
    return dataclasses.replace(step_inputs, weights=own, all_weights=weights, size=size)
