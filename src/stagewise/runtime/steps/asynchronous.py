"""Training under an asynchronous schedule, where each call feeds a batch and leaves its last backwards to the next.

Each batch is an ordinary `Pass`, and the ordinary executor runs the next window of one endless 1F1B program:

    call        first batch            second batch             drain
    rank 0      F0 F1    B0 F2    B1 | F3 B2 F4 B3 F5    B4   |    B5
    rank 1         F0 B0 F1 B1 F2 B2 |    F3 B3 F4 B4 F5 B5   |
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator

import torch

from stagewise.errors import ConfigError, PipelineError, RankLost, listing
from stagewise.model.state import gradients
from stagewise.parallel.gradients import Presence
from stagewise.plan.programs.check import Checker
from stagewise.results import StepResult
from stagewise.runtime.engine.executor import Executor, Unplanned
from stagewise.runtime.engine.step import StepInputs
from stagewise.runtime.losses.sums import SumsObjective
from stagewise.runtime.rank import RankState
from stagewise.runtime.steps import optimizer_trial, passes, update
from stagewise.runtime.steps.async_updates import AsyncUpdates
from stagewise.runtime.weights.stash import WeightStash


def check_ties(rank: RankState) -> None:
    """Refuse a trained weight that several ranks hold, since each rank updates at its own time."""

    def check() -> None:
        placement, config = rank.model.param_placement, getattr(rank.model.front.root, "config", None)
        for name, parameter in placement.parameters.items():
            if parameter.requires_grad and len(placement.holders[name]) > 1:
                how = " (tie_word_embeddings=False)" if getattr(config, "tie_word_embeddings", False) else ""
                raise ConfigError(
                    f"Under {rank.plan.schedule} each rank updates at its own time, so ranks "
                    f"{listing(placement.holders[name])} cannot share {name}. Untie it{how}, freeze it, keep its "
                    "users in one stage with split=, or use a synchronous schedule."
                )

    rank.context.all_gather_pp("looking for ties", check)


class AsyncStream:
    """The batches that are under way on one rank. It lasts from the `first` batch until the pipeline drains."""

    def __init__(self, rank: RankState, first: StepInputs) -> None:
        context, optimization = rank.context, rank.training.optimization
        assert optimization is not None and rank.plan.stream is not None
        _leave_unchecked(first)
        if rank.model.front.has_outer_code:  # find what else must cross a cut, while a pass can still be repeated
            passes.run(rank, dataclasses.replace(first, goal="loss"), commit_state=False)
        check_ties(rank)
        optimizer_trial.check_placement(rank)
        self._rank, self._optimization, self._edges = rank, optimization, list(rank.plan.crossings)
        self._stream = dataclasses.replace(rank.plan.stream, origin=rank.training.pending % rank.plan.stream.every)
        self._fed = self._stream.origin
        """The number of the next microbatch."""
        self._batch_ends: list[int] = []
        """The number of each recent batch's last microbatch."""
        self.lr = optimization.lr
        """The last rank's learning rate. The other ranks' schedulers lag behind."""
        self._checker = Checker(context.pp_size, self._edges)
        parameters = rank.model.param_placement.parameters
        self._stash = WeightStash(self._stream, context.pp_rank, parameters, optimization)
        self._updates = AsyncUpdates(rank, self._stash)
        self._executor = Executor(context, changes=self._updates)
        self._unfinished: dict[int, passes.Pass] = {}
        """The earlier batches that still have backwards to run on this rank, by their first microbatch's number."""
        if context.dp_rank:  # every replica has the sum of the pending gradients, which must count only once
            gradients.pop_all(parameters)

    def feed(self, step_inputs: StepInputs) -> StepResult:
        """Run all forwards of a batch, with the backwards and updates that fall between them."""
        rank, start, count = self._rank, self._fed, step_inputs.count
        _leave_unchecked(step_inputs)
        lasting = passes.with_lasting_batch(rank, step_inputs)
        batch = passes.Pass(rank, dataclasses.replace(lasting, weight_provider=self._stash))
        before = rank.partition.state_checks.begin(batch.attributes)
        self._fed = start + count
        self._batch_ends = [*self._batch_ends[-rank.context.pp_size :], self._fed - 1]
        factors = [1.0] * count if step_inputs.objective.is_sum() else self._factors(step_inputs, start)
        self._updates.apply(batch, start, factors)
        with self._tearing_on_failure():
            self._run_window(start, {start: batch})
            loss, metrics, _ = batch.conclude(self._finish, before.snapshot, keep=True)
            rank.partition.state_checks.end(None, before, step_inputs.counts, audit=False, keep=True)
        if self._optimization.schedulers:
            self.lr = rank.context.all_gather("the learning rate", lambda: self._optimization.lr)[-1]
        return StepResult(loss, None, self._note_overflows(fed=True), metrics)

    def drain(self) -> int:
        """Run the remaining backwards, and return how many microbatches' gradients still wait for an update."""
        with self._tearing_on_failure():
            self._run_window(self._fed, {})
            self._updates.reduce_gradients(healthy=True)
            self._rank.context.all_gather_pp("draining", self._executor.finish)
        self._checker.finish()
        self._note_overflows(fed=False)
        return self._fed % self._stream.every

    def _finish(self) -> Presence:
        self._executor.finish()
        return Presence()  # each update has seen to its own gradients

    def _run_window(self, start: int, new: dict[int, passes.Pass]) -> None:
        """Run the program from microbatch `start` on. `new` has the batch that begins there, unless this drains."""
        context = self._rank.context
        programs = self._stream.programs(self._stream.window(start, self._fed, self._batch_ends), self._edges)
        self._checker.play(programs)
        for batch in self._unfinished.values():
            batch.attributes.renew()
        batches = self._unfinished | new
        self._executor.batches = {first: batch.stages for first, batch in batches.items()}
        placement = self._rank.model.param_placement
        try:
            with torch.enable_grad(), gradients.adding_wide(placement.parameters.values()), placement.guarded():
                self._executor.run(programs[context.pp_rank])
        finally:
            self._stash.use(None)
            self._executor.batches = {}
        done = self._fed - self._stream.ahead(context.pp_rank)
        self._unfinished = {first: batch for first, batch in batches.items() if first + batch.step_inputs.count > done}

    def _factors(self, step_inputs: StepInputs, start: int) -> list[float]:
        """Return the factors that turn the microbatches' weights in their batch into their weights in their update.

        If k of the n microbatches of an update come from this batch, they share k / n in proportion to their weights.
        """
        counts, every = step_inputs.counts, self._stream.every
        firsts = itertools.accumulate(counts, initial=0)
        by_replica = [step_inputs.all_loss_weights[at : at + count] for at, count in zip(firsts, counts, strict=False)]
        totals = map(sum, itertools.zip_longest(*by_replica, fillvalue=0.0))
        factors: list[float] = []
        for _, members in itertools.groupby(enumerate(totals, start), key=lambda member: member[0] // every):
            weights = [weight for _, weight in members]
            factors += [len(weights) / every / (sum(weights) or 1.0)] * len(weights)
        return factors

    def _note_overflows(self, fed: bool) -> bool:
        """Tell the loss scaler what the ranks' updates have met, and return whether any was skipped."""
        if (scaler := self._rank.training.scaler) is None:
            return False
        shares = self._rank.context.all_gather("looking for overflows", lambda: self._updates.overflows)
        scales = {scale for share in shares for scale in share}
        self._updates.overflows.clear()
        # Earlier ranks meet an overflow a call later, when the scale has already been lowered for it.
        is_new = any(scale <= scaler.scale for scale in scales)
        if is_new or (fed and not scales):
            scaler.note(is_new)
        return bool(scales)

    @contextlib.contextmanager
    def _tearing_on_failure(self) -> Iterator[None]:
        """Mark the weights as torn after a failure, since the updates that were made cannot be undone."""
        try:
            yield
        except RankLost:
            raise
        except PipelineError as error:
            scheduled = self._rank.context.all_gather("aligning the schedulers", lambda: self._updates.scheduled)
            self._updates.step_scheduler_until(max(scheduled))
            if isinstance(error, Unplanned):
                name, _, stage, _ = error.args
                error = ConfigError(f"Stage {stage} uses {name} on a branch that planning did not see.")
            update.set_torn(self._rank, error)
            raise error from error.__cause__


def _leave_unchecked(step_inputs: StepInputs) -> None:
    """Switch off the check that the loss takes the probed path and finds the totals that the pass has assumed.

    A failed check would repeat the pass. That is impossible here, since an update may follow any microbatch.
    """
    if isinstance(step_inputs.objective, SumsObjective):
        step_inputs.objective.checked = False
