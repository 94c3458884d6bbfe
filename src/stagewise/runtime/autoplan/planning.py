"""Plan with a real batch. Rank 0 surveys the model and chooses a plan, while the other workers lend it weights."""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from stagewise.batch.arguments import Batch
from stagewise.batch.rows import Rows
from stagewise.errors import PipelineError, RankError
from stagewise.model.scope import LOSS_FN
from stagewise.options import Options
from stagewise.parallel.context import rank_error
from stagewise.plan.costs.scaling import microbatch_counts, scaled
from stagewise.plan.given import followed, obstacles
from stagewise.plan.plan import Plan
from stagewise.plan.planner.choose import best_plan, best_plan_for_whole_loss
from stagewise.plan.units import Unit
from stagewise.runtime.autoplan import tensor_parallel_trial
from stagewise.runtime.autoplan.startup import unmeasured_plan
from stagewise.runtime.compiling import compiles
from stagewise.runtime.engine.step import Goal
from stagewise.runtime.losses.joining import Join
from stagewise.runtime.losses.sums import Sums
from stagewise.runtime.probing.join_trial import sizes_to_try
from stagewise.runtime.probing.probe import Decision
from stagewise.runtime.rank import RankState
from stagewise.runtime.steps.example import check_arguments
from stagewise.runtime.steps.intake import LocalBatch, from_replica
from stagewise.runtime.surveying import calibration
from stagewise.runtime.surveying.costs import Costs
from stagewise.runtime.surveying.failures import MayFail
from stagewise.runtime.surveying.hidden_state import HiddenState
from stagewise.runtime.surveying.remote_weights import Borrow, RemoteWeights, run_on_rank_zero, throwaway_copy
from stagewise.runtime.surveying.survey import AroundUnit, Survey, SurveyResult
from stagewise.values.nested import tensors_in

logger = logging.getLogger(__name__)

_SURVEY_LEVELS = {"output": 1, "loss": 2, "example": 3, "gradients": 4}
"""How much of the model a survey sees, by the call's goal. An `example=` is measured, but may lack the loss."""

_JOIN_COPIES = 4
"""A loss on the whole batch is assumed to keep its inputs four times: as parts, joined, and two gradients."""


