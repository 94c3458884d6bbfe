"""Estimate what units cost on one worker, when tensor or expert parallelism divides their weights."""

import dataclasses
from collections.abc import Container, Sequence

from stagewise.plan.costs.machine import Machine
from stagewise.plan.grid import Grid
from stagewise.plan.units import Cost, Footprint, Size, Unit, total

# For each pair of a column-parallel and a row-parallel layer, every rank holds so many activations undivided.
_WHOLE_SAVED = 4  # the pair's input, and what a norm before it saves
_WHOLE_TEMPORARY = 2  # the pair's input, and its output's gradient


def per_worker(units: Sequence[Unit], grid: Grid, machine: Machine | None) -> Sequence[Unit]:
    """Return the units as one worker runs them. Without a machine, the collectives take no time."""
    if grid.slices > 1:
        units = [_on_tp_rank(unit, units, grid, machine) for unit in units]
    if grid.expert_parallel > 1:
        units = [_on_ep_rank(unit, grid, machine) for unit in units]
    return units


def _on_tp_rank(unit: Unit, units: Sequence[Unit], grid: Grid, machine: Machine | None) -> Unit:
    """Shrink a unit that was measured undivided in proportion to its parameters, and add the all-reduces' time."""
    sliced = {name: size for name, size in unit.tensors.items() if name in grid.sliced and size.parameters}
    if not sliced:
        return unit
    share = sum(size.parameters for size in sliced.values()) / sum(size.parameters for size in unit.tensors.values())
    remaining = 1 - share + share / grid.slices
    # The layers that have the same parent module are one row-parallel layer and its column-parallel layers.
    pairs = len({tuple(name.split(".")[:-2]) for name in sliced})
    inputs = sum(units[source].footprint.result for source in {value.source for value in unit.reads})

    def shrink(size: int, whole_activations: int) -> int:
        whole = min(size, whole_activations * pairs * max(inputs, unit.footprint.result))
        return whole + round(remaining * (size - whole))

    saved, deferred, scratch, result, waiting = unit.footprint
    footprint = Footprint(
        shrink(saved, _WHOLE_SAVED),
        shrink(deferred, _WHOLE_TEMPORARY),
        shrink(scratch, _WHOLE_TEMPORARY),
        result,
        waiting,
    )
    # Under autocast, float32 weights leave the values between units in float32, but the all-reduces in 16 bits.
    is_narrowed = grid.precision and all(size.bytes == 4 * size.parameters for size in sliced.values())
    forward, backward = (
        pairs * _all_reduce_seconds(size // 2 if is_narrowed else size, grid.slices, machine)
        for size in (result, inputs)
    )
    times = zip(unit.cost or Cost(), Cost(forward, backward, 0.0, backward), strict=True)
    cost = Cost(*(remaining * compute + all_reduce for compute, all_reduce in times)) if unit.cost else None
    return dataclasses.replace(unit, tensors=_divided(unit, sliced, grid.slices), cost=cost, footprint=footprint)


def _all_reduce_seconds(size: int, tp_size: int, machine: Machine | None) -> float:
    """Return the time of an all-reduce of `size` bytes on a ring."""
    if not (machine and size):
        return 0.0
    sent = 2 * size * (1 - 1 / tp_size)
    return machine.collective_seconds(1, 2 * (tp_size - 1)) + sent / (machine.slice_link or machine.link)


def _on_ep_rank(unit: Unit, grid: Grid, machine: Machine | None) -> Unit:
    """Add the exchange of tokens to a unit that was measured with one replica's share of the experts.

    All experts are assumed to get equally many tokens, and no exchange to overlap with computation.
    """
    count = grid.expert_parallel
    cost = unit.cost
    if cost and machine and unit.routed:
        link = machine.expert_link or machine.replica_link or machine.link
        all_to_all = machine.collective_seconds(1, 1) + unit.routed * (1 - 1 / count) / link
        # The requests go up and down a tree, and then the tokens go there and back.
        exchange = 2 * machine.latency * (count - 1).bit_length() + 2 * all_to_all
        cost = total([cost, Cost(exchange, exchange, 0.0, exchange)])
    footprint = unit.footprint._replace(scratch=unit.footprint.scratch + 2 * unit.routed)
    return dataclasses.replace(unit, tensors=_divided(unit, grid.experts, count), cost=cost, footprint=footprint)


def _divided(unit: Unit, names: Container[str], count: int) -> dict[str, Size]:
    """Return the sizes of the unit's tensors, if those in `names` are divided among `count` workers."""
    return unit.tensors | {
        name: Size(size.parameters // count, size.bytes // count, size.trained)
        for name, size in unit.tensors.items()
        if name in names
    }
