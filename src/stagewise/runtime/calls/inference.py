"""The model's output for a whole batch."""

import itertools
from typing import Any

from stagewise.batch.arguments import Batch, Microbatches
from stagewise.batch.rows import Rows, even
from stagewise.model import huggingface
from stagewise.model.exported import Exported
from stagewise.runtime.calls import outputs
from stagewise.runtime.engine.step import StepInputs
from stagewise.runtime.model_state import tensor_parallel_checks
from stagewise.runtime.rank import RankState
from stagewise.runtime.steps import passes
from stagewise.runtime.steps.intake import LocalBatch
from stagewise.values.message import pack


class Inference:
    def __init__(self, rank: RankState) -> None:
        self._rank = rank
        self._unjoinable: set[tuple[Any, ...]] = set()

    def run(self, local_batch: LocalBatch) -> dict[int, Any]:
        """The output, from one worker, under the replica that it is for: 0 unless each passed its own batch."""
        rank, context = self._rank, self._rank.context
        cut, given = self._cut(local_batch)
        if rank.options.own_shares:
            counts = [count for (count,) in context.dp_group.exchange("counting", pack([len(cut)]))]
            own = cut
        else:
            counts = even(len(cut), context.dp_size)
            own = cut[sum(counts[: context.dp_rank]) :][: counts[context.dp_rank]]
        step_inputs = StepInputs("output", own, [1.0] * len(own), rank.rng_key(), tuple(counts), context.dp_rank)
        found, joined = passes.run(rank, step_inputs).outputs, {}
        parts = [found[index] for index in sorted(found)]

        def join() -> bool:
            try:
                joined.update(
                    {context.dp_rank: outputs.join(parts, [own.rows for own in cut], local_batch.decision.outputs)}
                    if parts
                    else {}
                )
            except outputs.Unjoinable:
                joined.update({context.dp_rank: Microbatches(parts)} if given else {})
                return given
            return True

        if context.tp_size > 1:
            parts = list(map(huggingface.without_cache, parts))
            context.run_on_all("comparing outputs", lambda: tensor_parallel_checks.check_whole(rank.model, parts))
        parts = [] if context.tp_rank else parts if rank.options.own_shares else self._collected(parts)
        if all(context.all_gather("joining the outputs", join)):
            return joined
        self._unjoinable.add(local_batch.signature)
        return self.run(local_batch)

    def _cut(self, local_batch: LocalBatch) -> tuple[list[Batch], bool]:
        """The microbatches, and whether the user has cut them."""
        rank, apart = self._rank, self._rank.options.own_shares
        if apart and not local_batch.microbatches:
            return [], False
        count = rank.microbatches * (1 if apart else rank.context.dp_size)
        if local_batch.signature in self._unjoinable or local_batch.decision.uncut_because(rank.options):
            count = 1
        rows, group = (
            Rows(local_batch.given, local_batch.decision.reading, rank.model.front.root),
            local_batch.decision.group,
        )
        if group > 1:
            return rows.cut(1) if rows.count % group else rows.cut_for(0, 1, count, group), False
        given, sizes = len(rows.sizes(1)) > 1, rows.sizes(count)
        fixed = given or (isinstance(rank.model.front, Exported) and rank.model.front.static)
        return rows.cut_to(sizes if fixed else outputs.uneven(sizes)), given

    def _collected(self, parts: list[Any]) -> list[Any]:
        """All replicas' outputs, with the first."""
        group = self._rank.context.dp_group
        if group.rank:
            group.give(0, parts)
        return [] if group.rank else [*parts, *itertools.chain(*map(group.take, range(1, group.ranks)))]
