"""Cut the stages of a plan that reshards or offloads its weights into parts, which run as stages of their own.

Weights are gathered, and gradients reduced, only between actions. For less than a whole stage's to be held at once,
each action must therefore become several. If stage 0 has two parts and stage 1 has one:

    the plan      0F0      1F0  1BW0  0BW0
    as it runs    0F0 1F0  2F0  2BW0  1BW0 0BW0
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from stagewise.plan.actions import Action, Orders
from stagewise.plan.plan import Plan
from stagewise.plan.step import Span


@dataclass(frozen=True, repr=False, kw_only=True)
class _PlanInParts(Plan):
    """A plan whose stages are the parts of the stages of `whole`. It is never shown or stored."""

    whole: Plan

    @functools.cached_property
    def parts(self) -> list[list[range]]:
        return [[stage] for stage in self.stages]

    def orders(self, microbatches: int, backward: bool = True) -> Orders:
        return _expanded(self.whole, self.whole.orders(microbatches, backward))


def in_parts(plan: Plan) -> Plan:
    """Return the plan as it runs. That is the plan itself unless one of its stages has several parts."""
    origins = _origins(plan)
    if len(origins) == len(plan.split):
        return plan
    fields: dict[str, Any] = {field.name: getattr(plan, field.name) for field in dataclasses.fields(plan)} | {
        "split": tuple(len(part) for parts in plan.parts for part in parts),
        "placement": tuple(plan.placement[stage] for stage in origins),
        "recompute": tuple(plan.recompute[stage] for stage in origins),
        "tuned": plan.tuned and _expanded(plan, plan.tuned),
    }
    return _PlanInParts(**fields, whole=plan)


def joined_spans(plan: Plan, spans: Sequence[Span]) -> list[Span]:
    """Turn the spans of a rank that has run `in_parts(plan)` into one span for each of the plan's own actions."""
    origins = _origins(plan)
    joined = []
    for action, group in itertools.groupby(
        spans, key=lambda span: span.action and span.action._replace(stage=origins[span.action.stage])
    ):
        parts = list(group)
        joined.append(Span(action, parts[0].start, parts[-1].end))
    return joined


def _origins(plan: Plan) -> list[int]:
    """Return the stage that each part belongs to."""
    return [stage for stage, parts in enumerate(plan.parts) for _ in parts]


def _expanded(plan: Plan, orders: Orders) -> list[list[Action]]:
    firsts = list(itertools.accumulate(map(len, plan.parts), initial=0))

    def parts_of(action: Action) -> list[Action]:
        parts = [action._replace(stage=part) for part in range(firsts[action.stage], firsts[action.stage + 1])]
        return parts if action.kind == "F" else parts[::-1]

    return [[part for action in order for part in parts_of(action)] for order in orders]
