"""Extrapolate units' costs and footprints to microbatch sizes that were not measured."""

import dataclasses
from collections.abc import Sequence

from stagewise.plan.units import Cost, Footprint, Unit

_MAX_MICROBATCHES = 256  # With more than 64 ranks, the limit is four for each rank.


def microbatch_counts(ranks: int, rows: int) -> list[int]:
    """Return the counts that `microbatches="auto"` chooses from: `ranks`, doubled for as long as the rows last."""
    limit = min(rows, max(_MAX_MICROBATCHES, 4 * ranks))
    return sorted({min(ranks * 2**power, limit) for power in range(limit.bit_length() + 1)})


def scaled(small: tuple[int, Sequence[Unit]], large: tuple[int, Sequence[Unit]], rows: int) -> list[Unit]:
    """Return the units for a microbatch of `rows`, from two measurements that are each `(rows, units)`.

    Each figure is taken to have a fixed part and a part that grows with the rows, neither of them negative.
    """
    (few, small_units), (many, large_units) = small, large
    large_by_name = {unit.name: unit for unit in large_units}

    def extrapolate(at_few: float, at_many: float) -> float:
        slope = min(max(0.0, (at_many - at_few) / (many - few)), at_many / many) if many > few else at_few / few
        return at_many + slope * (rows - many)

    def scale(unit: Unit) -> Unit:
        larger = large_by_name.get(unit.name, unit)
        cost = Cost(*map(extrapolate, unit.cost or Cost(), larger.cost or Cost()))
        footprint = Footprint(*map(round, map(extrapolate, unit.footprint, larger.footprint)))
        carried = round(extrapolate(unit.carried, larger.carried))
        routed = round(extrapolate(unit.routed, larger.routed))
        return dataclasses.replace(unit, cost=cost, footprint=footprint, carried=carried, routed=routed)

    return [scale(unit) for unit in small_units]
