"""The timeline and peak memory of one training step, either predicted or measured."""

from dataclasses import dataclass
from typing import NamedTuple

from stagewise.plan.actions import Action


class Span(NamedTuple):
    """The interval in which a rank runs one action."""

    action: Action | None
    """None stands for the update: reducing over replicas and tied weights, clipping, and the optimizer's step."""
    start: float
    end: float


class Memory(NamedTuple):
    """A rank's peak memory in bytes, divided by what it is used for."""

    weights: int = 0
    gradients: int = 0
    optimizer: int = 0
    activations: int = 0
    """This includes all other temporary memory, such as workspaces and the gradients of activations."""
    messages: int = 0

    @property
    def total(self) -> int:
        return sum(self)


@dataclass(frozen=True)
class Step:
    """What each rank did or will do in one training step, and how much memory that takes."""

    spans: list[list[Span]]
    """Each rank's spans in order, timed in seconds from the start of the call."""
    memory: list[Memory]
    """Each rank's peak memory."""
    host_memory: tuple[int, ...] = ()
    """The peak bytes that each rank offloads from its GPU to host memory. A measured step has no such figures."""

    @property
    def seconds(self) -> float:
        """The time until the last rank has finished."""
        return max(spans[-1].end for spans in self.spans if spans)

    @property
    def busy(self) -> list[float]:
        """The seconds that each rank spends working."""
        return [sum(span.end - span.start for span in spans) for spans in self.spans]

    @property
    def idle(self) -> float:
        """The fraction of the ranks' time that is spent waiting, which is the pipeline bubble."""
        return 1 - sum(self.busy) / (len(self.spans) * self.seconds) if self.seconds else 0.0