class Planning:
    """Replaces the rank's plan as batches show more of the model. All workers call its methods together."""

    def __init__(self, rank: RankState) -> None:
        self._rank = rank
        self._survey_level = 0
        """The level of the survey that the current plan comes from, or 0 if there has been none."""
        self._signatures: set[tuple[Any, ...]] = set()
        """The signatures of the batches whose loss has been surveyed."""
        self._explained: Decision | None = None
        self._explanation: list[str] = []
        """The plan's remarks about the decision `_explained`."""

    @property
    def begun(self) -> bool:
        """Whether any batch has been planned with."""
        return self._survey_level > 0

    def prepare(self, local_batch: LocalBatch, goal: Goal, example: bool = False) -> None:
        """Survey the model and plan anew if this call asks more of the model than any call before.

        A batch with new arguments for the loss is surveyed too, but only to check the model. An `example` may lack the
        arguments that the loss takes.
        """
        rank = self._rank
        if goal == "gradients" and rank.following.take_need_to_plan():  # more weights need gradients and state now
            self._survey_level = min(self._survey_level, _SURVEY_LEVELS["loss"])
        deeper = _SURVEY_LEVELS["example" if example else goal] > self._survey_level
        with_loss = goal != "output" and not example
        new_loss = with_loss and local_batch.signature not in self._signatures
        if not (rank.options.survey and (deeper or new_loss)):
            return
        with rank.context.activity.long_timeout():
            donor = next(dp_rank for dp_rank, count in enumerate(local_batch.counts) if count)
            batch, microbatches = from_replica(rank, donor, (local_batch.given, local_batch.microbatches))
            sample = local_batch._replace(given=batch, microbatches=microbatches)
            result, plan = self._survey_and_plan(sample, goal, with_loss, deeper)
            if plan:
                schedule = plan.schedule if isinstance(plan.schedule, str) else "the user's schedule"
                logger.info(
                    "New plan: %s, %d microbatches, split=%s. %s", schedule, plan.microbatches, plan.split, plan.reason
                )
                rank.adopt(plan, result.seeds_python_rng)
                self._explained, self._explanation = None, []
                if rank.context.tp_size > 1:
                    tensor_parallel_trial.run(rank, _largest(microbatches) if microbatches else None)
                self._survey_level = _SURVEY_LEVELS["example" if example and not result.has_loss else goal]
            if result.has_loss:
                self._signatures.add(local_batch.signature)

    def explain(self, decision: Decision) -> None:
        """Make the plan's remarks say how training batches are cut, and how their loss is put together."""
        rank = self._rank
        if not rank.options.survey or self._explained is decision:
            return
        sentences = [str(decision.reading)]
        if why := decision.uncut_because(rank.options):
            sentences = [f"The batch runs as one microbatch: {why.partition('. ')[0]}."]
        elif isinstance(decision.method, Sums):
            sentences.append(str(decision.method))
            if rank.options.compile and decision.method.units:
                sentences.append("Its units sum over rows for the loss. Unless all are plain means, they run eagerly.")
        elif isinstance(decision.method, Join):
            how = "The ranks hold all activations until then."
            if not rank.plan.holds_activations:
                how = "A first forward without a graph feeds it, and a second forward is for the backward."
            sentences.append(f"The loss runs once, on the whole batch, because {decision.method.why}. {how}")
        sentences = [sentence for sentence in sentences if sentence]
        rank.partition.explain(sentences, outdated=self._explanation)
        self._explained, self._explanation = decision, sentences

    def _survey_and_plan(
        self, local_batch: LocalBatch, goal: Goal, with_loss: bool, deeper: bool
    ) -> tuple[SurveyResult, Plan | None]:
        """Return rank 0's survey, without its units, and a new plan if the survey is `deeper` than those before.

        Costs are measured only for training, and only if neither the user nor the example has given a plan.
        """
        model, options = self._rank.model, self._rank.options
        decision, microbatches = local_batch.decision, local_batch.microbatches
        join = decision.method if isinstance(decision.method, Join) and sum(local_batch.counts) > 1 else None
        machine = None
        if deeper and goal == "gradients" and not (options.plan or self._survey_level == _SURVEY_LEVELS["example"]):
            largest = max(map(Tensor.numel, model.tensors.parameters.values()), default=0)
            held = self._rank.held_bytes()
            machine = calibration.machine(model.context, options.limits(), largest, model.front.has_outer_code, held)
        if options.microbatches == "auto" and machine and (decision.uncut_because(options) or decision.group > 1):
            options = dataclasses.replace(options, microbatches=len(microbatches))  # the probe has left no choice

        def lead(borrow: Borrow) -> tuple[SurveyResult, Plan | None]:
            rows = Rows(local_batch.given, decision.reading, model.front.root)

            def survey(sample: Batch, count: int) -> SurveyResult:
                once = functools.partial(self._survey, borrow, goal, with_loss, count if machine else None)
                return self._for_join(once, sample, rows, join) if join else once(sample)

            plan: Plan | None
            if machine:
                result, units_by_count = survey_for_each_count(survey, rows, microbatches, options)
                trained = [parameter for parameter in model.tensors.parameters.values() if parameter.requires_grad]
                frugal = options.from_files or model.context.device.type != "cpu"
                update = calibration.update(options.optimizer, trained, frugal, options.precision)
                update = calibration.with_average(update, options, trained)
                planner = best_plan_for_whole_loss if join else best_plan
                whole_owners = bool(model.param_placement.shard) and not model.param_placement.divides
                measured = dataclasses.replace(machine, update=update, whole_owners=whole_owners)
                if machine.host_link:
                    measured = dataclasses.replace(measured, host_update=calibration.host_update(options, trained))
                # A step function may keep state from batch to batch, which one rank must then see in order.
                request = dataclasses.replace(model.options.request(), spreads=not local_batch.given.has_step)
                plan = planner(units_by_count, request, measured)
            else:
                result = survey(_largest(microbatches), len(microbatches))
                plan = self._plan_without_costs(result.units, goal) if deeper else None
            return result._replace(units=[]), dataclasses.replace(plan, remarks=()) if plan else None

        return run_on_rank_zero(model, "planning", lead)

    def _for_join(self, survey: Callable[[Batch], SurveyResult], sample: Batch, rows: Rows, join: Join) -> SurveyResult:
        """Survey a model whose loss needs the whole batch, and add the loss's memory and weights to the last unit."""
        # A loss that pairs or groups its rows may fail on those of a microbatch. Then try again with more rows.
        larger_sizes = [] if rows.is_precut else sizes_to_try(rows.count, sample.rows + 1)
        for size in larger_sizes:
            with MayFail(f"The survey fails on {sample.rows} rows, so it tries {size}", RankError):
                result = survey(sample)
                break
            sample = rows.take(range(size))
        else:
            result = survey(sample)
        *units, last = result.units
        scratch = max(last.footprint.scratch, _JOIN_COPIES * join.row_bytes * rows.count)
        tensors = last.tensors | self._rank.model.whole_sizes(join.weights)
        last = dataclasses.replace(
            last, tensors=tensors, footprint=last.footprint._replace(scratch=scratch), stateful=True
        )
        return result._replace(units=[*units, last])

    def _survey(
        self, borrow: Borrow, goal: Goal, with_loss: bool, microbatches: int | None, sample: Batch
    ) -> SurveyResult:
        """Survey a new copy of the model on rank 0. Given a step's number of `microbatches`, measure its costs too."""
        logger.info("Surveying the model on %d rows: goal=%s, measuring=%s.", sample.rows, goal, bool(microbatches))
        model = self._rank.model
        front, options = throwaway_copy(model)
        check_arguments(front, sample, with_loss and options.loss_fn is not None)
        rng_key = self._rank.rng_key()

        def rerun(around_unit: AroundUnit) -> list[Tensor]:
            new_weights = RemoteWeights(front.root, borrow, rng_key.device)
            repeat = Survey(front, options, rng_key, new_weights, around_unit=around_unit)
            repeat.run(sample, goal, with_loss)
            return repeat.results

        remote_weights = RemoteWeights(front.root, borrow, rng_key.device)
        remote_weights.tensors.rewritten = model.tensors.rewritten  # so that a rehearsal's writes are undone
        # Costs need to be precise only if they decide the split.
        costs = (
            Costs(front.root, remote_weights, microbatches, options.expert_parallel, options.split == "auto")
            if microbatches
            else None
        )
        hidden_state = HiddenState(front, options.loss_fn)
        survey = Survey(front, options, rng_key, remote_weights, costs, hidden_state.recording, hidden_state.restoring)
        try:
            result = survey.run(sample, goal, with_loss)
        except PipelineError:
            raise
        except Exception as error:
            raise self._rank_error(error, survey.unit) from error
        written = remote_weights.written.intersection(model.tensors.parameters)
        model.tensors.rewritten.update(written - model.constrained)
        units = [_without_split_backward(u) if compiles(front.layer(u.name), options) else u for u in result.units]
        return result._replace(units=front.link(hidden_state.bar_cuts(units, survey.results, rerun)))

    def _plan_without_costs(self, units: list[Unit], goal: Goal) -> Plan:
        """Return the user's plan, or the example's if it suits the units, or else a new plan that needs no costs."""
        options, current = self._rank.options, self._rank.partition.chosen
        same_units = [unit.name for unit in units] == [unit.name for unit in current.units]
        if options.plan:
            return followed(current, units) if same_units or goal == "gradients" else current
        if same_units and self._survey_level == _SURVEY_LEVELS["example"] and not obstacles(current, units):
            return followed(current, units)
        return unmeasured_plan(units, options, "uniform" if self._rank.model.built_lazily else "parameters")

    def _rank_error(self, error: Exception, unit: str) -> RankError:
        """Wrap the model's exception in an error that names the unit's rank, as a failure in a later step would."""
        plan = self._rank.plan
        pp_rank = plan.placement[-1] if unit == LOSS_FN else plan.unit_ranks.get(unit, 0)
        where = f"unit {unit}" if unit in plan.unit_ranks else unit or "the model"
        return rank_error(
            self._rank.context.global_rank_of(pp_rank, 0, 0),
            f"{where}, during planning's pass over the model on rank 0",
            error,
        )


