"""Training under an asynchronous schedule: each call feeds a batch, and leaves the last backwards to the next."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator

import torch

from stagewise.errors import ConfigError, PipelineError, RankError, RankLost, listing
from stagewise.parallel import gradients
from stagewise.plan.programs.check import Checker
from stagewise.results import StepResult
from stagewise.runtime.engine.executor import Executor, Unplanned
from stagewise.runtime.engine.step import StepInputs
from stagewise.runtime.rank import RankState
from stagewise.runtime.steps import optimizer_trial, passes
from stagewise.runtime.steps.flow import Flow
from stagewise.runtime.weights.stash import WeightStash


def check_ties(part: RankState) -> None:
    def check() -> None:
        holders = part.param_placement.holders
        if tied := [
            name for name, own in part.param_placement.parameters.items() if own.requires_grad and holders[name][1:]
        ]:
            by_config = getattr(getattr(part.front.root, "config", None), "tie_word_embeddings", False)
            how = " (tie_word_embeddings=False)" if by_config else ""
            raise ConfigError(
                f"Under {part.plan.schedule} each rank updates at its own time, so ranks {listing(holders[tied[0]])} "
                f"cannot share {tied[0]}. Untie it{how}, freeze it, keep its users in one stage with split=, "
                "or use a synchronous schedule."
            )

    part.context.all_gather_pp("looking for ties", check)


class Streaming:
    """It lasts from the first batch until the pipeline drains."""

    def __init__(self, part: RankState, first: StepInputs) -> None:
        assert part.optimization is not None and part.plan.stream is not None
        if part.front.has_outer_code:  # find what else must cross, while a pass can still be done again
            passes.run(part, dataclasses.replace(first, goal="loss"), keep_buffers=False)
        check_ties(part)
        optimizer_trial.check_placement(part)
        self._part, self._edges = part, list(part.plan.crossings)
        self._stream = dataclasses.replace(part.plan.stream, origin=part.pending % part.plan.stream.every)
        self._fed, self._ends = self._stream.origin, list[int]()
        self.lr = part.optimization.lr
        """The last rank's, whose scheduler never lags."""
        self._checker = Checker(part.context.pp_size, self._edges)
        self._stash = WeightStash(
            self._stream, part.context.pp_rank, part.param_placement.parameters, part.optimization.optimizer
        )
        self._flow = Flow(part, self._stash)
        self._executor = Executor(part.context, {part.context.pp_rank: self._flow}, changes=self._flow)
        if part.context.dp_rank:  # all have the sum of what is pending, which must count once
            gradients.take(part.param_placement.parameters)

    def feed(self, step_inputs: StepInputs, summed: bool) -> StepResult:
        """`summed`: the loss is a sum, and so are the gradients of an update's microbatches."""
        part, start = self._part, self._fed
        batch = passes.Pass(part, dataclasses.replace(passes.lasting(part, step_inputs), weight_provider=self._stash))
        state = part.state_checks.begin(batch.attributes)
        self._fed, self._ends = (
            start + step_inputs.count,
            [*self._ends[-part.context.pp_size :], start + step_inputs.count - 1],
        )
        self._flow.admit(batch, start, [1.0] * step_inputs.count if summed else self._factors(step_inputs, start))
        with self._tearing():
            self._run(start, batch)
            loss, metrics = batch.conclude(lambda: self._executor.finish(complete=False), state.snapshot, keep=True)
            part.state_checks.end(None, state, step_inputs.counts, audit=False, keep=True)
        if (optimization := part.optimization) and optimization.scheduler is not None:
            self.lr = part.context.all_gather("the learning rate", lambda: optimization.lr)[-1]
        return StepResult(loss, None, self._overflowed(fed=True), metrics)

    def drain(self) -> None:
        part = self._part
        with self._tearing():
            self._run(self._fed, None)
            self._flow.gather(healthy=True)
            part.context.all_gather_pp("draining", lambda: self._executor.finish(complete=False))
        self._checker.finish()
        self._overflowed(fed=False)
        part.pending = self._fed % self._stream.every

    def _run(self, start: int, newest: passes.Pass | None) -> None:
        programs = self._stream.programs(self._stream.window(start, self._fed, self._ends), self._edges)
        self._checker.play(programs)
        for batch in self._flow.batches:
            if batch is not newest:
                batch.attributes.renew()
        try:
            with torch.enable_grad(), self._part.param_placement.guarded():
                self._executor.run(programs[self._part.context.pp_rank])
        finally:
            self._stash.use(None)

    def _factors(self, step_inputs: StepInputs, start: int) -> list[float]:
        """Those of a batch's microbatches that go into one update get their part of it, and share that by weight."""
        firsts = itertools.accumulate(step_inputs.counts, initial=0)
        rows = [
            step_inputs.all_weights[first : first + count]
            for first, count in zip(firsts, step_inputs.counts, strict=False)
        ]
        slots, every, factors = map(sum, itertools.zip_longest(*rows, fillvalue=0.0)), self._stream.every, list[float]()
        for _, members in itertools.groupby(enumerate(slots, start), key=lambda slot: slot[0] // every):
            weights = [weight for _, weight in members]
            factors += [len(weights) / every / (sum(weights) or 1.0)] * len(weights)
        return factors

    def _overflowed(self, fed: bool) -> bool:
        if (scaler := self._part.scaler) is None:
            return False
        found = set[float]().union(
            *self._part.context.all_gather("looking for overflows", lambda: self._flow.overflows)
        )
        self._flow.overflows.clear()
        if (new := any(scale <= scaler.scale for scale in found)) or (fed and not found):
            scaler.note(new)  # earlier ranks meet an overflow a call later, when the scale has been lowered for it
        return bool(found)

    @contextlib.contextmanager
    def _tearing(self) -> Iterator[None]:
        """Updates cannot be undone, and the microbatches that were under way are lost."""
        part = self._part
        assert part.optimization is not None
        try:
            yield
        except RankLost:
            raise
        except PipelineError as error:
            gradients.take(part.param_placement.parameters)
            part.streaming, part.pending = None, 0
            self._flow.schedule_until(
                max(part.context.all_gather("aligning the schedulers", lambda: self._flow.scheduled))
            )
            if isinstance(error, Unplanned):
                error = ConfigError(
                    f"Stage {error.args[2]} uses {error.args[0]} on a branch that planning did not see."
                )
            part.optimization.torn = RankError(getattr(error, "rank", 0), str(error))
            raise error from error.__cause__
