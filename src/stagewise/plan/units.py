"""The one description of a model that the planner sees: units, and the values that pass between them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple


class Cost(NamedTuple):
    """Seconds for one microbatch, by kind of action."""

    F: float = 0.0
    B: float = 0.0
    W: float = 0.0
    BW: float = 0.0


def total(costs: Iterable[Cost]) -> Cost:
    return Cost(*map(sum, zip(*costs, strict=True)))


class Value(NamedTuple):
    """Something that unit `source` makes and a later unit reads. The unit's own result has no name."""

    source: int
    name: str = ""


@dataclass(frozen=True)
class Unit:
    name: str
    tensors: dict[str, int] = field(default_factory=dict)
    """The parameters and buffers that it uses, with their element counts; a buffer counts 0."""
    reads: tuple[Value, ...] = ()
    cost: Cost | None = None
    joined: str = ""
    """Why no stage may begin here, if none may."""
    marked: bool = False
    """Whether `sw.cut()` stands before it."""
    rank: int | None = None
    """Where the user placed it."""


def parameters(units: Iterable[Unit]) -> int:
    """How many parameter elements the units hold, a shared one counted once."""
    return sum({name: size for unit in units for name, size in unit.tensors.items()}.values())
