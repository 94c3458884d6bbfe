"""Units' costs and footprints for microbatches of another size than those measured."""

import dataclasses
from collections.abc import Sequence

from stagewise.plan.units import Cost, Footprint, Unit

_MOST = 256  # microbatches, unless there are more than 64 ranks


def counts_for(ranks: int, rows: int) -> list[int]:
    """The counts that `microbatches="auto"` chooses from: `ranks`, doubled for as long as the rows last."""
    most = min(rows, max(_MOST, 4 * ranks))
    return sorted({min(ranks * 2**power, most) for power in range(most.bit_length() + 1)})


def scaled(small: tuple[int, Sequence[Unit]], large: tuple[int, Sequence[Unit]], rows: int) -> list[Unit]:
    """From the units as measured with two numbers of rows. Each figure has a fixed part, and one that grows."""
    (few, units), (many, others) = small, large
    by_name = {unit.name: unit for unit in others}

    def line(at_few: float, at_many: float) -> float:
        slope = min(max(0.0, (at_many - at_few) / (many - few)), at_many / many) if many > few else at_few / few
        return at_many + slope * (rows - many)

    def one(unit: Unit) -> Unit:
        other = by_name.get(unit.name, unit)
        cost = Cost(*map(line, unit.cost or Cost(), other.cost or Cost()))
        footprint = Footprint(*map(round, map(line, unit.footprint, other.footprint)))
        return dataclasses.replace(unit, cost=cost, footprint=footprint)

    return [one(unit) for unit in units]
