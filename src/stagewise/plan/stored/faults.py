"""How the fields of a plan that was read may contradict each other. Each check relies on those before it."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from stagewise.errors import listing, unknown
from stagewise.plan.actions import Orders, ranks_of
from stagewise.plan.grid import PRECISIONS, SHARDS, Grid
from stagewise.plan.named import NAMED
from stagewise.plan.schedule import gaps
from stagewise.plan.step import Step
from stagewise.plan.stored.values import MOST_ACTIONS, shown

if TYPE_CHECKING:
    from stagewise.plan.plan import Plan

_WAYS = ("never", "always", "except_last", "offload")
_MOST_WORKERS = 2**16  # for each rank


def faults(plan: "Plan") -> Iterator[str]:
    yield from _units(plan)
    yield from _stages(plan)
    yield from _schedule(plan)
    if plan.tuned is not None:
        yield from _tuned(plan, plan.tuned)
    yield from _machine(plan)
    yield from _grid(plan.grid)
    yield from _times(plan.predicted or plan.forecast.step())  # simulating also finds a deadlock


def _units(plan: "Plan") -> Iterator[str]:
    if repeated := [shown(name) for name, count in Counter(unit.name for unit in plan.units).items() if count > 1]:
        yield f"units has {listing(repeated)} more than once."
    for position, unit in enumerate(plan.units):
        for value in (value for value in unit.reads if value.source >= position):
            yield f"units[{position}].reads has the source {value.source}, but a unit reads only from earlier ones."


def _stages(plan: "Plan") -> Iterator[str]:
    if not plan.split or not all(plan.split):
        yield f"split is [{listing(plan.split)}], but a plan needs a stage, and every stage a unit."
    if sum(plan.split) != len(plan.units):
        yield f"split adds up to {sum(plan.split)}, but there are {len(plan.units)} units."
    for name, each in {"placement": plan.placement, "recompute": plan.recompute}.items():
        if len(each) != len(plan.split):
            yield f"{name} has {len(each)} entries, but needs one for each of the {len(plan.split)} stages in split."
    if len(set(plan.placement)) != plan.ranks:
        yield f"placement is [{listing(plan.placement)}], but every rank from 0 to {plan.ranks - 1} needs a stage."
    for stage, way in enumerate(plan.recompute):
        if way not in _WAYS:
            yield unknown(f"way in recompute[{stage}]:", way[:60], _WAYS)


def _schedule(plan: "Plan") -> Iterator[str]:
    schedule, most = plan.schedule, MOST_ACTIONS // (3 * len(plan.split))
    if not 1 <= plan.microbatches <= most:
        yield f"microbatches is {plan.microbatches}, but for {len(plan.split)} stages must be from 1 to {most:,}."
    if not isinstance(schedule, str):
        wanted = schedule.placement
        if schedule.microbatches != plan.microbatches:
            yield f"microbatches is {plan.microbatches}, but the schedule has {schedule.microbatches}."
    elif schedule in NAMED:
        wanted = plan.placement if NAMED[schedule].anywhere else tuple(NAMED[schedule].place(plan.ranks))
    else:
        yield unknown("schedule", schedule[:60], NAMED)
        return
    if (plan.stream and plan.tuned) or (not isinstance(schedule, str) and schedule.asynchronous):
        yield "An asynchronous schedule is given by its name, and has no tuned orders."
    if plan.placement != wanted:
        yield f"placement is [{listing(plan.placement)}], but the schedule needs [{listing(wanted)}]."


def _tuned(plan: "Plan", orders: Orders) -> Iterator[str]:
    if len(orders) != plan.ranks or not all(orders):
        yield f"tuned has actions for {sum(map(bool, orders))} of {len(orders)} ranks, but placement has {plan.ranks}."
    actions, stages = [action for order in orders for action in order], len(plan.split)
    if beyond := [action for action in actions if action.stage >= stages or action.microbatch >= plan.microbatches]:
        yield f"tuned has {listing(beyond)}, but there are {stages} stages and {plan.microbatches} microbatches."
    if found := list(gaps(orders, stages, plan.microbatches)):
        yield f"tuned {' and '.join(found)}."
    ranks = ranks_of(orders)
    if apart := [action for rank, order in enumerate(orders) for action in order if ranks[action[1:]] != rank]:
        yield f"tuned has {listing(apart)} on another rank than the other actions of that stage and microbatch."
    for stage, home in enumerate(plan.placement):
        if len(hosts := {ranks[stage, i] for i in range(plan.microbatches)}) == 1 and home not in hosts:
            yield f"tuned runs stage {stage} on rank {min(hosts)}, but placement puts it on rank {home}."


def _machine(plan: "Plan") -> Iterator[str]:
    if machine := plan.machine:
        for name, each in {"speeds": machine.speeds, "limits": machine.limits}.items():
            if len(each) != plan.ranks or not all(each):
                yield f"machine.{name} is [{listing(each)}], but needs a number above 0 for each of {plan.ranks} ranks."
        if not machine.link:
            yield "machine.link is 0, but must be more."


def _grid(grid: Grid) -> Iterator[str]:
    for name, count in {"replicas": grid.replicas, "slices": grid.slices}.items():
        if not 1 <= count <= _MOST_WORKERS:
            yield f"grid.{name} is {count}, but must be from 1 to {_MOST_WORKERS:,}."
    for name, word, known in ("shard", grid.shard, SHARDS), ("precision", grid.precision, PRECISIONS):
        if word is not None and word not in known:
            yield unknown(f"grid.{name}", word[:60], known)


def _times(step: Step) -> Iterator[str]:
    """Lowering orders the transfers by these, so an action that sends must end later than it starts."""
    if not math.isfinite(step.seconds):
        yield "machine has a speed so low that the step would never end."
    for action, start, end in (span for spans in step.spans for span in spans):
        if action and action.kind != "W" and end <= start:
            yield f"The costs in units and machine leave {action} no time, in a step of {step.seconds:g} seconds."
