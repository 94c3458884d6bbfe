"""One training step in time and memory, be it predicted or measured."""

from dataclasses import dataclass
from typing import NamedTuple

from stagewise.plan.actions import Action


class Span(NamedTuple):
    action: Action | None
    """None for the update: summing over replicas and ties, clipping and the optimizer's step."""
    start: float
    end: float


class Memory(NamedTuple):
    """A rank's bytes at its peak."""

    weights: int = 0
    gradients: int = 0
    optimizer: int = 0
    activations: int = 0
    """With all else that passes: workspaces, and the gradients of activations."""
    messages: int = 0

    @property
    def total(self) -> int:
        return sum(self)


@dataclass(frozen=True)
class Step:
    spans: list[list[Span]]
    """Each rank's, in order, in seconds from the start of the call."""
    memory: list[Memory]

    @property
    def seconds(self) -> float:
        """Until the last rank has finished."""
        return max(spans[-1].end for spans in self.spans if spans)

    @property
    def busy(self) -> list[float]:
        """Each rank's seconds of work."""
        return [sum(span.end - span.start for span in spans) for spans in self.spans]

    @property
    def idle(self) -> float:
        """The share of the ranks' time that is spent waiting."""
        return 1 - sum(self.busy) / (len(self.spans) * self.seconds) if self.seconds else 0.0
