"""The asynchronous schedules: 1F1B that goes on from batch to batch without a flush, while each rank updates alone.

Microbatches are numbered through all batches. A call runs a *window*: the forwards of the call's microbatches, and
the backwards that 1F1B puts between them. Besides those actions, a rank's order has changes to its weights:

    U  update after that microbatch         S, R    stash the weights as that version; release that version
    L  step the learning rate's scheduler   PF, PB  predict weights for forward or backward; RF and RB release them

This is pipedream's window of microbatches 2 and 3:

rank 0  0F2 0BW1 0R0 0S1 0U1 0L1 0F3 0BW2 0R1 0S2 0U2
rank 1  1F2 1BW2 1U2 1F3 1BW3 1U3 1L3
"""

import dataclasses
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from stagewise.plan.actions import Action, Edge, Weights
from stagewise.plan.programs.lowering import Compute, Instruction, Program, lower

ASYNCHRONOUS = ("pipedream", "pipedream_2bw", "ampnet", "spectrain", "xpipe")
STASHING = ASYNCHRONOUS[:2]
"""The schedules with weight stashing, in which a backward runs on the weights that its forward had."""


@dataclass(frozen=True)
class Stream:
    """An asynchronous schedule as an endless sequence of microbatches, with one stage on each rank."""

    name: str
    ranks: int
    every: int
    """The number of microbatches between updates."""
    origin: int = 0
    """The first microbatch's number, which is how many microbatches' gradients were pending when the stream began."""

    @classmethod
    def of(cls, name: str, ranks: int, microbatches: int, every: int | None) -> "Stream":
        """Make the stream for batches of `microbatches`. If `every` is None, the schedule's default applies."""
        return cls(name, ranks, every or (max(microbatches, ranks - 1) if name == "pipedream_2bw" else 1))

    def window(self, start: int, stop: int, ends: Collection[int] = ()) -> list[list[Action]]:
        """Return each rank's order for the microbatches from `start` up to `stop`. An empty window drains the pipeline.

        `ends` are the last microbatches of batches, after which the learning rate's scheduler steps.
        """
        return [list(self._order(rank, start, stop, ends)) for rank in range(self.ranks)]

    def programs(self, orders: list[list[Action]], edges: Sequence[Edge]) -> list[Program]:
        """Lower a window's orders, and mark each computation with the weights that it runs on."""
        programs = lower(orders, edges, lambda action: {"F": 1.0, "BW": 2.0}.get(action.kind, 0.01), window=True)
        return [list(map(self._marked, program)) for program in programs]

    def weights(self, action: Action) -> Weights:
        """Return which weights a forward or a backward runs on."""
        kind, rank, microbatch = action
        if self.name in STASHING:
            return self._version(rank, microbatch)
        # Even a prediction of distance 0 keeps a group's forwards on the same weights while an update comes between.
        return kind[0] if self.distance(rank, kind[0]) or (kind == "F" and self.reuse > 1) else None

    def ahead(self, rank: int) -> int:
        """Return by how many microbatches a rank's forwards run ahead of its backwards."""
        return self.ranks - 1 - rank

    def distance(self, rank: int, direction: str) -> int:
        """Return how many updates ahead the weights are predicted for a forward ("F") or a backward ("B")."""
        if self.name == "spectrain":
            return rank // 2 + (self.ahead(rank) if direction == "F" else 0)
        if self.name == "xpipe":
            ahead = round((self.every + self.ranks - rank / 2 - 2) / self.every)
            return max(ahead, 0) if direction == "F" else (self.every + rank // 2 - 1) // self.every
        return 0

    def copies(self, rank: int) -> int:
        """Return the most copies of its trained weights that a rank has at once, besides the live weights."""
        if self.name in STASHING:
            return 1 if self.name == "pipedream_2bw" else math.ceil(self.ahead(rank) / self.every)
        predicted = [self.weights(Action(kind, rank, 0)) is not None for kind in ("F", "BW")]
        return sum(predicted) if self.reuse > 1 else max(predicted)

    @property
    def reuse(self) -> int:
        """The number of microbatches that one prediction serves."""
        return self.every if self.name == "xpipe" else 1

    def _marked(self, instruction: Instruction) -> Instruction:
        if not isinstance(instruction, Compute):
            return instruction
        # An update may follow any backward, so no weight gradient can wait for later ones.
        return dataclasses.replace(instruction, weight_version=self.weights(instruction.action), flushes=True)

    def _version(self, rank: int, microbatch: int) -> int:
        """Return how many updates have gone into the weights that a microbatch runs on."""
        if self.name == "pipedream_2bw":
            return max(microbatch // self.every - 1, 0)
        return max(microbatch - self.ahead(rank), 0) // self.every

    def _order(self, rank: int, start: int, stop: int, ends: Collection[int]) -> Iterator[Action]:
        ahead = self.ahead(rank)
        for slot in range(start, stop + ahead if start == stop else stop):
            if slot < stop:
                yield from self._with_prediction(Action("F", rank, slot))
            if (microbatch := slot - ahead) >= self.origin:
                yield from self._with_prediction(Action("BW", rank, microbatch))
                yield from self._changes(rank, microbatch)
                if microbatch in ends:
                    yield Action("L", rank, microbatch)

    def _with_prediction(self, action: Action) -> Iterator[Action]:
        """Yield the action, with the prediction of its weights before it and their release after it, where due."""
        direction = self.weights(action)
        if isinstance(direction, str) and (action.microbatch == self.origin or action.microbatch % self.reuse == 0):
            yield action._replace(kind=f"P{direction}")
        yield action
        if isinstance(direction, str) and (action.microbatch + 1) % self.reuse == 0:
            yield action._replace(kind=f"R{direction}")

    def _changes(self, rank: int, microbatch: int) -> Iterator[Action]:
        """Yield the release, stash and update that follow a microbatch's backward, where due."""
        live = microbatch // self.every
        used, following = self._version(rank, microbatch), self._version(rank, microbatch + 1)
        if self.name in STASHING and used < min(live, following):
            yield Action("R", rank, used)
        if (microbatch + 1) % self.every == 0:
            if self.name in STASHING and following <= live:  # The next backward needs what the update overwrites.
                yield Action("S", rank, live)
            yield Action("U", rank, microbatch)
