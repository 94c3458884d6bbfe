"""Add expert parallelism to the units' costs. Those were found with one replica's share of the experts."""

import dataclasses
from collections.abc import Sequence

from stagewise.plan.costs.machine import Machine
from stagewise.plan.grid import Grid
from stagewise.plan.units import Cost, Size, Unit, total


def per_ep_rank(units: Sequence[Unit], grid: Grid, machine: Machine | None) -> Sequence[Unit]:
    """Return the units as one replica runs them, if all experts get equally many tokens and no exchange is hidden."""
    if grid.expert_parallel == 1:
        return units
    return [_divided(unit, grid, machine) for unit in units]


def _divided(unit: Unit, grid: Grid, machine: Machine | None) -> Unit:
    count = grid.expert_parallel
    experts = {name: size for name, size in unit.tensors.items() if name in grid.experts}
    sizes = {name: Size(size.parameters // count, size.bytes // count, size.trained) for name, size in experts.items()}
    cost = unit.cost
    if cost and machine and unit.routed:
        link = machine.expert_link or machine.replica_link or machine.link
        all_to_all = machine.collective_seconds(1, 1) + unit.routed * (1 - 1 / count) / link
        # The requests go up and down a tree, and then the tokens go there and back.
        exchange = 2 * machine.latency * (count - 1).bit_length() + 2 * all_to_all
        cost = total([cost, Cost(exchange, exchange, 0.0, exchange)])
    footprint = unit.footprint._replace(scratch=unit.footprint.scratch + 2 * unit.routed)
    return dataclasses.replace(unit, tensors=unit.tensors | sizes, cost=cost, footprint=footprint)
