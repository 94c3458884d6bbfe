"""Deeper pipelines than there are cores for, SIMULATED from the costs that 2 local workers measure.

The model is the `gpt` workload grown to 4p - 1 blocks, with 2p microbatches. Efficiency is here the units' own
time, over the ranks, over the step.
"""

import dataclasses

from workloads import build, pipeline

from stagewise.plan.planner.choose import best_plan
from stagewise.plan.planner.layouts import Request
from stagewise.plan.units import Value


def grown(plan, ranks):
    first, block, *_, last = plan.units
    units = [
        dataclasses.replace(
            unit,
            name=str(i),
            tensors={f"{i}.{name}": size for name, size in unit.tensors.items()},
            reads=(Value(i - 1),) if i else (),
        )
        for i, unit in enumerate([first, *[block] * (4 * ranks - 1), last])
    ]
    return units, dataclasses.replace(plan.machine, speeds=(1.0,) * ranks, limits=plan.machine.limits[:1] * ranks)


work = build("gpt")
with pipeline(work, ranks=2, example=(work.x, work.y)) as pipe:
    measured = pipe.plan
for ranks in (2, 4, 8, 64):
    units, machine = grown(measured, ranks)
    ideal = 2 * sum(unit.cost.F + unit.cost.BW for unit in units)
    names = "1f1b", "interleaved", "zb_v", "auto"
    plans = {name: best_plan({2 * ranks: units}, Request(ranks, 2 * ranks, name), machine) for name in names}
    print(f"{ranks} ranks:", ", ".join(f"{name} {ideal / plan.predicted.seconds:.2f}" for name, plan in plans.items()))
