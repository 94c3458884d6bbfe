"""Let the replicas of a stage exchange values within a forward, without leaving one waiting if another fails.

Each exchange is one round of an all-gather. After every forward, even one that has failed or was skipped, a replica
goes on with empty rounds until all replicas have ended theirs, so all take part in the same number of rounds:

    replica 0    value    value    fails     ended
    replica 1    value    ended    ended
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from stagewise.parallel.context import PeerLeftAction
from stagewise.parallel.group import Group
from stagewise.values.nested import map_tensors

_TOPIC = "a step's all_gather"


class ReplicaExchange:
    """The exchanges of one worker in one pass.

    Another replica may need this worker's experts before it reaches a round, so they are served once before each.
    """

    def __init__(self, dp_group: Group, serve_experts: Callable[[], None]) -> None:
        self._group, self._serve_experts = dp_group, serve_experts
        self._in_forward = False
        self._received: dict[tuple[int, int], list[list[Any]]] = {}

    def begin_forward(self) -> None:
        self._in_forward = True

    def all_gather_for(self, stage: int, microbatch: int) -> Callable[[Any], list[Any]]:
        """Return the all-gather for one forward. In a recomputation, it returns the first forward's values again."""
        if not self._in_forward:
            earlier = iter(self._received.pop((stage, microbatch)))
            return lambda _: next(earlier)
        received = self._received[stage, microbatch] = []

        def all_gather(value: Any) -> list[Any]:
            self._serve_experts()
            values = self._group.all_gather_object(_TOPIC, [map_tensors(Tensor.cpu, value)])
            if not all(values):
                raise PeerLeftAction("Only some replicas call all_gather in this step. Let all make the same calls.")
            received.append([value for (value,) in values])
            return map_tensors(Tensor.clone, received[-1])

        return all_gather

    def end_forward(self, serve_again: Callable[[], None]) -> None:
        """Wait until the other replicas have ended this forward too. The caller has just served the experts."""
        self._in_forward = False
        while any(self._group.all_gather_object(_TOPIC, [])):
            serve_again()
