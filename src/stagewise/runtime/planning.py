"""Plan with a real batch: rank 0 surveys the model and chooses, the others lend it weights and then follow."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from stagewise.batch.arguments import Batch
from stagewise.batch.readings import unchecked
from stagewise.batch.rows import Rows
from stagewise.errors import PipelineError
from stagewise.model.tensors import Tensors
from stagewise.options import Options
from stagewise.parallel.team import rank_error
from stagewise.plan.given import followed, obstacles
from stagewise.plan.plan import Plan
from stagewise.plan.planner import best_plan
from stagewise.plan.scaling import counts_for, scaled
from stagewise.plan.units import Unit
from stagewise.runtime import slice_trial
from stagewise.runtime.compiling import compiles
from stagewise.runtime.example import check_arguments
from stagewise.runtime.intake import Portion
from stagewise.runtime.loans import Borrow, Loans, on_first_rank, throwaway_copy
from stagewise.runtime.measure import CAREFUL, ROUGH, Effort
from stagewise.runtime.part import Part
from stagewise.runtime.startup import unmeasured_plan
from stagewise.runtime.surveying import calibration
from stagewise.runtime.surveying.costs import Costs
from stagewise.runtime.surveying.hidden_state import HiddenState
from stagewise.runtime.surveying.survey import Around, Facts, Survey
from stagewise.runtime.weighing import Rule
from stagewise.runtime.work import Goal

_DEPTH = {"output": 1, "loss": 2, "example": 3, "gradients": 4}
"""How much of the model a survey for each purpose sees."""

_Timing = tuple[int, Effort]
"""For a survey that measures: the number of microbatches, and how carefully."""


class Planning:
    def __init__(self, part: Part) -> None:
        self._part = part
        self._depth = 0
        self._rules: dict[tuple[Any, ...], Rule] = {}

    @property
    def begun(self) -> bool:
        """Whether any call has been planned with."""
        return self._depth > 0

    def prepare(self, portion: Portion, goal: Goal, example: bool = False) -> Rule:
        """Survey the model if this call asks more of it than any before, and say how the loss is weighted.

        An `example` need not have what the loss takes.
        """
        part, key = self._part, portion.form
        if not part.options.survey:
            return Rule("unknown")
        deeper = _DEPTH["example" if example else goal] > self._depth
        if deeper or (goal != "output" and not example and key not in self._rules):
            with part.team.activity.unhurried():
                batch, microbatches = self._sample(portion)
                facts, plan = self._survey(batch, microbatches, goal, example, deeper)
                if plan:
                    part.beyond_torch = facts.beyond_torch
                    part.adopt(plan)
                    if part.team.slices > 1:
                        slice_trial.run(part, _largest(microbatches) if microbatches else None)
                    self._depth = _DEPTH["example" if example and not facts.rule else goal]
                if facts.rule:
                    self._rules[key] = facts.rule
        return self._rules.get(key, Rule("rows"))

    def _sample(self, portion: Portion) -> tuple[Batch, list[Batch]]:
        """The first replica's share, or another's if that has no rows."""
        axis, donor = self._part.team.across_replicas, next(i for i, count in enumerate(portion.counts) if count)
        own: Any = portion.batch, portion.microbatches
        if donor and axis.rank == donor:
            axis.give(0, own)
        return axis.take(donor) if donor and not axis.rank else own

    def _survey(
        self, batch: Batch, microbatches: list[Batch], goal: Goal, example: bool, deeper: bool
    ) -> tuple[Facts, Plan | None]:
        part, machine = self._part, None
        if deeper and goal == "gradients" and not (part.options.plan or self._depth == _DEPTH["example"]):
            largest = max(map(Tensor.numel, part.tensors.parameters.values()), default=0)
            machine = calibration.machine(part.team, part.options.limits(), largest, part.front.has_outer_code)

        def lead(borrow: Borrow) -> tuple[Facts, Plan | None]:
            def look(sample: Batch, count: int) -> Facts:
                timing = (count, CAREFUL if part.options.split == "auto" else ROUGH) if machine else None
                return self._look(borrow, sample, goal, goal != "output" and not example, timing)

            plan: Plan | None
            if machine:
                rows = Rows(batch, unchecked(batch, part.front.root), part.front.root)
                facts, variants = variants_of(look, rows, microbatches, part.options)
                trained = [parameter for parameter in part.tensors.parameters.values() if parameter.requires_grad]
                update = calibration.update(part.options.optimizer, trained, frugal=part.options.from_files)
                plan = best_plan(variants, part.options.request(), dataclasses.replace(machine, update=update))
            else:
                facts = look(_largest(microbatches), len(microbatches))
                plan = self._kept(facts.units, goal) if deeper else None
            weighing = "" if part.options.loss_weight or not facts.rule else str(facts.rule)
            return facts._replace(units=[]), plan and dataclasses.replace(plan, remarks=(weighing,) if weighing else ())

        return on_first_rank(part, "planning", lead)

    def _look(self, borrow: Borrow, sample: Batch, goal: Goal, with_loss: bool, timing: _Timing | None) -> Facts:
        def again(around: Around) -> list[Tensor]:
            repeat = Survey(front, options, draws, Loans(Tensors(front.root), borrow, draws.device))
            repeat.around = around
            repeat.run(sample, goal, with_loss)
            return repeat.results

        front, options = throwaway_copy(self._part)
        check_arguments(front, sample, with_loss and options.loss_fn is not None)
        draws = self._part.draws()
        loans = Loans(Tensors(front.root), borrow, draws.device)
        survey = Survey(front, options, draws, loans, Costs(front.root, loans, *timing) if timing else None)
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
        options, old = self._part.options, self._part.plan
        same = [unit.name for unit in units] == [unit.name for unit in old.units]
        if options.plan:
            return followed(old, units) if same or goal == "gradients" else old
        if same and self._depth == _DEPTH["example"] and not obstacles(old, units):
            return followed(old, units)
        return unmeasured_plan(units, options, "uniform" if self._part.built_lazily else "parameters")

    def _blame(self, error: Exception, unit: str) -> PipelineError:
        """Name the rank that has the unit, as a failure in any later step would."""
        plan = self._part.plan
        rank = plan.placement[-1] if unit == "loss_fn" else plan.unit_ranks.get(unit, 0)
        where = f"unit {unit}" if unit in plan.unit_ranks else unit or "the model"
        return rank_error(
            self._part.team.number(rank, 0, 0), f"{where}, during planning's pass over the model on rank 0", error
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
    return max(microbatches, key=lambda microbatch: microbatch.rows)
