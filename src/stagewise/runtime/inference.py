"""The model's output for a whole batch."""

import itertools
from typing import Any

from stagewise.batch.arguments import Batch, Microbatches
from stagewise.batch.rows import Rows, even
from stagewise.model import huggingface
from stagewise.model.exported import Exported
from stagewise.runtime import outputs, passes, slice_checks
from stagewise.runtime.intake import Portion
from stagewise.runtime.part import Part
from stagewise.runtime.work import Work
from stagewise.values.parcel import pack


class Inference:
    def __init__(self, part: Part) -> None:
        self._part = part
        self._unjoinable: set[tuple[Any, ...]] = set()

    def run(self, portion: Portion) -> dict[int, Any]:
        """The output, from one worker, under the replica that it is for: 0 unless each passed its own batch."""
        part, team = self._part, self._part.team
        cut, given = self._cut(portion)
        if part.options.own_shares:
            counts = [count for (count,) in team.across_replicas.exchange("counting", pack([len(cut)]))]
            own = cut
        else:
            counts = even(len(cut), team.replicas)
            own = cut[sum(counts[: team.replica]) :][: counts[team.replica]]
        work = Work("output", own, [1.0] * len(own), part.draws(), tuple(counts), team.replica)
        found, joined = passes.run(part, work).outputs, {}
        parts = [found[index] for index in sorted(found)]

        def join() -> bool:
            try:
                joined.update(
                    {team.replica: outputs.join(parts, [own.rows for own in cut], portion.decision.outputs)}
                    if parts
                    else {}
                )
            except outputs.Unjoinable:
                joined.update({team.replica: Microbatches(parts)} if given else {})
                return given
            return True

        if team.slices > 1:
            parts = list(map(huggingface.without_cache, parts))
            team.agree("comparing outputs", lambda: slice_checks.check_whole(part, parts))
        parts = [] if team.slice else parts if part.options.own_shares else self._collected(parts)
        if all(team.everyone("joining the outputs", join)):
            return joined
        self._unjoinable.add(portion.signature)
        return self.run(portion)

    def _cut(self, portion: Portion) -> tuple[list[Batch], bool]:
        """The microbatches, and whether the user has cut them."""
        part, apart = self._part, self._part.options.own_shares
        if apart and not portion.microbatches:
            return [], False
        count = part.microbatches * (1 if apart else part.team.replicas)
        if portion.signature in self._unjoinable or portion.decision.uncut_because(part.options):
            count = 1
        rows, group = Rows(portion.given, portion.decision.reading, part.front.root), portion.decision.group
        if group > 1:
            return rows.cut(1) if rows.count % group else rows.cut_for(0, 1, count, group), False
        given, sizes = len(rows.sizes(1)) > 1, rows.sizes(count)
        fixed = given or (isinstance(part.front, Exported) and part.front.static)
        return rows.cut_to(sizes if fixed else outputs.uneven(sizes)), given

    def _collected(self, parts: list[Any]) -> list[Any]:
        """All replicas' outputs, with the first."""
        axis = self._part.team.across_replicas
        if axis.rank:
            axis.give(0, parts)
        return [] if axis.rank else [*parts, *itertools.chain(*map(axis.take, range(1, axis.ranks)))]
