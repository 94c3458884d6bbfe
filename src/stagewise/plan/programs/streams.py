"""The asynchronous schedules: 1F1B that goes on from batch to batch, while each rank updates by itself.

Microbatches are numbered through all batches. A call runs a *window*: the forwards of its own microbatches, and
the backwards that 1F1B puts between them. Besides those actions, a rank's order has changes to its weights:

    U  update, after that microbatch        S, R    stash the weights as that version, and release it
    L  step the learning rate's scheduler   PF, PB  predict weights for forward or backward; RF and RB release them

pipedream, in the window of microbatches 2 and 3:

rank 0  0F2 0BW1 0R0 0S1 0U1 0L1 0F3 0BW2 0R1 0S2 0U2
rank 1  1F2 1BW2 1U2 1F3 1BW3 1U3 1L3
"""

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from stagewise.plan.actions import Action, Edge, Weights
from stagewise.plan.programs.lowering import Compute, Program, lower

ASYNCHRONOUS = ("pipedream", "pipedream_2bw", "ampnet", "spectrain", "xpipe")
STASHING = ASYNCHRONOUS[:2]
"""Those whose backward has the weights that its forward had."""


@dataclass(frozen=True)
class Stream:
    name: str
    ranks: int
    every: int
    """The microbatches for each update."""
    origin: int = 0
    """The first one's number, which is the count of those whose gradients were pending when the stream began."""

    @classmethod
    def of(cls, name: str, ranks: int, microbatches: int, every: int | None) -> "Stream":
        return cls(name, ranks, every or (max(microbatches, ranks - 1) if name == "pipedream_2bw" else 1))

    def window(self, start: int, stop: int, ends: Collection[int] = ()) -> list[list[Action]]:
        """Each rank's order. An empty window drains the pipeline. `ends` are the batches' last microbatches."""
        return [list(self._order(rank, start, stop, ends)) for rank in range(self.ranks)]

    def programs(self, orders: list[list[Action]], edges: Sequence[Edge]) -> list[Program]:
        programs = lower(orders, edges, lambda action: {"F": 1.0, "BW": 2.0}.get(action.kind, 0.01), window=True)
        return [
            [dataclasses.replace(i, weights=self.weights(i.action)) if isinstance(i, Compute) else i for i in program]
            for program in programs
        ]

    def weights(self, action: Action) -> Weights:
        kind, rank, microbatch = action
        if self.name in STASHING:
            return self._version(rank, microbatch)
        # A prediction of no distance still holds a group's forwards together while an update comes between them.
        return kind[0] if self.distance(rank, kind[0]) or (kind == "F" and self.reuse > 1) else None

    def distance(self, rank: int, direction: str) -> int:
        """How many updates ahead a forward ("F") or a backward ("B") is predicted."""
        ranks, group = self.ranks, self.every
        if self.name == "spectrain":
            return rank // 2 + (ranks - rank - 1 if direction == "F" else 0)
        if self.name == "xpipe":
            ahead = round((group + ranks - rank / 2 - 2) / group)
            return max(ahead, 0) if direction == "F" else (group + rank // 2 - 1) // group
        return 0

    def copies(self, rank: int) -> int:
        """The most copies of its trained weights that a rank has at once, besides the weights themselves."""
        if self.name in STASHING:
            return 1 if self.name == "pipedream_2bw" else -(-(self.ranks - 1 - rank) // self.every)
        predicted = [self.weights(Action(kind, rank, 0)) is not None for kind in ("F", "BW")]
        return sum(predicted) if self.reuse > 1 else max(predicted)

    @property
    def reuse(self) -> int:
        """How many microbatches a prediction serves."""
        return self.every if self.name == "xpipe" else 1

    def _version(self, rank: int, microbatch: int) -> int:
        """The count of updates in the weights that a microbatch runs on."""
        if self.name == "pipedream_2bw":
            return max(microbatch // self.every - 1, 0)
        return max(microbatch - (self.ranks - 1 - rank), 0) // self.every

    def _order(self, rank: int, start: int, stop: int, ends: Collection[int]) -> Iterator[Action]:
        ahead, last = self.ranks - 1 - rank, stop - 1 if start == stop else None
        for slot in range(start, stop if last is None else stop + ahead):
            if last is None:
                yield from self._predicted(Action("F", rank, slot))
            if (microbatch := slot - ahead) >= self.origin:
                yield from self._predicted(Action("BW", rank, microbatch))
                yield from self._changes(rank, microbatch)
                yield from [Action("L", rank, microbatch)] * (microbatch in ends)

    def _predicted(self, action: Action) -> Iterator[Action]:
        _, rank, microbatch = action
        if not isinstance(direction := self.weights(action), str):
            yield action
            return
        if microbatch == self.origin or not microbatch % self.reuse:
            yield Action(f"P{direction}", rank, microbatch)
        yield action
        if not (microbatch + 1) % self.reuse:
            yield Action(f"R{direction}", rank, microbatch)

    def _changes(self, rank: int, microbatch: int) -> Iterator[Action]:
        """After its backward."""
        live, stashing = microbatch // self.every, self.name in STASHING
        used, following = self._version(rank, microbatch), self._version(rank, microbatch + 1)
        if stashing and used < min(live, following):
            yield Action("R", rank, used)
        if not (microbatch + 1) % self.every:
            yield from [Action("S", rank, live)] * (stashing and following <= live)
            yield Action("U", rank, microbatch)
