"""The memory that a stage's activations take."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from stagewise.plan.units import Footprint


class Room(NamedTuple):
    """A stage's bytes for one microbatch."""

    received: int
    saved: int
    deferred: int
    waiting: int
    whole: int
    """The most during an F or a BW."""
    split: int
    """The most during a B, in which what is deferred grows as what was saved shrinks."""

    @classmethod
    def of(cls, footprints: Sequence[Footprint], received: int, unsaved: int) -> "Room":
        """`unsaved` is input that an earlier stage's unit has counted as saved, and this stage has a copy of."""
        saved = list(itertools.accumulate((own.saved for own in footprints), initial=unsaved))[1:]
        deferred = list(itertools.accumulate((own.deferred for own in reversed(footprints)), initial=0))[::-1]
        peaks = [before + own.scratch for before, own in zip(saved, footprints, strict=True)]
        rises = [max(own.scratch, own.deferred - own.saved + own.result) for own in footprints]
        split = max(deferred[0], *map(sum, zip(saved, rises, deferred[1:], strict=True)))
        waiting = sum(own.waiting for own in footprints)
        # The gradient that came in is held until the action ends.
        return cls(received, saved[-1], deferred[0], waiting, max(peaks), split + footprints[-1].result)

    def kept(self, way: str, last: bool = False) -> int:
        """From F until B."""
        return {"never": self.saved, "offload": 0}.get("never" if last and way == "except_last" else way, self.received)

    def effects(self, way: str, last: bool = False) -> dict[str, tuple[int, int]]:
        """What each kind of action adds to its rank's bytes: at the most while it runs, and from then on."""
        kept = self.kept(way, last)
        # Another microbatch's activations on their way in or out, or the input's second copy.
        besides = {"never": 0, "offload": self.saved}.get(way, self.received)
        return {
            "F": (besides + self.whole, kept),
            "BW": (besides + self.whole - kept, -kept),
            "B": (besides + self.split - kept, self.deferred - kept),
            "W": (0, -self.deferred),
        }
