"""Check that the fields of a plan that was read from JSON agree with each other."""

import math
from collections import Counter

from stagewise.errors import ConfigError, listing, unknown
from stagewise.plan.actions import Orders, ranks_of
from stagewise.plan.forecast import Forecast
from stagewise.plan.grid import OFFLOADS, PRECISIONS, SHARDS
from stagewise.plan.named import NAMED
from stagewise.plan.schedule import work_faults
from stagewise.plan.spec import PlanSpec
from stagewise.plan.stored.values import MAX_ACTIONS, excerpt

_RECOMPUTE_MODES = ("never", "always", "except_last", "offload")
_MAX_GROUP_SIZE = 2**16  # for data parallelism, and for tensor parallelism


def validate(plan: PlanSpec) -> None:
    """Raise `ConfigError` for the first contradiction. Each check relies on the checks before it."""
    _check_partition(plan)
    _check_schedule(plan)
    if plan.tuned is not None:
        _check_tuned(plan, plan.tuned)
    _check_hardware(plan)
    step = Forecast(plan).step()  # The simulation also finds a deadlock.
    if not math.isfinite(step.seconds):
        raise ConfigError("machine has a speed so low that the step would never end.")
    # Lowering orders the transfers by these times, so an action that sends must end later than it starts.
    for action, start, end in (span for spans in step.spans for span in spans):
        if action and action.kind != "W" and end <= start:
            raise ConfigError(
                f"The costs in units and machine leave {action} no time, in a step of {step.seconds:g} seconds."
            )


def _check_partition(plan: PlanSpec) -> None:
    if repeated := [excerpt(name) for name, count in Counter(unit.name for unit in plan.units).items() if count > 1]:
        raise ConfigError(f"units has {listing(repeated)} more than once.")
    for position, unit in enumerate(plan.units):
        if sources := [value.source for value in unit.reads if value.source >= position]:
            raise ConfigError(
                f"units[{position}].reads has the source {sources[0]}, but a unit reads only from earlier ones."
            )
    if not plan.split or not all(plan.split):
        raise ConfigError(f"split is [{listing(plan.split)}], but a plan needs a stage, and every stage a unit.")
    if sum(plan.split) != len(plan.units):
        raise ConfigError(f"split adds up to {sum(plan.split)}, but there are {len(plan.units)} units.")
    for name, entries in {"placement": plan.placement, "recompute": plan.recompute}.items():
        if len(entries) != len(plan.split):
            raise ConfigError(
                f"{name} has {len(entries)} entries, but needs one for each of the {len(plan.split)} stages in split."
            )
    if len(set(plan.placement)) != plan.ranks:
        raise ConfigError(
            f"placement is [{listing(plan.placement)}], but every rank from 0 to {plan.ranks - 1} needs a stage."
        )
    for stage, mode in enumerate(plan.recompute):
        if mode not in _RECOMPUTE_MODES:
            raise ConfigError(unknown(f"way in recompute[{stage}]:", mode[:60], _RECOMPUTE_MODES))


def _check_schedule(plan: PlanSpec) -> None:
    schedule = plan.schedule
    limit = MAX_ACTIONS // (3 * len(plan.split))
    if not 1 <= plan.microbatches <= limit:
        raise ConfigError(
            f"microbatches is {plan.microbatches}, but for {len(plan.split)} stages must be from 1 to {limit:,}."
        )
    if not isinstance(schedule, str):
        expected = schedule.placement
        if schedule.microbatches != plan.microbatches:
            raise ConfigError(f"microbatches is {plan.microbatches}, but the schedule has {schedule.microbatches}.")
    elif schedule in NAMED:
        expected = plan.placement if NAMED[schedule].suits(plan.placement) else tuple(NAMED[schedule].place(plan.ranks))
    else:
        raise ConfigError(unknown("schedule", schedule[:60], NAMED))
    if (plan.stream and plan.tuned) or (not isinstance(schedule, str) and schedule.asynchronous):
        raise ConfigError("An asynchronous schedule is given by its name, and has no tuned orders.")
    if plan.placement != expected:
        raise ConfigError(f"placement is [{listing(plan.placement)}], but the schedule needs [{listing(expected)}].")


def _check_tuned(plan: PlanSpec, orders: Orders) -> None:
    if len(orders) != plan.ranks or not all(orders):
        raise ConfigError(
            f"tuned has actions for {sum(map(bool, orders))} of {len(orders)} ranks, but placement has {plan.ranks}."
        )
    stages = len(plan.split)
    if beyond := [a for order in orders for a in order if a.stage >= stages or a.microbatch >= plan.microbatches]:
        raise ConfigError(
            f"tuned has {listing(beyond)}, but there are {stages} stages and {plan.microbatches} microbatches."
        )
    if faults := list(work_faults(orders, stages, plan.microbatches)):
        raise ConfigError(f"tuned {' and '.join(faults)}.")
    ranks = ranks_of(orders)
    if strays := [action for rank, order in enumerate(orders) for action in order if ranks[action[1:]] != rank]:
        raise ConfigError(
            f"tuned has {listing(strays)} on another rank than the other actions of that stage and microbatch."
        )
    for stage, home in enumerate(plan.placement):
        hosts = {ranks[stage, microbatch] for microbatch in range(plan.microbatches)}
        if len(hosts) == 1 and home not in hosts:
            raise ConfigError(f"tuned runs stage {stage} on rank {min(hosts)}, but placement puts it on rank {home}.")


def _check_hardware(plan: PlanSpec) -> None:
    if machine := plan.machine:
        for name, figures in {"speeds": machine.speeds, "limits": machine.limits}.items():
            if len(figures) != plan.ranks or not all(figures):
                raise ConfigError(
                    f"machine.{name} is [{listing(figures)}], "
                    f"but needs a number above 0 for each of {plan.ranks} ranks."
                )
        if len(machine.host_limits) not in (0, plan.ranks):
            raise ConfigError(
                f"machine.host_limits is [{listing(machine.host_limits)}], "
                f"but needs a number for each of {plan.ranks} ranks, or none."
            )
        if not machine.link:
            raise ConfigError("machine.link is 0, but must be more.")
    for name, count in {
        "replicas": plan.grid.replicas,
        "slices": plan.grid.slices,
        "expert_parallel": plan.grid.expert_parallel,
    }.items():
        if not 1 <= count <= _MAX_GROUP_SIZE:
            raise ConfigError(f"grid.{name} is {count}, but must be from 1 to {_MAX_GROUP_SIZE:,}.")
    if plan.grid.replicas % plan.grid.expert_parallel:
        raise ConfigError(f"grid.expert_parallel is {plan.grid.expert_parallel}, but must divide grid.replicas.")
    for name, value, allowed in ("shard", plan.grid.shard, SHARDS), ("precision", plan.grid.precision, PRECISIONS):
        if value is not None and value not in allowed:
            raise ConfigError(unknown(f"grid.{name}", value[:60], allowed))
    if plan.offload not in OFFLOADS:
        raise ConfigError(unknown("offload", plan.offload[:60], OFFLOADS))