def survey_for_each_count(
    survey: Callable[[Batch, int], SurveyResult], batch: Rows, microbatches: list[Batch], options: Options
) -> tuple[SurveyResult, dict[int, list[Unit]]]:
    """Return a survey's result, and the units with their costs for each number of microbatches that may be chosen.

    `survey` takes a microbatch and the number of microbatches in a step. For `microbatches="auto"` it is called for two
    sizes, and the costs for all others are scaled from those.
    """
    rows = sum(microbatch.rows for microbatch in microbatches)
    if options.microbatches != "auto" or batch.is_precut or rows == 1:
        result = survey(_largest(microbatches), len(microbatches))
        return result, {len(microbatches): result.units}
    replicas = 1 if options.batch_per_replica else options.replicas
    fine_cut = batch.cut_for(0, replicas, 8 * options.ranks)
    coarse_cut = batch.cut_for(0, replicas, max(1, len(fine_cut) // 4))
    small, large = _largest(fine_cut), _largest(coarse_cut)
    result = survey(small, len(fine_cut))
    measured = (small.rows, result.units), (large.rows, survey(large, len(coarse_cut)).units)
    return result, {
        count: scaled(*measured, math.ceil(rows / count)) for count in microbatch_counts(options.ranks, rows)
    }


def _without_split_backward(unit: Unit) -> Unit:
    """Return the unit as it is when it computes its weight gradients in `B`, as a compiled one does."""
    cost = unit.cost._replace(B=unit.cost.BW, W=0.0) if unit.cost else None
    return dataclasses.replace(unit, cost=cost, footprint=unit.footprint._replace(deferred=0, waiting=0))


def _largest(microbatches: list[Batch]) -> Batch:
    """Return the microbatch with the most tensors, such as one that has images. Rows break a tie."""
    return max(microbatches, key=lambda microbatch: (len(tensors_in(microbatch[:3])), microbatch.rows))
