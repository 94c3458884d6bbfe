"""Units as one tensor-parallel slice runs them, from what a survey of the whole ones found."""

import dataclasses
from collections.abc import Sequence

from stagewise.plan.costs.machine import Machine
from stagewise.plan.grid import Grid
from stagewise.plan.units import Cost, Footprint, Size, Unit

# The activations that every slice has whole, for each pair of a column and a row layer.
_SAVED = 4  # the pair's input, and what a norm before it keeps
_PASSING = 2  # its input, and its output's gradient


def one_slice(units: Sequence[Unit], grid: Grid, machine: Machine | None) -> Sequence[Unit]:
    """Without a machine, the slices' traffic takes no time."""
    if grid.slices == 1:
        return units
    return [_sliced(unit, _input(unit, units), grid, machine) for unit in units]


def _sliced(unit: Unit, given: int, grid: Grid, machine: Machine | None) -> Unit:
    """The work and the memory are taken to go with the parameters."""
    cut = {name: size for name, size in unit.tensors.items() if name in grid.sliced and size.parameters}
    if not cut:
        return unit
    share = sum(size.parameters for size in cut.values()) / sum(size.parameters for size in unit.tensors.values())
    part = 1 - share + share / grid.slices
    layers = {tuple(name.split(".")[:-1]) for name in cut}
    pairs = len({path[:-1] for path in layers})  # those with one parent are a row layer and its column layers

    def smaller(amount: int, activations: int) -> int:
        whole = min(amount, activations * pairs * max(given, unit.footprint.result))
        return whole + round(part * (amount - whole))

    saved, deferred, scratch, result, waiting = unit.footprint
    footprint = Footprint(
        smaller(saved, _SAVED), smaller(deferred, _PASSING), smaller(scratch, _PASSING), result, waiting
    )
    forward = pairs * _summing(result, grid.slices, machine)
    backward = pairs * _summing(given, grid.slices, machine)
    extra = Cost(forward, backward, 0.0, backward)
    cost = unit.cost and Cost(*(part * own + more for own, more in zip(unit.cost, extra, strict=True)))
    sizes = {name: Size(s.parameters // grid.slices, s.bytes // grid.slices, s.trained) for name, s in cut.items()}
    return dataclasses.replace(unit, tensors=unit.tensors | sizes, cost=cost, footprint=footprint)


def _input(unit: Unit, units: Sequence[Unit]) -> int:
    return sum(units[source].footprint.result for source in {value.source for value in unit.reads})


def _summing(size: int, slices: int, machine: Machine | None) -> float:
    """The seconds of an all-reduce, in which each slice adds up one part and hands that round."""
    if not (machine and size):
        return 0.0
    return 2 * (machine.latency + size * (1 - 1 / slices) / (machine.slice_link or machine.link))
