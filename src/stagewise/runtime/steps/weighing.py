"""Make the `StepInputs` of a pass: each microbatch's weight, and the objective that makes the losses add up.

The plain mean of the microbatches' losses is not the whole batch's loss if they differ in rows or in valid labels.
The weights come from the user's `loss_weight` if there is one, and otherwise from the probe's decision.
"""

import dataclasses
import functools
import logging
import operator
from collections.abc import Callable
from typing import Any

from stagewise.batch.joining import joined
from stagewise.errors import ConfigError
from stagewise.runtime.engine.step import Goal, StepInputs
from stagewise.runtime.losses.counts import predict
from stagewise.runtime.losses.joining import Join, JoinObjective
from stagewise.runtime.losses.objective import Unprobed, loss_weight_sizes, shares, valid_labels
from stagewise.runtime.losses.sums import Amounts, Miscounted, Sums, SumsObjective
from stagewise.runtime.rank import RankState
from stagewise.runtime.steps import passes
from stagewise.runtime.steps.intake import LocalBatch, in_one_piece

logger = logging.getLogger(__name__)


class Weighing:
    """Weighs the microbatches of each batch. All workers call its methods together.

    A *recipe* is a `Sums`: the probe's description of a loss that is a function of sums over rows. *Amounts* are one
    microbatch's sums and counts, such as its number of valid labels, and *totals* are their sums over the whole batch.
    Lists called `rows` and `amounts` have an entry for every microbatch of every replica.
    """

    def __init__(self, rank: RankState) -> None:
        self._rank = rank
        self._mispredicted: Sums | None = None
        """The recipe whose formulas have predicted wrong totals. Until they are right, an extra forward finds those."""

    def step_inputs(self, local_batch: LocalBatch, goal: Goal, pauses: bool = False) -> StepInputs | passes.Replan:
        """Return the inputs of a pass. If the loss needs an extra forward to count, that may end in a `Replan`."""
        rank, decision, microbatches = self._rank, local_batch.decision, local_batch.microbatches
        step_inputs = StepInputs(
            goal, microbatches, [], rank.rng_key(), local_batch.counts, rank.context.dp_rank, pauses=pauses
        )
        loss_weight = rank.options.loss_weight
        if loss_weight and not pauses:
            sizes = self._over_replicas(lambda: loss_weight_sizes(microbatches, loss_weight), may_fail=True)
            return _weighted(step_inputs, shares(sizes), sum(sizes))
        rows = local_batch.rows
        step_inputs.rows = sum(rows)
        step_inputs = _weighted(step_inputs, shares(rows), sum(rows))
        if not rank.options.survey and not pauses:
            return self._by_labels(step_inputs, rows)
        if isinstance(decision.method, Sums):
            return self._by_sums(step_inputs, decision.method, rows)
        if decision.failure and len(rows) > 1 and not pauses:
            step_inputs.objective = Unprobed(decision.failure)
        elif isinstance(decision.method, Join) and len(rows) > 1:
            rejoin = functools.partial(joined, reading=decision.reading, model=rank.model.front.root)
            step_inputs.objective = JoinObjective(decision.method, in_one_piece(rank, local_batch), rejoin)
        return step_inputs

    def corrected(self, local_batch: LocalBatch, step_inputs: StepInputs, miscounted: Miscounted) -> StepInputs:
        """Return the inputs for another try, with the totals that a pass has found in place of the assumed ones."""
        recipe, objective = local_batch.decision.method, step_inputs.objective
        assert isinstance(recipe, Sums) and isinstance(objective, SumsObjective)
        self._mispredicted = recipe
        # The pass reports only the amounts that it has watched. The others stay as they were assumed.
        amounts = [assumed | real for assumed, real in zip(objective.assumed or (), miscounted.args[0], strict=True)]
        return self._with_totals(step_inputs, recipe, objective.rows, amounts)

    def _by_labels(self, step_inputs: StepInputs, rows: list[int]) -> StepInputs:
        """Without a probe, take the loss for a mean over the rows, or over the labels if some of them are -100."""
        labels = self._over_replicas(lambda: list(map(valid_labels, step_inputs.host_microbatches)))
        if None in labels:
            return step_inputs
        valid = [count for count, _ in labels]
        is_padded = any(count < size for count, size in labels)
        if not is_padded and any(valid) and shares(valid) != shares(rows):
            raise ConfigError(
                "The microbatches' rows have different numbers of labels, and with survey=False it is unknown whether "
                "the loss is a mean over rows or over labels. Give loss_weight=len or loss_weight=torch.numel."
            )
        return _weighted(step_inputs, shares(valid if is_padded else rows), sum(valid))

    def _by_sums(self, step_inputs: StepInputs, recipe: Sums, rows: list[int]) -> StepInputs | passes.Replan:
        """Find the totals that the loss needs: from the batch by the recipe's formulas, or else by an extra forward."""
        predicted = []
        if recipe.is_predictable():
            predicted = self._over_replicas(lambda: predict(recipe.formulas, step_inputs.microbatches) or [])
        is_predicted = len(predicted) == len(rows)
        if is_predicted and recipe is not self._mispredicted:
            # After a change, the loss may have other constants than the formulas, such as an `ignore_index`.
            return self._with_totals(step_inputs, recipe, rows, predicted, trusted=not self._rank.following.has_changed)
        trains_asynchronously = self._rank.options.asynchronous and step_inputs.goal == "gradients"
        if len(rows) == 1 or (trains_asynchronously and not recipe.linear):
            return step_inputs
        logger.debug("The batch alone does not give the totals of the loss, so an extra forward finds them.")
        result = passes.rehearse(
            self._rank, dataclasses.replace(step_inputs, objective=SumsObjective(recipe, rows, None))
        )
        if isinstance(result, Miscounted):  # a pass that assumes no totals reports them in this way
            step_inputs = self._with_totals(step_inputs, recipe, rows, result.args[0])
        elif not isinstance(result, passes.Outcome):
            return result
        if (
            is_predicted
            and self._with_totals(step_inputs, recipe, rows, predicted).all_loss_weights == step_inputs.all_loss_weights
        ):
            self._mispredicted = None
        return step_inputs

    def _with_totals(
        self, step_inputs: StepInputs, recipe: Sums, rows: list[int], amounts: list[Amounts], trusted: bool = False
    ) -> StepInputs:
        """Return the inputs with an objective that assumes these amounts. If `trusted`, the pass checks fewer."""
        objective = SumsObjective(recipe, rows, amounts)
        if trusted:
            objective.spare_lookalikes()
        if self._rank.options.compile and recipe.units:
            objective.leave_units_unwatched()
        return dataclasses.replace(_weighted(step_inputs, objective.weights, objective.size), objective=objective)

    def _over_replicas(self, work: Callable[[], list[Any]], may_fail: bool = False) -> list[Any]:
        """Run `work`, which returns a value for each local microbatch, and concatenate the lists of all replicas.

        With `may_fail`, the workers meet even if there is one replica, so that a failure reaches them all.
        """
        context = self._rank.context
        if context.dp_size == 1 and not may_fail:
            return work()

        def of_first_rank() -> list[Any]:
            values = work()
            return [] if context.pp_rank or context.tp_rank else values

        return context.all_reduce("weighing microbatches", of_first_rank, operator.add)


def _weighted(step_inputs: StepInputs, all_loss_weights: list[float], size: float) -> StepInputs:
    """Return the inputs with the weights of all replicas' microbatches, and with this replica's part of them."""
    weights = all_loss_weights[step_inputs.first : step_inputs.first + len(step_inputs.microbatches)]
    return dataclasses.replace(step_inputs, loss_weights=weights, all_loss_weights=all_loss_weights, size=size)
