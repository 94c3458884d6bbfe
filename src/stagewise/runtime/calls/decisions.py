"""Keep the probe's decision for each form of batch, and probe again when a batch shows that it does not hold."""

import dataclasses
import warnings
from collections.abc import Hashable
from typing import NamedTuple

from stagewise.batch.arguments import Batch
from stagewise.errors import ConfigError
from stagewise.runtime.engine.step import Goal
from stagewise.runtime.losses.joining import Join, Unjoinable, UsesMore
from stagewise.runtime.losses.sums import OtherPath, Sums
from stagewise.runtime.probing.forwards import Forwards
from stagewise.runtime.probing.probe import Decision, Probe, Purpose
from stagewise.runtime.rank import RankState
from stagewise.runtime.steps import intake
from stagewise.runtime.steps.intake import LocalBatch, Undecided
from stagewise.runtime.surveying.remote_weights import Borrow, on_first_rank

_REMEMBERED = 4  # paths through one loss


class Need(NamedTuple):
    """What one call of the pipeline needs of its batch."""

    call: str
    goal: Goal
    purpose: Purpose = "loss"
    example: bool = False
    """Whether the batch may lack what the loss takes."""


Surprise = OtherPath | UsesMore | Unjoinable


class Decisions:
    """All workers call its methods together, and so all have the same decisions."""

    def __init__(self, rank: RankState) -> None:
        self._rank = rank
        self._known: dict[Hashable, list[Decision]] = {}
        """For each form, the one to try first and then those that other batches have needed."""
        self._warned: set[Hashable] = set()

    def take(self, need: Need, batch: Batch, temporary: dict[Hashable, Decision]) -> LocalBatch:
        """Return this replica's microbatches. `temporary` collects the decisions that hold for this call only."""

        def decided(form: Hashable) -> Decision | None:
            return temporary.get(form) or next(iter(self._known.get(self._key(need, form), ())), None)

        training = need.goal == "gradients"
        while isinstance(found := intake.take(self._rank, need.call, batch, training, decided), Undecided):
            decision = self._probe(need, found.given, found.replica)
            self._adopt(need, found.form, decision, temporary)
        self._check_uncut(need, found)
        return found

    def revise(
        self,
        need: Need,
        local_batch: LocalBatch,
        surprise: Surprise,
        tried: list[Decision],
        temporary: dict[Hashable, Decision],
    ) -> None:
        """Find the next thing to try for a batch that has not gone as the `tried` decisions said."""
        decision, replica = local_batch.decision, next(at for at, count in enumerate(local_batch.counts) if count)
        join = decision.method
        more = surprise.args[0] if isinstance(surprise, UsesMore) else ()
        if more and isinstance(join, Join) and all(join.layouts[unit][at] for unit, at in more):
            join = dataclasses.replace(join, used=join.used | more)
            self._adopt(need, local_batch.form, dataclasses.replace(decision, method=join), temporary)
            return
        if sum(local_batch.counts) == 1:
            temporary[local_batch.form] = dataclasses.replace(decision, method=None)
            return
        if isinstance(surprise, Unjoinable) or sum(isinstance(own.method, Join) for own in tried) > 1:
            cause = surprise if isinstance(surprise, Unjoinable) else "it takes other paths for some microbatches"
            obstacle = f"the loss needs the whole batch, and {cause}"
            temporary[local_batch.form] = dataclasses.replace(decision, method=None, obstacle=obstacle)
            return
        untried = [known for known in self._known.get(self._key(need, local_batch.form), ()) if known not in tried]
        if untried:
            self._adopt(need, local_batch.form, untried[0], temporary)
            return
        around = surprise.args[0] if isinstance(surprise, OtherPath) else None
        if around is not None and self._rank.options.own_shares:
            replica = next(at for at in range(len(local_batch.counts)) if around < sum(local_batch.counts[: at + 1]))
            around -= sum(local_batch.counts[:replica])
        # Each microbatch may have a path of its own, so the search for sums has a limit.
        found = decision if len(tried) > _REMEMBERED else self._probe(need, local_batch.given, replica, around)
        if isinstance(found.method, Sums) and found in tried:  # the microbatches do not all take one path
            found = self._probe(need, local_batch.given, replica, only_join=True)
        lasting = found.lasting and not found.obstacle
        self._adopt(need, local_batch.form, dataclasses.replace(found, lasting=lasting), temporary)

    def _probe(
        self, need: Need, batch: Batch, replica: int, around: int | None = None, only_join: bool = False
    ) -> Decision:
        rank = self._rank
        if rank.options.own_shares:
            batch = intake.from_replica(rank, replica, batch)
        rank.following.note_probe()
        with_loss = need.purpose == "loss" and not need.example

        def lead(borrow: Borrow) -> Decision:
            forwards = Forwards(rank, borrow, need.goal, with_loss)
            return Probe(forwards, need.purpose, only_join).decide(batch, around)

        return on_first_rank(rank.model, "planning", lead)

    def _adopt(self, need: Need, form: Hashable, decision: Decision, temporary: dict[Hashable, Decision]) -> None:
        if not decision.lasting:
            temporary[form] = decision
            return
        temporary.pop(form, None)
        others = [known for known in self._known.get(self._key(need, form), ()) if known != decision]
        self._known[self._key(need, form)] = [decision, *others[: _REMEMBERED - 1]]

    def _check_uncut(self, need: Need, local_batch: LocalBatch) -> None:
        """Refuse a batch that must be cut and cannot be, or else say once why it is not."""
        options, decision = self._rank.options, local_batch.decision
        why = decision.uncut_because(options) or decision.documents_mix
        if not why or (options.microbatches == 1 and options.replicas == 1 and sum(local_batch.counts) == 1):
            return
        if decision.obstacle and (sum(local_batch.counts) > 1 or (options.must_cut and need.purpose != "output")):
            raise ConfigError(_refusal(decision, options.must_cut and sum(local_batch.counts) == 1))
        if why not in self._warned and self._rank.context.global_rank == 0 and not decision.output_only:
            self._warned.add(why)
            warnings.warn(_warning(decision), stacklevel=1)

    def _key(self, need: Need, form: Hashable) -> Hashable:
        return need.goal == "gradients", need.purpose, form, self._rank.following.regime


_CUTTING = "Say where an argument has its rows with sw.Along, or that it has none with sw.Whole"


def _refusal(decision: Decision, could_run_whole: bool) -> str:
    if decision.obstacle == decision.reading.doubt:
        return decision.obstacle
    whole = "Leave out microbatches=, and the batch runs as one" if could_run_whole else "Pass the batch in one piece"
    return (
        f"Microbatches would not give the whole batch's result, because {decision.obstacle}. {_CUTTING}. "
        f"{whole}. If each microbatch is meant to stand alone, cut the batch yourself with sw.Microbatches."
    )


def _warning(decision: Decision) -> str:
    start = "The batch runs as one microbatch, so the ranks take turns"
    if decision.documents_mix and not decision.state:
        return (
            f"{start}, because the model lets the documents of the flattened sequence attend to each other. "
            "A transformers model keeps them apart if it is given use_cache=False."
        )
    if decision.obstacle and decision.obstacle == decision.reading.doubt:
        return f"{start}. {decision.obstacle}"
    if decision.obstacle:
        return (
            f"{start}, because {decision.obstacle}. {_CUTTING}. If each microbatch may stand alone, "
            "cut the batch yourself with sw.Microbatches."
        )
    return (
        f"{start}, because {decision.state}. To go faster, give microbatches=. "
        "It then sees one microbatch at a time, as in gradient accumulation."
    )
