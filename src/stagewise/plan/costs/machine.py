"""What the planner knows about the hardware, and about the work that belongs to no unit."""

from dataclasses import dataclass, field
from typing import NamedTuple

_HOP_SECONDS = 3e-6  # assumed for each step round a collective's ring, besides the time of its bytes
CPU_JITTER, GPU_JITTER = 0.1, 0.02
"""The values of `Machine.jitter` that planning assumes. They also cover the error in measuring a unit."""
MASTER_CHUNK = 2**24
"""How many elements of a master weight are compared with its 16-bit weight at once."""


class Update(NamedTuple):
    """The time and memory that gradient clipping and the optimizer's step take.

    A 16-bit weight that has a master counts with the master's bytes. All fields are zero if there is no optimizer.
    """

    tensor_seconds: float = 0.0
    """The fixed time for each trained tensor."""
    byte_seconds: float = 0.0
    """The time for each byte of trained weights."""
    state: float = 0.0
    """The bytes of optimizer state, with the moving average, for each byte of trained weights."""
    scratch: float = 0.0
    """The temporary bytes for each byte of the weights that are updated at once."""
    together: bool = False
    """Whether the optimizer updates all tensors at once, as opposed to one at a time."""


@dataclass(frozen=True)
class Machine:
    """The ranks' speeds and memory, the links between them, and the executor's overheads."""

    speeds: tuple[float, ...]
    """Each rank's speed, relative to the speed that the units' costs assume."""
    limits: tuple[int, ...]
    """Each rank's memory limit, in bytes."""
    action_seconds: float = 40e-6
    """The executor's overhead for each action."""
    step_seconds: float = 0.0
    """The overhead before a step's first action."""
    latency: float = 60e-6
    """The seconds that a message between two ranks takes regardless of its size."""
    link: float = 2e9
    """The bytes a second between two pipeline ranks."""
    host_link: float = 0.0
    """The bytes a second between a rank's device and host memory, or 0 if there is no other memory to offload to."""
    update: Update = Update()  # noqa: RUF009
    assumed: str = ""
    """The hardware that the figures were estimated for. It is empty if they were measured."""
    replica_link: float = field(default=0.0, metadata={"since_version": 2})
    """The bytes a second between data-parallel replicas, or 0 to use `link`."""
    slice_link: float = field(default=0.0, metadata={"since_version": 2})
    """The bytes a second between tensor-parallel ranks, or 0 to use `link`."""
    whole_owners: bool = field(default=False, metadata={"since_version": 4})
    """Whether ZeRO gives each parameter whole to one replica, since the optimizer cannot update a part of one."""
    jitter: float = field(default=0.0, metadata={"since_version": 5})
    """The standard deviation of an action's time, as a fraction of that time."""
    host_update: Update | None = field(default=None, metadata={"since_version": 6})
    """The optimizer's step on the CPU of a GPU's host, or None if it is not known to work there."""
    host_limits: tuple[int, ...] = field(default=(), metadata={"since_version": 6})
    """The bytes of host memory that each rank's workers may each offload to. It is empty if that is unknown."""
    expert_link: float = field(default=0.0, metadata={"since_version": 7})
    """The bytes a second in the all-to-all that takes tokens to the experts, or 0 to use `replica_link`."""

    def collective_seconds(self, calls: int, hops: int) -> float:
        """Return the time that collectives take regardless of their size, given their steps round the ring."""
        return calls * self.latency + hops * _HOP_SECONDS
