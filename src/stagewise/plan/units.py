"""The planner's view of a model: a sequence of units, and the values that pass between them.

The field names of these records are part of the stored format of a plan.
"""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

LARGE = 2**21
"""A weight gradient of at least this many bytes outgrows a core's private cache, so it is never left to autograd."""


class Cost(NamedTuple):
    """The seconds that each kind of action takes for one microbatch."""

    F: float = 0.0
    B: float = 0.0
    W: float = 0.0
    BW: float = 0.0


def total(costs: Iterable[Cost]) -> Cost:
    """Add up the costs for each kind of action."""
    return Cost(*map(sum, zip(*costs, strict=True)))


class Footprint(NamedTuple):
    """The bytes of activations that a unit needs for one microbatch."""

    saved: int = 0
    """What autograd keeps from F until B. A tensor that several units save is charged to the first of them."""
    deferred: int = 0
    """What the deferred weight gradients keep from B until W."""
    scratch: int = 0
    """The peak of any further memory while the unit runs."""
    result: int = 0
    """The outputs that later units read."""
    waiting: int = 0
    """The small weight-gradient products that wait to be joined into one. This figure covers all microbatches."""


class Size(NamedTuple):
    """The size of a parameter or buffer."""

    parameters: int
    """The number of elements of a parameter, or 0 for a buffer."""
    bytes: int
    trained: bool

    @property
    def is_narrow(self) -> bool:
        """Whether this is a trained 16-bit parameter, whose gradient, and any master, has twice its bytes."""
        return self.trained and self.bytes == 2 * self.parameters

    @property
    def is_frozen(self) -> bool:
        """Whether this is a parameter that is not trained."""
        return self.parameters > 0 and not self.trained


class Value(NamedTuple):
    """A value that the unit at position `source` produces and a later unit reads. Its return value has no name."""

    source: int
    name: str = ""


@dataclass(frozen=True)
class Unit:
    """A piece of the model that is never divided between stages, such as one call of a transformer block."""

    name: str
    tensors: dict[str, Size] = field(default_factory=dict)
    """The parameters and buffers that the unit uses, by name."""
    reads: tuple[Value, ...] = ()
    cost: Cost | None = None
    """None until the unit has been timed or estimated."""
    footprint: Footprint = Footprint()  # noqa: RUF009
    joined: str = ""
    """The reason why no stage may begin at this unit. It is empty if one may."""
    stateful: bool = False
    """Whether the unit changes a buffer or an attribute, so that one rank must run all its microbatches."""
    marked: bool = False
    """Whether `sw.cut()` stands before the unit."""
    rank: int | None = None
    """The rank on which the user placed the unit, if any."""
    carried: int = field(default=0, metadata={"since_version": 6})
    """The bytes besides its result that cross a cut after the unit, since the model's own forward still holds them."""
    routed: int = field(default=0, metadata={"since_version": 7})
    """Under expert parallelism, the bytes of the tokens that a microbatch sends to the unit's experts."""

    @property
    def sent_bytes(self) -> int:
        """The bytes that a later stage gets from the unit, for one microbatch."""
        return self.footprint.result + self.carried

    @functools.cached_property
    def quantized_bytes(self) -> int:
        """The bytes of the frozen weights that have fewer than 16 bits for each element."""
        return sum(size.bytes for size in self.tensors.values() if size.is_frozen and size.bytes < 2 * size.parameters)


def tensors_of(units: Iterable[Unit]) -> dict[str, Size]:
    """Return the parameters and buffers that any of the units uses, by name."""
    return {name: size for unit in units for name, size in unit.tensors.items()}


def parameters(units: Iterable[Unit]) -> int:
    """Count the units' parameter elements. A shared parameter counts once."""
    return sum(size.parameters for size in tensors_of(units).values())


def unit_seconds(units: Iterable[Unit], unmeasured: float = 0.0) -> list[float]:
    """Return each unit's time for one forward and backward, or `unmeasured` for a unit without a cost."""
    return [unit.cost.F + unit.cost.BW if unit.cost else unmeasured for unit in units]
