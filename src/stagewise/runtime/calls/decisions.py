"""Cache the probe's decision for each form of batch, and revise it when a batch shows that it does not hold.

A `Decision` says how to cut a batch and how to combine the microbatches' losses. A batch's *form* covers its arguments'
names and structure and its rough size, so most batches reuse a decision and are never probed.
"""

import contextlib
import dataclasses
import logging
import warnings
from collections.abc import Hashable
from typing import NamedTuple

from stagewise.batch.arguments import Batch, Microbatches
from stagewise.batch.readings import UNCUT
from stagewise.errors import ConfigError
from stagewise.runtime.engine.step import Goal
from stagewise.runtime.losses.joining import Join, NeedsMoreResults, Unjoinable
from stagewise.runtime.losses.sums import Sums, UnprobedPath
from stagewise.runtime.probing.forwards import Forwards
from stagewise.runtime.probing.probe import Decision, Probe, Purpose
from stagewise.runtime.rank import RankState
from stagewise.runtime.steps import intake
from stagewise.runtime.steps.intake import LocalBatch, Undecided
from stagewise.runtime.surveying.remote_weights import Borrow, run_on_rank_zero
from stagewise.runtime.tracing.bounds import CheckedBounds
from stagewise.utils import switches

logger = logging.getLogger(__name__)

_MAX_PATHS = 4
"""How many decisions are cached for one form. A loss whose code branches may need one for each path."""

Surprise = UnprobedPath | NeedsMoreResults | Unjoinable
"""The ways in which a pass can show that its decision was wrong."""


class CallSpec(NamedTuple):
    """What one call of the pipeline wants from its batch."""

    call: str
    """The call's name, for messages."""
    goal: Goal
    """How far the pass runs."""
    purpose: Purpose = "loss"
    """What the probe must show to be the whole batch's."""
    may_lack_target: bool = False
    """Whether the batch may lack what the loss takes."""
    step: tuple[Hashable] | None = None
    """For a step function, the user's key for it."""


