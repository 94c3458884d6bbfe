"""Plan with a real batch: rank 0 surveys the model and chooses, the others lend it weights and then follow."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from stagewise.errors import ConfigError, PipelineError
from stagewise.model.front import Front
from stagewise.options import Options
from stagewise.parallel.team import rank_error
from stagewise.plan.plan import Plan
from stagewise.plan.planner import make_plan
from stagewise.runtime.batch import Batch
from stagewise.runtime.hidden_state import HiddenState
from stagewise.runtime.loans import Borrow, on_first_rank, throwaway_copy
from stagewise.runtime.part import Part
from stagewise.runtime.startup import unmeasured_plan
from stagewise.runtime.survey import Around, Facts, Survey
from stagewise.runtime.weighing import Rule
from stagewise.runtime.work import Goal

_DEPTH = {"output": 1, "loss": 2, "example": 3, "gradients": 4}
"""How much of the model a survey for each purpose sees."""


class Planning:
    def __init__(self, part: Part) -> None:
        self._part = part
        self._depth = 0
        self._rules: dict[tuple[Any, ...], Rule] = {}

    def prepare(self, microbatches: list[Batch], goal: Goal, example: bool = False) -> Rule:
        """Survey the model if this call asks more of it than any before, and say how the loss is weighted."""
        sample = max(microbatches, key=lambda microbatch: microbatch.rows)
        key = len(sample.args), sample.target is None, *sorted(sample.kwargs)
        deeper = _DEPTH["example" if example else goal] > self._depth
        if deeper or (goal != "output" and key not in self._rules):
            with self._part.team.transport.activity.unhurried():
                facts, plan = self._survey(sample, len(microbatches), goal, example, deeper)
                if facts.rule:
                    self._rules[key] = facts.rule
                if plan:
                    self._part.beyond_torch = facts.beyond_torch
                    self._depth = _DEPTH["example" if example and not facts.rule else goal]
                    self._part.adopt(plan)
        return self._rules.get(key, Rule("rows"))

    def _survey(self, sample: Batch, count: int, goal: Goal, example: bool, deeper: bool) -> tuple[Facts, Plan | None]:
        part, with_loss = self._part, goal != "output" and not example
        measuring = deeper and goal == "gradients" and part.options.split == "auto" and self._depth < _DEPTH["example"]

        def lead(borrow: Borrow) -> tuple[Facts, Plan | None]:
            def again(around: Around) -> list[Tensor]:
                repeat = Survey(front, options, part.draws(), borrow, measuring=False)
                repeat.around = around
                repeat.run(sample, goal, with_loss)
                return repeat.results

            front, options = throwaway_copy(part)
            _check_arguments(front, sample)
            survey, hidden = (
                Survey(front, options, part.draws(), borrow, measuring),
                HiddenState(front, options.loss_fn),
            )
            survey.around, survey.rehearsing = hidden.noting, hidden.unchanged
            try:
                facts = survey.run(sample, goal, with_loss)
            except PipelineError:
                raise
            except Exception as error:
                raise self._blame(error, survey.unit) from error
            facts = facts._replace(units=front.link(hidden.judge(facts.units, survey.results, again)))
            return facts._replace(units=[]), self._choose(facts, count, measuring) if deeper else None

        return on_first_rank(part, "planning", lead)

    def _choose(self, facts: Facts, microbatches: int, measured: bool) -> Plan:
        options, old = self._part.options, self._part.plan
        same_units = [unit.name for unit in facts.units] == [unit.name for unit in old.units]
        if measured:
            plan = make_plan(facts.units, dataclasses.replace(options.request(), microbatches=microbatches))
            plan = dataclasses.replace(plan, microbatches=options.microbatches)
        elif (
            same_units and self._depth >= _DEPTH["example"] and not any(facts.units[s.start].joined for s in old.stages)
        ):
            units = [dataclasses.replace(new, cost=unit.cost) for new, unit in zip(facts.units, old.units, strict=True)]
            plan = dataclasses.replace(old, units=tuple(units))
        else:
            plan = unmeasured_plan(facts.units, options, "uniform" if self._part.built_lazily else "parameters")
        weighing = "" if options.loss_weight or not facts.rule else str(facts.rule)
        return dataclasses.replace(plan, remarks=tuple(filter(None, [weighing])))

    def _blame(self, error: Exception, unit: str) -> PipelineError:
        """Name the rank that has the unit, as a failure in any later step would."""
        plan = self._part.plan
        rank = plan.placement[-1] if unit == "loss_fn" else plan.unit_ranks.get(unit, 0)
        where = f"unit {unit}" if unit in plan.unit_ranks else unit or "the model"
        return rank_error(rank, f"{where}, during planning's pass over the model on rank 0", error)


def batch_of(example: Any, front: Front, options: Options) -> Batch:
    """Read `example=` in the first way that the model's signature accepts."""
    takes_target = options.loss_fn is not None

    def with_keywords(args: Any, keywords: Mapping[str, Any]) -> Batch:
        kwargs = dict(keywords)
        target = kwargs.pop("target", None) if takes_target else None
        return Batch(tuple(args), kwargs, target)

    readings = []
    if isinstance(example, Mapping):
        readings.append(with_keywords((), example))
        if len(readings[0].kwargs) == 1:  # a list's one argument has no name
            readings.append(Batch(tuple(readings[0].kwargs.values()), {}, readings[0].target))
    elif isinstance(example, tuple | list) and example:
        if len(example) == 2 and isinstance(example[0], tuple | list) and isinstance(example[1], Mapping):
            readings.append(with_keywords(*example))
        if takes_target and len(example) > 1:
            readings.append(Batch(tuple(example[:-1]), {}, example[-1]))
        readings.append(Batch(tuple(example), {}))
    readings.append(Batch((example,), {}))
    return next((reading for reading in readings if not _mismatch(front, reading)), readings[0])


def _check_arguments(front: Front, batch: Batch) -> None:
    if mismatch := _mismatch(front, batch):
        hint = " target= goes to the loss only if there is a loss_fn." if "target" in batch.kwargs else ""
        raise ConfigError(
            f"The model cannot be called with {len(batch.args)} positional arguments and the keywords "
            f"{list(batch.kwargs)}: {mismatch}. Pass what its forward takes.{hint}"
        )


def _mismatch(front: Front, batch: Batch) -> str:
    entry = front.entry()
    try:
        signature = inspect.signature(entry.forward if isinstance(entry, nn.Module) else entry, follow_wrapped=False)
        signature.bind(*batch.args, **batch.kwargs)
    except TypeError as error:
        return str(error)
    except ValueError:  # a built-in function may have no signature
        pass
    return ""
