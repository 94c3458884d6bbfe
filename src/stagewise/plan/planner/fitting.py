"""Fit a plan into memory by recomputing or offloading as little as will do, or say why it cannot be."""

import itertools

from stagewise.errors import ConfigError
from stagewise.plan.amounts import show_bytes
from stagewise.plan.grid import SHARDS
from stagewise.plan.plan import Plan
from stagewise.plan.planner.layouts import Request

_EACH = 3  # the stages of a rank that has more are all treated alike


def fitted(plan: Plan) -> Plan:
    """With the quickest way for each stage that keeps its rank within the limit, or else the smallest."""
    forecast, machine = plan.forecast, plan.machine
    if not machine or not forecast.excess:
        return plan
    ways, known = list(plan.recompute), ("never", "always", "offload")[: 3 if machine.host_link else 2]
    for rank, limit in enumerate(machine.limits):
        if forecast.memory(rank, ways).total <= limit:
            continue
        own = [stage for stage, ranks in enumerate(plan.stage_ranks) if rank in ranks]
        options = itertools.product(known, repeat=len(own)) if len(own) <= _EACH else [(w,) * len(own) for w in known]
        timed = []
        for option in options:
            chosen = dict(zip(own, option, strict=True))
            trial = [chosen.get(stage, way) for stage, way in enumerate(ways)]
            seconds = sum((cost := forecast.cost(stage, rank, way)).F + cost.BW for stage, way in chosen.items())
            timed.append((seconds, -option.count("never"), trial))
        trials = [trial for _, _, trial in sorted(timed)]
        fitting = next((trial for trial in trials if forecast.memory(rank, trial).total <= limit), None)
        ways = fitting or min(trials, key=lambda trial: forecast.memory(rank, trial).total)
    return plan.with_recompute(tuple(ways))


def shortage(plan: Plan, request: Request) -> ConfigError:
    """`plan` is the one that came nearest."""
    assert plan.machine is not None
    memories, limits = plan.forecast.memories, plan.machine.limits
    rank = max(range(plan.ranks), key=lambda rank: memories[rank].total - limits[rank])
    memory, limit = memories[rank], limits[rank]
    uses = {**memory._asdict(), "optimizer state": memory.optimizer, "optimizer": 0}
    parts = ", ".join(f"{show_bytes(size)} for {use}" for use, size in uses.items() if size)
    lasting = memory.weights + memory.gradients + memory.optimizer
    further = dict(itertools.pairwise((None, *SHARDS))).get(plan.grid.shard)
    remedies = {
        f"memory_limit={memory.total} or more": True,
        "more ranks": plan.ranks < len(plan.units),
        "more replicas": bool(plan.grid.shard),
        f"shard={further!r}": plan.grid.replicas > 1 and bool(further),
        "more microbatches or a smaller batch": lasting < limit,
        'recompute="auto"': request.recompute != "auto" and lasting < limit,
        'schedule="auto"': request.schedule != "auto",
        'split="auto"': request.split != "auto",
        "an optimizer with less state": memory.optimizer > 0,
        "training fewer parameters": lasting >= limit and memory.gradients > 0,
    }
    return ConfigError(
        f"No plan fits in memory. The nearest needs {show_bytes(memory.total)} on rank {rank}, where memory_limit is "
        f"{show_bytes(limit)}: {parts}. What would help: {'; '.join(r for r, helps in remedies.items() if helps)}."
    )
