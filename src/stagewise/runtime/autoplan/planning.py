"""Plan with a real batch: rank 0 surveys the model and chooses, the others lend it weights and then follow."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from stagewise.batch.arguments import Batch
from stagewise.batch.rows import Rows
from stagewise.errors import PipelineError, RankError, RankLost
from stagewise.model.state.tensors import Tensors
from stagewise.options import Options
from stagewise.parallel.context import rank_error
from stagewise.plan.costs.scaling import counts_for, scaled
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
from stagewise.runtime.surveying.hidden_state import HiddenState
from stagewise.runtime.surveying.measure import CAREFUL, ROUGH, Effort
from stagewise.runtime.surveying.remote_weights import Borrow, RemoteWeights, on_first_rank, throwaway_copy
from stagewise.runtime.surveying.survey import Around, Facts, Survey
from stagewise.values.nested import tensors_in

_DEPTH = {"output": 1, "loss": 2, "example": 3, "gradients": 4}
"""How much of the model a survey for each purpose sees."""

_COPIES = 4
"""Of the joined results, that a loss on the whole batch is taken to need: the parts, the whole, and their gradients."""

_Timing = tuple[int, Effort]
"""For a survey that measures: the number of microbatches, and how carefully."""


class Planning:
    def __init__(self, rank: RankState) -> None:
        self._rank = rank
        self._depth = 0
        self._signatures: set[tuple[Any, ...]] = set()
        self._explained: tuple[Decision, list[str]] | None = None

    @property
    def begun(self) -> bool:
        """Whether any call has been planned with."""
        return self._depth > 0

    def prepare(self, local_batch: LocalBatch, goal: Goal, example: bool = False) -> None:
        """Survey the model if this call asks more of it than any before, or has other arguments for the loss.

        An `example` need not have what the loss takes.
        """
        rank = self._rank
        if goal == "gradients" and rank.following.take_need_to_plan():  # more weights need gradients and state
            self._depth = min(self._depth, _DEPTH["loss"])
        deeper = _DEPTH["example" if example else goal] > self._depth
        new_loss = goal != "output" and not example and local_batch.signature not in self._signatures
        if not (rank.options.survey and (deeper or new_loss)):
            return
        with rank.context.activity.unhurried():
            donor = next(replica for replica, count in enumerate(local_batch.counts) if count)
            batch, microbatches = from_replica(rank, donor, (local_batch.given, local_batch.microbatches))
            sample = local_batch._replace(given=batch, microbatches=microbatches)
            facts, plan = self._survey(sample, goal, example, deeper)
            if plan:
                rank.adopt(plan, facts.beyond_torch)
                self._explained = None
                if rank.context.tp_size > 1:
                    tensor_parallel_trial.run(rank, _largest(microbatches) if microbatches else None)
                self._depth = _DEPTH["example" if example and not facts.has_loss else goal]
            if facts.has_loss:
                self._signatures.add(local_batch.signature)

    def explain(self, decision: Decision) -> None:
        """Let the plan say how training batches are cut and how their loss is put together."""
        rank = self._rank
        if not rank.options.survey or (self._explained and self._explained[0] is decision):
            return
        sentences = [str(decision.reading)]
        if why := decision.uncut_because(rank.options):
            sentences = [f"The batch runs as one microbatch: {why.partition('. ')[0]}."]
        elif isinstance(decision.method, Sums):
            sentences.append(str(decision.method))
            if rank.options.compile and decision.method.units:
                sentences.append("Its units sum over rows for the loss. Unless all are plain means, they run eagerly.")
        elif isinstance(decision.method, Join):
            way = "The ranks hold all activations until then."
            if not rank.plan.holds_activations:
                way = "A first forward without a graph feeds it, and a second forward is for the backward."
            sentences.append(f"The loss runs once, on the whole batch, because {decision.method.why}. {way}")
        earlier = self._explained[1] if self._explained else []
        self._explained = decision, [sentence for sentence in sentences if sentence]
        rank.partition.explain(self._explained[1], earlier)

    def _survey(self, local_batch: LocalBatch, goal: Goal, example: bool, deeper: bool) -> tuple[Facts, Plan | None]:
        rank, machine, decision, microbatches = self._rank, None, local_batch.decision, local_batch.microbatches
        join = decision.method if isinstance(decision.method, Join) and sum(local_batch.counts) > 1 else None
        if deeper and goal == "gradients" and not (rank.options.plan or self._depth == _DEPTH["example"]):
            largest = max(map(Tensor.numel, rank.model.tensors.parameters.values()), default=0)
            machine = calibration.machine(rank.context, rank.options.limits(), largest, rank.model.front.has_outer_code)

        def lead(borrow: Borrow) -> tuple[Facts, Plan | None]:
            rows = Rows(local_batch.given, decision.reading, rank.model.front.root)

            def look(sample: Batch, count: int) -> Facts:
                timing = (count, CAREFUL if rank.options.split == "auto" else ROUGH) if machine else None
                surveyed = functools.partial(self._look, borrow, goal, goal != "output" and not example, timing)
                return self._for_join(surveyed, sample, rows, join) if join else surveyed(sample)

            plan: Plan | None
            if machine:
                options = rank.options
                if options.microbatches == "auto" and (decision.uncut_because(options) or decision.group > 1):
                    options = dataclasses.replace(options, microbatches=len(microbatches))
                facts, variants = variants_of(look, rows, microbatches, options)
                trained = [parameter for parameter in rank.model.tensors.parameters.values() if parameter.requires_grad]
                update = calibration.update(rank.options.optimizer, trained, frugal=rank.options.from_files)
                planner = best_plan_for_whole_loss if join else best_plan
                plan = planner(variants, rank.options.request(), dataclasses.replace(machine, update=update))
            else:
                facts = look(_largest(microbatches), len(microbatches))
                plan = self._kept(facts.units, goal) if deeper else None
            return facts._replace(units=[]), plan and dataclasses.replace(plan, remarks=())

        return on_first_rank(rank.model, "planning", lead)

    def _for_join(self, look: Callable[[Batch], Facts], sample: Batch, rows: Rows, join: Join) -> Facts:
        """Survey a model whose loss runs on the whole batch, and charge the last unit with what that takes."""
        sizes = [] if rows.given else list(sizes_to_try(rows.count, sample.rows + 1))
        while True:
            try:
                facts = look(sample)
                break
            except RankLost:
                raise
            except RankError:  # a loss that pairs or groups its rows may fail on a microbatch's
                if not sizes:
                    raise
                sample = rows.take(range(sizes.pop(0)))
        *units, last = facts.units
        scratch = max(last.footprint.scratch, _COPIES * join.row_bytes * rows.count)
        tensors = last.tensors | self._rank.model.whole_sizes(join.weights)
        last = dataclasses.replace(
            last, tensors=tensors, footprint=last.footprint._replace(scratch=scratch), stateful=True
        )
        return facts._replace(units=[*units, last])

    def _look(self, borrow: Borrow, goal: Goal, with_loss: bool, timing: _Timing | None, sample: Batch) -> Facts:
        def again(around: Around) -> list[Tensor]:
            repeat = Survey(front, options, rng_key, RemoteWeights(Tensors(front.root), borrow, rng_key.device))
            repeat.around = around
            repeat.run(sample, goal, with_loss)
            return repeat.results

        front, options = throwaway_copy(self._rank.model)
        check_arguments(front, sample, with_loss and options.loss_fn is not None)
        rng_key = self._rank.rng_key()
        remote_weights = RemoteWeights(Tensors(front.root), borrow, rng_key.device)
        survey = Survey(
            front, options, rng_key, remote_weights, Costs(front.root, remote_weights, *timing) if timing else None
        )
        hidden = HiddenState(front, options.loss_fn)
        survey.around, survey.rehearsing = hidden.noting, hidden.unchanged
        try:
            facts = survey.run(sample, goal, with_loss)
        except PipelineError:
            raise
        except Exception as error:
            raise self._blame(error, survey.unit) from error
        units = [_unsplit(u) if compiles(front.layer(u.name), options) else u for u in facts.units]
        return facts._replace(units=front.link(hidden.judge(units, survey.results, again)))

    def _kept(self, units: list[Unit], goal: Goal) -> Plan:
        """Without measuring: the plan that was given or made from the example, if it suits the units."""
        options, old = self._rank.options, self._rank.plan
        same = [unit.name for unit in units] == [unit.name for unit in old.units]
        if options.plan:
            return followed(old, units) if same or goal == "gradients" else old
        if same and self._depth == _DEPTH["example"] and not obstacles(old, units):
            return followed(old, units)
        return unmeasured_plan(units, options, "uniform" if self._rank.model.built_lazily else "parameters")

    def _blame(self, error: Exception, unit: str) -> PipelineError:
        """Name the rank that has the unit, as a failure in any later step would."""
        plan = self._rank.plan
        pp_rank = plan.placement[-1] if unit == "loss_fn" else plan.unit_ranks.get(unit, 0)
        where = f"unit {unit}" if unit in plan.unit_ranks else unit or "the model"
        return rank_error(
            self._rank.context.global_rank_of(pp_rank, 0, 0),
            f"{where}, during planning's pass over the model on rank 0",
            error,
        )


def variants_of(
    look: Callable[[Batch, int], Facts], batch: Rows, microbatches: list[Batch], options: Options
) -> tuple[Facts, dict[int, list[Unit]]]:
    """The units with their costs, for each count of microbatches that may be chosen. Two sizes are looked at for all.

    `look` surveys a microbatch, and is told how many there are.
    """
    ranks, rows = options.ranks, sum(microbatch.rows for microbatch in microbatches)
    if options.microbatches != "auto" or batch.given or rows == 1:
        facts = look(_largest(microbatches), len(microbatches))
        return facts, {len(microbatches): facts.units}
    replicas = 1 if options.own_shares else options.replicas
    small = batch.cut_for(0, replicas, 8 * ranks)
    large = batch.cut_for(0, replicas, max(1, len(small) // 4))
    few, many = _largest(small), _largest(large)
    facts = look(few, len(small))
    measured = (few.rows, facts.units), (many.rows, look(many, len(large)).units)
    return facts, {count: scaled(*measured, math.ceil(rows / count)) for count in counts_for(ranks, rows)}


def _unsplit(unit: Unit) -> Unit:
    """For one that computes its weight gradients in B."""
    cost = unit.cost and unit.cost._replace(B=unit.cost.BW, W=0.0)
    return dataclasses.replace(unit, cost=cost, footprint=unit.footprint._replace(deferred=0, waiting=0))


def _largest(microbatches: list[Batch]) -> Batch:
    """Return the one with the most tensors, such as one that has images, and among those with the most rows."""
    return max(microbatches, key=lambda microbatch: (len(tensors_in(microbatch[:3])), microbatch.rows))
