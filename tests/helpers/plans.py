"""Plans from made-up costs, which need neither a model nor a clock."""

import dataclasses

from stagewise.plan.costs.machine import Machine, Update
from stagewise.plan.planner.layouts import Request, layouts
from stagewise.plan.planner.spreading import with_heaviest_spread
from stagewise.plan.step import Span, Step
from stagewise.plan.units import Cost, Footprint, Size, Unit, Value

MIB = 2**20


def units(names, head=1):
    """Return a chain of units, whose last unit is `head` times as heavy as the others."""
    weights = [1] * (len(names) - 1) + [head]
    return [
        Unit(
            name,
            {f"{name}.weight": Size(weight * MIB, weight * 4 * MIB, True)},
            (Value(position - 1),) if position else (),
            Cost(weight * 1e-3, weight * 1.1e-3, weight * 0.9e-3, weight * 1.9e-3),
            Footprint(saved=3 * MIB, deferred=2 * MIB, scratch=MIB, result=MIB // 4),
        )
        for position, (name, weight) in enumerate(zip(names, weights, strict=True))
    ]


def fake_plan(schedule="1f1b", ranks=2, microbatches=4, names=None, head=1, **machine):
    """Return a measured plan for a chain of units. Further keywords are fields of its `Machine`."""
    names = names or ["embed", *(f"layers.{i}" for i in range(2 * ranks)), "head"]
    plan = layouts(units(names, head), Request(ranks, microbatches, schedule))[0]
    machine = {"limits": (128 * MIB,) * ranks, "update": Update(1e-5, 1e-10, 2.0, 1.0)} | machine
    return dataclasses.replace(plan, machine=Machine((1.0,) * ranks, **machine), reason="Because.", remarks=("Mind.",))


def spread_plan(**options):
    """Return a plan in which the ranks share the microbatches of the last stage."""
    return next(with_heaviest_spread(fake_plan(head=8, **options)))


def slower(step, by=1.25):
    """Return the step as a measurement might show it: later, with gaps, and with more activations."""
    stretched = [[Span(s.action, by * s.start, by * s.start + s.end - s.start) for s in spans] for spans in step.spans]
    return Step(stretched, [memory._replace(activations=2 * memory.activations) for memory in step.memory])