class Decisions:
    """The cache of decisions. All workers call its methods together, and so all have the same entries.

    The caller keeps `temporary`, which collects the decisions that hold for the current call only, by form.
    """

    def __init__(self, rank: RankState) -> None:
        self._rank = rank
        self._cache: dict[Hashable, list[Decision]] = {}
        self._warned: set[Hashable] = set()

    def take(self, spec: CallSpec, batch: Batch, temporary: dict[Hashable, Decision]) -> LocalBatch:
        """Return this replica's microbatches, after probing each replica's batch whose form is new."""

        def decision_for(form: Hashable) -> Decision | None:
            return temporary.get(form) or next(iter(self._cached(spec, form)), None)

        taken = intake.cut_batch(self._rank, spec.call, batch, spec.goal == "gradients", decision_for)
        if isinstance(taken, Undecided):
            self._adopt(spec, taken.form, self._probe(spec, taken.given, taken.dp_rank), temporary)
            return self.take(spec, batch, temporary)
        if not spec.step:
            self._check_uncut(spec, taken)
        return taken

    def revise(
        self,
        spec: CallSpec,
        local_batch: LocalBatch,
        surprise: Surprise,
        tried: list[Decision],
        temporary: dict[Hashable, Decision],
    ) -> None:
        """Choose the next decision for a batch on which those in `tried` have failed. The next `take` will use it."""
        decision, remedy = self._next_decision(spec, local_batch, surprise, tried)
        logger.info("%s revises its decision for the batch after %r, and %s.", spec.call, surprise, remedy)
        self._adopt(spec, local_batch.form, decision, temporary)

    def _next_decision(
        self, spec: CallSpec, local_batch: LocalBatch, surprise: Surprise, tried: list[Decision]
    ) -> tuple[Decision, str]:
        """Return the decision to try next, and a phrase for the log that says what it changes.

        The search ends, since after `_MAX_PATHS` probes only a `Join` is left, and after two of those no cut at all.
        """
        decision, method = local_batch.decision, local_batch.decision.method
        uses = surprise.args[0] if isinstance(surprise, NeedsMoreResults) else ()
        if uses and isinstance(method, Join) and all(method.layouts[unit][index] for unit, index in uses):
            method = dataclasses.replace(method, used=method.used | uses)
            return dataclasses.replace(decision, method=method), "hands more of the units' results to the loss"
        if sum(local_batch.counts) == 1:
            return dataclasses.replace(decision, method=None, lasting=False), "takes its one microbatch's loss as it is"
        if isinstance(surprise, Unjoinable) or sum(isinstance(failed.method, Join) for failed in tried) > 1:
            cause = surprise if isinstance(surprise, Unjoinable) else "it takes other paths for some microbatches"
            obstacle = f"the loss needs the whole batch, and {cause}"
            return dataclasses.replace(decision, method=None, obstacle=obstacle, lasting=False), "gives up cutting it"
        if untried := [cached for cached in self._cached(spec, local_batch.form) if cached not in tried]:
            return untried[0], "tries one that has held for an earlier batch"
        return self._probe_again(spec, local_batch, surprise, tried), "has probed it again"

    def _probe_again(
        self, spec: CallSpec, local_batch: LocalBatch, surprise: Surprise, tried: list[Decision]
    ) -> Decision:
        """Probe the rows of the microbatch that has taken another path. If that finds no new sums, find a `Join`."""
        decision, counts = local_batch.decision, local_batch.counts
        dp_rank = next(replica for replica, count in enumerate(counts) if count)
        microbatch = surprise.args[0] if isinstance(surprise, UnprobedPath) else None
        if microbatch is not None and self._rank.options.batch_per_replica:  # its number counts through all replicas
            dp_rank = next(replica for replica in range(len(counts)) if microbatch < sum(counts[: replica + 1]))
            microbatch -= sum(counts[:dp_rank])
        if len(tried) <= _MAX_PATHS:  # each microbatch may have a path of its own, so the search needs a limit
            decision = self._probe(spec, local_batch.given, dp_rank, microbatch)
        if isinstance(decision.method, Sums) and decision in tried:  # the microbatches do not all take one path
            decision = self._probe(spec, local_batch.given, dp_rank, only_join=True)
        return dataclasses.replace(decision, lasting=decision.lasting and not decision.obstacle)

    def _probe(
        self, spec: CallSpec, batch: Batch, dp_rank: int, microbatch: int | None = None, only_join: bool = False
    ) -> Decision:
        """Probe the batch of the replica `dp_rank` on global rank 0, and return the decision on every worker."""
        rank = self._rank
        if spec.step and isinstance(batch.args[1], Microbatches):  # each batch is one microbatch, with its own loss
            return Decision(UNCUT, users_cut=True)
        if rank.options.batch_per_replica:
            batch = intake.from_replica(rank, dp_rank, batch)
        rank.following.note_probe()

        def decide(borrow: Borrow) -> Decision:
            forwards = Forwards(rank, borrow, spec.goal, spec.purpose == "loss" and not spec.may_lack_target)
            on_gpu = rank.context.device.type != "cpu"
            with switches.full_precision(), CheckedBounds() if on_gpu else contextlib.nullcontext():
                if spec.step:
                    return Probe(forwards, spec.purpose, only_join=True).decide_for_step(batch)
                return Probe(forwards, spec.purpose, only_join).decide(batch, microbatch)

        return run_on_rank_zero(rank.model, "planning", decide)

    def _adopt(self, spec: CallSpec, form: Hashable, decision: Decision, temporary: dict[Hashable, Decision]) -> None:
        """Make the decision the first to try for its form: from now on if it is lasting, or else in this call."""
        if decision.lasting:
            temporary.pop(form, None)
            cached = self._cached(spec, form)
            cached[:] = [decision, *(older for older in cached if older != decision)][:_MAX_PATHS]
        else:
            temporary[form] = decision

    def _cached(self, spec: CallSpec, form: Hashable) -> list[Decision]:
        """Return the form's list in the cache, latest first. A change to the model or the loss may start a new list."""
        return self._cache.setdefault(
            (spec.goal == "gradients", spec.purpose, spec.step, form, self._rank.following.probe_key), []
        )

    def _check_uncut(self, spec: CallSpec, local_batch: LocalBatch) -> None:
        """If the batch cannot be cut, refuse it where a cut is required, and otherwise warn once for each reason."""
        options, decision = self._rank.options, local_batch.decision
        is_cut = sum(local_batch.counts) > 1
        reason = decision.uncut_because(options) or decision.documents_mix
        if not reason or (options.microbatches == 1 and options.replicas == 1 and not is_cut):
            return
        if decision.obstacle and (is_cut or (options.must_cut and spec.purpose != "output")):
            raise ConfigError(_refusal(decision, could_run_whole=not is_cut))
        if reason not in self._warned and self._rank.context.global_rank == 0 and not decision.output_only:
            self._warned.add(reason)
            warnings.warn(_warning(decision), stacklevel=1)


_HOW_TO_CUT = "Say where an argument has its rows with sw.Along, or that it has none with sw.Whole"


def _refusal(decision: Decision, could_run_whole: bool) -> str:
    if decision.obstacle == decision.reading.doubt:
        return decision.obstacle
    whole = "Leave out microbatches=, and the batch runs as one" if could_run_whole else "Pass the batch in one piece"
    return (
        f"Microbatches would not give the whole batch's result, because {decision.obstacle}. {_HOW_TO_CUT}. "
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
            f"{start}, because {decision.obstacle}. {_HOW_TO_CUT}. If each microbatch may stand alone, "
            "cut the batch yourself with sw.Microbatches."
        )
    return (
        f"{start}, because {decision.state}. To go faster, give microbatches=. "
        "It then sees one microbatch at a time, as in gradient accumulation."
    )
