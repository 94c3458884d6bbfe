"""The memory that a stage's activations take, and how each kind of action changes it."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from stagewise.plan.units import Unit


class StageActivations(NamedTuple):
    """A stage's activation bytes for one microbatch. `saved`, `deferred` and `waiting` are as in `Footprint`."""

    inputs: int
    """What the stage reads from other stages. It keeps only this if it recomputes."""
    saved: int
    deferred: int
    waiting: int
    whole_peak: int
    """The peak during an F or a BW."""
    split_peak: int
    """The peak during a B, in which the deferred bytes grow while the saved bytes shrink."""
    held: int = 0
    """The part of `saved` that stays on the device even if the activations are offloaded."""
    part: "StageActivations | None" = None
    """If the stage runs in parts, the most that any of them needs, since each is recomputed or offloaded by itself."""

    @classmethod
    def of(cls, units: Sequence[Unit], inputs: int) -> "StageActivations":
        """Add up the footprints of a stage's units, given the bytes of the stage's inputs."""
        footprints = [unit.footprint for unit in units]
        # A saved input was charged to a unit of an earlier stage, but this stage has its own copy.
        saved_inputs = inputs if footprints[0].saved else 0
        saved = list(itertools.accumulate((unit.saved for unit in footprints), initial=saved_inputs))[1:]
        deferred = list(itertools.accumulate((unit.deferred for unit in reversed(footprints)), initial=0))[::-1]
        whole_peak = max(so_far + unit.scratch for so_far, unit in zip(saved, footprints, strict=True))
        rises = [max(unit.scratch, unit.deferred - unit.saved + unit.result) for unit in footprints]
        split_peak = max(deferred[0], *map(sum, zip(saved, rises, deferred[1:], strict=True)))
        waiting = sum(unit.waiting for unit in footprints)
        # The incoming gradient, which is as large as the last result, is held until the B ends.
        return cls(inputs, saved[-1], deferred[0], waiting, whole_peak, split_peak + footprints[-1].result)

    def in_parts(self, parts: Sequence["StageActivations"]) -> "StageActivations":
        """Return the figures for the stage when it runs as these parts, each of which keeps its own input."""
        later = list(itertools.accumulate((part.deferred for part in reversed(parts)), initial=0))[-2::-1]
        most = self._replace(
            saved=max(part.saved for part in parts),
            whole_peak=max(part.inputs + part.whole_peak for part in parts),
            split_peak=max(part.inputs + part.split_peak + after for part, after in zip(parts, later, strict=True)),
        )
        inner = sum(part.inputs for part in parts[1:])
        return self._replace(
            inputs=self.inputs + inner,
            saved=self.saved + inner,
            whole_peak=self.whole_peak + inner,
            split_peak=self.split_peak + inner,
            part=most,
        )

    @property
    def offloaded(self) -> int:
        """The bytes that go to host memory and back if the activations are offloaded."""
        return self.saved - self.held

    def kept(self, mode: str, last: bool = False) -> int:
        """Return the bytes kept from F until B under a recomputation mode. `last` marks a batch's last microbatch."""
        if mode == "never" or (last and mode == "except_last"):
            return self.saved
        return self.held if mode == "offload" else self.inputs

    def effects(self, mode: str, last: bool = False) -> dict[str, tuple[int, int]]:
        """Return the bytes that each kind of action adds to its rank: at its peak, and after it has ended."""
        kept = self.kept(mode, last)
        # Offloading has another microbatch's activations in transit, and recomputation a second copy of the inputs.
        keeps_all = mode == "never" or (last and mode == "except_last")
        at_once = self if keeps_all or self.part is None else self.part
        extra = {"never": 0, "offload": at_once.saved + self.held}.get(mode, self.inputs)
        return {
            "F": (extra + at_once.whole_peak, kept),
            "BW": (extra + at_once.whole_peak - kept, -kept),
            "B": (extra + at_once.split_peak - kept, self.deferred - kept),
            "W": (0, -self.deferred),
        }
