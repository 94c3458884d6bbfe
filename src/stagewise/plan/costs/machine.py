"""What the planner knows of the ranks, and of the work that belongs to no unit."""

from dataclasses import dataclass, field
from typing import NamedTuple

from stagewise.plan.grid import SECOND


class Update(NamedTuple):
    """What clipping and the optimizer's step take."""

    tensor_seconds: float = 0.0
    """For each trained tensor."""
    byte_seconds: float = 0.0
    """For each byte of them."""
    state: float = 0.0
    """The optimizer's bytes for each of theirs."""
    scratch: float = 0.0
    """Passing bytes for each byte of those that are updated at once."""
    together: bool = False
    """Whether that is all of them, or one at a time."""


@dataclass(frozen=True)
class Machine:
    speeds: tuple[float, ...]
    """Each rank's, where that of the units' costs is 1."""
    limits: tuple[int, ...]
    """Each rank's memory, in bytes."""
    action_seconds: float = 40e-6
    """The engine's own, for each action."""
    step_seconds: float = 0.0
    """The engine's own, before each step."""
    latency: float = 60e-6
    link: float = 2e9
    """Bytes a second between two ranks."""
    host_link: float = 0.0
    """Bytes a second between a rank's device and host memory; 0 if there is no other memory to offload to."""
    update: Update = Update()  # noqa: RUF009
    assumed: str = ""
    """The hardware that the figures were estimated for. Empty if they were measured."""
    replica_link: float = field(default=0.0, metadata=SECOND)
    """Bytes a second between a rank's replicas; 0 for `link`."""
    slice_link: float = field(default=0.0, metadata=SECOND)
    """The same between its slices."""
