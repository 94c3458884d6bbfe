"""Check a plan that the user passes as `plan=` against the model that it is to run."""

import dataclasses
from collections.abc import Mapping, Sequence

from stagewise.errors import refuse_faults
from stagewise.plan.plan import Plan
from stagewise.plan.units import Size, Unit, tensors_of

_MISFIT = "The plan does not fit the model. Leave plan= out, to plan anew."


def check_outline(plan: Plan, names: Sequence[str], sizes: Mapping[str, Size] | None, ordered: bool) -> None:
    """Raise `ConfigError` for the differences between the plan and the model that show without a batch.

    `names` are the model's units, and `sizes` its tensors, if they are known yet. Unless `ordered` is set, the model
    may call each unit any number of times and in any order.
    """
    planned = [unit.name if ordered else _module_path(unit) for unit in plan.units]
    faults = _unit_differences(planned, names) if ordered or not set(planned) <= set(names) else {}
    if sizes is not None:
        planned_sizes = tensors_of(plan.units)
        faults["tensors that the model lacks"] = [name for name in planned_sizes if name not in sizes]
        faults["parameters of another size"] = [
            f"{name} ({sizes[name].parameters:,} elements for {size.parameters:,})"
            for name, size in planned_sizes.items()
            if name in sizes and sizes[name].parameters != size.parameters
        ]
    refuse_faults(_MISFIT, faults)


def followed(plan: Plan, units: Sequence[Unit]) -> Plan:
    """Return the plan with the units that a real batch has shown, but with the costs that it was made with.

    Raise `ConfigError` if the plan does not fit those units.
    """
    refuse_faults(_MISFIT, _unit_differences([unit.name for unit in plan.units], [unit.name for unit in units]))
    # Only the parameters inside a unit's module count. What else it uses may differ from batch to batch.
    unplanned = [
        name
        for unit in units
        for name, size in unit.tensors.items()
        if size.parameters and name.startswith(f"{_module_path(unit)}.") and name not in plan.users
    ]
    refuse_faults(_MISFIT, obstacles(plan, units) | {"parameters that the plan lacks": unplanned})
    pairs = zip(units, plan.units, strict=True)
    merged = (
        dataclasses.replace(new, cost=old.cost, footprint=old.footprint, carried=old.carried, routed=old.routed)
        for new, old in pairs
    )
    return dataclasses.replace(plan, units=tuple(merged))


def obstacles(plan: Plan, units: Sequence[Unit]) -> dict[str, list[str]]:
    """Return why these units cannot run as the plan says, although their names match. It is empty if they can."""
    starts = [units[stage.start] for stage in plan.stages[1:]]
    spread = [i for stage, ranks in zip(plan.stages, plan.stage_ranks, strict=True) if len(ranks) > 1 for i in stage]
    misplaced = [unit for unit in units if unit.rank not in (None, plan.unit_ranks[unit.name])]
    faults = {
        "units placed by hand on another rank": [
            f"{unit.name} ({unit.rank} for {plan.unit_ranks[unit.name]})" for unit in misplaced
        ],
        "stages that cannot begin where they do": [f"{unit.name} ({unit.joined})" for unit in starts if unit.joined],
        "units that keep state, and so cannot be spread": [units[i].name for i in spread if units[i].stateful],
    }
    return {fault: culprits for fault, culprits in faults.items() if culprits}


def _module_path(unit: Unit) -> str:
    """Return the unit's name without the suffix, such as "#2", that tells repeated calls of a module apart."""
    return unit.name.partition("#")[0]


def _unit_differences(planned: Sequence[str], actual: Sequence[str]) -> dict[str, list[str]]:
    if set(planned) == set(actual):
        return {"units in another order": [f"{b} for {a}" for a, b in zip(planned, actual, strict=False) if a != b]}
    return {
        f"units that the model lacks (it has {len(actual)}, the plan {len(planned)})": [
            name for name in planned if name not in actual
        ],
        f"units that the plan lacks (it has {len(planned)}, the model {len(actual)})": [
            name for name in actual if name not in planned
        ],
    }
