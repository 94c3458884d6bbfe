"""Fit a plan into memory with as little recomputation, offloading or resharding as will do, or say why none fits."""

import dataclasses
import itertools

from stagewise.errors import ConfigError
from stagewise.plan.amounts import show_bytes
from stagewise.plan.grid import SHARDS
from stagewise.plan.plan import Plan
from stagewise.plan.planner.layouts import MOST_PARTS, Request

_MAX_MIXED_STAGES = 3  # On a rank with more stages than this, all stages get the same mode.
_RESHARDS = (0, 4, 16, MOST_PARTS)
_SHORT_STAGES = 4  # A rank holds the weights of two stages at once, so it needs this many to offload half of them.


def fitted(plan: Plan, may_recompute: bool) -> Plan:
    """Choose the plan's resharding and recomputation from scratch, since they may have been chosen for other cuts."""
    never = ("never",) * len(plan.split)
    if may_recompute and plan.recompute != never:
        plan = plan.with_recompute(never)
    if not (plan.grid.shards_gradients or plan.offloads_frozen):
        return fit_memory(plan) if may_recompute else plan
    candidates = []
    for reshard in _part_counts(plan):
        candidate = dataclasses.replace(plan, reshard=reshard)
        candidates.append(fit_memory(candidate) if may_recompute else candidate)
        if not candidate.forecast.excess:
            break
    return min(candidates, key=lambda candidate: candidate.forecast.score)


def _part_counts(plan: Plan) -> tuple[int, ...]:
    """Return the values of `reshard` to try. Frozen weights come a unit at a time, or a stage if stages are short."""
    if not plan.offloads_frozen:
        return _RESHARDS
    has_short_stages = min(map(len, plan.rank_stages)) >= _SHORT_STAGES
    return (0, MOST_PARTS) if has_short_stages else (MOST_PARTS,)


def fit_memory(plan: Plan) -> Plan:
    """Give the stages the fastest recomputation modes that keep each rank within its limit, or else the smallest."""
    forecast, machine = plan.forecast, plan.machine
    if not machine or not forecast.excess:
        return plan
    modes = list(plan.recompute)
    available = ("never", "always", "offload") if machine.host_link else ("never", "always")
    for rank, stages in enumerate(plan.rank_stages):
        if not forecast.rank_excess(rank, modes):
            continue
        options = [(mode,) * len(stages) for mode in available]
        if len(stages) <= _MAX_MIXED_STAGES:
            options = list(itertools.product(available, repeat=len(stages)))
        timed = []
        for option in options:
            chosen = dict(zip(stages, option, strict=True))
            costs = (forecast.cost(stage, rank, mode) for stage, mode in chosen.items())
            trial = [chosen.get(stage, mode) for stage, mode in enumerate(modes)]
            timed.append((sum(cost.F + cost.BW for cost in costs), -option.count("never"), trial))
        trials = [trial for _, _, trial in sorted(timed)]
        fitting = next((trial for trial in trials if not forecast.rank_excess(rank, trial)), None)
        modes = fitting or min(trials, key=lambda trial: forecast.rank_excess(rank, trial))
    return plan.with_recompute(tuple(modes))


def out_of_memory_error(plan: Plan, request: Request) -> ConfigError:
    """Explain that no plan fits and what would help, given the plan that came nearest to fitting."""
    memories, limits = plan.forecast.memories, plan.forecast.machine.limits
    rank = max(range(plan.ranks), key=lambda rank: memories[rank].total - limits[rank])
    memory, limit = memories[rank], limits[rank]
    if memory.total <= limit:
        return _out_of_host_memory_error(plan)
    uses = {**memory._asdict(), "optimizer state": memory.optimizer, "optimizer": 0}  # Zeros are not listed.
    parts = ", ".join(f"{show_bytes(size)} for {use}" for use, size in uses.items() if size)
    lasting = memory.weights + memory.gradients + memory.optimizer
    next_shard = dict(itertools.pairwise((None, *SHARDS))).get(plan.grid.shard)
    remedies = {
        f"memory_limit={memory.total} or more": True,
        "more ranks": plan.ranks < len(plan.units),
        "more replicas": bool(plan.grid.shard),
        f"shard={next_shard!r}": plan.grid.replicas > 1 and bool(next_shard),
        "more microbatches or a smaller batch": lasting < limit,
        'recompute="auto"': request.recompute != "auto" and lasting < limit,
        'offload="auto"': request.is_offload_given and plan.offload != "all" and plan.forecast.machine.host_link,
        'schedule="auto"': request.schedule != "auto",
        'split="auto"': request.split != "auto",
        "an optimizer with less state": memory.optimizer > 0,
        "training fewer parameters": lasting >= limit and memory.gradients > 0,
    }
    return ConfigError(
        f"No plan fits in memory. The nearest needs {show_bytes(memory.total)} on rank {rank}, where memory_limit is "
        f"{show_bytes(limit)}: {parts}. What would help: {'; '.join(r for r, helps in remedies.items() if helps)}."
    )


def _out_of_host_memory_error(plan: Plan) -> ConfigError:
    forecast = plan.forecast
    rank = max(range(plan.ranks), key=lambda rank: forecast.host_excess(rank, plan.recompute))
    need, share = forecast.host_bytes(rank, plan.recompute), forecast.machine.host_limits[rank]
    return ConfigError(
        f"No plan fits in memory. The nearest fits on the devices by offloading, but needs {show_bytes(need)} of host "
        f"memory for rank {rank}, whose share is {show_bytes(share)}. What would help: more host memory; a higher "
        "memory_limit; more hosts; an optimizer with less state; training fewer parameters; a quantised model."
    )
